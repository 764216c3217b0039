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
from modal_bemps.fewshot.gaussian_process import LabelledData, PriorMean, Process, minimise
from modal_bemps.fewshot.names import Names
from modal_bemps.fewshot.posterior import Posterior
from modal_bemps.fewshot.unlabelled import UnlabelledData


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
        has_ngram = sparse.csr_matrix(rows.views[view] != 0, dtype=np.float32)
        counts = has_ngram.T @ sparse.csr_matrix(labels.cpu().numpy(), dtype=np.float32)
        return cls(view, has_ngram.sum(0).A1, counts.tocsr())

    def __call__(self, rows: Features, own_labels: Tensor | None = None) -> Tensor:
        """Return each label's largest share among the rows with one of a row's n-grams, [n, c].

        With ``own_labels``, these are labelled rows, and each is left out of its own counts.
        """
        ngrams = sparse.coo_matrix(rows.views[self.view])
        pairs = self.n_with_label[ngrams.col].tocoo()
        row, label, counts = ngrams.row[pairs.row], pairs.col, pairs.data
        totals = self.n_rows[ngrams.col[pairs.row]] + 1  # One row is no proof.
        if own_labels is not None:
            counts, totals = counts - own_labels.cpu().numpy()[row, label], totals - 1
        best = np.zeros((len(rows), pairs.shape[1]), dtype=np.float32)
        np.maximum.at(best, (row, label), (counts / totals).astype(np.float32))
        return torch.from_numpy(best).to(rows.device, rows.dtype)


_WEIGHTS, _WEIGHT_SPREADS = (7.0, 2.0, 0.8, 0.7, 2.0), (2.0, 1.5, 0.3, 0.4, 1.3)
"""The mean and the standard deviation of each score's weight, before any label."""
_LABELS_PER_ROW, _PRIOR_ROWS = 1.5, 5
"""How many labels a row is expected to have, and how many labelled rows that guess is worth."""
_MAX_BALANCED, _FEW_ROWS = 1000, 5
_LABEL_SPREAD = 0.2
"""The standard deviation of a 0/1 label that few rows have, since the kernel's is 1."""


@dataclass(frozen=True)
class NameScores:
    """A row's similarity to each label's name, in meaning and in words."""

    views: list[int]
    vectors: Tensor
    mean: Tensor
    words_view: int | None
    words: sparse.csr_matrix | None

    @classmethod
    def fit(cls, pool: UnlabelledData, names: Names) -> Self:
        """Standardise the cosines on the unlabelled rows."""
        vectors, at = names.features.joined(names.views), pool.words_view
        vectors = (vectors - vectors.mean(0)) * names.is_named[:, None]
        cosines = pool.features.joined(names.views) @ vectors.T
        spread = (cosines - cosines.mean(0)).square().mean().sqrt().clamp(min=1e-3)
        words = None if at is None else names.features.views[at]
        return cls(names.views, vectors / spread, cosines.mean(0) / spread, at, words)

    def __call__(self, rows: Features) -> list[Tensor]:
        """Return both scores, each [n, c]."""
        cosines = rows.joined(self.views) @ self.vectors.T - self.mean
        if self.words_view is None or self.words is None:
            return [cosines, torch.zeros_like(cosines)]
        return [
            cosines,
            cosines.new_tensor((rows.views[self.words_view] @ self.words.T).toarray() > 0),
        ]


@dataclass(frozen=True)
class LabelSetReadout:
    """Each label's logit."""

    kernel_weights: Tensor
    names: NameScores | None
    keywords: Keywords | None
    weights: Tensor
    bias: Tensor

    works_without_kernel = False

    def __call__(self, features: Features, kernel: Tensor) -> Tensor:
        """Return the logits."""
        keywords = self.keywords(features) if self.keywords else None
        scores = _scores(kernel @ self.kernel_weights, self.names, features, keywords)
        return scores @ self.weights + self.bias

    def votes(self, outputs: Tensor, deviations: Tensor, temperature: float) -> Tensor:
        """Return the members' chances of each label, with a mean close to the calibrated one."""
        calibrated = outputs[:, None].clamp(-15, 15)
        logits = calibrated + _LABEL_SPREAD * temperature * deviations
        for _ in range(10):
            logits += calibrated - logits.sigmoid().mean(1, keepdim=True).logit(1e-7)
        return logits.sigmoid()


def fit_label_sets(pool: UnlabelledData, data: LabelledData) -> tuple[Posterior, Tensor]:
    """Return the posterior after any number of labels, and the held rows' left-out logits."""
    Y, held = data.codes.to(data.features.dtype), data.held
    expected = min(0.5, _LABELS_PER_ROW / data.n_classes)
    share = (Y.mean(1).sum().item() + _PRIOR_ROWS * expected) / (len(Y) + _PRIOR_ROWS)
    prior = PriorMean(torch.zeros_like(Y), pool.features.average(), 1) if pool.is_enough else None
    process = Process.fit(data, Y - share, prior)
    names = None if pool.names is None else NameScores.fit(pool, pool.names)
    rows, keywords, left_out = data.held_features, None, None
    if pool.words_view is not None and len(Y):
        keywords = Keywords.fit(data.features, pool.words_view, data.codes)
        left_out = keywords(rows, own_labels=data.codes[held])
    scores = _scores(process.regression.leave_one_out(held), names, rows, left_out)
    weights, bias = _calibrate(scores, Y[held], data.held_weights, math.log(share / (1 - share)))
    readout = LabelSetReadout(process.regression.coefficients(), names, keywords, weights, bias)
    logits = scores @ weights + bias
    if pool.is_enough and len(Y):
        sample = pool.features[:: math.ceil(len(pool.features) / _MAX_BALANCED)]
        in_pool = readout(sample, sample.kernel(process.inducing, process.settings.weights))
        balance = _balance(in_pool, logits, Y[held], share)
        readout, logits = replace(readout, bias=bias + balance), logits + balance
    temperature = max(1.0, weights[:2].sum().item())
    return process.posterior(pool.extractors, temperature, readout), logits


def _balance(in_pool: Tensor, left_out: Tensor, Y: Tensor, usual_share: float) -> Tensor:
    """Return the bias that takes a label which was searched for down to its share of the pool.

    Such a label's scores are higher at the labelled rows than in the pool. Its share is where the
    pool's mean score lies between those of the rows without it and with it, or else the usual one.
    """
    mean = in_pool.mean(0)
    excess = (left_out.mean(0) - mean).clamp(min=0)
    n_random_rows_as_far = in_pool.var(0).clamp(min=1e-9) / excess.square().clamp(min=1e-12)
    was_searched_for = 1 / (1 + (n_random_rows_as_far / _FEW_ROWS) ** 2)
    with_label, without = ((left_out * has).sum(0) / has.sum(0) for has in (Y, 1 - Y))
    shares = ((mean - without) / (with_label - without).clamp(min=0.1)).nan_to_num(0)
    wanted = shares.clamp(usual_share, max(usual_share, 0.999)).logit(1e-6)
    bias = torch.zeros_like(mean)
    for _ in range(20):
        bias += wanted - (in_pool + bias).sigmoid().mean(0).logit(1e-6)
    return was_searched_for * bias.clamp(max=0)


def _scores(
    means: Tensor, names: NameScores | None, rows: Features, keywords: Tensor | None
) -> Tensor:
    """Return [n, c, 5], with zeros for a score that this model lacks."""
    zeros = torch.zeros_like(means)
    by_name = names(rows) if names and len(rows) else [zeros, zeros]
    keywords = zeros if keywords is None else keywords
    return torch.stack([means, means - means.amax(1, keepdim=True), *by_name, keywords], -1)


def _calibrate(
    scores: Tensor, Y: Tensor, row_weights: Tensor, log_odds: float
) -> tuple[Tensor, Tensor]:
    """Return the scores' weights, and each label's bias."""
    defaults, spreads = scores.new_tensor(_WEIGHTS), scores.new_tensor(_WEIGHT_SPREADS)
    sizes = [len(defaults), 1, Y.shape[1]]

    def unpack(point: Tensor) -> tuple[Tensor, Tensor]:
        """The point is in units of each value's prior standard deviation."""
        weights, shared_bias, bias = point.split(sizes)
        return defaults + spreads * weights, log_odds + shared_bias + bias

    def loss(point: Tensor) -> Tensor:
        weights, bias = unpack(point)
        losses = binary_cross_entropy_with_logits(scores @ weights + bias, Y, reduction="none")
        return losses.sum(1) @ row_weights + point.square().sum() / 2

    return unpack(minimise(loss, scores.new_zeros(sum(sizes)), 60))
