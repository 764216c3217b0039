"""Several labels per row: one logistic regression, shared by all labels, weighs five scores.

They are the process's mean; that mean less the row's largest, since most rows have some label;
how close the row is to the label's name; whether it has a word of that name; and its best keyword.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.gaussian_process import (
    Fit,
    GaussianProcess,
    LabelledData,
    PriorMean,
    minimise,
)
from modal_bemps.fewshot.names import ClassNames
from modal_bemps.fewshot.unlabelled import UnlabelledData

# The mean and the standard deviation of each score's weight, before any label.
_WEIGHT_MEANS = (7.0, 2.0, 0.8, 0.7, 2.0)
_WEIGHT_STDS = (2.0, 1.5, 0.3, 0.4, 1.3)

# How many labels a row is expected to have, and how many labelled rows that guess is worth.
_LABELS_PER_ROW = 1.5
_PRIOR_ROWS = 5

_MAX_BALANCED_ROWS = 1000
_FEW_ROWS = 5
_LABEL_STD = 0.2
"""The standard deviation of a 0/1 label that few rows have, since the kernel's is 1."""


@dataclass(frozen=True)
class Keywords:
    """For each n-gram of one view, the labelled rows that have it, and how many have each label."""

    view: int
    n_rows: np.ndarray
    """[n-grams]"""
    n_with_label: sparse.csr_matrix
    """[n-grams, c]"""

    @classmethod
    def fit(cls, rows: Features, view: int, labels: Tensor) -> Self:
        """Count in the labelled rows, whose 0/1 ``labels`` are [l, c]."""
        has_ngram = sparse.csr_matrix(rows.views[view] != 0, dtype=np.float32)  # [l, n-grams]
        has_label = sparse.csr_matrix(labels.cpu().numpy(), dtype=np.float32)  # [l, c]
        n_with_label = has_ngram.T @ has_label
        return cls(view, has_ngram.sum(0).A1, n_with_label.tocsr())

    def __call__(self, rows: Features, own_labels: Tensor | None = None) -> Tensor:
        """Return each label's largest share among the rows with one of a row's n-grams, [n, c].

        With ``own_labels``, these are labelled rows, and each is left out of its own counts.
        """
        occurrences = sparse.coo_matrix(rows.views[self.view])  # [n, n-grams]
        matches = self.n_with_label[occurrences.col].tocoo()  # [occurrences, c]
        # These have an entry for each n-gram of a row, and each label that was seen with it.
        row = occurrences.row[matches.row]
        ngram = occurrences.col[matches.row]
        label = matches.col
        counts = matches.data
        totals = self.n_rows[ngram] + 1  # One row is no proof.
        if own_labels is not None:
            counts = counts - own_labels.cpu().numpy()[row, label]
            totals = totals - 1
        best = np.zeros((len(rows), matches.shape[1]), dtype=np.float32)
        np.maximum.at(best, (row, label), (counts / totals).astype(np.float32))
        return torch.from_numpy(best).to(rows.device, rows.dtype)


@dataclass(frozen=True)
class NameScores:
    """A row's similarity to each label's name, in embeddings and in n-grams."""

    semantic_views: list[int]
    vectors: Tensor
    """[c, d]"""
    mean: Tensor
    """[c]"""
    ngram_view: int | None
    ngrams: sparse.csr_matrix | None
    """[c, n-grams]"""

    @classmethod
    def fit(cls, pool: UnlabelledData, names: ClassNames) -> Self:
        """Standardise the cosines on the unlabelled rows."""
        vectors = names.unit_vectors
        vectors = (vectors - vectors.mean(0)) * names.is_named[:, None]
        cosines = names.semantic_features(pool.features) @ vectors.T  # [u, c]
        mean = cosines.mean(0)
        std = (cosines - mean).square().mean().sqrt().clamp(min=1e-3)  # One for all labels.
        ngrams = None if pool.ngram_view is None else names.features.views[pool.ngram_view]
        return cls(names.semantic_views, vectors / std, mean / std, pool.ngram_view, ngrams)

    def __call__(self, rows: Features) -> list[Tensor]:
        """Return the standardised cosines, and 1 where a row has a name's n-gram, each [n, c]."""
        cosines = rows.unit_vectors(self.semantic_views) @ self.vectors.T - self.mean
        if self.ngram_view is None or self.ngrams is None:
            return [cosines, torch.zeros_like(cosines)]
        overlaps = (rows.views[self.ngram_view] @ self.ngrams.T).toarray()
        return [cosines, cosines.new_tensor(overlaps > 0)]


@dataclass(frozen=True)
class MultiLabelReadout:
    """A label's logit is its own bias plus the weighted sum of its five scores."""

    kernel_weights: Tensor
    """[m, c]"""
    names: NameScores | None
    keywords: Keywords | None
    score_weights: Tensor
    """[5]"""
    bias: Tensor
    """[c]"""

    works_without_kernel = False

    def __call__(self, features: Features, kernel: Tensor) -> Tensor:
        """Return the logits, [n, c]."""
        means = kernel @ self.kernel_weights
        keyword_scores = self.keywords(features) if self.keywords else None
        scores = _stack_scores(means, self.names, features, keyword_scores)
        return scores @ self.score_weights + self.bias

    def votes(self, outputs: Tensor, deviations: Tensor, temperature: float) -> Tensor:
        """Return the members' probabilities, [n, members, c], with about the calibrated mean."""
        calibrated = outputs[:, None].clamp(-15, 15)  # [n, 1, c]
        logits = calibrated + _LABEL_STD * temperature * deviations
        for _ in range(10):
            mean_vote = logits.sigmoid().mean(1, keepdim=True)
            logits += calibrated - mean_vote.logit(1e-7)
        return logits.sigmoid()


def fit_label_sets(pool: UnlabelledData, data: LabelledData) -> Fit:
    """Return the posterior after any number of labels, and the left-out logits, [h, c]."""
    Y = data.codes.to(data.features.dtype)  # [l, c]
    held_out = data.held_out
    held_out_features = data.held_out_features

    # 1. The Gaussian process, about the share of rows that a typical label has.
    prior_rate = min(0.5, _LABELS_PER_ROW / data.n_classes)
    base_rate = (Y.mean(1).sum().item() + _PRIOR_ROWS * prior_rate) / (len(Y) + _PRIOR_ROWS)
    prior = None
    if pool.has_enough_rows:
        prior = PriorMean(torch.zeros_like(Y), pool.features.mean(), uncovered_share=1)
    gp = GaussianProcess.fit(data, Y - base_rate, prior)

    # 2. The five scores of each held-out row, had it been left out.
    names = None if pool.names is None else NameScores.fit(pool, pool.names)
    keywords = None
    keyword_scores = None
    if pool.ngram_view is not None and len(Y):
        keywords = Keywords.fit(data.features, pool.ngram_view, data.codes)
        keyword_scores = keywords(held_out_features, own_labels=data.codes[held_out])
    means = gp.regression.leave_one_out(held_out)
    scores = _stack_scores(means, names, held_out_features, keyword_scores)  # [h, c, 5]

    # 3. Calibration weighs them.
    weights, bias = _fit_logistic_regression(scores, Y[held_out], data.held_out_weights, base_rate)
    readout = MultiLabelReadout(gp.regression.coefficients(), names, keywords, weights, bias)
    left_out_logits = scores @ weights + bias

    # 4. A last bias lowers the labels that were searched for.
    if pool.has_enough_rows and len(Y):
        stride = math.ceil(len(pool.features) / _MAX_BALANCED_ROWS)
        sample = pool.features[::stride]
        pool_logits = readout(sample, gp.kernel(sample))
        balancing_bias = _balancing_bias(pool_logits, left_out_logits, Y[held_out], base_rate)
        readout = replace(readout, bias=bias + balancing_bias)
        left_out_logits = left_out_logits + balancing_bias

    temperature = max(1.0, weights[:2].sum().item())  # The first two scores hold the mean.
    posterior = gp.posterior(pool.extractors, temperature, readout)
    return Fit(posterior, left_out_logits, data.held_out_weights)


def _stack_scores(
    means: Tensor, names: NameScores | None, rows: Features, keyword_scores: Tensor | None
) -> Tensor:
    """Return the five scores, [n, c, 5], with zeros for those that this model lacks."""
    zeros = torch.zeros_like(means)
    below_best = means - means.amax(1, keepdim=True)
    name_scores = names(rows) if names and len(rows) else [zeros, zeros]
    if keyword_scores is None:
        keyword_scores = zeros
    return torch.stack([means, below_best, *name_scores, keyword_scores], -1)


def _fit_logistic_regression(
    scores: Tensor, Y: Tensor, row_weights: Tensor, base_rate: float
) -> tuple[Tensor, Tensor]:
    """Return the scores' weights, [5], and each label's bias, [c]."""
    weight_means = scores.new_tensor(_WEIGHT_MEANS)
    weight_stds = scores.new_tensor(_WEIGHT_STDS)
    base_logit = math.log(base_rate / (1 - base_rate))
    sizes = [len(weight_means), 1, Y.shape[1]]

    def unpack(point: Tensor) -> tuple[Tensor, Tensor]:
        """Return both at a point: offsets from the defaults, in prior deviations."""
        weight_offsets, shared_bias, own_bias = point.split(sizes)
        weights = weight_means + weight_stds * weight_offsets
        return weights, base_logit + shared_bias + own_bias

    def loss(point: Tensor) -> Tensor:
        weights, bias = unpack(point)
        losses = binary_cross_entropy_with_logits(scores @ weights + bias, Y, reduction="none")
        return losses.sum(1) @ row_weights + point.square().sum() / 2

    return unpack(minimise(loss, scores.new_zeros(sum(sizes)), max_steps=60))


def _balancing_bias(
    pool_logits: Tensor, left_out_logits: Tensor, Y: Tensor, base_rate: float
) -> Tensor:
    """Return the bias, [c], that takes a label which was searched for down to its share."""
    # Such a label's logits are higher at the labelled rows than in the pool: by so much that only
    # the mean of very few random rows would stray as far.
    pool_mean = pool_logits.mean(0)  # [c]
    excess = (left_out_logits.mean(0) - pool_mean).clamp(min=0)
    n_random_rows = pool_logits.var(0).clamp(min=1e-9) / excess.square().clamp(min=1e-12)
    was_searched_for = 1 / (1 + (n_random_rows / _FEW_ROWS) ** 2)  # [c], from 0 to 1

    # Its share is where the pool's mean lies between those of the rows without it and with it.
    positive_mean = (left_out_logits * Y).sum(0) / Y.sum(0)
    negative_mean = (left_out_logits * (1 - Y)).sum(0) / (1 - Y).sum(0)
    shares = (pool_mean - negative_mean) / (positive_mean - negative_mean).clamp(min=0.1)
    shares = shares.nan_to_num(0).clamp(base_rate, max(base_rate, 0.999))

    target_logits = shares.logit(1e-6)
    bias = torch.zeros_like(pool_mean)
    for _ in range(20):
        current_shares = (pool_logits + bias).sigmoid().mean(0)
        bias += target_logits - current_shares.logit(1e-6)
    return was_searched_for * bias.clamp(max=0)
