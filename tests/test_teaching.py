"""Ways to teach a learner that could give a wrong model in silence."""

import warnings

import modAL.models
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer
from skorch import NeuralNetClassifier

from modal_bemps import ActiveLearner, ClassifierCommittee, bemps_coremse, margin_sampling

pytestmark = pytest.mark.modal
X, y = make_blobs(60, 4, centers=3, random_state=0)
X = X.astype(np.float32)
TABLE = pd.DataFrame({"text": ["good film", "bad film", "good play", "bad play"] * 3})
LABELS = ["up", "down"] * 6


def committee(*steps):
    return ClassifierCommittee(make_pipeline(*steps, LogisticRegression()), random_state=0)


TEXT_MODELS = {
    "inside": lambda: committee(TfidfVectorizer()),
    "before": lambda: make_pipeline(TfidfVectorizer(), committee()),
    "union": lambda: committee(make_union(CountVectorizer(), TfidfVectorizer())),
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_vectorizer_gets_the_texts_of_a_table_of_one_column(name):
    learner = ActiveLearner(TEXT_MODELS[name](), X_training=TABLE, y_training=LABELS)
    assert learner.predict(TABLE).tolist() == LABELS
    positions, rows = learner.query(TABLE, n_instances=2)
    pd.testing.assert_frame_equal(rows, TABLE.iloc[positions])
    with pytest.raises(ValueError, match="pass the text column alone"):
        learner.predict(TABLE.assign(id=1))


def test_a_committee_never_gives_one_rows_vote_to_all():
    direct = committee(TfidfVectorizer()).fit(TABLE, LABELS)
    assert direct.predict(TABLE).tolist() == LABELS
    hidden = committee(FunctionTransformer(), TfidfVectorizer()).fit(TABLE.text, LABELS)
    with pytest.raises(ValueError, match=r"votes for 1 rows, but got 12.*column of texts"):
        hidden.predict(TABLE)
    learner = ActiveLearner(hidden.estimator, X_training=TABLE.text, y_training=LABELS)
    with pytest.raises(ValueError, match="votes for 1 rows, but got 12"):
        learner.predict(TABLE)


@pytest.mark.parametrize("container", [list, pd.Series, np.array])
def test_a_row_of_a_table_is_stored_as_its_text(container):
    model = committee(FunctionTransformer(), TfidfVectorizer())
    learner = ActiveLearner(model, X_training=container(list(TABLE.text)), y_training=LABELS)
    learner.teach(TABLE.iloc[[1]], ["down"])
    assert list(learner.X_training)[12:] == ["bad film"]
    with pytest.raises(ValueError, match="pass the text column alone"):
        learner.teach(TABLE.assign(id=1).iloc[[1]], ["down"])


@pytest.mark.parametrize("teach", [ActiveLearner(GaussianNB()).fit, committee().fit])
def test_labels_with_the_rows_index_in_another_order_are_refused(teach):
    rows = pd.DataFrame(X[:2], index=[30, 10])
    with pytest.raises(ValueError, match="same index as the rows, but in another order"):
        teach(rows, pd.Series([0, 1], index=[10, 30]))
    with warnings.catch_warnings(action="error"):
        teach(rows, pd.Series([0, 1], index=[30, 10]))
        teach(rows, pd.Series([0, 1]))


@pytest.mark.parametrize("blank", ["", " ", "nan", "NaN", "<NA>"])
def test_a_label_that_looks_missing_is_refused_with_its_position(blank):
    learner = ActiveLearner(committee(), X_training=X[:4], y_training=list("abab"))
    with pytest.raises(ValueError, match="at position 1 looks like a missing value"):
        learner.teach(X[:2], ["a", blank])
    assert len(learner.y_training) == 4
    with pytest.raises(ValueError, match="position 1"):
        committee().fit(X[:2], ["a", blank])
    with warnings.catch_warnings(action="error"):
        committee().set_params(classes=["a", blank]).fit(X[:2], ["a", blank])


def test_only_new_warns_where_the_model_forgets():
    learner = ActiveLearner(committee(), X_training=X, y_training=y)
    with pytest.warns(UserWarning, match="forgets all earlier rows.*refit=False"):
        learner.teach(X[:1], y[:1], only_new=True)
    warm = ActiveLearner(SGDClassifier(warm_start=True), X_training=X, y_training=y)
    with warnings.catch_warnings(action="error"):
        warm.teach(X[:30], y[:30], only_new=True)
    forest = ActiveLearner(RandomForestClassifier(3, warm_start=True), X_training=X, y_training=y)
    forest.estimator.n_estimators = 4
    with pytest.warns(UserWarning, match="or their classes"):
        forest.teach(X[:1], y[:1], only_new=True)


class Counted(ClassifierCommittee):
    n_fits = 0

    def fit(self, X, y):
        self.n_fits += 1
        return super().fit(X, y)


@pytest.mark.parametrize(
    "use",
    [
        lambda learner: learner.predict_proba(X),
        lambda learner: learner.score(X, y),
        lambda learner: learner.query(X, 4)[0],
        lambda learner: bemps_coremse(learner, X, 4),
    ],
)
def test_refit_false_puts_the_fit_off_until_the_model_is_used(use):
    eager, lazy = (ActiveLearner(Counted(GaussianNB(), random_state=0)) for _ in range(2))
    eager.teach(X, y)
    for row in range(60):
        lazy.teach(X[[row]], y[[row]], refit=False)
    assert lazy.estimator.n_fits == 0
    for _ in range(2):
        np.testing.assert_array_equal(use(lazy), use(eager))
    assert lazy.estimator.n_fits == 1


def test_refit_false_refuses_at_once_what_the_fit_would_refuse():
    learner = ActiveLearner(committee().set_params(classes=[0, 1, 2]), X_training=X, y_training=y)
    with pytest.raises(ValueError, match="label 7 at position 0"):
        learner.teach(X[:1], [7], refit=False)
    with pytest.raises(ValueError, match="refit=False"):
        learner.teach(X[:1], [0], only_new=True, refit=False)
    assert len(learner.y_training) == 60


def test_a_deferred_fit_that_fails_keeps_the_rows_and_names_the_way_out():
    learner = ActiveLearner(LogisticRegression(), X_training=X, y_training=y)
    learner.teach([[np.nan] * 4], [0], refit=False)
    with pytest.raises(ValueError, match=r"pass them to learner\.fit"):
        learner.predict(X)
    assert learner.fit(np.nan_to_num(learner.X_training), learner.y_training).score(X, y) == 1


def test_a_bare_net_on_a_module_instance_is_fitted_anew():
    def learner(**options):
        module = torch.nn.Linear(4, 3)
        for weight in module.parameters():
            torch.nn.init.zeros_(weight)
        settings = {"criterion": torch.nn.CrossEntropyLoss, "train_split": None, "verbose": 0}
        net = NeuralNetClassifier(module, **settings, **options)
        return ActiveLearner(net, margin_sampling, X[:30], y[:30])

    taught, at_once, warm = learner(), learner().fit(X, y), learner(warm_start=True)
    for each in (taught, warm):
        each.teach(X[30:], y[30:])
    fresh = learner(max_epochs=0).estimator.set_params(max_epochs=10).fit(X, y).predict_proba(X)
    np.testing.assert_array_equal(taught.predict_proba(X), fresh)
    np.testing.assert_array_equal(at_once.predict_proba(X), fresh)
    assert not np.allclose(warm.predict_proba(X), fresh, atol=0.01)


def test_modals_own_learner_has_a_repr():
    learner = modAL.models.ActiveLearner(committee(), bemps_coremse, X, y)
    assert "bemps_coremse" in repr(learner)


@pytest.mark.parametrize("labels", [list, pd.Series, lambda y: pd.Series(y).astype(str)])
def test_modals_own_learner_is_taught_frames(labels):
    frame = pd.DataFrame(X, index=range(60)[::-1]).add_prefix("x")
    learner = modAL.models.ActiveLearner(committee(), bemps_coremse, frame[:20], labels(y[:20]))
    taught = list(range(20))
    for _ in range(2):
        positions, batch = learner.query(frame, n_instances=3)
        learner.teach(batch, labels(y[positions]))
        taught += positions.tolist()
    pd.testing.assert_frame_equal(learner.X_training, frame.iloc[taught])
    assert list(learner.y_training) == list(labels(y[taught]))


def test_modals_own_learner_is_taught_texts_after_starting_from_a_series():
    model = committee(TfidfVectorizer())
    learner = modAL.models.ActiveLearner(model, bemps_coremse, TABLE.text, pd.Series(LABELS))
    _, batch = learner.query(["good book"])
    learner.teach(batch, ["up"])
    learner.teach(pd.Series(["bad book"]), pd.Series(["down"]))
    assert list(learner.X_training)[12:] == ["good book", "bad book"]
    assert list(learner.y_training) == [*LABELS, "up", "down"]
