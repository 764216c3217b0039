"""A user's model: which adapter it gets, and what can be said of it apart from any pool."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from modAL import models
from sklearn.base import BaseEstimator
from sklearn.exceptions import DataConversionWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils import get_tags
from skorch import NeuralNet

from modal_bemps.adapters.estimators import (
    Floats,
    class_votes,
    final_input,
    final_step,
    has_search,
    is_search,
    probabilities,
)
from modal_bemps.adapters.libraries import (
    ENSEMBLES,
    REGRESSOR_ENSEMBLES,
    Adapter,
    EnsembleAdapter,
    GaussianProcessAdapter,
    RegressorAdapter,
    RegressorEnsembleAdapter,
    SkorchAdapter,
    as_fit_takes,
    is_regressor,
    predicted_numbers,
)
from modal_bemps.adapters.modal import ExtendedLearner, estimator_of
from modal_bemps.adapters.protocol import ModelProtocol, Traits
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.labels.spans import SpanLabel
from modal_bemps.rows.containers import Positions, Rows, count


class Model:
    """An estimator as it is now, with the protocol's answers about it. After a fit, make a new one.

    ``taught`` is the kind of label that a learner gave it, which not every estimator shows.
    """

    def __init__(self, estimator: Any, taught: LabelKind | None = None) -> None:
        self.estimator = estimator
        self.adapted = adapt(estimator, taught)
        self.traits = self.adapted.traits
        self.label_kind = self.adapted.label_kind
        self.final_step = final_step(estimator)
        self.name = type(self.final_step).__name__
        self.random_state = getattr(self.final_step, "random_state", None)

    @property
    def is_committee(self) -> bool:
        """Whether it has members that vote, or will once its parameter search is fitted."""
        return self.traits.is_committee

    @property
    def takes_lists(self) -> bool:
        """Whether it can be fitted on lists of labels."""
        return self.traits.takes_lists

    def is_cold(self, learner: Any) -> bool:
        """Tell whether the model can't vote yet. ``learner`` holds it, or is the bare estimator."""
        if not self.adapted.needs_labels:
            return False
        if isinstance(learner, ExtendedLearner) and learner.has_trained is not None:
            return not learner.has_trained
        if self.adapted.is_trained:
            return False
        if isinstance(self.estimator, BaseEstimator) or self.is_committee:
            return True
        # modAL asks only for fit and predict_proba, so a user's own class may not show its fit.
        if learner is self.estimator:
            return False
        labels = getattr(learner, "y_training", None)
        return labels is None or not self.label_kind.is_learnable(labels)

    def check_rows(self, X: Rows, name: str = "X") -> Rows:
        """Return the rows as the estimator takes them, or raise."""
        return self.adapted.check_rows(X, name)

    def check_labels(self, X: Rows, y: Any, label_kind: LabelKind, name: str = "y") -> Labels:
        """Return the labels of checked rows, or raise."""
        labels = label_kind.check(y, count(X), name, self.adapted.declared_classes)
        if self.traits.checks_rows:  # In a Pipeline, only the fit will show the last step's rows.
            label_kind.check_items(X, labels, name)
        return labels

    def fit(
        self, X: Rows, y: Labels, label_kind: LabelKind, classes: Labels, options: dict[str, Any]
    ) -> None:
        """Fit on checked labels. A model that takes no lists gets a 0/1 matrix of ``classes``."""
        if label_kind.is_numeric:
            self.estimator.fit(X, as_fit_takes(self.estimator, y), **options)
        elif label_kind.is_multi_label and not self.takes_lists:
            _fit_on_matrix(self.estimator, X, label_kind.codes(y, classes), options)
        else:
            self.estimator.fit(X, y, **options)


def model_of(learner: Any) -> Model:
    """Return a learner's model, after any fit that it has put off, or a bare estimator's."""
    estimator = estimator_of(learner)
    taught = learner.taught_label_kind if isinstance(learner, ExtendedLearner) else None
    return Model(estimator, taught)


def adapt(estimator: Any, taught: LabelKind | None = None) -> ModelProtocol:
    """Return the estimator itself if it implements the protocol, and otherwise its adapter.

    ``taught`` is the kind of label that a learner gave it.
    """
    if isinstance(estimator, ModelProtocol):
        return estimator
    if isinstance(getattr(estimator, "label_kind", None), SpanLabel):
        raise TypeError(
            "Learners and strategies don't take a SpanTagger. Use a FewShotTagger on sentences "
            "that are lists of words or, for raw texts, Campaign.create(..., spans=True)."
        )
    return _adapter_class(estimator)(estimator, taught)


def _adapter_class(estimator: Any) -> type[Adapter]:
    if final_step(estimator) is not estimator:
        return WrapperAdapter
    if is_search(estimator):
        return UnfittedSearchAdapter
    if isinstance(estimator, models.Committee):
        return ModalCommitteeAdapter
    if isinstance(estimator, models.CommitteeRegressor):
        return ModalRegressorAdapter
    if isinstance(estimator, GaussianProcessRegressor):
        return GaussianProcessAdapter
    if isinstance(estimator, REGRESSOR_ENSEMBLES) and not hasattr(estimator, "vote"):
        return RegressorEnsembleAdapter
    if is_regressor(estimator):
        return RegressorAdapter
    if isinstance(estimator, NeuralNet):
        return SkorchAdapter
    if isinstance(estimator, ENSEMBLES) and not hasattr(estimator, "vote_proba"):
        return EnsembleAdapter
    return Adapter


def final_model(estimator: Any, X: Rows) -> tuple[ModelProtocol, Rows]:
    """Pass ``X`` through any Pipeline, and return its last step with the rows ready for it."""
    model = adapt(final_step(estimator))
    rows = final_input(estimator, X)
    if model.traits.checks_rows:  # The protocol's methods skip the check that its others make.
        rows = model.check_rows(rows)
    return model, rows


def member_features(member: Any, X: Rows) -> Any:
    """Return the features of a committee's member, which is a whole estimator."""
    model, rows = final_model(member, X)
    return model.features(rows)


def member_last_layer(member: Any, X: Rows) -> tuple[Any, Any]:
    """Return a member's last layer, with its own vote where it makes features of its own."""
    model, rows = final_model(member, X)
    vote, features = model.last_layer(rows)
    step = final_step(member)
    # A member without probabilities votes one-hot, which would make every gradient zero.
    if vote is None and step is not member and hasattr(member, "predict_proba"):
        vote = probabilities(step, rows)
    return vote, features


class WrapperAdapter(Adapter):
    """A Pipeline, a frozen estimator or a fitted search, around the model in its final step.

    That model can't speak for the rows that are given, since earlier steps may change them.
    """

    @property
    def label_kind(self) -> LabelKind:
        """The final step's."""
        return self._inner.label_kind

    @property
    def is_trained(self) -> bool:
        """Whether the final step is."""
        return self._inner.is_trained

    @property
    def declared_classes(self) -> Any:
        """The final step's."""
        return self._inner.declared_classes

    def unwrap(self, rows: Rows) -> tuple[ModelProtocol, Rows]:
        """Pass the rows through the earlier steps."""
        return final_model(self.estimator, rows)

    @cached_property
    def _inner(self) -> ModelProtocol:
        return adapt(final_step(self.estimator), self.taught)

    def _traits(self) -> Traits:
        traits = self._inner.traits
        # A parameter search can't split lists of labels.
        takes_lists = traits.takes_lists and not has_search(self.estimator)
        return replace(traits, takes_lists=takes_lists, checks_rows=False, replaces_members=False)


class UnfittedSearchAdapter(Adapter):
    """A parameter search that has no best estimator yet. Its traits say what that will be."""

    @property
    def label_kind(self) -> LabelKind:
        """Numbers, for a search among regressors."""
        return NumericLabel() if is_regressor(self.estimator) else super().label_kind

    def _traits(self) -> Traits:
        candidate = adapt(self.estimator.estimator).traits
        return Traits(is_committee=candidate.is_committee, has_posterior=candidate.has_posterior)


class ModalCommitteeAdapter(Adapter):
    """A ``modAL.Committee``. Its features are its first member's."""

    @property
    def is_trained(self) -> bool:
        """Whether all members are fitted, and know two classes between them."""
        if self._shows_several_labels():
            return True
        members = _members_of(self.estimator)
        are_fitted = all(hasattr(member, "classes_") for member in members)
        return are_fitted and self.label_kind.is_learnable(_classes_of(members))

    def member_votes(self, rows: Rows) -> Floats:
        """Ask each member.

        modAL's ``vote_proba`` takes no lists, and misaligns members fitted since it was made.
        """
        members = _members_of(self.estimator)
        if self._shows_several_labels():
            return np.stack([probabilities(member, rows) for member in members], 1)
        return class_votes(members, [rows] * len(members), count(rows), _classes_of(members))

    def mean_vote(self, rows: Rows) -> None:
        """Leave it to the votes: modAL's ``predict_proba`` has its ``vote_proba``'s faults."""

    def features(self, rows: Rows, items: Positions | None = None) -> Any:
        """Return the first member's features."""
        return member_features(self._first_member(), rows)

    def last_layer(self, rows: Rows) -> tuple[Any, Any]:
        """Return the first member's last layer."""
        return member_last_layer(self._first_member(), rows)

    def _first_member(self) -> Any:
        return estimator_of(self.estimator.learner_list[0])

    def _shows_several_labels(self) -> bool:
        return adapt(self._first_member()).label_kind.is_multi_label


class ModalRegressorAdapter(RegressorAdapter):
    """A ``modAL.CommitteeRegressor``."""

    @property
    def is_trained(self) -> bool:
        """Whether all members are."""
        return all(adapt(member).is_trained for member in _members_of(self.estimator))

    def member_votes(self, rows: Rows) -> Floats:
        """Ask each member, since modAL's ``vote`` takes no sparse rows."""
        return predicted_numbers(_members_of(self.estimator), rows)


def _fit_on_matrix(estimator: Any, X: Rows, matrix: Labels, options: dict[str, Any]) -> None:
    """Fit on a 0/1 matrix, and say what to do if the classifier takes one label per row.

    Only the fit can tell, since many that take a matrix leave their tags at the defaults.
    """
    step = final_step(estimator)
    if is_search(step):
        step = final_step(step.estimator)
    if _declares_multi_label(step):
        estimator.fit(X, matrix, **options)
        return
    try:
        with warnings.catch_warnings():
            # scikit-learn would read a matrix with one column as one label per row.
            warnings.simplefilter("error", DataConversionWarning)
            estimator.fit(X, matrix, **options)
    except (ValueError, DataConversionWarning) as error:
        raise ValueError(
            f"These labels are multi-label, and a {type(step).__name__} seems to take one per row. "
            f"Wrap it in ClassifierCommittee(estimator). Its fit said: {error}"
        ) from error


def _declares_multi_label(step: Any) -> bool:
    if not isinstance(step, BaseEstimator):
        return False
    tags = get_tags(step)
    is_multi_label = getattr(tags.classifier_tags, "multi_label", True)
    return is_multi_label or tags.target_tags.multi_output or isinstance(step, OneVsRestClassifier)


def _members_of(modal_committee: Any) -> list[Any]:
    return [estimator_of(learner) for learner in modal_committee]


def _classes_of(members: list[Any]) -> Labels:
    """Return every class that any member knows."""
    return np.unique(np.concatenate([member.classes_ for member in members]))
