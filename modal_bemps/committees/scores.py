"""What a classifier's ``score`` returns."""

from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score

from modal_bemps.targets.base import Target
from modal_bemps.targets.label_sets import LabelSetTarget


def accuracy(target: Target, y: Any, predicted: Any, sample_weight: Any = None) -> float:
    """Return scikit-learn's accuracy, also for lists of labels, which it doesn't take."""
    if not isinstance(target, LabelSetTarget) or target.form == "matrix":
        return float(accuracy_score(y, predicted, sample_weight=sample_weight))
    pairs = zip(target.check(y, len(predicted)), predicted, strict=True)
    return float(np.average([set(a) == set(b) for a, b in pairs], weights=sample_weight))
