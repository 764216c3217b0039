"""CoreLog's second-order form and shortlist, and what MOCU skips."""

import numpy as np
import pytest
import torch
from formulas import Table, gains, random_votes
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import modal_bemps as mb
from modal_bemps.scoring import gain, rules
from modal_bemps.scoring.gain import gain_scores

CPU = torch.device("cpu")
X, y = load_digits(return_X_y=True)


@pytest.fixture
def always_shortlist(monkeypatch):
    monkeypatch.setattr(gain, "MAX_EXACT_WORK", 0)
    monkeypatch.setattr(
        "modal_bemps.strategies.bemps.shortlist_size", lambda n_picks, R: 2 * n_picks + 50
    )


@given(st.integers(0, 10_000), st.integers(2, 12), st.integers(2, 4))
def test_the_second_order_form_is_corelog_where_members_nearly_agree(seed, members, classes):
    votes = random_votes(4, members, classes, spread=0.01, seed=seed)
    P, expected = torch.from_numpy(votes), gains("log", votes)
    tolerance = {"rel": 0.02, "abs": 1e-14}
    assert rules.second_order_log_gain(P, P).numpy() == pytest.approx(expected, **tolerance)
    scores = gain_scores(rules.second_order_log_gain, P, P, CPU).numpy()
    assert scores == pytest.approx(expected.mean(1), **tolerance)


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(30, random_state=0),
        mb.ClassifierCommittee(LogisticRegression(), random_state=0),
    ],
    ids=["hard votes", "soft votes"],
)
def test_the_shortlist_holds_the_best_rows_and_their_exact_scores(model, always_shortlist):
    model.fit(X[:60] / 16, y[:60])
    options = {"random_state": 0, "return_scores": True}
    pool = X[60:760] / 16
    rows, scores = mb.bemps_corelog(model, pool, 700, exact=True, diversify=False, **options)
    assert mb.bemps_corelog(model, pool, 1, **options)[0] == rows[0]
    assert mb.bemps_corelog(model, pool, 5, diversify=False, **options)[1] == pytest.approx(
        scores[:5]
    )
    batch, batch_scores = mb.bemps_corelog(model, pool, 10, **options)
    assert batch_scores == pytest.approx(scores[np.isin(rows, batch)], rel=1e-4)


def test_a_shortlist_that_fills_its_budget_is_still_scored_exactly(monkeypatch):
    monkeypatch.setattr(gain, "MAX_EXACT_WORK", 0)
    monkeypatch.setattr(gain, "SHORTLIST_WORK", 60 * 300 * 8**2)
    table = Table(random_votes(300, classes=8))
    expected = mb.expected_gain(table.votes, "log")
    rows, scores = mb.bemps_corelog(table, table.pool, return_scores=True)
    assert rows == expected.argmax()
    assert scores == pytest.approx(expected.max(), rel=1e-5)


def test_past_its_budget_the_shortlist_is_scored_at_fewer_rows(always_shortlist, monkeypatch):
    monkeypatch.setattr(gain, "SHORTLIST_WORK", 100_000)
    table = Table(random_votes(300, classes=8))
    rows, scores = mb.bemps_corelog(table, table.pool, 20, return_scores=True)
    assert scores == pytest.approx(mb.expected_gain(table.votes, "log")[rows], rel=0.1)


def test_expected_gain_stays_exact(always_shortlist):
    votes = random_votes(6, spread=3)
    assert mb.expected_gain(votes, "log") == pytest.approx(gains("log", votes).mean(1), rel=1e-4)


@pytest.mark.parametrize("name", ["mocu", "wmocu"])
@given(st.integers(0, 10_000), st.sampled_from([0.1, 0.5, 3]))
def test_skipping_classes_that_cannot_win_changes_no_gain(name, seed, spread):
    votes = random_votes(5, members=3, classes=9, spread=spread, seed=seed)
    rule = rules.mocu_gain if name == "mocu" else rules.weighted_mocu_gain
    P = torch.from_numpy(votes)
    assert rule(P, P).numpy() == pytest.approx(gains(name, votes), abs=1e-6)
