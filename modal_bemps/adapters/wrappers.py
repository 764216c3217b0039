"""Looking inside Pipelines, frozen estimators and parameter searches."""

from typing import Any

import pandas as pd
from sklearn import get_config
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline

from modal_bemps.rows.containers import Rows, check_texts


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
