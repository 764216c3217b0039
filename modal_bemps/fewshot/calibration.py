"""Calibration of class scores on left-out labels, and the selection bias of those labels.

Labels that were searched for don't stand for the pool, and only the pool can tell: the mean of a
random sample lies close to the pool's, and searched labels pull it toward their class.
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

_MAX_MIXED_CLASSES = 12
"""Up to here a class's score may also count for others, as a grade's does for its neighbours."""

# The precisions of normal priors around the defaults.
_SCALE_PRECISION = 4.0
_WEIGHT_PRECISION = 100.0
_BIAS_PRECISION = 20.0
_MIXING_PRECISION = 20.0


class Calibration(NamedTuple):
    """A linear map from several models' class scores to logits."""

    model_weights: Tensor
    """[models]"""
    mixing: Tensor
    """[c, c]"""
    bias: Tensor
    """[c]"""

    def logits(self, scores: Tensor) -> Tensor:
        """Return the logits, [n, c], for scores, [n, c, models]."""
        return scores @ self.model_weights @ self.mixing + self.bias


def default_temperature(n_classes: int) -> float:
    """Return the usual factor from a regression on one-hot labels to logits."""
    return 2 + 2.4 * math.log(n_classes)


def fit_temperature(scores: Tensor, labels: Tensor, row_weights: Tensor) -> float:
    """Return the t for which ``softmax(t scores)`` has the least log loss. Scores are [h, c]."""
    default = default_temperature(scores.shape[1])

    def loss(log_scale: Tensor) -> Tensor:
        losses = cross_entropy(default * log_scale.exp() * scores, labels, reduction="none")
        return losses @ row_weights + _SCALE_PRECISION / 2 * log_scale.square().sum()

    log_scale = minimise(loss, scores.new_zeros(1), max_steps=20)
    return default * log_scale.exp().item()


def calibrate(
    scores: Tensor, default_weights: Tensor, labels: Tensor, row_weights: Tensor, other: int | None
) -> Calibration:
    """Return the calibration of scores, [h, c, models], that has the least log loss.

    The bias of the catch-all class, ``other``, moves more freely: its share is a rough guess.
    """
    _, n_classes, n_models = scores.shape
    identity = torch.eye(n_classes, dtype=scores.dtype, device=scores.device)
    has_mixing = n_classes <= _MAX_MIXED_CLASSES
    sizes = [1, n_models, n_classes, n_classes**2 if has_mixing else 0]
    bias_stds = scores.new_full((n_classes,), _BIAS_PRECISION**-0.5)
    if other is not None:
        bias_stds[other] = 1

    def unpack(point: Tensor) -> Calibration:
        """Return the calibration at a point: offsets from the defaults, in prior deviations."""
        log_scale, weight_offsets, bias_offsets, mixing_offsets = point.split(sizes)
        mixing = identity
        if has_mixing:
            mixing = identity + mixing_offsets.view_as(identity) / _MIXING_PRECISION**0.5
        weights = default_weights + weight_offsets / _WEIGHT_PRECISION**0.5
        scale = (log_scale / _SCALE_PRECISION**0.5).exp()
        return Calibration(weights * scale, mixing, bias_offsets * bias_stds)

    def loss(point: Tensor) -> Tensor:
        weights, mixing, bias = unpack(point)
        logits = scores @ weights  # [h, c]
        if has_mixing:  # With many classes, even multiplying by the identity is slow.
            logits = logits @ mixing
        losses = cross_entropy(logits + bias, labels, reduction="none")
        return losses @ row_weights + point.square().sum() / 2

    return unpack(minimise(loss, scores.new_zeros(sum(sizes)), max_steps=40))


# Distances between the labelled rows' mean and the pool's are in a random sample's standard errors.
_MAX_RANDOM_DISTANCE = 0.1
_DISTANCE_PER_SURPLUS = 0.5
_THINNING_RATE = 0.1
_MAX_THINNING_STEPS = 200
_N_TYPICAL_ROWS = 300

_SEARCH_LOG_ODDS = 0.5
_UNSEEN_CLASS_LOG_ODDS = 10.0
_ENOUGH_LABELS_KEPT = (20, 60)
_MIN_ROW_WEIGHT = 0.2
_OTHER_CLASSES_KEPT = (0.7, 0.9)


@dataclass(frozen=True)
class SelectionBias:
    """How far the labels are from a random sample of the pool."""

    data: LabelledData
    keep_rates: Tensor
    """[c], from 0 to 1: the part of each class's labels that could pass for a random sample."""
    probability: float
    """The probability that the labels as a whole are no random sample."""

    @classmethod
    def estimate(cls, pool: UnlabelledData, data: LabelledData) -> Self:
        """Thin out the classes that pull the labels' mean away, until it is near the pool's."""
        keep_rates = data.weights.new_ones(data.n_classes)
        Y = one_hot(data.codes[:MAX_TUNED], data.n_classes).to(keep_rates.dtype)  # [l, c]
        counts = Y.sum(0)  # [c]
        row_products = _centred_products(data.features[:MAX_TUNED], pool.features)  # [l, l]
        class_products = Y.T @ row_products @ Y  # [c, c]
        for _ in range(_MAX_THINNING_STEPS):
            n_kept = keep_rates @ counts
            if keep_rates @ class_products @ keep_rates <= _MAX_RANDOM_DISTANCE * n_kept:
                break
            # How much one label of each class adds to the distance.
            gradient = (class_products @ keep_rates / counts.clamp(min=1)).clamp(min=0)  # [c]
            keep_rates = keep_rates * (1 - _THINNING_RATE * gradient / gradient.max())
        distance = class_products.sum() / counts.sum()
        return cls(data, keep_rates, _probability_of_search(distance, counts, pool))

    def effective_counts(self) -> Tensor:
        """Return how many random labels of each class the labels are worth, [c]."""
        weights = self.data.weights / self.data.weights.mean()
        counts = torch.zeros_like(self.keep_rates).index_add(0, self.data.codes, weights)
        kept = counts * self.keep_rates
        # The more had to go, and the fewer remain, the less likely it is that those are random.
        kept *= (kept.sum() / counts.sum()) ** 3 * ramp(kept.sum(), *_ENOUGH_LABELS_KEPT)
        return torch.lerp(counts, kept, self.probability)

    def importance_weights(self, strength: float) -> Tensor:
        """Return the held-out rows' weights, [h]. At a ``strength`` of 1 they undo a search."""
        # Where more than one class is off, the rows were picked by something other than class.
        other_rates = self.keep_rates.sort().values[1:]
        is_by_class = ramp(other_rates.mean().nan_to_num(0), *_OTHER_CLASSES_KEPT)
        power = strength * self.probability * is_by_class
        row_rates = self.keep_rates[self.data.codes[self.data.held_out]]
        weights = row_rates.clamp(min=_MIN_ROW_WEIGHT) ** power
        return self.data.held_out_weights * weights / weights.mean()


def _probability_of_search(distance: Tensor, counts: Tensor, pool: UnlabelledData) -> float:
    """Return the probability that labels with these counts and this distance were searched for."""
    # A random sample would seldom lack a class that the names find in the pool.
    unseen_share = pool.name_confidence * pool.shares[counts == 0].sum()
    prior_log_odds = _SEARCH_LOG_ODDS + _UNSEEN_CLASS_LOG_ODDS * unseen_share
    # A random sample's distance is about 0, and a search's grows with its surplus of labels.
    surplus = (counts - counts.sum() * pool.shares).square().sum() / counts.sum()
    search_distance = (_DISTANCE_PER_SURPLUS * surplus).clamp(min=2)
    distance = distance.clamp(min=0)
    if_searched = Normal(search_distance, 1 + search_distance / 2).log_prob(distance)
    if_random = Normal(0, 1).log_prob(distance)
    return torch.sigmoid(prior_log_odds + if_searched - if_random).item()


def _centred_products(rows: Features, pool: Features) -> Tensor:
    """Return the rows' dot products about the pool's mean, [l, l], with 0 on the diagonal.

    They are scaled so that for random rows their sum has mean 0 and standard deviation l.
    """
    centre = pool.mean()

    def centred_gram_matrix(rows: Features) -> Tensor:
        gram = rows.concatenate(centre).gram_matrix()
        with_centre = gram[-1, :-1]
        return gram[:-1, :-1] - with_centre - with_centre[:, None] + gram[-1, -1]

    stride = max(1, len(pool) // _N_TYPICAL_ROWS)
    typical = centred_gram_matrix(pool[::stride])
    variance_of_centre = typical.diagonal().mean() / len(pool)
    std = typical.fill_diagonal_(0).std().clamp(min=1e-9)
    products = centred_gram_matrix(rows) - variance_of_centre
    return products.fill_diagonal_(0) / (2**0.5 * std)


_ORDINARY_MARGIN_RANKS = (0.35, 0.45)
"""The mean rank of labelled rows' margins among the pool's is 0.5, or less if they are hard."""


def probability_of_hard_picks(left_out_scores: Tensor, pool_scores: Tensor) -> float:
    """Return how surely the labelled rows were picked for their small margins, from 0 to 1."""
    n_rows, n_classes = left_out_scores.shape
    if not n_rows or n_classes < 2:
        return 0
    pool_margins = margins(pool_scores).sort().values  # [u]
    ranks = torch.searchsorted(pool_margins, margins(left_out_scores))  # [h]
    mean_rank = ranks.float().mean() / len(pool_margins)
    return 1 - ramp(mean_rank, *_ORDINARY_MARGIN_RANKS).item()


def margins(scores: Tensor) -> Tensor:
    """Return each row's best score less its second best, [n]."""
    best, second = scores.topk(2).values.T
    return best - second
