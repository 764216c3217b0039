"""Training settings for each mode."""

import math
from dataclasses import dataclass, replace

from modal_bemps.networks.encoders.base import Layers

RECIPES_VERSION = 2
"""Experiments store it, so as not to mix results of different defaults unnoticed."""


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
    starts_at_prior: bool = False
    """Whether the output biases start at the log of each class's share of the training labels."""


def default_recipe(layers: Layers, n_rows: int, *, stops_early: bool) -> Recipe:
    """Return settings that learn from a few dozen training rows as well as from thousands."""
    if layers == 0:  # Full batches. The strong decay is what regularises a linear head.
        recipe = Recipe(5e-3, n_rows, 50, patience=20, weight_decay=7, clip=None)
        # On centred features, only the biases can say that one class is commoner than another.
        return replace(recipe, bias_boost=10, starts_at_prior=True)
    if layers == "all":  # The paper's, which leaves open the epochs without validation.
        return Recipe(2e-5, 16, 30 if stops_early else _epochs(200, n_rows / 16, 4, 30), patience=5)
    # Over a frozen trunk, where the first token looks is most of what there is to learn.
    return Recipe(4e-4, 64, _epochs(50, n_rows / 64, 5, 25), patience=3, attention_boost=4)


def word_recipe(layers: Layers, n_inputs: int, *, stops_early: bool) -> Recipe:
    """Return the same for tagging. An input is a word for the heads, and otherwise a window."""
    if layers == 0:  # Most words have one tag, which on centred features takes a large bias.
        epochs = _epochs(100, n_inputs / 512, 3, 50)
        return Recipe(5e-3, 512, epochs, patience=5, weight_decay=1, clip=None, bias_boost=50)
    if layers == "all":  # At the rate for texts, 100 sentences teach a small model no entity.
        recipe = default_recipe(layers, n_inputs, stops_early=stops_early)
        return replace(recipe, learning_rate=1e-4)
    return Recipe(4e-4, 16, _epochs(60, n_inputs / 16, 3, 25), patience=3)


def _epochs(steps: int, batches: float, fewest: int, most: int) -> int:
    """Few rows make few steps per epoch, so they need more epochs."""
    return min(most, max(fewest, math.ceil(steps / math.ceil(batches))))
