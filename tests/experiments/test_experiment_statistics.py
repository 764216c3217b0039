"""The metrics and comparisons, against literal loops."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import log_loss

from modal_bemps.experiments import comparison
from modal_bemps.labels.metrics import METRICS, measure

SEEDS = st.integers(0, 2**16)


def rounds_of(scores):
    """Make a table of rounds from scores [data set, method, seed, round]."""
    rows = [
        {"dataset": f"d{d}", "method": f"m{m}", "seed": s, "round": r, "n_labels": 10 + 10 * r}
        | dict.fromkeys(METRICS.keys() - {"entity_f1"}, value)
        for (d, m, s, r), value in np.ndenumerate(scores)
        if not math.isnan(value)
    ]
    table = pd.DataFrame(rows).assign(n_extra_labels=0, fit_seconds=1.0, query_seconds=1.0)
    return table.assign(picks=[[0]] * len(table))


@given(SEEDS, st.integers(2, 5), st.integers(1, 60))
def test_metrics_equal_their_definitions(seed, n_classes, n_rows):
    rng = np.random.default_rng(seed)
    P, y = rng.dirichlet(np.ones(n_classes), n_rows), rng.integers(n_classes, size=n_rows)
    predicted, classes = P.argmax(1), list(range(n_classes))
    gap = 0
    for low in range(15):
        rows = [n for n in range(n_rows) if low / 15 < P[n].max() <= (low + 1) / 15]
        if rows:
            accuracy = np.mean([predicted[n] == y[n] for n in rows])
            gap += len(rows) / n_rows * abs(accuracy - np.mean([P[n].max() for n in rows]))
    f1 = {
        c: 2 * sum((predicted == c) & (y == c)) / (sum(predicted == c) + sum(y == c))
        for c in {*y, *predicted}
    }
    assert measure(P, y) == pytest.approx(
        {
            "accuracy": sum(predicted == y) / n_rows,
            "f1_weighted": sum(f1[c] for c in y) / n_rows,
            "f1_macro": sum(f1.values()) / len(f1),
            "brier": np.mean(
                [sum((p[c] - (c == t)) ** 2 for c in classes) for p, t in zip(P, y, strict=True)]
            ),
            "log_loss": log_loss(y, P, labels=classes),
            "calibration_error": gap,
        }
    )


def test_certain_predictions_give_finite_metrics():
    metrics = measure(np.eye(2), np.array([0, 0]))
    assert metrics["calibration_error"] == 0.5
    assert metrics["brier"] == 1
    assert 10 < metrics["log_loss"] < 20


@settings(max_examples=15)
@given(SEEDS, st.integers(1, 5))
def test_pairwise_wins_equal_a_loop_of_paired_t_tests(seed, n_seeds):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(2, 3, n_seeds, 4)) + 2 * rng.normal(size=(2, 3, 1, 4))
    scores += 5 * rng.normal(size=(2, 1, n_seeds, 1))  # Only a paired test sees through this.
    scores[0, 1, 0] = np.nan  # One run is missing.
    expected = np.zeros((3, 3))
    for d, a, b, r in np.ndindex(2, 3, 3, 4):
        first, second = scores[d, a, :, r], scores[d, b, :, r]
        shared = ~np.isnan(first - second)
        if r and a != b and shared.sum() > 1:
            test = stats.ttest_rel(first[shared], second[shared])
            expected[a, b] += (test.pvalue < 0.05 and test.statistic > 0) / 3
    wins, names = comparison.pairwise_wins(rounds_of(scores), "accuracy"), ["m0", "m1", "m2"]
    np.testing.assert_allclose(wins.loc[names, names], expected)
    assert wins.sum(axis=1).round(9).is_monotonic_decreasing


def test_equal_methods_tie_and_a_steady_lead_wins_without_warnings():
    scores = np.random.default_rng(0).random((1, 1, 3, 3)) + np.array([0, 0, 0.1])[:, None, None]
    with warnings.catch_warnings(action="error"):
        wins = comparison.pairwise_wins(rounds_of(scores), "accuracy")
    assert wins.sum(axis=1).to_dict() == {"m2": 2, "m0": 0, "m1": 0}


@given(SEEDS)
def test_labels_to_reach_equals_a_walk_along_the_curve(seed):
    rng = np.random.default_rng(seed)
    labels, accuracy, target = np.arange(26, 300, 50), rng.random(6), rng.random()
    walk = (n for n in range(26, 277) if np.interp(n, labels, accuracy) >= target)
    found = comparison.labels_to_reach(labels, accuracy, target)
    assert np.ceil(found) == pytest.approx(next(walk, math.nan), nan_ok=True)


def test_summary_of_a_worked_example():
    curves = np.array([[0.5, 0.6, 0.7], [0.5, 0.9, 0.9], [0.5, 0.5, 0.6]])
    rounds = rounds_of(curves[None, :, None] + np.array([-0.01, 0, 0.01])[:, None])
    rounds.loc[rounds.method == "m1", "n_extra_labels"] = 100
    summary = comparison.summarise(comparison.with_gain(rounds, "m0"), "m0")
    np.testing.assert_allclose(summary.labels_to_match, [30, 115, math.nan])
    np.testing.assert_allclose(summary.mean_gain, [math.nan, 0.25, -0.1])
    np.testing.assert_allclose(summary.mean_gain_ci[1:], 0, atol=1e-12)
    low, high = stats.ttest_1samp([0.69, 0.7, 0.71], 0).confidence_interval()
    np.testing.assert_allclose(summary.accuracy_ci, (high - low) / 2)
