"""Label cells as other programs write them: R's NA, pandas' 1.0 and labelling tools' lists."""

import ast
import json
import logging
import re
import string
from collections.abc import Collection
from contextlib import suppress

import pandas as pd

from modal_bemps.tables.cells import as_number, as_text, folded

logger = logging.getLogger(__name__)

# Not "None" or "N/A", which people choose as classes.
_MISSING = frozenset(
    {"NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
    | {"#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"}  # Excel's and SPSS's.
    | {f".{letter}" for letter in ("", *string.ascii_lowercase)}  # Stata's and SAS's.
)
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(?:\.0+|,00?)")
_MANY_CLASSES = 12
SEPARATORS = (";", r"\|", r"\n", ",", r"(?<=\S)#(?=\S)")
"""Between labels in one cell, as patterns. The first that a cell has counts."""


def plain_label(cell: str) -> str:
    """Return the label that a cell stands for, or "" for none. Several stay as they are.

    >>> [plain_label(cell) for cell in ("1.0", "1.10", '["fault"]', "[]", "NA")]
    ['1', '1.10', 'fault', '', '']
    """
    label = cell.strip()
    items = _items(label)
    if items is not None and len(items) < 2:
        label = as_text(items[0]).strip() if items else ""
    whole = _WHOLE_NUMBER.fullmatch(label)
    if whole:
        return "0" if whole[1] == "-0" else whole[1]
    return "" if label in _MISSING or not folded(label) else label


def is_missing(cell: str) -> bool:
    """Tell whether a cell is some program's word for a missing value."""
    return cell.strip() in _MISSING


def has_several(cell: str) -> bool:
    """Tell whether a cell is a list of several labels."""
    return len(_items(cell.strip()) or ()) > 1


def is_empty_list(cell: str) -> bool:
    """Tell whether a cell is a list of no label."""
    return _items(cell.strip()) == []


def is_object(cell: str) -> bool:
    """Tell whether a cell is a structure, such as a span, that stands for no label."""
    return _parsed(cell.strip()) is not None and _items(cell.strip()) is None


def split_labels(cell: str) -> list[str]:
    """Return the labels in a cell that may hold several.

    >>> [split_labels(cell) for cell in ("a; b", "a|b", "a#b", '["a", "b"]', "C#", "")]
    [['a', 'b'], ['a', 'b'], ['a', 'b'], ['a', 'b'], ['C#'], []]
    """
    if is_object(cell):
        return [cell.strip()]
    items = _items(cell.strip())
    if items is None:
        separator = next((each for each in SEPARATORS if re.search(each, cell)), ";")
        items = list(re.split(separator, cell))
    labels = (as_text(item).strip() for item in items)
    return [label for label in labels if label]


def respelled(cells: pd.Series, spellings: dict[str, str]) -> pd.Series:
    """Return the cells, with those that are among the keys replaced."""
    return cells.map(lambda cell: spellings.get(cell, cell)).astype(object)


def _items(label: str) -> list[object] | None:
    """Return the labels in a list, in Label Studio's choices, or with a 1 in spaCy's categories."""
    match _parsed(label):
        case list(items) | {"choices": list(items)}:
            has_scores = len(items) > 1 and any(map(_is_fraction, items))
            is_nested = any(isinstance(item, list | tuple | dict) for item in items)
            return None if has_scores or is_nested else items
        case dict(marks) if all(mark in (0, 1) for mark in marks.values()):
            is_span = {"start", "end"} <= marks.keys()
            return None if is_span else [name for name, mark in marks.items() if mark]
    return None


def _is_fraction(value: object) -> bool:
    return isinstance(value, float) and bool(value % 1)


def _parsed(label: str) -> object:
    if label[:1] + label[-1:] in ("[]", "{}"):
        label = label.replace("' '", "', '")  # NumPy writes no commas.
        for parse in (json.loads, ast.literal_eval):  # pandas writes a list as Python does.
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                found = parse(label)
                return sorted(found) if isinstance(found, set) else found
    return None


def notice_missing(unlabelled: pd.Series, remedy: str) -> None:
    """Point out the cells such as NA among those that were read as no label."""
    found = unlabelled[unlabelled.isin([c for c in unlabelled.unique() if is_missing(c)])]
    if len(found):
        logger.warning(
            "%r is read as no label in %d of the rows, first in row %s. If it is a class, %s.",
            found.iloc[0].strip(),
            len(found),
            found.index[0],
            remedy,
        )


def notice_unlikely_classes(classes: Collection[str], n_labels: int) -> None:
    """Point out a class that seems mistyped, and labels that seem to be amounts or free text."""
    seen: dict[str, str] = {}
    for name in classes:
        first = seen.setdefault(as_number(name) or folded(name).rstrip(".,;"), name)
        if first != name:
            logger.warning("%r and %r are two classes, though they look like one.", first, name)
            break
    if len(classes) <= _MANY_CLASSES:
        return
    if all(map(as_number, classes)):
        logger.warning(
            "The labels are %d different numbers, and each is a class of its own. If they are "
            "ratings or amounts, pass --numeric.",
            len(classes),
        )
    elif len(classes) > n_labels / 2:
        notice = "The %d labels make %d classes. Check that the label column is the right one."
        logger.warning(notice, n_labels, len(classes))
