"""FewShotCommittee as users meet it. test_posterior.py has its maths."""

import json
import pickle
import shutil

import modAL.models
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits, make_blobs, make_classification, make_moons
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import modal_bemps as mb
from modal_bemps import FewShotCommittee
from modal_bemps.fewshot import gaussian_process, unlabelled
from modal_bemps.strategies import closed_form

TICKETS = {
    "I was charged twice this month.": "billing",
    "The invoice shows the wrong amount.": "billing",
    "Where is my parcel?": "delivery",
    "The courier never came.": "delivery",
    "I forgot my password.": "login",
    "I can't sign in any more.": "login",
}
TEXTS, LABELS = list(TICKETS), list(TICKETS.values())
X, y = make_blobs(200, 4, centers=3, cluster_std=2, random_state=0)


@parametrize_with_checks([FewShotCommittee()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.modal
@pytest.mark.parametrize("Learner", [mb.ActiveLearner, modAL.models.ActiveLearner])
@pytest.mark.parametrize("pool", [None, TEXTS])
def test_it_predicts_and_picks_before_any_label(Learner, pool, caplog):
    committee = FewShotCommittee(classes=["login", "billing", "delivery"], unlabelled=pool)
    learner = Learner(committee, query_strategy=mb.bemps_coremse)
    assert learner.predict(TEXTS).tolist() == LABELS
    assert len(set(learner.query(TEXTS, n_instances=3)[0])) == 3
    learner.teach(TEXTS[:1], LABELS[:1])
    assert learner.predict(TEXTS).tolist() == LABELS
    assert len(set(learner.query(TEXTS, n_instances=3)[0])) == 3
    assert not caplog.records


def test_descriptions_stand_for_names_of_any_type():
    described = {7: "charges and invoices", 3: "shipping of packages", 5: "trouble logging in"}
    committee = FewShotCommittee(classes=described).fit([], [])
    assert committee.predict(TEXTS).tolist() == [7, 7, 3, 3, 5, 5]


def test_without_names_it_knows_nothing_before_a_label():
    for rows in (TEXTS, X):
        committee = FewShotCommittee(classes=[0, 1, 2])
        assert committee.predict_proba(rows) == pytest.approx(1 / 3)
        assert len(set(mb.bemps_coremse(committee, rows, 3))) == 3
    with pytest.raises(NotFittedError):
        FewShotCommittee().predict(TEXTS)


def test_the_first_picks_on_numbers_cover_the_clusters():
    committee = FewShotCommittee(classes=[0, 1, 2], unlabelled=X)
    assert set(y[mb.bemps_coremse(committee, X, 4, random_state=0)]) == {0, 1, 2}
    assert set(y[mb.bemps_coremse(FewShotCommittee(), X, 4, random_state=0)]) == {0, 1, 2}


def test_a_learner_that_is_fitted_on_nothing_forgets():
    learner = mb.ActiveLearner(FewShotCommittee(classes=[0, 1, 2]), X_training=X, y_training=y)
    assert learner.fit([], []).predict_proba(X) == pytest.approx(1 / 3)


def test_labels_overrule_names_that_mislead(reviews):
    texts, labels = reviews

    def accuracy(classes, n_labels):
        committee = FewShotCommittee(classes=classes, unlabelled=texts)
        return committee.fit(texts[:n_labels], labels[:n_labels]).score(texts[76:], labels[76:])

    swapped = {"negative": "a good film", "positive": "a bad film"}
    assert accuracy(swapped, 0) < 0.35
    assert accuracy(["negative", "positive"], 0) > 0.7
    assert accuracy(swapped, 76) > accuracy(None, 76) - 0.02 > 0.7


def test_a_rare_class_does_not_get_the_equal_share_that_its_name_claims(reviews):
    table = pd.DataFrame({"text": reviews[0], "label": reviews[1]})
    table = table[(table.label == "positive") | (table.groupby("label").cumcount() % 50 == 0)]
    committee = FewShotCommittee(classes=["negative", "positive"], unlabelled=table.text)
    committee.fit(table.text[:76], table.label[:76])
    assert committee.score(table.text, table.label) >= (table.label == "positive").mean() - 0.01


def test_it_learns_curved_borders_and_is_calibrated():
    rows, labels = make_moons(3000, noise=0.25, random_state=0)
    P = FewShotCommittee(unlabelled=rows).fit(rows[:200], labels[:200]).predict_proba(rows)
    assert (accuracy := (P.argmax(1) == labels).mean()) > 0.92
    assert P.max(1).mean() == pytest.approx(accuracy, abs=0.03)


def test_many_classes_with_one_or_two_labels_each():
    rows, labels = make_blobs(2000, 40, centers=100, cluster_std=3, random_state=0)
    committee = FewShotCommittee(classes=range(100), unlabelled=rows).fit(rows[:150], labels[:150])
    is_seen = np.isin(labels, labels[:150])
    assert committee.score(rows[is_seen], labels[is_seen]) > 0.95


def test_bemps_needs_fewer_labels_than_random_picks():
    rows, labels = load_digits(return_X_y=True)

    def accuracy(strategy):
        committee = FewShotCommittee(classes=range(10), unlabelled=rows[:800], random_state=0)
        learner, free = mb.ActiveLearner(committee, strategy), np.arange(800)
        for _ in range(3):
            picks, batch = learner.query(rows[free], n_instances=20)
            learner.teach(batch, labels[free[picks]])
            free = np.delete(free, picks)
        return learner.score(rows[800:], labels[800:])

    assert accuracy(mb.bemps_coremse) > accuracy(mb.random_sampling) + 0.03


def test_past_its_limits_it_samples_and_stays_accurate(monkeypatch):
    for name in ("MAX_TUNED", "MAX_INDUCING", "MAX_CALIBRATED"):
        monkeypatch.setattr(gaussian_process, name, 40)
    monkeypatch.setattr(closed_form, "N_CANDIDATES", 20)
    monkeypatch.setattr(closed_form, "MAX_PICKS", 10)
    order = np.argsort(y)
    committee = FewShotCommittee().fit(X[order], y[order])
    assert len(committee.state_.posterior.inducing) == 40
    assert committee.score(X, y) > 0.95
    assert len(set(mb.bemps_coremse(committee, X, 25))) == 25


def test_a_large_pools_shortlist_holds_most_of_the_gain(monkeypatch):
    rows, labels = load_digits(return_X_y=True)
    committee = FewShotCommittee(unlabelled=rows, random_state=0).fit(rows[:100], labels[:100])
    positions, scores = mb.bemps_coremse(committee, rows, 1797, diversify=False, return_scores=True)
    monkeypatch.setattr(closed_form, "LARGE_POOL", 100)
    monkeypatch.setattr(closed_form, "N_SHORTLISTED", 400)
    picks = mb.bemps_coremse(committee, rows, 10, diversify=False)
    assert scores[np.isin(positions, picks)].sum() > 0.9 * scores[:10].sum()


def test_each_member_is_one_function_and_they_average_to_the_prediction():
    committee = FewShotCommittee(n_members=7, random_state=0).fit(X[:12], y[:12])
    votes = committee.vote_proba(X)
    assert votes.shape == (200, 7, 3)
    assert votes.std(1).mean() > 0.02
    assert votes.mean(1) == pytest.approx(committee.predict_proba(X), abs=1e-3)
    assert committee.vote_proba(X[::-3]) == pytest.approx(votes[::-3])
    assert clone(committee).fit(X[:12], y[:12]).vote_proba(X) == pytest.approx(votes)
    assert committee.set_params(random_state=1).fit(X[:12], y[:12]).vote_proba(X) != pytest.approx(
        votes
    )


def test_a_refit_forgets_and_a_failed_one_changes_nothing():
    committee = FewShotCommittee().fit(TEXTS, LABELS).fit(X, y)
    expected = FewShotCommittee().fit(X, y).predict_proba(X)
    with pytest.raises(ValueError, match="NaN"):
        committee.fit(X[:, :2] * np.nan, y)
    assert committee.predict_proba(X) == pytest.approx(expected)


def test_a_changed_pool_is_noticed():
    pool = X.copy()
    committee = FewShotCommittee(unlabelled=pool)
    before = committee.fit(X[:9], y[:9]).predict_proba(X)
    pool[:, 0] *= 50
    assert committee.fit(X[:9], y[:9]).predict_proba(X) != pytest.approx(before, abs=0.01)


def test_any_transformers_are_views():
    table = pd.DataFrame({"text": TEXTS, "channel": list("aabbcc")})
    columns = make_column_transformer((TfidfVectorizer(), "text"), (OneHotEncoder(), ["channel"]))
    lengths = FunctionTransformer(lambda rows: [[len(text)] for text in rows.text])
    committee = FewShotCommittee([columns, lengths]).fit(table, LABELS)
    assert committee.predict(table).tolist() == LABELS
    assert not hasattr(columns, "transformers_")
    assert len(mb.bemps_cover(committee, table, 2)) == 2


def test_a_transformer_sees_every_category_and_is_never_stale(monkeypatch):
    monkeypatch.setattr(unlabelled, "MIN_SAMPLE", 20)
    table = pd.DataFrame({"x": X[:, 0], "city": np.arange(200) % 150})
    for name in ("x", "renamed"):
        table.columns = [name, "city"]
        columns = make_column_transformer(("passthrough", [name]), (OneHotEncoder(), ["city"]))
        committee = FewShotCommittee([columns], unlabelled=table[9:]).fit(table[:9], y[:9])
        assert len(mb.bemps_coremse(committee, table, 3)) == 3


def test_a_narrow_sparse_table_is_read_as_a_dense_one():
    dense, coo = (FewShotCommittee().fit(rows, y) for rows in (X, sparse.coo_matrix(X)))
    assert coo.predict_proba(sparse.coo_matrix(X)) == pytest.approx(dense.predict_proba(X))


def test_a_table_of_repeated_rows_gets_their_frequencies():
    rng = np.random.default_rng(0)
    rows = rng.integers(2, size=(400, 2))
    labels = rng.random(400) < np.where(rows[:, 0], 0.9, 0.1)
    P = FewShotCommittee().fit(rows, labels).predict_proba([[0, 0], [1, 1]])
    assert P[:, 1] == pytest.approx([0.1, 0.9], abs=0.06)


def test_weights_raise_a_rare_classes_recall_without_swamping_the_rest():
    rows, labels = make_classification(1500, 8, weights=[0.95], flip_y=0, random_state=0)

    def predicted(weight):
        weights = np.where(labels[:200], weight, 1)
        return FewShotCommittee().fit(rows[:200], labels[:200], weights).predict(rows[200:])

    plain, balanced = (predicted(weight)[labels[200:] == 1].mean() for weight in (1, 19))
    assert balanced > plain
    assert predicted(19).mean() < 0.3


def test_it_ends_a_pipeline(minilm):
    model = make_pipeline(mb.TextEncoder(minilm), FewShotCommittee()).fit(TEXTS[::2], LABELS[::2])
    assert model.predict(TEXTS).tolist() == LABELS
    assert len(mb.bemps_coremse(model, TEXTS, 2, X_estimation=TEXTS[:3])) == 2


@pytest.fixture
def pictures(tmp_path):
    for at in range(6):
        Image.new("RGB", (9, 9), (200 * (at % 2), at, 90)).save(tmp_path / f"{at}.PNG")
    return sorted(tmp_path.glob("*.PNG"))


def test_images_are_told_from_texts(pictures, tiny_image_model):
    opened = list(map(Image.open, pictures))
    for rows in (pictures, pd.DataFrame(map(str, pictures)), opened, np.array(opened)):
        committee = FewShotCommittee([tiny_image_model()], classes=["blue", "red"], unlabelled=rows)
        assert (
            committee.fit(rows[:2], ["blue", "red"]).predict(rows).tolist() == ["blue", "red"] * 3
        )


@pytest.mark.parametrize(
    ("options", "rows", "cause"),
    [
        ({"encoders": []}, TEXTS, "encoders must be"),
        ({"encoders": [TfidfVectorizer]}, TEXTS, "encoders must be"),
        ({"encoders": ["words"]}, X[:6], "must be texts"),
        ({"classes": ["billing", "login"]}, TEXTS, "not among the classes"),
        ({"classes": dict.fromkeys(LABELS, 1)}, TEXTS, "description of 'billing'"),
        ({"unlabelled": ["a", None]}, TEXTS, "unlabelled must be texts, but position 1"),
        ({"unlabelled": "a text"}, TEXTS, "unlabelled is one string"),
        ({"unlabelled": X[:, :2]}, X[:6], "unlabelled"),
        ({"n_members": 0}, TEXTS, "n_members"),
        ({}, [*TEXTS[:5], float("nan")], "position 5"),
        ({}, pd.DataFrame({"a": TEXTS, "b": range(6)}), "text_column"),
    ],
)
def test_mistakes_are_named(options, rows, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        FewShotCommittee(**options).fit(rows, LABELS)


def test_odd_texts_are_rows_like_any_other():
    odd = ["", " ", "😀", "мой заказ", "\ud800", "word " * 300]
    committee = FewShotCommittee(classes=LABELS, unlabelled=odd).fit(odd, LABELS)
    assert np.isfinite(committee.vote_proba(odd)).all()
    assert len(set(mb.bemps_coremse(committee, odd, 4))) == 4


@pytest.fixture
def kinds(tiny_model, tiny_image_model, pictures, reviews):
    described = {"billing": "money", "delivery": None, "login": "passwords"}
    texts = [mb.TextEncoder(tiny_model(), layers=[1, 2], prompt="a "), tiny_model(), "characters"]
    return {
        "texts": (FewShotCommittee(texts, classes=described, unlabelled=reviews[0][:40]), TEXTS),
        "images": (FewShotCommittee([tiny_image_model()], random_state=3), pictures),
        "numbers": (FewShotCommittee(), pd.DataFrame(X[:6], columns=list("abcd"))),
    }


@pytest.mark.parametrize("kind", ["texts", "images", "numbers"])
def test_it_saves_and_loads_without_pickle(kinds, kind, tmp_path, monkeypatch):
    committee, rows = kinds[kind]
    committee.fit(rows, LABELS).save(tmp_path / "saved")
    committee.save(tmp_path / "saved")
    shutil.move(tmp_path / "saved", tmp_path / "moved")
    twin = pickle.loads(pickle.dumps(committee))
    monkeypatch.delattr(pickle, "loads")
    loaded = FewShotCommittee.load(tmp_path / "moved", cache_dir=False)
    assert loaded.vote_proba(rows) == pytest.approx(twin.vote_proba(rows), abs=1e-4)
    assert loaded.predict(rows).tolist() == committee.predict(rows).tolist()
    assert (loaded.classes, loaded.random_state) == (committee.classes, committee.random_state)
    assert loaded.fit(rows[:4], LABELS[:4]).predict(rows).shape == (6,)


def test_a_saved_committee_needs_neither_its_model_nor_labels(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    committee = FewShotCommittee([model], classes=LABELS)
    expected = committee.predict_proba(TEXTS)
    committee.save(tmp_path / "saved")
    shutil.rmtree(model)
    loaded = FewShotCommittee.load(tmp_path / "saved", cache_dir=False)
    assert loaded.predict_proba(TEXTS) == pytest.approx(expected, abs=1e-4)


def test_saved_before_any_row_it_still_takes_any_kind(tmp_path):
    FewShotCommittee(classes=[0, 1, 2]).save(tmp_path)
    assert FewShotCommittee.load(tmp_path).predict_proba(X) == pytest.approx(1 / 3)


def test_what_cannot_be_saved_or_loaded_is_named(tmp_path):
    FewShotCommittee().fit(X, y).save(tmp_path)
    with pytest.raises(TypeError, match="TfidfVectorizer can't be saved"):
        FewShotCommittee([TfidfVectorizer()]).fit(TEXTS, LABELS).save(tmp_path)
    assert FewShotCommittee.load(tmp_path).score(X, y) > 0.9
    with pytest.raises(ValueError, match="of the class 'FewShotCommittee'"):
        mb.TextCommittee.load(tmp_path)
    manifest = json.loads((tmp_path / "committee.json").read_text())
    manifest["attributes"]["_fit"] = {"os.system": {"command": "true"}}
    (tmp_path / "committee.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="damaged"):
        FewShotCommittee.load(tmp_path)


@pytest.mark.parametrize("kind", ["texts", "numbers"])
def test_on_a_gpu_it_agrees_with_the_cpu(kinds, kind, gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("MODAL_BEMPS_PRECISION", "float32")
    committee, rows = kinds[kind]
    expected = clone(committee).set_params(device="cpu").fit(rows, LABELS)
    committee.set_params(device="cuda").fit(rows, LABELS).save(tmp_path)
    _, expected_scores = mb.bemps_coremse(expected, rows, 6, return_scores=True)
    for model in (committee, FewShotCommittee.load(tmp_path, device="cuda")):
        assert model.state_.posterior.explained.is_cuda
        assert model.predict_proba(rows) == pytest.approx(expected.predict_proba(rows), abs=1e-2)
        for device in ("auto", "cpu"):
            _, scores = mb.bemps_coremse(model, rows, 6, return_scores=True, device=device)
            assert scores == pytest.approx(expected_scores, rel=0.1)
        for strategy in (mb.bald_sampling, mb.bemps_cover, mb.herding_sampling):
            assert len(strategy(model, rows, 2)) == 2


def test_left_out_predictions_have_a_row_per_label():
    X = np.random.default_rng(0).normal(size=(60, 3))
    with pytest.raises(NotFittedError):
        FewShotCommittee().left_out_predictions()
    P = FewShotCommittee().fit(X, X[:, 0] > 0).left_out_predictions()
    np.testing.assert_allclose(P.sum(1), 1)
    assert P.dtype == np.float64 and (P.argmax(1) == (X[:, 0] > 0)).mean() > 0.85
    regressor = mb.FewShotRegressor().fit(X, 100 * X[:, 0])
    assert regressor.left_out_predictions().shape == (60, 1)
    assert np.corrcoef(regressor.left_out_predictions()[:, 0], X[:, 0])[0, 1] > 0.9
    assert 10 < regressor.label_scale_ < 1000
