"""How much a model's predictions have changed over its last labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

WINDOW, TOLERANCE = 100, 0.03
"""Predictions are stable once this many labels change less than this share of them."""

_MOVED = 0.25
"""A number has changed if it moved by this share of the predictions' standard deviation."""


def share_changed(before: Any, after: Any, *, numeric: bool) -> float:
    """Return the share of rows whose prediction differs."""
    if numeric:
        old, new = (np.ravel(each).astype(float) for each in (before, after))
        return float(np.mean(np.abs(new - old) > _MOVED * new.std()))
    pairs = zip(before, after, strict=True)
    return float(np.mean([_differ(old, new) for old, new in pairs]))


def window_start(n_labels: Sequence[int], window: int = WINDOW) -> int | None:
    """Return the latest round with at least ``window`` labels fewer than the last, if any."""
    return max((at for at, n in enumerate(n_labels) if n <= n_labels[-1] - window), default=None)


def _differ(old: Any, new: Any) -> bool:
    return bool((old != new).any() if isinstance(old, np.ndarray) else old != new)
