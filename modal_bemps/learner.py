"""modAL's ActiveLearner, for rows and labels in any container."""

import inspect
import logging
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
from modAL import models
from sklearn.exceptions import DataConversionWarning, NotFittedError

from modal_bemps.adapters.estimators import check_vote_count, final_step, weight_argument
from modal_bemps.adapters.libraries import is_regressor
from modal_bemps.adapters.modal import ExtendedLearner
from modal_bemps.adapters.model import Model
from modal_bemps.adapters.refits import (
    InitialWeights,
    restart_module,
    rolled_back_on_error,
    warn_if_it_forgets,
)
from modal_bemps.committees.splits import bootstrap_sample
from modal_bemps.fewshot.base import FewShotModel
from modal_bemps.labels.arrays import Labels, check_aligned, check_not_blank
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.multi_label import (
    MultiLabel,
    form_of,
    is_column_of_lists,
    label_kind_for,
    with_named_columns,
)
from modal_bemps.labels.weights import Weights, join_weights
from modal_bemps.networks.training import interruptible
from modal_bemps.rows.containers import Positions, Rows, as_rows, copied, join, take
from modal_bemps.runtime.seeds import peek_seed
from modal_bemps.strategies.bemps import bemps_coremse
from modal_bemps.strategies.cover import bemps_cover

logger = logging.getLogger(__name__)


class ActiveLearner(models.ActiveLearner, ExtendedLearner):
    """modAL's learner, with rows by position in any container and a ``teach`` that can't half-fail.

    Parameters
    ----------
    estimator : classifier or regressor
        Fitted in place. One that comes fitted is used as it is until two classes are taught.
    query_strategy : callable, optional
        One of ours, of modAL's, or your own ``(learner, X, ...) -> positions``. The default is
        ``bemps_coremse`` for a few-shot model or a regressor, and otherwise ``bemps_cover``.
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
    _weights: Weights | None = None
    """One per stored row, once any row has come with a ``sample_weight``."""
    _deferred_fit: dict[str, Any] | None = None
    """The arguments of the fit that ``refit=False`` has put off."""
    _initial_weights: InitialWeights = None
    _label_names: list[str] | None = None
    """The columns' names, if the labels came in a table."""
    _came_in_lists = False
    """Whether they all came like [["a"], ["b"]], and so may yet turn out to be multi-label."""
    _fitted_classes: Labels
    """What the columns stand for, where lists of labels went to the estimator as a matrix."""

    def __init__(
        self,
        estimator: Any,
        query_strategy: Callable[..., Any] | None = None,
        X_training: Rows | None = None,
        y_training: Any = None,
        bootstrap_init: bool = False,
        on_transformed: bool = False,
        *,
        force_all_finite: bool = True,
        **fit_kwargs: Any,
    ) -> None:
        if query_strategy is None:
            query_strategy = _default_strategy(estimator)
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
        self.taught_label_kind = None
        self.has_trained = None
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
        pool = as_rows(X_pool, "The pool")
        self.run_deferred_fit()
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
            self.X_training = self.y_training = self._weights = self.taught_label_kind = None
            self.has_trained = False
            self._add_training_data(X, y, self._pop_weights(fit_kwargs))
            self._fit_to_known(bootstrap, **fit_kwargs)
        return self

    def teach(
        self,
        X: Rows,
        y: Any,
        bootstrap: bool = False,
        only_new: bool = False,
        *,
        refit: bool = True,
        **fit_kwargs: Any,
    ) -> None:
        """Store the rows and fit on all stored ones. If that fails, nothing changes.

        With ``refit=False`` the next query or prediction fits. ``only_new`` fits on these rows
        alone, which suits a model with ``warm_start``. A ``sample_weight`` is stored with its rows.
        """
        if only_new and not refit:
            raise ValueError("only_new=True fits at once, so it can't go with refit=False.")
        with rolled_back_on_error(self):
            if only_new:
                self.run_deferred_fit()
            n_known = 0 if self.y_training is None else len(self.y_training)
            self._add_training_data(X, y, self._pop_weights(fit_kwargs))
            new = np.arange(n_known, 0 if self.y_training is None else len(self.y_training))
            if not len(new):
                return
            if not refit:
                self._deferred_fit = {"bootstrap": bootstrap, **fit_kwargs}
            elif only_new and not self._model.is_cold(self):
                warn_if_it_forgets(final_step(self.estimator), self.y_training[new])
                self._fit_on(new, bootstrap, fit_kwargs)
            else:
                self._fit_to_known(bootstrap, **fit_kwargs)

    def predict(self, X: Rows, **predict_kwargs: Any) -> Any:
        """Return the estimator's predictions."""
        predicted = self._call(self._fitted_estimator().predict, X, predict_kwargs)
        if (label_kind := self._lists_as_matrix()) is None:
            return predicted
        return label_kind.decode(np.reshape(predicted, (len(predicted), -1)), self._fitted_classes)

    def predict_proba(self, X: Rows, **predict_proba_kwargs: Any) -> Any:
        """Return the estimator's probabilities."""
        return self._call(self._fitted_estimator().predict_proba, X, predict_proba_kwargs)

    def score(self, X: Rows, y: Any, **score_kwargs: Any) -> Any:
        """Return the estimator's score."""
        check_aligned(X, y)
        estimator = self._fitted_estimator()
        if label_kind := self._lists_as_matrix():
            return label_kind.accuracy(y, self.predict(X), **score_kwargs)
        return estimator.score(self._checked(X), y, **score_kwargs)

    @property
    def classes_(self) -> Any:
        """What the columns of ``predict_proba`` stand for."""
        estimator = self._fitted_estimator()
        return self._fitted_classes if self._lists_as_matrix() else estimator.classes_

    # modAL's Committee calls the next three on its members.

    def _add_training_data(self, X: Rows, y: Any, sample_weight: Any = None) -> None:
        check_aligned(X, y)
        check_aligned(X, sample_weight, "sample_weight")
        model = self._model
        X = model.check_rows(X)
        y, _ = with_named_columns(y, self._label_names or model.adapted.declared_classes)
        _, names = with_named_columns(y, None)
        in_lists, known = is_column_of_lists(y), self.y_training
        label_kind = self.taught_label_kind or label_kind_for(y, model.label_kind)
        if (
            self._came_in_lists
            and self.taught_label_kind
            and label_kind.name == "class"
            and form_of(y)
        ):
            # After lists of one label, [0, 1] is two labels and no row of a matrix.
            label_kind = MultiLabel("sets" if form_of(y) == "sets" else "lists")
            known = label_kind.check([[label] for label in known.tolist()], len(known))
        with warnings.catch_warnings():
            if label_kind.is_numeric:  # modAL's own examples give numbers as a column.
                warnings.simplefilter("ignore", DataConversionWarning)
            y = model.check_labels(X, y, label_kind)
        if not (n_new := len(y)):
            return
        check_not_blank(label_kind.flatten(y), model.adapted.declared_classes)
        X = copied(X)
        if known is not None:
            X, y = join(self.X_training, X), label_kind.join(known, y)
        self._weights = join_weights(self._weights, sample_weight, n_new, len(y))
        self._came_in_lists = in_lists and (known is None or self._came_in_lists)
        self._label_names = self._label_names or names
        self.X_training, self.y_training, self.taught_label_kind = X, y, label_kind

    def _fit_to_known(self, bootstrap: bool = False, **fit_kwargs: Any) -> Self:
        self._deferred_fit = None
        if self.y_training is None:
            if not self._model.adapted.needs_labels:
                self.estimator.fit([], [])
            return self
        came_fitted = self.has_trained is None and self._model.adapted.is_trained
        if self._taught_or_own_kind.is_learnable(self.y_training):
            if came_fitted:
                logger.warning(
                    "The estimator came fitted, and is now fitted anew on only the %d rows that "
                    "this learner holds. To keep its earlier rows, pass them as X_training.",
                    len(self.y_training),
                )
            self.has_trained = True
        elif came_fitted:
            return self
        else:
            self.has_trained = False
        if self._can_predict():
            estimator = final_step(self.estimator)
            self._initial_weights = restart_module(estimator, self._initial_weights)
            self._fit_on(np.arange(len(self.y_training)), bootstrap, fit_kwargs)
        return self

    def _fit_on_new(self, X: Rows, y: Labels, bootstrap: bool = False, **fit_kwargs: Any) -> Self:
        X = self._model.check_rows(X)
        y = self._model.check_labels(X, y, self._taught_or_own_kind)
        self._fit_estimator(X, y, None, bootstrap, fit_kwargs)
        return self

    def _fit_on(self, rows: Positions, bootstrap: bool, fit_kwargs: dict[str, Any]) -> None:
        X, y = take(self.X_training, rows), self.y_training[rows]
        weights = None if self._weights is None else self._weights[rows]
        self._fit_estimator(X, y, weights, bootstrap, fit_kwargs)

    def _fit_estimator(
        self,
        X: Rows,
        y: Labels,
        weights: Weights | None,
        bootstrap: bool,
        fit_kwargs: dict[str, Any],
    ) -> None:
        if bootstrap:
            seed = peek_seed(self._model.random_state)
            strata = self._taught_or_own_kind.strata(y)
            sample = bootstrap_sample(strata, np.random.default_rng([seed, len(y)]))
            X, y, weights = take(X, sample), y[sample], None if weights is None else weights[sample]
        if weights is not None:
            fit_kwargs = fit_kwargs | {weight_argument(self.estimator): weights}
        label_kind = self._taught_or_own_kind
        self._fitted_classes = label_kind.classes(y if self.y_training is None else self.y_training)
        if self._label_names and self._model.traits.takes_named_columns:
            y = pd.DataFrame(
                y, X.index if isinstance(X, pd.Series | pd.DataFrame) else None, self._label_names
            )
        with interruptible(final_step(self.estimator)):
            self._model.fit(X, y, label_kind, self._fitted_classes, fit_kwargs)

    @property
    def _label_kind(self) -> LabelKind | None:
        return self.taught_label_kind

    def run_deferred_fit(self) -> None:
        """Make the fit that ``teach(refit=False)`` has put off, if there is one."""
        if self._deferred_fit is not None:
            try:
                with rolled_back_on_error(self):
                    self._fit_to_known(**self._deferred_fit)
            except Exception as error:
                error.add_note(
                    "This is the fit that teach(refit=False) put off. All rows are kept: correct "
                    "learner.X_training or learner.y_training, and pass them to learner.fit."
                )
                raise

    @property
    def _model(self) -> Model:
        return Model(self.estimator, self.taught_label_kind)

    @property
    def _taught_or_own_kind(self) -> LabelKind:
        return self.taught_label_kind or self._model.label_kind

    def _lists_as_matrix(self) -> MultiLabel | None:
        """Return the target, if the estimator was given a matrix in place of its lists."""
        label_kind = self.taught_label_kind
        if not isinstance(label_kind, MultiLabel) or label_kind.form == "matrix":
            return None
        return None if self._model.takes_lists or not self.has_trained else label_kind

    def _checked(self, X: Rows) -> Rows:
        model = self._model
        return X if model.traits.checks_rows else model.check_rows(X)

    def _call(self, predict: Callable[..., Any], X: Rows, options: dict[str, Any]) -> Any:
        result = predict(self._checked(X), **options)
        # A vectorizer deep inside would read a table's column names.
        if isinstance(X, pd.DataFrame) and isinstance(result, np.ndarray):
            check_vote_count(len(result), len(X))
        return result

    def _pop_weights(self, fit_kwargs: dict[str, Any]) -> Any:
        routed = fit_kwargs.pop(weight_argument(self.estimator), None)
        return fit_kwargs.pop("sample_weight", routed)

    def _can_predict(self) -> bool:
        """Our committees can be fitted on one class. Other estimators wait for a second."""
        if self.has_trained is not False or not self._model.adapted.needs_labels:
            return True
        model, y = self._model, self.y_training
        return (
            model.traits.takes_one_class
            and y is not None
            and len(self._taught_or_own_kind.flatten(y)) > 0
        )

    def _fitted_estimator(self) -> Any:
        self.run_deferred_fit()
        if not self._can_predict():
            raise NotFittedError(
                "The learner needs labels of two classes, or a number, before it can predict."
            )
        return self.estimator


def _default_strategy(estimator: Any) -> Callable[..., Any]:
    has_posterior = isinstance(final_step(estimator), FewShotModel)
    return bemps_coremse if has_posterior or is_regressor(estimator) else bemps_cover
