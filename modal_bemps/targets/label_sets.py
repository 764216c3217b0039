"""Any number of labels per row. Each label is a yes-or-no question of its own."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from modal_bemps.inputs.label_sets import Form, check_lists, check_matrix, form_of
from modal_bemps.inputs.labels import Labels, check_labels, encode, join_labels
from modal_bemps.inputs.rows import Positions
from modal_bemps.inputs.spans import Spans
from modal_bemps.targets.base import Target
from modal_bemps.targets.classes import ClassTarget, rarest_class

T = TypeVar("T", bound=Target)


def target_for(y: Any, otherwise: T) -> T | ClassTarget:
    """Return the kind of label that ``y`` holds, for a model that takes ``otherwise``."""
    if otherwise.kind == "number" or otherwise.item != "row":
        return otherwise
    return LabelSetTarget(form) if (form := form_of(y)) else ClassTarget()


@dataclass(frozen=True)
class LabelSetTarget(ClassTarget):
    """Checked labels are a 0/1 matrix, or an array of lists or of sets. A vote is a chance."""

    form: Form = "matrix"
    threshold: float = 0.5
    """A label is predicted from this probability on."""

    kind = "labels"

    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return the labels in this target's form."""
        if self.form == "matrix":
            return check_matrix(y, n_rows, name, classes)
        return check_lists(y, n_rows, name, classes, set if self.form == "sets" else list)

    def join(self, known: Labels, new: Labels) -> Labels:
        """Refuse to mix 1 with "1", or matrices of different widths."""
        if known.shape[1:] != new.shape[1:]:
            raise ValueError(
                f"These labels have shape {new.shape}, but the earlier ones {known.shape}. Give "
                "every row a column for each label."
            )
        join_labels(self.flatten(known), self.flatten(new))
        return np.concatenate([known, new])

    def flatten(self, y: Labels) -> Labels:
        """Return every label that was given, end to end. A matrix's are its columns' numbers."""
        return y.nonzero()[1] if y.ndim == 2 else check_labels(list(chain.from_iterable(y)))

    def classes(self, y: Labels, declared: Any = None) -> Labels:
        """Return the labels, sorted, or for a matrix in the order of its columns."""
        if y.ndim == 1:
            return super().classes(y, declared)
        return np.arange(y.shape[1]) if declared is None else check_labels(list(declared))

    def codes(self, y: Labels, classes: Labels) -> NDArray[Any]:
        """Return the 0/1 matrix."""
        if y.ndim == 2:
            return y
        matrix = np.zeros((len(y), len(classes)), dtype=np.int64)
        matrix[Spans(map(len, y)).owners(), encode(self.flatten(y), classes)] = 1
        return matrix

    def strata(self, y: Labels) -> Labels:
        """Return a number for each row's rarest label."""
        return rarest_class(self.codes(y, self.classes(y)) > 0)

    def is_learnable(self, y: Labels) -> bool:
        """Tell whether two rows differ in their labels."""
        matrix = self.codes(y, self.classes(y))
        return bool((matrix != matrix[:1]).any())

    def seen(self, codes: NDArray[Any]) -> Positions:
        """Return the positions of the labels that have an example."""
        return np.flatnonzero(codes.any(0))

    def encode(self, codes: NDArray[Any], seen: Positions) -> Tensor:
        """Return a network's targets: every label's yes, and then every label's no."""
        return torch.from_numpy(np.hstack([codes[:, seen], 1 - codes[:, seen]])).float()

    def mean_vote(self, votes: NDArray[Any]) -> NDArray[np.float64]:
        """Return each label's probability."""
        return votes.mean(1, dtype=np.float64)

    def decode(self, probabilities: NDArray[np.float64], classes: Labels) -> Any:
        """Return the labels that reach the threshold, in the form that labels were given in."""
        is_given = probabilities >= self.threshold
        if self.form == "matrix":
            return is_given.astype(np.int64)
        container = set if self.form == "sets" else list
        return [container(classes[row].tolist()) for row in is_given]

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the sigmoid."""
        return logits.sigmoid()

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the binary cross-entropy."""
        return -(logsigmoid(torch.cat([logits, -logits], -1)) * targets).sum((0, 2))

    def prior_logits(self, targets: Tensor) -> Tensor:
        """Return each label's log odds, smoothed, since a label may be on every row."""
        yes, no = (targets.sum(0) + 0.5).chunk(2, 1)
        return (yes / no).log()

    def tuned(self, probabilities: NDArray[Any], matrix: NDArray[Any]) -> Self:
        """Return this target with the threshold that gives these rows the best micro F1.

        The probabilities must be made without the rows' own labels. At 0.5, rare labels would
        never be predicted.
        """
        if not matrix.any():
            return self
        order = np.argsort(-probabilities, axis=None, kind="stable")
        ranked = np.append(probabilities.ravel()[order], 0)
        f1 = matrix.ravel()[order].cumsum() / (np.arange(1, matrix.size + 1) + matrix.sum())
        best = np.where(ranked[:-1] > ranked[1:], f1, 0).argmax()  # A threshold can't split ties.
        return replace(self, threshold=float(ranked[best : best + 2].mean().clip(0.05, 0.5)))

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Macro F1 is over the labels that the test set has or that are predicted."""
        every = classes if y.ndim == 2 else np.array([*{*classes.tolist(), *chain(*y)}])
        truth = self.codes(y, every := np.sort(every))
        P = np.zeros(truth.shape)
        P[:, slice(None) if y.ndim == 2 else encode(classes, every)] = outputs
        predicted = self.threshold <= P
        hits, sizes = (truth * predicted).sum(0), truth.sum(0) + predicted.sum(0)
        return {
            "f1_micro": float(2 * hits.sum() / max(1, sizes.sum())),
            "f1_macro": float((2 * hits / sizes.clip(min=1)).sum() / max(1, (sizes > 0).sum())),
            "brier": float(np.square(P - truth).sum(1).mean()),
        }
