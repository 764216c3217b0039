"""From scores to probabilities, fitted on left-out labels that are weighed to stand for the pool.

Only the pool can tell. The mean of a random sample lies close to the pool's, and labels that were
searched for pull it toward their class.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Normal
from torch.nn.functional import cross_entropy, one_hot

from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.gaussian_process import MAX_TUNED, LabelledData, minimise
from modal_bemps.fewshot.names import ramp
from modal_bemps.fewshot.unlabelled import UnlabelledData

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


# Distances between the labelled rows' mean and the pool's are in a random sample's standard errors.
_CLOSE_ENOUGH, _PULL_PER_LABEL = 0.1, 0.5
_SEARCH_LOG_ODDS, _LOG_ODDS_OF_UNSEEN = 0.5, 10.0
_ENOUGH_LEFT = (20, 60)
_STEP, _MAX_STEPS = 0.1, 200
_LEAST_WEIGHT, _OTHERS_KEPT = 0.2, (0.7, 0.9)
_ORDINARY_RANKS = (0.35, 0.45)
"""The mean rank of labelled rows' margins among the pool's is 0.5, or less if they are hard."""
_ROWS_FOR_SPREAD = 300


@dataclass(frozen=True)
class Selection:
    """The part of the labels that could pass for a random sample of the pool."""

    data: LabelledData
    kept: Tensor
    """That part of each class's labels, from 0 to 1, [c]."""
    chosen: float = 0
    """The probability that the labels as a whole are no random sample."""

    @classmethod
    def find(cls, pool: UnlabelledData, data: LabelledData) -> Self:
        """Thin out the classes that pull the labels' mean away, until it is near the pool's."""
        kept = data.weights.new_ones(data.n_classes)
        members = one_hot(data.codes[:MAX_TUNED], data.n_classes).to(kept.dtype)
        pulls = members.T @ _similarities(data.features[:MAX_TUNED], pool.features) @ members
        counts = members.sum(0)
        for _ in range(_MAX_STEPS):
            if kept @ pulls @ kept <= _CLOSE_ENOUGH * (kept @ counts):
                break
            pull = (pulls @ kept / counts.clamp(min=1)).clamp(min=0)
            kept = kept * (1 - _STEP * pull / pull.max())
        chosen = _probability_of_choice(pulls.sum() / counts.sum(), counts, pool)
        return cls(data, kept, chosen)

    @property
    def counts(self) -> Tensor:
        """How many random labels of each class they are worth, [c]."""
        weights = self.data.weights / self.data.weights.mean()
        counts = torch.zeros_like(self.kept).index_add(0, self.data.codes, weights)
        left = counts * self.kept
        # The more had to go, and the fewer remain, the less likely it is that those are random.
        left *= (left.sum() / counts.sum()) ** 3 * ramp(left.sum(), *_ENOUGH_LEFT)
        return torch.lerp(counts, left, self.chosen)

    def row_weights(self, strength: float) -> Tensor:
        """Return the held rows' weights. At a ``strength`` of 1 they undo a search."""
        # Where more than one class is off, the rows were picked by something other than class.
        others = self.kept.sort().values[1:]
        power = strength * self.chosen * ramp(others.mean().nan_to_num(0), *_OTHERS_KEPT)
        weights = self.kept[self.data.codes[self.data.held]].clamp(min=_LEAST_WEIGHT) ** power
        return self.data.held_weights * weights / weights.mean()


def hardness(left_out: Tensor, in_pool: Tensor) -> float:
    """Return how surely the labelled rows were picked for being hard, from 0 to 1, by scores."""
    if not len(left_out) or left_out.shape[1] < 2:
        return 0
    ranks = torch.searchsorted(_margins(in_pool).sort().values, _margins(left_out))
    return 1 - ramp(ranks.float().mean() / len(in_pool), *_ORDINARY_RANKS).item()


def _probability_of_choice(distance: Tensor, counts: Tensor, pool: UnlabelledData) -> float:
    """Weigh a random sample's distance, about 0, against a search's with these counts."""
    # A random sample would seldom lack a class that the names find in the pool.
    unseen = pool.clarity * pool.shares[counts == 0].sum()
    log_odds = _SEARCH_LOG_ODDS + _LOG_ODDS_OF_UNSEEN * unseen
    surplus = (counts - counts.sum() * pool.shares).square().sum() / counts.sum()
    expected = (_PULL_PER_LABEL * surplus).clamp(min=2)
    by_search = Normal(expected, 1 + expected / 2).log_prob(distance.clamp(min=0))
    at_random = Normal(0, 1).log_prob(distance.clamp(min=0))
    return torch.sigmoid(log_odds + by_search - at_random).item()


def _similarities(rows: Features, pool: Features) -> Tensor:
    """Return products of rows about the pool's mean, scaled so that random rows' sum has sd l."""
    centre = pool.average()

    def centred(rows: Features) -> Tensor:
        products = rows.followed_by(centre).products()
        to_centre = products[-1, :-1]
        return products[:-1, :-1] - to_centre - to_centre[:, None] + products[-1, -1]

    typical = centred(pool[:: max(1, len(pool) // _ROWS_FOR_SPREAD)])
    error_of_centre = typical.diagonal().mean() / len(pool)
    spread = typical.fill_diagonal_(0).std().clamp(min=1e-9)
    return (centred(rows) - error_of_centre).fill_diagonal_(0) / (2**0.5 * spread)


def _margins(scores: Tensor) -> Tensor:
    best, second = scores.topk(2).values.T
    return best - second
