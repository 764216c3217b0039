"""The audit's test: its formula, its validity, and the thresholds and intervals beside it."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from modal_bemps.campaign import betting
from modal_bemps.campaign.betting import Plan, Steps
from modal_bemps.campaign.method import krippendorff_alpha
from modal_bemps.campaign.shares import mean_interval
from modal_bemps.campaign.threshold import lowest_safe_confidence
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.estimates import SampleWeights
from modal_bemps.labels.numbers import NumericLabel

seeds = st.integers(0, 2**32 - 1)


def audited(doubts, is_wrong, plan, size, rng):
    places, chances, stakes = map(
        np.array, zip(*betting.draw(doubts, plan, size, rng), strict=True)
    )
    return Steps(is_wrong[places].astype(float), chances, stakes)


@given(seeds)
def test_the_wealth_is_the_product_of_the_bets(seed):
    rng = np.random.default_rng(seed)
    steps = audited(rng.random(30) + 0.01, rng.random(30) < 0.3, Plan(0, 9, 0.5, 0.9), 12, rng)
    wealth, n_left = 1, 20
    for is_wrong, chance, stake in zip(*steps, strict=True):
        wealth *= 1 + stake * (n_left - is_wrong / chance)
        n_left -= is_wrong
    assert steps.log_wealth(20)[-1] == pytest.approx(math.log(wealth))
    assert (steps.log_wealth(21) >= steps.log_wealth(20)).all()


def test_against_the_truth_the_wealth_has_a_mean_of_one():
    doubts, is_wrong = np.array([0.5, 0.1, 0.01, 0.3]), np.array([0.0, 1, 1, 0])
    plan, mean = Plan(0, 3, 0.4, 0.95), 0

    class Scripted:
        def __init__(self, choices):
            self.choices = iter(choices)

        def choice(self, n, p):
            return next(self.choices)

    for choices in itertools.product(range(4), range(3), range(2)):
        steps = audited(doubts, is_wrong, plan, 3, Scripted(choices))
        mean += steps.chances.prod() * math.exp(steps.log_wealth(2)[-1])
    assert mean == pytest.approx(1)


@pytest.mark.parametrize("errors_hide", [False, True])
def test_the_true_count_is_seldom_ruled_out_whatever_the_doubts(errors_hide):
    rng = np.random.default_rng(0)
    doubts = np.sort(rng.beta(0.3, 6, 300)) + 0.004
    is_wrong = np.arange(300) < 20 if errors_hide else np.arange(300) >= 280
    runs = [audited(doubts, is_wrong, Plan(0, 1, 0.6, 0.8), 150, rng) for _ in range(200)]
    assert np.mean([steps.rule_out(20) for steps in runs]) <= 0.06
    assert np.mean([steps.rule_out(60) for steps in runs]) > 0.9


def test_a_plan_is_about_as_long_as_it_says():
    rng = np.random.default_rng(0)
    doubts = betting.corrected(rng.beta(0.2, 12, 2000), np.zeros(0), 0)
    plan = betting.plan(doubts, budget=100)
    assert plan.n_outright < 50 < plan.n_draws < 300
    wins = []
    for _ in range(30):
        steps = audited(doubts, rng.random(2000) < doubts, plan, 2 * plan.n_draws, rng)
        wins.append(steps.rule_out(101 + steps.is_wrong.sum()))
    assert np.mean(wins) > 0.8
    assert betting.plan(np.full(200, 0.9), budget=10).n_labels in range(150, 191)


@pytest.mark.parametrize(("n_rows", "is_safe"), [(0, False), (58, False), (59, True)])
def test_95_percent_takes_59_rows_with_no_error(n_rows, is_safe):
    lowest = lowest_safe_confidence(np.full(n_rows, 0.99), np.zeros(n_rows, bool), 0.95)
    assert lowest == (0.99 if is_safe else math.inf)


@given(seeds)
def test_the_rows_above_a_threshold_pass_the_binomial_test(seed):
    rng = np.random.default_rng(seed)
    confidences = rng.beta(8, 0.5, 300).round(2)
    is_wrong = rng.random(300) > confidences
    above = is_wrong[confidences >= lowest_safe_confidence(confidences, is_wrong, 0.9)]
    assert not len(above) or binom.cdf(above.sum(), len(above), 0.1) <= 0.05


@pytest.mark.parametrize("overconfidence", [1, 3, 10])
def test_a_threshold_seldom_fails(overconfidence):
    rng = np.random.default_rng(0)
    confidences = rng.beta(8, 0.5, 20_000)
    risks = np.minimum(overconfidence * (1 - confidences) + 0.004 * overconfidence, 1)
    n_failed = 0
    for _ in range(300):
        rows = rng.integers(20_000, size=250)
        lowest = lowest_safe_confidence(confidences[rows], rng.random(250) < risks[rows], 0.95)
        n_failed += lowest < math.inf and risks[confidences >= lowest].mean() > 0.05
    assert n_failed <= 15


def test_the_interval_for_a_share_holds_under_a_biased_model():
    rng = np.random.default_rng(0)
    chances = rng.beta(0.2, 1.3, 5000)
    labels, outputs = (rng.random(5000) < chances)[:, None], (chances**2)[:, None]
    n_held = 0
    for _ in range(500):
        rows = rng.choice(5000, 80, replace=False)
        residuals = labels[rows] - outputs[rows]
        found = mean_interval(outputs, residuals, SampleWeights(np.full(80, 1 / 80)), 5000, True)
        assert found.estimate == pytest.approx(outputs.mean() + residuals.mean())
        n_held += found.low[0] <= labels.mean() <= found.high[0]
    assert n_held >= 0.93 * 500


def test_alpha_is_krippendorffs():
    units = [list("aab"), list("bb"), list("ac"), list("ccc"), list("aa")] * 4
    labels = list(itertools.chain(*units))
    observed = (
        sum(a != b for unit in units for a, b in itertools.permutations(unit, 2) if len(unit) == 2)
        + sum(
            a != b for unit in units for a, b in itertools.permutations(unit, 2) if len(unit) == 3
        )
        / 2
    )
    expected = sum(a != b for a, b in itertools.permutations(labels, 2)) / (len(labels) - 1)
    found = krippendorff_alpha(units, ClassLabel())
    assert found.estimate == pytest.approx(1 - observed / expected)
    assert found.low < found.estimate < found.high


def test_alpha_with_no_disagreement_or_with_numbers():
    assert krippendorff_alpha([list("aa"), list("bb")] * 5, ClassLabel()).low < 0.7
    assert krippendorff_alpha([list("aa")] * 5, ClassLabel()) is None
    near = [[str(n), str(n + 1)] for n in range(0, 100, 5)]
    assert krippendorff_alpha(near, NumericLabel()).estimate > 0.99
