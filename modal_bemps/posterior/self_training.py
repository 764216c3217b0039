"""Learning from the unlabelled rows: linear models of what the process predicts for them.

Sharpened predictions put the classes' borders where few rows lie. A ridge regression on them helps
most with few classes, and the classes' centroids with many. Calibration weighs both.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from modal_bemps.posterior.unlabelled import Unlabelled

_SHARPNESS, _CENTROID_SCALE = 2.0, 8.0


def self_train(pool: Unlabelled, means: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return both models' slopes, [width, k, c, 2], and biases, [k, c, 2].

    ``means`` are k sets of the process's predictions, [u, k, c].
    """
    guesses = (_SHARPNESS * temperature * means).softmax(-1).add_(1e-12)
    shares = guesses.mean(0)
    centroids = normalize(torch.tensordot(pool.features.dense.T, guesses, 1), dim=0)
    ridge = temperature * torch.tensordot(pool.regression, guesses.sub_(shares), 1)
    biases = torch.stack([temperature * shares, torch.zeros_like(shares)], -1)
    return torch.stack([ridge, _CENTROID_SCALE * centroids], -1), biases
