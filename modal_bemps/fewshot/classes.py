"""One class per row: regress, learn from the names and the unlabelled rows, and calibrate.

A label tells which class rows like its own are. The labels' counts tell how common a class is
only as far as they look like a sample of the pool.
"""

import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from modal_bemps.fewshot.calibration import (
    Calibration,
    Selection,
    calibrate,
    fit_temperature,
    hardness,
)
from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.gaussian_process import LabelledData, PriorMean, Process, Regression
from modal_bemps.fewshot.names import NamePrior, bias_for, shares_after
from modal_bemps.fewshot.posterior import Posterior
from modal_bemps.fewshot.unlabelled import UnlabelledData

_MIN_SELF_TRAINING_ROWS, _MIN_SELF_TRAINING_WIDTH = 100, 32
_SELF_TRAINED_WEIGHTS, _WORD_WEIGHTS = (0.3, 0.5, 0.2), (0.5, 0.5)
_FEW_LABELS, _NAMES_WORTH = 3, 5
_UNSEEN_COUNT = 0.1
_BALANCE = 0.7
"""How firmly classes are held to their shares of the pool, while many have few labels."""


@dataclass(frozen=True)
class ClassReadout:
    """Logits are linear in a row's kernel with the inducing rows, its features and its prior."""

    kernel_weights: Tensor
    """[m, c]"""
    feature_weights: Tensor | None
    """[dense width, c], from self-training."""
    prior: NamePrior | None
    prior_weights: Tensor | None
    """[c, c]"""
    bias: Tensor
    words: "WordModel | None"
    word_weights: Tensor | None
    """[c, c]"""

    @property
    def works_without_kernel(self) -> bool:
        """Whether there is a linear part to go by."""
        return self.feature_weights is not None

    def __call__(self, features: Features, kernel: Tensor) -> Tensor:
        """Return the logits."""
        logits = torch.addmm(self.bias, kernel, self.kernel_weights[: kernel.shape[1]])
        if self.feature_weights is not None:
            logits += features.dense_times(self.feature_weights)
        if self.prior is not None and self.prior_weights is not None:
            logits += self.prior(features) @ self.prior_weights
        if self.words is not None and self.word_weights is not None:
            logits += self.words(features) @ self.word_weights
        return logits

    def votes(self, outputs: Tensor, deviations: Tensor, temperature: float) -> Tensor:
        """Return the members' probabilities, whose mean is close to the calibrated ones."""
        # The kernel has unit scale, and a one-hot label's entries a variance of about 1 / classes.
        scale = temperature / math.sqrt(outputs.shape[1])
        calibrated = outputs.log_softmax(1)[:, None].clamp(min=-40)
        votes = (calibrated + scale * deviations).softmax(-1).clamp(min=1e-30)
        for _ in range(20):  # A mean of softmaxes is flatter than the softmax of their mean.
            votes *= calibrated.exp() / votes.mean(1, keepdim=True)
            votes /= votes.sum(-1, keepdim=True)
        return votes


def fit_classes(pool: UnlabelledData, data: LabelledData) -> tuple[Posterior, Tensor]:
    """Return the posterior after any number of labels, and the held rows' left-out logits."""
    scores = _Scores(pool, data)
    held_out, default = scores.held_out()
    calibration = calibrate(held_out, scores.credit * default, *scores.labels(), pool.other)
    readout = scores.readout(calibration)
    left_out = held_out @ calibration.weights @ calibration.mixing + calibration.bias
    if pool.is_enough:
        logits = readout(pool.features, scores.pool_kernel)
        balance = scores.balance(logits)
        readout, left_out = replace(readout, bias=readout.bias + balance), left_out + balance
    return scores.process.posterior(pool.extractors, scores.temperature, readout), left_out


class _Scores:
    """What calibration weighs: the process's means, and any linear models beside them."""

    def __init__(self, pool: UnlabelledData, data: LabelledData) -> None:
        self._pool, self._data = pool, data
        self.shares, self._prior, self._selection = pool.shares, pool.prior, None
        if pool.is_enough and len(data.codes):
            self._selection = Selection.find(pool, data)
            self.shares = shares_after(pool.shares, self._selection.counts, pool.clarity)
            if pool.prior:
                self._prior = pool.prior.with_shares(self.shares, pool.prior(pool.features))
        targets = one_hot(data.codes, data.n_classes).to(data.features.dtype)
        with_few_labels = self.shares @ (_FEW_LABELS / (_FEW_LABELS + targets.sum(0)))
        self._unknown = min(1, 2 * with_few_labels.item())  # Half the pool counts in full.
        self._contrast = _contrast(targets, data.weights)
        self.process = Process.fit(data, targets - self.shares, self._known(), self._contrast)
        residuals = self.process.regression.leave_one_out(data.held)
        self._means = residuals + self._prior_mean(data.held_features)
        self.temperature = fit_temperature(self._means, data.codes[data.held], data.held_weights)

    @cached_property
    def pool_kernel(self) -> Tensor:
        return self._pool.features.kernel(self.process.inducing, self.process.settings.weights)

    @property
    def credit(self) -> float:
        """How sure to be by default, up to 1. Vague names start low, until labels take over."""
        n_labels = self._contrast.sum().item()  # Labels of a single class count for nothing.
        if not self._prior:
            return min(1, n_labels)
        return (self._pool.clarity * _NAMES_WORTH + n_labels) / (_NAMES_WORTH + n_labels)

    def labels(self) -> tuple[Tensor, Tensor]:
        """Return the held rows' classes, and weights under which they stand for the pool."""
        codes = self._data.codes[self._data.held]
        if self._selection is None:
            return codes, self._data.held_weights
        # Hard rows are unlike the pool too, but their labels need no correction.
        return codes, self._selection.row_weights(1 - self._hardness)

    def balance(self, logits: Tensor) -> Tensor:
        """Return a bias toward the classes' shares of the pool, given its logits."""
        # After hard picks, only names vouch for the shares.
        need = _BALANCE * self._unknown * max(self._pool.clarity, 1 - self._hardness)
        bias = need * bias_for(self.shares, logits)
        if self._prior:
            return bias
        # With no names the shares are a guess, so only undo what the labels' counts did.
        counts = self._data.codes.bincount(minlength=len(bias)) + _UNSEEN_COUNT
        most = (self.shares * counts.sum() / counts).log()
        return (bias - bias @ self.shares).clamp(most.clamp(max=0), most.clamp(min=0))

    def held_out(self) -> tuple[Tensor, Tensor]:
        """Return the held rows' scores, [l, c, kinds], and each kind's default weight."""
        scores = self.temperature * self._means[..., None]
        if self._linear:
            default = scores.new_tensor(_SELF_TRAINED_WEIGHTS)
            return torch.cat([scores, self._linear.held_out], -1), default
        if self._words:
            by_words = self._word_scale * held_out_scores(self._data)[..., None]
            return torch.cat([scores, by_words], -1), scores.new_tensor(_WORD_WEIGHTS)
        return scores, scores.new_ones(1)

    def readout(self, calibration: Calibration) -> ClassReadout:
        """Return the calibrated sum of the scores, for any rows."""
        (kinds, mixing, bias), linear = calibration, self._linear
        trust, mean_to_logits = self.process.settings.trust, kinds[0] * self.temperature * mixing
        constant_in_prior_mean = (1 - trust) * self.shares - 1 / len(trust)
        bias = bias + constant_in_prior_mean @ mean_to_logits
        return ClassReadout(
            kernel_weights=self.process.regression.coefficients() @ mean_to_logits,
            feature_weights=linear.slopes @ kinds[1:] @ mixing if linear else None,
            prior=self._prior,
            prior_weights=trust[:, None] * mean_to_logits if self._prior else None,
            bias=bias + linear.biases @ kinds[1:] @ mixing if linear else bias,
            words=self._words,
            word_weights=kinds[1] * self._word_scale * mixing if self._words else None,
        )

    def _known(self) -> PriorMean | None:
        """Return what the names and the pool say of the targets, if there are either."""
        pool = self._pool
        if not (self._prior or pool.is_enough):
            return None
        average_row = pool.features.average() if pool.is_enough and self._prior else None
        at_labelled = self._guesses(self._data.features) - self.shares
        return PriorMean(at_labelled, average_row, self._unknown, pool.clarity)

    def _guesses(self, rows: Features) -> Tensor:
        return self._prior(rows) if self._prior else self.shares.expand(len(rows), -1)

    def _prior_mean(self, rows: Features) -> Tensor:
        trusted = torch.lerp(self.shares, self._guesses(rows), self.process.settings.trust)
        return trusted - 1 / len(self.shares)

    @cached_property
    def _hardness(self) -> float:
        in_pool = self.pool_kernel @ self.process.regression.coefficients() + self._pool_prior
        return hardness(self._means, in_pool)

    @cached_property
    def _pool_prior(self) -> Tensor:
        return self._prior_mean(self._pool.features)

    @cached_property
    def _linear(self) -> "LinearModels | None":
        """Self-training needs many unlabelled rows, and features that a linear model suits."""
        n_rows, width = self._pool.features.dense.shape
        has_rows = self._pool.is_enough and n_rows >= _MIN_SELF_TRAINING_ROWS
        if not has_rows or width < _MIN_SELF_TRAINING_WIDTH:
            return None
        guesses = self.process.regression, self.pool_kernel, self._pool_prior, self.temperature
        return self_train(self._pool, *guesses, self._data.held_features)

    @cached_property
    def _words(self) -> "WordModel | None":
        has_only_ngrams = not self._pool.features.dense.shape[1]
        return WordModel.fit(self._data) if has_only_ngrams and len(self._data.codes) else None

    @property
    def _word_scale(self) -> float:
        """Its scores span twice the range of the process's means."""
        return self.temperature / 2


def _contrast(targets: Tensor, weights: Tensor) -> Tensor:
    """Return how much each label counts in tuning: not at all, if every label is of its class."""
    label_shares = weights @ targets / weights.sum()
    when_equal = 1 - 1 / max(2, len(label_shares))
    return (targets @ (1 - label_shares) / when_equal).clamp(0, 1)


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
    pool: UnlabelledData,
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


def _fit(pool: UnlabelledData, means: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return both models' slopes, [width, k, c, 2], and biases, [k, c, 2].

    ``means`` are k sets of the process's predictions, [u, k, c].
    """
    guesses = means.mul_(_SHARPNESS * temperature).softmax(-1).add_(1e-12)
    shares = guesses.mean(0)
    centroids = normalize(torch.tensordot(pool.features.dense.T, guesses, 1), dim=0)
    ridge = temperature * torch.tensordot(pool.regression, guesses.sub_(shares), 1)
    biases = torch.stack([temperature * shares, torch.zeros_like(shares)], -1)
    return torch.stack([ridge, _CENTROID_SCALE * centroids], -1), biases


_WORD_FOLDS = 4
_MAX_WEIGHTS = 20_000_000
"""With more n-grams times classes than this, the rarest n-grams are left out."""


@dataclass(frozen=True)
class WordModel:
    """Each class's score is about 1 at its own rows, and -1 at the others."""

    weights: sparse.csr_matrix
    """[n-grams, c]"""
    bias: NDArray[np.float64]

    @classmethod
    def fit(cls, data: LabelledData, kept: NDArray[np.bool_] | slice = slice(None)) -> Self:
        """Learn from these labelled rows. A class with none of them scores -1."""
        X, y = _ngrams(data.features)[kept], data.codes.cpu().numpy()[kept]
        weights = (data.weights / data.weights.mean()).cpu().numpy()[kept]
        n_rows_with = X.getnnz(0)
        n_used = min(int(np.count_nonzero(n_rows_with)), _MAX_WEIGHTS // data.n_classes)
        used = np.sort(np.argsort(-n_rows_with, kind="stable")[:n_used])
        slopes, bias = np.zeros((n_used, data.n_classes)), np.full(data.n_classes, -1.0)
        if n_used and len(seen := np.unique(y)) > 1:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # Nearly there is enough.
                warnings.filterwarnings("ignore", "The number of unique classes")
                machine = LinearSVC(dual=True, tol=0.1, random_state=0).fit(X[:, used], y, weights)
            signs = np.array([-1, 1]) if len(seen) == 2 else 1  # Two classes share one machine.
            slopes[:, seen], bias[seen] = signs * machine.coef_.T, signs * machine.intercept_
        every_ngram = sparse.identity(X.shape[1], np.float32, "csc")[:, used].tocsr()
        return cls(every_ngram @ sparse.csr_matrix(slopes, dtype=np.float32), bias)

    def __call__(self, rows: Features) -> Tensor:
        """Return the scores, [n, c]."""
        scores = (_ngrams(rows) @ self.weights).toarray() + self.bias
        return torch.from_numpy(scores).to(rows.device, rows.dtype)


def held_out_scores(data: LabelledData) -> Tensor:
    """Return the held rows' scores, each from a model that has not seen its label."""
    rows, held = np.arange(len(data.codes)), data.held_features
    scores = data.weights.new_empty(len(held), data.n_classes)
    for fold in range(min(_WORD_FOLDS, len(held))):
        is_left_out = (rows % _WORD_FOLDS == fold) & (rows < len(held))
        scores[fold::_WORD_FOLDS] = WordModel.fit(data, ~is_left_out)(held[fold::_WORD_FOLDS])
    return scores


def _ngrams(rows: Features) -> sparse.csr_matrix:
    return sparse.hstack(rows.views, "csr") / len(rows.views) ** 0.5
