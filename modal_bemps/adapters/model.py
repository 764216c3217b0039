"""A user's model, and what can be said of it or done with it apart from any pool."""

from typing import Any

from sklearn.base import BaseEstimator
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils import get_tags

from modal_bemps.adapters.estimators import adapt
from modal_bemps.adapters.modal import ExtendedLearner, estimator_of
from modal_bemps.adapters.regressors import as_fit_takes
from modal_bemps.adapters.wrappers import final_step, is_search
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.rows.containers import Rows, count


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
    def is_gaussian_process(self) -> bool:
        """Whether it has a posterior, or will once its parameter search is fitted."""
        return self.traits.has_posterior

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
            y = as_fit_takes(self.estimator, y)
        elif label_kind.is_multi_label and not self.takes_lists:
            _check_takes_matrix(self.final_step)
            y = label_kind.codes(y, classes)
        self.estimator.fit(X, y, **options)


def model_of(learner: Any) -> Model:
    """Return a learner's model, after any fit that it has put off, or a bare estimator's."""
    estimator = estimator_of(learner)
    taught = learner.taught_label_kind if isinstance(learner, ExtendedLearner) else None
    return Model(estimator, taught)


def _check_takes_matrix(step: Any) -> None:
    """Refuse a scikit-learn classifier that takes one label per row."""
    if is_search(step):
        step = final_step(step.estimator)
    package, _, _ = type(step).__module__.partition(".")
    if (
        package != "sklearn"
    ):  # Other libraries leave the tags at their defaults, whatever they take.
        return
    tags = get_tags(step)
    is_multi_label = getattr(tags.classifier_tags, "multi_label", True)
    if is_multi_label or tags.target_tags.multi_output or isinstance(step, OneVsRestClassifier):
        return
    raise ValueError(
        f"These labels are multi-label, and a {type(step).__name__} takes one per row. "
        "Wrap it in ClassifierCommittee(estimator)."
    )
