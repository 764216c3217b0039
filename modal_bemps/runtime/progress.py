"""Progress bars that appear only once work turns out to be long."""

import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

from tqdm.auto import tqdm

Listener: TypeAlias = Callable[[str, float], None]
"""Takes the activity, and the share of it that is done."""

_DELAY = 2  # Seconds.
_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


def progress(description: str, total: int, unit: str) -> tqdm:
    """Return a bar on standard error. ``TQDM_DISABLE=1`` turns all of them off."""
    if listener := _LISTENER.get():
        return _Reported(listener, description, total)
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    pause = 0.2 if watched else 10  # Redraw rarely when the output goes to a log file.
    options: dict[str, Any] = {"delay": _DELAY, "mininterval": pause, "leave": False}
    return tqdm(desc=description, total=total, unit=unit, **options)


def report_progress_to(listener: Listener) -> None:
    """From now on, tell the listener of this thread's long work, and draw no bars."""
    _LISTENER.set(listener)


class _Reported(tqdm):
    def __init__(self, listener: Listener, description: str, total: int) -> None:
        super().__init__(total=total, disable=True)
        self._listener, self._activity, self._began = listener, description, time.monotonic()

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        if self.total and time.monotonic() - self._began >= _DELAY:
            self._listener(self._activity, self.n / self.total)
