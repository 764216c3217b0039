"""A user's model, and what can be said of it before it sees any rows."""

from typing import Any

from modAL import models
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet

from modal_bemps.adapters.estimators import ENSEMBLES, classes_of, is_multi_label
from modal_bemps.adapters.modal import ExtendedLearner, estimator_of
from modal_bemps.adapters.outputs import Committee
from modal_bemps.adapters.regressors import REGRESSOR_ENSEMBLES, as_fit_takes, is_regressor
from modal_bemps.adapters.wrappers import final_step, first_input, has_search, is_search
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.classes import SingleLabel
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.rows.containers import Rows, check_rows, count


def model_of(learner: Any) -> "Model":
    """Return a learner's model, after any fit that it has put off, or a bare estimator's."""
    estimator = estimator_of(learner)
    taught = learner.taught_label_kind if isinstance(learner, ExtendedLearner) else None
    return Model(estimator, taught)


class Model:
    """An estimator, which may be a Pipeline or a parameter search, as it is now."""

    def __init__(self, estimator: Any, taught: LabelKind | None = None) -> None:
        """``taught`` is the kind of label that a learner gave it, which not every model shows."""
        self.estimator, self.final_step = estimator, final_step(estimator)
        self.name = type(self.final_step).__name__
        self.random_state = getattr(self.final_step, "random_state", None)
        self.ends_in_our_committee = isinstance(self.final_step, Committee)
        self.is_our_committee = self.ends_in_our_committee and self.final_step is estimator
        self.label_kind = self._own_label_kind(taught)
        self.declared_classes = (
            getattr(self.final_step, "classes", None) if self.ends_in_our_committee else None
        )

    @property
    def is_committee(self) -> bool:
        """Whether it has members that vote, or will once its parameter search is fitted."""
        step = self.final_step
        if is_search(step):
            return Model(step.estimator).is_committee
        if self.label_kind.is_numeric:
            return hasattr(step, "vote") or isinstance(step, REGRESSOR_ENSEMBLES)
        return hasattr(step, "vote_proba") or isinstance(step, ENSEMBLES)

    @property
    def is_gaussian_process(self) -> bool:
        """Whether it is scikit-learn's, for numbers, or a parameter search for one."""
        if is_search(self.final_step):
            return Model(self.final_step.estimator).is_gaussian_process
        return isinstance(self.final_step, GaussianProcessRegressor)

    @property
    def takes_lists(self) -> bool:
        """Whether it can be fitted on lists of labels. A parameter search can't split them."""
        return self.ends_in_our_committee and not has_search(self.estimator)

    @property
    def is_trained(self) -> bool:
        """Whether it shows a fit on labels that it could learn from."""
        step = self.final_step
        if self.ends_in_our_committee:
            return bool(step.is_trained)
        if isinstance(step, models.CommitteeRegressor):
            return all(Model(estimator_of(member)).is_trained for member in step)
        if self.is_gaussian_process:  # It can predict from its prior, and so counts as fitted.
            return hasattr(step, "X_train_")
        if is_multi_label(step):
            return True
        if isinstance(step, models.Committee):
            members = list(map(estimator_of, step))
            are_fitted = all(hasattr(member, "classes_") for member in members)
            return are_fitted and self.label_kind.is_learnable(classes_of(members))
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
        if isinstance(learner, ExtendedLearner) and learner.has_trained is not None:
            return not learner.has_trained
        if self.is_trained:
            return False
        if isinstance(self.estimator, BaseEstimator) or self.is_committee:
            return True
        # modAL asks only for fit and predict_proba, so a wrapper may not show its fit.
        labels = getattr(learner, "y_training", None)
        is_taught = labels is not None and self.label_kind.is_learnable(labels)
        return learner is not self.estimator and not is_taught

    def check_rows(self, X: Rows, name: str = "X") -> Rows:
        """Return the rows as the estimator takes them, or raise."""
        if self.is_our_committee:
            return self.estimator.check_rows(X, name)
        return first_input(self.estimator, check_rows(X, name), name)

    def check_labels(self, X: Rows, y: Any, label_kind: LabelKind, name: str = "y") -> Labels:
        """Return the labels of checked rows, or raise."""
        labels = label_kind.check(y, count(X), name, self.declared_classes)
        if self.is_our_committee:  # In a Pipeline, only the fit will show the committee's rows.
            label_kind.check_items(X, labels, name)
        return labels

    def fit(
        self, X: Rows, y: Labels, label_kind: LabelKind, classes: Labels, options: dict[str, Any]
    ) -> None:
        """Fit on checked labels. Other libraries' models get lists as a matrix of ``classes``."""
        if self.takes_lists or label_kind.name == "class":
            self.estimator.fit(X, y, **options)
        elif label_kind.is_numeric:
            self.estimator.fit(X, as_fit_takes(self.estimator, y), **options)
        else:
            self._check_multi_label()
            self.estimator.fit(X, label_kind.codes(y, classes), **options)

    def _check_multi_label(self) -> None:
        step = self.final_step.estimator if is_search(self.final_step) else self.final_step
        step = final_step(step)
        if not type(step).__module__.startswith("sklearn."):
            return
        tags = get_tags(step)
        if not (
            tags.target_tags.multi_output
            or getattr(tags.classifier_tags, "multi_label", True)
            or isinstance(step, OneVsRestClassifier)
        ):
            raise ValueError(
                f"These labels are multi-label, and a {type(step).__name__} takes one per row. "
                "Wrap it in ClassifierCommittee(estimator)."
            )

    def _own_label_kind(self, taught: LabelKind | None) -> LabelKind:
        if self.ends_in_our_committee:
            return self.final_step.label_kind
        if is_regressor(self.final_step):
            return NumericLabel()
        if isinstance(taught, MultiLabel) or is_multi_label(self.final_step):
            return MultiLabel()
        return SingleLabel()
