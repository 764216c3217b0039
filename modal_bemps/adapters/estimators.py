"""Using any scikit-learn estimator: looking inside its wrappers, and asking it for votes."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from skorch import NeuralNet

from modal_bemps.labels.arrays import Labels, encode
from modal_bemps.rows.containers import Positions, Rows, check_texts
from modal_bemps.runtime.seeds import torch_seed

Floats: TypeAlias = NDArray[np.floating[Any]]

_MAX_FLOAT64_VOTES = 2**24
"""More numbers than this are kept in float32."""


def final_step(estimator: Any) -> Any:
    """Return the estimator inside any Pipelines, frozen estimators and fitted searches."""
    inner = _inner(estimator)
    return estimator if inner is None else final_step(inner)


def final_input(estimator: Any, X: Rows) -> Rows:
    """Return what ``final_step(estimator)`` is given for ``X``."""
    for step in _active_steps(estimator)[:-1]:
        if not hasattr(step, "fit_resample"):  # imbalanced-learn's samplers act only in a fit.
            X = step.transform(X)
    inner = _inner(estimator)
    return X if inner is None else final_input(inner, X)


def first_input(estimator: Any, X: Rows, name: str = "X") -> Rows:
    """Return ``X`` as the estimator needs it: a vectorizer would read a table's column names."""
    if isinstance(X, pd.DataFrame) and _vectorizes(estimator):
        return check_texts(X, name)
    return X


def weight_argument(estimator: Any) -> str:
    """Return the argument of ``fit`` that takes sample weights to the final step."""
    if get_config()["enable_metadata_routing"]:
        return "sample_weight"
    if is_search(estimator):
        return weight_argument(estimator.estimator)
    if isinstance(estimator, Pipeline):
        return f"{estimator.steps[-1][0]}__{weight_argument(estimator[-1])}"
    return "sample_weight"


def is_search(estimator: Any) -> bool:
    """Tell whether this is a parameter search, such as ``GridSearchCV``."""
    return hasattr(estimator, "param_grid") or hasattr(estimator, "param_distributions")


def has_search(estimator: Any) -> bool:
    """Tell whether a parameter search lies on the way to the final step."""
    if is_search(estimator):
        return True
    inner = _inner(estimator)
    return inner is not None and has_search(inner)


def _inner(estimator: Any) -> Any:
    if isinstance(estimator, Pipeline):
        return estimator[-1]
    if isinstance(estimator, FrozenEstimator):
        return estimator.estimator
    return getattr(estimator, "best_estimator_", None)


def _active_steps(estimator: Any) -> list[Any]:
    steps = estimator.steps if isinstance(estimator, Pipeline) else []
    return [step for _, step in steps if step is not None and step != "passthrough"]


def _vectorizes(estimator: Any) -> bool:
    """Tell whether the first thing to see the rows is a text vectorizer."""
    if estimator is None:
        return False
    if isinstance(estimator, CountVectorizer | HashingVectorizer):
        return True
    if isinstance(estimator, FeatureUnion):
        return any(_vectorizes(part) for _, part in estimator.transformer_list)
    steps = _active_steps(estimator)
    return _vectorizes(steps[0] if steps else getattr(estimator, "estimator", None))


def probabilities(estimator: Any, X: Rows, classes: Any = None) -> Floats:
    """Return ``predict_proba(X)``, or a one-hot vote from a classifier that has none.

    With several labels per row it is each label's chance. ``classes`` replace the estimator's own.
    """
    if not hasattr(estimator, "predict_proba"):
        predicted = np.asarray(estimator.predict(X))
        return (predicted[:, None] == estimator.classes_).astype(float)
    if isinstance(final_step(estimator), NeuralNet):
        with torch_seed(0):  # Its data loader draws from torch's global generator.
            return np.asarray(estimator.predict_proba(X))
    answer = estimator.predict_proba(X)
    if not (isinstance(answer, list) and has_several_outputs(estimator)):
        return np.asarray(answer)
    classes = estimator.classes_ if classes is None else classes
    if not np.isin(np.concatenate(classes), [0, 1]).all():
        raise ValueError(
            "The model has several outputs, which is supported only if each is 0 or 1."
        )
    outputs = zip(answer, classes, strict=True)
    return np.stack([P @ (output_classes == 1) for P, output_classes in outputs], 1)


def has_several_outputs(estimator: Any) -> bool:
    """Tell whether a fitted classifier has an array of classes for each of several outputs."""
    classes = getattr(estimator, "classes_", None)
    return isinstance(classes, list) and all(isinstance(part, np.ndarray) for part in classes)


def class_votes(members: list[Any], inputs: Iterable[Rows], n_rows: int, classes: Labels) -> Floats:
    """Return the members' probabilities, [rows, members, classes], each for its own input."""
    pairs = zip(members, inputs, strict=True)
    votes = ((probabilities(member, X), member.classes_) for member, X in pairs)
    is_large = n_rows * len(members) * len(classes) > _MAX_FLOAT64_VOTES
    return stack_votes(votes, (n_rows, len(members)), classes, np.float32 if is_large else float)


def stack_votes(
    votes: Iterable[tuple[Floats, Any]], shape: tuple[int, int], classes: Labels, dtype: Any
) -> Floats:
    """Return [rows, members, classes] from each member's vote and the classes that it knows."""
    result = np.zeros((*shape, len(classes)), dtype=dtype)
    for member, (vote, known) in enumerate(votes):
        check_vote_count(len(vote), len(result))  # Or NumPy would give one row's vote to all.
        result[:, member, encode(np.asarray(known), classes)] = vote
    return result


def held_out_mask(n_rows: int, samples: Iterable[Positions]) -> NDArray[np.bool_]:
    """Return whether each row is outside each member's training sample, [rows, members]."""
    rows = np.arange(n_rows)
    return np.stack([~np.isin(rows, sample) for sample in samples], 1)


def check_vote_count(n_votes: int, n_rows: int) -> None:
    """Raise unless there is a vote for each row."""
    if n_votes != n_rows:
        raise ValueError(
            f"The model gave votes for {n_votes} rows, but got {n_rows}. If it reads texts, pass "
            "the column of texts and not a table."
        )
