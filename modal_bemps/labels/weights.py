"""Sample weights and class weights."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.class_weight import compute_class_weight

from modal_bemps.labels.arrays import Labels
from modal_bemps.rows.containers import Rows, take

Weights: TypeAlias = NDArray[np.float64]
ClassWeight: TypeAlias = Mapping[Any, float] | str | None


def check_sample_weight(sample_weight: Any, n_rows: int) -> Weights:
    """Return a new array with a weight per row."""
    weights = np.array(sample_weight, dtype=np.float64)
    if not weights.ndim:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight must hold one number for each of the {n_rows} rows, but has shape "
            f"{weights.shape}."
        )
    bad = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if bad.size:
        raise ValueError(
            f"sample_weight must be finite and at least 0, but position {bad[0]} holds "
            f"{weights[bad[0]]}."
        )
    return weights


def without_zero_weights(X: Rows, y: Labels, sample_weight: Any) -> tuple[Rows, Labels, Weights]:
    """Return the rows that count, with their labels and weights."""
    if sample_weight is None:
        return X, y, np.ones(len(y))
    weights = check_sample_weight(sample_weight, len(y))
    kept = np.flatnonzero(weights)
    if not len(kept):
        raise ValueError("Every sample weight is zero, so there is nothing to learn from.")
    return take(X, kept), y[kept], weights[kept]


def join_weights(known: Weights | None, given: Any, n_new: int, n_rows: int) -> Weights | None:
    """Return a weight per stored row. ``given`` is for the new rows or, as in modAL, for all."""
    if given is None and known is None:
        return None
    if np.shape(given) == (n_rows,):
        return check_sample_weight(given, n_rows)
    earlier = np.ones(n_rows - n_new) if known is None else known
    return np.concatenate([earlier, check_sample_weight(1 if given is None else given, n_new)])


def class_weights(class_weight: ClassWeight, y: Labels) -> Weights:
    """Return each label's weight. A class that ``class_weight`` doesn't name has weight 1."""
    classes, codes = np.unique(y, return_inverse=True)
    if class_weight == "balanced":
        return np.asarray(compute_class_weight("balanced", classes=classes, y=y)[codes])
    if not isinstance(class_weight, Mapping) or not all(
        0 < weight < np.inf for weight in class_weight.values()
    ):
        raise ValueError(
            "class_weight must be None, 'balanced' or a dict of class to a weight above 0, "
            f"got {class_weight!r}."
        )
    return np.array([class_weight.get(name, 1) for name in classes.tolist()], dtype=float)[codes]
