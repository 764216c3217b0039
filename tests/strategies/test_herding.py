"""Uncertainty Herding against a literal loop."""

import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression

import modal_bemps as mb
from modal_bemps.strategies import herding

X, y = make_blobs(50, 6, centers=3, cluster_std=8, random_state=0)
X /= 10


def literal_picks(model, n_labelled, size):
    features = (X - X.mean(0)) / np.ptp(X, axis=0)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    distances = ((features[:, None] - features) ** 2).sum(-1)
    known, pool = list(range(n_labelled)), range(n_labelled, len(X))
    kernel = np.exp(-distances / min(distances[a, b] for a in known for b in known if a != b))
    uncertainty = [1 - (p[-1] - p[-2]) for p in np.sort(model.predict_proba(X))]
    scores = []

    def gain(x):
        return sum(uncertainty[j] * max(kernel[x, j] - kernel[known, j].max(), 0) for j in pool)

    for _ in range(size):
        scores.append(gain(best := max(pool, key=gain)) / len(pool))
        known.append(best)
    return [row - n_labelled for row in known[n_labelled:]], scores


@pytest.mark.parametrize("n_labelled", [4, 12])
def test_picks_and_scores_follow_the_formula(n_labelled):
    known, pool = X[:n_labelled], X[n_labelled:]
    learner = mb.ActiveLearner(LogisticRegression(), mb.herding_sampling, known, y[:n_labelled])
    expected, expected_scores = literal_picks(learner.estimator, n_labelled, 6)
    picks, _, scores = learner.query(pool, n_instances=6, return_metrics=True)
    assert picks.tolist() == expected
    assert scores == pytest.approx(expected_scores, rel=1e-3)
    assert mb.herding_sampling(learner.estimator, pool, 6, X_labelled=known).tolist() == expected


def test_labelled_copies_do_not_shrink_the_radius_to_zero():
    model = LogisticRegression().fit(X[:12], y[:12])
    _, scores = mb.herding_sampling(model, X, 5, X_labelled=X[[0, 0, 1]], return_scores=True)
    assert (scores > 1 / len(X) / 2).all()


def test_a_large_batch_from_a_large_pool_is_picked_in_parts(monkeypatch):
    monkeypatch.setattr(herding, "MAX_ROWS", 10)
    monkeypatch.setattr(herding, "MAX_PICKS", 5)
    assert len(set(mb.herding_sampling(LogisticRegression().fit(X, y), X, 23))) == 23


def test_where_everything_is_covered_margin_decides():
    model = LogisticRegression().fit(X[:20, :1], y[:20])
    picks = mb.herding_sampling(model, X[:, :1], 5, X_labelled=X[:20, :1])
    assert picks.tolist() == mb.margin_sampling(model, X[:, :1], 5).tolist()
