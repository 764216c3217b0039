"""A number per row."""

from functools import cache

import modAL.models
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from modAL.disagreement import max_std_sampling
from sklearn import ensemble
from sklearn.datasets import make_friedman1
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from skorch import NeuralNetRegressor

import modal_bemps as mb
from modal_bemps.cli.main import main
from modal_bemps.experiments import Dataset, read_results, run_experiment, write_report
from modal_bemps.scoring.squared_error import number_scores, number_vectors
from modal_bemps.strategies.table import STRATEGIES, strategy_named

X, y = make_friedman1(300, 5, noise=1, random_state=0)
X = X.astype(np.float32)


def process():
    return GaussianProcessRegressor(RBF() + WhiteKernel(0.05), normalize_y=True, optimizer=None)


def net():
    return NeuralNetRegressor(lambda: torch.nn.Linear(5, 1), lr=0.2, max_epochs=40, verbose=0)


MODELS = {
    "few-shot": mb.FewShotRegressor,
    "committee": lambda: mb.RegressorCommittee(Ridge(), random_state=0),
    "neighbours": lambda: mb.RegressorCommittee(KNeighborsRegressor(), random_state=0),
    "skorch": lambda: mb.RegressorCommittee(net().set_params(train_split=None), n_members=3),
    "forest": lambda: ensemble.RandomForestRegressor(30, random_state=0),
    "bagging": lambda: ensemble.BaggingRegressor(Ridge(), max_features=4, random_state=0),
    "voting": lambda: ensemble.VotingRegressor([("a", Ridge()), ("b", KNeighborsRegressor(3))]),
    "process": process,
    "pipeline": lambda: make_pipeline(StandardScaler(), ensemble.ExtraTreesRegressor(9)),
}


@cache
def fitted(kind):
    return MODELS[kind]().fit(X[:60], y[:60])


@parametrize_with_checks(
    [mb.FewShotRegressor(), mb.RegressorCommittee(Ridge(), n_members=3)],
    expected_failed_checks=lambda estimator: {
        f"check_sample_weight_equivalence_on_{kind}_data": "Repeated rows get other samples."
        for kind in ("dense", "sparse")
        if isinstance(estimator, mb.RegressorCommittee)
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.modal
@pytest.mark.parametrize("kind", MODELS)
def test_a_loop_from_no_labels(kind):
    learner, free = mb.ActiveLearner(MODELS[kind](), mb.bemps_coremse), np.arange(200)
    for size in (4, 1, 25, 30):
        positions, rows, scores = learner.query(X[free], n_instances=size, return_metrics=True)
        assert len(set(positions)) == size
        assert scores[0] > 0
        learner.teach(rows, y[free[positions]])
        free = np.delete(free, positions)
    assert learner.score(X[200:], y[200:]) > 0.35
    stock = modAL.models.ActiveLearner(learner.estimator, mb.bemps_coremse)
    assert len(set(stock.query(X, n_instances=2)[0])) == 2


@given(st.integers(0, 1000), st.floats(0, 3))
def test_the_gain_is_the_formulas(seed, noise):
    rng = np.random.default_rng(seed)
    P, R = rng.normal(size=(6, 4)), rng.normal(size=(5, 4))
    expected = [[np.cov(p, r)[0, 1] ** 2 / (p.var(ddof=1) + noise) for r in R] for p in P]
    P, R = torch.from_numpy(P), torch.from_numpy(R)
    np.testing.assert_allclose(number_vectors(P, R, noise), expected, atol=1e-12)
    np.testing.assert_allclose(number_scores(P, R, noise), np.mean(expected, 1), atol=1e-12)


def test_a_gaussian_processs_score_is_the_fall_in_variance_that_a_refit_shows():
    def variance(rows):
        model = process().set_params(normalize_y=False).fit(X[rows], y[rows])
        return model, np.square(model.predict(X[20:30], return_std=True)[1]).mean()

    model, before = variance(list(range(20)))
    positions, scores = mb.bemps_coremse(model, X[20:30], 10, return_scores=True)
    np.testing.assert_allclose(
        scores, [before - variance([*range(20), 20 + n])[1] for n in positions]
    )


def test_a_forests_noise_is_its_out_of_bag_error_less_its_variance():
    forest = ensemble.RandomForestRegressor(60, min_samples_leaf=8, oob_score=True, random_state=0)
    learner = mb.ActiveLearner(forest, X_training=X[:60], y_training=y[:60])
    known, P = (np.array([t.predict(rows) for t in forest]).T for rows in (X[:60], X[60:70]))
    noise = np.square(forest.oob_prediction_ - y[:60]).mean() - known.var(1, ddof=1).mean()
    expected = (np.cov(P) ** 2).mean(1) / (P.var(1, ddof=1) + noise)
    positions, scores = mb.bemps_coremse(learner, X[60:70], 10, return_scores=True)
    np.testing.assert_allclose(scores, expected[positions])


@pytest.mark.parametrize("kind", ["few-shot", "committee"])
def test_the_spread_covers_new_labels(kind):
    mean, spread = fitted(kind).predict(X[60:], return_std=True)
    assert 0.85 < (np.abs(y[60:] - mean) < 2 * spread).mean() < 1
    np.testing.assert_allclose(fitted(kind).vote(X[60:]).mean(1), mean)


def test_units_do_not_matter():
    shifted = mb.FewShotRegressor().fit(X[:60], 1e9 + 1e-3 * y[:60]).predict(X)
    np.testing.assert_allclose((shifted - 1e9) * 1e3, fitted("few-shot").predict(X), atol=0.01)
    assert mb.FewShotRegressor().fit(X[:3], [7, 7, 7]).predict(X[:5]).tolist() == pytest.approx(
        [7] * 5
    )


def test_texts_are_scored_and_the_model_saves(reviews, tmp_path):
    texts, stars = reviews[0][:200], np.where(np.array(reviews[1][:200]) == "positive", 4.5, 1.5)
    model = mb.FewShotRegressor(unlabelled=texts).fit(texts[:80], stars[:80])
    assert np.corrcoef(model.predict(texts[80:]), stars[80:])[0, 1] > 0.5
    model.save(tmp_path)
    loaded = mb.FewShotRegressor.load(tmp_path)
    np.testing.assert_allclose(loaded.predict(texts, True), model.predict(texts, True), atol=1e-4)


@pytest.mark.parametrize("name", sorted(set(STRATEGIES) - {"coremse", "random", "alps"}))
def test_a_strategy_that_needs_classes_says_so(name):
    with pytest.raises(TypeError, match=r"needs classes.*Use bemps_coremse"):
        strategy_named(name)(fitted("forest"), X)


def test_a_model_that_cannot_serve_says_so():
    with pytest.raises(TypeError, match="RegressorCommittee"):
        mb.bemps_coremse(Ridge().fit(X, y), X)
    with pytest.raises(TypeError, match="regressor"):
        mb.RegressorCommittee(LogisticRegression()).fit(X, y)
    with pytest.raises(ValueError, match="several numbers per row"):
        mb.bemps_coremse(ensemble.ExtraTreesRegressor(2).fit(X, X[:, :2]), X)


@pytest.mark.parametrize("model", [process(), GridSearchCV(process(), {"alpha": [0.1]}, cv=2)])
def test_a_regressor_needs_no_strategy_named(model):
    learner = mb.ActiveLearner(model)
    positions, rows = learner.query(X, n_instances=8)
    learner.teach(rows, y[positions])
    assert learner.query(X)[0] == mb.bemps_coremse(learner, X)


@pytest.mark.parametrize("bad", [np.nan, np.inf, None, "3", pd.NA])
@pytest.mark.parametrize("kind", ["few-shot", "committee", "forest"])
def test_a_bad_number_is_named_with_its_position(kind, bad):
    learner = mb.ActiveLearner(MODELS[kind](), X_training=X[:9], y_training=y[:9])
    with pytest.raises(ValueError, match="position 2 holds"):
        learner.teach(X[:3], [1, 2.5, bad])
    assert len(learner.y_training) == 9


@pytest.mark.modal
@pytest.mark.filterwarnings("error::sklearn.exceptions.DataConversionWarning")
def test_modals_own_regression_loops():
    def learner(rows):
        return mb.ActiveLearner(process(), max_std_sampling, X[rows], y[rows].reshape(-1, 1))

    committee = modAL.models.CommitteeRegressor([learner(slice(5)), learner(slice(5, 10))])
    for model in (learner(slice(5)), committee):
        position, _ = model.query(X)
        model.teach(X[position].reshape(1, -1), y[position].reshape(1, -1))
        assert model.predict(X, return_std=True)[1].shape == (300,)
    committee.query_strategy = mb.bemps_coremse
    assert len(set(committee.query(X, n_instances=3)[0])) == 3


def test_an_experiment_reports_rmse_and_correlation(tmp_path):
    data = {"curve": Dataset(X[:100], y[:100], X[100:], y[100:])}
    protocol = {"seeds": [0, 1], "n_start": 10, "batch_size": 5, "n_rounds": 1}
    results = run_experiment(tmp_path, data, process(), ["coremse", "random"], **protocol)
    predicted = process().fit(X[:100], y[:100]).predict(X[100:])
    assert results.rmse[0] == pytest.approx(np.sqrt(np.square(predicted - y[100:]).mean()))
    assert results.correlation[0] == pytest.approx(np.corrcoef(predicted, y[100:])[0, 1])
    assert "RMSE" in write_report(tmp_path).read_text()


def test_the_command_reads_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{'good ' * n}row {at};{n},5" for at, n in enumerate([1, 2, 3, 4] * 10)]
    (tmp_path / "stars.csv").write_text("\n".join(["text;label", *rows]))
    options = "--numeric --with-encoders words --start 8 --batch-size 4 --rounds 1 --seeds 0"
    assert main(["experiment", "runs", "--file", "stars.csv", *options.split()]) == 0
    assert read_results("runs").correlation.min() > 0.5
