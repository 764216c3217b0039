"""Several people on one campaign."""

import io
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from modal_bemps import Campaign
from modal_bemps.campaign.browsing import outline
from modal_bemps.campaign.rounds import offer_batch
from modal_bemps.campaign.session import Session
from modal_bemps.cli.main import main


def test_people_get_different_rows_and_their_names_are_exported(new, work):
    campaign = new(batch_size=5)
    ann, bob, anybody = (campaign.next(name=name) for name in ("Ann", "=Bob", None))
    assert len({*ann.id, *bob.id, *anybody.id}) == 15
    assert campaign.next(name=" Ann").equals(ann)
    work(campaign, name="=Bob")
    table = campaign.export("out.csv").dropna()
    assert (set(table.id), set(table.labelled_by)) == (set(bob.id), {"=Bob"})
    assert campaign.add("out.csv").unchanged == 5


def test_abandoned_rows_come_back_and_a_late_answer_is_a_second_one(new, monkeypatch):
    campaign, now = new(batch_size=5), time.time()
    sheet, ann = campaign.next("cy.csv", name="Cy"), campaign.next(name="Ann")
    monkeypatch.setattr(time, "time", lambda: now + 2 * 3600)
    assert campaign.next(name="Bob").equals(ann)
    campaign.add(ann.assign(label="billing"), name="Bob")
    assert campaign.add(ann.assign(label="account"), name="Ann").labelled == 5
    assert campaign.add(ann.assign(label="account"), name="Ann").unchanged == 5
    status = campaign.status()
    assert (status.counts["billing"], status.agreement, status.n_pending) == (
        5,
        (5, 0, 0),
        len(sheet),
    )


def test_quitting_the_terminal_frees_the_rest(new, monkeypatch):
    campaign = new(batch_size=5)
    ids = campaign.next(name="Ann").id.tolist()
    monkeypatch.setattr(sys, "stdin", io.StringIO("1q"))
    assert main(["label", "c", "--name", "Ann"]) == 0
    assert campaign.next(name="Bob").id.tolist() == ids[1:]


def test_a_share_goes_to_two_people(new, work, tickets):
    campaign = new(batch_size=40, double_share=0.5)
    ann = work(campaign, name="Ann")
    truth = tickets.set_index("id").truth
    shared = campaign.next(name="Bob").id
    assert set(shared) < set(ann.id)
    assert 12 <= len(shared) <= 28
    other = "account" if truth[shared[0]] == "billing" else "billing"
    work(campaign, truth=truth.where(truth.index != shared[0], other), name="Bob")
    status = campaign.status()
    assert status.agreement[:2] == (len(shared), len(shared) - 1)
    assert 0.8 < status.agreement.kappa < 1
    assert (status.n_labelled, status.people) == (40, {"Ann": 40, "Bob": len(shared)})
    assert not set(campaign.next(name="Cy").id) & set(ann.id)


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Campaign.create("c", pd.DataFrame({"text": list("wxyz")}), classes=["a", "b", "c"])


def sheet(*labels):
    return pd.DataFrame({"id": range(1, len(labels) + 1), "label": labels})


def review(session, id, label, note=""):
    return session.answer(id, label, note, session.view(id, None, may_review=True).sight)


def first_row(campaign):
    return campaign.export().drop(columns=["id", "text"]).iloc[0].tolist()


@pytest.mark.parametrize("is_disputed", [False, True])
def test_undoing_a_correction_or_a_decision_brings_back_the_label_and_note(small, is_disputed):
    ann, bob = Session(small.folder, "Ann"), Session(small.folder, "Bob")
    ann.answer(1, "a", "hers")
    if is_disputed:
        small.add(sheet("c"), name="Cy")
    review(bob, "1", "b", "his")
    assert first_row(small) == ["b", "Bob", "his", *["decided"] * is_disputed]
    small.update(rename_classes={"a": "z"})
    bob.undo()
    assert first_row(small) == ["z", "Ann", "hers", *["disputed"] * is_disputed]


def test_colleagues_files_are_second_answers_and_all_are_exported(small):
    small.add(sheet("a", "a", "b"), name="Ann")
    assert small.add(sheet("a", "b", "b"), name="Bob").labelled == 3
    assert small.export().label_status.tolist() == [None, "disputed", None, None]
    review(Session(small.folder, "ann"), "2", "b")
    status = small.status()
    assert (status.agreement[:2], status.n_disputed, status.counts["b"]) == ((3, 2), 0, 2)
    for name in ("answers.csv", "answers.xlsx", "answers.jsonl", "answers.parquet"):
        assert main(["export", "c", "--answers", "--history", "-o", name]) == 0
    assert main(["export", "c", "--answers", "-o", "answers.csv"]) == 0
    answers = pd.read_csv("answers.csv")
    assert answers.columns.tolist() == ["id", "person", "label", "note", "time"]
    assert answers.person.tolist() == ["Ann", "Bob"] * 3
    assert answers.label.tolist() == list("aaabbb")
    assert pd.to_datetime(answers.time).notna().all()


def test_an_edited_export_corrects_and_an_old_file_changes_nothing(small, caplog):
    small.add(sheet("a", "a"), name="Ann")
    small.add(sheet("b", "a"), name="Bob")
    export = small.export()
    before = small.answers(history=True)
    for name in ("Bob", "Cy", None):
        assert small.add(export, name=name).unchanged == 2
    small.add(export.rename(columns={"labelled_by": "Labelled By"}), name="Cy")
    assert small.answers(history=True).equals(before)
    assert len(small.add(export.assign(label=["c", "c", None, None]), name="Cy").changed) == 2
    small.label(3, "a", name="Ann")
    small.label(3, "b", name="Ann")
    assert small.add(export, name="Cy").unchanged == 2
    assert small.add(sheet("a", "a", "a"), name="Ann").unchanged == 3
    assert small.export().label.tolist() == ["c", "c", "b", None]
    assert "stay as they are now" in caplog.text


def test_one_file_can_be_edited_back_and_forth(small):
    for label in "aba":
        sheet(label).to_csv("sheet.csv", index=False)
        small.add("sheet.csv")
        assert small.export().label[0] == label


def test_disagreements_follow_the_standing_answers(small):
    ann = Session(small.folder, "Ann")
    ann.answer(1, "a")
    small.add(sheet("a"), name="Bob")
    review(ann, "1", "b")
    assert small.status().n_disputed == 1
    ann.undo()
    assert small.status().n_disputed == 0
    ann.undo()
    assert (first_row(small), small.status().agreement) == (["a", "Bob"], None)


def test_a_call_changes_ones_own_answer_or_decides_others(small):
    for name, label in [("Ann", "a"), ("Bob", "b")]:
        small.add(sheet(label, label), name=name)
    small.label(1, "b", name="Ann")
    small.label(2, "a", name="Cy")
    assert small.export().label_status.tolist() == [None, "decided", None, None]
    assert small.status().agreement[:2] == (2, 1)


def test_removing_a_class_that_no_longer_counts_changes_nothing(small):
    small.add(sheet("c", "a"), name="Ann")
    small.add(sheet("b", "b"), name="Bob")
    small.label(1, "a", name="Ann")
    for label in "ca":
        small.label(2, label, name="Cy")
    before = small.export(), small.answers()
    small.update(remove_classes=["c"])
    assert small.export().equals(before[0])
    assert small.answers().equals(before[1])


def test_old_files_take_nothing_back_and_credit_nobody(small):
    small.label(1, "a")
    unnamed = small.export()
    small.label(1, "b", name="Ann")
    small.add(own := sheet("", "a", "a"), name="Ann")
    small.add(edited := small.export().assign(label=["b", "b", "a", None]), name="Bob")
    small.label(2, "c", name="Cy")
    small.clear(3)
    before = small.answers(history=True)
    for file, name in [(unnamed, "Bob"), (edited, "Bob"), (own, "Ann")]:
        small.add(file, name=name)
    assert small.answers(history=True).equals(before)
    with pytest.raises(ValueError, match="several people's answers"):
        small.add(small.answers().assign(time=""))


def test_keeping_a_label_with_a_note_leaves_its_credit(small):
    Session(small.folder, "Ann").answer(1, "a", "hers")
    review(Session(small.folder, "Bob"), "1", "a", "fine")
    assert first_row(small) == ["a", "Ann", "hers"]
    assert small.answers().note.tolist() == ["hers", "fine"]


def test_rows_that_were_freed_are_no_longer_hidden(new):
    campaign = new(batch_size=1)
    (id,) = campaign.next(name="Ann").id
    campaign.release("Ann")
    campaign.label(id, "billing", name="Bob")
    assert campaign.label(id, "account", name="Ann").changed == [(id, "billing", "account")]


def test_names_ignore_case(new):
    campaign = new(batch_size=5)
    batch = campaign.next(name="Dan")
    assert campaign.next(name="DAN").equals(batch)
    campaign.add(batch.assign(label="billing"), name="dan")
    assert (campaign.status().people, campaign.status().holds) == ({"Dan": 5}, [])


def test_a_row_that_loses_its_only_label_is_open_again(new):
    campaign = new(multi_label=True)
    for id, label in [("t0", ["billing"]), ("t1", ["billing", "account"]), ("t2", [])]:
        campaign.label(id, label)
    campaign.update(remove_classes=["billing"])
    campaign.update(add_classes=["billing"])
    assert campaign.export().label[:3].tolist() == [None, "account", "(none)"]


def test_a_sheet_with_no_name_keeps_its_rows_and_they_can_be_freed(new, capsys):
    campaign = new(batch_size=5)
    batch = campaign.next("batch.csv")
    offer_batch(campaign.folder, "cpu", renew=20)  # As a server does.
    assert campaign.next("batch.csv").equals(batch)
    assert main(["status", "c"]) == 0
    assert "Somebody with no name holds 5 rows until" in capsys.readouterr().out
    assert main(["release", "c"]) == 0
    assert campaign.next(name="Ann").equals(batch)
    assert (campaign.release("ann"), campaign.status().holds) == (5, [])


@pytest.mark.parametrize("n_classes", [3, 32, 99])
def test_a_new_class_moves_no_key(new, n_classes):
    campaign = new(classes=[f"class {n}" for n in range(n_classes)])
    before = outline(campaign.folder).classes
    campaign.update(add_classes=["2", "x"], remove_classes=["class 0"])
    after = outline(campaign.folder).classes
    assert after[:-2] == before[1:]
    assert not any(a.key.startswith(b.key) for a in after for b in after if a != b)


def test_the_log_refuses_any_change(small):
    small.label(1, "a")
    with closing(sqlite3.connect("c/campaign.sqlite")) as db:
        for statement in ("DELETE FROM log", "UPDATE log SET person = 'Bob'"):
            with pytest.raises(sqlite3.IntegrityError, match="only added to"):
                db.execute(statement)


@pytest.mark.skipif(sys.platform == "win32", reason="It has no such permissions.")
def test_a_new_campaign_is_private(small):
    assert not any(path.stat().st_mode & 0o77 for path in map(Path, ["c", "c/campaign.sqlite"]))
