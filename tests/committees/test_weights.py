"""sample_weight and class_weight, in every committee and in the learner."""

import numpy as np
import pytest
import torch
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier

from modal_bemps import ActiveLearner, ClassifierCommittee, TextCommittee, TokenCommittee

# The rows say nothing, so the best a model can do is the classes' weighted shares.
X, Y = np.zeros((40, 1), dtype=np.float32), np.array(["a"] * 30 + ["b"] * 10)
WEIGHTS = np.where(Y == "b", 12.0, 1.0)
NET = NeuralNetClassifier(
    torch.nn.Linear,
    module__in_features=1,
    module__out_features=2,
    criterion=torch.nn.CrossEntropyLoss,
    lr=1,
)


@pytest.fixture(params=["logistic", "pipeline", "neighbours", "skorch", "frozen", "one layer"])
def case(request, tiny_model):
    options = {"n_members": 2, "validation": "none", "random_state": 0}
    if request.param in ("frozen", "one layer"):
        layers = int(request.param != "frozen")
        options |= {"trainable_layers": layers, "learning_rate": 0.02}
        return TextCommittee(tiny_model(), **options), ["same"] * 40
    estimator = {
        "logistic": LogisticRegression(),
        "pipeline": make_pipeline(StandardScaler(), LogisticRegression()),
        "neighbours": KNeighborsClassifier(39),
        "skorch": NET,
    }[request.param]
    return ClassifierCommittee(estimator, **options), X


@pytest.mark.parametrize(
    ("class_weight", "sample_weight", "share"),
    [
        (None, None, 0.25),
        (None, WEIGHTS, 0.8),
        ({"b": 12}, None, 0.8),
        ("balanced", None, 0.5),
        ({"a": 4}, WEIGHTS, 0.5),
    ],
)
def test_weights_move_the_classes_shares(case, class_weight, sample_weight, share):
    committee, rows = case
    committee.set_params(class_weight=class_weight).fit(rows, Y, sample_weight=sample_weight)
    assert committee.predict_proba(rows[:1])[0, 1] == pytest.approx(share, abs=0.05)


def test_a_row_of_weight_zero_is_as_if_absent(reviews, tiny_model):
    texts, labels = reviews[0][:20], reviews[1][:20]
    committee = TextCommittee(tiny_model(), trainable_layers=0, random_state=0)
    expected = clone(committee).fit(texts[:14], labels[:14]).vote_proba(texts)
    committee.fit(texts, labels, sample_weight=[1] * 14 + [0] * 6)
    np.testing.assert_array_equal(committee.vote_proba(texts), expected)


def test_a_sentences_weight_goes_to_each_of_its_words(tiny_model):
    committee = TokenCommittee(tiny_model(), validation="none", random_state=0)
    sentences, tags = [["w", "w"]] * 8, [["a", "a"]] * 6 + [["b", "b"]] * 2
    assert committee.fit(sentences, tags).predict(sentences[:1]) == [["a", "a"]]
    committee.fit(sentences, tags, sample_weight=[0] + [1] * 5 + [20] * 2)
    assert committee.predict(sentences[:1]) == [["b", "b"]]


def test_class_weight_is_saved_with_labels_that_are_numbers(tiny_model, tmp_path):
    committee = TextCommittee(tiny_model(), trainable_layers=0, class_weight={7: 3.0})
    committee.fit(["a", "b"], [7, 8]).save(tmp_path)
    assert TextCommittee.load(tmp_path).class_weight == {7: 3.0}


@pytest.mark.parametrize(
    ("options", "sample_weight", "message"),
    [
        ({}, [1, 2], "each of the 40 rows"),
        ({}, [1] * 39 + [-1], "position 39"),
        ({}, [np.nan] * 40, "position 0"),
        ({}, [0] * 40, "weight is zero"),
        ({"class_weight": "even"}, None, "'balanced' or a dict"),
        ({"class_weight": {"a": 0}}, None, "above 0"),
        ({"class_weight": {"c": 2}, "classes": ["a", "b"]}, None, "class_weight has the label 'c'"),
    ],
)
def test_bad_weights_are_named(options, sample_weight, message):
    with pytest.raises(ValueError, match=message):
        ClassifierCommittee(LogisticRegression(), **options).fit(X, Y, sample_weight=sample_weight)


@pytest.mark.modal
@pytest.mark.parametrize("wrap", [lambda model: model, make_pipeline])
def test_the_learner_keeps_each_rows_weight(wrap):
    learner = ActiveLearner(wrap(LogisticRegression()), X_training=X[:31], y_training=Y[:31])
    learner.teach(X[31:], Y[31:], sample_weight=[10] * 9)
    assert learner.predict_proba(X)[0, 1] == pytest.approx(91 / 121, abs=1e-3)
    learner.teach(X[:9], Y[:9])
    assert learner.predict_proba(X)[0, 1] == pytest.approx(91 / 130, abs=1e-3)
    learner.teach(X[:1], Y[:1], sample_weight=np.ones(50))  # For all rows, as modAL takes it.
    assert learner.predict_proba(X)[0, 1] == pytest.approx(10 / 50, abs=1e-3)
    assert learner.fit(X, Y).predict_proba(X)[0, 1] == pytest.approx(0.25, abs=1e-3)


def test_weights_reach_a_pipeline_in_a_search():
    search = GridSearchCV(make_pipeline(LogisticRegression()), {"logisticregression__C": [1]}, cv=2)
    learner = ActiveLearner(search, X_training=X, y_training=Y, sample_weight=WEIGHTS)
    assert learner.predict_proba(X)[0, 1] == pytest.approx(0.8, abs=1e-3)


def test_weights_follow_metadata_routing():
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(LogisticRegression().set_fit_request(sample_weight=True))
        learner = ActiveLearner(model, X_training=X, y_training=Y, sample_weight=WEIGHTS)
        assert learner.predict_proba(X)[0, 1] == pytest.approx(0.8, abs=1e-3)
