"""Cutting work into blocks of bounded memory, and into parallel jobs."""

from collections.abc import Iterator
from typing import Literal

from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel

BLOCK = 1 << 19
"""Numbers in one block: a few megabytes, so that its temporaries stay in the CPU's cache."""


def blocks(n_rows: int, row_size: int, budget: int = BLOCK) -> Iterator[slice]:
    """Yield slices of at most ``budget`` numbers each, or of one row where a row is larger."""
    step = max(1, budget // max(1, row_size))
    for start in range(0, n_rows, step):
        yield slice(start, min(start + step, n_rows))


def streaming(n_jobs: int | None, order: Literal["generator", "generator_unordered"]) -> Parallel:
    """Return a runner that yields results as they come, or at the end if the back end can't."""
    backend, _ = get_active_backend()
    can_stream = backend.supports_return_generator
    return Parallel(n_jobs, return_as=order if can_stream else "list", batch_size=1)
