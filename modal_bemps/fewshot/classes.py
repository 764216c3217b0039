"""One class per row: a Gaussian process and linear models beside it, calibrated together.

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
    SelectionBias,
    calibrate,
    fit_temperature,
    probability_of_hard_picks,
)
from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.gaussian_process import Fit, GaussianProcess, LabelledData, PriorMean
from modal_bemps.fewshot.names import NamePrior, sinkhorn_bias, update_shares
from modal_bemps.fewshot.unlabelled import UnlabelledData


@dataclass(frozen=True)
class ClassReadout:
    """Logits are linear in a row's kernel with the inducing rows, its features and its prior."""

    kernel_weights: Tensor
    """[m, c]"""
    bias: Tensor
    """[c]"""
    feature_weights: Tensor | None = None
    """[d, c], from self-training."""
    prior: NamePrior | None = None
    prior_weights: Tensor | None = None
    """[c, c]"""
    svm: "NGramSVM | None" = None
    svm_weights: Tensor | None = None
    """[c, c]"""

    @property
    def works_without_kernel(self) -> bool:
        """Whether there is a linear part to go by."""
        return self.feature_weights is not None

    def __call__(
        self, features: Features, kernel: Tensor, prior_probabilities: Tensor | None = None
    ) -> Tensor:
        """Return the logits, [n, c]. Pass the prior's probabilities if they are at hand."""
        n_inducing = kernel.shape[1]
        logits = torch.addmm(self.bias, kernel, self.kernel_weights[:n_inducing])
        if self.feature_weights is not None:
            logits += features.dense_matmul(self.feature_weights)
        if self.prior is not None and self.prior_weights is not None:
            if prior_probabilities is None:
                prior_probabilities = self.prior(features)
            logits += prior_probabilities @ self.prior_weights
        if self.svm is not None and self.svm_weights is not None:
            logits += self.svm(features) @ self.svm_weights
        return logits

    def votes(self, outputs: Tensor, deviations: Tensor, temperature: float) -> Tensor:
        """Return the members' probabilities, [n, members, c], with about the calibrated mean."""
        # The kernel has unit scale, and a one-hot label's entries a variance of about 1 / classes.
        scale = temperature / math.sqrt(outputs.shape[1])
        log_probabilities = outputs.log_softmax(1)[:, None].clamp(min=-40)  # [n, 1, c]
        probabilities = log_probabilities.exp()
        votes = (log_probabilities + scale * deviations).softmax(-1).clamp(min=1e-30)
        for _ in range(20):  # A mean of softmaxes is flatter than the softmax of their mean.
            votes *= probabilities / votes.mean(1, keepdim=True)
            votes /= votes.sum(-1, keepdim=True)
        return votes


_MIN_SELF_TRAINING_ROWS = 100
_MIN_SELF_TRAINING_WIDTH = 32
# The models' weights before calibration.
_WEIGHTS_WITH_SELF_TRAINING = (0.3, 0.5, 0.2)  # The process, the ridge regression, the centroids.
_WEIGHTS_WITH_SVM = (0.5, 0.5)
_SVM_SCALE = 0.5
"""The machine's scores span twice the range of the process's means."""


def fit_classes(pool: UnlabelledData, data: LabelledData) -> Fit:
    """Return the posterior after any number of labels, and the left-out logits, [h, c]."""
    # 1. The Gaussian process.
    process = _ClassProcess(pool, data)
    scores = process.temperature * process.left_out_means[..., None]  # [h, c, models]
    default_weights = scores.new_ones(1)

    # 2. Linear models beside it: self-training on dense features, or an SVM on n-grams alone.
    n_rows, n_dense_columns = pool.features.dense.shape
    has_many_rows = pool.has_enough_rows and n_rows >= _MIN_SELF_TRAINING_ROWS
    self_trained = None
    svm = None
    if has_many_rows and n_dense_columns >= _MIN_SELF_TRAINING_WIDTH:
        self_trained = _self_train(pool, process, data.held_out_features)
        scores = torch.cat([scores, self_trained.left_out_scores], -1)
        default_weights = scores.new_tensor(_WEIGHTS_WITH_SELF_TRAINING)
    elif not n_dense_columns and len(data.codes):
        svm = NGramSVM.fit(data)
        svm_scores = _SVM_SCALE * process.temperature * _cross_validate_svm(data)
        scores = torch.cat([scores, svm_scores[..., None]], -1)
        default_weights = scores.new_tensor(_WEIGHTS_WITH_SVM)

    # 3. Calibration weighs the models by their left-out scores.
    row_weights = process.calibration_weights()
    calibration = calibrate(
        scores,
        process.confidence() * default_weights,
        data.codes[data.held_out],
        row_weights,
        pool.other,
    )
    readout = _readout(calibration, process, self_trained, svm)
    left_out_logits = calibration.logits(scores)

    # 4. A last bias holds the classes to their shares of the pool.
    if pool.has_enough_rows:
        pool_logits = readout(pool.features, process.pool_kernel, process.pool_prior)
        bias = process.balancing_bias(pool_logits)
        readout = replace(readout, bias=readout.bias + bias)
        left_out_logits = left_out_logits + bias
    posterior = process.gp.posterior(pool.extractors, process.temperature, readout)
    # Labels that are nearly all of one class can't show what tells the classes apart.
    return Fit(posterior, left_out_logits, row_weights * process.tuning_weights.mean())


_FEW_LABELS = 3
_LABELS_THAT_NAMES_ARE_WORTH = 5
_COUNT_SMOOTHING = 0.1
_BALANCE_STRENGTH = 0.7
"""How firmly classes are held to their shares of the pool, while many have few labels."""


class _ClassProcess:
    """The Gaussian process on one-hot labels, whose prior mean is the names' or the shares.

    Its means are probabilities less ``1 / c``. What concerns the pool is computed when first used.
    """

    def __init__(self, pool: UnlabelledData, data: LabelledData) -> None:
        self._pool = pool
        self._data = data

        # The labels' counts correct the shares, as far as they look like a random sample.
        self.shares = pool.shares  # [c]
        self.name_prior = pool.name_prior
        self._selection_bias = None
        if pool.has_enough_rows and len(data.codes):
            self._selection_bias = SelectionBias.estimate(pool, data)
            counts = self._selection_bias.effective_counts()
            self.shares = update_shares(pool.shares, counts, pool.name_confidence)
            if pool.name_prior is not None:
                self.name_prior = pool.name_prior.with_shares(self.shares, pool.name_similarities)

        Y = one_hot(data.codes, data.n_classes).to(data.features.dtype)  # [l, c]
        has_few_labels = _FEW_LABELS / (_FEW_LABELS + Y.sum(0))  # [c], from 0 to 1
        share_with_few_labels = (self.shares @ has_few_labels).item()
        self._uncovered_share = min(1, 2 * share_with_few_labels)  # Half the pool counts in full.
        self.tuning_weights = _tuning_weights(Y, data.weights)
        self.gp = GaussianProcess.fit(data, Y - self.shares, self._prior(), self.tuning_weights)

        prior_means = self._prior_means(self._prior_probabilities(data.held_out_features))
        self.left_out_means = self.gp.regression.leave_one_out(data.held_out) + prior_means
        self.temperature = fit_temperature(
            self.left_out_means, data.codes[data.held_out], data.held_out_weights
        )

    @cached_property
    def pool_kernel(self) -> Tensor:
        """The kernel between the pool and the inducing rows, [u, m]."""
        return self.gp.kernel(self._pool.features)

    @cached_property
    def pool_prior(self) -> Tensor:
        """The prior probabilities at the pool's rows, [u, c]."""
        if self.name_prior is None:
            return self._prior_probabilities(self._pool.features)
        return self.name_prior.probabilities(self._pool.name_similarities)

    @cached_property
    def pool_prior_means(self) -> Tensor:
        """The prior's part of the means at the pool's rows, [u, c]."""
        return self._prior_means(self.pool_prior)

    def confidence(self) -> float:
        """Return the logits' default scale, up to 1. Vague names start low, and labels raise it."""
        n_labels = self.tuning_weights.sum().item()  # Labels of a single class count for nothing.
        if self.name_prior is None:
            return min(1, n_labels)
        worth = _LABELS_THAT_NAMES_ARE_WORTH
        return (self._pool.name_confidence * worth + n_labels) / (worth + n_labels)

    def calibration_weights(self) -> Tensor:
        """Return the weights under which the held-out rows stand for the pool, [h]."""
        if self._selection_bias is None:
            return self._data.held_out_weights
        # Hard rows are unlike the pool too, but their labels need no correction.
        return self._selection_bias.importance_weights(strength=1 - self._hard_pick_probability)

    def balancing_bias(self, pool_logits: Tensor) -> Tensor:
        """Return a bias toward the classes' shares of the pool, [c]."""
        # After hard picks, only names vouch for the shares.
        trust_in_shares = max(self._pool.name_confidence, 1 - self._hard_pick_probability)
        strength = _BALANCE_STRENGTH * self._uncovered_share * trust_in_shares
        bias = strength * sinkhorn_bias(self.shares, pool_logits)
        if self.name_prior is not None:
            return bias
        # With no names the shares are a guess, so only undo what the labels' counts did.
        counts = self._data.codes.bincount(minlength=len(bias)) + _COUNT_SMOOTHING
        limit = (self.shares * counts.sum() / counts).log()  # [c]
        centred = bias - bias @ self.shares
        return centred.clamp(limit.clamp(max=0), limit.clamp(min=0))

    @cached_property
    def _hard_pick_probability(self) -> float:
        pool_means = self.pool_kernel @ self.gp.regression.coefficients() + self.pool_prior_means
        return probability_of_hard_picks(self.left_out_means, pool_means)

    def _prior(self) -> PriorMean | None:
        """Return what the names and the pool say of the targets, if there are either."""
        pool = self._pool
        if self.name_prior is None and not pool.has_enough_rows:
            return None
        has_both = self.name_prior is not None and pool.has_enough_rows
        return PriorMean(
            at_labelled=self._prior_probabilities(self._data.features) - self.shares,
            pool_mean=pool.features.mean() if has_both else None,
            uncovered_share=self._uncovered_share,
            confidence=pool.name_confidence,
        )

    def _prior_probabilities(self, rows: Features) -> Tensor:
        """Return the names' probabilities, or else the shares, [n, c]."""
        if self.name_prior is None:
            return self.shares.expand(len(rows), -1)
        return self.name_prior(rows)

    def _prior_means(self, prior_probabilities: Tensor) -> Tensor:
        """Return the prior's part of the means: the shares, moved by the trust, [n, c]."""
        trusted = torch.lerp(self.shares, prior_probabilities, self.gp.hyperparameters.prior_trust)
        return trusted - 1 / len(self.shares)


def _tuning_weights(Y: Tensor, weights: Tensor) -> Tensor:
    """Return how much each label counts in tuning, [l]: 0 if every label is of its class."""
    label_shares = weights @ Y / weights.sum()  # [c]
    of_other_classes = Y @ (1 - label_shares)  # [l]
    if_balanced = 1 - 1 / max(2, len(label_shares))
    return (of_other_classes / if_balanced).clamp(0, 1)


def _readout(
    calibration: Calibration,
    process: _ClassProcess,
    self_trained: "_SelfTrained | None",
    svm: "NGramSVM | None",
) -> ClassReadout:
    """Fold the calibration into each model's weights, so that their sum is the logits."""
    model_weights, mixing, bias = calibration
    means_to_logits = model_weights[0] * process.temperature * mixing  # [c, c]
    trust = process.gp.hyperparameters.prior_trust  # [c]
    constant_means = (1 - trust) * process.shares - 1 / len(trust)  # [c], as in _prior_means
    readout = ClassReadout(
        kernel_weights=process.gp.regression.coefficients() @ means_to_logits,
        bias=bias + constant_means @ means_to_logits,
    )
    if process.name_prior is not None:
        prior_weights = trust[:, None] * means_to_logits
        readout = replace(readout, prior=process.name_prior, prior_weights=prior_weights)
    if self_trained is not None:
        feature_weights = self_trained.weights @ model_weights[1:] @ mixing
        bias = readout.bias + self_trained.biases @ model_weights[1:] @ mixing
        readout = replace(readout, feature_weights=feature_weights, bias=bias)
    if svm is not None:
        svm_weights = model_weights[1] * (_SVM_SCALE * process.temperature) * mixing
        readout = replace(readout, svm=svm, svm_weights=svm_weights)
    return readout


_SELF_TRAINING_FOLDS = 5
_PSEUDO_LABEL_SHARPNESS = 2.0
_CENTROID_SCALE = 8.0


class _SelfTrained(NamedTuple):
    """The ridge regression and the centroids, along the last axis."""

    weights: Tensor
    """[d, c, 2]"""
    biases: Tensor
    """[c, 2]"""
    left_out_scores: Tensor
    """[h, c, 2]"""


def _self_train(pool: UnlabelledData, process: _ClassProcess, held_out: Features) -> _SelfTrained:
    """Fit a ridge regression and class centroids to the process's pseudo-labels for the pool.

    Sharpened pseudo-labels put the classes' borders where few rows lie. The regression helps most
    with few classes, and the centroids with many.
    """
    # A row's own label also shapes its neighbours' pseudo-labels, so whole folds are left out. The
    # axis f is the fit on all labels, and then one without each fold.
    regression = process.gp.regression
    rows = torch.arange(len(held_out), device=held_out.device)
    folds = [rows[start::_SELF_TRAINING_FOLDS] for start in range(_SELF_TRAINING_FOLDS)]
    without_folds = [regression.coefficients_without(fold) for fold in folds]
    coefficients = torch.stack([regression.coefficients(), *without_folds], 1)  # [m, f, c]

    logits = torch.tensordot(process.pool_kernel, coefficients, 1)  # [u, f, c]
    logits += process.pool_prior_means[:, None]
    logits *= _PSEUDO_LABEL_SHARPNESS * process.temperature
    pseudo_labels = logits.softmax(-1).add_(1e-12)  # [u, f, c]
    shares = pseudo_labels.mean(0)  # [f, c]

    class_sums = torch.tensordot(pool.features.dense.T, pseudo_labels, 1)  # [d, f, c]
    centroids = _CENTROID_SCALE * normalize(class_sums, dim=0)
    pseudo_labels -= shares
    ridge = process.temperature * torch.tensordot(pool.ridge_solver, pseudo_labels, 1)  # [d, f, c]
    weights = torch.stack([ridge, centroids], -1)  # [d, f, c, 2]
    biases = torch.stack([process.temperature * shares, torch.zeros_like(shares)], -1)  # [f, c, 2]

    scores = weights.new_empty(len(held_out), *biases.shape[1:])  # [h, c, 2]
    for fit, fold in enumerate(folds, start=1):
        scores[fold] = torch.tensordot(held_out.dense[fold], weights[:, fit], 1) + biases[fit]
    return _SelfTrained(weights[:, 0], biases[0], scores)


_SVM_FOLDS = 4
_MAX_SVM_WEIGHTS = 20_000_000
"""With more n-grams times classes than this, the rarest n-grams are left out."""


@dataclass(frozen=True)
class NGramSVM:
    """A linear support vector machine: a class scores about 1 at its own rows, and -1 at others.

    Least squares punishes a row for having many of its class's words, and the process sees only the
    words of its inducing rows. This has neither limit, so it adds most where the labels are many.
    """

    weights: sparse.csr_matrix
    """[n-grams, c]"""
    bias: NDArray[np.float64]
    """[c]"""

    @classmethod
    def fit(cls, data: LabelledData, rows: NDArray[np.bool_] | slice = slice(None)) -> Self:
        """Learn from these labelled rows. A class with none of them scores -1."""
        X = _ngram_matrix(data.features)[rows]
        y = data.codes.cpu().numpy()[rows]
        row_weights = (data.weights / data.weights.mean()).cpu().numpy()[rows]

        document_frequency = X.getnnz(0)
        n_used = min(int(np.count_nonzero(document_frequency)), _MAX_SVM_WEIGHTS // data.n_classes)
        used = np.sort(np.argsort(-document_frequency, kind="stable")[:n_used])

        weights = np.zeros((n_used, data.n_classes))
        bias = np.full(data.n_classes, -1.0)
        seen = np.unique(y)
        if n_used and len(seen) > 1:
            svm = LinearSVC(dual=True, tol=0.1, random_state=0)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # Nearly there is enough.
                warnings.filterwarnings("ignore", "The number of unique classes")
                svm.fit(X[:, used], y, row_weights)
            signs = np.array([-1, 1]) if len(seen) == 2 else 1  # Two classes share one machine.
            weights[:, seen] = signs * svm.coef_.T
            bias[seen] = signs * svm.intercept_
        scatter = sparse.identity(X.shape[1], np.float32, "csc")[:, used].tocsr()  # [n-grams, used]
        return cls(scatter @ sparse.csr_matrix(weights, dtype=np.float32), bias)

    def __call__(self, rows: Features) -> Tensor:
        """Return the scores, [n, c]."""
        scores = (_ngram_matrix(rows) @ self.weights).toarray() + self.bias
        return torch.from_numpy(scores).to(rows.device, rows.dtype)


def _cross_validate_svm(data: LabelledData) -> Tensor:
    """Return the held-out rows' scores, [h, c], each from a machine that has not seen its label."""
    rows = np.arange(len(data.codes))
    held_out = data.held_out_features
    scores = data.weights.new_empty(len(held_out), data.n_classes)
    for fold in range(min(_SVM_FOLDS, len(held_out))):
        is_left_out = (rows % _SVM_FOLDS == fold) & (rows < len(held_out))
        svm = NGramSVM.fit(data, ~is_left_out)
        scores[fold::_SVM_FOLDS] = svm(held_out[fold::_SVM_FOLDS])
    return scores


def _ngram_matrix(rows: Features) -> sparse.csr_matrix:
    """Return the views, which are all sparse, side by side with unit length."""
    return sparse.hstack(rows.views, "csr") / len(rows.views) ** 0.5
