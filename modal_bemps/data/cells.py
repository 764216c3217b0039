"""Single cells: their text, and how two compare."""

import datetime
import json
import re
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd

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
