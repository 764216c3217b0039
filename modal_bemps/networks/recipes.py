"""How a network learns: its objective, and each mode's training settings."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from modal_bemps.labels.base import LabelKind
from modal_bemps.rows.containers import Positions

RECIPES_VERSION = 2
"""Experiments store it, so as not to mix results of different defaults unnoticed."""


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


@dataclass(frozen=True)
class Recipe:
    """AdamW with a learning rate that decays linearly to zero over ``max_epochs``."""

    learning_rate: float
    batch_size: int
    max_epochs: int
    patience: int
    weight_decay: float = 0.01
    clip: float | None = 1.0
    attention_boost: float = 1.0
    """The factor on the rate of the last layer's queries and keys."""
    bias_boost: float | None = None
    """The factor on the rate of the heads' biases, which then don't decay."""
    prior_above: float = 0.75
    """Where a class has more than this share of the labels, training starts from the shares."""


@dataclass(frozen=True)
class Recipes:
    """Settings for texts and images that learn from a few dozen rows as well as from thousands."""

    n_inputs: int
    n_classes: int
    stops_early: bool

    def heads(self) -> Recipe:
        """Return full batches with a strong decay, which is what regularises a linear head."""
        recipe = Recipe(5e-3, self.n_inputs, 50, patience=20, weight_decay=7, clip=None)
        # On centred features, only the biases can say that one class is commoner than another.
        return replace(recipe, bias_boost=10, prior_above=0)

    def top_layers(self) -> Recipe:
        """Return a few dozen large steps, and more for many classes."""
        steps = 50
        batch_size = 64
        if self.n_classes > 10:  # With few rows, only small batches give enough steps.
            steps += round(1.5 * (self.n_classes - 10))
            batch_size = min(64, max(16, 20 * self.n_inputs // steps))
        epochs = _epochs(steps, self.n_inputs / batch_size, 5, 25)
        # Above frozen layers, most of what there is to learn is the first token's attention.
        return Recipe(4e-4, batch_size, epochs, patience=3, attention_boost=4)

    def all_layers(self) -> Recipe:
        """Return the paper's settings. It doesn't say how long to train without validation."""
        epochs = 30 if self.stops_early else _epochs(200, self.n_inputs / 16, 4, 30)
        return Recipe(2e-5, 16, epochs, patience=5)


class LabelSetRecipes(Recipes):
    """Settings for several labels per row. Most are on few rows, so all start at their shares."""

    def top_layers(self) -> Recipe:
        """Return more and larger steps: each label is learned from its own few rows."""
        recipe = super().top_layers()
        epochs = round(1.4 * recipe.max_epochs)
        return replace(recipe, learning_rate=8e-4, max_epochs=epochs, patience=5, prior_above=0)

    def all_layers(self) -> Recipe:
        """Return the higher rate that tagging needs too, where most outputs are also negative."""
        return replace(super().all_layers(), learning_rate=1e-4, prior_above=0)


class WordRecipes(Recipes):
    """Settings for tagging. An input is a word for the heads, and otherwise a window."""

    def heads(self) -> Recipe:
        """Return fast biases: most words have one tag, which takes a large bias."""
        epochs = _epochs(100, self.n_inputs / 512, 3, 50)
        recipe = Recipe(5e-3, 512, epochs, patience=5, weight_decay=1, clip=None)
        return replace(recipe, bias_boost=50, prior_above=1)

    def top_layers(self) -> Recipe:
        """Return small batches, since each window has many labels."""
        return Recipe(4e-4, 16, _epochs(60, self.n_inputs / 16, 3, 25), patience=3, prior_above=1)

    def all_layers(self) -> Recipe:
        """Return a higher rate: at the paper's, a small model learns no entity in 100 sentences."""
        return replace(super().all_layers(), learning_rate=1e-4, prior_above=1)


def _epochs(steps: int, batches: float, fewest: int, most: int) -> int:
    """Return the epochs that take ``steps`` steps, within bounds: few rows need more epochs."""
    epochs = math.ceil(steps / math.ceil(batches))
    return min(most, max(fewest, epochs))
