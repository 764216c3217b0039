"""A linear support vector machine on n-grams, for a model that has no dense view.

Least squares punishes a row for having many of its class's words, and the process sees only the
words of its inducing rows. This has neither limit, so it adds most where the labels are many.
"""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC
from torch import Tensor

from modal_bemps.posterior.features import Features
from modal_bemps.posterior.fitting import Labelled

_FOLDS = 4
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
    for fold in range(min(_FOLDS, len(held))):
        is_left_out = (rows % _FOLDS == fold) & (rows < len(held))
        scores[fold::_FOLDS] = WordModel.fit(data, ~is_left_out)(held[fold::_FOLDS])
    return scores


def _ngrams(rows: Features) -> sparse.csr_matrix:
    return sparse.hstack(rows.views, "csr") / len(rows.views) ** 0.5
