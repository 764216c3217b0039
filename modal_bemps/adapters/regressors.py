"""Adapters for other libraries' regressors, and the posterior of a Gaussian process."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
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

from modal_bemps.adapters.classifiers import Adapter, bagged_inputs
from modal_bemps.adapters.protocol import Traits
from modal_bemps.adapters.votes import check_vote_count, held_out_mask
from modal_bemps.adapters.wrappers import final_step
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.numbers import NumericLabel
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
    if isinstance(final_step(estimator), NeuralNet):
        return y[:, None].astype(np.float32)
    return y


def predicted_numbers(members: Iterable[Any], X: Rows) -> NDArray[np.float64]:
    """Return each member's predictions, [rows, members]."""
    with torch_seed(0):  # A skorch net's data loader draws from torch's global generator.
        predictions = [np.asarray(member.predict(X)) for member in members]
    if predictions[0].size != len(predictions[0]):
        raise ValueError("The model predicts several numbers per row, which is not supported.")
    votes = np.stack([numbers.ravel() for numbers in predictions], 1, dtype=np.float64)
    check_vote_count(len(votes), count(X))
    return votes


class RegressorAdapter(Adapter):
    """A regressor. With ``vote`` it is a committee."""

    @property
    def label_kind(self) -> LabelKind:
        """A number per row."""
        return NumericLabel()

    @property
    def is_trained(self) -> bool:
        """Whether it shows a fit."""
        if isinstance(self.estimator, NeuralNet):
            return bool(self.estimator.initialized_)
        return super().is_trained

    def member_votes(self, rows: Rows) -> Any:
        """Return ``vote``."""
        return self.estimator.vote(rows)

    def label_noise(self, rows: Rows, y: Labels | None) -> float | None:
        """Return the noise at an ensemble's out-of-bag rows, or else the estimator's ``noise_``."""
        samples = None if y is None else getattr(self.estimator, "estimators_samples_", None)
        if y is None or not samples:
            return getattr(self.estimator, "noise_", None)
        was_fitted_on_other_rows = max(map(max, samples)) >= len(y)
        is_held = held_out_mask(len(y), samples)
        if was_fitted_on_other_rows or not is_held.any():
            return None
        return out_of_bag_noise(self.member_votes(rows), is_held, y)

    def _traits(self) -> Traits:
        return Traits(is_committee=hasattr(self.estimator, "vote"))


class RegressorEnsembleAdapter(RegressorAdapter):
    """A forest, bagging or voting."""

    def member_votes(self, rows: Rows) -> NDArray[np.float64]:
        """Ask each member, with its own subset of the features."""
        estimator = self.estimator
        if isinstance(estimator, ensemble.VotingRegressor):
            return predicted_numbers(estimator.estimators_, rows)
        if isinstance(estimator, _FORESTS):
            X, *_ = bagged_inputs(estimator, rows, is_forest=True)  # All trees get the same.
            return predicted_numbers(estimator.estimators_, X)
        inputs = bagged_inputs(estimator, rows, is_forest=False)
        pairs = zip(estimator.estimators_, inputs, strict=True)
        return np.stack([member.predict(X) for member, X in pairs], 1)

    def _traits(self) -> Traits:
        return Traits(is_committee=True)


class GaussianProcessAdapter(RegressorAdapter):
    """A ``GaussianProcessRegressor``."""

    @property
    def is_trained(self) -> bool:
        """Whether it has rows. It can predict from its prior, so scikit-learn calls it fitted."""
        return hasattr(self.estimator, "X_train_")

    def posterior(self, rows: Rows) -> tuple["ExactProcess", Rows]:
        """Return the posterior, and the rows as its kernel takes them."""
        if self.estimator.kernel_.requires_vector_input:
            rows = validate_data(self.estimator, rows, reset=False, dtype=np.float64)
        return ExactProcess(self.estimator), rows

    def _traits(self) -> Traits:
        return replace(super()._traits(), has_posterior=True)


@dataclass(frozen=True)
class ExactProcess:
    """A fitted ``GaussianProcessRegressor``, with what strategies need of a ``Posterior``."""

    model: GaussianProcessRegressor

    @cached_property
    def noise(self) -> float:
        """A label's variance: ``alpha``, and any white kernel."""
        kernel = self.model.kernel_
        row = self.model.X_train_[:1]
        white = kernel(row) - kernel(row, row)  # A kernel between two sets of rows leaves it out.
        return float(np.mean(self.model.alpha) + white.item())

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
        """Return the covariance with other points, [n, other rows]."""
        prior = self.process.model.kernel_(self.rows, other.rows)
        return torch.from_numpy(prior - self.whitened.T @ other.whitened)
