"""Cells: their text, how two compare, the guard against formulas, and lists of faulty ones."""

import datetime
import json
import logging
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

import numpy as np
import pandas as pd

logger = logging.getLogger(__name__)

CLASS_NAMES = "class names"
"""The key, in a table's ``attrs``, of the classes that a file lists for each column."""
# Screening tools' words for their two classes.
INCLUDE = ("include", "included", "relevant")
EXCLUDE = ("exclude", "excluded", "irrelevant", "not relevant")
MAX_SHOWN = 10
"""How many faulty rows a message lists."""

_NUMBER = re.compile(r"[+-]?[0-9]{1,40}([.,][0-9]{1,40})?([eE][+-]?[0-9]{1,2})?")


def as_text(value: object) -> str:
    """Return a typed cell as a person would write it. A missing value is the empty text."""
    if isinstance(value, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    if pd.isna(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value)


def folded(name: str) -> str:
    """Return what two names share when they differ only in letter case and spaces.

    >>> folded(" Card  Payment") == folded("card payment")
    True
    """
    plain = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(plain.casefold().split())


def as_number(cell: str) -> str | None:
    """Return the one spelling of the number that a spreadsheet takes the cell for, if any.

    >>> [as_number(cell) for cell in ("007", "7.0", "7E+00", "A7")]
    ['7', '7', '7', None]
    """
    if cell.isascii() and cell.isdigit():
        return cell.lstrip("0") or "0"
    if not _NUMBER.fullmatch(cell) or re.search(r",[0-9]{3}$", cell):  # 1,000 is 1 or 1000.
        return None
    digits = format(Decimal(cell.replace(",", ".")), "f")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


# A text's own apostrophes get one more, so that taking one away always restores the text.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def guarded(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula.

    >>> [guarded(cell) for cell in ("=1+1", "-5", "plain")]
    ["'=1+1", '-5', 'plain']
    """
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell


def unguarded(cell: str) -> str:
    """Take away the apostrophe that ``guarded`` would have put there."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


class Guards:
    """Finds out whether the apostrophes in a CSV or TSV file, whole or in parts, are our guards."""

    def __init__(self) -> None:
        self._n_guarded = 0
        self._has_formula = False

    def count(self, table: pd.DataFrame) -> None:
        """Count the guarded cells of one part, and look for a formula with no guard."""
        columns = (column.tolist() for _, column in table.items())
        for cells in [list(table.columns), *columns]:
            for cell in filter(_FORMULA.match, cells):
                if cell.startswith("'"):
                    self._n_guarded += 1
                elif guarded(cell) != cell:
                    self._has_formula = True

    def should_remove(self, *, is_our_export: bool) -> bool:
        """Tell whether the file has guards to remove, and say so in a notice."""
        if not self._n_guarded or self._has_formula:  # We would have guarded that one too.
            return False
        kept = "It is kept, since another program saved this file."
        logger.warning(
            "An apostrophe stands before = + - or @ in %d of the cells, as in our exports. %s",
            self._n_guarded,
            "It is removed." if is_our_export else kept,
        )
        return is_our_export


class Problems:
    """The faults found so far in one table."""

    def __init__(self, table_name: str) -> None:
        self._table_name = table_name
        self._lines: list[str] = []
        self._count = 0

    def add(self, row: int, cause: str | Callable[[], str]) -> None:
        """Note a fault. A cause that is slow to word can be a function, called only if shown."""
        self._count += 1
        if self._count <= MAX_SHOWN:
            self._lines.append(f"row {row}: {cause() if callable(cause) else cause}")

    def raise_any(self) -> None:
        """Raise one ValueError that lists the first faults, if there are any."""
        if not self._count:
            return
        lines = [f"Nothing was taken from {self._table_name}:", *self._lines]
        if self._count > MAX_SHOWN:
            lines.append(f"and {self._count - MAX_SHOWN:,} more.")
        raise ValueError("\n  ".join(lines))
