"""Tables in text files: CSV, TSV and one text per line."""

import codecs
import csv
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

import pandas as pd

from modal_bemps.data import limits
from modal_bemps.data.headers import SEARCHED_ROWS, Header, find_header, table_below
from modal_bemps.data.options import ReadOptions
from modal_bemps.data.quotes import check_joined_lines, is_quoted

logger = logging.getLogger(__name__)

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


def read_delimited(text: TextIO, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """Read a table, whichever of the usual separators its header has."""
    return _read(text, _layout(text, options), options)


def read_lines(text: TextIO, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """Read one text per line, or a table such as Excel saves as "Unicode Text"."""
    layout = _layout(text, options)
    # A tab and the word "text" in some later line don't make a table.
    is_tabbed = layout.separator == "\t" and (not layout.header.at or layout.regularity > 0.5)
    if layout.header.n_named >= (1 if is_tabbed else 2) and layout.width > 1:
        return _read(text, layout, options)
    if _has_tabbed_lines(text):
        return _read(text, _layout(text, options, "\t"), options)
    text.seek(0)
    parts = limits.in_parts(enumerate(text, 1), options.part_rows)
    texts = ({number: line.rstrip("\r\n") for number, line in part} for part in parts)
    return (pd.Series(part, dtype=object).to_frame("text") for part in texts)


def _has_tabbed_lines(text: TextIO) -> bool:
    """Tell whether the lines have cells: a tab in each, or between two words in most."""
    text.seek(0)
    lines = [line for line in islice(text, SEARCHED_ROWS) if line.strip()]
    n_split = sum("\t" in line.strip() for line in lines)
    return n_split > (0 if all("\t" in line for line in lines) else len(lines) / 2)


def _layout(text: TextIO, options: ReadOptions, separators: str = _SEPARATORS) -> _Layout:
    layouts = []
    for separator in separators:
        text.seek(0)
        rows: list[list[str]] = []
        reader = csv.reader(
            text, delimiter=separator, quotechar=None if options.quotes is False else '"'
        )
        with _long_fields(), suppress(csv.Error):  # The whole read reports it, with its row.
            rows.extend(islice(reader, SEARCHED_ROWS))
        header = find_header(rows, options)
        body = [row for row in rows[header.at :] if row] or [[]]
        width = len(body[0])
        regularity = sum(len(row) == width for row in body) / len(body) if width > 1 else 0
        if not options.header and separator != "\t" and regularity <= 0.5:
            width, regularity = 1, 0  # Only some lines have it, so it is part of their texts.
        seconds = [row[1] for row in body if len(row) > 1 and row[1]]
        padded = [cell.startswith(" ") for cell in seconds]
        spaced = len(padded) > 1 and padded[0] and sum(padded) > len(padded) / 2
        layouts.append(_Layout(separator, header, width, regularity, spaced))
    return max(layouts, key=_likelihood)


def _likelihood(layout: _Layout) -> tuple[float, ...]:
    # Texts hold commas far more often than tabs.
    is_tabbed = layout.separator == "\t" and layout.regularity > 0.5
    return layout.header.n_named, is_tabbed, layout.regularity, layout.width


def _read(text: TextIO, layout: _Layout, options: ReadOptions) -> Iterator[pd.DataFrame]:
    if layout.width <= 1:
        layout = layout._replace(separator=_NO_SEPARATOR)
    with _long_fields():
        quotes = _has_quoting(text, layout) if options.quotes is None else options.quotes
        rows = _records(text, layout, quotes)
        top = list(islice(rows, layout.header.at + 1 if options.header else 0))
    parts, start = limits.in_parts(rows, options.part_rows), len(top)
    while True:
        with _long_fields():
            if (part := next(parts, None)) is None:
                return
        if layout.header.at and part[-1:] == [("```",)]:  # Copied from Markdown, with its fence.
            part = part[:-1]
        grid = [*top, *part]
        if not (options.header or top):  # Later parts are as wide as the first one's rows.
            top = part[: layout.header.at + 1]
        yield table_below(grid, layout.header, options, len(grid) - len(part), start + 1)
        start += len(part)


def _has_quoting(text: TextIO, layout: _Layout) -> bool:
    """Many programs write TSV, or a single column, with no quoting."""
    text.seek(0)
    if not any('"' in block for block in iter(partial(text.read, 1 << 20), "")):
        return True
    try:
        n_rows = sum(1 for _ in _records(text, layout, quotes=True))
    except ValueError:
        if layout.separator not in ("\t", _NO_SEPARATOR):
            raise
        rows = filter(None, islice(_records(text, layout, quotes=False), layout.header.at, None))
        if any(len(row) != layout.width or (len(row) == 1 and is_quoted(row[0])) for row in rows):
            raise
        if layout.width == 1:
            logger.warning("Quotes are read as part of the texts, and each line as one row.")
        return False
    text.seek(0)
    # We and Excel write CSV with a byte-order mark, and quote every cell that needs it.
    if layout.separator != "\t" and text.buffer.read(3) == codecs.BOM_UTF8:
        return True
    text.seek(0)
    if sum(1 for _ in text) > n_rows:
        check_joined_lines(text, layout.separator, layout.width)
    return True


def _records(text: TextIO, layout: _Layout, quotes: bool) -> Iterator[tuple[str, ...]]:
    dialect: dict[str, Any] = {
        "delimiter": layout.separator,
        "skipinitialspace": layout.spaced,
        "quotechar": '"' if quotes else None,
    }
    text.seek(0)
    above = islice(csv.reader(text, **dialect), layout.header.at)
    # Strict, because an unclosed quote would otherwise swallow the rows after it.
    reader, number = csv.reader(text, strict=True, **dialect), 1
    try:
        for row in chain(above, reader):
            yield tuple(row)
            number += 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.long_cell(number) from None
        raise ValueError(
            f"row {number} has a quote that is not closed where its cell ends. Close it, "
            'and write a quote inside a quoted text twice (""). If all quotes are part of the '
            "texts, pass --no-quotes."
        ) from error


@contextmanager
def _long_fields() -> Iterator[None]:
    """Raise the csv module's limit on a cell, which is global, only while we read."""
    with _FIELD_LIMIT_LOCK:
        before = csv.field_size_limit(limits.MAX_CELL_LENGTH)
        try:
            yield
        finally:
            csv.field_size_limit(before)
