"""Grouping a table's rows by one column: by its values, or if they are dates by their months."""

import re

import pandas as pd

from modal_bemps.tables.cells import folded
from modal_bemps.tables.dates import is_day_first

BLANK = "(blank)"

_TIME = r"(?:[ T,].*)?"
_YEAR_FIRST = re.compile(rf"((?:19|20)\d\d)(?:[-/.](\d\d?)[-/.]\d\d?|(\d\d)[0-3]\d){_TIME}")
# With dots and a short year, each part has two digits. Otherwise it is a version, such as 1.2.10.
_YEAR_LAST = re.compile(
    rf"(?!\d\.\d+\.\d\d$|\d+\.\d\.\d\d$)(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){_TIME}"
)
_MONTH_NAME = re.compile(r"(?i)(?=.*\d\D+\d).*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")
_MIN_DATE_SHARE = 0.9
_FIRST_SHORT_YEAR = 1969


def groups_of(cells: pd.Series) -> pd.Series:
    """Return each row's group. Letter case doesn't count, and a date's group is like 2030-12.

    >>> groups_of(pd.Series(["31/12/2030", "2030-12-01 09:30", "5 Jan 2031", ""])).tolist()
    ['2030-12', '2030-12', '2031-01', '(blank)']
    """
    cells = cells.str.strip()
    filled = cells[cells != ""]
    distinct = filled.unique().tolist()
    patterns = _YEAR_FIRST.fullmatch, _YEAR_LAST.fullmatch, _MONTH_NAME.match
    dates = [cell for cell in distinct if any(matches(cell) for matches in patterns)]
    are_dates = len(filled) and filled.isin(dates).mean() >= _MIN_DATE_SHARE
    names = _months(dates, str(cells.name)) if are_dates else {}
    spellings: dict[str, str] = {}
    for cell in distinct:
        names.setdefault(cell, spellings.setdefault(folded(cell), cell))
    return cells.map(names).fillna(BLANK).astype(object)


def _months(cells: list[str], column: str) -> dict[str, str]:
    """Return the month of each cell that is a date."""
    numeric = {cell: match for cell in cells for match in [_YEAR_LAST.fullmatch(cell)] if match}
    order_matters = [cell for cell, match in numeric.items() if int(match[1]) != int(match[3])]
    month_group = 3 if is_day_first(order_matters, column) else 1
    months = {}
    for cell in cells:
        year_first = _YEAR_FIRST.fullmatch(cell)
        if year_first:
            year, month = int(year_first[1]), int(year_first[2] or year_first[3])
        elif cell in numeric:
            year, month = int(numeric[cell][4]), int(numeric[cell][month_group])
        else:
            date = pd.to_datetime(cell, errors="coerce")
            year, month = (0, 0) if pd.isna(date) or date.year < 1900 else (date.year, date.month)
        if year < 100:
            year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
        if 1 <= month <= 12:
            months[cell] = f"{year}-{month:02}"
    return months
