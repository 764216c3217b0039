"""Long loops: blocks of bounded memory, and progress bars that appear only when needed."""

import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeAlias

from tqdm.auto import tqdm

BLOCK = 1 << 19
"""Numbers in one block: a few megabytes, so that its temporaries stay in the CPU's cache."""

Listener: TypeAlias = Callable[[str, float], None]
"""Takes the activity, and the share of it that is done."""

_DELAY = 2  # Seconds.
_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


def blocks(n_rows: int, row_size: int, budget: int = BLOCK) -> Iterator[slice]:
    """Yield slices of at most ``budget`` numbers each, or of one row where a row is larger."""
    step = max(1, budget // max(1, row_size))
    for start in range(0, n_rows, step):
        yield slice(start, min(start + step, n_rows))


def progress(description: str, total: int, unit: str) -> tqdm:
    """Return a bar on standard error. ``TQDM_DISABLE=1`` turns all of them off."""
    listener = _LISTENER.get()
    if listener:
        return _Reported(listener, description, total)
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    pause = 0.2 if is_watched else 10  # Redraw rarely when the output goes to a log file.
    return tqdm(
        desc=description, total=total, unit=unit, delay=_DELAY, mininterval=pause, leave=False
    )


def report_progress_to(listener: Listener) -> None:
    """From now on, tell the listener of this thread's long work, and draw no bars."""
    _LISTENER.set(listener)


class _Reported(tqdm):
    """A bar that draws nothing, and tells a listener."""

    def __init__(self, listener: Listener, description: str, total: int) -> None:
        super().__init__(total=total, disable=True)
        self._listener = listener
        self._activity = description
        self._began = time.monotonic()

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        if self.total and time.monotonic() - self._began >= _DELAY:
            self._listener(self._activity, self.n / self.total)
