"""The labelled rows of users' files, for experiments."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any
from unicodedata import normalize

import pandas as pd

from modal_bemps.data.cells import as_number, folded
from modal_bemps.data.classes import checked_labels
from modal_bemps.data.columns import no_such_column, read_columns, texts_in
from modal_bemps.data.finders import NONE, Kind, finder_for, labels_among
from modal_bemps.data.guards import unguarded
from modal_bemps.data.label_columns import label_cells, without_joined
from modal_bemps.data.labels import has_several, is_object, notice_unlikely_classes, plain_label
from modal_bemps.data.problems import Problems

logger = logging.getLogger(__name__)


def read_cells(
    file: str | os.PathLike[str],
    text_column: str = "text",
    label_column: str = "label",
    kind: Kind = "class",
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


def choose_classes(tables: Sequence[pd.DataFrame], kind: Kind) -> list[str]:
    """Return the classes among the tables' labels."""
    cells = pd.concat([table.label for table in tables])
    if kind != "class":
        return labels_among(cells) if kind == "labels" else []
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
    table: pd.DataFrame, classes: Sequence[str], file: str | os.PathLike[str], kind: Kind = "class"
) -> pd.DataFrame:
    """Return the rows that have a label, each with it. Of several labels, a blank cell has none."""
    problems, finder = Problems(os.fspath(file)), finder_for(kind, classes)
    table = table.assign(label=checked_labels(table.label, finder, problems))
    problems.raise_any()
    if kind == "labels" and (table.label != "").any():
        table = table.assign(label=table.label.replace("", NONE))
    if (missing := table.label == "").all():
        raise ValueError(f"{file} has no row with a label.")
    if missing.any():
        notice = "Left out %d rows of %s that have no label, the first in row %s."
        logger.warning(notice, missing.sum(), file, missing.idxmax())
    return table[~missing].assign(label=lambda kept: kept.label.map(finder.value))
