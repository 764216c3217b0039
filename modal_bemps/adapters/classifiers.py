"""Adapters for other libraries' classifiers: plain scikit-learn, its ensembles, and skorch nets."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn import ensemble
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from modal_bemps.adapters.protocol import ModelProtocol, Traits
from modal_bemps.adapters.votes import Floats, class_votes, has_several_outputs, probabilities
from modal_bemps.adapters.wrappers import first_input
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.classes import SingleLabel
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.rows.containers import Positions, Rows, as_rows, check_rows, count, holds_text

_FORESTS = (ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier)
ENSEMBLES = (*_FORESTS, ensemble.BaggingClassifier, ensemble.VotingClassifier)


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
        return MultiLabel() if was_taught_several or self._shows_several_labels() else SingleLabel()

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
            return bagged_inputs(estimator, rows, is_forest=isinstance(estimator, _FORESTS))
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


def bagged_inputs(estimator: Any, rows: Rows, *, is_forest: bool) -> Iterable[Rows]:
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
