"""Rules for a learner's loop. Call one after each ``teach``: it returns whether to stop."""

from typing import Any

from modal_bemps.adapters.model import model_of
from modal_bemps.labels.metrics import TOLERANCE, WINDOW, window_start
from modal_bemps.rows.containers import Rows, as_rows, count, not_empty
from modal_bemps.runtime.arguments import check_count, check_positive
from modal_bemps.strategies.bemps import bemps_coremse

_N_BEST = 20


class LabelBudget:
    """Stop once the learner holds ``n_labels`` labelled rows."""

    def __init__(self, n_labels: int) -> None:
        self.n_labels = check_count("n_labels", n_labels)

    def __call__(self, learner: Any) -> bool:
        """Tell whether to stop."""
        return _n_labels(learner) >= self.n_labels


class StablePredictions:
    """Stop once the last ``window`` labels changed under ``tolerance`` of the predictions at ``X``.

    ``X`` is a fixed sample of the pool, of about a thousand rows. A rare class can still be
    missing when the rest is stable.
    """

    def __init__(self, X: Rows, *, tolerance: float = TOLERANCE, window: int = WINDOW) -> None:
        self.X = not_empty(as_rows(X), "X")
        self.tolerance = check_positive("tolerance", tolerance, maximum=1)
        self.window = check_count("window", window)
        self._predictions: dict[int, Any] = {}  # By the number of labels that they were made with.

    def __call__(self, learner: Any) -> bool:
        """Tell whether to stop."""
        model = model_of(learner)
        if model.is_cold(learner):
            return False
        latest = learner.predict(self.X)
        self._predictions[_n_labels(learner)] = latest
        start = window_start(list(self._predictions), self.window)
        if start is None:
            return False
        before = list(self._predictions.values())[start]
        return model.label_kind.share_changed(before, latest) < self.tolerance


class SmallGain:
    """Stop once the expected gain at ``X`` is under ``share`` of the largest that it has been.

    The gain is the mean CoreMSE score of the 20 best rows of ``X``, a fixed sample of the pool.
    """

    def __init__(self, X: Rows, *, share: float = 0.1) -> None:
        self.X = not_empty(as_rows(X), "X")
        self.share = check_positive("share", share, maximum=1)
        self._largest = 0.0

    def __call__(self, learner: Any) -> bool:
        """Tell whether to stop."""
        if model_of(learner).is_cold(learner):
            return False
        size = min(_N_BEST, count(self.X))
        _, scores = bemps_coremse(
            learner, self.X, size, diversify=False, random_state=0, return_scores=True
        )
        gain = float(scores.mean())
        self._largest = max(self._largest, gain)
        return gain < self.share * self._largest


def _n_labels(learner: Any) -> int:
    if not hasattr(learner, "y_training"):
        raise TypeError(f"A stopping rule takes an ActiveLearner, got {type(learner).__name__}.")
    return 0 if learner.y_training is None else len(learner.y_training)
