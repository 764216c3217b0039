"""Choosing the views' weights, the noise and the trust in the names by leave-one-out error.

With ``A = (K + noise)^-1`` and targets R, row i's leave-one-out residual is ``(A R)_i / A_ii``.
Only differences between the labelled rows are scored, since their mean shows how they were chosen.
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
_LABELS_PRECISION, _TRUST_PRECISION = 1.0, 4.0
_SHRINKAGE = 1.0
"""The precision of the normal prior on the log of each weight and of the noise."""


class Settings(NamedTuple):
    """What the Gaussian process takes as given."""

    weights: list[float]
    """One per view. They sum to 1."""
    noise: float
    trust: Tensor
    """For each class, the share of the names' prior in the mean, from 0 to 1."""


def tune(
    rows: Features,
    targets: Tensor,
    prior: Tensor,
    row_weights: Tensor,
    contrast: Tensor,
    *,
    clarity: float = 1,
) -> Settings:
    """Return the settings that best predict each of ``targets``, [l, c], from the others.

    ``row_weights`` divide the noise, and each error counts by its row's weight times ``contrast``.
    ``clarity`` scales the trust that the ``prior`` starts with.
    """
    n_views, default = len(rows.views), clarity * TRUST
    if len(rows) < 2 or contrast.sum() < 1e-3:
        trust = targets.new_full(targets.shape[1:], default)
        return Settings([1 / n_views] * n_views, NOISE, trust)
    kernels = torch.stack([*rows.kernels(rows)], -1)  # [l, l, v]
    counts, importance = (targets > 0).sum(0), row_weights * contrast

    # A class's only label can't show how labels carry over to other rows.
    is_alone = ((targets > 0) & (counts == 1)).any(1)
    n_telling = contrast[~is_alone].sum()

    def centred(values: Tensor) -> Tensor:
        return values - importance @ values / importance.sum()

    def weighed(values: Tensor) -> Tensor:
        return (importance.sqrt()[:, None] * centred(values)).flatten()

    targets, prior = centred(targets), centred(prior)
    wanted = weighed(targets)

    def evaluate(logs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        weights, noise = logs[:-1].softmax(0), MIN_NOISE + NOISE * logs[-1].exp()
        K = kernels @ weights + CONSTANT + torch.diag(noise / row_weights)
        A = torch.linalg.inv(K)
        # The mean is the labels' part plus the trust times the prior's part.
        of_labels = targets - A @ targets / A.diagonal()[:, None]
        of_prior = A @ prior / A.diagonal()[:, None]
        return weights, noise, *_trust(weighed(of_labels), weighed(of_prior), wanted, default)

    def loss(logs: Tensor) -> Tensor:
        *_, error = evaluate(logs)
        return n_telling * (error + 1e-3).log() + _SHRINKAGE / 2 * logs.square().sum()

    weights, noise, trust, _ = evaluate(minimise(loss, kernels.new_zeros(n_views + 1), 12))
    # Names may add nothing to labels, and still be all that a class without labels has.
    alone, _ = _trust(torch.zeros_like(wanted), weighed(prior), wanted, default)
    trust = trust + (alone - trust).clamp(min=0) / (1 + counts)
    return Settings(weights.tolist(), noise.item(), trust)


def _trust(
    of_labels: Tensor, of_prior: Tensor, targets: Tensor, default: float
) -> tuple[Tensor, Tensor]:
    """Return the trust that least squares gives the prior, shrunk to the default, and the error.

    The labels' part gets a weight too. Regression shrinks it, which calibration will undo, and
    beside a shrunken part weak names would look more useful than they are.
    """
    X = torch.stack([of_labels, of_prior], 1)
    precision = X.new_tensor([_LABELS_PRECISION, _TRUST_PRECISION])
    pull = precision * X.new_tensor([1, default])
    mix = torch.linalg.solve(X.T @ X + precision.diag(), X.T @ targets + pull)
    trust = (mix[1] / mix[0].clamp(min=0.5) - _LEAST_TRUST) / (1 - _LEAST_TRUST)
    return trust.clamp(0, 1), (targets - X @ mix).square().sum()
