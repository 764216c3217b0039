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

_LEAST_TRUST = 0.2
"""Names that earn less than this do more harm than good, and get none."""
_MIX_PRECISION = (1.0, 1.0)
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
    root = row_weights.sqrt()[:, None]

    def evaluate(logs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        weights, noise = logs[:-1].softmax(0), MIN_NOISE + NOISE * logs[-1].exp()
        K = kernels @ weights + CONSTANT + torch.diag(noise / row_weights)
        A = torch.linalg.inv(K)
        # The mean is the labels' part plus the trust times the prior's part.
        of_labels = targets - A @ targets / A.diagonal()[:, None]
        parts = torch.stack([of_labels, A @ prior / A.diagonal()[:, None]], -1)
        (scale, scaled_trust), error = _best_mix(parts * root[..., None], targets * root)
        return weights, noise, scaled_trust / scale.clamp(min=0.5), error

    def loss(logs: Tensor) -> Tensor:
        *_, error = evaluate(logs)
        return len(rows) * (error + 1e-3).log() + _SHRINKAGE / 2 * logs.square().sum()

    weights, noise, trust, _ = evaluate(minimise(loss, kernels.new_zeros(n_views + 1), 12))
    trust = ((trust - _LEAST_TRUST) / (1 - _LEAST_TRUST)).clamp(0, 1)
    return Settings(weights.tolist(), noise.item(), trust.item())


def _best_mix(parts: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two parts' least-squares weights, shrunk to the defaults, and their error.

    The labels' part gets a weight too. Regression shrinks it, which calibration will undo, and
    beside a shrunken part weak names would look more useful than they are.
    """
    X, y = parts.flatten(0, 1), targets.flatten()
    precision = X.new_tensor(_MIX_PRECISION)
    mix = torch.linalg.solve(
        X.T @ X + precision.diag(), X.T @ y + precision * X.new_tensor([1, TRUST])
    )
    return mix, (y - X @ mix).square().sum()
