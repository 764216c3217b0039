"""Several labels per row."""

from functools import cache

import modAL.models
import numpy as np
import pandas as pd
import pytest
import torch
from formulas import gains
from hypothesis import given
from hypothesis import strategies as st
from modAL import multilabel
from scipy import sparse
from sklearn.datasets import make_multilabel_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import modal_bemps as mb
from modal_bemps.experiments import Dataset, read_dataset, run_experiment, write_report
from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.multi_label import Keywords
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.scoring import posterior
from modal_bemps.strategies.table import STRATEGIES, strategy_named

X, Y = make_multilabel_classification(160, n_classes=4, length=200, random_state=0)
NAMES = np.array(["a", "b", "c", "d"])
LISTS = [NAMES[row > 0].tolist() for row in Y]
WORDS = ["card", "loan", "pin", "fees"]
TEXTS = [f"about {' and '.join(np.array(WORDS)[row > 0])} {n}" for n, row in enumerate(Y)]
ONE_ROUND = {"seeds": [0], "batch_size": 5, "n_rounds": 1}

MODELS = {
    "few-shot": lambda: mb.FewShotCommittee(),
    "logistic": lambda: mb.ClassifierCommittee(LogisticRegression(max_iter=500), random_state=0),
    "hard voters": lambda: mb.ClassifierCommittee(LinearSVC(), random_state=0),
    "neighbours": lambda: mb.ClassifierCommittee(KNeighborsClassifier(), random_state=0),
    "boosters": lambda: mb.ClassifierCommittee(XGBClassifier(n_estimators=5), random_state=0),
    "forest": lambda: RandomForestClassifier(20, random_state=0),
    "pipeline": lambda: make_pipeline(StandardScaler(), RandomForestClassifier(9, random_state=0)),
}


@cache
def taught(kind):
    return mb.ActiveLearner(MODELS[kind](), X_training=X[:80], y_training=LISTS[:80])


@pytest.mark.parametrize("kind", MODELS)
def test_it_learns_and_answers_in_kind(kind):
    predicted = taught(kind).predict(X[80:])
    matrix = mb.ActiveLearner(MODELS[kind](), X_training=X[:80], y_training=Y[:80]).predict(X[80:])
    assert predicted == [NAMES[row > 0].tolist() for row in matrix]
    assert f1_score(Y[80:], matrix, average="micro") > 0.72
    assert taught(kind).score(X[80:], LISTS[80:]) == (matrix == Y[80:]).all(1).mean()
    assert taught(kind).classes_.tolist() == NAMES.tolist()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "alps"])
def test_every_strategy_gives_a_batch(kind, name):
    positions, scores = strategy_named(name)(taught(kind), X[80:], 7, return_scores=True)
    assert len(set(positions)) == 7
    assert np.isfinite(scores).all()
    assert scores[0] > 0


@pytest.mark.parametrize(
    "y",
    [sparse.csr_matrix(Y), pd.DataFrame(Y), Y.tolist(), Y > 0, torch.tensor(Y), pd.Series(list(Y))],
    ids=type,
)
def test_a_matrix_comes_in_any_container(y):
    expected = mb.FewShotCommittee().fit(X, Y).predict(X)
    np.testing.assert_array_equal(mb.FewShotCommittee().fit(X, y).predict(X), expected)


def test_sets_come_back_as_sets_and_a_matrix_keeps_its_declared_order():
    predicted = mb.FewShotCommittee().fit(X, list(map(set, LISTS))).predict(X)
    assert predicted == list(map(set, mb.FewShotCommittee().fit(X, LISTS).predict(X)))
    assert mb.FewShotCommittee(classes=WORDS).fit(X, Y).classes_.tolist() == WORDS


@pytest.mark.parametrize("kind", MODELS)
def test_a_label_on_no_row_or_on_every_row_is_no_error(kind):
    y = np.column_stack([Y[:, :2], np.zeros(len(Y)), np.ones(len(Y))])
    learner = mb.ActiveLearner(MODELS[kind](), mb.bemps_coremse, X[:30], y[:30])
    assert (learner.predict(X)[:, 2:] == [0, 1]).all()
    assert len(learner.query(X, n_instances=3)[0]) == 3


@pytest.mark.filterwarnings("ignore:A column-vector")
@pytest.mark.parametrize("kind", ["few-shot", "logistic", "forest"])
def test_rows_can_be_taught_one_by_one(kind):
    learner = mb.ActiveLearner(MODELS[kind](), mb.bemps_coremse)
    for row, labels in enumerate([["b"], ["c"], [], ["a", "b"], ["d"]]):
        learner.query(X)
        learner.teach(X[[row]], [labels])
    assert learner.y_training.tolist() == [["b"], ["c"], [], ["a", "b"], ["d"]]
    assert all(isinstance(labels, list) for labels in learner.predict(X))


@pytest.mark.filterwarnings("ignore:A column-vector")
def test_after_lists_of_one_label_zero_and_one_are_two_labels():
    learner = mb.ActiveLearner(MODELS["forest"](), X_training=X[:2], y_training=[[0], [1]])
    learner.teach(X[[2]], [[0, 1]])
    assert learner.y_training.tolist() == [[0], [1], [0, 1]]


def test_a_search_over_our_committee_takes_lists_in_every_round(tmp_path):
    search = GridSearchCV(MODELS["neighbours"](), {"n_members": [2]}, cv=2)
    learner = mb.ActiveLearner(search, X_training=X[:20], y_training=LISTS[:20])
    learner.teach(X[20:40], LISTS[20:40])
    assert learner.predict(X) == [NAMES[row > 0].tolist() for row in search.predict(X)]
    data = {"tags": Dataset(X[:40], LISTS[:40], X[40:], LISTS[40:])}
    results = run_experiment(tmp_path, data, search, ["random"], **ONE_ROUND)
    assert results.f1_micro.min() > 0.6


@pytest.mark.filterwarnings("ignore:A column-vector")
@pytest.mark.parametrize("kind", ["few-shot", "logistic", "forest"])
def test_a_lone_label_is_not_taken_for_its_absence(kind, tmp_path):
    y = [["a"] * has for has in Y[:, 0]]
    learner = mb.ActiveLearner(MODELS[kind](), X_training=X[:80], y_training=y[:80])
    assert Y[mb.relevance_sampling(learner, X, 10, target="a"), 0].all()
    data = {"tags": Dataset(X[:80], y[:80], X[80:], y[80:])}
    results = run_experiment(tmp_path, data, MODELS[kind](), ["random"], **ONE_ROUND)
    assert results.f1_micro.max() > 0.7


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        ([["a"], "b"], "position 1 holds 'b'"),
        ([["a"], None], "position 1 holds None"),
        ([["a", None], []], "missing label"),
        ([["a"], [1, 2]], "mixed label types"),
        (np.eye(2), "list of labels for each row"),
        ([[]], "inconsistent numbers"),
    ],
)
def test_bad_lists_change_nothing(y, cause):
    with pytest.raises(ValueError, match=cause):
        taught("forest").teach(X[:2], y)
    assert len(taught("forest").y_training) == 80


def test_what_cannot_work_says_why():
    with pytest.raises(ValueError, match="row 0, column 1 holds 2"):
        mb.FewShotCommittee().fit(X[:2], np.array([[0, 2], [1, 0]]))
    with pytest.raises(ValueError, match="as many distinct names"):
        mb.FewShotCommittee(classes=["a", "b"]).fit(X, Y)
    with pytest.raises(ValueError, match="'d' at position"):
        mb.FewShotCommittee(classes=["a", "b", "c"]).fit(X, LISTS)
    with pytest.raises(ValueError, match="Wrap it in ClassifierCommittee"):
        mb.ActiveLearner(LogisticRegression(), X_training=X, y_training=Y)
    with pytest.raises(ValueError, match="class_weight needs one class per row"):
        mb.ClassifierCommittee(LogisticRegression(), class_weight="balanced").fit(X, Y)


@pytest.mark.parametrize(
    ("name", "rule"), [("coremse", "mse"), ("corelog", "log"), ("mocu", "mocu"), ("wmocu", "wmocu")]
)
def test_the_gain_is_the_sum_of_each_labels_two_class_gain(name, rule):
    committee = mb.ClassifierCommittee(LogisticRegression(C=0.1), random_state=0).fit(
        X[:20], Y[:20]
    )
    yes = committee.vote_proba(X[20:32]).transpose(2, 0, 1)
    expected = sum(gains(rule, np.stack([1 - p, p], -1)) for p in yes).mean(1)
    positions, scores = strategy_named(name)(committee, X[20:32], 12, return_scores=True)
    np.testing.assert_allclose(scores, expected[positions], rtol=1e-3, atol=1e-7)


@given(st.integers(0, 1000))
def test_the_closed_form_is_the_sum_of_each_labels_two_class_form(seed):
    p, r = torch.from_numpy(np.random.default_rng(seed).random((2, 5, 3)))
    pairs = [[torch.stack([1 - x, x], -1) for x in both] for both in zip(p.T, r.T, strict=True)]
    # A label's logit is the difference of its two classes', which move in opposite ways.
    for of_labels, of_classes in [
        (posterior.label_brier_trace, posterior.brier_trace),
        (posterior.label_log_trace, posterior.log_trace),
    ]:
        torch.testing.assert_close(of_labels(p, r), sum(of_classes(*pair) for pair in pairs) / 4)


@given(st.integers(0, 1000))
def test_the_threshold_has_the_best_micro_f1(seed):
    rng = np.random.default_rng(seed)
    P = rng.uniform(0.1, 0.45, (12, 3)).round(2)
    truth = (rng.random(P.shape) < P).astype(int)
    truth[0, 0] = 1

    def f1(threshold):
        return 2 * truth[threshold <= P].sum() / (truth.sum() + (threshold <= P).sum())

    assert f1(MultiLabel().tuned(P, truth).threshold) == pytest.approx(max(map(f1, P.flat)))


def test_a_rows_keywords_leave_out_its_own_labels():
    rows = Features([sparse.csr_matrix(X[:12] > 12, dtype=float)], torch.device("cpu"))
    labels = torch.tensor(Y[:12])
    left_out = Keywords.fit(rows, 0, labels)(rows, own_labels=labels)
    for row in range(12):
        others = np.delete(np.arange(12), row)
        expected = Keywords.fit(rows[others], 0, labels[others])(rows[[row]])
        torch.testing.assert_close(left_out[[row]], expected)


def test_few_shot_members_average_to_the_prediction():
    committee = taught("few-shot").estimator
    np.testing.assert_allclose(
        committee.vote_proba(X).mean(1), committee.predict_proba(X), atol=0.01
    )


def test_names_alone_predict_labels_that_have_no_example(tmp_path):
    pool = ["I lost my card", "I need a loan", "Change the pin of my card", "Hello"]
    committee = mb.FewShotCommittee(classes=WORDS, unlabelled=pool + TEXTS[:20])
    committee.fit(["Good morning", "Any fees?"], [[], ["fees"]])
    assert committee.predict_proba(pool[:2]).argmax(1).tolist() == [0, 2]
    committee.save(tmp_path)
    assert mb.FewShotCommittee.load(tmp_path).predict(pool) == committee.predict(pool)


@pytest.mark.parametrize(
    "options",
    [
        {"trainable_layers": 0},
        {"trainable_layers": 0, "n_dropout": 2},
        {"trainable_layers": 1},
        {"trainable_layers": "all", "learning_rate": 2e-4, "max_epochs": 6},
    ],
    ids=str,
)
def test_a_text_committee_learns_in_every_mode(minilm, options, tmp_path):
    committee = mb.TextCommittee(minilm, n_members=2, random_state=0, **options)
    committee.fit(TEXTS[:60], Y[:60])
    assert f1_score(Y[60:], committee.predict(TEXTS[60:]), average="micro") > 0.85
    for strategy in (mb.bemps_coremse, mb.badge_sampling, mb.bemps_cover):
        assert len(set(strategy(committee, TEXTS[60:], 5))) == 5


def test_a_top_layer_learns_many_labels_from_few_rows_each(minilm):
    words = [*WORDS, "cash", "rate", "bank", "phone", "email", "limit", "date", "name"]
    y = np.random.default_rng(0).random((120, len(words))) < 0.15
    texts = [" and ".join(["hello", *np.array(words)[row]]) for row in y]
    committee = mb.TextCommittee(minilm, trainable_layers=1, n_members=1, random_state=0)
    committee.fit(texts[:80], y[:80])
    assert f1_score(y[80:], committee.predict(texts[80:]), average="micro") > 0.85


def test_a_neural_committee_saves_its_threshold_and_form(tiny_image_model, tmp_path):
    images, sets = np.random.default_rng(0).random((40, 8, 8)), list(map(set, LISTS[:40]))
    committee = mb.ImageCommittee(tiny_image_model(), classes=[*NAMES, "e"]).fit(images, sets)
    committee.save(tmp_path)
    assert committee.label_kind.threshold < 0.5
    assert mb.ImageCommittee.load(tmp_path).predict(images) == committee.predict(images)
    assert committee.fit(images, ["a", "b"] * 20).predict(images).shape == (40,)


@pytest.mark.modal
@pytest.mark.parametrize("name", ["avg_score", "max_loss", "min_confidence", "SVM_binary_minimum"])
def test_modals_own_multi_label_strategies(name):
    model = OneVsRestClassifier(LogisticRegression(max_iter=500))
    learner = mb.ActiveLearner(model, getattr(multilabel, name), X[:30], Y[:30])
    positions, rows = learner.query(X)
    learner.teach(rows, Y[positions])
    assert learner.y_training.shape == (31, 4)


@pytest.mark.modal
@pytest.mark.parametrize("Learner", [mb.ActiveLearner, modAL.models.ActiveLearner])
@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_single_models_give_summed_uncertainty(Learner):
    logistic = LogisticRegression(max_iter=500)
    for model in (
        OneVsRestClassifier(logistic),
        MultiOutputClassifier(logistic),
        MLPClassifier(30, random_state=0),
    ):
        P = np.asarray(Learner(model, X_training=X[:40], y_training=Y[:40]).predict_proba(X))
        P = P[..., 1].T if P.ndim == 3 else P
        assert mb.margin_sampling(model, X) == [np.abs(P - 0.5).sum(1).argmin()]


@pytest.mark.parametrize("kind", ["few-shot", "forest"])
def test_an_experiment_reports_f1(kind, tmp_path):
    data = {"tags": Dataset(X[:100], LISTS[:100], X[100:], LISTS[100:])}
    protocol = {"seeds": [0, 1], "n_start": 10, "batch_size": 5, "n_rounds": 1}
    results = run_experiment(tmp_path, data, MODELS[kind](), ["coremse", "random"], **protocol)
    assert set(results.n_labels) == {10, 15, 100}
    predicted = mb.ActiveLearner(MODELS[kind](), X_training=X[:100], y_training=Y[:100]).predict(
        X[100:]
    )
    for average in ("micro", "macro"):
        expected = f1_score(Y[100:], predicted, average=average)
        assert results[f"f1_{average}"][0] == pytest.approx(expected, abs=0.08)
    assert "Micro F1" in write_report(tmp_path).read_text()


def test_a_file_spells_several_labels_in_any_way(tmp_path):
    cells = ["a;b", "B | a", "a#b", '["a", "b"]', "['b', 'a']", "a, b", "", "none", "a"]
    pd.DataFrame({"text": TEXTS[:9], "label": cells}).to_csv(tmp_path / "tags.csv", index=False)
    data = read_dataset(tmp_path / "tags.csv", multi_label=True)
    assert sorted([*data.y_pool, *data.y_test]) == [[], [], ["a"], *[["a", "b"]] * 6]


@pytest.mark.parametrize("container", [pd.Series, lambda rows: pd.Series(rows).to_numpy()])
def test_a_column_of_vectors_is_a_matrix(container):
    rows, vectors = np.tile(np.eye(2), (6, 1)), [[1, 0], [0, 1]] * 6
    assert mb.FewShotCommittee().fit(rows, container(vectors)).predict(rows).tolist() == vectors


@pytest.mark.parametrize("classes", [None, ["b", "a"], ["a", "b"]])
@pytest.mark.parametrize("kind", ["few-shot", "clones"])
def test_a_tables_column_names_are_its_classes(kind, classes):
    rows = np.tile(np.eye(2), (6, 1))
    table = pd.DataFrame(rows.astype(int), columns=["b", "a"])
    model = mb.FewShotCommittee(classes=classes)
    if kind == "clones":
        model = mb.ClassifierCommittee(DecisionTreeClassifier(), classes=classes)
    assert model.fit(rows, table).classes_.tolist() == (classes or ["b", "a"])
    learner = mb.ActiveLearner(model, X_training=rows[:2], y_training=table[:2])
    learner.teach(rows[2:], table[2:][["a", "b"]])
    assert learner.classes_.tolist() == (classes or ["b", "a"])
    assert learner.predict(rows).tolist() == table[learner.classes_].to_numpy().tolist()
    assert model.classes == classes
