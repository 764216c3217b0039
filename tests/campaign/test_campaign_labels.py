"""Starting a campaign, giving and correcting labels, and exporting. No model is needed."""

import json
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from modal_bemps import Campaign
from modal_bemps.data.tables import read_table

CLASSES = ["billing", "card payment"]


def sheet(*rows, columns=("id", "label")):
    return pd.DataFrame(rows, columns=list(columns))


def labels(campaign):
    return campaign.export().label.tolist()


@pytest.fixture
def start(tmp_path):
    def start(content="id,text\n007,a\n8,b\n=9,=c\n", classes=CLASSES, **options):
        (tmp_path / "pool.csv").write_text(content)
        return Campaign.create(
            tmp_path / "c #1?", tmp_path / "pool.csv", classes=classes, **options
        )

    return start


def test_default_columns_in_any_case_and_seed_labels(start):
    campaign = start("Note, LABEL ,Text,Id\nx, Card  Payment ,NA,007\ny,,null,8\n")
    assert campaign.export().to_dict("list") == {
        "Note": ["x", "y"],
        "label": ["card payment", None],
        "Text": ["NA", "null"],
        "Id": ["007", "8"],
    }


def test_rows_are_numbered_and_classes_found(start):
    campaign = start("text,label\na,Spam\n\nb,spam\nc,spam\nd,ham\n", classes=None)
    assert campaign.export().id.tolist() == ["1", "2", "3", "4"]
    assert campaign.status().counts == {"ham": 1, "spam": 3}


def test_the_named_label_column_counts_in_the_original_and_label_in_an_export(start, tmp_path):
    campaign = start("id,text,kind,label\n1,a,,x\n2,b,,y\n", label_column="kind")
    (tmp_path / "pool.csv").write_text("id,text,kind,label\n1,a,billing,x\n2,b,,y\n")
    campaign.add(tmp_path / "pool.csv")
    assert labels(campaign) == ["billing", None]
    campaign.add(campaign.export().assign(label="card payment"))
    assert labels(campaign) == ["card payment"] * 2


def test_named_columns_and_names_that_are_taken(start):
    content = "id,body,kind,Label,label_original\n1,a,billing,x,p\n1,b,,y,q\n"
    campaign = start(content, id_column="", text_column="BODY", label_column="kind")
    campaign.label(1, "card payment")
    assert campaign.export().iloc[0].to_dict() == {
        "id": "1",
        "id_original": "1",
        "body": "a",
        "kind": "billing",
        "Label_original": "x",
        "label_original": "p",
        "label": "card payment",
    }


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("id,text\n1,a\n1,b", {}, "row 3: the id '1' is repeated from row 2"),
        ("id,text\n1,a\n,b", {}, "row 3: the id is empty"),
        ("text,label\na,biling", {}, "row 2: the label 'biling' .* Did you mean 'billing'"),
        ("body\na", {}, "no column 'text'.*--text-column"),
        ("Tickets, May\ntext,who\na,b", {}, "if row 2 is the header, delete the rows above"),
        ("text\na", {"id_column": "key"}, "no column 'key'"),
        ("text\na", {"text_column": "text", "label_column": "text"}, "different columns"),
        ("text\n", {}, "no rows"),
        ("text\na", {"classes": None}, "at least 2 classes"),
        ("text\na", {"classes": ["a", "A "]}, "both 'a' and 'A'"),
        ("text\na", {"batch_size": 0}, "batch_size"),
        ("text\na", {"strategy": "best"}, "strategy"),
    ],
)
def test_a_refused_init_leaves_nothing(start, tmp_path, content, options, cause):
    with pytest.raises(ValueError, match=cause):
        start(content, **options)
    assert [file.name for file in tmp_path.iterdir()] == ["pool.csv"]


def test_init_never_overwrites(start):
    campaign = start()
    campaign.label("8", "billing")
    with pytest.raises(FileExistsError, match="already holds a campaign"):
        start("text\nother")
    assert labels(campaign) == [None, "billing", None]


def test_add_is_harmless_when_repeated_and_reports_changes(start):
    campaign, first = start(), sheet(("8", " BILLING"), ("007", ""), ("'=9", "Skip"))
    assert campaign.add(first) == (1, 1, 0, 1, [])
    assert campaign.add(first) == (0, 0, 2, 1, [])
    report = campaign.add(sheet(("8", "card payment"), ("=9", "")))
    assert report.changed == [("8", "billing", "card payment")]
    assert labels(campaign) == [None, "card payment", None]
    assert campaign.status().n_skipped == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (("007", "other"), "the label 'other' is not a class"),
        (("99", "billing"), "the id '99' is not in this campaign"),
        (("8.0", "billing"), "the id '8.0' is repeated from row 1"),
        (("", "billing"), "the id is empty"),
    ],
)
def test_add_is_all_or_nothing(start, row, cause):
    campaign = start()
    with pytest.raises(ValueError, match=f"row 2: {cause}"):
        campaign.add(sheet(("8", "billing"), row))
    assert labels(campaign) == [None] * 3


@pytest.mark.parametrize("cell", [7, 7.0, "7", "7.0", "7,00", " 007 ", "7.00E+00"])
def test_an_id_that_a_spreadsheet_made_a_number(start, cell):
    campaign = start()
    campaign.add(sheet((cell, "billing")))
    assert campaign.export().iloc[0].tolist() == ["007", "a", "billing"]


def test_two_ids_that_fit_are_ambiguous(start):
    with pytest.raises(ValueError, match="fits both '007' and '07'"):
        start("id,text\n007,a\n07,b").add(sheet((7, "billing")))


def test_an_exact_id_is_doubted_when_it_may_be_another(start):
    campaign, columns = start("id,text\n007,a\n7,b", strategy="random"), ("id", "text", "label")
    with pytest.raises(ValueError, match="may be '007'"):
        campaign.add(sheet((7, "a", "billing"), columns=columns))
    campaign.next()
    with pytest.raises(ValueError, match="may be '007'"):
        campaign.add(sheet((7, "billing")))
    campaign.add(sheet((7, "b", "billing"), columns=columns))
    assert labels(campaign) == [None, "billing"]


@pytest.mark.parametrize("cell", ["1.23457E+18", "1234567890123450000"])
def test_long_ids_that_excel_rounded_are_matched_by_their_text(start, cell):
    campaign = start("id,text\n1234567890123456789,a\n1234567890123456790,b", strategy="random")
    campaign.next()
    rows = (cell, "b", "billing"), (cell, "a", "card payment")
    campaign.add(sheet(*rows, columns=("id", "text", "label")))
    assert labels(campaign) == ["card payment", "billing"]


def test_edited_texts_are_noticed_and_shuffled_ones_refused(start, caplog):
    campaign, columns = start(), ("id", "text", "label")
    with pytest.raises(ValueError, match="the id is '8', but the text is that of '007'"):
        campaign.add(sheet(("8", "a", "billing"), ("007", "b", ""), columns=columns))
    campaign.add(sheet(("8", "edited", "billing"), ("=9", "'=c", "billing"), columns=columns))
    assert "differs from the campaign's in 1 of the rows" in caplog.text
    assert campaign.export().text.tolist() == ["a", "b", "=c"]


def test_another_campaigns_sheet_is_refused(start):
    campaign = start("text\nWhere is my card?\nI was charged twice\nПривет мир\n")
    other = sheet((1, "billing"), (2, "billing"), (3, "billing"))
    with pytest.raises(ValueError, match=r"row 1: .* 3 of the 3 .* another campaign"):
        campaign.add(other.assign(text=["Can I close my account?", "No login", "Пока"]))
    assert labels(campaign) == [None] * 3
    for texts in [
        ["Where is my new card?", "I was charged 2x", "?????? ???"],
        ["Where is my card?", "Rewritten", "Ïðèâåò ìèð"],
    ]:
        campaign.add(other.assign(text=texts))
    assert labels(campaign) == ["billing"] * 3


def test_texts_from_a_column_named_label_are_not_taken_for_edited(start, caplog):
    campaign = start("id,label\n1,a\n2,b\n", text_column="label")
    assert campaign.add(campaign.export().assign(label="billing")).labelled == 2
    assert not caplog.text


def test_classes_that_spreadsheets_change(start):
    campaign = start(classes=["+", "01", "skip"])
    campaign.add(sheet(("007", "'+"), ("8", "1.0"), ("=9", "SKIP")))
    assert labels(campaign) == ["+", "01", "skip"]


def test_classes_and_settings_can_change(start):
    campaign = start()
    campaign.update(add_classes=["Billing", "other'); --"], batch_size=3)
    with pytest.raises(ValueError, match="strategy"):
        campaign.update(add_classes=["lost"], strategy="best")
    assert campaign.classes == [*CLASSES, "other'); --"]
    assert campaign.status().batch_size == 3


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_a_sheet_goes_out_and_comes_back(start, tmp_path, suffix):
    campaign, file = start(strategy="random"), tmp_path / f"batch.{suffix}"
    batch = campaign.next(file)
    returned = read_table(file)
    assert list(returned) == ["id", "text", "label"]
    assert campaign.add(returned.assign(label=["billing", "", "billing"])[::-1]).labelled == 2
    assert Campaign(campaign.folder).next(file).id.tolist() == [batch.id[1]]
    campaign.export(file)
    assert campaign.add(file) == (0, 0, 2, 1, [])


def test_no_output_replaces_labels_that_were_never_added(start, tmp_path):
    campaign, file = start(), tmp_path / "batch.csv"
    for content, cause in [("id,label\n8,biling\n", "row 2"), ("id,label\n8,billing\n", "never")]:
        file.write_text(content)
        for write in (campaign.next, campaign.export):
            with pytest.raises(FileExistsError, match=cause):
                write(file)
        assert file.read_text() == content
    campaign.add(file)
    campaign.label("8", "card payment")
    campaign.export(file)
    assert "card payment" in file.read_text()
    with pytest.raises(FileExistsError, match="original file"):
        campaign.export(tmp_path / "pool.csv")


def test_json_lines_hold_null_for_no_label(start, tmp_path):
    start().export(tmp_path / "out.jsonl")
    last = (tmp_path / "out.jsonl").read_text().splitlines()[-1]
    assert json.loads(last) == {"id": "=9", "text": "=c", "label": None}


def test_predicting_needs_two_classes(start):
    with pytest.raises(ValueError, match="at least 2 classes"):
        start().export(predict=True)


def test_files_that_are_not_this_format(start, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no campaign"):
        Campaign(tmp_path)
    file = start().folder / "campaign.sqlite"
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(ValueError, match="format version 2"):
        Campaign(file.parent)
    file.write_text("Not a database at all. " * 20)
    with pytest.raises(ValueError, match="damaged"):
        Campaign(file.parent)
