"""Working inside the learners of modAL 0.4.1 and 0.4.2.1."""

import inspect
import sys
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import pandas as pd
from modAL.models import base
from modAL.models.base import BaseLearner
from modAL.utils.data import retrieve_rows
from PIL import Image

from modal_bemps.labels.base import LabelKind
from modal_bemps.rows.containers import Rows

_IS_NEWER_RELEASE = "return_metrics" in inspect.signature(base.BaseLearner.query).parameters
"""Whether modAL is 0.4.2.1."""
_RAISED_HERE = "_raised_by_modal_bemps"
"""The attribute that marks an error as one of our strategies'."""
_MANY_BYTES = 1e9


class ExtendedLearner(ABC):
    """What our ``ActiveLearner`` tells strategies, beyond what modAL's learners do."""

    taught_label_kind: LabelKind | None
    """The kind of the stored labels, which not every estimator shows. None before the first."""
    has_trained: bool | None
    """Whether its last fit had labels to learn from. None while the estimator is as it came."""

    @abstractmethod
    def run_deferred_fit(self) -> None:
        """Make the fit that ``teach(refit=False)`` has put off, if there is one."""


def estimator_of(learner: Any) -> Any:
    """Return a learner's estimator, after any fit that it has put off. Anything else stays."""
    while isinstance(learner, BaseLearner):
        if isinstance(learner, ExtendedLearner):
            learner.run_deferred_fit()
        learner = learner.estimator
    return learner


def wants_scores(learner: object) -> bool:
    """Tell whether this is a stock modAL 0.4.2.1 learner, which unpacks (positions, scores).

    Given positions alone it would run the strategy again, or read two positions as that pair.
    """
    is_modal = isinstance(learner, base.BaseLearner | base.BaseCommittee)
    return _IS_NEWER_RELEASE and is_modal and not isinstance(learner, ExtendedLearner)


@contextmanager
def no_second_attempt() -> Iterator[None]:
    """Keep modAL 0.4.2.1 from running a strategy again when it raises, Ctrl-C included.

    Its ``query`` makes the second call from a bare ``except``, while still handling our error.
    """
    handled = sys.exception()
    if handled is not None and _was_caught_by_query(handled):
        raise handled
    try:
        yield
    except BaseException as error:
        setattr(error, _RAISED_HERE, True)
        raise


def check_retrievable(X: Rows, n_instances: int) -> None:
    """Inside modAL's own ``query``, refuse a pool that it would fail on or misread."""
    if _pool_of_running_query() is not X:
        return
    problem = _list_problem(X) if isinstance(X, list) else _container_problem(X, n_instances)
    if problem:
        raise TypeError(
            f"modAL's own learner {problem}. Use modal_bemps.ActiveLearner, which takes rows by "
            "position, or, for texts and tables, pass a NumPy array (of dtype object for texts)."
        )


def _was_caught_by_query(error: BaseException) -> bool:
    caught_at = error.__traceback__
    return hasattr(error, _RAISED_HERE) and caught_at is not None and _is_query(caught_at.tb_frame)


def _pool_of_running_query() -> Any:
    """Return the pool of the innermost call of modAL's own ``query``, or None outside one."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if _is_query(frame):
            return frame.f_locals.get("X_pool")
    return None


def _is_query(frame: FrameType) -> bool:
    return frame.f_globals is vars(base) and frame.f_code.co_name == "query"


def _container_problem(X: Rows, n_instances: int) -> str | None:
    if _IS_NEWER_RELEASE:  # That release tries X[positions] first.
        if isinstance(X, pd.Series) and not X.index.equals(pd.RangeIndex(len(X))):
            return "would fetch this Series' rows by index label, not by position"
        if isinstance(X, pd.DataFrame):
            n_numbered = X.columns.get_level_values(0).isin(range(len(X))).sum()
            if n_numbered >= min(n_instances, len(X)):
                return "could return this DataFrame's numbered columns in place of rows"
    try:
        retrieve_rows(X, np.arange(1))
    except (TypeError, AttributeError, LookupError, NotImplementedError):
        return f"can't fetch rows from a {type(X).__name__}"
    return None


def _list_problem(X: list[Any]) -> str | None:
    """Return what goes wrong when modAL copies this list into one array, to fetch rows from it."""
    if all(isinstance(row, str) for row in X):
        _warn_of_padding(X)
        has_final_nul = any(text.endswith("\0") for text in X)
        return "would drop the NUL that ends a text" if has_final_nul else None
    if any(isinstance(row, Image.Image) or getattr(row, "ndim", 0) > 1 for row in X):
        return "would turn this list's images or matrices into nested lists, or fail on their sizes"
    if isinstance(X[0], list | tuple | np.ndarray):
        if len(set(map(len, X))) > 1:
            return "can't fetch rows of different lengths from a list"
        if len({isinstance(cell, str) for cell in X[0]}) > 1:
            return "would turn the numbers in this list's rows into strings"
    return None


def _warn_of_padding(texts: list[str]) -> None:
    n_bytes = 4 * len(texts) * max(map(len, texts))
    if n_bytes > _MANY_BYTES:
        warnings.warn(
            f"modAL's own learner pads every text of a list to the longest, which takes "
            f"{n_bytes / 1e9:.1f} GB here. Use modal_bemps.ActiveLearner, or pass "
            "np.asarray(pool, dtype=object).",
            stacklevel=3,
        )
