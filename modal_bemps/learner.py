"""modAL's ActiveLearner, taking data as people hold it."""

import inspect
import logging
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from modAL import models
from sklearn.exceptions import NotFittedError

from modal_bemps.committees.base import BaseCommittee
from modal_bemps.committees.image import ImageCommittee
from modal_bemps.committees.intake import check_targets
from modal_bemps.committees.members import final_step
from modal_bemps.committees.splits import bootstrap_sample
from modal_bemps.committees.token import TokenCommittee
from modal_bemps.committees.voters import is_cold, knows_two_classes
from modal_bemps.inputs.labels import Labels
from modal_bemps.inputs.rows import Rows, check_rows, copied, join, take
from modal_bemps.inputs.tags import flatten, join_targets, strata
from modal_bemps.networks.guards import interruptible
from modal_bemps.runtime.rollback import rolled_back_on_error
from modal_bemps.runtime.seeds import peek_seed
from modal_bemps.strategies.cover import bemps_cover

logger = logging.getLogger(__name__)


class ActiveLearner(models.ActiveLearner):
    """modAL's learner, with rows by position in any container and a ``teach`` that can't half-fail.

    Parameters
    ----------
    estimator : classifier
        Fitted in place. One that comes fitted is used as it is until two classes are taught.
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
        query_strategy: Callable[..., Any] = bemps_cover,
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
                f"query_strategy must be a function such as bemps_cover, got {query_strategy!r}."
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
        self._knows_two_classes: bool | None = None  # None: the estimator is as it came.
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
        with rolled_back_on_error(self):
            self.X_training = self.y_training = None
            self._knows_two_classes = False
            self._add_training_data(X, y)
            self._fit_to_known(bootstrap, **fit_kwargs)
        return self

    def teach(
        self, X: Rows, y: Any, bootstrap: bool = False, only_new: bool = False, **fit_kwargs: Any
    ) -> None:
        """Store the rows and fit on all stored, or ``only_new``. On failure nothing changes."""
        X = check_rows(X)
        y = check_targets(self.estimator, X, y)
        if not len(y):
            return
        with rolled_back_on_error(self):
            self._add_training_data(X, y)
            if only_new and not is_cold(self):
                self._fit_on_new(X, y, bootstrap, **fit_kwargs)
            else:
                self._fit_to_known(bootstrap, **fit_kwargs)

    def predict(self, X: Rows, **predict_kwargs: Any) -> Any:
        """Return the estimator's predictions."""
        return self._fitted_estimator().predict(check_rows(X), **predict_kwargs)

    def predict_proba(self, X: Rows, **predict_proba_kwargs: Any) -> Any:
        """Return the estimator's probabilities."""
        return self._fitted_estimator().predict_proba(check_rows(X), **predict_proba_kwargs)

    def score(self, X: Rows, y: Any, **score_kwargs: Any) -> Any:
        """Return the estimator's score."""
        return self._fitted_estimator().score(check_rows(X), y, **score_kwargs)

    # modAL's Committee calls the next three on its members.

    def _add_training_data(self, X: Rows, y: Any) -> None:
        X = check_rows(X)
        y = check_targets(self.estimator, X, y)
        if isinstance(self.estimator, ImageCommittee | TokenCommittee):
            X = self.estimator._as_rows(X)  # A list, since later rows may have other shapes.
        X = copied(X)
        if self.X_training is not None and len(self.y_training):
            X, y = join(self.X_training, X), join_targets(self.y_training, y)
        self.X_training, self.y_training = X, y

    def _fit_to_known(self, bootstrap: bool = False, **fit_kwargs: Any) -> Self:
        came_fitted = self._knows_two_classes is None and knows_two_classes(self.estimator)
        if len(np.unique(flatten(self.y_training))) > 1:
            if came_fitted:
                logger.warning(
                    "The estimator came fitted, and is now fitted anew on only the %d rows that "
                    "this learner holds. To keep its earlier rows, pass them as X_training.",
                    len(self.y_training),
                )
            self._knows_two_classes = True
        elif came_fitted:
            return self
        else:
            self._knows_two_classes = False
        if self._can_predict():
            self._fit_on_new(self.X_training, self.y_training, bootstrap, **fit_kwargs)
        return self

    def _fit_on_new(self, X: Rows, y: Labels, bootstrap: bool = False, **fit_kwargs: Any) -> Self:
        if bootstrap:
            seed = peek_seed(getattr(final_step(self.estimator), "random_state", None))
            y = check_targets(self.estimator, X, y)
            sample = bootstrap_sample(strata(y), np.random.default_rng([seed, len(y)]))
            X, y = take(check_rows(X), sample), y[sample]
        with interruptible(final_step(self.estimator)):
            self.estimator.fit(X, y, **fit_kwargs)
        return self

    def _can_predict(self) -> bool:
        """Our committees can be fitted on one class. Other estimators wait for a second."""
        takes_one_class = isinstance(final_step(self.estimator), BaseCommittee)
        return self._knows_two_classes is not False or (
            takes_one_class and len(flatten(self.y_training)) > 0
        )

    def _fitted_estimator(self) -> Any:
        if not self._can_predict():
            raise NotFittedError("The learner needs labels of two classes before it can predict.")
        return self.estimator
