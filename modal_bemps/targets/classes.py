"""One class per row."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modal_bemps.inputs.labels import Labels, check_classes, check_labels, encode, join_labels
from modal_bemps.targets.base import Target
from modal_bemps.targets.metrics import measure


class ClassTarget(Target):
    """Labels are strings, booleans or whole numbers. Networks learn them by cross-entropy."""

    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return a label per row."""
        labels = check_labels(y, n_rows, name)
        if classes is not None:
            encode(labels, check_classes(classes), name)
        return labels

    def join(self, known: Labels, new: Labels) -> Labels:
        """Refuse to mix 1 with "1"."""
        return join_labels(known, new)

    def strata(self, y: Labels) -> Labels:
        """Return the classes themselves."""
        return y

    def is_learnable(self, y: Labels) -> bool:
        """Tell whether there are two classes."""
        return len(np.unique(self.flatten(y))) > 1

    def encode(self, labels: Labels, classes: Labels) -> Tensor:
        """Return one-hot rows."""
        return torch.from_numpy(labels[:, None] == classes).float()

    def decode(self, probabilities: NDArray[np.float64], classes: Labels) -> Labels:
        """Return the likeliest class."""
        return classes[probabilities.argmax(1)]

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the softmax."""
        return logits.softmax(-1)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy."""
        return -(logits.log_softmax(-1) * targets).sum((0, 2))

    def prior_logits(self, targets: Tensor) -> Tensor:
        """Return the log of each class's share, centred."""
        log_counts = targets.sum(0).log()
        return log_counts - log_counts.mean(1, keepdim=True)

    def metrics(self, y: Labels, probabilities: Any, classes: Labels) -> dict[str, float]:
        """Count a class that the model has never seen as one that it gives probability 0."""
        truth = self.flatten(y)
        all_classes = np.union1d(classes, truth)
        P = np.zeros((len(truth), len(all_classes)))
        P[:, encode(classes, all_classes)] = self.ungroup(probabilities)
        return measure(P, encode(truth, all_classes))
