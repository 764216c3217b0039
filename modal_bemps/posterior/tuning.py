"""Choosing the views' weights, the noise and the trust in the names by leave-one-out error.

With ``A = (K + noise)^-1`` and targets R, row i's leave-one-out residual is ``(A R)_i / A_ii``.
A few dozen labels say little, so each choice is shrunk toward a default.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from modal_bemps.posterior.features import CONSTANT, Features
from modal_bemps.posterior.optimise import minimise

NOISE, MIN_NOISE, TRUST = 0.1, 0.003, 0.7

_SHRINKAGE = 1.0
"""The precision of the normal prior on the log of each weight and of the noise."""


class Settings(NamedTuple):
    """What the Gaussian process takes as given."""

    weights: list[float]
    """One per view. They sum to 1."""
    noise: float
    trust: float
    """The share of the names' prior in the mean, from 0 to 1."""


def tune(rows: Features, targets: Tensor, prior: Tensor, row_weights: Tensor) -> Settings:
    """Return the settings that best predict each of ``targets``, [l, c], from the others."""
    n_views = len(rows.views)
    if len(rows) < 2:
        return Settings([1 / n_views] * n_views, NOISE, TRUST)
    kernels = torch.stack([*rows.kernels(rows)], -1)  # [l, l, v]

    def evaluate(logs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        weights, noise = logs[:-1].softmax(0), MIN_NOISE + NOISE * logs[-1].exp()
        K = kernels @ weights + CONSTANT + torch.diag(noise / row_weights.clamp(max=10))
        A = torch.linalg.inv(K)
        scale = (row_weights.sqrt() / A.diagonal())[:, None]
        missed, explained = scale * (A @ targets), scale * (A @ prior)
        # The error is quadratic in the trust. The default counts as much as a few labels.
        trust = (((missed * explained).sum() + TRUST) / (explained.square().sum() + 1)).clamp(0, 1)
        return weights, noise, trust, (missed - trust * explained).square().sum()

    def loss(logs: Tensor) -> Tensor:
        *_, error = evaluate(logs)
        return len(rows) * (error + 1e-3).log() + _SHRINKAGE / 2 * logs.square().sum()

    weights, noise, trust, _ = evaluate(minimise(loss, kernels.new_zeros(n_views + 1), 12))
    return Settings(weights.tolist(), noise.item(), trust.item())
