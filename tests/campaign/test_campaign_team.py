"""Several people on one campaign."""

import io
import sys
import time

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
