"""Cutting work into pieces of bounded memory."""

from collections.abc import Iterator

BLOCK = 1 << 19
"""Numbers in one block: a few megabytes, so that its temporaries stay in the CPU's cache."""


def blocks(n_rows: int, row_size: int, budget: int = BLOCK) -> Iterator[slice]:
    """Yield slices of at most ``budget`` numbers each, or of one row where a row is larger."""
    step = max(1, budget // max(1, row_size))
    for start in range(0, n_rows, step):
        yield slice(start, min(start + step, n_rows))
