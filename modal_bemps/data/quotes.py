"""Telling quotes that enclose a cell from quotes that belong to two rows' texts."""

import csv
import re
from collections.abc import Iterator
from itertools import islice, tee
from typing import TextIO

_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def is_quoted(cell: str) -> bool:
    """Tell whether a cell is enclosed in quotes as a CSV writer would do it."""
    return bool(_QUOTED.fullmatch(cell))


def check_joined_lines(text: TextIO, separator: str, width: int) -> None:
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
    reader, n_read = csv.reader(copies, delimiter=separator), 0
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
