"""The linear models beside the process: self-training, and a support vector machine on n-grams.

Sharpened predictions put the classes' borders where few rows lie. A ridge regression on them helps
most with few classes, and the classes' centroids with many. Calibration weighs both.

Least squares punishes a row for having many of its class's words, and the process sees only the
words of its inducing rows. This has neither limit, so it adds most where the labels are many.
"""

import warnings
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC
from torch import Tensor
from torch.nn.functional import normalize

from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.fitting import Labelled
from modal_bemps.fewshot.process import Regression
from modal_bemps.fewshot.unlabelled import Unlabelled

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
    pool: Unlabelled,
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


def _fit(pool: Unlabelled, means: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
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
    def fit(cls, data: Labelled, kept: NDArray[np.bool_] | slice = slice(None)) -> Self:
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


def held_out_scores(data: Labelled) -> Tensor:
    """Return the held rows' scores, each from a model that has not seen its label."""
    rows, held = np.arange(len(data.codes)), data.held_features
    scores = data.weights.new_empty(len(held), data.n_classes)
    for fold in range(min(_WORD_FOLDS, len(held))):
        is_left_out = (rows % _WORD_FOLDS == fold) & (rows < len(held))
        scores[fold::_WORD_FOLDS] = WordModel.fit(data, ~is_left_out)(held[fold::_WORD_FOLDS])
    return scores


def _ngrams(rows: Features) -> sparse.csr_matrix:
    return sparse.hstack(rows.views, "csr") / len(rows.views) ** 0.5
