"""Starting a campaign, giving and correcting labels, and exporting. No model is needed."""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import PureWindowsPath

import pandas as pd
import pytest

from modal_bemps import Campaign
from modal_bemps.campaign import database
from modal_bemps.tables.reading import read_table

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


@pytest.mark.parametrize(
    ("cells", "classes", "expected", "notice"),
    [
        (["1", "0", "NA"], None, ["1", "0", None], "'NA' is read as no label in 1 of the rows"),
        (["1", "0", "nan"], ["0", "1"], ["1", "0", None], "'nan' is read as no label"),
        (["EU", "NA", ""], ["EU", "NA"], ["EU", "NA", None], ""),
        (["None", "Mild"], None, ["None", "Mild"], ""),
        (["1", "1.0", "0"], None, ["1", "1", "0"], ""),
        (["0.0", "1.0", "1.5"], None, ["0", "1", "1.5"], ""),
        (["1", "1.0"], ["1.0", "1"], ["1", "1.0"], ""),
        (['["fault"]', "[]", "['ok']", "[1.0]"], None, ["fault", None, "ok", "1"], ""),
        (["[spam]", "ham"], None, ["[spam]", "ham"], ""),
        (["1.1", "1.10"], None, ["1.1", "1.10"], "look like one"),
        (["yes", "yes.", "no"], None, ["yes", "yes.", "no"], "look like one"),
    ],
)
def test_labels_as_other_programs_write_them(start, caplog, cells, classes, expected, notice):
    campaign = start(
        pd.DataFrame({"text": range(len(cells)), "label": cells}).to_csv(index=False), classes
    )
    assert labels(campaign) == expected
    assert set(campaign.classes) == set(expected) - {None}
    assert notice in caplog.text if notice else not caplog.text


def test_a_sheet_as_other_programs_write_it(start, caplog):
    campaign = start()
    assert campaign.add(sheet(("007", '["Billing"]'), ("8", "NA"), ("=9", "[]"))).blank == 2
    assert labels(campaign) == ["billing", None, None]
    assert "'NA' is read as no label" in caplog.text
    with pytest.raises(ValueError, match="several labels"):
        campaign.add(sheet(("8", json.dumps(CLASSES))))


@pytest.mark.parametrize(
    ("name", "typed"), [("0.0", "0"), ("NA", "NA"), ('["fault"]', "fault"), ("[]", "[]")]
)
def test_classes_that_an_earlier_release_found_go_on(start, tmp_path, name, typed):
    campaign = start(classes=[name, "other"])
    campaign.add(sheet(("007", name), ("8", typed)))
    campaign.export(tmp_path / "out.csv")
    assert campaign.add(tmp_path / "out.csv").unchanged == 2
    assert labels(campaign) == [name, name, None]


@pytest.mark.parametrize(
    ("column", "cells", "notice"),
    [
        ("label", [number / 10 for number in range(10, 46)] * 3, "36 different numbers"),
        ("label", [f"note {number}" for number in range(20)], "20 labels make 20 classes"),
        ("Labels", CLASSES, "'Labels' is not read as labels"),
    ],
)
def test_a_doubtful_label_column_gets_a_notice(start, caplog, column, cells, notice):
    content = pd.DataFrame({"text": "a", column: cells}).to_csv(index=False)
    start(content, None if column == "label" else CLASSES)
    assert notice in caplog.text


def test_labels_in_another_column_get_a_notice(start, caplog):
    start().add(sheet(("8", "", "billing"), columns=("id", "label", "")))
    assert "'column 3' holds classes" in caplog.text


@pytest.mark.parametrize("suffix", ["tsv", "txt"])
@pytest.mark.parametrize("options", [{}, {"text_column": "2", "label_column": "1"}])
def test_a_file_with_no_header(tmp_path, suffix, options):
    rows = [["keep", "See you, at six"], ["spam", "Win, now"], ["keep", "Yes, the text"]]
    file = tmp_path / f"t.{suffix}"
    file.write_text("\n".join(map("\t".join, rows)))
    with pytest.raises(ValueError, match=r"'keep', 'See you, at six'.* --no-header"):
        Campaign.create(tmp_path / "c", file)
    with pytest.raises(ValueError, match="takes the number of a column"):
        Campaign.create(tmp_path / "c", file, header=False, text_column="3")
    campaign = Campaign.create(tmp_path / "c", file, header=False, **options)
    assert campaign.export()[["label", "text"]].to_numpy().tolist() == rows
    file.write_text("1\tspam\n")
    assert campaign.add(file, header=False).changed == [("1", "keep", "spam")]


def test_corrections_in_the_column_of_the_first_labels(start):
    content = "text,category\na,billing\nb,billing\nc,\nd,Billing\n"
    campaign = start(content, label_column="category")
    campaign.label(4, "card payment")
    export = campaign.export().assign(category=["card payment", "billing", "billing", "Billing"])
    assert campaign.add(export) == (1, 0, 2, 0, [("1", "billing", "card payment")])
    assert campaign.add(export).unchanged == 4
    with pytest.raises(ValueError, match=r"row 3: its category was changed to 'billing', but"):
        campaign.add(export.assign(label="card payment"))


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_an_export_starts_a_campaign_with_the_texts_as_they_were(tmp_path, suffix):
    table = pd.DataFrame({"id": list("+-12"), "text": ["=1", "'=1", "'tis", "@me"], "=x": "-y"})
    file = tmp_path / f"out.{suffix}"
    first = Campaign.create(tmp_path / "a", table, classes=CLASSES).export(file)
    assert Campaign.create(tmp_path / "b", file, classes=CLASSES).export().equals(first)


def test_another_programs_apostrophes_stay(start):
    assert start("text,label\n'@me hi',\n").text(1) == "'@me hi'"


def test_json_lines_hold_null_for_no_label(start, tmp_path):
    start().export(tmp_path / "out.jsonl")
    last = (tmp_path / "out.jsonl").read_text().splitlines()[-1]
    assert json.loads(last) == {"id": "=9", "text": "=c", "label": None}


def test_fine_tuning_needs_two_classes(start):
    with pytest.raises(ValueError, match="at least 2 classes"):
        start(fine_tune=True).export(predict=True)


def test_files_that_are_not_this_format(start, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no campaign"):
        Campaign(tmp_path)
    file = start().folder / "campaign.sqlite"
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(ValueError, match="format version 99"):
        Campaign(file.parent)
    file.write_text("Not a database at all. " * 20)
    with pytest.raises(ValueError, match="damaged"):
        Campaign(file.parent)


@pytest.mark.skipif(sys.platform == "win32", reason="takes the path for a local file's name")
@pytest.mark.parametrize("path", [r"\\server\share\c #1\db", r"C:\100%\é?\db"])
def test_sqlite_gets_a_windows_path_unchanged(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / path).touch()
    with closing(sqlite3.connect(database._uri(PureWindowsPath(path)), uri=True)) as db:
        db.execute("CREATE TABLE t (x)")
    assert (tmp_path / path).stat().st_size


def test_sqlite_syncs_fully(start):
    with database.transaction(start().folder, writes=False, after_upgrade=None) as db:
        assert db.execute("PRAGMA fullfsync").fetchone() == (1,)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Na", "K", "NA"], ["Na", "K", None]),
        (["0.0", "-0.0", "1.0"], ["0", "0", "1"]),
        (["1", "1.0", "01"], ["1", "1", "01"]),
        (['{"choices": ["a"]}', "b", '{"choices": []}'], ["a", "b", None]),
    ],
)
def test_labels_that_are_easily_confused(tmp_path, cells, expected):
    table = pd.DataFrame({"text": ["x", "y", "z"], "label": cells})
    assert labels(Campaign.create(tmp_path, table)) == expected


def test_numpys_list_of_several_labels_is_not_one_label(tmp_path):
    table = pd.DataFrame({"text": ["x", "y", "z"], "label": ["a", "b", "['a' 'b']"]})
    with pytest.raises(ValueError, match="is several labels"):
        Campaign.create(tmp_path, table)


def test_a_label_that_a_spreadsheet_may_have_made_of_another_class_is_refused(new):
    campaign = new(classes=["1.1", "1.10", "2"])

    def add(file, labels):
        table = pd.DataFrame({"id": ["t0", "t1"], "label": labels})
        (table.to_excel if file.endswith("xlsx") else table.to_csv)(file, index=False)
        campaign.add(file)
        return campaign.export().label[:2].tolist()

    for file in "a.csv", "a.xlsx":
        with pytest.raises(ValueError, match=r"may be the class 1\.10 as a spreadsheet"):
            add(file, [1.1, 2])
    assert campaign.status().n_labelled == 0
    assert add("a.csv", ["1.1", "1.10"]) == ["1.1", "1.10"]
    with pytest.raises(ValueError, match="row 3"):
        add("a.csv", ["1.10", "1.1"])
    assert add("a.csv", ['["1.10"]', '["1.1"]']) == ["1.10", "1.1"]
    pd.DataFrame({"id": ["t2"], "label": ["1.1"]}).to_excel("text.xlsx", index=False)
    assert campaign.add("text.xlsx").labelled == 1
