"""Less usual ways through a campaign: no header, second thoughts, and a read-only folder."""

import io
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from modal_bemps import Campaign
from modal_bemps.campaign.store import open_store
from modal_bemps.cli.key_handler import KeyHandler
from modal_bemps.cli.main import main
from modal_bemps.tables import reading

RELEASED = Path(__file__).parents[1] / "released" / "0.1"


def confirmed(campaign):
    with open_store(campaign.folder) as store:
        return [each.row.id for each in store.answered() if each.is_confirmed]


@pytest.mark.parametrize(
    ("renames", "expected"),
    [
        ({"a": "b"}, {"b": None, "c": "sea"}),
        ({"a": "c"}, {"c": "sea", "b": None}),
        ({"a": "d", "c": "d"}, {"d": None, "b": None}),
        ({"a": "c", "c": "a"}, {"c": "ay", "b": None, "a": "sea"}),
    ],
)
def test_a_part_does_not_describe_a_merged_class(new, renames, expected):
    campaign = new(classes={"a": "ay", "b": None, "c": "sea"}, model=None)
    campaign.update(rename_classes=renames)
    with open_store(campaign.folder) as store:
        assert store.descriptions() == expected


def test_a_file_with_no_header_is_appended_and_predicted(new, monkeypatch, caplog):
    campaign = new(
        pd.DataFrame({"key": ["1"], "body": ["login"]}), id_column="key", text_column="body"
    )
    Path("more.csv").write_text("2,late parcel\n3,invoice\nthe longest id,x\n")
    with pytest.raises(ValueError, match=r"no column 'body'.* rename or add the column"):
        campaign.append("more.csv")
    assert campaign.append("more.csv", header=False).added == 3
    assert campaign.text(2) == "late parcel"
    monkeypatch.setattr(reading, "PART_ROWS", 2)
    predicted = campaign.predict("more.csv", header=False)
    assert predicted.text.tolist() == ["late parcel", "invoice", "x"]
    assert caplog.text.count("column 2 as the text") == 1


def test_appending_only_repeats_changes_nothing(new, tickets):
    campaign = new(model=None)
    before = campaign.export()
    assert campaign.append(tickets.assign(more="x")).added == 0
    pd.testing.assert_frame_equal(campaign.export(), before)


def test_predictions_keep_their_index_beside_an_empty_row(new):
    table = pd.DataFrame({"text": ["login", None, "parcel"]}, index=[7, 5, 6])
    assert new().predict(table).text.to_dict() == {7: "login", 6: "parcel"}


def test_wrong_types_and_an_empty_output_are_explained(new, capsys):
    campaign = new(model=None)
    for call in (campaign.predict, campaign.append, campaign.add):
        with pytest.raises(TypeError, match="a path or a DataFrame, got a list"):
            call(["login"])
    with pytest.raises(TypeError, match="one string"):
        campaign.search(["login"])
    assert main(["predict", "c", "rows.csv", "-o", ""]) == 1
    assert "Cannot write" in capsys.readouterr().err


def test_an_export_of_predicted_numbers_is_known_again(new, tickets, caplog):
    campaign = new(tickets[:30].assign(label=[1, 2.5, 4] + [None] * 27), numeric=True)
    table = campaign.export("all.csv", predict=True)
    campaign.add("all.csv")
    assert not caplog.text
    table[::-1].to_csv("all.csv", index=False, float_format="%.12g")
    campaign.add("all.csv")
    campaign.export("all.csv", predict=True)
    table.assign(prediction=9).to_csv("all.csv", index=False)
    campaign.add("all.csv")
    with pytest.raises(FileExistsError, match="edited cells"):
        campaign.export("all.csv")


def test_correcting_several_labels_starts_from_those_that_the_row_has(new):
    campaign = new(multi_label=True, model=None)
    campaign.label("t0", ["billing", "account"])
    session = KeyHandler(campaign, {"t0": None})
    for key in ("3", "2", "enter"):
        session.press(key)
    assert campaign.export().label[0] == "billing;delivery"


def test_rows_with_many_labels_get_no_notice(new, caplog):
    labels = [";".join("abcdefghijklmn")] * 3
    new(pd.DataFrame({"text": list("xyz"), "label": labels}), multi_label=True, classes=None)
    assert not caplog.text


def test_a_first_label_or_an_undone_review_confirms_nothing(new):
    campaign = new(model=None)
    KeyHandler(campaign, {"t0": None}).press("1")
    assert not confirmed(campaign)
    session = KeyHandler(campaign, {"t0": None, "t1": None})
    for key in " 2":
        session.press(key)
        assert confirmed(campaign) == ["t0"]
        session.press("u")
        assert not confirmed(campaign)


def test_a_refused_number_is_reported_without_a_terminal(new, monkeypatch, capsys):
    new(numeric=True, model=None)
    monkeypatch.setattr(sys, "stdin", io.StringIO("1..\n2\n"))
    main(["label", "c", "--id", "t0"])
    assert "is not a number" in capsys.readouterr().out


def test_a_read_only_campaign_of_version_1_is_read_and_left_as_it_is(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED / "campaign", tmp_path / "c")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # Root may write anywhere.
    campaign = Campaign(folder)
    assert campaign.status().n_labelled == campaign.export(tmp_path / "a.csv").label.count() == 5
    with pytest.raises(OSError, match="folder is writable"):
        campaign.label("009", "billing")
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
