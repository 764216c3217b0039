from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from joblib import parallel_config
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.naive_bayes import CategoricalNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.random_projection import GaussianRandomProjection
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks
from skorch import NeuralNetClassifier
from xgboost import XGBClassifier

from modal_bemps import ActiveLearner, ClassifierCommittee
from modal_bemps.committees import splits

X, y = load_iris(return_X_y=True)


class Recorder(KNeighborsClassifier):
    def fit(self, X, y):
        self.rows_ = np.asarray(X)[:, 0].astype(int).tolist()
        return super().fit(X, y)


def training_rows(n_rows, labels=None, **options):
    labels = np.arange(n_rows) % 3 if labels is None else labels
    committee = ClassifierCommittee(Recorder(1), **{"random_state": 0} | options)
    return [m.rows_ for m in committee.fit(np.arange(n_rows)[:, None], labels).members_]


@parametrize_with_checks(
    [ClassifierCommittee(LogisticRegression(), n_members=3)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "Repeated rows get other random splits."
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_dynamic_gives_each_member_its_own_three_quarters():
    rows = training_rows(120)
    assert [len(set(share)) for share in rows] == [90] * 5
    assert len(set(map(frozenset, rows))) == 5


@pytest.mark.parametrize("seed", [0, None])
def test_constant_keeps_a_rows_side_as_labels_arrive(seed):
    early, late = (
        set().union(*training_rows(n, validation="constant", n_members=40, random_state=seed))
        for n in (100, 200)
    )
    assert early == {row for row in late if row < 100}
    assert 130 < len(late) < 170


def test_none_and_fixed_resample_all_labelled_rows_and_no_others():
    extra = np.arange(500, 510)[:, None], np.arange(10) % 3
    for options in ({"validation": "none"}, {"validation": "fixed", "validation_data": extra}):
        rows = training_rows(30, n_members=20, **options)
        assert set().union(*rows) == set(range(30))
        assert len(set(map(frozenset, rows))) == 20


@pytest.mark.parametrize("validation", ["dynamic", "constant", "none"])
@given(seed=st.integers(0, 999))
def test_a_lone_example_always_trains(validation, seed):
    labels = [0] * 9 + [1] * 4 + [2]
    rows = training_rows(14, labels, validation=validation, random_state=seed)
    assert all(13 in share for share in rows)


@given(labels=st.lists(st.integers(0, 5), min_size=1, max_size=60), seed=st.integers(0, 999))
def test_a_dynamic_split_is_a_stratified_partition(labels, seed):
    labels = np.array(labels)
    training, held = splits.dynamic_split(labels, np.random.default_rng(seed))
    assert sorted([*training, *held]) == list(range(len(labels)))
    assert set(labels[training]) == set(labels)
    assert len(held) == min(round(len(labels) / 4), len(labels) - len(set(labels)))


def test_nested_seeds_differ_between_members_and_repeat_between_fits():
    model = make_pipeline(GaussianRandomProjection(2, random_state=1), DecisionTreeClassifier())
    committee = ClassifierCommittee(model, random_state=np.random.RandomState(0))
    first = committee.fit(X, y).vote_proba(X)
    assert len({step.random_state for member in committee.members_ for step in member}) == 10
    np.testing.assert_array_equal(committee.fit(X[::2], y[::2]).fit(X, y).vote_proba(X), first)
    np.testing.assert_array_equal(committee.set_params(n_jobs=2).fit(X, y).vote_proba(X), first)


def test_declared_classes_get_aligned_columns():
    committee = ClassifierCommittee(LinearSVC(), classes=range(77), random_state=0)
    votes = committee.fit(X, np.array([70, 3, 41])[y]).vote_proba(X)
    assert votes.shape == (150, 5, 77)
    assert np.flatnonzero(votes.sum((0, 1))).tolist() == [3, 41, 70]
    assert committee.predict(X[[0, 50, 100]]).tolist() == [70, 3, 41]


def test_class_weight_sees_the_real_labels():
    model = LogisticRegression(class_weight={"a": 1, "b": 1e-9, "c": 1})
    committee = ClassifierCommittee(model, random_state=0).fit(X, np.array(list("abc"))[y])
    assert "b" not in committee.predict(X)


@pytest.mark.parametrize("n_seen", [2, 3])
@pytest.mark.parametrize(
    "options", [{}, {"num_class": 3}, {"num_class": 3, "objective": "multi:softprob"}]
)
@pytest.mark.parametrize("wrap", [lambda model: model, make_pipeline])
def test_xgboost_takes_any_labels_and_fewer_classes_than_it_was_set_up_for(n_seen, options, wrap):
    model = wrap(XGBClassifier(n_estimators=3, n_jobs=1, **options))
    labels = np.array(["yes", "no", "maybe"])[y[: 50 * n_seen]]
    committee = ClassifierCommittee(model, n_members=2, classes=["maybe", "no", "yes"])
    committee.fit(X[: 50 * n_seen], labels)
    assert committee.predict(X[[0, 50]]).tolist() == ["yes", "no"]
    np.testing.assert_allclose(committee.vote_proba(X).sum(-1), 1, atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda model: model, make_pipeline])
def test_five_neighbours_on_five_labels(wrap):
    rows = [0, 1, 2, 100, 101]
    committee = ClassifierCommittee(wrap(KNeighborsClassifier(5)), random_state=0)
    assert committee.fit(X[rows], y[rows]).predict(X[[3, 102]]).tolist() == [0, 2]


def test_an_estimator_that_needs_more_rows_learns_how_many_it_got():
    committee = ClassifierCommittee(GridSearchCV(LinearSVC(), {"C": [1]}))
    with pytest.raises(ValueError, match="given 3 of the labelled rows, 1 of them"):
        committee.fit(X[[0, 1, 50, 51]], y[[0, 1, 50, 51]])


@pytest.mark.parametrize("backend", ["multiprocessing", "threading"])
def test_every_joblib_back_end_trains_the_same_members(backend):
    committee = ClassifierCommittee(DecisionTreeClassifier(), random_state=0)
    serial = committee.fit(X, y).vote_proba(X)
    with parallel_config(backend, n_jobs=2):
        np.testing.assert_array_equal(committee.fit(X, y).vote_proba(X), serial)


def test_model_selection_on_raw_text(reviews):
    committee = ClassifierCommittee(
        make_pipeline(TfidfVectorizer(), LogisticRegression()), random_state=0
    )
    assert cross_val_score(committee, *reviews, cv=3, scoring="roc_auc").mean() > 0.6
    search = GridSearchCV(committee, {"estimator__logisticregression__C": [1e-9, 10]}, cv=2)
    assert search.fit(*reviews).best_params_ == {"estimator__logisticregression__C": 10}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_members": 0}, "n_members"),
        ({"validation": "static"}, "'dynamic', 'constant', 'none', 'fixed'"),
        ({"validation": "fixed"}, "needs validation_data"),
        ({"validation_data": (X, y)}, "only when validation='fixed'"),
        ({"classes": [0, 1]}, "label 2 at position 100"),
        ({"classes": ["0", "1"]}, "Mixed label types"),
        ({"n_dropout": 3}, "needs a skorch net"),
        ({"estimator": LinearRegression()}, "scikit-learn classifier"),
        ({"estimator": LogisticRegression}, "an instance"),
        ({"estimator": LogisticRegression(C=-1)}, "'C' parameter"),
    ],
)
def test_a_failed_fit_names_the_cause_and_changes_nothing(options, message):
    committee = ClassifierCommittee(KNeighborsClassifier()).fit(X[:100], y[:100])
    before = committee.vote_proba(X)
    fresh = clone(committee)
    for each in (committee, fresh):
        vars(each).update(options)
        with pytest.raises((TypeError, ValueError), match=message):
            each.fit(X, y)
    np.testing.assert_array_equal(committee.vote_proba(X), before)
    with pytest.raises(NotFittedError):
        fresh.vote_proba(X)


@pytest.mark.parametrize("validation", ["dynamic", "constant", "none"])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), ({}, "must be a string or a")])
def test_a_bad_row_is_refused_whether_or_not_a_member_trains_on_it(validation, value, message):
    rows = X.astype(object)
    rows[0, 0] = value
    for seed in range(40):
        options = {"n_members": 2, "validation": validation, "random_state": seed}
        with pytest.raises((TypeError, ValueError), match=message):
            ClassifierCommittee(KNeighborsClassifier(), **options).fit(rows, y)


def test_a_net_refuses_a_bad_row_that_it_only_validates_on():
    module = partial(torch.nn.Linear, 4, 3)
    net = NeuralNetClassifier(module, criterion=torch.nn.CrossEntropyLoss, max_epochs=1)
    rows = X.astype(np.float32)
    rows[0, 0] = np.nan
    for seed in range(10):
        with pytest.raises(ValueError, match="loss is nan"):
            ClassifierCommittee(net, n_members=1, random_state=seed).fit(rows, y)


def test_a_learner_stores_no_bad_row_that_would_fail_its_later_fits():
    for seed in range(20):
        committee = ClassifierCommittee(KNeighborsClassifier(), n_members=1, random_state=seed)
        learner = ActiveLearner(committee, X_training=X[::5], y_training=y[::5])
        with pytest.raises(ValueError, match="NaN"):
            learner.teach(np.full((1, 4), np.nan), [0])
        assert len(learner.y_training) == 30


@pytest.mark.parametrize(
    "estimator", [make_pipeline(OneHotEncoder(), LogisticRegression()), CategoricalNB()]
)
def test_a_category_that_only_held_out_rows_have_is_no_bad_row(estimator):
    rows = np.array([[0], [1]] * 10 + [[2]])
    labels = np.arange(21) % 2
    n_unaware = 0
    for seed in range(20):
        committee = ClassifierCommittee(estimator, n_members=1, random_state=seed).fit(rows, labels)
        assert committee.predict(rows[:2]).tolist() == [0, 1]
        try:
            committee.predict(rows[-1:])
        except (ValueError, IndexError):
            n_unaware += 1
    assert 0 < n_unaware < 20
