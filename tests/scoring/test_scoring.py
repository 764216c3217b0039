import numpy as np
import pytest
import torch
from formulas import WORKED, Table, entropy, gains, random_votes
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

import modal_bemps as mb
from modal_bemps import expected_gain
from modal_bemps.runtime import devices
from modal_bemps.scoring import rules
from modal_bemps.scoring.gain import gain_scores, gain_vectors, resolve_rule

CPU = torch.device("cpu")
RULES = {
    "mse": rules.brier_gain,
    "log": rules.log_gain,
    "mocu": rules.mocu_gain,
    "wmocu": rules.weighted_mocu_gain,
}
any_votes = st.builds(
    random_votes,
    rows=st.integers(1, 7),
    members=st.integers(2, 7),
    classes=st.integers(2, 5),
    spread=st.sampled_from([0.003, 0.1, 1, 30]),
    zeros=st.sampled_from([0, 0.4, 1]),
    seed=st.integers(0, 10**6),
)


def scores_by_row(strategy, votes, **options):
    table = Table(votes)
    positions, scores = strategy(table, table.pool, len(votes), return_scores=True, **options)
    return scores[np.argsort(positions)]


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * abs(expected).max() + 1e-14
    )


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (mb.bemps_coremse, [0.037500, 0.001270, 0.037524]),
        (mb.bemps_corelog, [0.048877, 0.001618, 0.049382]),
        (mb.mocu_sampling, [0.075000, 0.008333, 0.080000]),
        (mb.wmocu_sampling, [0.050937, 0.004601, 0.054440]),
        (mb.bald_sampling, [0.205038, 0.006367, 0.203928]),
        (mb.max_entropy_sampling, [1.054920, 1.048654, 0.998579]),
        (mb.margin_sampling, [1.0, 0.9, 0.85]),
    ],
)
def test_worked_values(strategy, expected):
    np.testing.assert_allclose(scores_by_row(strategy, WORKED), expected, atol=1e-6)


@pytest.mark.parametrize("rule", RULES)
@given(P=any_votes)
def test_scores_and_vectors_match_the_loop(rule, P):
    expected, T = gains(rule, P), torch.from_numpy(P)
    assert_close(gain_scores(RULES[rule], T, T, CPU).numpy(), expected.mean(1))
    assert_close(gain_vectors(RULES[rule], T, CPU, T).numpy(), expected)


@given(P=any_votes)
def test_any_convex_function_matches_the_loop(P):
    expected = gains(lambda p: sum(x**3 for x in p), P).mean(1)
    assert_close(expected_gain(P, lambda p: (p**3).sum(-1)), expected, 1e-7)


@pytest.mark.filterwarnings("ignore:The committee's members never disagree")
@given(P=any_votes)
def test_uncertainty_scores_match_the_loop(P):
    means = [np.mean(row, axis=0) for row in P]
    expected = {
        mb.max_entropy_sampling: [entropy(m) for m in means],
        mb.margin_sampling: [1 - (sorted(m)[-1] - sorted(m)[-2]) for m in means],
        mb.bald_sampling: [entropy(row.mean(0)) - np.mean(list(map(entropy, row))) for row in P],
    }
    for strategy, values in expected.items():
        np.testing.assert_allclose(scores_by_row(strategy, P), values, atol=1e-12)


@pytest.mark.parametrize("rule", ["mse", "log"])
@pytest.mark.parametrize("spread", [0.03, 0.003])
@pytest.mark.parametrize("outlier", [False, True])
def test_ranking_survives_when_members_nearly_agree(rule, spread, outlier):
    P = random_votes(60, classes=5, spread=spread).astype(np.float32)
    R = P[:20].copy()
    if outlier:  # One contested row must not cost the others their digits.
        P[0] = R[0] = random_votes(1, classes=5)[0]
    expected, scores = gains(rule, P, R).mean(1), expected_gain(P, rule, R)
    assert spearmanr(scores, expected).statistic > 0.999
    assert_close(scores, expected)


@pytest.mark.parametrize("rule", [*RULES.values(), resolve_rule(lambda p: p.exp().sum(-1))])
def test_a_row_that_members_agree_on_gains_exactly_nothing(rule):
    P = random_votes(12, members=7)
    P[3] = P[3, 0]
    gain = gain_vectors(rule, torch.from_numpy(P), CPU, torch.from_numpy(P))
    assert gain.any()
    assert not gain[3].any()
    assert not gain[:, 3].any()


@pytest.mark.parametrize("rule", ["mse", "log"])
@given(P=any_votes)
def test_gain_is_not_negative_and_ignores_the_order_of_members_and_classes(rule, P):
    scores = expected_gain(P, rule)
    assert (scores >= 0).all()
    assert_close(expected_gain(P[:, ::-1, ::-1], rule), scores)


@given(P=any_votes)
def test_corelog_is_symmetric_and_at_most_bald(P):
    gain = rules.log_gain(torch.from_numpy(P), torch.from_numpy(P)).numpy()
    bald = [entropy(row.mean(0)) - np.mean(list(map(entropy, row))) for row in P]
    assert_close(gain, gain.T)
    assert (gain.max(1) <= np.array(bald) + 1e-6).all()


def test_weighted_mocu_is_not_clipped():
    P = random_votes(30, members=4, classes=5, spread=4)
    expected = gains("wmocu", P)
    assert expected.min() < -1e-4
    assert_close(rules.weighted_mocu_gain(*[torch.from_numpy(P)] * 2).numpy(), expected)


@given(P=any_votes)
def test_short_vectors_keep_lengths_and_distances(P):
    long, T = gains("mse", P), torch.from_numpy(P)
    short = rules.short_vector_map(rules.brier_deviations, T, CPU)(T).numpy()
    assert_close(short @ short.T, long @ long.T, 1e-6)


def test_five_members_give_vectors_of_ten():
    P = torch.from_numpy(random_votes(200))
    assert rules.short_vector_map(rules.brier_deviations, P, CPU)(P).shape == (200, 10)


@pytest.mark.parametrize("rule", RULES)
def test_block_size_does_not_change_the_result(rule, monkeypatch):
    P, R = random_votes(23, zeros=0.2), random_votes(17, seed=1)
    monkeypatch.setattr(devices, "BLOCK", 40)
    scores = gain_scores(RULES[rule], torch.from_numpy(P), torch.from_numpy(R), CPU)
    assert_close(scores.numpy(), gains(rule, P, R).mean(1))


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, torch.tensor, np.float32, np.asfortranarray]
)
def test_any_array_gives_float64_scores(convert):
    scores = expected_gain(convert(WORKED))
    assert scores.dtype == np.float64
    assert_close(scores, expected_gain(WORKED))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"votes": WORKED[0]}, r"shape \(rows, members, classes\)"),
        ({"votes": WORKED[:0]}, "none of them 0"),
        ({"votes": [[["a"]]]}, "array of numbers"),
        ({"votes": np.log(WORKED)}, "logits"),
        ({"votes": 2 * WORKED}, "summing to 1"),
        ({"votes": np.where(WORKED == 0.8, np.nan, WORKED)}, "member 0 at row 2 has NaN"),
        ({"estimation_votes": random_votes(3)}, "same members and classes"),
        ({"rule": "brier"}, "'mse', 'log' or a convex function"),
        ({"rule": lambda p: -(p**2).sum(-1)}, "must be convex"),
        ({"rule": lambda p: p.sum()}, "but it mapped"),
        ({"rule": lambda p: np.sum(p, axis=-1)}, "torch's functions"),
        ({"votes": [[[1, 0], [0, 1]]], "rule": lambda p: (p * p.log()).sum(-1)}, "xlogy"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "Use device='auto' or 'cpu'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        expected_gain(**{"votes": WORKED} | arguments)
