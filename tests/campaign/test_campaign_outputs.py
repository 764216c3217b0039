"""A batch or an export replaces a file only if the campaign holds everything that is in it."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.comments import Comment
from openpyxl.styles import PatternFill

from modal_bemps import Campaign
from modal_bemps.campaign import rounds
from modal_bemps.labels.classes import SingleLabel
from modal_bemps.tables.reading import read_table
from modal_bemps.tables.writing import write_table

RELEASE = Path(__file__).parents[1] / "released" / "0.1"
SOURCE = "id,text,label\n007,=one,\n8,two,\n9,three,\n10,1.50,\n"
SUFFIXES = ["csv", "tsv", "jsonl", "parquet", "xlsx"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fixed_predictions(monkeypatch):
    committee = SimpleNamespace(
        label_kind=SingleLabel(),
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


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,text,label\n8,two,a\n", "never added"),
        ("id,text,label\n8,two,typo\n", "row 2"),
        ("id,text,answer\n8,two,a\n", "column 'answer'"),
        ("id,text,label,\n8,two,,a\n", "column 'column 4'"),
        ("id,text,label\n8,two,,a\n", "4 cells"),
        ("id,text,label,note\n8,two,,\n", "column 'note'"),
        ("id,text,label\n8,two?,\n", "text in row 2"),
        ("id,text,label\n8,two,\n,ask Ann,\n", "Row 3 has no id"),
        ("id,text,label\n8,two,\n11,a new one,\n", "not in this campaign"),
        ("Ann's half\nid,text,label\n8,two,\n", "above its header"),
        ("key,text,label\n8,two,a\n", "not a batch"),
        ("Buy milk\n", "not a batch"),
        ("\0\1\2", "not text"),
    ],
)
def test_what_a_person_added_is_kept_unless_forced(content, cause):
    campaign = start()
    Path("b.csv").write_text(content)
    assert_kept(campaign, "b.csv", cause)
    campaign.export("b.csv", force=True)
    assert len(read_table("b.csv")) == 4


@pytest.mark.parametrize("edit", ["sheet", "hidden sheet", "comment", "colour", "label"])
def test_work_in_a_workbook(edit):
    campaign = start()
    campaign.next("b.xlsx")
    book = openpyxl.load_workbook("b.xlsx")
    book.create_sheet("Notes").sheet_state = "hidden" if edit == "hidden sheet" else "visible"
    book.active["C2"] = "a"
    if edit == "comment":
        book.active["B2"].comment = Comment("Unsure", "Ann")
    elif edit == "colour":
        book.active["B2"].fill = PatternFill("solid", fgColor="FFFF00")
    elif edit != "label":
        book["Notes"]["A1"] = "Ask about refunds"
    book.save("b.xlsx")
    campaign.add("b.xlsx")
    if edit == "label":
        assert_replaced(campaign, "b.xlsx")
    else:
        assert_kept(campaign, "b.xlsx", "sheets|comments")


@pytest.mark.parametrize(
    "content",
    [
        "",
        "\n \n",
        "id,text,label\n",
        "id,label\n8,a\n",
        "Label;ID;Text\n;7;=one\n;10;1,5\n A ;8;two\n",
        '"","id","text","label"\n"1",8,"two","b"\n"2",9,"three",NA\n',
    ],
)
def test_a_file_with_nothing_new_is_replaced(content):
    campaign = start()
    campaign.label(8, "a")
    campaign.label(8, "b")
    Path("b.csv").write_text(content)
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
def test_our_own_output_is_replaced_under_any_name(suffix, content, options):
    campaign, file, copy = start(content, **options), f"a.{suffix}", f"b.{suffix}"
    for write in (campaign.export, campaign.next):
        write(file)
        shutil.copy(file, copy)
        assert_replaced(campaign, file)
        assert_replaced(campaign, copy)


@pytest.mark.parametrize("name", ["batch.csv", "batch.xlsx", "export.csv", "predictions.csv"])
def test_the_releases_output_is_replaced_and_its_source_is_not(name):
    campaign = Campaign(shutil.copytree(RELEASE / "campaign", "c"))
    assert_replaced(campaign, shutil.copy(RELEASE / name, name))
    for new_name in ("tickets.csv", "renamed.csv"):
        assert_kept(campaign, shutil.copy(RELEASE / "tickets.csv", new_name), "original file")


@pytest.mark.parametrize(
    "content", [SOURCE, "\ufeff" + SOURCE.replace("\n", "\r\n").replace("=", ""), "text\na\nb\nc\n"]
)
def test_the_source_is_known_wherever_it_is(content):
    campaign = start(content)
    campaign.export("out.csv")
    with pytest.raises(FileExistsError, match="original file"):
        campaign.next("work/pool.csv", force=True)
    Path("work").rename("moved")
    campaign = Campaign("moved/c")
    assert_kept(campaign, "moved/pool.csv", "original file")
    assert_kept(campaign, Path("moved/pool.csv").rename("other.csv"), "original file")
    assert_replaced(campaign, "out.csv")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("column", "cause"), [("prediction", "predictions"), ("who", "'who' in row"), ("label", None)]
)
def test_an_edited_export(fixed_predictions, suffix, column, cause):
    campaign, file = start("text,label,who\none,a,Ann\ntwo,b,Bob\nthree,,Cy\n"), f"out.{suffix}"
    table = campaign.export(file, predict=True)
    table.loc[0, column] = "b"
    write_table(table[::-1], file)
    campaign.add(file)
    if cause:
        assert_kept(campaign, file, cause)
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
