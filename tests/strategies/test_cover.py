"""bemps_cover against its definition, and on the rows that users bring."""

import numpy as np
import pandas as pd
import pytest
import torch
from formulas import G, Table, random_votes
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier
from skorch import NeuralNetClassifier

import modal_bemps as mb
from modal_bemps.adapters.model import member_features
from modal_bemps.scoring.selection import greedy_cover
from modal_bemps.strategies import cover


class Ready:
    """A committee that gives the same votes for whatever rows it is shown, by their number."""

    def __init__(self, votes):
        self.votes, self.classes_ = votes, np.arange(votes.shape[-1])

    def vote_proba(self, X):
        return self.votes[: X.shape[0]]


class ByName(Table):
    """Its rows are texts, so it has no features."""

    def vote_proba(self, X):
        return self.votes[[int(text) for text in X]]


def gain(votes, u, v, same):
    """The expected Brier gain at a row with these votes and vector v, from a row with vector u."""
    r = votes.mean(0) ** 4
    r /= r.sum()
    rho = 1 if same else max(0, u @ v / (np.linalg.norm(u) * np.linalg.norm(v)))
    after = [G["mse"](r + rho * (label - r)) for label in np.eye(len(r))]
    return r @ after - G["mse"](r)


def gains(P, vectors):
    points = range(len(P))
    return np.array([[gain(P[j], vectors[n], vectors[j], n == j) for j in points] for n in points])


def greedy(table, size, costs=None):
    picks, added = [], []
    for _ in range(size):
        before = table[picks].max(0, initial=0).sum()
        rises = [table[[*picks, row]].max(0).sum() - before for row in range(len(table))]
        rises = np.array(rises) / (1 if costs is None else costs)
        rises[picks] = -1
        picks.append(int(rises.argmax()))
        added.append(rises.max())
    return picks, np.array(added)


def check(model, pool, table, size, n_labels, costs=None):
    positions, scores = mb.bemps_cover(model, pool, size, return_scores=True)
    picks, added = greedy(table, size, costs)
    assert positions.tolist() == picks
    np.testing.assert_allclose(scores, added / n_labels, rtol=1e-3)


@given(seed=st.integers(0, 999), classes=st.integers(2, 6), size=st.integers(1, 5))
def test_the_batch_is_the_greedy_cover_of_the_expected_brier_gains(seed, classes, size):
    P = random_votes(20, classes=classes, seed=seed)
    X = np.random.default_rng(seed).normal(5, [1, 10, 100, 1000, 1, 1], (20, 6))
    X[:, 2:] *= X[:, 2:] > np.median(X[:, 2:], axis=0)
    for pool in (X, sparse.csr_matrix(X)):
        check(Ready(P), pool, gains(P, (X - X.mean(0)) / np.ptp(X, axis=0)), size, 20)


def test_a_batch_worked_by_hand():
    # Cosines: 0.6 between rows 0 and 1 and between 2 and 3, and the rest are not positive.
    X = np.array([[3, 1], [1, 3], [-3, -1], [-1, -3]])
    # To the fourth power the odds are 1, 16, 81 and 256, so the uncertainties 2 r (1 - r) are
    # 0.5, 32 / 289 = 0.110727, 162 / 6724 = 0.024093 and 512 / 66049 = 0.007752.
    p = np.array([1 / 2, 2 / 3, 3 / 4, 4 / 5])
    positions, scores = mb.bemps_cover(Ready(np.c_[p, 1 - p][:, None]), X, 4, return_scores=True)
    assert positions.tolist() == [0, 1, 2, 3]
    # 0.5 + 0.36 * 0.110727, then 0.64 * 0.110727, 0.024093 + 0.36 * 0.007752, 0.64 * 0.007752.
    np.testing.assert_allclose(4 * scores, [0.539862, 0.070865, 0.026884, 0.004961], atol=1e-5)


def test_without_features_rows_are_alike_if_the_members_deviate_alike():
    P = random_votes(25)
    deviations = (P - P.mean(1, keepdims=True)).reshape(25, -1)
    deviations -= deviations.mean(0)
    check(ByName(P), list(map(str, range(25))), gains(P, deviations), 5, 25)


def test_with_neither_features_nor_members_the_most_uncertain_rows_are_picked(caplog):
    P = random_votes(25, members=1)

    class Plain:
        classes_ = np.arange(3)

        def predict_proba(self, X):
            return P[[int(text) for text in X], 0]

    check(Plain(), list(map(str, range(25))), gains(P, np.eye(25)), 5, 25)
    assert "not diverse" in caplog.text


@pytest.mark.parametrize("layers", [0, 1])
def test_a_neural_committees_features_are_its_last_layers_input(tiny_model, reviews, layers):
    texts, labels = reviews[0][:50], reviews[1][:50]
    model = mb.TextCommittee(tiny_model(), trainable_layers=layers, max_epochs=2, random_state=0)
    model.fit(texts[:25], labels[:25])
    h = member_features(model, texts[25:])
    check(model, texts[25:], gains(model.vote_proba(texts[25:]), h - h.mean(0)), 4, 25)


@pytest.mark.parametrize("layers", [0, 1])
@pytest.mark.parametrize("penalty", [0, 1])
def test_a_sentence_gives_its_best_words_gains_for_its_cost(tiny_model, reviews, layers, penalty):
    rows = [text.split()[: 2 + at % 5] for at, text in enumerate(reviews[0][:30])]
    tags = [[len(word) % 3 for word in row] for row in rows]
    options = {"trainable_layers": layers, "length_penalty": penalty, "max_epochs": 2}
    model = mb.TokenCommittee(tiny_model(), random_state=0, **options).fit(rows[:15], tags[:15])
    pool, sizes = rows[15:], np.array([len(row) for row in rows[15:]])
    h = np.concatenate([member_features(model, [row]) for row in pool])
    of_words = gains(np.concatenate(model.vote_proba(pool)), h - h.mean(0))
    table = np.array([part.max(0) for part in np.split(of_words, np.cumsum(sizes)[:-1])])
    check(model, pool, table, 4, sizes.sum(), sizes**penalty)
    assert mb.bemps_cover(model, [[], *pool], 16)[-1] == 0


def test_only_the_most_uncertain_words_are_estimation_points(tiny_model, monkeypatch):
    monkeypatch.setattr(cover, "MIN_ESTIMATION", 4)
    pool = [list("abcdefghij")]
    model = mb.TokenCommittee(tiny_model(), max_epochs=3, random_state=0).fit(pool, [[0, 1] * 5])
    own_gains = sorted(gain(votes, None, None, True) for votes in model.vote_proba(pool)[0])
    _, scores = mb.bemps_cover(model, pool, return_scores=True)
    assert scores[0] == pytest.approx(sum(own_gains[-4:]) / 10 / 10, rel=1e-3)  # Per word and cost.


def test_only_the_most_uncertain_rows_are_candidates_and_estimation_rows(monkeypatch):
    small = {"MIN_ESTIMATION": 20, "MIN_CANDIDATES": 8, "CANDIDATES_PER_PICK": 2}
    for name, value in small.items():
        monkeypatch.setattr(cover, name, value)
    P = random_votes(60)
    P = P[np.argsort([-gain(votes, None, None, True) for votes in P])]
    X = np.random.default_rng(0).normal(size=(60, 3))
    table = gains(P[:20], (X[:20] - X[:20].mean(0)) / np.ptp(X[:20], axis=0))
    check(Ready(P), X, table[:8], 2, 60)
    check(Ready(P), X, table[:10], 5, 60)


@given(rows=st.integers(1, 12), seed=st.integers(0, 999))
def test_the_lazy_cover_is_the_plain_one_ties_included(rows, seed):
    rng = np.random.default_rng(seed)
    table, costs = rng.integers(3, size=(rows, 5)).astype(float), rng.choice([1.0, 2.0], rows)
    picks, added = greedy_cover(table, costs, rows)
    expected = greedy(table, rows, costs)
    assert (picks.tolist(), added.tolist()) == (expected[0], expected[1].tolist())


def test_each_uncertain_cluster_gets_a_pick_where_margin_sampling_spends_all_on_one():
    cluster = np.repeat(np.arange(5), 30)
    X = np.eye(5)[cluster] + np.random.default_rng(0).normal(0, 0.01, (150, 5))
    p = np.array([0.5, 0.52, 0.54, 0.56, 0.99])[cluster]
    model = Ready(np.stack([p, 1 - p], -1)[:, None])
    assert cluster[mb.bemps_cover(model, X, 4)].tolist() == [0, 1, 2, 3]
    assert cluster[mb.margin_sampling(model, X, 4)].tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("size", [101, 250, 1199, 1200])
def test_a_large_batch_is_picked_in_parts(size, monkeypatch):
    monkeypatch.setattr(cover, "MAX_PICKS", 100)
    table = Table(random_votes(1200))
    positions, scores = mb.bemps_cover(table, table.pool, size, return_scores=True)
    assert len(set(positions)) == size
    assert (np.diff(scores) <= 0).all()


@pytest.mark.parametrize(("max_picks", "distinct"), [(1000, 400), (200, 380)])
def test_a_large_batch_passes_over_near_copies(max_picks, distinct, monkeypatch):
    monkeypatch.setattr(cover, "MAX_PICKS", max_picks)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 10)).repeat(4, 0) + rng.normal(0, 1e-4, (4000, 10))
    model = LogisticRegression().fit(rng.normal(size=(60, 10)), np.arange(60) % 2)
    assert len(set(mb.bemps_cover(model, X, 400) // 4)) >= distinct


def test_units_constant_columns_and_gaps_do_not_sway_the_picks():
    P, X = random_votes(60), np.random.default_rng(0).normal(size=(60, 4))
    expected = mb.bemps_cover(Ready(P), X, 6).tolist()
    odd = np.c_[X * [1e9, 1, 1e-9, 1] + [0, 1.7e9, 0, 0], np.full((60, 3), [0.1, np.nan, np.inf])]
    before = odd.copy()
    assert mb.bemps_cover(Ready(P), odd, 6).tolist() == expected
    np.testing.assert_array_equal(odd, before)
    odd[::3, 2] = np.nan
    X[::3, 2] = np.nanmean(odd[:, 2]) * 1e9
    for pool in (odd, sparse.csr_array(odd)):
        assert mb.bemps_cover(Ready(P), pool, 6).tolist() == mb.bemps_cover(Ready(P), X, 6).tolist()


def test_a_tables_gaps_categories_and_narrow_types_are_features():
    rng, model = np.random.default_rng(0), Ready(random_votes(60))
    X = np.c_[rng.integers(99, size=(60, 3)), np.eye(3)[rng.integers(3, size=60)]]
    expected = mb.bemps_cover(model, X, 6).tolist()
    for pool in (X.astype(np.uint8), torch.tensor(X, dtype=torch.bfloat16)):
        assert mb.bemps_cover(model, pool, 6).tolist() == expected
    X[::7, 0] = np.nan
    table = pd.DataFrame(X[:, :3]).convert_dtypes()
    table["kind"] = pd.Categorical.from_codes(X[:, 3:].argmax(1), ["x", "y", "z"])
    assert mb.bemps_cover(model, table, 6).tolist() == mb.bemps_cover(model, X, 6).tolist()


def test_a_net_that_is_fed_a_dict_has_features():
    class Module(torch.nn.Sequential):
        def forward(self, a):
            return super().forward(a).softmax(-1)

    X = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    net = NeuralNetClassifier(Module(torch.nn.Linear(4, 2))).initialize()
    model = make_pipeline(FunctionTransformer(lambda rows: {"a": rows}), net)
    np.testing.assert_array_equal(member_features(model, X), X)


def test_a_model_that_is_certain_gets_a_warning_and_a_batch():
    X = np.random.default_rng(0).normal(size=(30, 4))
    with pytest.warns(UserWarning, match="certain of every row"):
        assert len(set(mb.bemps_cover(DecisionTreeClassifier().fit(X, X[:, 0] > 0), X, 5))) == 5


def test_each_members_votes_are_checked_and_may_be_integers():
    X, hard = np.eye(3), torch.eye(2, dtype=torch.int64)[torch.tensor([[0, 0], [0, 1], [1, 1]])]
    assert mb.bemps_cover(Ready(hard), X).tolist() == [1]
    with pytest.raises(ValueError, match="probabilities"):
        mb.bemps_cover(Ready(np.tile([[1.5, -0.5], [-0.5, 1.5]], (3, 1, 1))), X)


def test_it_is_the_default():
    assert mb.ActiveLearner(RandomForestClassifier()).query_strategy is mb.bemps_cover
