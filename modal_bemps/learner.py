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

from modal_bemps.adapters.estimators import check_vote_count, final_step, is_search, weight_argument
from modal_bemps.adapters.modal import ExtendedLearner
from modal_bemps.adapters.model import Model
from modal_bemps.adapters.refits import (
    InitialWeights,
    restart_module,
    rolled_back_on_error,
    warn_if_it_forgets,
)
from modal_bemps.committees.splits import bootstrap_sample
from modal_bemps.labels.arrays import Labels, check_aligned, check_not_blank
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.kinds import label_kind_for
from modal_bemps.labels.multi_label import (
    MultiLabel,
    form_of,
    is_column_of_lists,
    with_named_columns,
)
from modal_bemps.labels.weights import Weights, join_weights
from modal_bemps.networks.training import guarded_fit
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
    _weights: Weights | None
    """One per stored row, once any row has come with a ``sample_weight``."""
    _deferred_fit: dict[str, Any] | None
    """The arguments of the fit that ``refit=False`` has put off."""
    _initial_weights: InitialWeights
    _label_names: list[str] | None
    """The columns' names, if the labels came in a table."""
    _came_in_lists: bool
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
        self._weights = None
        self._deferred_fit = None
        self._initial_weights = None
        self._label_names = None
        self._came_in_lists = False
        if X_training is not None:
            self.fit(X_training, y_training, bootstrap_init, **fit_kwargs)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings. Labelled rows are learned state, so a clone starts with none."""
        settings = super().get_params(deep)
        settings.pop("X_training", None)
        settings.pop("y_training", None)
        return settings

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
            self.X_training = None
            self.y_training = None
            self._weights = None
            self.taught_label_kind = None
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
            n_known = self._n_stored
            self._add_training_data(X, y, self._pop_weights(fit_kwargs))
            new = np.arange(n_known, self._n_stored)
            if not len(new):
                return
            if not refit:
                self._deferred_fit = {"bootstrap": bootstrap, **fit_kwargs}
            elif only_new and not self._model.is_cold(self):
                warn_if_it_forgets(final_step(self.estimator), self.y_training[new])
                self._fit_on_stored(new, bootstrap, fit_kwargs)
            else:
                self._fit_to_known(bootstrap, **fit_kwargs)

    def run_deferred_fit(self) -> None:
        """Make the fit that ``teach(refit=False)`` has put off, if there is one."""
        if self._deferred_fit is None:
            return
        try:
            with rolled_back_on_error(self):
                self._fit_to_known(**self._deferred_fit)
        except Exception as error:
            error.add_note(
                "This is the fit that teach(refit=False) put off. All rows are kept: correct "
                "learner.X_training or learner.y_training, and pass them to learner.fit."
            )
            raise

    def predict(self, X: Rows, **predict_kwargs: Any) -> Any:
        """Return the estimator's predictions."""
        predicted = self._predict_with(self._fitted_estimator().predict, X, predict_kwargs)
        label_kind = self._kind_given_as_matrix()
        if label_kind is None:
            return predicted
        matrix = np.reshape(predicted, (len(predicted), -1))
        return label_kind.decode(matrix, self._fitted_classes)

    def predict_proba(self, X: Rows, **predict_proba_kwargs: Any) -> Any:
        """Return the estimator's probabilities."""
        return self._predict_with(self._fitted_estimator().predict_proba, X, predict_proba_kwargs)

    def score(self, X: Rows, y: Any, **score_kwargs: Any) -> Any:
        """Return the estimator's score."""
        check_aligned(X, y)
        estimator = self._fitted_estimator()
        label_kind = self._kind_given_as_matrix()
        if label_kind is None:
            return estimator.score(self._estimator_input(X), y, **score_kwargs)
        return label_kind.accuracy(y, self.predict(X), **score_kwargs)

    @property
    def classes_(self) -> Any:
        """What the columns of ``predict_proba`` stand for."""
        estimator = self._fitted_estimator()
        return self._fitted_classes if self._kind_given_as_matrix() else estimator.classes_

    # These three replace modAL's, which its Committee calls on its members.

    def _add_training_data(self, X: Rows, y: Any, sample_weight: Any = None) -> None:
        """Check the rows and labels, and store them after the earlier ones."""
        check_aligned(X, y)
        check_aligned(X, sample_weight, "sample_weight")
        model = self._model
        declared_classes = model.adapted.declared_classes
        X = model.check_rows(X)
        y, _ = with_named_columns(y, self._label_names or declared_classes)
        _, names = with_named_columns(y, None)
        came_in_lists = is_column_of_lists(y)
        label_kind, known = self._kind_and_known_labels(y)
        with warnings.catch_warnings():
            if label_kind.is_numeric:  # modAL's own examples give numbers as a column.
                warnings.simplefilter("ignore", DataConversionWarning)
            y = model.check_labels(X, y, label_kind)
        n_new = len(y)
        if not n_new:
            return
        check_not_blank(label_kind.flatten(y), declared_classes)

        X = copied(X)
        if known is not None:
            X = join(self.X_training, X)
            y = label_kind.join(known, y)
            came_in_lists = came_in_lists and self._came_in_lists
        self._weights = join_weights(self._weights, sample_weight, n_new, len(y))
        self._came_in_lists = came_in_lists
        self._label_names = self._label_names or names
        self.X_training = X
        self.y_training = y
        self.taught_label_kind = label_kind

    def _fit_to_known(self, bootstrap: bool = False, **fit_kwargs: Any) -> Self:
        """Fit on all stored rows, if the estimator can take their labels."""
        self._deferred_fit = None
        model = self._model.adapted
        if self.y_training is None:
            if not model.needs_labels:
                self.estimator.fit([], [])
            return self

        came_fitted = self.has_trained is None and model.is_trained
        is_learnable = self._label_kind.is_learnable(self.y_training)
        if came_fitted and not is_learnable:
            return self
        if came_fitted:
            logger.warning(
                "The estimator came fitted, and is now fitted anew on only the %d rows that "
                "this learner holds. To keep its earlier rows, pass them as X_training.",
                self._n_stored,
            )
        self.has_trained = bool(is_learnable)
        if self._can_predict():
            step = final_step(self.estimator)
            self._initial_weights = restart_module(step, self._initial_weights)
            self._fit_on_stored(np.arange(self._n_stored), bootstrap, fit_kwargs)
        return self

    def _fit_on_new(self, X: Rows, y: Labels, bootstrap: bool = False, **fit_kwargs: Any) -> Self:
        """Fit on these rows alone, and don't store them."""
        model = self._model
        X = model.check_rows(X)
        y = model.check_labels(X, y, self._label_kind)
        self._fit_estimator(X, y, None, bootstrap, fit_kwargs)
        return self

    # The stored labels.

    @property
    def _model(self) -> Model:
        return Model(self.estimator, self.taught_label_kind)

    @property
    def _label_kind(self) -> LabelKind:
        """The kind of the stored labels, or before the first the estimator's own."""
        return self.taught_label_kind or self._model.label_kind

    @property
    def _n_stored(self) -> int:
        return 0 if self.y_training is None else len(self.y_training)

    def _kind_and_known_labels(self, y: Any) -> tuple[LabelKind, Labels | None]:
        """Return the kind of label once ``y`` is stored too, and the stored labels as that kind."""
        taught = self.taught_label_kind
        known = self.y_training
        if taught is None and self._model.label_kind.is_multi_label and is_column_of_lists(y):
            return MultiLabel("lists"), known
        if taught is None:
            return label_kind_for(y, self._model.label_kind), known
        may_be_multi_label = self._came_in_lists and taught.name == "class"
        form = form_of(y) if may_be_multi_label else None
        if form is None:
            return taught, known
        # After lists of one label, [0, 1] is two labels and no row of a matrix.
        label_kind = MultiLabel("sets" if form == "sets" else "lists")
        lists = [[label] for label in known.tolist()]
        return label_kind, label_kind.check(lists, len(lists))

    def _pop_weights(self, fit_kwargs: dict[str, Any]) -> Any:
        """Take the sample weights out of the arguments, by their plain name or a Pipeline's."""
        routed = fit_kwargs.pop(weight_argument(self.estimator), None)
        return fit_kwargs.pop("sample_weight", routed)

    # Fitting.

    def _fit_on_stored(self, rows: Positions, bootstrap: bool, fit_kwargs: dict[str, Any]) -> None:
        X, y, weights = _subset(self.X_training, self.y_training, self._weights, rows)
        self._fit_estimator(X, y, weights, bootstrap, fit_kwargs)

    def _fit_estimator(
        self,
        X: Rows,
        y: Labels,
        weights: Weights | None,
        bootstrap: bool,
        fit_kwargs: dict[str, Any],
    ) -> None:
        model = self._model
        label_kind = self._label_kind
        if bootstrap:
            rng = np.random.default_rng([peek_seed(model.random_state), len(y)])
            sample = bootstrap_sample(label_kind.strata(y), rng)
            X, y, weights = _subset(X, y, weights, sample)
        if weights is not None:
            fit_kwargs = fit_kwargs | {weight_argument(self.estimator): weights}
        self._fitted_classes = label_kind.classes(y if self.y_training is None else self.y_training)
        if self._label_names and model.traits.takes_named_columns:
            index = X.index if isinstance(X, pd.Series | pd.DataFrame) else None
            y = pd.DataFrame(y, index, self._label_names)
        with guarded_fit(model.final_step):
            model.fit(X, y, label_kind, self._fitted_classes, fit_kwargs)

    # Predicting.

    def _can_predict(self) -> bool:
        """Tell whether the labels so far are enough. Most estimators wait for a second class."""
        if self.has_trained is not False:
            return True
        model = self._model.adapted
        if not model.needs_labels:
            return True
        if self.y_training is None or not model.traits.takes_one_class:
            return False
        return len(self._label_kind.flatten(self.y_training)) > 0

    def _fitted_estimator(self) -> Any:
        self.run_deferred_fit()
        if not self._can_predict():
            raise NotFittedError(
                "The learner needs labels of two classes, or a number, before it can predict."
            )
        return self.estimator

    def _kind_given_as_matrix(self) -> MultiLabel | None:
        """Return the kind of label, if the estimator was fitted on a matrix in place of lists."""
        label_kind = self.taught_label_kind
        if not isinstance(label_kind, MultiLabel) or label_kind.form == "matrix":
            return None
        if self._model.takes_lists or not self.has_trained:
            return None
        return label_kind

    def _estimator_input(self, X: Rows) -> Rows:
        """Return the rows checked, unless the estimator will check them itself."""
        model = self._model
        return X if model.traits.checks_rows else model.check_rows(X)

    def _predict_with(self, method: Callable[..., Any], X: Rows, options: dict[str, Any]) -> Any:
        result = method(self._estimator_input(X), **options)
        # A vectorizer deep inside would read a table's column names.
        if isinstance(X, pd.DataFrame) and isinstance(result, np.ndarray):
            check_vote_count(len(result), len(X))
        return result


def _default_strategy(estimator: Any) -> Callable[..., Any]:
    """Return CoreMSE for a regressor, and for a classifier that offers its posterior."""
    model = Model(estimator)
    offers_posterior = model.traits.has_posterior and not is_search(model.final_step)
    return bemps_coremse if offers_posterior or model.label_kind.is_numeric else bemps_cover


def _subset(
    X: Rows, y: Labels, weights: Weights | None, rows: Positions
) -> tuple[Rows, Labels, Weights | None]:
    """Return some of the rows, with their labels and weights."""
    return take(X, rows), y[rows], None if weights is None else weights[rows]
