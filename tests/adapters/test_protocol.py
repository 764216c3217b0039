"""Strategies know a model only by the protocol, and a learner by its traits."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import modal_bemps as mb
from modal_bemps.adapters.model import adapt
from modal_bemps.adapters.protocol import ModelProtocol, Traits
from modal_bemps.labels.classes import ClassLabel

X = np.random.default_rng(0).normal(size=(30, 3))


class Guesses(ModelProtocol):
    """Its members are a table's columns, and it has none of scikit-learn's methods."""

    traits = Traits(is_committee=True)
    label_kind = ClassLabel()
    is_trained = True

    def check_rows(self, X, name="X"):
        return X[["rule", "llm"]]

    def member_votes(self, rows):
        yes = rows.to_numpy()
        return np.stack([1 - yes, yes], axis=-1)


class Untagged(ClassifierMixin, BaseEstimator):
    """It takes a 0/1 matrix, though its tags don't say so."""

    def fit(self, X, y):
        self.neighbours_ = KNeighborsClassifier(1).fit(X, y)
        return self

    def predict(self, X):
        return self.neighbours_.predict(X)


@pytest.mark.parametrize(
    "model",
    [
        mb.ClassifierCommittee(LogisticRegression()),
        mb.RegressorCommittee(None),
        mb.TextCommittee(),
        mb.TokenCommittee(),
        mb.ImageCommittee(),
        mb.FewShotCommittee(),
        mb.FewShotRegressor(),
        mb.FewShotTagger(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_the_packages_models_need_no_adapter(model):
    assert adapt(model) is model
    assert not model.is_trained


def test_the_protocol_alone_serves_a_strategy():
    table = pd.DataFrame({"text": list("abc"), "rule": [0.9, 0.1, 0.5], "llm": [0.8, 0.9, 0.5]})
    assert mb.bald_sampling(Guesses(), table).tolist() == [1]


def test_a_classifier_may_take_several_labels_whatever_its_tags():
    Y = (X > 0).astype(int)
    learner = mb.ActiveLearner(Untagged(), X_training=X, y_training=Y)
    np.testing.assert_array_equal(learner.predict(X), Y)


def test_lists_that_show_one_label_are_not_read_as_two_classes():
    lists = [["a"] if row[0] > 0 else [] for row in X]
    with pytest.raises(ValueError, match="Wrap it in ClassifierCommittee"):
        mb.ActiveLearner(LogisticRegression(), X_training=X, y_training=lists)
