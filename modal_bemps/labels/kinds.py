"""Choosing a kind of label, and reading a table's labels through it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import pandas as pd

from modal_bemps.labels.base import EmptyLists, LabelColumn, LabelKind
from modal_bemps.labels.cells import notice_missing, plain_label
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.multi_label import MultiLabel, form_of
from modal_bemps.labels.names import ClassNames, check_class_names
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.labels.spans import SpanLabel
from modal_bemps.tables.cells import CLASS_NAMES, Problems

KINDS = {kind.name: kind for kind in (ClassLabel(), MultiLabel(), NumericLabel(), SpanLabel())}
"""The kinds that a table can hold, by their stored names."""

Kind = TypeVar("Kind", bound=LabelKind)


def kind_from_options(
    multi_label: bool, numeric: bool, classes: object, spans: bool = False
) -> LabelKind:
    """Return the kind of label that a campaign's or a data set's options ask for."""
    if spans and (multi_label or numeric):
        raise ValueError("--spans goes with neither --multi-label nor --numeric.")
    if spans:
        return SpanLabel()
    if numeric and (multi_label or classes is not None):
        raise ValueError(
            "Numbers have no classes: --numeric goes with neither --classes nor --multi-label."
        )
    if numeric:
        return NumericLabel()
    return MultiLabel() if multi_label else ClassLabel()


def label_kind_for(y: Any, otherwise: Kind) -> Kind | ClassLabel:
    """Return the kind of label that ``y`` holds, for a model that takes ``otherwise``.

    Only the form of ``y`` tells one class per row from several.
    """
    if otherwise.is_numeric or otherwise.item != "row":
        return otherwise
    form = form_of(y)
    return MultiLabel(form) if form else ClassLabel()


def listed_classes(table: pd.DataFrame, column: str | None) -> list[str]:
    """Return the classes that a file's own metadata gives a column."""
    names = table.attrs.get(CLASS_NAMES, {}).get(column, [])
    return check_class_names(names, "The file's own list of classes")


def label_cells(
    table: pd.DataFrame,
    column: str,
    kind: LabelKind,
    classes: Sequence[str] | None,
    problems: Problems,
    empty_lists: EmptyLists = None,
) -> pd.Series:
    """Return a column's cells, spelled so that each can be parsed by itself."""
    if empty_lists not in (None, "none", "open"):
        raise ValueError(f'empty_lists must be "none" or "open", got {empty_lists!r}.')
    listed = listed_classes(table, column)
    return kind.normalise(LabelColumn(table[column], classes, listed, empty_lists), problems)


class LabelParser:
    """Reads cells as labels of one kind, over a fixed set of classes."""

    def __init__(self, kind: LabelKind, classes: Sequence[str]) -> None:
        kind.check_class_names(classes)
        self.kind = kind
        self._classes = ClassNames(classes)
        self._labels: dict[str, str | None] = {}

    def parse(self, cell: str) -> str | None:
        """Return the label that a cell means, or None if there is not exactly one."""
        if cell not in self._labels:
            self._labels[cell] = self.kind.parse(cell, self._classes)
        return self._labels[cell]

    def why_not(self, cell: str) -> str:
        """Say what is wrong with a cell that means no label."""
        return self.kind.why_not(cell, self._classes)

    def parse_column(self, cells: pd.Series, problems: Problems) -> list[str]:
        """Return the label of each cell, or "" for a blank one. Any other cell is a problem."""
        labels = {cell: self.parse(cell) or "" for cell in cells.unique()}
        unread = cells[cells.isin([cell for cell, label in labels.items() if cell and not label])]
        unknown = [cell for cell in unread.unique() if plain_label(cell)]
        for row, cell in unread[unread.isin(unknown)].items():
            problems.add(row, partial(self.why_not, cell))
        notice_missing(unread, "name it in --classes")
        return [labels[cell] for cell in cells.tolist()]
