"""Adapters for the classifiers and regressors of scikit-learn, skorch and libraries like them."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from modAL import models
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import solve_triangular
from sklearn import base, ensemble
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.utils.validation import check_is_fitted, validate_data
from skorch import NeuralNet, NeuralNetRegressor
from torch import Tensor, nn

from modal_bemps.adapters.estimators import (
    Floats,
    check_vote_count,
    class_votes,
    final_step,
    first_input,
    has_several_outputs,
    held_out_mask,
    probabilities,
)
from modal_bemps.adapters.protocol import ModelProtocol, Traits
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.rows.containers import (
    Positions,
    Rows,
    as_rows,
    check_rows,
    count,
    holds_text,
    take,
)
from modal_bemps.runtime.loops import blocks
from modal_bemps.runtime.seeds import torch_seed
from modal_bemps.scoring.squared_error import out_of_bag_noise

_FORESTS = (ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier)
ENSEMBLES = (*_FORESTS, ensemble.BaggingClassifier, ensemble.VotingClassifier)
_REGRESSOR_FORESTS = (ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor)
REGRESSOR_ENSEMBLES = (*_REGRESSOR_FORESTS, ensemble.BaggingRegressor, ensemble.VotingRegressor)


class Adapter(ModelProtocol):
    """A classifier that follows scikit-learn's conventions. With ``vote_proba``, a committee.

    Every other adapter is a subclass. ``taught`` is the kind of label that a learner gave the
    estimator, which not every estimator shows.
    """

    def __init__(self, estimator: Any, taught: LabelKind | None = None) -> None:
        self.estimator = estimator
        self.taught = taught
        self.traits = self._traits()

    @property
    def label_kind(self) -> LabelKind:
        """One class per row, unless it was taught several labels or shows a fit on them."""
        was_taught_several = self.taught is not None and self.taught.is_multi_label
        return MultiLabel() if was_taught_several or self._shows_several_labels() else ClassLabel()

    @property
    def is_trained(self) -> bool:
        """Whether it shows a fit on two classes. An object with no ``fit`` needs none."""
        estimator = self.estimator
        if self._shows_several_labels():
            return True
        if getattr(estimator, "classes_", None) is not None:
            return len(estimator.classes_) > 1
        if not hasattr(estimator, "fit"):
            return True
        if not isinstance(estimator, BaseEstimator):
            return False
        try:
            check_is_fitted(estimator)
        except NotFittedError:
            return False
        return True

    def check_rows(self, X: Rows, name: str = "X") -> Rows:
        """Return the rows as the estimator takes them, or raise."""
        return first_input(self.estimator, check_rows(X, name), name)

    def member_votes(self, rows: Rows) -> Any:
        """Return ``vote_proba``."""
        return self.estimator.vote_proba(rows)

    def mean_vote(self, rows: Rows) -> Any:
        """Return ``predict_proba``, if there is one."""
        if not hasattr(self.estimator, "predict_proba"):
            return None
        return probabilities(self.estimator, rows)

    def features(self, rows: Rows, items: Positions | None = None) -> Any:
        """Return the rows themselves, if they are numbers."""
        try:
            return _as_numbers(rows)
        except (TypeError, ValueError):
            return None

    def _traits(self) -> Traits:
        return Traits(is_committee=hasattr(self.estimator, "vote_proba"))

    def _shows_several_labels(self) -> bool:
        estimator = self.estimator
        if getattr(estimator, "out_activation_", None) == "logistic" and estimator.n_outputs_ > 1:
            return True
        return has_several_outputs(estimator) or getattr(estimator, "multilabel_", False)


class EnsembleAdapter(Adapter):
    """A forest, bagging or voting."""

    def member_votes(self, rows: Rows) -> Floats:
        """Ask each member, with its own subset of the features."""
        estimator = self.estimator
        inputs = self._member_inputs(rows)
        if has_several_outputs(estimator):
            pairs = zip(estimator.estimators_, inputs, strict=True)
            votes = [probabilities(tree, X, estimator.classes_) for tree, X in pairs]
            return np.stack(votes, 1, dtype=np.float32)
        codes = np.arange(len(estimator.classes_))  # These ensembles encode their members' labels.
        return class_votes(estimator.estimators_, inputs, count(rows), codes)

    def _traits(self) -> Traits:
        return Traits(is_committee=True)

    def _member_inputs(self, rows: Rows) -> Iterable[Rows]:
        estimator = self.estimator
        if not isinstance(estimator, ensemble.VotingClassifier):
            return _bagged_inputs(estimator, rows, is_forest=isinstance(estimator, _FORESTS))
        if estimator.weights is not None and len(set(estimator.weights)) > 1:
            warnings.warn(
                "The VotingClassifier's weights are ignored: every member counts the same.",
                stacklevel=2,
            )
        return [rows] * len(estimator.estimators_)


class SkorchAdapter(Adapter):
    """A skorch net. Its features are the input of the last ``nn.Linear`` that it calls."""

    @property
    def is_trained(self) -> bool:
        """Whether it is initialised: its weights may have come from anywhere."""
        return bool(self.estimator.initialized_)

    def features(self, rows: Rows, items: Positions | None = None) -> Floats | None:
        """Return the features, which takes a forward pass."""
        _, features = self.last_layer(rows)
        return features

    def last_layer(self, rows: Rows) -> tuple[Floats, Floats | None]:
        """Return the probabilities and the features from one forward pass."""
        module = self.estimator.module_
        latest_input: list[Tensor] = []
        batches: list[Tensor] = []

        def remember_input(_: nn.Module, inputs: tuple[Tensor]) -> None:
            latest_input[:] = inputs[:1]

        def end_batch(*_: object) -> None:
            batches.extend(features.flatten(1).float().cpu() for features in latest_input)

        linears = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        hooks = [layer.register_forward_pre_hook(remember_input) for layer in linears]
        hooks.append(module.register_forward_hook(end_batch))
        try:
            vote = probabilities(self.estimator, rows)
        finally:
            for hook in hooks:
                hook.remove()
        if sum(map(len, batches)) != len(vote):
            return vote, None
        return vote, torch.cat(batches).numpy()


def _bagged_inputs(estimator: Any, rows: Rows, *, is_forest: bool) -> Iterable[Rows]:
    """Return what each member of a forest or of bagging is given for these rows."""
    X = validate_data(
        estimator,
        rows,
        reset=False,
        dtype=np.float32 if is_forest else None,
        accept_sparse="csr",
        ensure_all_finite=False,
    )
    if is_forest:
        return [X] * len(estimator.estimators_)
    return (X[:, columns] for columns in estimator.estimators_features_)


def _as_numbers(X: Rows) -> Any:
    """Return the rows as floats, with a column per category and NaN for gaps. None for texts."""
    if isinstance(X, Tensor):
        X = X.detach().to("cpu", torch.promote_types(X.dtype, torch.float32))
    X = as_rows(X)
    if holds_text(X):
        return None
    if isinstance(X, pd.DataFrame):
        X = X.set_axis(range(X.shape[1]), axis=1)  # Names may repeat.
        X = pd.get_dummies(X, columns=X.select_dtypes("category").columns)
        X = X.to_numpy(dtype=float, na_value=np.nan)
    matrix = X if sparse.issparse(X) else np.asarray(X).reshape(count(X), -1)
    fits_float32 = np.can_cast(matrix.dtype, np.float32)
    return matrix.astype(np.float32 if fits_float32 else np.float64, copy=False)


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
        if isinstance(estimator, _REGRESSOR_FORESTS):
            X, *_ = _bagged_inputs(estimator, rows, is_forest=True)  # All trees get the same.
            return predicted_numbers(estimator.estimators_, X)
        inputs = _bagged_inputs(estimator, rows, is_forest=False)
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
