"""The stopping rules, and picking the likeliest rows of a class."""

import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import modal_bemps as mb

X, y = make_blobs(500, 2, centers=[[0, 0], [4, 0], [0, 4]], random_state=0)


def labels_spent(rule, model, targets, most=200):
    learner, free = mb.ActiveLearner(model, mb.random_sampling), np.arange(len(X))
    while not rule(learner) and len(X) - len(free) < most:
        positions, rows = learner.query(X[free], n_instances=10, random_state=0)
        learner.teach(rows, targets[free[positions]])
        free = np.delete(free, positions)
    return len(X) - len(free)


def test_a_budget():
    assert labels_spent(mb.LabelBudget(25), LogisticRegression(), y) == 30


@pytest.mark.parametrize(
    ("model", "targets"),
    [(mb.FewShotCommittee, y), (mb.FewShotCommittee, X > 2), (mb.FewShotRegressor, X[:, 0] ** 2)],
)
def test_an_easy_task_stops_early(model, targets):
    assert 40 <= labels_spent(mb.StablePredictions(X, window=30), model(), targets) < 200
    assert 20 <= labels_spent(mb.SmallGain(X), model(), targets) < 200


def test_noise_is_never_stable():
    noise = np.random.default_rng(0).integers(3, size=len(X))
    rule = mb.StablePredictions(X, window=30)
    assert labels_spent(rule, RandomForestClassifier(5, random_state=0), noise) == 200


def test_bad_arguments():
    with pytest.raises(ValueError, match="share"):
        mb.SmallGain(X, share=2)
    with pytest.raises(TypeError, match="ActiveLearner"):
        mb.LabelBudget(5)(LogisticRegression())


def test_relevance_is_the_targets_probability():
    model = LogisticRegression().fit(X, np.array(["a", "b", "c"])[y])
    positions, scores = mb.relevance_sampling(model, X, 5, target="b", return_scores=True)
    np.testing.assert_allclose(scores, np.sort(model.predict_proba(X)[:, 1])[::-1][:5])
    assert set(y[positions]) == {1}
    with pytest.raises(ValueError, match="not among the model's classes"):
        mb.relevance_sampling(model, X, target="d")
    forest = RandomForestClassifier(9).fit(X, X > 2)
    assert (X[mb.relevance_sampling(forest, X, 5, target=1), 1] > 2).all()
