"""From scores to probabilities, fitted on predictions that had not seen their own labels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from modal_bemps.posterior.optimise import minimise

MAX_MIXED_CLASSES = 12
"""Up to here a class's score may also count for others, as a grade's does for its neighbours."""

# The precisions of normal priors around the defaults.
_SCALE_PRECISION, _WEIGHT_PRECISION, _BIAS_PRECISION, _MIXING_PRECISION = 4.0, 100.0, 20.0, 20.0


class Calibration(NamedTuple):
    """``logits = (scores @ weights) @ mixing + bias``."""

    weights: Tensor
    mixing: Tensor
    bias: Tensor


def fit_temperature(scores: Tensor, labels: Tensor, row_weights: Tensor) -> float:
    """Return the t for which ``softmax(t scores)`` has the least log loss."""
    default = 2 + 2.4 * math.log(scores.shape[1])

    def loss(log: Tensor) -> Tensor:
        losses = cross_entropy(default * log.exp() * scores, labels, reduction="none")
        return losses @ row_weights + _SCALE_PRECISION / 2 * log.square().sum()

    return default * minimise(loss, scores.new_zeros(1), 20).exp().item()


def calibrate(
    scores: Tensor, default: Tensor, labels: Tensor, row_weights: Tensor, other: int | None
) -> Calibration:
    """Combine several kinds of logit, [l, c, kinds], starting from their ``default`` weights.

    The bias of the catch-all class, ``other``, moves more freely: its share is a rough guess.
    """
    _, n_classes, n_kinds = scores.shape
    identity = torch.eye(n_classes, dtype=scores.dtype, device=scores.device)
    mixes = n_classes <= MAX_MIXED_CLASSES
    sizes = [1, n_kinds, n_classes, mixes * n_classes**2]
    bias_spreads = scores.new_full((n_classes,), _BIAS_PRECISION**-0.5)
    if other is not None:
        bias_spreads[other] = 1

    def unpack(point: Tensor) -> Calibration:
        """The point is in units of each value's prior standard deviation."""
        scale, weights, bias, mixing = point.split(sizes)
        mixing = identity + mixing.view_as(identity) / _MIXING_PRECISION**0.5 if mixes else identity
        weights = (default + weights / _WEIGHT_PRECISION**0.5) * (
            scale / _SCALE_PRECISION**0.5
        ).exp()
        return Calibration(weights, mixing, bias * bias_spreads)

    def loss(point: Tensor) -> Tensor:
        weights, mixing, bias = unpack(point)
        logits = scores @ weights @ mixing if mixes else scores @ weights
        losses = cross_entropy(logits + bias, labels, reduction="none")
        return losses @ row_weights + point.square().sum() / 2

    return unpack(minimise(loss, scores.new_zeros(sum(sizes)), 40))
