"""A DataFrame of texts, numbers and categories, and embeddings from elsewhere."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer

from modal_bemps import ActiveLearner, FewShotCommittee, FewShotRegressor, TextEncoder
from modal_bemps.fewshot.tables import ColumnEncoder

RNG = np.random.default_rng(0)
TOPICS = {
    "billing": ["I was charged twice", "The invoice is wrong", "Refund my payment"],
    "delivery": ["Where is my parcel", "The courier never came", "Shipping takes too long"],
}
TOPIC = RNG.choice(list(TOPICS), 300)
TABLE = pd.DataFrame(
    {
        "text": [f"{RNG.choice(TOPICS[topic])}, order {n}" for n, topic in enumerate(TOPIC)],
        "amount": RNG.lognormal(6, 1, 300).round(2),
        "plan": RNG.choice(["free", "pro"], 300),
        "day": pd.Timestamp("2030-01-01") + pd.to_timedelta(RNG.integers(300, size=300), "D"),
    }
)
TABLE.loc[::9, "amount"] = np.nan


def test_a_table_keeps_the_class_names_and_saves(minilm, tmp_path):
    model = FewShotCommittee([minilm], classes=list(TOPICS), unlabelled=TABLE)
    learner = ActiveLearner(model)
    assert learner.score(TABLE, TOPIC) > 0.95
    picks, batch = learner.query(TABLE, n_instances=6)
    learner.teach(batch, TOPIC[picks])
    model.save(tmp_path / "model")
    shuffled = TABLE[TABLE.columns[::-1]].assign(extra=1)
    probabilities = FewShotCommittee.load(tmp_path / "model").predict_proba(shuffled)
    np.testing.assert_allclose(probabilities, model.predict_proba(TABLE), atol=1e-5)


@pytest.mark.parametrize(
    "y", [TABLE.plan, TABLE.amount > 400, TABLE.day > "2030-06-01"], ids=["plan", "amount", "day"]
)
@pytest.mark.parametrize("has_text", [True, False])
def test_each_kind_of_column_is_learned(y, has_text):
    X = TABLE if has_text else TABLE.drop(columns="text")
    model = FewShotCommittee(["words"] if has_text else "auto", unlabelled=X)
    assert model.fit(X[:120], y[:120]).score(X[120:], y[120:]) > 0.85


def test_a_number_is_learned_from_text_and_columns_together():
    y = 2.0 * (TOPIC == "billing") + 3 * (TABLE.plan == "pro")
    assert FewShotRegressor(["words"]).fit(TABLE[:60], y[:60]).score(TABLE[60:], y[60:]) > 0.9


@pytest.mark.parametrize(
    "spell",
    [
        lambda amount: f"{amount}",
        lambda amount: f"${amount:,.2f}",
        lambda amount: f"{amount:,.2f} \u20ac".translate(str.maketrans(",.", ".,")),
    ],
)
def test_cells_as_people_type_them_give_the_same_model(spell):
    typed = TABLE.assign(
        amount=TABLE.amount.map(spell, na_action="ignore").fillna("NA"),
        plan=[plan.upper() if n % 2 else f" {plan}" for n, plan in enumerate(TABLE.plan)],
        day=TABLE.day.dt.strftime("%Y-%m-%d"),
    )
    y = TABLE.amount > 400
    clean, messy = (FewShotCommittee(["words"], unlabelled=X).fit(X, y) for X in (TABLE, typed))
    np.testing.assert_allclose(messy.predict_proba(typed), clean.predict_proba(TABLE), atol=0.06)


def test_a_column_of_no_use_is_left_out_with_a_notice(caplog):
    X = TABLE[["text"]].assign(reference=[f"ref-{n}" for n in range(300)])
    assert FewShotCommittee(["words"]).fit(X[:100], TOPIC[:100]).score(X, TOPIC) > 0.95
    assert "'reference' is left out" in caplog.text


def test_a_column_transformer_says_at_once_what_it_loses():
    encoder = make_column_transformer((TfidfVectorizer(), "text"))
    with pytest.warns(UserWarning, match="can't read the classes' names, and save will refuse"):
        FewShotCommittee([encoder], classes=list(TOPICS)).fit(TABLE, TOPIC)


@pytest.mark.parametrize(
    ("options", "X", "cause"),
    [
        ({}, TABLE.rename(columns={"text": "body"}), "Pass text_column='body'"),
        ({"text_column": "body"}, TABLE, "lacks the column 'body' of text_column"),
        ({"encoders": ["words"]}, TABLE.drop(columns="text"), "no column named text"),
        ({}, pd.concat([TABLE, TABLE.plan], axis=1), "two columns named 'plan'"),
        ({"classes": dict.fromkeys(TOPICS, (1, 2))}, TABLE, "vectors, but the rows are texts"),
        (
            {"classes": dict.fromkeys(TOPICS, (1, 2))},
            np.ones((300, 3)),
            "2 numbers, but each row has 3",
        ),
        ({"classes": {"billing": [1], "delivery": "x"}}, np.ones((300, 1)), "'delivery' has 'x'"),
    ],
)
def test_mistakes_are_named(options, X, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        FewShotCommittee(**options).fit(X, TOPIC)


def test_rows_to_predict_need_the_features():
    model = FewShotCommittee(["words"]).fit(TABLE, TOPIC)
    with pytest.raises(ValueError, match="lacks the column 'plan'"):
        model.predict(TABLE.drop(columns="plan"))
    with pytest.raises(TypeError, match="must be a DataFrame with the columns"):
        model.predict(TABLE.text)


@pytest.mark.parametrize("has_pool", [True, False])
def test_classes_may_be_embeddings(minilm, tmp_path, has_pool):
    encoder = TextEncoder(minilm)
    X = encoder.transform(TABLE.text)
    classes = dict(zip(TOPICS, encoder.transform(list(TOPICS)), strict=True))
    model = FewShotCommittee(classes=classes, unlabelled=X if has_pool else None)
    for rows in ([], [0], [0, 1, 2, 3, 4, 5]):
        model.fit(X[rows], TOPIC[rows]).save(tmp_path / "model")
        assert FewShotCommittee.load(tmp_path / "model").score(X, TOPIC) > 0.95


def test_a_model_with_nothing_to_go_by_says_so(caplog):
    probabilities = FewShotCommittee(classes=["a", "b"]).predict_proba(np.eye(3))
    np.testing.assert_allclose(probabilities, 0.5)
    assert [r.levelname for r in caplog.records if "nothing to go by" in r.message] == ["WARNING"]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["2.540"] * 20 + ["3,5"], [2.54, 3.5]),
        (["4,331.18"] * 20 + ["12,50"], [4331.18, 12.5]),
        (["1.250", "2,5", "1.250.000"], [1250, 1_250_000]),
        (["1,25,000", "1,250", "(3.5)"], [125_000, -3.5]),
    ],
)
def test_a_stray_cell_doesnt_change_how_a_column_is_read(cells, numbers):
    frame = pd.DataFrame({"x": cells})
    assert ColumnEncoder.fit(frame).transform(frame)[[0, -1], 0].tolist() == numbers


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y"])
def test_dates_in_any_spelling(spelling):
    clean, typed = TABLE[["day"]], TABLE.day.dt.strftime(spelling).to_frame()
    expected = ColumnEncoder.fit(clean).transform(clean)
    np.testing.assert_array_equal(ColumnEncoder.fit(typed).transform(typed), expected)


@pytest.mark.parametrize("days", [["01/02/2030", "03/04/2030"], ["13/02/2030", "02/13/2030"]])
def test_ambiguous_dates_are_refused(days):
    with pytest.raises(ValueError, match="day or the month first"):
        ColumnEncoder.fit(pd.DataFrame({"day": days}))


def test_codes_that_look_like_dates_are_categories():
    frame = pd.DataFrame({"branch": ["40-47-84", "20-35-90", "60-83-71", "20-11-22"] * 2})
    frame.loc[8] = "09-25-33"
    assert ColumnEncoder.fit(frame).transform(frame).shape == (9, 4)


def test_labels_among_the_features_are_pointed_out(caplog):
    FewShotCommittee(["words"]).fit(TABLE.assign(gold=TOPIC), TOPIC)
    assert "'gold' is read as a feature, and equals the labels" in caplog.text


def test_none_and_nan_are_the_same_gap():
    table = pd.DataFrame({"text": ["a b", "c d"], "shop": [None, "x"]}, dtype=object)
    model = FewShotCommittee(["words"]).fit(table, ["yes", "no"])
    with_nan = table.assign(shop=pd.Series([np.nan, "x"], dtype=object))
    assert model.row_keys(table).tolist() == model.row_keys(with_nan).tolist()
