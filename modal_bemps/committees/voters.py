"""Votes and features from whatever model a user brings."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from modAL.models import Committee
from modAL.models.base import BaseLearner
from scipy import sparse
from sklearn import ensemble
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted, validate_data
from skorch import NeuralNet
from torch import Tensor

from modal_bemps.committees.base import BaseCommittee, Floats
from modal_bemps.committees.classifier import ClassifierCommittee
from modal_bemps.committees.members import last_linear_input, probabilities
from modal_bemps.committees.neural import NeuralCommittee
from modal_bemps.committees.token import TokenCommittee
from modal_bemps.committees.wrappers import final_input, final_step
from modal_bemps.inputs.labels import encode
from modal_bemps.inputs.rows import Rows, check_rows, count, holds_text
from modal_bemps.scoring.votes import check_votes

_FORESTS = (ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier)
_ENSEMBLES = (*_FORESTS, ensemble.BaggingClassifier, ensemble.VotingClassifier)


def model_of(learner: Any) -> Any:
    """Return the estimator of a modAL learner, and anything else as it is."""
    while isinstance(learner, BaseLearner):
        getattr(learner, "_fit_if_due", lambda: None)()
        learner = learner.estimator
    return learner


def is_committee(model: Any) -> bool:
    """Tell whether ``votes`` works on this model, or will once a parameter search is fitted."""
    model = final_step(model)
    if hasattr(model, "param_grid") or hasattr(model, "param_distributions"):
        return is_committee(model.estimator)
    return hasattr(model, "vote_proba") or isinstance(model, _ENSEMBLES)


def is_cold(learner: Any) -> bool:
    """Tell whether a learner, or a bare estimator, has no fit on two classes to vote with."""
    if (known := getattr(learner, "_knows_two_classes", None)) is not None:
        return not known
    model = model_of(learner)
    if knows_two_classes(model):
        return False
    if isinstance(model, BaseEstimator) or is_committee(model):
        return True
    # modAL asks only for fit and predict_proba, so a wrapper may not show its fit.
    labels = getattr(learner, "y_training", None)
    return learner is not model and (labels is None or len(np.unique(labels)) < 2)


def knows_two_classes(model: Any) -> bool:
    """Tell whether the model has been fitted, on more than one class."""
    model = final_step(model)
    if isinstance(model, BaseCommittee):
        return bool(getattr(model, "members_", None))
    if isinstance(model, Committee):
        members = [model_of(learner) for learner in model]
        return all(hasattr(member, "classes_") for member in members) and len(_union(members)) > 1
    if isinstance(model, NeuralNet):
        return bool(model.initialized_)
    if getattr(model, "classes_", None) is not None:
        return len(model.classes_) > 1
    if not isinstance(model, BaseEstimator) or not hasattr(model, "fit"):
        return not hasattr(model, "fit")
    try:
        check_is_fitted(model)
    except NotFittedError:
        return False
    return True


def votes(model: Any, X: Rows) -> Any:
    """Return a committee's votes, (rows or words, members, classes), unchecked."""
    model, X = final_step(model), final_input(model, X)
    if isinstance(model, Committee):
        # Its own vote_proba takes no lists, and misaligns members fitted since it was made.
        members = [model_of(learner) for learner in model]
        return _collect(
            ((member, X) for member in members), count(X), len(members), _union(members)
        )
    on_gpu = isinstance(model, NeuralCommittee) and model._encoder.device.type == "cuda"
    if on_gpu or isinstance(model, TokenCommittee):
        return model._vote_on_device(model._check_rows(X))
    if hasattr(model, "vote_proba"):
        return model.vote_proba(X)
    codes = np.arange(len(model.classes_))  # scikit-learn's ensembles encode their members' labels.
    return _collect(_ensemble_members(model, X), count(X), len(model.estimators_), codes)


def mean_vote(model: Any, X: Rows) -> Any:
    """Return any classifier's probabilities, (rows or words, classes), for the caller to check."""
    if isinstance(final_step(model), TokenCommittee):
        return votes(model, X).mean(1)
    if isinstance(final_step(model), Committee) or not hasattr(model, "predict_proba"):
        P = check_votes(votes(model, X), "The model's votes")  # A mean can hide bad votes.
        return (P if P.is_floating_point() else P.double()).mean(1)
    return probabilities(model, X)


def gradient_factors(model: Any, X: Rows) -> tuple[Any, Any]:
    """Return probabilities, and the last linear layer's input: dense, sparse or None."""
    model, X = final_step(model), final_input(model, X)
    if isinstance(model, NeuralCommittee):
        return model._last_layer(X)
    if isinstance(model, ClassifierCommittee | Committee):
        first = model_of(next(iter(model if isinstance(model, Committee) else model.members_)))
        if isinstance(final_step(first), NeuralNet | NeuralCommittee):
            return gradient_factors(first, X)
        if final_step(first) is not first:  # Each member makes its own features.
            # One member's certain votes would make every gradient zero.
            voter = first if hasattr(first, "predict_proba") else model
            return mean_vote(voter, X), _numeric(final_input(first, X))
    if isinstance(model, NeuralNet):
        return probabilities(model, X), last_linear_input(model, X)
    return mean_vote(model, X), _numeric(X)


def _numeric(X: Rows) -> Any:
    """Return the rows as floats, with a column per category and NaN for gaps, or else None."""
    if isinstance(X, Tensor):
        X = X.detach().to("cpu", torch.promote_types(X.dtype, torch.float32))
    try:
        if holds_text(X := check_rows(X)):
            return None
        if isinstance(X, pd.DataFrame):
            X = X.set_axis(range(X.shape[1]), axis=1)  # Names may repeat.
            X = pd.get_dummies(X, columns=X.select_dtypes("category").columns)
            X = X.to_numpy(dtype=float, na_value=np.nan)
        rows = X if sparse.issparse(X) else np.asarray(X).reshape(count(X), -1)
        narrow = np.can_cast(rows.dtype, np.float32)
        return rows.astype(np.float32 if narrow else np.float64, copy=False)
    except (TypeError, ValueError):
        return None


def _union(members: list[Any]) -> Any:
    return np.unique(np.concatenate([member.classes_ for member in members]))


def _ensemble_members(model: Any, X: Rows) -> Iterator[tuple[Any, Rows]]:
    if isinstance(model, ensemble.VotingClassifier):
        if model.weights is not None and len(set(model.weights)) > 1:
            warnings.warn(
                "The VotingClassifier's weights are ignored: every member counts the same.",
                stacklevel=2,
            )
        return ((member, X) for member in model.estimators_)
    dtype = np.float32 if isinstance(model, _FORESTS) else None
    X = validate_data(
        model, X, reset=False, dtype=dtype, accept_sparse="csr", ensure_all_finite=False
    )
    if isinstance(model, _FORESTS):
        return ((tree, X) for tree in model.estimators_)
    subsets = zip(model.estimators_, model.estimators_features_, strict=True)
    return ((member, X[:, features]) for member, features in subsets)


def _collect(members: Iterator[tuple[Any, Rows]], n_rows: int, size: int, classes: Any) -> Floats:
    large = n_rows * size * len(classes) > 2**24
    result = np.zeros((n_rows, size, len(classes)), dtype=np.float32 if large else np.float64)
    for index, (member, X) in enumerate(members):
        result[:, index, encode(np.asarray(member.classes_), classes)] = probabilities(member, X)
    return result
