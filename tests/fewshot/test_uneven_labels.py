"""The few-shot model on labels and pools as people give them: searched for, skewed or odd."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline

import modal_bemps as mb
from modal_bemps import FewShotCommittee, FewShotRegressor
from modal_bemps.fewshot import gaussian_process

TOPICS = {
    "animals": "dogs cats horses elephants wolves rabbits",
    "cars": "sedans engines tyres gearboxes Toyotas brakes",
    "clothes": "shirts trousers jackets dresses socks scarves",
    "computers": "laptops keyboards processors Linux servers software",
    "countries": "France Brazil Japan Kenya Canada India",
    "food": "pizza soup bread cheese pasta salad",
    "furniture": "sofas tables wardrobes chairs desks bookshelves",
    "illness": "flu diabetes asthma fever cancer measles",
    "money": "loans savings mortgages taxes wages dollars",
    "music": "guitars jazz pianos songs violins opera",
    "sports": "football tennis golf hockey basketball rugby",
    "weather": "rain snow storms fog thunder sunshine",
}
FRAMES = ["I read about {} and {}.", "Any news on {} or {}?", "We talked of {}, then of {}."]
ROWS = pd.DataFrame(
    [
        (frame.format(*pair), topic)
        for topic, words in TOPICS.items()
        for pair in itertools.combinations(words.split(), 2)
        for frame in FRAMES
    ],
    columns=["text", "label"],
).sample(frac=1, random_state=0)
FOUR = ROWS[ROWS.label.isin(["cars", "food", "music", "sports"])]
X, y = make_blobs(90, 4, centers=3, cluster_std=2, random_state=0)
NAMES = np.array(["a", "b", "c"])


@pytest.fixture
def committee(minilm):
    def make(rows, **options):
        options = {"classes": sorted(set(rows.label)), "unlabelled": rows.text} | options
        return FewShotCommittee([minilm, "words"], **options)

    return make


@pytest.mark.parametrize("rows", [FOUR, ROWS], ids=["4 classes", "12 classes"])
@pytest.mark.parametrize("has_pool", [True, False])
@pytest.mark.parametrize("counts", [{"food": 5}, {"food": 20}, {"food": 10, "cars": 10}])
def test_labels_of_a_few_classes_do_no_harm(committee, rows, has_pool, counts):
    model = committee(rows, unlabelled=rows.text if has_pool else None)
    by_names = model.score(rows.text, rows.label)
    known = pd.concat([rows[rows.label == name][:n] for name, n in counts.items()])
    assert model.fit(known.text, known.label).score(rows.text, rows.label) > by_names - 0.03 > 0.85


def test_the_first_batch_does_no_harm(committee):
    learner = mb.ActiveLearner(committee(ROWS, random_state=0))
    by_names = learner.score(ROWS.text, ROWS.label)
    picks, batch = learner.query(ROWS.text, n_instances=20)
    learner.teach(batch, ROWS.label.iloc[picks])
    assert learner.score(ROWS.text, ROWS.label) >= by_names


def test_a_pool_that_is_mostly_one_class_is_not_split_evenly(committee):
    rows = FOUR[(FOUR.label == "sports") | (FOUR.groupby("label").cumcount() < 2)]
    model = committee(rows)
    assert (accuracy := model.score(rows.text, rows.label)) > 0.9
    assert model.predict_proba(rows.text).max(1).mean() == pytest.approx(accuracy, abs=0.15)


def one_against_the_rest(one, rest):
    return ROWS.assign(label=np.where(ROWS.label == "sports", one, rest))


@pytest.mark.parametrize("names", [("yes", "no"), ("no", "yes"), ("relevant", "irrelevant")])
def test_names_that_say_nothing_are_unsure_and_yield_to_random_labels(committee, names):
    rows = one_against_the_rest(*names)
    model = committee(rows)
    assert model.predict_proba(rows.text).max(1).mean() < 0.8
    assert model.fit(rows.text[:25], rows.label[:25]).score(rows.text, rows.label) > 0.85


@pytest.mark.parametrize("negation", ["Not cars", "non-cars", "not_cars"])
def test_a_negated_name_is_not_read_as_its_opposite(committee, negation):
    rows = FOUR.assign(label=FOUR.label.where(FOUR.label == "cars", negation))
    assert committee(rows).score(rows.text, rows.label) > 0.7


def test_with_no_names_a_class_that_was_searched_for_does_not_spread():
    rows, labels = make_blobs(1000, 40, centers=4, cluster_std=14, random_state=0)
    known = np.r_[:30, np.flatnonzero(labels == 0)[-60:]]
    model = FewShotCommittee(unlabelled=rows).fit(rows[known], labels[known])
    assert (model.predict(rows) == 0).mean() == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize("counts", [(3, 3), (10, 10), (20, 10), (5, 20)])
def test_with_no_names_a_few_examples_of_each_class_do_not_split_a_skewed_pool(counts):
    rows, labels = make_blobs([570, 30], centers=[[0, 0], [6, 0]], random_state=0)
    known = np.concatenate([np.flatnonzero(labels == c)[:n] for c, n in enumerate(counts)])
    model = FewShotCommittee(unlabelled=rows).fit(rows[known], labels[known])
    assert model.score(rows, labels) > 0.95


def test_among_more_classes_a_negated_name_keeps_its_meaning(minilm):
    model = FewShotCommittee([minilm], classes=["no refund", "refund", "parcel"])
    assert model.predict(["I still have no refund."]).tolist() == ["no refund"]


def test_with_no_names_random_labels_show_that_a_class_is_rare():
    rows, labels = make_blobs([900, 100], 40, cluster_std=14, random_state=0)
    model = FewShotCommittee(unlabelled=rows).fit(rows[:60], labels[:60])
    assert model.predict_proba(rows)[:, 1].mean() == pytest.approx(0.1, abs=0.06)


def with_catch_all(name):
    named = ["cars", "food", "music", "sports"]
    return ROWS.assign(label=ROWS.label.where(ROWS.label.isin(named), name))


@pytest.mark.parametrize(
    ("name", "options"), [("other", {}), ("OTHER", {}), ("misc", {"other_class": "Misc"})]
)
def test_rows_that_fit_no_name_go_to_the_catch_all(committee, name, options):
    rows = with_catch_all(name)
    is_right = committee(rows, **options).predict(rows.text) == rows.label
    assert is_right.groupby(rows.label).mean().min() > 0.7


def test_without_other_class_the_name_is_read_like_any_other(committee):
    rows = with_catch_all("other")
    assert committee(rows, other_class=None).score(rows.text, rows.label) < 0.7


def test_without_a_pool_labels_of_one_class_leave_the_catch_all_its_rows(committee):
    rows = FOUR.assign(label=FOUR.label.where(FOUR.label == "sports", "other"))
    model, known = committee(rows, unlabelled=None), rows[rows.label == "sports"][:10]
    by_names = model.score(rows.text, rows.label)
    assert model.fit(known.text, known.label).score(rows.text, rows.label) > by_names - 0.05


def test_a_catch_all_that_is_no_class_is_refused():
    with pytest.raises(ValueError, match="other_class='misc' is not among"):
        FewShotCommittee(classes=NAMES, other_class="misc").fit(X, NAMES[y])


def test_a_catch_all_that_no_row_needs_takes_few(committee):
    model = committee(ROWS, classes=[*TOPICS, "other"])
    assert (model.predict(ROWS.text) == "other").mean() < 0.03


def test_a_model_with_many_classes_saves_its_neighbours_and_its_catch_all(committee, tmp_path):
    model = committee(ROWS, other_class="weather").fit(ROWS.text[:30], ROWS.label[:30])
    model.save(tmp_path)
    loaded, texts = FewShotCommittee.load(tmp_path), [*ROWS.text[:9], "A new row on cellos."]
    assert loaded.predict_proba(texts) == pytest.approx(model.predict_proba(texts), abs=1e-2)
    assert loaded.other_class == "weather"


def test_words_alone_have_no_step_at_the_limit_on_inducing_rows(reviews, monkeypatch, tmp_path):
    texts, labels = reviews
    half = len(texts) * 2 // 3

    def outputs():
        FewShotCommittee(["words"]).fit(texts[:half], labels[:half]).save(tmp_path)
        model = FewShotCommittee.load(tmp_path)
        return model.score(texts[half:], labels[half:]), model.predict_proba(texts[half:]).max(1)

    accuracy, confidence = outputs()
    monkeypatch.setattr(gaussian_process, "MAX_INDUCING", half * 5 // 6)
    past_accuracy, past_confidence = outputs()
    assert past_accuracy > accuracy - 0.03 > 0.5
    assert past_confidence.mean() == pytest.approx(confidence.mean(), abs=0.03)


@pytest.mark.parametrize(("n_columns", "n_zeros"), [(5, 0), (300, 0), (5, 6)])
def test_one_wild_cell_among_the_unlabelled_rows_changes_little(n_columns, n_zeros):
    rows = np.random.default_rng(0).normal(size=(1000, n_columns))
    rows[np.arange(1000) % 10 < n_zeros, 0] = 0
    wild = rows.copy()
    wild[-1, 0] = 999
    for Model, labels in [(FewShotCommittee, rows[:, 0] > 0), (FewShotRegressor, rows[:, 0])]:
        clean, spoilt = (
            Model(unlabelled=pool).fit(rows[:200], labels[:200]).score(rows[200:], labels[200:])
            for pool in (rows, wild)
        )
        assert spoilt > clean - 0.02


def test_skewed_columns_are_learned_as_well_as_even_ones():
    rows = np.random.default_rng(0).normal(size=(1000, 5))
    labels = rows[:, 0] > rows[:, 1]
    even, skewed = (
        FewShotCommittee(unlabelled=X).fit(X[:100], labels[:100]).score(X, labels)
        for X in (rows, np.exp(2 * rows))
    )
    assert skewed > even - 0.03 > 0.85


@pytest.mark.parametrize("value", [0.001, 0.1, -7.0, 1e6])
def test_equal_numbers_get_a_spread_in_their_own_unit_that_falls_with_more(value):
    def spread(n_labels):
        model = FewShotRegressor(unlabelled=X).fit(X[:n_labels], np.full(n_labels, value))
        mean, spread = model.predict(X[60:], return_std=True)
        assert mean == pytest.approx(value)
        return spread.mean() / abs(value)

    assert 0 < spread(50) < spread(3) < 0.1


COMMITTEES = {
    "few-shot": FewShotCommittee,
    "clones": partial(mb.ClassifierCommittee, LogisticRegression(), random_state=0),
}


@pytest.mark.parametrize("kind", COMMITTEES)
@pytest.mark.parametrize("classes", [NAMES, np.array([10, 20, 30])])
def test_scikit_learns_tools_may_number_the_declared_classes(kind, classes):
    model, labels = COMMITTEES[kind](classes=classes.tolist()), classes[y]
    P = cross_val_predict(model, X, labels, cv=3, method="predict_proba")
    assert (P.argmax(1) == y).mean() > 0.9
    members = [("ours", model), ("theirs", LogisticRegression())]
    for ensemble in (VotingClassifier(members, voting="soft"), StackingClassifier(members, cv=3)):
        assert ensemble.fit(X, labels).score(X, labels) > 0.9
    assert model.fit(X, y).classes == classes.tolist()


@pytest.mark.parametrize("numbering", [sorted, list])
def test_numbered_classes_keep_their_names(committee, numbering):
    listed = ["sports", "cars", "music", "food"]
    model, codes = committee(FOUR, classes=listed), FOUR.label.map(numbering(listed).index)
    last = (codes == 3).to_numpy()
    model.fit(FOUR.text[last][:3], codes[last][:3].to_numpy())
    assert model.score(FOUR.text, codes) > 0.9


@pytest.mark.parametrize("kind", COMMITTEES)
@pytest.mark.parametrize("classes", [list("abcde"), [1, 2, 3, 4, 5]])
def test_numbers_for_only_some_of_the_classes_are_learned_with_a_warning(kind, classes):
    model, labels = COMMITTEES[kind](classes=classes), np.array(classes)[y]
    with pytest.warns(UserWarning, match="classes= is not used"):
        P = cross_val_predict(model, X, labels, cv=3, method="predict_proba")
    assert (P.argmax(1) == y).mean() > 0.9


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu")]
)
@pytest.mark.parametrize("kind", ["few-shot", "regressor", "frozen", "one layer", "encoder"])
def test_the_callers_torch_modes_change_nothing(mode, kind, tiny_model):
    texts, labels = FOUR.text[:40], FOUR.label[:40]
    neural = partial(mb.TextCommittee, tiny_model(), n_members=2, max_epochs=2, random_state=0)
    model = {
        "few-shot": FewShotCommittee([tiny_model()], classes=sorted(set(labels))),
        "regressor": FewShotRegressor([tiny_model()], unlabelled=FOUR.text),
        "frozen": neural(trainable_layers=0),
        "one layer": neural(trainable_layers=1),
        "encoder": make_pipeline(mb.TextEncoder(tiny_model()), FewShotCommittee()),
    }[kind]

    def outputs():
        model.fit(texts, texts.str.len() if kind == "regressor" else labels)
        _, scores = mb.bemps_coremse(model, FOUR.text, 3, random_state=0, return_scores=True)
        return np.r_[getattr(model, "predict_proba", model.predict)(texts).ravel(), scores]

    with mode():
        inside = outputs()
    assert inside == pytest.approx(outputs(), abs=1e-5)


def test_the_default_strategy_suits_the_model():
    def default(model, **options):
        return mb.ActiveLearner(model, **options).query_strategy

    assert default(FewShotCommittee()) is mb.bemps_coremse
    assert default(make_pipeline(mb.TextEncoder(), FewShotCommittee())) is mb.bemps_coremse
    assert default(FewShotCommittee(), query_strategy=mb.bemps_cover) is mb.bemps_cover
    assert default(LogisticRegression()) is mb.bemps_cover
