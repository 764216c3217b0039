"""Reading the cells of each kind of label. A finder spells each label in one way, as text."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from modal_bemps.labels.cells import SEPARATORS, is_empty_list, plain_label, split_labels
from modal_bemps.labels.names import LabelParser, classes_among
from modal_bemps.tables.cells import as_number, folded, unguarded

Kind: TypeAlias = Literal["class", "multi_label", "number"]

NONE = "(none)"
"""The label of a row to which no class applies."""
_NONE_SPELLINGS = (NONE, "none", "none apply")
_MOST_PARTS = 8


def kind_of(multi_label: bool, numeric: bool, classes: object) -> Kind:
    """Return the kind of label that these options ask for."""
    if numeric and (multi_label or classes is not None):
        raise ValueError(
            "Numbers have no classes: --numeric goes with neither --classes nor --multi-label."
        )
    return "number" if numeric else "multi_label" if multi_label else "class"


def finder_for(kind: Kind, classes: Sequence[str]) -> LabelParser:
    """Return what reads this kind of label."""
    return {"class": LabelParser, "multi_label": LabelSetFinder, "number": NumberFinder}[kind](
        classes
    )


def labels_among(cells: Iterable[str]) -> list[str]:
    """Return the classes that a column with several labels per cell shows."""
    counts = Counter(cells).items()
    found = (label for cell, n in counts for label in split_labels(unguarded(cell)) * n)
    return [name for name in classes_among(found) if folded(name) not in _NONE_SPELLINGS]


def joined(names: Iterable[str]) -> str:
    """Return the one spelling of a row's labels."""
    return ";".join(sorted(set(names))) or NONE


class LabelSetFinder(LabelParser):
    """Finds any number of classes in a cell."""

    def __init__(self, classes: Sequence[str]) -> None:
        if unfit := [name for name in classes if ";" in name or folded(name) == NONE]:
            raise ValueError(
                f"With several labels per row, no class can be called {NONE} or hold a semicolon, "
                f"as {unfit[0]!r} does. Rename it."
            )
        super().__init__(classes)
        self._one = LabelParser(classes)

    def value(self, label: str) -> list[str]:
        """Return the classes."""
        return [] if label == NONE else label.split(";")

    classes_in = value

    def why_not(self, label: str) -> str:
        """Name the first part that is no class."""
        unknown = (part for part in split_labels(label) if not self._one.find(part))
        return self._one.why_not(next(unknown, label))

    def _search(self, label: str) -> str | None:
        if name := self._one.find(label):
            return name
        if folded(label) in _NONE_SPELLINGS or is_empty_list(label):
            return NONE
        # A class's own name may hold one of the separators, so each is tried.
        label = unguarded(label)
        listed = [self._one.find(part) for part in split_labels(label)]
        if listed and all(listed) and label.lstrip().startswith(("[", "{")):
            return joined(filter(None, listed))
        found = (self._longest_first(re.split(f"({each})", label)) for each in SEPARATORS)
        return next((joined(names) for names in found if names), None)

    def _longest_first(self, pieces: list[str]) -> list[str] | None:
        """Return the classes that parts, with a separator between each two, add up to."""
        from_here: dict[int, list[str]] = {len(pieces) + 1: []}
        for start in range(len(pieces) - 1, -1, -2):
            for end in range(start + 2, min(start + 2 * _MOST_PARTS, len(pieces) + 1) + 1, 2):
                text = "".join(pieces[start : end - 1])
                if end in from_here and ((name := self._one.find(text)) or not text.strip()):
                    from_here[start] = [*filter(None, [name]), *from_here[end]]
        return from_here.get(0)


class NumberFinder(LabelParser):
    """Finds a number, with a decimal point or a decimal comma."""

    def value(self, label: str) -> float:
        """Return the number."""
        return float(label)

    def why_not(self, label: str) -> str:
        """Say what is expected."""
        if re.fullmatch(r"[+-]?[0-9]{1,3},[0-9]{3}", label.strip()):
            return f"the label {label!r} could be two numbers. Use a decimal point, or no comma."
        return f"the label {label[:60]!r} is not a number such as 3 or -0.25."

    def _search(self, label: str) -> str | None:
        cell = plain_label(unguarded(label.strip())).replace("\N{MINUS SIGN}", "-")
        cell = re.sub(r"^([+-]?)(?=[.,][0-9])", r"\g<1>0", cell)
        number = as_number(re.sub(r"^([+-]?(?:0|[0-9]{4,})),", r"\1.", cell))
        return number if number and math.isfinite(float(number)) else None
