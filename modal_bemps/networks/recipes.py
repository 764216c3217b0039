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
    prior_above: float = 0.75
    """Where a class has more than this share of the labels, training starts from the shares."""


def default_recipe(layers: Layers, n_rows: int, n_classes: int, *, stops_early: bool) -> Recipe:
    """Return settings that learn from a few dozen training rows as well as from thousands."""
    if layers == 0:  # Full batches. The strong decay is what regularises a linear head.
        recipe = Recipe(5e-3, n_rows, 50, patience=20, weight_decay=7, clip=None)
        # On centred features, only the biases can say that one class is commoner than another.
        return replace(recipe, bias_boost=10, prior_above=0)
    if layers == "all":  # The paper's, which leaves open the epochs without validation.
        return Recipe(2e-5, 16, 30 if stops_early else _epochs(200, n_rows / 16, 4, 30), patience=5)
    steps, batch_size = 50, 64
    if n_classes > 10:  # Each class takes steps to learn, and few rows give them in small batches.
        steps += round(1.5 * (n_classes - 10))
        batch_size = min(64, max(16, 20 * n_rows // steps))
    epochs = _epochs(steps, n_rows / batch_size, 5, 25)
    # Over a frozen trunk, where the first token looks is most of what there is to learn.
    return Recipe(4e-4, batch_size, epochs, patience=3, attention_boost=4)


def word_recipe(layers: Layers, n_inputs: int, n_classes: int, *, stops_early: bool) -> Recipe:
    """Return the same for tagging. An input is a word for the heads, and otherwise a window."""
    if layers == 0:  # Most words have one tag, which on centred features takes a large bias.
        epochs = _epochs(100, n_inputs / 512, 3, 50)
        recipe = Recipe(5e-3, 512, epochs, patience=5, weight_decay=1, clip=None)
        return replace(recipe, bias_boost=50, prior_above=1)
    if layers == "all":  # At the rate for texts, 100 sentences teach a small model no entity.
        recipe = default_recipe(layers, n_inputs, n_classes, stops_early=stops_early)
        return replace(recipe, learning_rate=1e-4, prior_above=1)
    return Recipe(4e-4, 16, _epochs(60, n_inputs / 16, 3, 25), patience=3, prior_above=1)


def _epochs(steps: int, batches: float, fewest: int, most: int) -> int:
    """Few rows make few steps per epoch, so they need more epochs."""
    return min(most, max(fewest, math.ceil(steps / math.ceil(batches))))
