"""Asking scikit-learn classifiers for their probabilities."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from skorch import NeuralNet

from modal_bemps.adapters.wrappers import final_step
from modal_bemps.labels.arrays import Labels, encode
from modal_bemps.rows.containers import Rows
from modal_bemps.runtime.seeds import torch_seed

Floats: TypeAlias = NDArray[np.floating[Any]]


def probabilities(estimator: Any, X: Rows, classes: Any = None) -> Floats:
    """Return ``predict_proba(X)``, or a one-hot vote from a classifier that has none.

    With several labels per row it is each label's chance. ``classes`` replace the estimator's own.
    """
    if not hasattr(estimator, "predict_proba"):
        return (np.asarray(estimator.predict(X))[:, None] == estimator.classes_).astype(float)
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
    return np.stack([P @ (own == 1) for P, own in zip(answer, classes, strict=True)], 1)


def has_several_outputs(estimator: Any) -> bool:
    """Tell whether a fitted classifier has an array of classes for each of several outputs."""
    classes = getattr(estimator, "classes_", None)
    return isinstance(classes, list) and all(isinstance(own, np.ndarray) for own in classes)


def stack_votes(
    votes: Iterable[tuple[Floats, Any]], shape: tuple[int, int], classes: Labels, dtype: Any
) -> Floats:
    """Return [rows, members, classes] from each member's vote and the classes that it knows."""
    result = np.zeros((*shape, len(classes)), dtype=dtype)
    for member, (vote, known) in enumerate(votes):
        check_vote_count(len(vote), len(result))  # Or NumPy would give one row's vote to all.
        result[:, member, encode(np.asarray(known), classes)] = vote
    return result


def check_vote_count(n_votes: int, n_rows: int) -> None:
    """Raise unless there is a vote for each row."""
    if n_votes != n_rows:
        raise ValueError(
            f"The model gave votes for {n_votes} rows, but got {n_rows}. If it reads texts, pass "
            "the column of texts and not a table."
        )
