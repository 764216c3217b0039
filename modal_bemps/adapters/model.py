"""A user's model, and what can be said of it before it sees any rows."""

from typing import Any

from modAL import models
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet

from modal_bemps.adapters.estimators import ENSEMBLES, classes_of
from modal_bemps.adapters.outputs import Committee
from modal_bemps.adapters.wrappers import final_step, first_input, is_search
from modal_bemps.compat.learners import estimator_of
from modal_bemps.inputs.labels import Labels
from modal_bemps.inputs.rows import Rows, check_rows, count
from modal_bemps.targets.base import Target
from modal_bemps.targets.classes import ClassTarget


class Model:
    """An estimator, which may be a Pipeline or a parameter search, as it is now."""

    def __init__(self, estimator: Any) -> None:
        self.estimator, self.final_step = estimator, final_step(estimator)
        self.name = type(self.final_step).__name__
        self.random_state = getattr(self.final_step, "random_state", None)
        self.ends_in_our_committee = isinstance(self.final_step, Committee)
        self.is_our_committee = self.ends_in_our_committee and self.final_step is estimator
        self.target: Target = (
            self.final_step.target if self.ends_in_our_committee else ClassTarget()
        )
        self.declared_classes = (
            getattr(self.final_step, "classes", None) if self.ends_in_our_committee else None
        )

    @property
    def is_committee(self) -> bool:
        """Whether it has members that vote, or will once its parameter search is fitted."""
        step = self.final_step
        if is_search(step):
            return Model(step.estimator).is_committee
        return hasattr(step, "vote_proba") or isinstance(step, ENSEMBLES)

    @property
    def is_trained(self) -> bool:
        """Whether it shows a fit on labels that it could learn from."""
        step = self.final_step
        if self.ends_in_our_committee:
            return bool(step.is_trained)
        if isinstance(step, models.Committee):
            members = list(map(estimator_of, step))
            are_fitted = all(hasattr(member, "classes_") for member in members)
            return are_fitted and self.target.is_learnable(classes_of(members))
        if isinstance(step, NeuralNet):
            return bool(step.initialized_)
        if getattr(step, "classes_", None) is not None:
            return len(step.classes_) > 1
        if not isinstance(step, BaseEstimator) or not hasattr(step, "fit"):
            return not hasattr(step, "fit")
        try:
            check_is_fitted(step)
        except NotFittedError:
            return False
        return True

    @property
    def needs_labels(self) -> bool:
        """Whether it must be fitted before it can vote."""
        return not self.is_our_committee or self.estimator.needs_labels

    def is_cold(self, learner: Any) -> bool:
        """Tell whether the model can't vote yet. ``learner`` holds it, or is the bare estimator."""
        if not self.needs_labels:
            return False
        if (is_trained := getattr(learner, "_knows_two_classes", None)) is not None:
            return not is_trained
        if self.is_trained:
            return False
        if isinstance(self.estimator, BaseEstimator) or self.is_committee:
            return True
        # modAL asks only for fit and predict_proba, so a wrapper may not show its fit.
        labels = getattr(learner, "y_training", None)
        is_taught = labels is not None and self.target.is_learnable(labels)
        return learner is not self.estimator and not is_taught

    def check_rows(self, X: Rows, name: str = "X") -> Rows:
        """Return the rows as the estimator takes them, or raise."""
        if self.is_our_committee:
            return self.estimator.check_rows(X, name)
        return first_input(self.estimator, check_rows(X, name), name)

    def check_labels(self, X: Rows, y: Any, name: str = "y") -> Labels:
        """Return the labels of checked rows, or raise."""
        labels = self.target.check(y, count(X), name, self.declared_classes)
        if self.is_our_committee:  # In a Pipeline, only the fit will show the committee's rows.
            self.target.check_items(X, labels, name)
        return labels
