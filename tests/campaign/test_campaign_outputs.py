"""A batch or an export replaces a file only if the campaign holds everything that is in it."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.comments import Comment
from openpyxl.styles import Font, PatternFill

from modal_bemps import Campaign
from modal_bemps.campaign import outputs, rounds, sheets
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.tables.reading import read_table
from modal_bemps.tables.writing import write_table

RELEASE = Path(__file__).parents[1] / "released" / "0.2"
SOURCE = "id,text,label\n007,=one,\n8,two,\n9,three,\n10,1.50,\n"
SUFFIXES = ["csv", "tsv", "jsonl", "parquet", "xlsx"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fixed_predictions(monkeypatch):
    committee = SimpleNamespace(
        label_kind=ClassLabel(),
        classes_=np.array(["a", "b"]),
        predict_proba=lambda X: np.tile([0.875, 0.125], (len(X), 1)),
    )
    monkeypatch.setattr(rounds, "fitted_model", lambda *_: committee)


def start(content=SOURCE, **options):
    Path("work").mkdir()
    Path("work/pool.csv").write_text(content, encoding="utf-8", newline="")
    options = {
        "classes": ["a", "b"],
        "strategy": "random",
        "batch_size": 2,
        "fine_tune": True,
    } | options
    return Campaign.create("work/c", "work/pool.csv", **options)


def assert_kept(campaign, file, cause):
    before = Path(file).read_bytes()
    for write in (campaign.next, campaign.export):
        with pytest.raises(FileExistsError, match=f"(?s)--force.*{cause}"):
            write(file)
    assert Path(file).read_bytes() == before


def assert_replaced(campaign, file):
    assert len(campaign.next(file)) == len(read_table(file)) == campaign.status().n_pending


def add_as_saved(campaign, content):
    """Export to b.csv, and add what a person then saved there."""
    campaign.export("b.csv")
    Path("b.csv").write_text(content)
    campaign.add("b.csv")


FILLED_IN = "id,text,label\n007,=one,\n8,two,a\n9,three,\n10,1.50,\n"


@pytest.mark.parametrize("content", [FILLED_IN, "id,text,label\n8,two,typo\n", "Milk\n", "\0\1\2"])
def test_a_file_that_was_never_added_is_kept_unless_forced(content):
    campaign = start()
    campaign.export("b.csv")
    Path("b.csv").write_text(content)
    assert_kept(campaign, "b.csv", "never added")
    campaign.export("b.csv", force=True)
    assert len(read_table("b.csv")) == 4


def test_a_sheet_that_add_refused_is_kept():
    campaign = start()
    with pytest.raises(ValueError, match="row 4"):
        add_as_saved(campaign, FILLED_IN.replace("three,", "three,typo"))
    assert_kept(campaign, "b.csv", "never added")


def test_a_sheet_that_was_filled_in_further_is_kept():
    campaign = start()
    add_as_saved(campaign, FILLED_IN)
    Path("b.csv").write_text(FILLED_IN.replace("three,", "three,b"))
    assert_kept(campaign, "b.csv", "never added")


def test_a_sheet_that_is_saved_while_it_is_added_is_kept(monkeypatch):
    def read_then_save(*arguments, **options):
        table = read_table(*arguments, **options)
        Path("b.csv").write_text(FILLED_IN.replace("three,", "three,b"))
        return table

    campaign = start()
    monkeypatch.setattr(sheets, "read_table", read_then_save)
    add_as_saved(campaign, FILLED_IN)
    assert_kept(campaign, "b.csv", "never added")


def test_a_sheet_with_a_label_that_was_left_out_is_kept():
    campaign = start()
    campaign.label(8, "a")
    campaign.label(8, "b")
    add_as_saved(campaign, FILLED_IN)
    assert_kept(campaign, "b.csv", "left out")


@pytest.mark.parametrize(
    "content",
    [
        FILLED_IN.replace("label", "label,note"),
        FILLED_IN.replace("label", "label,").replace("two,a", "two,a,unsure"),
        FILLED_IN.replace("two", "two?"),
        FILLED_IN.replace("three", "NA"),
        FILLED_IN + ",ask Ann,\n",
        "Ann's half\n" + FILLED_IN,
        "id,label\n8,a\n",
    ],
)
def test_what_a_person_wrote_beside_the_labels_is_kept_after_add(content):
    campaign = start()
    add_as_saved(campaign, content)
    assert campaign.status().n_labelled == 1
    assert_kept(campaign, "b.csv", "more than add took")


@pytest.mark.parametrize(
    "edit", ["sheet", "hidden sheet", "comment", "colour", "red", "struck", "link", "label"]
)
def test_work_in_a_workbook(edit):
    campaign = start()
    campaign.next("b.xlsx")
    book = openpyxl.load_workbook("b.xlsx")
    book.active["C2"] = "a"
    if edit == "comment":
        book.active["B2"].comment = Comment("Unsure", "Ann")
    elif edit == "colour":
        book.active["B2"].fill = PatternFill("solid", fgColor="FFFF00")
    elif edit in ("red", "struck"):
        book.active["B2"].font = Font(color="FF0000") if edit == "red" else Font(strike=True)
    elif edit == "link":
        book.active["B2"].hyperlink = "notes.txt"
    elif edit != "label":
        book.create_sheet("Notes")["A1"] = "Ask about refunds"
        book["Notes"].sheet_state = "hidden" if edit == "hidden sheet" else "visible"
    book.save("b.xlsx")
    campaign.add("b.xlsx")
    if edit == "label":
        assert_replaced(campaign, "b.xlsx")
    else:
        assert_kept(campaign, "b.xlsx", "more than add took")


@pytest.mark.parametrize(
    "content",
    [FILLED_IN, "label;id;text\r\n;10;1,5\r\n A ;8;two \r\n;7;'=one\r\nskip;9;three\r\n\r\n"],
)
def test_a_sheet_with_only_new_labels_is_replaced_after_add(content):
    campaign = start()
    add_as_saved(campaign, content)
    assert_replaced(campaign, "b.csv")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_batch_with_other_columns_is_replaced_round_after_round(suffix):
    campaign, file = start("text,who\none,Ann\ntwo,-Bob\nthree,\nfour,007\n"), f"b.{suffix}"
    for _ in range(2):
        batch = campaign.next(file, suggest=True, show=["who"])
        write_table(batch.assign(label="a"), file)
        campaign.add(file)
    assert len(campaign.export(file)) == campaign.status().n_labelled == 4


def test_a_long_table_is_replaced_only_unchanged(monkeypatch):
    monkeypatch.setattr(outputs, "MAX_SHEET_ROWS", 3)
    campaign = start()
    campaign.export("b.csv")
    campaign.add("b.csv")
    add_as_saved(campaign, FILLED_IN)
    assert_kept(campaign, "b.csv", "more than add took")


def test_an_empty_file_is_replaced():
    campaign = start()
    Path("b.csv").touch()
    assert_replaced(campaign, "b.csv")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("content", "options"),
    [
        (SOURCE, {}),
        ("text\n=one\n'=two\nthree\n", {}),
        (
            "key,id,body,text,=x\n1,p,one,q,-y\n2,r,two,s,\n",
            {"id_column": "key", "text_column": "body"},
        ),
        ("text,kind,label,prediction\none,,x,p\ntwo,,y,q\n", {"label_column": "kind"}),
        ("id,label\n1,one\n2,two\n", {"text_column": "label"}),
    ],
)
def test_our_own_output_is_replaced_under_its_name(suffix, content, options):
    campaign, file = start(content, **options), f"a.{suffix}"
    for write in (campaign.export, campaign.next):
        write(file)
        assert_kept(campaign, shutil.copy(file, f"copy.{suffix}"), "never added")
        assert_replaced(campaign, file)


def test_an_export_of_the_last_release_is_replaced():
    campaign = Campaign(shutil.copytree(RELEASE / "campaign", "c"))
    assert_replaced(campaign, shutil.copy(RELEASE / "export.csv", "export.csv"))


@pytest.mark.parametrize(
    "content", [SOURCE, "\ufeff" + SOURCE.replace("\n", "\r\n").replace("=", ""), "text\na\nb\nc\n"]
)
def test_the_source_is_kept_wherever_it_is(content):
    campaign = start(content)
    campaign.export("out.csv")
    with pytest.raises(FileExistsError, match="original file"):
        campaign.next("work/pool.csv", force=True)
    Path("work").rename("moved")
    campaign = Campaign("moved/c")
    assert_kept(campaign, "moved/pool.csv", "never added")
    if "label" in content:
        campaign.add("moved/pool.csv")
        assert_kept(campaign, "moved/pool.csv", "more than add took")
    assert_kept(campaign, Path("moved/pool.csv").rename("other.csv"), "never added")
    assert_replaced(campaign, "out.csv")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("column", ["prediction", "who", "label"])
def test_an_edited_export(fixed_predictions, suffix, column):
    campaign, file = start("text,label,who\none,a,Ann\ntwo,b,Bob\nthree,,Cy\n"), f"out.{suffix}"
    table = campaign.export(file, predict=True)
    table.loc[0, column] = "b"
    write_table(table[::-1], file)
    campaign.add(file)
    if column != "label":
        assert_kept(campaign, file, "edited cells")
    else:
        assert len(campaign.export(file)) == len(read_table(file)) == 3


def test_a_file_that_is_saved_during_training_is_kept(monkeypatch):
    campaign, offer = start(), rounds.offer_batch
    work = pd.DataFrame({"id": [8], "label": "a"})
    monkeypatch.setattr(
        rounds, "offer_batch", lambda *a: (offer(*a), work.to_csv("b.csv", index=False))
    )
    with pytest.raises(FileExistsError, match="never added"):
        campaign.next("b.csv")
