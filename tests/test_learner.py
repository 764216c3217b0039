"""Our ActiveLearner, with pools, labels and models as people bring them."""

import pickle
import threading
import tracemalloc

import modAL.models
import numpy as np
import pandas as pd
import pytest
import torch
from formulas import Table, random_votes
from modAL.uncertainty import uncertainty_sampling
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import modal_bemps as mb
from modal_bemps import ActiveLearner, ClassifierCommittee

pytestmark = pytest.mark.modal
X, y = make_blobs(80, 6, centers=3, cluster_std=6, random_state=0)
X = X.round()


def committee(model=None, **options):
    model = LogisticRegression(max_iter=1000) if model is None else model
    return ClassifierCommittee(model, random_state=0, **options)


def tfidf(**options):
    return committee(make_pipeline(TfidfVectorizer(), LogisticRegression()), **options)


def plain(rows):
    return rows.toarray().tolist() if sparse.issparse(rows) else np.asarray(rows).tolist()


def two_rounds(estimator, rows, labels, container):
    labels = np.array(labels)
    learner = ActiveLearner(estimator, X_training=container(rows[:24]), y_training=labels[:24])
    picks = []
    for _ in range(2):
        positions, batch = learner.query(container(rows[24:]), n_instances=4)
        assert plain(batch) == [plain(rows)[24 + position] for position in positions]
        learner.teach(batch, labels[24 + positions])
        picks += positions.tolist()
    assert plain(learner.X_training)[24:] == [plain(rows)[24 + position] for position in picks]
    return picks


TEXT_CONTAINERS = {
    "tuple": tuple,
    "objects": lambda rows: np.array(rows, dtype=object),
    "strings": np.array,
    "variable-width strings": lambda rows: np.array(rows, dtype=np.dtypes.StringDType()),
    "pandas strings": lambda rows: pd.array(rows, dtype="string"),
    "index": pd.Index,
    "shuffled index": lambda rows: pd.Series(rows, index=range(len(rows))[::-1]),
    "repeated index": lambda rows: pd.Series(rows, index=[0] * len(rows)),
    "text index": lambda rows: pd.Series(rows, index=rows),
    "dropped picks": lambda rows: pd.Series(["gone", *rows]).drop(0),
}
NUMBER_CONTAINERS = {
    "list": np.ndarray.tolist,
    "list of arrays": list,
    "integers": lambda rows: rows.astype(int),
    "numbered columns": pd.DataFrame,
    "named columns": lambda rows: pd.DataFrame(rows, index=[7] * len(rows)).add_prefix("x"),
    "csr": sparse.csr_matrix,
    "coo": sparse.coo_array,
    "tensor": torch.tensor,
}


@pytest.mark.parametrize("name", TEXT_CONTAINERS)
def test_texts_give_the_same_picks_in_any_container(reviews, name):
    texts, labels = reviews[0][:80], reviews[1][:80]
    expected = two_rounds(tfidf(validation="constant"), texts, labels, list)
    assert (
        two_rounds(tfidf(validation="constant"), texts, labels, TEXT_CONTAINERS[name]) == expected
    )


@pytest.mark.parametrize("name", NUMBER_CONTAINERS)
def test_numbers_give_the_same_picks_in_any_container(name):
    model = committee(RandomForestClassifier(3), validation="constant", n_members=3)
    assert two_rounds(model, X, y, NUMBER_CONTAINERS[name]) == two_rounds(model, X, y, np.array)


def test_two_picks_from_numbered_columns_are_two_rows():
    learner = ActiveLearner(committee(), X_training=X, y_training=y)
    assert learner.query(pd.DataFrame(X[:8]), n_instances=2)[1].shape == (2, 6)


def test_one_long_text_costs_no_extra_memory():
    pool = [f"text {number}" for number in range(100_000)] + ["long " * 10_000]
    learner = ActiveLearner(tfidf(n_members=2), mb.margin_sampling, pool[-40:], [0, 1] * 20)
    tracemalloc.start()
    learner.query_strategy = mb.random_sampling
    learner.teach(learner.query(pool, n_instances=2000)[1], [0, 1] * 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize("bad", [None, np.nan, pd.NA, 7, 2.5])
@pytest.mark.parametrize("container", [list, pd.Series])
def test_what_is_no_text_is_named_by_position(reviews, bad, container):
    learner = ActiveLearner(tfidf(), X_training=reviews[0][:20], y_training=reviews[1][:20])
    rows = container(["fine", "good", bad])
    with pytest.raises(ValueError, match="position 2"):
        learner.query(rows)
    with pytest.raises(ValueError, match="position 2"):
        learner.teach(rows, reviews[1][:3])


@pytest.mark.parametrize(
    ("pool", "message"),
    [("text", "one string"), ([], "empty"), ({"a", "b"}, "rows in order"), (None, "rows in order")],
)
def test_what_is_no_pool(pool, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ActiveLearner(tfidf()).query(pool)


@pytest.mark.parametrize(
    "names", [["no", "yes"], ["007", "10"], [False, True], [5, -2], [1.0, 3.0]]
)
@pytest.mark.parametrize(
    "container", [list, pd.Series, lambda labels: np.array(labels, dtype=object)]
)
def test_labels_come_back_in_kind(names, container):
    labels = [names[code % 2] for code in y]
    learner = ActiveLearner(committee(), X_training=X[:40], y_training=container(labels[:40]))
    learner.teach(X[40:], container(labels[40:]))
    predicted = learner.predict(X).tolist()
    assert set(predicted) == set(names)
    assert type(predicted[0]) is type(names[0])


@pytest.mark.parametrize(
    ("rows", "labels", "message"),
    [
        (X[:2], [0, "1"], "mixed label types"),
        (X[:2], [True, 2], "mixed label types"),
        (X[:2], ["0", "1"], "Mixed label types"),
        (X[:2], [0, None], "missing label.*position 1"),
        (X[:2], pd.Series([0, None], dtype="Int64"), "missing label.*position 1"),
        (X[:2], [0.5, 1], "continuous"),
        (X[:2], [0], "2 rows and 1 labels"),
        (X[:2], np.eye(2), "multi-label"),
        (X[:2], [[0], [0, 1]], "multi-label"),
        (X[:2, :3], [0, 1], r"shape \(3,\)"),
        (X[:1], 0, "list or array of labels"),
    ],
)
def test_a_bad_teach_changes_nothing(rows, labels, message):
    learner = ActiveLearner(committee(), X_training=X[:30], y_training=y[:30])
    before = learner.predict_proba(X)
    with pytest.raises((TypeError, ValueError), match=message):
        learner.teach(rows, labels)
    assert (len(learner.X_training), len(learner.y_training)) == (30, 30)
    np.testing.assert_array_equal(learner.predict_proba(X), before)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("wrap", [lambda model: model, committee])
def test_a_fit_that_fails_halfway_is_undone_and_a_retry_stores_rows_once(error, wrap):
    class Flaky(LogisticRegression):
        broken = False

        def fit(self, X, y):
            if Flaky.broken:
                raise error
            return super().fit(X, y)

    model = make_pipeline(scaler := StandardScaler(), last := wrap(Flaky()))
    scaler.client = threading.Lock()  # Nothing here may need to be copied or pickled.
    learner = ActiveLearner(model, X_training=X[:30], y_training=y[:30])
    before, Flaky.broken = model.predict_proba(X), True
    with pytest.raises(error):
        learner.teach(X[30:], y[30:])
    np.testing.assert_array_equal(model.predict_proba(X), before)
    assert model[0] is scaler
    assert model[1] is last
    Flaky.broken = False
    learner.teach(X[30:], y[30:])
    np.testing.assert_array_equal(learner.X_training, X)


def test_stored_rows_are_the_learners_own():
    rows = X.copy()
    learner = ActiveLearner(committee(), X_training=rows, y_training=y)
    rows[:] = 0
    np.testing.assert_array_equal(learner.X_training, X)


def test_frames_are_joined_by_column_name():
    frame = pd.DataFrame(X).add_prefix("x")
    learner = ActiveLearner(committee(), X_training=frame[:40], y_training=y[:40])
    learner.teach(frame[40:].iloc[:, ::-1], y[40:])
    pd.testing.assert_frame_equal(learner.X_training, frame)
    with pytest.raises(ValueError, match="columns"):
        learner.teach(frame[:1].rename(columns={"x0": "z"}), y[:1])


@pytest.mark.parametrize(
    ("model", "strategy"),
    [(committee(), mb.bemps_coremse), (LogisticRegression(), mb.margin_sampling)],
)
def test_cold_start_keeps_labels_until_a_second_class_and_columns_then_grow(
    model, strategy, caplog
):
    learner = ActiveLearner(model, strategy)
    cold = learner.query(X, n_instances=5, random_state=0)[0].tolist()
    learner.teach(X[y == 2][:3], [2, 2, 2])
    assert learner.query(X, n_instances=5, random_state=0)[0].tolist() == cold
    assert caplog.text.count("Cold start") == 2
    learner.teach(X[y == 0][:3], [0, 0, 0])
    assert learner.query(X, n_instances=5, random_state=0)[0].tolist() != cold
    learner.teach(X[y == 1][:3], [1, 1, 1])
    assert model.classes_.tolist() == [0, 1, 2]
    assert learner.score(learner.X_training, learner.y_training) > 0.75
    assert caplog.text.count("Cold start") == 2


def test_a_fitted_model_is_scored_as_it_is(caplog):
    forest = RandomForestClassifier(9, random_state=0).fit(X, y)
    trees = list(forest.estimators_)
    assert ActiveLearner(forest).query(X, 5)[0].tolist() == mb.bemps_cover(forest, X, 5).tolist()
    assert forest.estimators_ == trees
    assert "Cold start" not in caplog.text


@pytest.mark.parametrize(
    ("model", "strategy", "message"),
    [
        (LogisticRegression(), mb.bemps_coremse, r"needs a committee.*ClassifierCommittee\("),
        (committee(n_members=1), mb.bald_sampling, "at least 2 members"),
        (LinearSVC(), mb.margin_sampling, "no predict_proba"),
    ],
)
def test_an_unfit_model_is_named(model, strategy, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ActiveLearner(model, strategy, X, y).query(X)


def test_return_metrics_and_modals_own_strategies():
    table = Table(random_votes(20))
    learner = ActiveLearner(table, mb.bemps_coremse)
    positions, rows, scores = learner.query(table.pool, 2, return_metrics=True)
    np.testing.assert_allclose(scores, mb.expected_gain(table.votes)[positions])
    assert (rows.shape, table.calls) == ((2, 1), 1)
    learner = ActiveLearner(committee(), uncertainty_sampling, X, y)
    assert learner.query(X)[0].tolist() == [learner.predict_proba(X).max(1).argmin()]


def test_bootstrap_and_only_new_leave_global_state_alone():
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    learner = ActiveLearner(make_pipeline(StandardScaler(), committee()))
    learner.teach(X[:50].tolist(), y[:50], bootstrap=True)
    assert not np.allclose(learner.estimator[0].mean_, X[:50].mean(0))
    with pytest.warns(UserWarning, match="forgets"):
        learner.teach(X[50:], y[50:], only_new=True)
    np.testing.assert_allclose(learner.estimator[0].mean_, X[50:].mean(0))
    assert len(learner.X_training) == 80
    assert len(learner.fit(X[:20], y[:20]).X_training) == 20
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_repr_clone_and_pickle():
    learner = ActiveLearner(committee(), mb.bemps_corelog, X, y)
    assert isinstance(learner, modAL.models.ActiveLearner)
    assert "ClassifierCommittee" in repr(learner)
    twin = clone(learner).set_params(estimator__n_members=3)
    assert (twin.X_training, twin.query_strategy) == (None, mb.bemps_corelog)
    assert (
        pickle.loads(pickle.dumps(learner)).query(X, 4)[0].tolist()
        == learner.query(X, 4)[0].tolist()
    )


@pytest.mark.parametrize("model", [RandomForestClassifier(9, random_state=0), committee()])
def test_a_fitted_model_lasts_until_two_classes_are_taught_or_fit_is_called(model, caplog):
    before = model.fit(X, y).predict_proba(X)
    learner = ActiveLearner(model)
    learner.teach(X[:1], [0])
    learner.query(X)
    np.testing.assert_array_equal(learner.predict_proba(X), before)
    assert not caplog.text
    learner.teach(X[1:2], [1])
    assert "only the 2 rows" in caplog.text
    learner.fit(X[:2], ["a", "a"])
    if isinstance(model, ClassifierCommittee):
        assert set(learner.predict(X)) == {"a"}
    else:
        with pytest.raises(NotFittedError, match="two classes"):
            learner.predict(X)


def test_a_wrapper_with_only_fit_and_predict_proba_is_not_left_cold():
    class Wrapper:
        def fit(self, X, y):
            self.model = LogisticRegression(max_iter=1000).fit(X, y)

        def predict_proba(self, X):
            return self.model.predict_proba(X)

    for kind in (ActiveLearner, modAL.models.ActiveLearner):
        learner = kind(wrapper := Wrapper(), mb.margin_sampling, X, y)
        expected = mb.margin_sampling(wrapper.model, X, 5).tolist()
        assert learner.query(X, n_instances=5)[0].tolist() == expected
        assert mb.margin_sampling(wrapper, X, 5).tolist() == expected


def test_neither_only_new_nor_a_bootstrap_fits_on_one_class():
    learner = ActiveLearner(LogisticRegression())
    learner.teach(X[:3], [0, 0, 0], only_new=True)
    learner.teach(X[3:4], [1], only_new=True)
    for seed in range(10):
        learner.estimator.random_state = seed
        assert learner.fit(X[:4], [0, 0, 0, 1], bootstrap=True).estimator.classes_.tolist() == [
            0,
            1,
        ]


def test_stored_rows_keep_their_types_and_width():
    learner = ActiveLearner(committee())
    learner.teach(X[:1].astype(np.float32), [0])
    learner.teach(X[1:2].tolist(), [0])
    assert learner.X_training.dtype == np.float32
    learner.fit(pd.DataFrame({"size": np.float32([1]), "kind": pd.Categorical(["v"])}), [0])
    learner.teach(pd.DataFrame({"size": [2.0], "kind": ["u"]}), [0])
    assert learner.X_training["size"].dtype == np.float32
    assert learner.X_training["kind"].cat.codes.tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        learner.fit(X.tolist(), y).teach([[1.0]], [0])
