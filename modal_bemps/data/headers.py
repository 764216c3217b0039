"""Finding the header among the rows of a sheet, and making a table of what is below it."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import pandas as pd

from modal_bemps.data import limits
from modal_bemps.data.cells import folded

logger = logging.getLogger(__name__)

Grid: TypeAlias = Sequence[Sequence[str]]

SEARCHED_ROWS = 200


class Header(NamedTuple):
    """The header's place in the grid, and how many of the expected names it has."""

    at: int
    n_named: int


def find_header(grid: Grid, names: Sequence[str]) -> Header:
    """Find the first row that has the expected ``names``, or else the first of the usual width."""
    wanted, rows = set(map(folded, names)), grid[:SEARCHED_ROWS]
    named = [len(wanted.intersection(map(folded, row))) for row in rows]
    widths = [_width(row) for row in rows]
    for at, n_named in enumerate(named):
        # One name alone may be a value, such as "text" in a column of message types, or a title.
        opens_table = not at or not widths[at - 1] or max(widths[:at]) < max(widths[at], 2)
        is_title = widths[at] == 1 and max(named[at:]) > 1
        if n_named > 1 or (n_named and opens_table and not is_title):
            return Header(at, n_named)
    usual = max(Counter(filter(None, widths)).items(), key=lambda item: item[::-1], default=(0,))
    return Header(next((at for at, width in enumerate(widths) if width >= usual[0]), 0), 0)


def table_below(grid: Grid, header: Header) -> pd.DataFrame:
    """Return the rows below the header, indexed by their numbers in the grid, from 1."""
    if not grid:
        return pd.DataFrame()
    names = tuple(grid[header.at])
    width, rows, numbers = len(names), [], []
    limits.check_shape(len(grid) - header.at - 1, width)
    has_even_rows = any(len(row) == width for row in grid[header.at + 1 :])
    for number in range(header.at + 2, len(grid) + 1):
        row = tuple(grid[number - 1])
        if len(row) != width:
            # In `1,Hello, world,` the surplus cell is empty, but only because the text was split.
            is_split = has_even_rows and any(c.startswith(" ") and c.strip() for c in row[1:])
            if len(row) > width and (is_split or _width(row) > width):
                raise ValueError(
                    f"row {number} has {len(row)} cells, but the header in row "
                    f"{header.at + 1} has {width}. Put quotes around a text that holds the "
                    "separator, or name the extra column."
                )
            row = row[:width] + ("",) * (width - len(row))
        if row == names and width > 1:
            logger.warning("Row %d repeats the header, and is left out.", number)
        else:
            rows.append(row)
            numbers.append(number)
    return pd.DataFrame(rows, index=numbers, columns=list(names), dtype=object)


def _width(row: Sequence[str]) -> int:
    return next((at for at in range(len(row), 0, -1) if row[at - 1].strip()), 0)
