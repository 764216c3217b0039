"""Learning from the unlabelled rows: linear models of what the process predicts for them.

Sharpened predictions put the classes' borders where few rows lie. A ridge regression on them helps
most with few classes, and the classes' centroids with many. Calibration weighs both.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from modal_bemps.posterior.features import Features
from modal_bemps.posterior.process import Regression
from modal_bemps.posterior.unlabelled import Unlabelled

_SHARPNESS, _CENTROID_SCALE = 2.0, 8.0
_FOLDS = 5


class LinearModels(NamedTuple):
    """The ridge regression and the centroids, along the last axis."""

    slopes: Tensor
    """[dense width, c, 2]"""
    biases: Tensor
    """[c, 2]"""
    held_out: Tensor
    """[l, c, 2]: their scores at labelled rows, had those been left out."""


def self_train(
    pool: Unlabelled,
    process: Regression,
    kernel: Tensor,
    prior: Tensor,
    temperature: float,
    held: Features,
) -> LinearModels:
    """Fit to the pool's ``prior + kernel @ coefficients``. ``held`` are the first labels' rows."""
    # A row's own label also shapes the guesses at its neighbours, so whole folds are left out.
    rows = torch.arange(len(held), device=held.device)
    folds = [rows[start::_FOLDS] for start in range(_FOLDS)]
    versions = torch.stack([process.coefficients(), *map(process.coefficients_without, folds)], 1)
    means = torch.tensordot(kernel, versions, 1).add_(prior[:, None])
    slopes, biases = _fit(pool, means, temperature)
    held_out = slopes.new_empty(len(held), *biases.shape[1:])
    for version, fold in enumerate(folds, 1):
        held_out[fold] = torch.tensordot(held.dense[fold], slopes[:, version], 1) + biases[version]
    return LinearModels(slopes[:, 0], biases[0], held_out)


def _fit(pool: Unlabelled, means: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return both models' slopes, [width, k, c, 2], and biases, [k, c, 2].

    ``means`` are k sets of the process's predictions, [u, k, c].
    """
    guesses = means.mul_(_SHARPNESS * temperature).softmax(-1).add_(1e-12)
    shares = guesses.mean(0)
    centroids = normalize(torch.tensordot(pool.features.dense.T, guesses, 1), dim=0)
    ridge = temperature * torch.tensordot(pool.regression, guesses.sub_(shares), 1)
    biases = torch.stack([temperature * shares, torch.zeros_like(shares)], -1)
    return torch.stack([ridge, _CENTROID_SCALE * centroids], -1), biases
