"""Guesses are a start that people's labels correct."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.metrics import f1_score, root_mean_squared_error
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler

from modal_bemps import ActiveLearner, FewShotCommittee, FewShotRegressor, bemps_coremse
from modal_bemps.fewshot import pool_guesses
from modal_bemps.strategies.table import STRATEGIES

CLASSES = np.array(["a", "b", "c"])
N_POOL = 600
NUMBERS, CODES = make_classification(
    1000, 8, n_informative=6, n_classes=3, class_sep=0.9, flip_y=0.1, random_state=0
)
FEATURES = pd.DataFrame(NUMBERS).add_prefix("x")
Y = CLASSES[CODES]
POOL, TEST = slice(N_POOL), slice(N_POOL, None)


def noisy(right, seed=0, codes=CODES):
    rng = np.random.default_rng(seed)
    wrong = (codes + rng.integers(1, 3, len(codes))) % 3
    return CLASSES[np.where(rng.random(len(codes)) < right, codes, wrong)].astype(object)


def fitted(n_labels, rows=None, **guesses):
    X = FEATURES.assign(**guesses)
    rows = np.arange(n_labels) if rows is None else rows
    model = FewShotCommittee(classes=CLASSES, unlabelled=X[POOL], weak_label_columns=list(guesses))
    return model.fit(X.iloc[rows], Y[rows]), X[TEST]


def accuracy(n_labels, **guesses):
    model, X = fitted(n_labels, **guesses)
    return model.score(X, Y[TEST])


def test_before_any_label_the_guesses_are_followed():
    model, X = fitted(0, llm=noisy(0.85))
    assert (model.predict(X) == X.llm).mean() > 0.9
    assert 0.65 < model.predict_proba(X).max(1).mean() < 0.9


def test_without_a_pool_or_a_fit_they_are_followed_too():
    X = FEATURES.assign(llm=noisy(0.85))[:20]
    model = FewShotCommittee(classes=CLASSES, weak_label_columns=["llm"])
    assert model.predict(X).tolist() == X.llm.tolist()


@pytest.mark.parametrize("n_labels", [0, 30, 150])
def test_the_model_is_as_good_as_the_better_of_its_parts(n_labels):
    guesses = noisy(0.8)
    best = max((guesses[TEST] == Y[TEST]).mean(), accuracy(n_labels))
    assert accuracy(n_labels, llm=guesses) > best - 0.02


def test_rows_without_a_guess_gain_from_the_pools():
    model, X = fitted(20, llm=noisy(0.85))
    blank = model.predict_proba(X.assign(llm=None))
    np.testing.assert_array_equal(model.predict_proba(X.drop(columns="llm")), blank)
    assert model.score(X.drop(columns="llm"), Y[TEST]) > accuracy(20) + 0.1


def test_confused_classes_are_learned():
    swapped = noisy(0.95, codes=np.array([1, 0, 2])[CODES])
    assert accuracy(0, llm=swapped) < 0.4
    assert accuracy(150, llm=swapped) > 0.85


def test_a_random_column_costs_little_alone_or_beside_a_good_one():
    good, random = noisy(0.85), noisy(1 / 3, seed=1)
    assert accuracy(100, llm=random) > accuracy(100) - 0.02
    assert accuracy(100, llm=good, other=random) > accuracy(100, llm=good) - 0.02


def test_columns_with_blanks_fill_in_for_each_other():
    guesses = noisy(0.9)
    is_even = np.arange(len(Y)) % 2 == 0
    columns = {"even": np.where(is_even, guesses, None), "odd": np.where(is_even, "?", guesses)}
    assert accuracy(0, **columns) > 0.85


def test_labels_of_one_class_dont_spread_it():
    model, X = fitted(0, rows=np.flatnonzero(Y == "a")[:25], llm=noisy(0.85))
    assert model.score(X, Y[TEST]) > 0.8


def test_a_rows_smoothed_guess_is_what_a_regression_without_it_gives():
    X = FEATURES.assign(llm=noisy(0.8))[:40]
    model = FewShotCommittee(classes=CLASSES, unlabelled=X, weak_label_columns=["llm"]).fit([], [])
    smoother = model.state_.posterior.weak_labels.smoother
    K = smoother.inducing.kernel(smoother.inducing, smoother.view_weights).numpy()
    # The coefficients are (K + noise)^-1 targets, which gives back the noise and the targets.
    posterior, rows = model.posterior(X)
    order = posterior.at(rows).features.kernel(smoother.inducing, smoother.view_weights).argmax(0)
    targets = (X.llm.to_numpy()[order, None] == CLASSES).astype(float)
    targets -= targets.mean(0)
    coefficients = smoother.coefficients[:, 0].numpy()
    noise = np.median((targets - K @ coefficients) / coefficients)
    for row in range(len(K)):
        rest = np.arange(len(K)) != row
        weights = np.linalg.solve(K[rest][:, rest] + noise * np.eye(len(K) - 1), targets[rest])
        np.testing.assert_allclose(smoother.left_out[row, 0], K[row, rest] @ weights, atol=0.01)


def test_the_outputs_are_the_weighted_sum_of_the_evidence():
    model, X = fitted(40, first=noisy(0.8), second=noisy(0.7, seed=1))
    posterior, rows = model.posterior(X[:5])
    points = posterior.at(rows)
    alone = posterior.readout(points.features, points.kernel)
    smoothed = posterior.weak_labels.evidence(alone, points.features, rows).smoothed
    weights = posterior.weak_labels.weights.with_guesses
    for row in range(5):
        logits = weights.bias + weights.model_weight * alone[row]
        for column, name in enumerate(["first", "second"]):
            guess = CLASSES.tolist().index(X[name].iloc[row])
            logits[guess] += weights.guess_weights[column, guess]
            logits += weights.confusions[column, guess]
            logits += weights.smoothed_weights[column] * smoothed[row, column]
        np.testing.assert_allclose(model.predict_proba(X[:5])[row], torch.softmax(logits, 0))


def test_coremse_spends_labels_where_guesses_are_missing_and_reads_the_pool_once(monkeypatch):
    guesses = np.where(NUMBERS[:, 0] > 0, None, noisy(0.97, seed=5))
    X = FEATURES.assign(llm=guesses)[POOL]
    calls, fit_smoother = [], pool_guesses._fit_smoother
    monkeypatch.setattr(
        pool_guesses, "_fit_smoother", lambda *a: calls.append(a) or fit_smoother(*a)
    )
    model = FewShotCommittee(classes=CLASSES, unlabelled=X, weak_label_columns=["llm"])
    learner, left = ActiveLearner(model), np.arange(N_POOL)
    for _ in range(3):
        picks, batch = learner.query(X.iloc[left], n_instances=20)
        learner.teach(batch, Y[left[picks]])
        left = np.delete(left, picks)
    assert learner.X_training.llm.isna().mean() > X.llm.isna().mean() + 0.2
    assert len(calls) == 1


def test_several_labels():
    truth = (NUMBERS[:, :4] + np.random.default_rng(0).normal(size=(1000, 4)) > 1).astype(int)
    guessed = truth ^ (np.random.default_rng(1).random(truth.shape) < 0.08)
    names = np.array(list("wxyz"))
    X = FEATURES.assign(llm=[list(names[row == 1]) for row in guessed])
    model = FewShotCommittee(classes=names, unlabelled=X[POOL], weak_label_columns=["llm"])
    assert (model.fit(X[:0], truth[:0]).predict(X[TEST]) == guessed[TEST]).mean() > 0.99

    def f1(predicted):
        return f1_score(truth[TEST], predicted, average="micro")

    assert f1(model.fit(X[:100], truth[:100]).predict(X[TEST])) > f1(guessed[TEST])


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (20, 50), (0.05, -3)])
def test_numbers_in_any_unit(scale, offset):
    rng = np.random.default_rng(0)
    y = NUMBERS[:, 0] + 2 * rng.normal(size=1000)
    guesses = offset + scale * (y + 0.7 * rng.normal(size=1000))
    X = FEATURES.assign(llm=guesses)
    model = FewShotRegressor(unlabelled=X[POOL], weak_label_columns="llm")
    np.testing.assert_allclose(model.predict(X[TEST]), guesses[TEST], atol=1e-6)
    assert len(bemps_coremse(model, X[POOL], 5)) == 5

    model.fit(X[:60], y[:60])
    for rows, limit in ((X[TEST], 0.8), (X[TEST].assign(llm=np.nan), 2.3)):
        mean, spread = model.predict(rows, return_std=True)
        error = root_mean_squared_error(y[TEST], mean)
        assert error < limit
        assert spread.mean() == pytest.approx(error, rel=0.3)
    wild = model.predict(X[TEST].assign(llm=1e9))
    assert wild.max() < 50


@pytest.fixture(scope="module")
def texts(reviews, minilm):
    table = pd.DataFrame({"Text": reviews[0], "label": reviews[1]})[:240]
    is_flipped = np.random.default_rng(0).random(len(table)) < 0.1
    other = table.label.map({"positive": "Negative.", "negative": "POSITIVE"})
    X = table[["Text"]].assign(llm=other.where(is_flipped, table.label), n=np.arange(240) % 7)
    model = FewShotCommittee(
        [minilm, "words"], classes=["negative", "positive"], unlabelled=X[:200]
    )
    model.set_params(weak_label_columns=["llm"], random_state=0)
    return model.fit(X[:30], table.label[:30]), X, table.label


def test_a_saved_model_predicts_as_it_did(texts, tmp_path):
    model, X, y = texts
    assert model.score(X[200:], y[200:]) > 0.8
    model.save(tmp_path / "model")
    for copy in (FewShotCommittee.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for rows in (X, X.drop(columns="llm")):
            np.testing.assert_allclose(
                copy.predict_proba(rows), model.predict_proba(rows), atol=1e-5
            )
        assert list(copy.weak_label_columns) == ["llm"]


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_takes_a_table(texts, name, monkeypatch, minilm):
    model, X, y = texts
    monkeypatch.setenv("MODAL_BEMPS_FIRST_ROWS", "100")
    learner = ActiveLearner(clone(model), STRATEGIES[name].function, X[:10], y[:10])
    options = {"model": "distilbert/distilbert-base-uncased"} if name == "alps" else {}
    picks, batch = learner.query(X[10:].iloc[: 12 if options else None], n_instances=4, **options)
    assert batch.equals(X[10:].iloc[picks])
    assert len(set(picks)) == 4


def test_cross_validation_with_numbered_labels_still_reads_the_guesses():
    X = FEATURES.assign(llm=noisy(0.9))[:150]
    model = FewShotCommittee(classes=CLASSES, weak_label_columns=["llm"])
    probabilities = cross_val_predict(model, X, Y[:150], cv=3, method="predict_proba")
    assert (probabilities.argmax(1) == CODES[:150]).mean() > 0.85


def test_a_users_transformer_gets_the_other_columns():
    X = FEATURES.assign(llm=noisy(0.9))
    model = FewShotCommittee([StandardScaler()], classes=CLASSES, weak_label_columns=["llm"])
    assert model.fit(X[:60], Y[:60]).score(X[TEST], Y[TEST]) > 0.85


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (FEATURES, "lacks the column 'llm' of weak_label_columns"),
        (NUMBERS, "must be a DataFrame"),
        (pd.DataFrame({"llm": Y}), "only weak labels"),
        (FEATURES.assign(llm=Y, label=Y), "'label' would be read as a feature"),
    ],
)
def test_mistakes_are_named(rows, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        FewShotCommittee(weak_label_columns=["llm"]).fit(rows, Y)


def test_taught_and_predicted_rows_may_lack_or_respell_the_column():
    X = pd.DataFrame({"text": ["red one", "blue one", "red two"], "llm": ["a", "b", "a"]})
    model = FewShotCommittee(["words"], classes=["a", "b"], unlabelled=X, weak_label_columns="llm")
    learner = ActiveLearner(model, X_training=X[:1], y_training=["a"])
    learner.teach(["blue two"], ["b"])
    learner.teach(X[["text"]][2:], ["a"])
    assert learner.X_training.llm.notna().tolist() == [True, False, False]
    shouted = learner.predict_proba(X.rename(columns=str.upper))
    np.testing.assert_array_equal(shouted, learner.predict_proba(X))


def test_a_multi_label_start_outlasts_a_batch_of_single_labels():
    X = pd.DataFrame({"text": ["red one", "blue one", "red two"], "llm": ["a", "b", "a, b"]})
    model = FewShotCommittee(["words"], classes=["a", "b"], unlabelled=X, weak_label_columns="llm")
    learner = ActiveLearner(model.fit(X[:0], np.zeros((0, 2))))
    learner.teach(X[:2], [["a"], ["b"]])
    assert learner.predict(X)[2] == ["a", "b"]
