"""The members and the noise of regressors, and the posterior of scikit-learn's Gaussian process."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from modAL import models
from numpy.typing import NDArray
from scipy.linalg import solve_triangular
from sklearn import base, ensemble
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.utils.validation import validate_data
from skorch import NeuralNet, NeuralNetRegressor
from torch import Tensor

from modal_bemps.adapters.modal import estimator_of
from modal_bemps.adapters.outputs import Outputs
from modal_bemps.adapters.votes import check_vote_count
from modal_bemps.adapters.wrappers import final_step
from modal_bemps.labels.arrays import Labels
from modal_bemps.rows.containers import Rows, count, take
from modal_bemps.runtime.blocks import blocks
from modal_bemps.runtime.seeds import torch_seed
from modal_bemps.scoring.squared_error import out_of_bag_noise

_FORESTS = (ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor)
REGRESSOR_ENSEMBLES = (*_FORESTS, ensemble.BaggingRegressor, ensemble.VotingRegressor)


def is_regressor(estimator: Any) -> bool:
    """Tell whether a model predicts numbers."""
    step = final_step(estimator)
    if isinstance(step, models.CommitteeRegressor | NeuralNetRegressor):
        return True
    return isinstance(step, base.BaseEstimator) and base.is_regressor(step)


def as_fit_takes(estimator: Any, y: Labels) -> Labels:
    """Return the numbers as they are, or for a skorch net as a float32 column."""
    return y[:, None].astype(np.float32) if isinstance(final_step(estimator), NeuralNet) else y


def predicted_numbers(members: Iterable[Any], X: Rows) -> NDArray[np.float64]:
    """Return [rows, members]."""
    with torch_seed(0):  # A skorch net's data loader draws from torch's global generator.
        answers = [np.asarray(member.predict(X)) for member in members]
    if answers[0].size != len(answers[0]):
        raise ValueError("The model predicts several numbers per row, which is not supported.")
    votes = np.stack([answer.ravel() for answer in answers], 1, dtype=np.float64)
    check_vote_count(len(votes), count(X))
    return votes


class RegressorOutputs(Outputs):
    """A forest, bagging, voting, a Gaussian process, or any model with ``vote``."""

    def votes(self) -> Any:
        """Return the members' predictions, [rows, members]."""
        model = self.estimator
        if isinstance(model, models.CommitteeRegressor):  # Its own vote takes no sparse rows.
            return predicted_numbers(map(estimator_of, model), self.rows)
        if hasattr(model, "vote"):
            return model.vote(self.rows)
        if isinstance(model, ensemble.VotingRegressor):
            return predicted_numbers(model.estimators_, self.rows)
        dtype = np.float32 if isinstance(model, _FORESTS) else None
        X = validate_data(
            model, self.rows, reset=False, dtype=dtype, accept_sparse="csr", ensure_all_finite=False
        )
        if isinstance(model, _FORESTS):
            return predicted_numbers(model.estimators_, X)
        members = zip(model.estimators_, model.estimators_features_, strict=True)
        return np.stack([member.predict(X[:, features]) for member, features in members], 1)

    def noise(self, y: Labels | None) -> float | None:
        """Return a committee's own figure, or else that of an ensemble's out-of-bag rows."""
        if y is None or not (samples := getattr(self.estimator, "estimators_samples_", None)):
            return getattr(self.estimator, "noise_", None)
        is_held = np.stack([~np.isin(np.arange(len(y)), rows) for rows in samples], 1)
        if (
            max(map(max, samples)) >= len(y) or not is_held.any()
        ):  # Fitted on other rows, or on all.
            return None
        return out_of_bag_noise(self.votes(), is_held, y)

    def posterior(self) -> tuple["ExactProcess", Rows] | None:
        """Return a Gaussian process's."""
        if not isinstance(self.estimator, GaussianProcessRegressor):
            return None
        rows = self.rows
        if self.estimator.kernel_.requires_vector_input:
            rows = validate_data(self.estimator, rows, reset=False, dtype=np.float64)
        return ExactProcess(self.estimator), rows


@dataclass(frozen=True)
class ExactProcess:
    """A fitted ``GaussianProcessRegressor``, with what strategies need of a ``Posterior``."""

    model: GaussianProcessRegressor

    @cached_property
    def noise(self) -> float:
        """``alpha`` and any white kernel, which a kernel between two sets of rows leaves out."""
        kernel, row = self.model.kernel_, self.model.X_train_[:1]
        return float(np.mean(self.model.alpha) + (kernel(row) - kernel(row, row)).item())

    @property
    def temperature(self) -> float:
        """The scale of the labels, where the model normalises them."""
        return float(np.mean(getattr(self.model, "_y_train_std", 1)))

    def at(self, rows: Rows) -> "ExactPoints":
        """Return the posterior at a few thousand rows at most."""
        kernel = self.model.kernel_(self.model.X_train_, rows)
        return ExactPoints(self, rows, solve_triangular(self.model.L_, kernel, lower=True))

    def in_blocks(self, rows: Rows, activity: str) -> Iterator["ExactPoints"]:
        """Yield the posterior at any number of rows, in bounded memory."""
        for part in blocks(count(rows), 1000):
            yield self.at(take(rows, np.arange(part.start, part.stop)))


@dataclass(frozen=True)
class ExactPoints:
    """The posterior at some rows."""

    process: ExactProcess
    rows: Rows
    whitened: NDArray[np.float64]

    @property
    def variance(self) -> Tensor:
        """The variance without the noise, [n]."""
        return self.covariance(self).diagonal().clamp(min=0)

    def covariance(self, other: "ExactPoints") -> Tensor:
        """Return [n, other rows]."""
        prior = self.process.model.kernel_(self.rows, other.rows)
        return torch.from_numpy(prior - self.whitened.T @ other.whitened)
