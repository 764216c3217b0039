"""Labelled data for experiments: the paper's sets by name, and users' own files."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.cells import has_several, is_object, notice_unlikely_classes, plain_label
from modal_bemps.labels.kinds import (
    LabelParser,
    kind_from_options,
    label_cells,
)
from modal_bemps.labels.multi_label import NONE
from modal_bemps.labels.names import (
    check_class_names,
    without_joined,
)
from modal_bemps.runtime.arguments import check_count
from modal_bemps.tables.cells import Problems, as_number, folded, unguarded
from modal_bemps.tables.columns import no_such_column, read_columns, texts_in
from modal_bemps.tables.formats import is_workbook

logger = logging.getLogger(__name__)


def read_cells(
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


def choose_classes(tables: Sequence[pd.DataFrame], kind: LabelKind) -> list[str]:
    """Return the classes among the tables' labels."""
    cells = pd.concat([table.label for table in tables])
    if kind.name != "class":
        return kind.classes_among(cells)
    spellings: dict[str, list[str]] = {}
    for cell in cells.unique():
        if not (has_several(cell) or is_object(cell)) and (name := plain_label(unguarded(cell))):
            spellings.setdefault(" ".join(normalize("NFKC", name).split()), []).append(cell)
    names = without_joined([_class_name(alike) for alike in spellings.values()])
    check_spellings(names)
    notice_unlikely_classes(names, (cells != "").sum())
    return names


def _class_name(spellings: list[str]) -> str:
    """A lone 1.0 stays, because a stored experiment knows its data by the labels as spelled."""
    first = spellings[0]
    return first if len(spellings) == 1 and as_number(first) else plain_label(unguarded(first))


def check_spellings(classes: Iterable[str]) -> None:
    """Refuse two classes that may be one."""
    seen: dict[str, str] = {}
    for name in classes:
        first = seen.setdefault(as_number(name) or folded(name), name)
        if first != name:
            raise ValueError(
                f"The labels {first!r} and {name!r} look like one class spelled in two ways. "
                "Spell them alike, or rename one."
            )


def labelled_rows(
    table: pd.DataFrame, classes: Sequence[str], file: str | os.PathLike[str], kind: LabelKind
) -> pd.DataFrame:
    """Return the rows that have a label, each with it. Of several labels, a blank cell has none."""
    problems, finder = Problems(os.fspath(file)), LabelParser(kind, classes)
    table = table.assign(label=finder.parse_column(table.label, problems))
    problems.raise_any()
    if kind.is_multi_label and (table.label != "").any():
        table = table.assign(label=table.label.replace("", NONE))
    if (missing := table.label == "").all():
        raise ValueError(f"{file} has no row with a label.")
    if missing.any():
        notice = "Left out %d rows of %s that have no label, the first in row %s."
        logger.warning(notice, missing.sum(), file, missing.idxmax())
    return table[~missing].assign(label=lambda kept: kept.label.map(kind.value))


_SPLITS = ("train", "test")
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
        alike. CSV files are taken in their order, so they should be stored shuffled.
    """
    hub, kind = HUB_SETS.get(name), kind_from_options(multi_label, numeric, None)
    folder = None if data_dir is None else Path(data_dir, name).expanduser()
    if folder and (files := _csv_files(folder)):
        pool, test = _read_csv_files(files, kind)
    elif hub and kind.name != "class":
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
    return replace(_dataset(pool, test, pool_size, test_size), credit=hub.credit if hub else "")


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
    declared = None if classes is None else check_class_names(classes)
    read = partial(
        read_cells,
        kind=kind,
        classes=declared,
        text_column=text_column,
        label_column=label_column,
        encoding=encoding,
        header=header,
        quotes=quotes,
    )
    files = [file] if test_file is None else [file, test_file]
    with_sheets = list(filter(is_workbook, files)) or files
    tables = [read(each, sheet_name=sheet_name if each in with_sheets else None) for each in files]
    names = choose_classes(tables, kind) if declared is None else declared
    pool = _shuffled(labelled_rows(tables[0], names, file, kind))
    if test_file is not None:
        test = _shuffled(labelled_rows(tables[1], names, test_file, kind))
    else:
        size = max(1, round(_TEST_SHARE * len(pool))) if test_size is None else test_size
        if check_count("test_size", size) >= len(pool):
            raise ValueError(f"{file} has {len(pool)} labelled rows: too few to test on {size}.")
        test, pool = pool[:size], pool[size:]
    return _dataset(pool, test, pool_size, test_size)


def _dataset(
    pool: pd.DataFrame, test: pd.DataFrame, pool_size: int | None, test_size: int | None
) -> Dataset:
    labels = pd.concat([pool.label, test.label]).explode().dropna()
    if lone := [name for name in labels.drop_duplicates(keep=False) if isinstance(name, str)]:
        logger.warning("These classes have only one row, so they may be mistyped: %.200r.", lone)
    if test_size is not None:
        test = test[: check_count("test_size", test_size)]
    if (leaked := pool.text.map(folded).isin(test.text.map(folded))).any():
        logger.warning("Left out %d pool rows whose text is also in the test set.", leaked.sum())
        pool = pool[~leaked]
    if pool_size is not None:
        pool = pool[: check_count("pool_size", pool_size)]
    return Dataset(list(pool.text), _labels(pool), list(test.text), _labels(test))


def _labels(table: pd.DataFrame) -> Any:
    """Lists stay in an array, where a list of one is still a row's several labels."""
    has_lists = len(table) and isinstance(table.label.iloc[0], list)
    return table.label.to_numpy() if has_lists else list(table.label)


def _shuffled(table: pd.DataFrame) -> pd.DataFrame:
    # NumPy keeps RandomState's stream the same in every release.
    return table.iloc[np.random.RandomState(0).permutation(len(table))]


def _csv_files(folder: Path) -> list[Path] | None:
    for suffix in (".csv.gz", ".csv"):
        files = [folder / f"{split}{suffix}" for split in _SPLITS]
        if all(file.is_file() for file in files):
            return files
    return None


def _read_csv_files(files: list[Path], kind: LabelKind) -> list[pd.DataFrame]:
    """These are prepared data, where every label is a class as it is written, even NA."""
    tables = [read_cells(file, kind=kind) for file in files]
    if kind.name == "class":
        classes = [name for name in pd.concat(tables).label.unique() if name]
        check_spellings(classes)
    else:
        classes = choose_classes(tables, kind)
    pairs = zip(tables, files, strict=True)
    return [labelled_rows(table, classes, file, kind) for table, file in pairs]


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
