"""Weak labels and feature columns in a campaign. A guess never becomes a label."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from modal_bemps import Campaign
from modal_bemps.campaign.session import Session
from modal_bemps.campaign.store import open_store
from modal_bemps.cli.main import main


@pytest.fixture(scope="module")
def guessed(tickets):
    """``good`` is right for nine rows in ten, and ``poor`` for half."""
    rng = np.random.default_rng(1)
    wrong = tickets.truth.map({"billing": "account", "account": "delivery", "delivery": "billing"})
    good = tickets.truth.where(rng.random(400) < 0.9, wrong).str.title() + "."
    poor = tickets.truth.where(rng.random(400) < 0.5, "I cannot tell")
    return tickets[["id", "text"]].assign(good=good, poor=poor)


def test_guesses_are_a_start_and_no_labels(new, guessed, tickets, caplog):
    campaign = new(guessed, weak_label_columns=["GOOD", "poor"])
    n_unmatched = (guessed.poor == "I cannot tell").sum()
    assert f"400 cells in the column 'poor', {n_unmatched} are no class" in caplog.text
    table = campaign.export(predict=True)
    assert table.label.isna().all()
    assert table.good.equals(guessed.good.astype(object))
    assert (table.prediction == tickets.truth).mean() > 0.88
    assert campaign.status().weak_labels == {"good": None, "poor": None}


def test_status_compares_the_columns_and_the_model(new, guessed, tickets, work, capsys):
    campaign = new(guessed, weak_label_columns=["good", "poor"])
    work(campaign, checks=True)
    status = campaign.status(refresh=True)
    labelled = campaign.export(only_labelled=True)
    assert status.weak_labels["poor"].estimate == pytest.approx(
        (labelled.poor == labelled.label).mean()
    )
    for name, truth in {"good": 0.9, "poor": 0.5}.items():
        found = status.weak_labels[name]
        assert found.low < truth < found.high
        assert found.n_rows == status.new_row_accuracy.n_rows == 50
    main(["status", "c"])
    for shown in (capsys.readouterr().out, campaign.report().read_text()):
        assert "had no guess" in shown
        assert "Our model" in shown


def test_a_check_row_never_shows_a_guess(new, guessed):
    campaign = new(
        guessed.assign(good_reason="I say so"), weak_label_columns=["good"], batch_size=40
    )
    sheet = campaign.next(show=["good"], suggest=True).set_index("id")
    with open_store(campaign.folder) as store:
        checks = [row.id for row in store.rows_at(o.position for o in store.offers_for("check"))]
    assert set(sheet.good[checks]) == {""}
    assert (sheet.good != "").sum() > 20
    assert (sheet.good == "").sum() > len(checks)  # So that a blank gives no check row away.
    campaign.update(weak_label_columns=["poor"])
    for id in sheet.index[:5]:
        assert Session(campaign.folder).view(id, None, may_review=False).task.others == {}


def test_guesses_in_a_column_named_label(new, guessed):
    table = guessed[["id", "text"]].assign(label=guessed.good.str.strip("."))
    table[:300].to_csv("first.csv", index=False)
    campaign = new("first.csv", weak_label_columns=["label"])
    assert campaign.append(table[300:]).labelled == 0
    with pytest.raises(ValueError, match="holds weak labels"):
        campaign.add(table[:300])
    exported = campaign.export("all.csv", predict=True)
    assert campaign.predict("all.csv").prediction.tolist() == exported.prediction.tolist()
    assert campaign.add("all.csv").labelled == campaign.status().n_labelled == 0
    assert campaign.export().label_original.tolist() == table.label.tolist()
    assert campaign.add(campaign.next().assign(label="billing")).labelled == 20


def test_second_files_are_joined_by_id(new, guessed, tickets):
    first = guessed[["id"]].assign(label=guessed.good)[::-1]
    first[:300].to_csv("prompt1.csv", index=False, sep=";")
    campaign = new(guessed[["id", "text"]], weak_label_file="prompt1.csv")
    assert (campaign.export().prompt1_label == "").tolist() == [True] * 100 + [False] * 300
    with pytest.raises(ValueError, match="holds weak labels"):
        campaign.add("prompt1.csv")
    more = pd.DataFrame({"id": ["new"], "text": ["Hello"], "label": ["account"]})
    with pytest.raises(ValueError, match="rename it prompt1_label"):
        campaign.append(more)
    assert campaign.predict(more).prediction[0] == "account"

    first.to_csv("prompt1.csv", index=False)
    guessed.to_csv("second.csv", index=False)
    campaign.update(weak_label_file="prompt1.csv")
    main(["update", "c", "--weak-label-file", "second.csv", "--weak-label-column", "poor"])
    table = campaign.export()
    assert list(campaign.status().weak_labels) == ["prompt1_label", "poor"]
    assert table.prompt1_label.tolist() == guessed.good.tolist()
    assert table.label.isna().all()

    first.assign(label="billing").to_csv("prompt1.csv", index=False)
    with pytest.raises(ValueError, match="other cells under the name 'prompt1_label'"):
        campaign.update(weak_label_file="prompt1.csv")
    assert campaign.export().equals(table)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weak_label_columns": ["lmm"]}, "no column 'lmm' to read as weak labels"),
        ({"weak_label_columns": ["text"]}, "holds texts"),
        ({"weak_label_columns": ["good"], "feature_columns": ["good"]}, "no feature"),
        ({"weak_label_columns": ["size"]}, "No cell of the column 'size' is one of the classes"),
        ({"weak_label_columns": ["good"], "fine_tune": True}, "fine-tuned model reads neither"),
        ({"weak_label_file": pd.DataFrame({"key": [1], "llm": "billing"})}, "the column 'id'"),
        ({"weak_label_file": pd.DataFrame({"id": ["x"], "llm": "billing"})}, "'x' is not in"),
        ({"weak_label_file": pd.DataFrame({"id": ["t1"] * 2, "llm": "billing"})}, "repeated"),
        ({"weak_label_file": pd.DataFrame({"id": ["t1"], "a": "", "b": ""})}, "Name the weak"),
        ({"weak_label_file": pd.DataFrame({"id": ["t1"], "text": "x", "a": ""})}, "another text"),
    ],
)
def test_mistakes_are_named_and_change_nothing(new, guessed, options, cause):
    table = guessed.assign(size="7")
    with pytest.raises(ValueError, match=cause):
        new(table, **options)
    assert not Path("c/campaign.sqlite").exists()
    campaign = new(table)
    before = campaign.status(), campaign.export()
    with pytest.raises(ValueError, match=cause):
        campaign.update(**options)
    assert campaign.status() == before[0]
    assert campaign.export().equals(before[1])


def test_init_with_guesses_in_both_files(new, guessed):
    second = guessed[["id"]].assign(label=guessed.poor)
    first = guessed[["id", "text"]].assign(label=guessed.good.str.strip("."))
    with pytest.raises(ValueError, match="If those are guesses too"):
        new(first, weak_label_columns=["label"], weak_label_file=second)
    campaign = new(guessed, weak_label_columns=["good", "label"], weak_label_file=second)
    assert list(campaign.status().weak_labels) == ["good", "joined_label"]


def test_guesses_follow_renamed_and_merged_classes(new, guessed, work):
    campaign = new(guessed, weak_label_columns=["good"])
    work(campaign, checks=True)
    before = campaign.status().weak_labels["good"].estimate
    campaign.update(rename_classes={"billing": "account", "account": "billing"})
    campaign.update(rename_classes={"delivery": "post"})
    assert campaign.status().weak_labels["good"].estimate == before
    predicted = campaign.predict(pd.DataFrame({"text": ["parcel courier"], "good": ["Delivery"]}))
    assert predicted.prediction[0] == "post"
    campaign.update(rename_classes={"post": "billing"})
    assert campaign.status().weak_labels["good"].estimate >= before


def test_new_columns_outdate_the_models_figure(new, guessed, work):
    campaign = new(guessed)
    work(campaign, checks=True)
    assert campaign.status(refresh=True).accuracy
    campaign.update(weak_label_columns=["good"])
    assert campaign.status().accuracy is None
    assert campaign.status().weak_labels["good"].estimate > 0.75


def test_feature_columns(new, tickets, work, tmp_path):
    table = tickets[["id"]].assign(
        text="Please help", team=tickets.truth.str[0], label=tickets.truth
    )
    table.loc[60:, "label"] = ""
    campaign = new(table, feature_columns="team")
    assert (campaign.export(predict=True).prediction == tickets.truth).all()
    assert len(campaign.next()) == len(campaign.suspects()) == 20
    assert len(campaign.search(for_class="billing")) == 20
    rows = pd.DataFrame({"Text": ["Hello"], "Team": ["D"]})
    assert campaign.predict(rows).prediction[0] == "delivery"
    for call in (campaign.predict, campaign.append):
        with pytest.raises(ValueError, match="no column 'team', which the model reads"):
            call(pd.DataFrame({"id": ["new"], "text": ["Hello"]}))
    campaign.model().save(tmp_path / "model")
    main(["update", "c", "--feature-column", ""])
    assert campaign.status().feature_columns == []


def test_numbers_and_several_labels(tmp_path, tickets, work, tiny_model):
    truth = tickets.set_index("id").truth
    numbers = truth.str.len() + np.arange(400) % 5
    cases = {
        "numbers": ({"numeric": True}, numbers, (numbers + 1).astype(str) + ".", "RMSE", 1),
        "labels": (
            {"multi_label": True, "classes": set(truth)},
            truth,
            truth + ", x",
            "micro F1",
            1,
        ),
    }
    for name, (options, labels, guesses, metric, figure) in cases.items():
        table = tickets[["id", "text"]].assign(llm=guesses.tolist())
        options |= {"weak_label_columns": ["llm"], "model": tiny_model()}
        campaign = Campaign.create(tmp_path / name, table, **options)
        assert campaign.next(suggest=True).suggestion.notna().sum() > 10
        work(campaign, truth=labels, checks=True)
        found = campaign.status().weak_labels["llm"]
        assert (found.metric, found.estimate) == (metric, pytest.approx(figure, abs=0.02))


def test_finding_a_class_starts_from_the_guesses(new, guessed, tickets):
    table = guessed.assign(text=[f"{'word ' * 70}{n}" for n in range(400)])[:120]
    batch = new(table, weak_label_columns=["good"], find="billing").next()
    assert (tickets.set_index("id").truth[batch.id] == "billing").mean() > 0.7


def test_images(tmp_path, tiny_image_model):
    from PIL import Image

    for n in range(12):
        Image.new("L", (16, 16), 20 * n).save(tmp_path / f"{n}.png")
    guesses = ["dark"] * 6 + ["light"] * 6
    pd.DataFrame({"file": [f"{n}.png" for n in range(12)], "llm": guesses}).to_csv(
        tmp_path / "t.csv"
    )
    options = {"image_column": "file", "weak_label_columns": ["llm"], "model": tiny_image_model()}
    campaign = Campaign.create(
        tmp_path / "c", tmp_path / "t.csv", classes=["dark", "light"], **options
    )
    assert campaign.export(predict=True).prediction.tolist() == guesses
    assert campaign.predict(tmp_path / "t.csv").prediction.tolist() == guesses
    assert len(campaign.next()) == 12
