"""Tables in text files: CSV, TSV and one text per line."""

import codecs
import csv
import gzip
import io
import logging
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice, tee
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

import charset_normalizer
import pandas as pd

from modal_bemps.tables import grids
from modal_bemps.tables.grids import (
    SEARCHED_ROWS,
    Header,
    ReadOptions,
    check_bytes,
    find_header,
    in_parts,
    long_cell,
    table_below,
)

logger = logging.getLogger(__name__)

# Given every code page, the library misreads French and German.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\xc2-\xc5\xd0\xd1][\x80-\xbf]|[\xe2\xf0][\x80-\x9f]{2}"
)
"""Windows-1252 takes nearly any bytes, also a word of another alphabet, or damaged UTF-8."""
_SAMPLED_LINES = 2000
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
"""A cell that is enclosed in quotes as a CSV writer would do it."""
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\uffff"  # Not a character, so it splits nothing.
_FIELD_LIMIT_LOCK = threading.Lock()


@contextmanager
def open_text(path: Path, encoding: str | None, *, is_limited: bool) -> Iterator[TextIO]:
    """Open a file as text, with its line endings as they are. It may be read more than once."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as stream:
            if is_limited and opener is gzip.open:
                check_bytes(stream.seek(grids.MAX_BYTES + 1))
            sample = _sample(stream)
            chosen = _encoding_of(sample, encoding)
            text = io.TextIOWrapper(stream, chosen, newline="")
            _check_decodes(text)
            if chosen == "cp1252" and not encoding:
                _notice_code_page(path, text)
            text.seek(0)
            yield text
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is not a whole gzip file: {error}.") from error


def _sample(stream: IO[bytes]) -> bytes:
    """Return what tells encodings apart: a byte-order mark, or else the lines that aren't ASCII."""
    stream.seek(0)
    start = stream.read(4)
    if start.startswith((codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE)):
        return start
    stream.seek(0)
    return b"".join(islice((line for line in stream if not line.isascii()), _SAMPLED_LINES))


def _encoding_of(sample: bytes, named: str | None) -> str:
    """Choose the encoding by a byte-order mark, else the user's word, else ``_ENCODINGS``."""
    # No ranking by the library, which finds UTF-8 full of symbols unlikely.
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if named and not (match and match.bom):
        try:
            "".encode(named)
        except LookupError:
            raise ValueError(f"there is no encoding {named!r}. Try utf-8 or cp1252.") from None
        return named
    if not match or sample.startswith(codecs.BOM_UTF8) or _NOT_WESTERN.search(sample):
        return "utf-8-sig"
    return match.encoding


def _check_decodes(text: io.TextIOWrapper) -> None:
    text.seek(0)
    try:
        if "\0" in text.readline(200):
            raise ValueError(
                "it is not text, or it is UTF-16 with no byte-order mark. Check its extension, or "
                "pass --encoding utf-16-le or utf-16-be."
            )
        while text.read(1 << 20):
            pass
    except UnicodeError:
        text.seek(0)
        text.reconfigure(errors="replace")
        line = next((n for n, line in enumerate(text, 1) if "\ufffd" in line), 1)
        raise ValueError(
            f"line {line} is not valid {text.encoding.removesuffix('-sig')}. Name its encoding "
            "with --encoding, or save it as UTF-8."
        ) from None


def _notice_code_page(path: Path, text: io.TextIOWrapper) -> None:
    """Quote the first line that isn't ASCII, in which a person sees a wrong code page at once."""
    text.seek(0)
    for number, line in enumerate(text, 1):
        found = _NOT_ASCII.search(line)
        if found:
            logger.warning(
                "%s is not UTF-8, so it is read as Windows-1252. Line %d then reads %r. If that is "
                "wrong, pass --encoding.",
                path,
                number,
                line[max(found.start() - 40, 0) :][:120].rstrip(),
            )
            return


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
    parts = in_parts(enumerate(text, 1), options.part_rows)
    texts = ({number: line.rstrip("\r\n") for number, line in part} for part in parts)
    return (pd.Series(part, dtype=object).to_frame("text") for part in texts)


def _has_tabbed_lines(text: TextIO) -> bool:
    """Tell whether the lines have cells: a tab in each, or between two words in most."""
    text.seek(0)
    lines = [line for line in islice(text, SEARCHED_ROWS) if line.strip()]
    n_split = sum("\t" in line.strip() for line in lines)
    if all("\t" in line for line in lines):
        return n_split > 0
    return n_split > len(lines) / 2


def _layout(text: TextIO, options: ReadOptions, separators: str = _SEPARATORS) -> _Layout:
    """Return the layout by the separator that fits the first rows best."""
    layouts = [_layout_by(separator, text, options) for separator in separators]
    return max(layouts, key=_likelihood)


def _layout_by(separator: str, text: TextIO, options: ReadOptions) -> _Layout:
    text.seek(0)
    quote = None if options.quotes is False else '"'
    reader = csv.reader(text, delimiter=separator, quotechar=quote)
    rows: list[list[str]] = []
    with _long_fields(), suppress(csv.Error):  # The whole read reports it, with its row.
        rows.extend(islice(reader, SEARCHED_ROWS))
    header = find_header(rows, options)
    body = [row for row in rows[header.at :] if row] or [[]]
    width = len(body[0])
    regularity = sum(len(row) == width for row in body) / len(body) if width > 1 else 0
    if not options.header and separator != "\t" and regularity <= 0.5:
        width, regularity = 1, 0  # Only some lines have it, so it is part of their texts.
    second_cells = [row[1] for row in body if len(row) > 1 and row[1]]
    padded = [cell.startswith(" ") for cell in second_cells]
    spaced = len(padded) > 1 and padded[0] and sum(padded) > len(padded) / 2
    return _Layout(separator, header, width, regularity, spaced)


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
    parts = in_parts(rows, options.part_rows)
    start = len(top)
    while True:
        with _long_fields():
            part = next(parts, None)
        if part is None:
            return
        if layout.header.at and part[-1:] == [("```",)]:  # Copied from Markdown, with its fence.
            part = part[:-1]
        grid = [*top, *part]
        if not (options.header or top):  # Later parts are as wide as the first one's rows.
            top = part[: layout.header.at + 1]
        yield table_below(grid, layout.header, options, len(grid) - len(part), start + 1)
        start += len(part)


def _has_quoting(text: TextIO, layout: _Layout) -> bool:
    """Tell whether quotes enclose cells. Many programs write TSV or one column without that."""
    text.seek(0)
    if not any('"' in block for block in iter(partial(text.read, 1 << 20), "")):
        return True
    try:
        n_rows = sum(1 for _ in _records(text, layout, quotes=True))
    except ValueError:
        if layout.separator not in ("\t", _NO_SEPARATOR):
            raise
        rows = filter(None, islice(_records(text, layout, quotes=False), layout.header.at, None))
        if any(
            len(row) != layout.width or (len(row) == 1 and _QUOTED.fullmatch(row[0]))
            for row in rows
        ):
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
        _check_joined_lines(text, layout.separator, layout.width)
    return True


def _check_joined_lines(text: TextIO, separator: str, width: int) -> None:
    """Refuse a cell of several lines, each of which could be a whole row."""
    first = None
    for number, lines in enumerate(_lines_of_rows(text, separator), 1):
        if len(lines) > 1:
            if _could_be_rows(lines, separator, width):
                first = first or f"the quote in row {number} joins {len(lines)} lines into one row"
            elif separator != "\t":
                return
        elif separator != "\t" and (lines[0].startswith('"') or f'{separator}"' in lines[0]):
            return  # Outside TSV, another quoted cell is evidence enough.
    if first:
        raise ValueError(
            f"{first}, though each could be a row of its own. Pass --no-quotes if quotes are part "
            "of the texts, or --quotes if they enclose cells."
        )


def _lines_of_rows(text: TextIO, separator: str) -> Iterator[list[str]]:
    text.seek(0)
    lines, copies = tee(text)
    reader = csv.reader(copies, delimiter=separator)
    n_read = 0
    for _row in reader:
        yield list(islice(lines, reader.line_num - n_read))
        n_read = reader.line_num


def _could_be_rows(lines: list[str], separator: str, width: int) -> bool:
    # Excel ends a row with CR LF, and a line within a cell with LF.
    endings = {line[len(line.rstrip("\r\n")) :] for line in lines} - {""}
    counts = [line.count(separator) for line in lines if line.strip()]
    # In TSV a row may lack its last, empty cells. A tab within the quotes is suspicious enough.
    holds_tabs = separator == "\t" and sum(counts) > max(counts) == width - 1
    return len(endings) == 1 and (set(counts) == {width - 1} or holds_tabs)


def _records(text: TextIO, layout: _Layout, quotes: bool) -> Iterator[tuple[str, ...]]:
    dialect: dict[str, Any] = {
        "delimiter": layout.separator,
        "skipinitialspace": layout.spaced,
        "quotechar": '"' if quotes else None,
    }
    text.seek(0)
    above = islice(csv.reader(text, **dialect), layout.header.at)
    # Strict, because an unclosed quote would otherwise swallow the rows after it.
    reader = csv.reader(text, strict=True, **dialect)
    number = 1
    try:
        for row in chain(above, reader):
            yield tuple(row)
            number += 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise long_cell(number) from None
        raise ValueError(
            f"row {number} has a quote that is not closed where its cell ends. Close it, "
            'and write a quote inside a quoted text twice (""). If all quotes are part of the '
            "texts, pass --no-quotes."
        ) from error


@contextmanager
def _long_fields() -> Iterator[None]:
    """Raise the csv module's limit on a cell, which is global, only while we read."""
    with _FIELD_LIMIT_LOCK:
        before = csv.field_size_limit(grids.MAX_CELL_LENGTH)
        try:
            yield
        finally:
            csv.field_size_limit(before)
