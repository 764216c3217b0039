"""What the readers share: their options, the limits, and making a table of a grid of cells."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeAlias, TypeVar

import pandas as pd

from modal_bemps.runtime.loops import progress
from modal_bemps.tables.cells import folded

logger = logging.getLogger(__name__)

T = TypeVar("T")
Grid: TypeAlias = Sequence[Sequence[str]]

MAX_BYTES = 2_000_000_000
"""For a file, and again for what a compressed file unpacks to."""
MAX_ROWS = 5_000_000
MAX_CELLS = 100_000_000
MAX_CELL_LENGTH = 1_000_000
SEARCHED_ROWS = 200
"""How many rows at the top show the header and the separator."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the user said about a file, and what the caller expects of it."""

    encoding: str | None = None
    """For text with no byte-order mark. By default UTF-8, or else Windows-1252."""
    sheet_name: str | None = None
    """A workbook's sheet. By default the one visible sheet that has a key column."""
    header: bool = True
    """Without one, the columns are named "column 1", "column 2" and so on."""
    quotes: bool | None = None
    """Whether quotes enclose cells, or are part of the texts. By default the file shows which."""
    columns: Sequence[str] = ("id", "text", "label")
    """Names that the header may have. They tell it from a title above it."""
    keys: Sequence[str] = ("text",)
    """Names of the column that tells the table from a workbook's other sheets."""
    part_rows: int | None = None
    """Read so many rows at a time where the format allows it, and then any number of them."""


def check_bytes(size: int) -> None:
    """Refuse a file that holds ``size`` bytes, if that is too many."""
    if size > MAX_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_BYTES:,} bytes. Split it.")


def check_shape(n_rows: int, n_columns: int = 1) -> None:
    """Refuse a table of this shape, if it is too large."""
    if n_rows > MAX_ROWS:
        raise ValueError(f"it has more than the limit of {MAX_ROWS:,} rows. Split it.")
    if n_rows * n_columns > MAX_CELLS:
        raise ValueError(
            f"its {n_rows:,} rows and {n_columns:,} columns pass the limit of {MAX_CELLS:,} "
            "cells. Split it, or remove columns."
        )


def long_cell(row: int) -> ValueError:
    """Return the error for a cell beyond the limit."""
    return ValueError(
        f"row {row} has a cell longer than the limit of {MAX_CELL_LENGTH:,} characters."
    )


def in_parts(rows: Iterable[T], size: int | None) -> Iterator[list[T]]:
    """Yield at least one list of so many rows. With no size it has all, within the limit."""
    if size is None:
        whole = list(with_progress(islice(rows, MAX_ROWS + 1), "Reading"))
        check_shape(len(whole))
        yield whole
        return
    remaining = iter(rows)
    yield list(islice(remaining, size))
    while part := list(islice(remaining, size)):
        yield part


def with_progress(rows: Iterable[T], activity: str, total: int = 0) -> Iterator[T]:
    """Yield the rows, with a progress bar once that takes long. A total of 0 is unknown."""
    with progress(activity, total, "row") as bar:
        for count, row in enumerate(rows, 1):
            yield row
            if not count % 1000:
                bar.update(1000)


class Header(NamedTuple):
    """The header's place in the grid, and how many of the expected names it has."""

    at: int
    n_named: int


def find_header(grid: Grid, options: ReadOptions) -> Header:
    """Find the first row that has the expected names, or else the first of the usual width."""
    wanted = set(map(folded, options.columns if options.header else ()))
    rows = grid[:SEARCHED_ROWS]
    named = [len(wanted.intersection(map(folded, row))) for row in rows]
    widths = [_width(row) for row in rows]
    for at, n_named in enumerate(named):
        # One name alone may be a value, such as "text" in a column of message types, or a title.
        opens_table = not at or not widths[at - 1] or max(widths[:at]) < max(widths[at], 2)
        is_title = widths[at] == 1 and max(named[at:]) > 1
        if n_named > 1 or (n_named and opens_table and not is_title):
            return Header(at, n_named)
    counts = Counter(width for width in widths if width)
    usual = max(counts, key=lambda width: (counts[width], width), default=0)
    first_as_wide = next((at for at, width in enumerate(widths) if width >= usual), 0)
    return Header(first_as_wide, 0)


def table_below(
    grid: Grid, header: Header, options: ReadOptions, n_above: int = 0, first_number: int = 0
) -> pd.DataFrame:
    """Return the rows below the header, indexed by their numbers in the grid.

    For a file with no header, return every row, as wide as the one that ``header`` points to.
    For a part of a file, its own rows start after ``n_above``, and have numbers from the first.
    """
    if not grid:
        return pd.DataFrame()
    if options.header:
        names = tuple(grid[header.at])
        start = header.at + 1
    else:
        names = ("",) * len(grid[header.at])
        start = 0
    is_first_part = first_number <= start + 1
    n_titles = sum(map(_width, grid[: header.at]))
    if options.header and len(names) == 1 and n_titles and is_first_part:
        notice = "Row %d is read as the header, and the %d above it are left out. %s"
        logger.warning(notice, start, n_titles, "If they are data, pass --no-header.")
    start = max(start, n_above)
    check_shape(len(grid) - start)
    numbered = enumerate(grid[start:], first_number or start + 1)
    rows = {number: tuple(row) for number, row in numbered if row}
    check_shape(len(rows), len(names))
    _even_out(rows, grid[header.at], header.at + 1)
    if options.header and len(names) > 1:
        for number in [number for number, row in rows.items() if row == names]:
            logger.warning("Row %d repeats the header, and is left out.", number)
            del rows[number]
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=list(names), dtype=object)


def _even_out(rows: dict[int, tuple[str, ...]], first: Sequence[str], first_number: int) -> None:
    """Give every row as many cells as the table's first has, if no text is lost by that."""
    width = len(first)
    uneven = {number: row for number, row in rows.items() if len(row) != width}
    has_even_rows = len(uneven) < len(rows)
    for number, row in uneven.items():
        # In `1,Hello, world,` the surplus cell is empty, but only because the text was split.
        is_split = has_even_rows and any(c.startswith(" ") and c.strip() for c in row[1:])
        if len(row) > width and (is_split or _width(row) > width):
            raise ValueError(
                f"row {number} has {len(row)} cells, but row {first_number} has {width}. Put "
                "quotes around a text that holds the separator, or name the extra column."
            )
        rows[number] = row[:width] + ("",) * (width - len(row))
    short = [number for number, row in uneven.items() if len(row) < _width(first) and _width(row)]
    if short:
        logger.warning(
            "Cells are missing in %d of the rows: row %d has %d, but row %d has %d. The last "
            "columns are left empty there.",
            len(short),
            short[0],
            len(uneven[short[0]]),
            first_number,
            _width(first),
        )


def _width(row: Sequence[str]) -> int:
    """Return the number of a row's last cell that is not blank."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1].strip()), 0)
