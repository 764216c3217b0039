"""Grouping a table's rows by one column: by its values, or if they are dates by their months."""

import re

import pandas as pd

from modal_bemps.tables.cells import folded

BLANK = "(blank)"

_TIME = r"(?:[ T,].*)?"
_YEAR_FIRST = re.compile(rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.]\d\d?{_TIME}")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){_TIME}")
_MONTH_NAME = re.compile(r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b", re.I)
_MIN_DATE_SHARE = 0.9


def groups_of(cells: pd.Series) -> pd.Series:
    """Return each row's group. Letter case doesn't count, and a date's group is like 2030-12.

    >>> groups_of(pd.Series(["31/12/2030", "2030-12-01 09:30", "5 Jan 2031", ""])).tolist()
    ['2030-12', '2030-12', '2031-01', '(blank)']
    """
    cells = cells.str.strip()
    filled = cells[cells != ""]
    distinct = filled.unique().tolist()
    names = _months(distinct, str(cells.name))
    if len(filled) and filled.isin(names).mean() < _MIN_DATE_SHARE:
        names = {}
    spellings: dict[str, str] = {}
    for cell in distinct:
        names.setdefault(cell, spellings.setdefault(folded(cell), cell))
    return cells.map(names).fillna(BLANK).astype(object)


def _months(cells: list[str], column: str) -> dict[str, str]:
    """Return the month of each cell that is a date."""
    numeric = {cell: match for cell in cells for match in [_YEAR_LAST.fullmatch(cell)] if match}
    month_group = _month_group(list(numeric.values()), column)
    months = {}
    for cell in cells:
        year_first = _YEAR_FIRST.fullmatch(cell)
        if year_first:
            year, month = int(year_first["year"]), int(year_first["month"])
        elif cell in numeric:
            year, month = int(numeric[cell][4]), int(numeric[cell][month_group])
        elif _MONTH_NAME.search(cell) and len(re.findall(r"\d+", cell)) > 1:
            date = pd.to_datetime(cell, errors="coerce")
            year, month = (0, 0) if pd.isna(date) else (date.year, date.month)
        else:
            continue
        if 1 <= month <= 12:
            months[cell] = f"{year + 2000 if year < 100 else year}-{month:02}"
    return months


def _month_group(dates: list[re.Match[str]], column: str) -> int:
    """Return which part is the month, in dates such as 31/12/2030."""
    is_day_first = any(int(date[1]) > 12 for date in dates)
    is_month_first = any(int(date[3]) > 12 for date in dates)
    if is_day_first != is_month_first:
        return 3 if is_day_first else 1
    unclear = [date[0] for date in dates if date[2] != "." and int(date[1]) != int(date[3])]
    if unclear:
        raise ValueError(
            f"In the column {column!r}, it can't be told whether dates such as {unclear[0]!r} have "
            "the day or the month first. Write them like 2030-12-31."
        )
    return 3
