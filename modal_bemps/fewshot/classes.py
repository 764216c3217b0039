"""One class per row: regress, learn from the names and the unlabelled rows, and calibrate.

A label tells which class rows like its own are. The labels' counts tell how common a class is
only as far as they look like a sample of the pool.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from modal_bemps.fewshot.calibration import (
    Calibration,
    Selection,
    calibrate,
    fit_temperature,
    hardness,
)
from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.fitting import Labelled, PriorMean, Process
from modal_bemps.fewshot.linear import LinearModels, WordModel, held_out_scores, self_train
from modal_bemps.fewshot.names import NamePrior, bias_for, shares_after
from modal_bemps.fewshot.posterior import Posterior
from modal_bemps.fewshot.unlabelled import Unlabelled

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
    words: WordModel | None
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


def fit_classes(pool: Unlabelled, data: Labelled) -> tuple[Posterior, Tensor]:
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
    return scores.process.posterior(pool.readers, scores.temperature, readout), left_out


class _Scores:
    """What calibration weighs: the process's means, and any linear models beside them."""

    def __init__(self, pool: Unlabelled, data: Labelled) -> None:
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
    def _linear(self) -> LinearModels | None:
        """Self-training needs many unlabelled rows, and features that a linear model suits."""
        n_rows, width = self._pool.features.dense.shape
        has_rows = self._pool.is_enough and n_rows >= _MIN_SELF_TRAINING_ROWS
        if not has_rows or width < _MIN_SELF_TRAINING_WIDTH:
            return None
        guesses = self.process.regression, self.pool_kernel, self._pool_prior, self.temperature
        return self_train(self._pool, *guesses, self._data.held_features)

    @cached_property
    def _words(self) -> WordModel | None:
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
