"""A number per row."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from modal_bemps.labels.arrays import Labels, check_length, one_per_row
from modal_bemps.labels.base import LabelKind

_STRATA = 5
_MOVED = 0.25
"""A number has changed if it moved by this share of the predictions' standard deviation."""


class NumericLabel(LabelKind):
    """Checked labels are finite floats."""

    name = "number"
    is_numeric = True
    needed_to_learn = "a label"

    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return a number per row."""
        values = one_per_row(y, name)
        check_length(len(values), n_rows, name)
        if values.dtype.kind == "c":
            raise ValueError(f"Complex data not supported: {name} must hold real numbers.")
        if values.dtype.kind not in "biuf":
            for position, value in enumerate(values.tolist()):
                if not isinstance(value, Real | np.bool_):
                    raise _not_a_number(name, position, value)
        values = values.astype(np.float64)
        if (bad := np.flatnonzero(~np.isfinite(values))).size:
            raise _not_a_number(name, bad[0], values[bad[0]].item())
        return values

    def join(self, known: Labels, new: Labels) -> Labels:
        """Return ``known`` followed by ``new``."""
        return np.concatenate([known, new])

    def strata(self, y: Labels) -> Labels:
        """Return each number's fifth of the range, by rank."""
        return (pd.Series(y).rank(method="first").to_numpy(np.intp) - 1) * _STRATA // len(y)

    def is_learnable(self, y: Labels) -> bool:
        """One number is enough to predict from."""
        return len(y) > 0

    def classes(self, y: Labels, declared: Any = None) -> Labels:
        """There are none."""
        return np.zeros(0)

    def codes(self, y: Labels, classes: Labels) -> NDArray[Any]:
        """Return the numbers themselves."""
        return y

    def share_changed(self, before: Any, after: Any) -> float:
        """Return the share of rows whose prediction has moved noticeably."""
        old = np.ravel(before).astype(float)
        new = np.ravel(after).astype(float)
        return float(np.mean(np.abs(new - old) > _MOVED * new.std()))

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Pearson's correlation is 0 where either side is constant."""
        varies = np.ptp(y) > 0 and np.ptp(outputs) > 0
        return {
            "correlation": float(np.corrcoef(y, outputs)[0, 1]) if varies else 0.0,
            "rmse": float(np.sqrt(np.square(y - outputs).mean())),
        }


def _not_a_number(name: str, position: int, value: object) -> ValueError:
    return ValueError(
        f"{name} must hold finite numbers, not NaN, infinity or text, but position {position} "
        f"holds {value!r:.60}."
    )
