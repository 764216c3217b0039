"""Labelled data for experiments: the paper's sets by name, and users' own files."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.cells import has_several, is_object, notice_unlikely_classes, plain_label
from modal_bemps.labels.kinds import LabelParser, kind_from_options, label_cells
from modal_bemps.labels.multi_label import NONE
from modal_bemps.labels.names import check_class_names, without_joined
from modal_bemps.runtime.arguments import check_count
from modal_bemps.tables.cells import Problems, as_number, folded, unguarded
from modal_bemps.tables.columns import no_such_column, read_columns, texts_in
from modal_bemps.tables.formats import is_workbook

logger = logging.getLogger(__name__)

_SPLITS = ("train", "test")
_MIN_EXPECTED_CHANGES = 10
"""With fewer between neighbouring labels, a shuffled table may look sorted by chance."""
_TEST_SHARE = 0.2


@dataclass(frozen=True, repr=False)
class Dataset:
    """A pool to pick from and a test set, both labelled, in any form that the committee takes."""

    X_pool: Any
    y_pool: Any
    X_test: Any
    y_test: Any
    credit: str = ""
    """Whose data and labels these are, for the report."""


class HubSet(NamedTuple):
    """A data set on the Hugging Face hub, with the columns ``text`` and ``label``."""

    repository: str
    file: str
    """With ``{}`` for the split."""
    credit: str
    classes: Sequence[str] = ()
    """The names of numbered labels."""


HUB_SETS = {
    "agnews": HubSet(
        "fancyzhx/ag_news",
        "data/{}-00000-of-00001.parquet",
        "Zhang, Zhao and LeCun 2015; for non-commercial use",
        ("World", "Sports", "Business", "Sci/Tech"),
    ),
    "pubmed": HubSet("armanc/pubmed-rct20k", "{}.jsonl", "Dernoncourt and Lee 2017"),
    "imdb": HubSet(
        "stanfordnlp/imdb",
        "plain_text/{}-00000-of-00001.parquet",
        "Maas et al. 2011",
        ("negative", "positive"),
    ),
    "sst5": HubSet(
        "SetFit/sst5",
        "{}.jsonl",
        "Socher et al. 2013",
        ("very negative", "negative", "neutral", "positive", "very positive"),
    ),
}


def load_dataset(
    name: str,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    multi_label: bool = False,
    numeric: bool = False,
    pool_size: int | None = None,
    test_size: int | None = None,
) -> Dataset:
    """Return a data set by name, without the pool texts that its test set holds too.

    Parameters
    ----------
    name : "agnews", "pubmed", "imdb", "sst5", or the name of any folder in ``data_dir``
    data_dir : path, optional
        Read ``data_dir/name`` and not the Hugging Face hub. It holds the hub's files, or
        ``train.csv`` and ``test.csv`` (or ``.csv.gz``) with the columns ``text`` and ``label``.
    multi_label, numeric : bool
        How the CSV files' labels are read, as for ``read_dataset``.
    pool_size, test_size : int, optional
        Keep at most this many rows, the first ones. The hub's files are shuffled before, always
        alike, and so is a CSV file that is sorted by label.
    """
    kind = kind_from_options(multi_label, numeric, None)
    hub = HUB_SETS.get(name)
    folder = None if data_dir is None else Path(data_dir, name).expanduser()
    csv_files = [] if folder is None else _csv_files(folder)
    if csv_files:
        pool, test = _read_csv_files(csv_files, kind)
        pool = _ready_to_cut(pool, pool_size, kind)
        test = _ready_to_cut(test, test_size, kind)
    elif hub and (multi_label or numeric):
        raise ValueError(f"{name} has one class per row. Leave out --multi-label and --numeric.")
    elif hub:
        pool, test = (_shuffled(_read_hub(file, hub)) for file in _hub_files(name, hub, folder))
    elif folder:
        raise FileNotFoundError(f"{folder} must hold train.csv and test.csv, or both as .csv.gz.")
    else:
        raise ValueError(
            f"There is no data set named {name!r}. Choose from {', '.join(HUB_SETS)}, or give "
            "the folder that holds it (data_dir, --data-dir) or your own file (read_dataset, "
            "--file)."
        )
    dataset = _dataset(pool, test, kind, pool_size, test_size)
    return replace(dataset, credit=hub.credit if hub else "")


def read_dataset(
    file: str | os.PathLike[str],
    *,
    test_file: str | os.PathLike[str] | None = None,
    text_column: str = "text",
    label_column: str = "label",
    classes: Iterable[str] | None = None,
    multi_label: bool = False,
    numeric: bool = False,
    encoding: str | None = None,
    sheet_name: str | None = None,
    header: bool = True,
    quotes: bool | None = None,
    pool_size: int | None = None,
    test_size: int | None = None,
) -> Dataset:
    """Return a table's labelled texts, shuffled, always alike.

    Without ``test_file``, ``test_size`` of its rows (by default a fifth) become the test set.
    Rows with no label, and pool texts that the test set holds too, are left out with a notice.
    The options from ``text_column`` to ``quotes`` are as for ``Campaign.create``, and hold for
    both files. With ``multi_label``, an empty cell means that no label applies.
    """
    kind = kind_from_options(multi_label, numeric, classes)
    names = None if classes is None else check_class_names(classes)
    files = [file] if test_file is None else [file, test_file]
    # The sheet is the workbooks'. If there is none, reading refuses it.
    with_sheets = list(filter(is_workbook, files)) or files
    tables = [
        _read_cells(
            each,
            kind,
            text_column,
            label_column,
            names,
            encoding=encoding,
            sheet_name=sheet_name if each in with_sheets else None,
            header=header,
            quotes=quotes,
        )
        for each in files
    ]
    if names is None:
        names = _label_rules(kind).users_classes(pd.concat(tables).label)
    pool = _shuffled(_labelled_rows(tables[0], kind, names, file))
    if test_file is None:
        pool, test = _split(pool, test_size, file)
    else:
        test = _shuffled(_labelled_rows(tables[1], kind, names, test_file))
    return _dataset(pool, test, kind, pool_size, test_size)


def _split(
    table: pd.DataFrame, test_size: int | None, file: str | os.PathLike[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a pool and a test set, which is the table's first rows."""
    if test_size is None:
        test_size = max(1, round(_TEST_SHARE * len(table)))
    if check_count("test_size", test_size) >= len(table):
        raise ValueError(f"{file} has {len(table)} labelled rows: too few to test on {test_size}.")
    return table[test_size:], table[:test_size]


def _dataset(
    pool: pd.DataFrame,
    test: pd.DataFrame,
    kind: LabelKind,
    pool_size: int | None,
    test_size: int | None,
) -> Dataset:
    """Cut two tables of texts and labels to size, and keep the test texts out of the pool."""
    counts = Counter(
        name for label in [*pool.label, *test.label] for name in kind.classes_in(label)
    )
    lone = [name for name, n_rows in counts.items() if n_rows == 1]
    if lone:
        logger.warning("These classes have only one row, so they may be mistyped: %.200r.", lone)
    if test_size is not None:
        test = test[: check_count("test_size", test_size)]
    is_leaked = pool.text.map(folded).isin(test.text.map(folded))
    if is_leaked.any():
        logger.warning("Left out %d pool rows whose text is also in the test set.", is_leaked.sum())
        pool = pool[~is_leaked]
    if pool_size is not None:
        pool = pool[: check_count("pool_size", pool_size)]
    y_pool = kind.values(pool.label.tolist(), len(counts))
    y_test = kind.values(test.label.tolist(), len(counts))
    return Dataset(pool.text.tolist(), y_pool, test.text.tolist(), y_test)


def _shuffled(table: pd.DataFrame) -> pd.DataFrame:
    # NumPy keeps RandomState's stream the same in every release.
    return table.iloc[np.random.RandomState(0).permutation(len(table))]


def _ready_to_cut(table: pd.DataFrame, size: int | None, kind: LabelKind) -> pd.DataFrame:
    """Shuffle a table whose first rows are no sample. Stored experiments need others' order."""
    if size is None or not _is_sorted(table.label, kind):
        return table
    return _shuffled(table)


def _is_sorted(labels: pd.Series, kind: LabelKind) -> bool:
    """Tell whether neighbours' labels are far more alike than in a shuffled table."""
    if kind.is_numeric:
        numbers = pd.Series(kind.values(labels.tolist(), 0))
        groups = numbers > numbers.median()
    else:
        groups = labels.map(lambda label: min(kind.classes_in(label), default=""))
    n_changes = (groups != groups.shift()).sum() - 1
    n_expected = len(groups) * (1 - (groups.value_counts(normalize=True) ** 2).sum())
    return bool(n_expected >= _MIN_EXPECTED_CHANGES and n_changes < n_expected / 3)


# Tables


class _LabelRules(NamedTuple):
    """How a fully labelled table of one kind of label differs from a campaign's."""

    users_classes: Callable[[pd.Series], list[str]]
    """Finds the classes among the cells of a user's file."""
    prepared_classes: Callable[[pd.Series], list[str]]
    """Finds those of the files in ``data_dir``."""
    blank: str = ""
    """The label that a blank cell means. With none, its row is left out."""


def _label_rules(kind: LabelKind) -> _LabelRules:
    as_in_a_campaign = _LabelRules(kind.classes_among, kind.classes_among)
    exceptions = {
        "class": _LabelRules(_classes_as_spelled, _classes_as_written),
        "multi_label": as_in_a_campaign._replace(blank=NONE),
    }
    return exceptions.get(kind.name, as_in_a_campaign)


def _read_cells(
    file: str | os.PathLike[str],
    kind: LabelKind,
    text_column: str = "text",
    label_column: str = "label",
    classes: Sequence[str] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Return a file's columns text and label. The options are ``read_table``'s."""
    names = {"text": text_column, "label": label_column}
    wanted = {role: None if name == role else name for role, name in names.items()}
    table, columns = read_columns(file, wanted, **options)
    if columns.label is None and not options.get("header", True):
        raise ValueError(f"Give the number of the labels' column in {file} to --label-column.")
    if columns.label is None:
        raise no_such_column(table, os.fspath(file), "label", label_column)
    texts = pd.Series(texts_in(table, columns), table.index, dtype=object)
    if (texts.str.strip() == "").all():
        raise ValueError(f"{file} has no text in the column {columns.text!r}.")
    problems = Problems(os.fspath(file))
    labels = label_cells(table, columns.label, kind, classes, problems, empty_lists="none")
    return pd.DataFrame({"text": texts, "label": labels.str.strip()})


def _labelled_rows(
    table: pd.DataFrame, kind: LabelKind, classes: Sequence[str], file: str | os.PathLike[str]
) -> pd.DataFrame:
    """Return the rows that have a label, each with it in place of its cell."""
    problems = Problems(os.fspath(file))
    labels = LabelParser(kind, classes).parse_column(table.label, problems)
    problems.raise_any()
    if not any(labels):
        raise ValueError(f"{file} has no row with a label.")
    blank = _label_rules(kind).blank
    table = table.assign(label=[label or blank for label in labels])
    is_missing = table.label == ""
    if is_missing.any():
        notice = "Left out %d rows of %s that have no label, the first in row %s."
        logger.warning(notice, is_missing.sum(), file, is_missing.idxmax())
    return table[~is_missing]


def _classes_as_spelled(cells: pd.Series) -> list[str]:
    """Return the classes that the cells show. Unlike a campaign, refuse both Yes and yes."""
    cells_by_class: dict[str, list[str]] = {}
    for cell in cells.unique():
        name = plain_label(unguarded(cell))
        if name and not has_several(cell) and not is_object(cell):
            key = " ".join(normalize("NFKC", name).split())
            cells_by_class.setdefault(key, []).append(cell)
    names = without_joined([_class_name(spellings) for spellings in cells_by_class.values()])
    _check_spellings(names)
    notice_unlikely_classes(names, (cells != "").sum())
    return names


def _classes_as_written(cells: pd.Series) -> list[str]:
    """Return every distinct cell as a class, even NA."""
    names = [cell for cell in cells.unique() if cell]
    _check_spellings(names)
    return names


def _class_name(spellings: list[str]) -> str:
    """Return a class's name. One that is always 1.0 keeps that, which stored digests depend on."""
    first = spellings[0]
    if len(spellings) == 1 and as_number(first):
        return first
    return plain_label(unguarded(first))


def _check_spellings(classes: Iterable[str]) -> None:
    """Refuse two classes that may be one."""
    seen: dict[str, str] = {}
    for name in classes:
        first = seen.setdefault(as_number(name) or folded(name), name)
        if first != name:
            raise ValueError(
                f"The labels {first!r} and {name!r} look like one class spelled in two ways. "
                "Spell them alike, or rename one."
            )


def _csv_files(folder: Path) -> list[Path]:
    """Return the folder's training file and test file, or none unless it has both."""
    for suffix in (".csv.gz", ".csv"):
        files = [folder / f"{split}{suffix}" for split in _SPLITS]
        if all(file.is_file() for file in files):
            return files
    return []


def _read_csv_files(files: list[Path], kind: LabelKind) -> list[pd.DataFrame]:
    tables = {file: _read_cells(file, kind) for file in files}
    classes = _label_rules(kind).prepared_classes(pd.concat(tables.values()).label)
    return [_labelled_rows(table, kind, classes, file) for file, table in tables.items()]


# The Hugging Face hub


def _hub_files(name: str, hub: HubSet, folder: Path | None) -> list[Path]:
    files = [hub.file.format(split) for split in _SPLITS]
    remedy = (
        f"On a machine with internet, run `hf download {hub.repository} {' '.join(files)} "
        f"--repo-type dataset --local-dir {folder or f'data/{name}'}`"
    )
    if folder:
        if not all((folder / file).is_file() for file in files):
            raise FileNotFoundError(
                f"{folder} holds neither train.csv and test.csv nor the hub's files. {remedy}."
            )
        return [folder / file for file in files]
    from huggingface_hub import hf_hub_download

    try:
        return [Path(hf_hub_download(hub.repository, file, repo_type="dataset")) for file in files]
    except Exception as error:  # The hub client's network errors share no narrower base.
        raise OSError(
            f"Could not download {name} from the Hugging Face hub. {remedy}, copy the folder "
            f"'data' here, and pass data_dir='data' or --data-dir data. The cause: {error}"
        ) from error


def _read_hub(file: Path, hub: HubSet) -> pd.DataFrame:
    try:
        if hub.file.endswith(".parquet"):
            table = pd.read_parquet(file)
        else:
            table = pd.read_json(file, lines=True, dtype=False)
        table = table[["text", "label"]]
        if hub.classes:
            table = table.assign(label=table.label.map(dict(enumerate(hub.classes))))
        if table.isna().any(axis=None):
            raise ValueError("a text or a label is missing, or a label is unknown")
    except (ValueError, KeyError) as error:
        raise ValueError(
            f"{file} is not as {hub.repository} publishes it ({error}). Download it again."
        ) from error
    return table
