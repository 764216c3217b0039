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


def default_recipe(layers: Layers, n_rows: int, *, stops_early: bool) -> Recipe:
    """Return settings that learn from a few dozen training rows as well as from thousands."""
    if layers == 0:
        return Recipe(3e-3, n_rows, 40, 10, clip=None)
    if layers == "all":
        return Recipe(2e-5, 16, 30 if stops_early else _epochs(5, 60, n_rows, 16), 5)
    return Recipe(3e-4, 32, _epochs(6, 20, n_rows, 32), 3)


def _epochs(at_least: int, steps: int, n_rows: int, batch_size: int) -> int:
    """Few rows make few steps per epoch, so they need more epochs."""
    return max(at_least, math.ceil(steps / math.ceil(n_rows / batch_size)))
