"""modAL's ActiveLearner, taking data as people hold it."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from modAL import models

from modal_bemps.committees.base import BaseCommittee
from modal_bemps.committees.members import final_step
from modal_bemps.inputs.labels import Labels, check_labels, join_labels
from modal_bemps.inputs.rows import Rows, check_rows, count, join, take
from modal_bemps.networks.guards import interruptible
from modal_bemps.runtime.seeds import peek_seed
from modal_bemps.strategies.bemps import bemps_coremse

logger = logging.getLogger(__name__)


class ActiveLearner(models.ActiveLearner):
    """modAL's learner, with rows by position in any container and a ``teach`` that can't half-fail.

    Parameters
    ----------
    estimator : classifier
        Fitted in place. One that is already fitted is used as it is until the first ``teach``.
    query_strategy : callable
        One of ours, of modAL's, or your own ``(learner, X, ...) -> positions``.
    X_training, y_training : optional
        The first labelled rows. With none, or with one class, queries are cold starts.
    bootstrap_init : bool
        Make the first fit on a bootstrap sample.
    on_transformed, force_all_finite : bool
        As in modAL, whose strategies read the first. The estimator decides about NaN.
    **fit_kwargs
        Passed to the first fit.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> learner = ActiveLearner(RandomForestClassifier(), X_training=X[::10], y_training=y[::10])
    >>> positions, rows = learner.query(X, n_instances=4)
    >>> learner.teach(rows, y[positions])
    >>> len(learner.y_training)
    19
    """

    X_training: Rows
    y_training: Any
    _asks_for_scores_itself = True

    def __init__(
        self,
        estimator: Any,
        query_strategy: Callable[..., Any] = bemps_coremse,
        X_training: Rows | None = None,
        y_training: Any = None,
        bootstrap_init: bool = False,
        on_transformed: bool = False,
        *,
        force_all_finite: bool = True,
        **fit_kwargs: Any,
    ) -> None:
        if not callable(query_strategy):
            raise TypeError(
                f"query_strategy must be a function such as bemps_coremse, got {query_strategy!r}."
            )
        if (X_training is None) != (y_training is None):
            raise ValueError("Pass both X_training and y_training, or neither.")
        super().__init__(
            estimator,
            query_strategy,
            on_transformed=on_transformed,
            force_all_finite=force_all_finite,
        )
        self.bootstrap_init = bootstrap_init
        self._awaits_second_class = False
        if X_training is not None:
            self.fit(X_training, y_training, bootstrap_init, **fit_kwargs)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings. Labelled rows are learned state, so a clone starts with none."""
        settings = super().get_params(deep)
        return {k: v for k, v in settings.items() if k not in ("X_training", "y_training")}

    def query(
        self, X_pool: Rows, *query_args: Any, return_metrics: bool = False, **query_kwargs: Any
    ) -> tuple[Any, ...]:
        """Return the picked positions and their rows, and with ``return_metrics`` their scores."""
        pool = check_rows(X_pool, "The pool")
        if return_metrics and "return_scores" in inspect.signature(self.query_strategy).parameters:
            query_kwargs["return_scores"] = True
        result = self.query_strategy(self, pool, *query_args, **query_kwargs)
        picks, scores = result if isinstance(result, tuple) else (result, None)
        positions = np.atleast_1d(picks)
        rows = take(pool, positions)
        return (positions, rows, scores) if return_metrics else (positions, rows)

    def fit(self, X: Rows, y: Any, bootstrap: bool = False, **fit_kwargs: Any) -> Self:
        """Forget the labelled rows and learn these. If that fails, nothing changes."""
        with self._all_or_nothing():
            self.X_training = self.y_training = None
            self._add_training_data(X, y)
            self._fit_to_known(bootstrap, **fit_kwargs)
        return self

    def teach(
        self, X: Rows, y: Any, bootstrap: bool = False, only_new: bool = False, **fit_kwargs: Any
    ) -> None:
        """Store the rows and fit on all stored, or ``only_new``. On failure nothing changes."""
        X = check_rows(X)
        y = check_labels(y, count(X))
        if not len(y):
            return
        with self._all_or_nothing():
            self._add_training_data(X, y)
            if only_new and not self._awaits_second_class:
                self._fit_on_new(X, y, bootstrap, **fit_kwargs)
            else:
                self._fit_to_known(bootstrap, **fit_kwargs)

    # modAL's Committee calls the next three on its members.

    def _add_training_data(self, X: Rows, y: Any) -> None:
        X = check_rows(X)
        y = check_labels(y, count(X))
        if self.X_training is None or not len(self.y_training):
            X = take(X, np.arange(count(X)))  # A copy: the caller may go on changing theirs.
        else:
            X, y = join(self.X_training, X), join_labels(self.y_training, y)
        self.X_training, self.y_training = X, y

    def _fit_to_known(self, bootstrap: bool = False, **fit_kwargs: Any) -> Self:
        self._awaits_second_class = len(np.unique(self.y_training)) < 2
        takes_one_class = isinstance(final_step(self.estimator), BaseCommittee)
        if not len(self.y_training) or (self._awaits_second_class and not takes_one_class):
            logger.info("The labels are kept, and the first fit waits for a second class.")
            return self
        return self._fit_on_new(self.X_training, self.y_training, bootstrap, **fit_kwargs)

    def _fit_on_new(self, X: Rows, y: Labels, bootstrap: bool = False, **fit_kwargs: Any) -> Self:
        if bootstrap:
            seed = peek_seed(getattr(final_step(self.estimator), "random_state", None))
            sample = np.random.default_rng([seed, len(y)]).integers(len(y), size=len(y))
            X, y = take(check_rows(X), sample), np.asarray(y)[sample]
        with interruptible(final_step(self.estimator)):
            self.estimator.fit(X, y, **fit_kwargs)
        return self

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        last = final_step(self.estimator)
        # Our committees replace their members and never change them, so those need no copy.
        shallow = {id(last): copy.copy(last)} if isinstance(last, BaseCommittee) else {}
        state, estimator = dict(vars(self)), copy.deepcopy(self.estimator, shallow)
        try:
            yield
        except BaseException:
            self.__dict__ = state
            self.estimator.__dict__ = estimator.__dict__  # In place: the caller holds it too.
            raise
