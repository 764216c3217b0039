"""Tables in text files: CSV, TSV and one text per line."""

import csv
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple, TextIO

import pandas as pd

from modal_bemps.data import limits
from modal_bemps.data.headers import SEARCHED_ROWS, Header, find_header, table_below

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\uffff"  # Not a character, so it splits nothing.
_FIELD_LIMIT_LOCK = threading.Lock()


class _Layout(NamedTuple):
    separator: str
    header: Header
    width: int
    regularity: float
    """The share of the first rows that are as wide as the header."""
    spaced: bool
    """Whether a space follows the separator in the header and most rows: ``1, "a text", x``."""


def read_delimited(text: TextIO, names: Sequence[str]) -> pd.DataFrame:
    """Read a table, whichever of the usual separators its header has."""
    with _long_fields():
        return _read(text, _layout(text, names))


def read_lines(text: TextIO, names: Sequence[str]) -> pd.DataFrame:
    """Read one text per line, or the table that Excel saves as "Unicode Text"."""
    with _long_fields():
        layout = _layout(text, names)
        # A tab and the word "text" in some later line don't make a table.
        is_tabbed = layout.separator == "\t" and (not layout.header.at or layout.regularity > 0.5)
        if layout.header.n_named >= (1 if is_tabbed else 2) and layout.width > 1:
            return _read(text, layout)
    text.seek(0)
    lines = limits.counted(islice(text, limits.MAX_ROWS + 1), "Reading")
    texts = [line.rstrip("\r\n") for line in lines]
    return pd.DataFrame({"text": texts}, index=range(1, len(texts) + 1), dtype=object)


def _layout(text: TextIO, names: Sequence[str]) -> _Layout:
    layouts = []
    for separator in _SEPARATORS:
        text.seek(0)
        rows: list[list[str]] = []
        with suppress(csv.Error):  # The whole read reports it, with its row.
            rows.extend(islice(csv.reader(text, delimiter=separator), SEARCHED_ROWS))
        header = find_header(rows, names)
        body = [row for row in rows[header.at :] if row] or [[]]
        width = len(body[0])
        regularity = sum(len(row) == width for row in body) / len(body) if width > 1 else 0
        seconds = [row[1] for row in body if len(row) > 1 and row[1]]
        padded = [cell.startswith(" ") for cell in seconds]
        spaced = len(padded) > 1 and padded[0] and sum(padded) > len(padded) / 2
        layouts.append(_Layout(separator, header, width, regularity, spaced))
    return max(layouts, key=lambda layout: (layout.header.n_named, layout.regularity, layout.width))


def _read(text: TextIO, layout: _Layout) -> pd.DataFrame:
    separator = layout.separator if layout.width > 1 else _NO_SEPARATOR
    try:
        grid = _grid(text, layout.header, delimiter=separator, skipinitialspace=layout.spaced)
    except ValueError:
        # Many programs write TSV with no quoting, so there a text may open with a bare quote.
        if separator != "\t":
            raise
        grid = _grid(text, layout.header, delimiter=separator, quoting=csv.QUOTE_NONE)
        if any(len(row) not in (0, layout.width) for row in grid[layout.header.at :]):
            raise
    return table_below(grid, layout.header)


def _grid(text: TextIO, header: Header, **dialect: Any) -> list[tuple[str, ...]]:
    text.seek(0)
    grid = [tuple(row) for row in islice(csv.reader(text, **dialect), header.at)]
    # Strict, because an unclosed quote would otherwise swallow the rows after it.
    reader = csv.reader(text, strict=True, **dialect)
    try:
        grid.extend(map(tuple, limits.counted(islice(reader, limits.MAX_ROWS + 2), "Reading")))
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.long_cell(len(grid) + 1) from None
        raise ValueError(
            f"row {len(grid) + 1} has a quote that is not closed where its cell ends. Close it, "
            'and write a quote inside a quoted text twice ("").'
        ) from error
    return grid


@contextmanager
def _long_fields() -> Iterator[None]:
    """Raise the csv module's limit on a cell, which is global, only while we read."""
    with _FIELD_LIMIT_LOCK:
        before = csv.field_size_limit(limits.MAX_CELL_LENGTH)
        try:
            yield
        finally:
            csv.field_size_limit(before)
