"""Appending rows, changing classes, reviewing, searching and predicting."""

import io
import shutil
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from commands import killed_after, posix, run

from modal_bemps import Campaign, FewShotCommittee
from modal_bemps.cli.main import main
from modal_bemps.tables import reading
from modal_bemps.tables.reading import read_table
from modal_bemps.tables.writing import write_table

RIS = "TY  - JOUR\r\nT1  - Nudges\r\nAU  - A\r\nAU  - B\r\nN2  - They\r\n work\r\nER  - \r\n\r\n"


@pytest.fixture
def labelled(new, tickets):
    return new(tickets.assign(label=tickets.truth.where(tickets.index < 90)))


def test_rename_merge_and_remove(labelled, work):
    work(labelled, 2)
    before, given = labelled.status(), labelled.answers(history=True)
    labelled.update(rename_classes={"Billing": "account", "account": "billing"})
    swapped = labelled.status()
    assert (swapped.counts["billing"], swapped.accuracy) == (
        before.counts["account"],
        before.accuracy,
    )
    assert main(["update", "c", "--add-classes", "x", "--rename-class", "billing=ACCOUNT"]) == 0
    n_delivery = before.counts["delivery"]
    assert labelled.status().counts == {"account": 130 - n_delivery, "delivery": n_delivery, "x": 0}
    labelled.update(remove_classes=["delivery"])
    assert labelled.status().n_labelled == 130 - n_delivery
    assert labelled.answers(history=True)[["id", "time"]].equals(given[["id", "time"]])
    assert set(labelled.next(suggest=True).suggestion) <= {"account", "x", None}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rename_classes": {"biling": "x"}}, "Did you mean 'billing'"),
        ({"rename_classes": {"billing": " "}}, "empty name"),
        ({"remove_classes": ["billing", "account"]}, "at least 2"),
        ({"remove_classes": ["billing"], "rename_classes": {"account": "billing"}}, "removed and"),
        ({"remove_classes": ["billing"], "find": "billing"}, "not a class"),
        ({"remove_classes": ["billing"], "check_share": 2}, "check_share"),
    ],
)
def test_a_refused_update_changes_nothing(labelled, change, cause):
    before = labelled.status()
    with pytest.raises(ValueError, match=cause):
        labelled.update(**change)
    assert labelled.status() == before


def test_review_finds_a_wrong_label_and_does_not_ask_twice(new, tickets, monkeypatch, capsys):
    word = tickets.text.str.split().str[0]
    clean = word.map(tickets.groupby(word).truth.agg(lambda names: names.mode()[0]))
    labels = clean.where(tickets.index < 90)
    labels[7] = "billing" if labels[7] != "billing" else "account"
    campaign = new(tickets.assign(label=labels))
    first, second = campaign.suspects(2).itertuples()
    assert (first.id, first.suggestion) == ("t7", clean[7])
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{campaign.classes.index(clean[7]) + 1} "))
    assert main(["review", "c", "-n", "2"]) == 0
    assert f"Label: {labels[7]}   Suggestion: {clean[7]}" in capsys.readouterr().out
    assert campaign.export().label[:90].tolist() == clean[:90].tolist()
    assert not {"t7", second.id} & set(campaign.suspects(90).id)


def test_search_by_words_and_by_likeness(new, minilm, monkeypatch):
    texts = [
        "Refunds take ages",
        "a refund, or my lawyer calls",
        "Prefund it",
        "I will sue you",
        "好的退款",
        "Nice hat",
        "refund",
    ]
    campaign = new(pd.DataFrame({"text": texts}), model=minilm)
    campaign.label(7, "billing")
    assert campaign.search("REFUND lawyer").id.tolist() == ["2", "1"]
    assert campaign.search('"my lawyer" 退款 (%').id.tolist() == ["5", "2"]
    assert campaign.search("hat sue", like=2).id.tolist() == ["4", "6"]
    assert campaign.search(like=7, n=2).id.sort_values().tolist() == ["1", "2"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("12"))
    assert main(["search", "c", "refund", "--label"]) == 0
    assert campaign.export().label[:2].tolist() == ["billing", "account"]


def test_predict_keeps_the_columns_and_the_model_needs_no_campaign(labelled):
    table = pd.DataFrame({"Text": ["parcel courier", "login"], "prediction": "old"}, index=[5, 3])
    result = labelled.predict(table)
    assert list(result) == [
        "Text",
        "prediction_original",
        "prediction",
        "confidence",
        "second_prediction",
        "second_confidence",
    ]
    assert result.prediction.to_dict() == {5: "delivery", 3: "account"}
    assert (result.second_confidence < result.confidence).all()
    assert len(labelled.export(only_labelled=True, predict=True)) == 90
    labelled.model().save("model")
    shutil.rmtree("c")
    assert FewShotCommittee.load("model").predict(table.Text).tolist() == ["delivery", "account"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_a_large_file_is_predicted_in_parts_with_the_same_result(
    labelled, tickets, monkeypatch, suffix
):
    write_table(tickets[:25].assign(note='a "b",\nc é'), f"in.{suffix}")
    assert main(["predict", "c", f"in.{suffix}", "-o", f"whole.{suffix}"]) == 0
    monkeypatch.setattr(reading, "PART_ROWS", 10)
    assert [len(part) for part in reading.read_in_parts(f"in.{suffix}")] == [10, 10, 5]
    assert main(["predict", "c", f"in.{suffix}", "-o", f"parts.{suffix}"]) == 0
    whole, in_parts = (read_table(f"{name}.{suffix}") for name in ("whole", "parts"))
    assert whole.iloc[:, :5].equals(in_parts.iloc[:, :5])
    assert main(["predict", "c", f"in.{suffix}", "-o", f"in.{suffix}", "--force"]) == 1


def test_title_and_abstract_are_read_together(new):
    Path("refs.ris").write_text(RIS + RIS.replace("T1", "TI").replace("Nudges", "More"), newline="")
    campaign = new("refs.ris")
    assert campaign.text(1) == "Nudges\n\nThey work"
    assert campaign.export("out.csv").authors.tolist() == ["A; B"] * 2
    assert campaign.add(read_table("out.csv").assign(label="billing")).labelled == 2
    assert campaign.append("refs.ris").repeats == ["1", "2"]
    Path("cut.ris").write_text(RIS + "TY  - JOUR\nTI  - Cut short\n")
    with pytest.raises(ValueError, match="lack the last line"):
        campaign.append("cut.ris")


def test_any_columns_can_be_read_together(new, caplog):
    table = pd.DataFrame({"subject": ["Hi", ""], "text": ["one", "two"]})
    campaign = new(table, text_column=["Subject", "text"])
    assert campaign.next("b.csv").sort_values("id").text.tolist() == ["Hi\n\none", "two"]
    campaign.add(campaign.export().assign(label="billing"))
    assert not caplog.text
    assert len(campaign.predict(table)) == 2


@pytest.mark.parametrize("n_classes", [3, 77])
def test_a_workbook_has_a_drop_down_suggestions_and_other_columns(new, n_classes, caplog):
    classes = ["=1+1", "a, b", *(f"class number {n}" for n in range(n_classes - 2))]
    campaign = new(classes=classes)
    assert main(["next", "c", "-o", "b.xlsx", "--suggest", "--show", "Truth"]) == 0
    book = openpyxl.load_workbook("b.xlsx")
    assert [cell.value for cell in book.active[1]] == ["id", "text", "label", "suggestion", "truth"]
    (rule,) = book.active.data_validations.dataValidation
    name, cells = rule.formula1.split("!")
    assert [(c.value, c.data_type) for (c,) in book[name][cells]] == [
        (n, "s") for n in [*classes, "skip"]
    ]
    assert str(rule.sqref) == "C2:C21"
    book.active["C2"] = "a, b"
    book.save("b.xlsx")
    assert campaign.add("b.xlsx") == (1, 0, 0, 19, [])
    assert len(campaign.next("b.xlsx")) == 19
    assert not caplog.text


@posix
@pytest.mark.parametrize(
    ("function", "command"),
    [
        ("campaign.rows store_rows", "append c more.csv"),
        ("campaign.class_changes _store_changes", "update c --rename-class billing=account"),
        ("campaign.class_changes _store_changes", "update c --remove-classes billing"),
        ("campaign.answers record", "label c --id t1 --name Ann"),
        ("campaign.session _hand_out", "next c -o b.csv --name Ann"),
    ],
)
def test_a_killed_write_changes_nothing(labelled, function, command):
    Path("more.csv").write_text("id,text,label\nn1,a,billing\n")
    before = Path("c/campaign.sqlite").read_bytes()
    kill = killed_after(*f"modal_bemps.{function}".split())
    assert run(*command.split(), before=kill, keys="1").returncode == -9
    labelled.status()
    assert Path("c/campaign.sqlite").read_bytes() == before


@posix
def test_a_killed_migration_is_done_again(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released/0.1/campaign", tmp_path / "c")
    kill = killed_after("modal_bemps.campaign.database", "_apply_migrations")
    assert run("status", folder, before=kill).returncode == -9
    assert Campaign(folder).status().counts == {"billing": 3, "account": 1, "delivery": 1}


@pytest.fixture
def with_new_class(new):
    campaign = new(multi_label=True)
    for id in "t0", "t1", "t2":
        campaign.label(id, ["billing"], name="Ann")
    campaign.update(add_classes=["legal"])
    campaign.label("t3", ["legal"])
    return campaign


def test_rows_labelled_before_a_new_class_are_offered_again(with_new_class):
    campaign = with_new_class
    campaign.update(rename_classes={"legal": "law"})
    assert "class law came after the labels of 3 rows" in campaign.status().advice
    assert campaign.status().n_labelled == 4
    with pytest.raises(ValueError, match="shares would be wrong"):
        campaign.shares()
    campaign.add(campaign.export())  # An export that comes back is no review.
    assert campaign.suspects().id.tolist() == ["t0", "t1", "t2"]

    campaign.label("t0", ["billing"], name="Ann")
    campaign.label("t1", ["billing", "law"], name="Bo")
    assert main(["review", "c", "--output", "review.csv"]) == 0
    assert "t2" in Path("review.csv").read_text() and "t1" not in Path("review.csv").read_text()
    assert main(["add", "c", "review.csv"]) == 0
    assert campaign.status().earlier_labels is None
    assert campaign.export().label[:3].tolist() == ["billing", "billing;law", "billing"]


@pytest.mark.parametrize("options", [["--confirm-labels"], ["--remove-classes", "legal"]])
def test_no_row_waits_once_the_new_class_is_settled(with_new_class, options):
    assert main(["update", "c", *options]) == 0
    with_new_class.update(skipped_as="other")
    assert with_new_class.status().earlier_labels is None
