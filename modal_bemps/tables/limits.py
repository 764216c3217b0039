"""How large a table may be, and a count of its rows as they pass."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from modal_bemps.runtime.progress import progress

T = TypeVar("T")

MAX_BYTES = 2_000_000_000
"""For a file, and again for what a compressed file unpacks to."""
MAX_ROWS = 5_000_000
MAX_CELLS = 100_000_000
MAX_CELL_LENGTH = 1_000_000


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
