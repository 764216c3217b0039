"""What a classifier's ``score`` returns."""

from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score

from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.multi_label import MultiLabel


def accuracy(label_kind: LabelKind, y: Any, predicted: Any, sample_weight: Any = None) -> float:
    """Return scikit-learn's accuracy, also for lists of labels, which it doesn't take."""
    if not isinstance(label_kind, MultiLabel) or label_kind.form == "matrix":
        return float(accuracy_score(y, predicted, sample_weight=sample_weight))
    pairs = zip(label_kind.check(y, len(predicted)), predicted, strict=True)
    return float(np.average([set(a) == set(b) for a, b in pairs], weights=sample_weight))
