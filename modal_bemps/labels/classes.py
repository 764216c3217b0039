"""One class per row."""

from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from modal_bemps.labels.arrays import Labels, check_classes, check_labels, encode, join_labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.metrics import measure
from modal_bemps.rows.containers import Positions


class SingleLabel(LabelKind):
    """Labels are strings, booleans or whole numbers. Networks learn them by cross-entropy."""

    name: ClassVar[Literal["class", "multi_label"]] = "class"
    needed_to_learn = "two classes"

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

    def classes(self, y: Labels, declared: Any = None) -> Labels:
        """Return the classes, sorted."""
        return check_classes(self.flatten(y) if declared is None else declared)

    def codes(self, y: Labels, classes: Labels) -> NDArray[Any]:
        """Return each item's position among the classes."""
        return encode(self.flatten(y), classes)

    def seen(self, codes: NDArray[Any]) -> Positions:
        """Return the positions of the classes that have an example."""
        return np.unique(codes)

    def mean_vote(self, votes: NDArray[Any]) -> NDArray[np.float64]:
        """Return the probabilities for votes, [items, members, classes]."""
        mean = votes.mean(1, dtype=np.float64)
        return mean / mean.sum(1, keepdims=True)

    def decode(self, probabilities: NDArray[np.float64], classes: Labels) -> Labels:
        """Return the likeliest class."""
        return classes[probabilities.argmax(1)]

    def accuracy(self, y: Any, predicted: Any, sample_weight: Any = None) -> float:
        """Return the share of rows that are predicted exactly."""
        from sklearn.metrics import accuracy_score

        return float(accuracy_score(y, predicted, sample_weight=sample_weight))

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Count a class that the model has never seen as one that it gives probability 0."""
        truth = self.flatten(y)
        all_classes = np.union1d(classes, truth)
        P = np.zeros((len(truth), len(all_classes)))
        P[:, encode(classes, all_classes)] = self.ungroup(outputs)
        return measure(P, encode(truth, all_classes))


def rarest_class(has_class: NDArray[np.bool_]) -> Labels:
    """Return each row's rarest class, from [rows, classes]. Rows with none share a number."""
    has_class = np.column_stack([has_class, ~has_class.any(1)])
    return np.where(has_class, has_class.sum(0), np.inf).argmin(1)
