"""Class names, and the labels that people type for them."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from modal_bemps.labels.cells import (
    has_several,
    is_missing,
    is_object,
    notice_missing,
    plain_label,
    split_labels,
)
from modal_bemps.tables.cells import as_number, as_text, folded, unguarded
from modal_bemps.tables.problems import Problems


def check_classes(classes: Iterable[str], name: str = "classes") -> list[str]:
    """Return the names without stray spaces, if people can tell them apart."""
    if isinstance(classes, str):
        raise TypeError(f"{name} must be a list of names, got the one string {classes!r}.")
    names: dict[str, str] = {}
    for class_name in (as_text(value).strip() for value in classes):
        if not (key := folded(class_name)):
            raise ValueError(f"{name} has an empty name.")
        if key in names:
            raise ValueError(
                f"{name} has both {names[key]!r} and {class_name!r}. Names must differ in more "
                "than letter case and spaces."
            )
        names[key] = class_name
    return list(names.values())


def check_descriptions(classes: Iterable[str], name: str = "classes") -> dict[str, str | None]:
    """Return each class's description, from a list of names or a dict of name to description."""
    names = check_classes(classes, name)
    given = classes.values() if isinstance(classes, Mapping) else [None] * len(names)
    return {name: as_text(text).strip() or None for name, text in zip(names, given, strict=True)}


def classes_among(labels: Iterable[str]) -> list[str]:
    """Return the classes that a column shows, sorted, each in its most frequent spelling."""
    spellings: Counter[str] = Counter()
    for cell, count in Counter(labels).items():
        if not (has_several(cell) or is_object(cell)):
            spellings[plain_label(unguarded(cell.strip()))] += count
    names: dict[str, str] = {}
    for label, _count in spellings.most_common():
        names.setdefault(folded(label), " ".join(label.split()))
    return [names[key] for key in sorted(names) if key]


def checked_labels(cells: pd.Series, finder: "LabelParser", problems: Problems) -> list[str]:
    """Return the label of each cell, or "" for no label. Any other cell is a problem."""
    names = {cell: finder.find(cell) or "" for cell in cells.unique()}
    unlabelled = cells[cells.isin([cell for cell, name in names.items() if cell and not name])]
    unknown = [cell for cell in unlabelled.unique() if plain_label(cell)]
    for row, cell in unlabelled[unlabelled.isin(unknown)].items():
        problems.add(row, partial(finder.why_not, cell))
    notice_missing(unlabelled, "name it in --classes")
    return [names[cell] for cell in cells.tolist()]


class LabelParser:
    """Finds the class that a label means, whatever its case, its spaces or a spreadsheet did."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._by_name = {folded(name): name for name in classes}
        self._by_value: dict[str, list[str]] = {}
        for name in classes:
            self._by_value.setdefault(_value(name), []).append(name)
        self._found: dict[str, str | None] = {}

    def find(self, label: str) -> str | None:
        """Return the class, or None if there is not exactly one."""
        if label not in self._found:
            self._found[label] = self._search(label)
        return self._found[label]

    def value(self, label: str) -> Any:
        """Return a label that ``find`` gave, as a model takes it."""
        return label

    def classes_in(self, label: str) -> list[str]:
        """Return the classes in a label that ``find`` gave."""
        return [label]

    def why_not(self, label: str) -> str:
        """Say what is wrong with a label that means no class."""
        if is_object(label):
            return f"{label[:60]} is an object, such as a span or scores, and not a class."
        parts = split_labels(label)
        if has_several(label) or (
            len(parts) > 1 and (any(map(self.find, parts)) or ";" in label or "|" in label)
        ):
            return f"{label[:60]} is several labels, and a row takes one without --multi-label."
        names = list(self._by_name.values())
        if close := difflib.get_close_matches(folded(label)[:100], self._by_name, 1):
            hint = f"Did you mean {self._by_name[close[0]]!r}?"
        else:
            hint = f"The classes are {', '.join(names[:8])}{', ...' if len(names) > 8 else '.'}"
        return f"the label {label[:60]!r} is not a class. {hint}"

    def _search(self, label: str) -> str | None:
        key = folded(label)
        if is_missing(label):  # NA is not the class Na.
            return label.strip() if self._by_name.get(key) == label.strip() else None
        if name := self._by_name.get(key) or self._by_name.get(unguarded(key)):
            return name
        if (plain := plain_label(label)) in self._by_name.values():
            return plain
        fits = self._by_value.get(_value(unguarded(label.strip())), [])
        return fits[0] if len(fits) == 1 else None


def _value(label: str) -> str:
    """Return what the spellings of a label share: 7, 7.0, 007 and [7]."""
    plain = plain_label(label) or label
    return as_number(plain) or folded(plain)
