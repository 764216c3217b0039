"""How good predicted probabilities are. ``P`` is [rows, classes], ``y`` the true columns."""

from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

METRICS = {
    "entity_f1": "Entity F1",
    "accuracy": "Accuracy",
    "f1_weighted": "Weighted F1",
    "f1_micro": "Micro F1",
    "f1_macro": "Macro F1",
    "correlation": "Correlation",
    "rmse": "RMSE",
    "brier": "Brier score",
    "log_loss": "Log loss",
    "calibration_error": "Calibration error",
}
"""Each kind of label has some of them. A report ranks by the first that it has."""
LOSSES = ("rmse", "brier", "log_loss", "calibration_error")
"""Lower is better, and they are not shown in percent."""

WINDOW, TOLERANCE = 100, 0.03
"""Predictions are stable once this many labels change less than this share of them."""
_BINS = 15
_LEAST_PROBABILITY = 1e-15


def metrics_in(columns: Container[str]) -> list[str]:
    """Return the metrics among these columns, the main one first."""
    return [name for name in METRICS if name in columns]


def measure(P: NDArray[np.float64], y: NDArray[np.int64]) -> dict[str, float]:
    """Return every metric that takes the labels one by one."""
    from sklearn.metrics import accuracy_score, f1_score, log_loss, mean_squared_error

    predicted, one_hot = P.argmax(1), y[:, None] == np.arange(P.shape[1])
    # Clipped, since a class that the model has never seen has probability 0.
    clipped = P.clip(min=_LEAST_PROBABILITY)
    clipped /= clipped.sum(1, keepdims=True)
    return {
        "accuracy": float(accuracy_score(y, predicted)),
        "f1_weighted": float(f1_score(y, predicted, average="weighted", zero_division=0)),
        "f1_macro": float(f1_score(y, predicted, average="macro", zero_division=0)),
        "brier": float(mean_squared_error(one_hot, P) * P.shape[1]),
        "log_loss": float(log_loss(y, clipped, labels=np.arange(P.shape[1]))),
        "calibration_error": _calibration_error(P.max(1), predicted == y),
    }


def window_start(n_labels: Sequence[int], window: int = WINDOW) -> int | None:
    """Return the latest round with at least ``window`` labels fewer than the last, if any."""
    return max((at for at, n in enumerate(n_labels) if n <= n_labels[-1] - window), default=None)


def _calibration_error(confidence: NDArray[np.float64], correct: NDArray[np.bool_]) -> float:
    """Return the mean gap between confidence and accuracy, over bins (a, b] of confidence."""
    bins = np.searchsorted(np.arange(1, _BINS) / _BINS, confidence)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(correct))
