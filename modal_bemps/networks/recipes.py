"""Training settings for each mode."""

import math
from dataclasses import dataclass

from modal_bemps.networks.encoder import Layers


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


def default_recipe(layers: Layers, n_rows: int, *, stops_early: bool) -> Recipe:
    """Return settings that learn from a few dozen training rows as well as from thousands."""

    def epochs(steps: int, batch_size: int, fewest: int, most: int) -> int:
        # Few rows make few steps per epoch, so they need more epochs.
        return min(most, max(fewest, math.ceil(steps / math.ceil(n_rows / batch_size))))

    if layers == 0:  # Full batches. The strong decay is what regularises a linear head.
        return Recipe(5e-3, n_rows, 50, patience=20, weight_decay=7, clip=None)
    if layers == "all":  # The paper's, which leaves open the epochs without validation.
        return Recipe(2e-5, 16, 30 if stops_early else epochs(200, 16, 4, 30), patience=5)
    # Over a frozen trunk, where the first token looks is most of what there is to learn.
    return Recipe(4e-4, 64, epochs(50, 64, 5, 25), patience=3, attention_boost=4)
