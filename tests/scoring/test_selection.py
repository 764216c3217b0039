from itertools import permutations

import numpy as np
import pytest
import torch
from formulas import Table, gains, random_votes
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans

from modal_bemps import bemps_corelog, bemps_coremse, bemps_sampling, expected_gain
from modal_bemps.scoring import selection


def pick(vectors, size, seed=0, ranked=None):
    vectors = torch.as_tensor(np.asarray(vectors, dtype=float))
    ranked = np.arange(len(vectors)) if ranked is None else ranked
    rng = np.random.default_rng(seed)
    return selection.nearest_to_centres(ranked, vectors.__getitem__, size, rng)


def blobs(rows, k=6):
    rng = np.random.default_rng(0)
    cluster = np.arange(rows) % k
    return np.eye(k)[cluster] + 0.03 * rng.normal(size=(rows, k)), cluster


def test_each_cluster_gives_the_row_nearest_its_centre_whatever_the_lengths():
    points, cluster = blobs(120)
    unit = points / np.linalg.norm(points, axis=1, keepdims=True)
    nearest = [np.linalg.norm(unit - unit[cluster == c].mean(0), axis=1).argmin() for c in range(6)]
    lengths = np.logspace(-30, 2, 120)[:, None]
    assert pick(points * lengths, 6).tolist() == sorted(nearest)


def test_a_large_pool_is_fitted_on_a_sample_and_searched_whole(monkeypatch):
    monkeypatch.setattr(selection, "MAX_FIT_ROWS", 100)
    points, cluster = blobs(3000)
    assert sorted(cluster[pick(points, 6)]) == list(range(6))


def test_k_means_is_as_good_as_scikit_learns():
    points = np.random.default_rng(0).normal(size=(1500, 8)).astype(np.float32)
    centres = selection._k_means(torch.from_numpy(points), 30, np.random.default_rng(0)).numpy()
    inertia = np.square(points[:, None] - centres).sum(-1).min(1).sum()
    assert inertia < 1.02 * KMeans(30, random_state=0).fit(points).inertia_


def test_a_centre_whose_row_is_taken_gets_the_next_nearest():
    points = torch.tensor([[0.0], [1.0], [3.0], [9.0]])
    taken = selection._nearest(torch.tensor([[0.9], [1.1], [1.2]]), points.__getitem__, 4)
    assert taken.tolist() == [True, True, True, False]


def test_the_nearest_row_is_found_beyond_the_first_block():
    points = torch.zeros(3_000_000, 1)
    points[2_500_000] = 7
    taken = selection._nearest(torch.tensor([[6.0]]), points.__getitem__, len(points))
    assert np.flatnonzero(taken).tolist() == [2_500_000]


def test_ties_are_ranked_in_a_seeded_random_order():
    scores = np.array([1.0, 2, 1, 1])
    orders = {tuple(selection.ranking(scores, np.random.default_rng(seed))) for seed in range(60)}
    assert orders == {(1, *rest) for rest in permutations([0, 2, 3])}


def test_few_distinct_vectors_each_get_their_best_row_and_the_ranking_fills_up():
    vectors = [[1, 0], [2, 0], [3, 0], [4, 0], [0, 0], [0, 1], [0, 5], [0, 0]]
    assert pick(vectors, 4).tolist() == [0, 1, 4, 5]


def test_the_order_of_the_ranking_does_not_move_the_centres():
    points = np.random.default_rng(0).normal(size=(300, 4))
    assert set(pick(points, 10)) == set(pick(points, 10, ranked=np.arange(300)[::-1].copy()))


@given(rows=st.integers(1, 40), size=st.integers(1, 40), seed=st.integers(0, 999))
def test_picks_are_distinct_even_among_repeated_and_zero_vectors(rows, size, seed):
    vectors = np.random.default_rng(seed).integers(-1, 2, size=(rows, 3))
    assert len(set(pick(vectors, size, seed))) == min(size, rows)


@pytest.mark.parametrize("members", [5, 45])
@pytest.mark.parametrize(("strategy", "rule"), [(bemps_coremse, "mse"), (bemps_corelog, "log")])
def test_a_batch_takes_one_row_from_each_kind_of_disagreement(strategy, rule, members):
    kind = np.arange(24) % 4
    P = np.full((48, members, 2), 0.5)
    for row in range(24):  # Member `kind` dissents. The other 24 rows gain nothing.
        P[row, kind[row]] += np.array([1, -1]) * (0.4 - 0.06 * kind[row] - 0.001 * row)
    table = Table(P)
    assert sorted(kind[strategy(table, table.pool, 4, random_state=0)]) == [0, 1, 2, 3]
    top = np.argsort(-expected_gain(P, rule))
    assert strategy(table, table.pool, 4, diversify=False).tolist() == top[:4].tolist()
    assert strategy(table, table.pool).tolist() == [top[0]]


def test_a_batch_is_algorithm_3_on_the_long_vectors():
    table = Table(random_votes(60))
    gain = gains("mse", table.votes)
    rng = np.random.default_rng(7)
    kept = selection.ranking(gain.mean(1), rng)[:30]
    expected = selection.nearest_to_centres(kept, torch.from_numpy(gain).__getitem__, 5, rng)
    assert bemps_coremse(table, table.pool, 5, random_state=7).tolist() == expected.tolist()


@pytest.mark.parametrize(("fraction", "kept"), [(0.5, 100), (0.1, 20), (0.001, 8)])
def test_a_batch_comes_from_the_top_fraction(fraction, kept):
    table = Table(random_votes(200))
    picks = bemps_coremse(table, table.pool, 8, top_fraction=fraction, random_state=0)
    assert set(picks) <= set(np.argsort(-expected_gain(table.votes))[:kept])


def test_two_members_have_one_direction_so_the_batch_is_the_top():
    table = Table(random_votes(100, members=2))
    top = np.argsort(-expected_gain(table.votes))[:6]
    assert bemps_coremse(table, table.pool, 6, random_state=0).tolist() == top.tolist()


def test_the_estimation_pool():
    table = Table(random_votes(900))

    def scores(**options):
        picks, values = bemps_sampling(table, table.pool, 900, return_scores=True, **options)
        return values[np.argsort(picks)]

    np.testing.assert_allclose(scores(), expected_gain(table.votes))
    given_rows = scores(rule="log", X_estimation=table.pool[:7])
    np.testing.assert_allclose(given_rows, expected_gain(table.votes, "log", table.votes[:7]))
    sampled = scores(rule="log", random_state=0)
    np.testing.assert_array_equal(sampled, scores(rule="log", n_estimation=800, random_state=0))
    assert not np.array_equal(sampled, scores(rule="log", random_state=1))


@pytest.mark.parametrize(
    "option",
    [
        {"top_fraction": 0},
        {"top_fraction": 1.5},
        {"n_estimation": 0},
        {"diversify": "no"},
        {"X_estimation": []},
        {"random_state": -1},
        {"device": "tpu"},
    ],
)
def test_bad_options_are_named_before_any_vote(option):
    table = Table(random_votes(9))
    with pytest.raises(ValueError, match=next(iter(option))):
        bemps_coremse(table, table.pool, 2, **option)
    assert table.calls == 0
