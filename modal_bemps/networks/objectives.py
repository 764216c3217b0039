"""What a network learns by: its targets, its loss, and the probabilities that its outputs mean."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from modal_bemps.labels.base import LabelKind
from modal_bemps.rows.containers import Positions


class CrossEntropy:
    """One class per item. Logits are [items, members, outputs]."""

    def targets(self, codes: NDArray[Any], seen: Positions) -> Tensor:
        """Return one-hot rows over the ``seen`` classes, and zeros for any other class."""
        return torch.from_numpy(codes[:, None] == seen).float()

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the softmax."""
        return logits.softmax(-1)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each member's loss, summed over the items. ``targets`` include their weights."""
        return -(logits.log_softmax(-1) * targets).sum((0, 2))

    def prior_logits(self, targets: Tensor) -> Tensor:
        """Return the best outputs that ignore the rows, [members, outputs]."""
        log_counts = targets.sum(0).log()
        return log_counts - log_counts.mean(1, keepdim=True)


class BinaryCrossEntropy(CrossEntropy):
    """Several labels per row, each a yes or a no."""

    def targets(self, codes: NDArray[Any], seen: Positions) -> Tensor:
        """Return every label's yes, and then every label's no."""
        yes = torch.from_numpy(codes[:, seen]).float()
        return torch.cat([yes, 1 - yes], 1)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the sigmoid."""
        return logits.sigmoid()

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each member's loss, summed over the items and the labels."""
        return -(logsigmoid(torch.cat([logits, -logits], -1)) * targets).sum((0, 2))

    def prior_logits(self, targets: Tensor) -> Tensor:
        """Return each label's log odds, smoothed, since a label may be on every row."""
        yes, no = (targets.sum(0) + 0.5).chunk(2, 1)
        return (yes / no).log()


def objective_for(label_kind: LabelKind) -> CrossEntropy:
    """Return the objective that suits a kind of label."""
    return BinaryCrossEntropy() if label_kind.name == "multi_label" else CrossEntropy()
