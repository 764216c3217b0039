"""BADGE, ALPS and random against their definitions. The scored baselines are in test_scoring."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from formulas import Table, random_votes
from scipy import sparse
from scipy.stats import chisquare
from sklearn.datasets import make_blobs
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from modal_bemps import TextCommittee, alps_sampling, badge_sampling, random_sampling
from modal_bemps.networks.text import TextBackbone, surprisals
from modal_bemps.strategies.query import Query

X, y = make_blobs(40, 5, centers=3, cluster_std=8, random_state=0)
MODEL = LogisticRegression().fit(X, y)


def literal_badge(probabilities, features, size, rng):
    order = rng.permutation(len(features))
    gradients = [
        np.outer(probabilities[n] - np.eye(3)[probabilities[n].argmax()], features[n])
        for n in order
    ]
    picks = [int(np.argmax([np.linalg.norm(gradient) for gradient in gradients]))]
    while len(picks) < size:
        weights = [min(np.sum((g - gradients[pick]) ** 2) for pick in picks) for g in gradients]
        picks.append(rng.choice(len(weights), p=np.array(weights) / sum(weights)))
    return order[picks].tolist()


@pytest.mark.parametrize("container", [np.array, sparse.csr_array, sparse.csc_matrix])
@pytest.mark.parametrize("seed", range(4))
def test_badge_is_k_means_plus_plus_on_the_built_gradients(container, seed):
    expected = literal_badge(MODEL.predict_proba(X), X, 12, np.random.default_rng(seed))
    assert badge_sampling(MODEL, container(X), 12, random_state=seed).tolist() == expected


def test_badge_draws_in_proportion_to_squared_distances_worked_by_hand():
    # a = (-0.5, 0.5), (-0.25, 0.25), (0.25, -0.25) and h = (4, 0), (0, 4), (4, 0). The first
    # gradient is the longest, with a squared length of 8, and the others are 10 and 18 from it.
    p, rows = np.array([0.5, 0.75, 0.25]), np.array([[4.0, 0], [0, 4], [4, 1e-9]])
    model = SimpleNamespace(classes_=[0, 1], predict_proba=lambda _: np.c_[p, 1 - p])
    rng = np.random.default_rng(0)
    batches = Counter(tuple(badge_sampling(model, rows, 2, random_state=rng)) for _ in range(700))
    assert set(batches) == {(0, 1), (0, 2)}
    assert batches[0, 2] / 700 == pytest.approx(18 / 28, abs=0.04)


@pytest.mark.parametrize("layers", [0, 1])
def test_badge_reads_the_input_of_the_last_linear_layer(tiny_model, reviews, layers):
    texts = reviews[0][:40]
    committee = TextCommittee(tiny_model(), trainable_layers=layers, random_state=0, device="cpu")
    p, h = committee.fit(texts, y).last_layer(texts)
    votes = committee.vote_proba(texts)
    np.testing.assert_allclose(p, votes.mean(1) if layers == 0 else votes[:, 0], atol=1e-6)
    expected = literal_badge(p, h, 6, np.random.default_rng(0))
    assert badge_sampling(committee, texts, 6, random_state=0).tolist() == expected


def test_badge_names_a_row_with_a_missing_feature():
    holes = np.where(X[7, 2] == X, np.nan, X)
    with pytest.raises(ValueError, match="row 7"):
        badge_sampling(RandomForestClassifier(3).fit(holes, y), holes, 3)


def test_alps_clusters_a_sample_of_each_texts_surprisals(tiny_model, reviews, monkeypatch):
    committee, texts, clustered = TextCommittee(tiny_model()), reviews[0][:300], []
    near_centres = Query.near_centres
    monkeypatch.setattr(
        Query, "near_centres", lambda q, v: clustered.append(v) or near_centres(q, v)
    )
    alps_sampling(committee, texts, 5, random_state=0)
    kept = ordinary = 0
    for vector, values in zip(
        clustered[0], surprisals(committee.new_encoder(), texts), strict=True
    ):
        assert vector.shape == (128,)
        assert torch.equal(vector[vector > 0], values[vector[: len(values)] > 0].cpu())
        kept, ordinary = kept + (vector > 0).sum(), ordinary + len(values) - 2
    assert kept / ordinary == pytest.approx(0.15, abs=0.02)


def test_alps_reads_a_text_once_and_ignores_fine_tuning(tiny_model, reviews, monkeypatch, tmp_path):
    texts, labels = reviews[0][:40], reviews[1][:40]
    committee = TextCommittee(
        tiny_model(), trainable_layers="all", max_epochs=1, cache_dir=tmp_path
    )
    before = alps_sampling(committee, texts, 5, random_state=0)
    committee.fit(texts, labels)
    monkeypatch.setattr(TextBackbone, "inputs", None)
    assert alps_sampling(committee, texts, 5, random_state=0).tolist() == before.tolist()


def test_alps_uses_distilbert_for_a_model_without_an_encoder(reviews, distilbert):
    texts = reviews[0][:12]
    expected = alps_sampling(None, texts, 3, model=distilbert, random_state=0).tolist()
    assert alps_sampling(LogisticRegression(), texts, 3, random_state=0).tolist() == expected


def test_alps_refuses_a_model_whose_vocabulary_head_would_be_random(minilm):
    with pytest.raises(ValueError, match="needs a pretrained masked language model"):
        alps_sampling(TextCommittee(minilm), ["a text", "another"])


def test_random_is_uniform():
    table, rng = Table(random_votes(10)), np.random.default_rng(0)
    draws = (random_sampling(table, table.pool, 3, random_state=rng) for _ in range(500))
    counts = Counter(np.concatenate(list(draws)))
    assert chisquare([counts[row] for row in range(10)]).pvalue > 0.01
    assert table.calls == 0
