"""Small seeded campaigns in which a careless figure would be false."""

import io

import numpy as np
import pandas as pd
import pytest

from modal_bemps import Campaign
from modal_bemps.campaign import summary
from modal_bemps.campaign.snapshot import Snapshot
from modal_bemps.campaign.store import Store, open_store
from modal_bemps.cli.main import main


def truth_on_open_rows(campaign, truth):
    table = campaign.export(predict=True)
    table = table[~table.id.isin(campaign.answers().id)]
    return (table.prediction == table.id.map(truth)).mean()


def holds(campaign, truth):
    share = truth_on_open_rows(campaign, truth)
    return campaign.status().accuracy.low <= share <= campaign.status().accuracy.high


def table_of(texts, prefix="t"):
    return pd.DataFrame({"id": [f"{prefix}{n}" for n in range(len(texts))], "text": texts})


def said(capsys, *command):
    capsys.readouterr()
    assert main(command) == 0
    return " ".join(capsys.readouterr().out.split())


def test_labels_that_are_noise_are_predicted_at_chance(tmp_path, tickets, tiny_model):
    classes, estimates = list("abcdefghijkl"), []
    for seed in range(1, 7):
        table = tickets[:200].assign(label=np.random.default_rng(seed).choice(classes, 200))
        campaign = Campaign.create(tmp_path / str(seed), table, model=tiny_model())
        found = campaign.status(refresh=True).accuracy
        assert found.n_rows == 200
        estimates.append(found.estimate)
    assert np.mean(estimates) == pytest.approx(1 / 12, abs=0.02)


def test_a_check_rows_own_label_does_not_move_its_prediction(new, work, tickets):
    def held_out():
        campaign.status(refresh=True)
        with open_store(campaign.folder) as store:
            return store.round_predictions(store.round_headers()[-1].number).held_out

    work(campaign := new(batch_size=40), 2)
    position, *_ = before = held_out()[0]
    campaign.label(f"t{position}", min({*campaign.classes} - {tickets.truth[position]}))
    assert held_out()[0] == before


def test_appended_rows_are_unknown_until_they_have_check_rows(new, work, tickets, capsys):
    work(campaign := new(batch_size=100), 2)
    assert campaign.status(refresh=True).accuracy.low > 0.6
    more = table_of([f"something else entirely, {n}" for n in range(1200)], "m")
    guesses = np.random.default_rng(0).choice(campaign.classes, len(more))
    truth = pd.concat([tickets.set_index("id").truth, pd.Series(guesses, more.id)])
    campaign.append(more)
    for refresh in (False, True):
        status = campaign.status(refresh=refresh)
        assert status.accuracy.unknown == pytest.approx(1200 / 1400)
        assert status.accuracy.low < 0.15 < 0.95 < status.accuracy.high
        assert status.advice.startswith("Keep labelling")
        assert (status.curve, status.scores, status.lacks_check_rows) == ({}, {}, True)
    assert "anywhere from" in said(capsys, "status", "c")
    work(campaign, truth=truth, checks=True)
    assert holds(campaign, truth)
    assert campaign.status().accuracy.high < 0.65


def test_skipped_check_rows_count_and_one_step_makes_them_a_class(new, work, tickets, capsys):
    truth = tickets.set_index("id").truth.replace("delivery", "skip")
    work(campaign := new(classes=["billing", "account"], batch_size=100), 2, truth)
    assert holds(campaign, truth)
    status = campaign.status()
    assert status.accuracy.high < 0.85
    assert f"{status.accuracy.n_skipped} of them were skipped" in status.accuracy.method
    assert '"other"' in status.advice
    assert "update DIR --skipped-as other" in said(capsys, "status", "c")
    assert main(["update", "c", "--skipped-as", "other"]) == 0
    after = campaign.status(refresh=True)
    assert (after.n_skipped, after.counts["other"]) == (0, status.n_skipped)
    assert after.accuracy.estimate > status.accuracy.estimate + 0.1


def test_copies_of_labelled_texts_are_judged_as_such(new, work):
    rng = np.random.default_rng(0)
    texts = rng.integers(40, size=600)
    table = table_of([f"word{n} and term{n}" for n in texts])
    truth = pd.Series(rng.choice(["billing", "account", "delivery"], 40)[texts], table.id)
    work(campaign := new(table, batch_size=50), 3, truth)
    assert truth_on_open_rows(campaign, truth) > 0.95
    assert campaign.status().accuracy.estimate > 0.9


def test_the_open_rows_are_easier_than_new_ones_once_the_hard_are_labelled(new, work, tickets):
    rng = np.random.default_rng(0)
    is_hard = rng.random(400) < 0.4
    plain = tickets.truth + " " + tickets.id
    table = tickets.assign(text=plain.mask(is_hard, "unclear " + tickets.id))
    work(campaign := new(table, batch_size=100, strategy="margin"), 3)
    assert truth_on_open_rows(campaign, tickets.set_index("id").truth) > 0.95
    status = campaign.status()
    assert status.accuracy.estimate > 0.9 > 0.85 > status.new_row_accuracy.estimate
    assert "on the 100 open rows" in summary.accuracy(status)[0]


def test_imported_labels_ask_for_check_rows_which_describe_the_rest(new, work, tickets, capsys):
    truth = tickets.set_index("id").truth
    campaign = new(tickets.assign(label=tickets.truth.mask(tickets.truth == "delivery")))
    campaign.next()
    assert "50 more check rows" in campaign.status().advice
    assert "label DIR --checks" in said(capsys, "status", "c")
    assert len(work(campaign, checks=True)) == 50
    assert campaign.next(checks=True).empty
    assert holds(campaign, truth)
    assert campaign.status().accuracy.n_rows == 50


def test_rows_that_lose_their_class_are_unknown_until_they_have_check_rows(new, work, tickets):
    misc = table_of([f"something else, {n}" for n in range(300)], "m").assign(label="misc")
    campaign = new(pd.concat([tickets, misc]), classes=[*set(tickets.truth), "misc"])
    work(campaign, checks=True)
    campaign.update(remove_classes=["misc"])
    assert campaign.status(refresh=True).accuracy.unknown == pytest.approx(300 / 650)
    truth = pd.concat([tickets.set_index("id").truth, pd.Series("skip", misc.id)])
    work(campaign, truth=truth, checks=True)
    assert holds(campaign, truth)
    assert campaign.status().accuracy.unknown == 0


def test_check_rows_that_are_left_blank_widen_the_interval(new, tickets):
    campaign = new()
    batch = campaign.next(checks=True)[10:]
    campaign.add(batch.assign(label=batch.id.map(tickets.set_index("id").truth)))
    status = campaign.status()
    assert (status.accuracy.unknown, status.n_checks_needed) == (pytest.approx(0.2), 10)


def test_a_few_more_rows_leave_a_finished_file_its_figure(new, tickets):
    campaign = new(tickets.assign(label=tickets.truth))
    campaign.append(table_of(["one more"], "m"))
    status = campaign.status(refresh=True)
    assert status.new_row_accuracy.estimate > 0.8
    assert not status.lacks_check_rows


@pytest.mark.parametrize("n_imported", [150, 200])
def test_a_fine_tuned_model_goes_without_few_of_its_labels(new, work, tickets, n_imported):
    table = tickets[:200].assign(label=tickets.truth.where(tickets.index < n_imported))
    campaign = new(table, fine_tune=True)
    batch = campaign.next(checks=True)[:40]
    if len(batch):
        campaign.add(batch.assign(label=batch.id.map(tickets.set_index("id").truth)))
    with open_store(campaign.folder) as store:
        snapshot = Snapshot.read(store)
    assert len(snapshot.training.labels) >= 0.75 * len(snapshot.labelled.labels)
    assert campaign.status(refresh=True).accuracy.n_rows >= 40


def test_check_rows_are_labelled_in_the_terminal(new, monkeypatch, capsys):
    campaign = new()
    monkeypatch.setattr("sys.stdin", io.StringIO("1" * 60))
    assert "Estimated accuracy on the 350 open rows" in said(capsys, "label", "c", "--checks")
    assert campaign.status().is_current
    assert "Estimated accuracy" in said(capsys, "label", "c", "--checks")


@pytest.mark.parametrize(
    "change", ["model", "labels", "corrections", "removed class", "description"]
)
def test_an_old_figure_is_not_passed_off_as_todays(new, work, tickets, change):
    work(campaign := new(batch_size=50), 2)
    status = campaign.status()
    assert (status.is_current, status.accuracy.n_labels) == (False, 50)
    assert "when the model had 50 labels" in summary.accuracy(status)[0]
    assert campaign.status(refresh=True).is_current
    if change == "model":
        campaign.update(model="sentence-transformers/all-MiniLM-L6-v2")
    elif change == "labels":
        campaign.add(tickets[:200].assign(label=tickets.truth))
    elif change == "corrections":
        campaign.add(campaign.export(only_labelled=True).assign(label="billing"))
    elif change == "removed class":
        campaign.update(remove_classes=["delivery"])
    else:
        campaign.update(add_classes={"delivery": "the weather"})
    status = campaign.status()
    assert (status.accuracy, status.curve, status.scores) == (None, {}, {})
    assert "no longer holds" in summary.accuracy(status)[1]
    assert "no longer" not in status.advice
    status = campaign.status(refresh=True)
    assert status.is_current
    assert all(n <= status.n_labelled for n in status.curve)
    if change == "model":
        assert list(status.curve) == [100]
    if change == "labels":  # The check rows were drawn from rows that are now mostly labelled.
        assert (status.accuracy, status.n_checks_needed) == (None, 50)
    if change == "removed class":
        assert status.accuracy.unknown > 0.1


def test_the_worst_classes_come_first_and_have_rows_that_would_help(new, work, tickets, capsys):
    is_mixed = tickets.truth != "billing"
    table = tickets.assign(text=tickets.id + np.where(is_mixed, " unclear", " billing"))
    work(campaign := new(table, batch_size=60), 2)
    assert list(campaign.status().weak_classes)[-1] == "billing"
    assert campaign.search(for_class="Account", n=5).text.str.contains("unclear").all()
    assert "unclear" in said(capsys, "search", "c", "--for-class", "account")
    with pytest.raises(ValueError, match="nonsense"):
        campaign.search(for_class="nonsense")


def test_status_reads_a_dozen_rounds_however_many_there_are(new, work, monkeypatch):
    work(campaign := new(batch_size=2, strategy="random", check_share=0.5), 20)
    read, numbers = Store.round_predictions, []
    monkeypatch.setattr(
        Store, "round_predictions", lambda store, n: numbers.append(n) or read(store, n)
    )
    campaign.update(rename_classes={"billing": "money"})
    status = campaign.status()
    assert (len(status.changes), len(numbers), len(status.curve)) == (19, 12, 12)
    assert "money" in status.weak_classes


class TestFinding:
    """Of 400 long texts, 30 are about lawyers and 30 about parcels."""

    @pytest.fixture(autouse=True)
    def screening(self, new):
        words = np.random.default_rng(0).permutation(
            ["lawyer"] * 30 + ["parcel"] * 30 + ["rest"] * 340
        )
        table = table_of([f"{word} {n}" + " and so on" * 20 for n, word in enumerate(words)])
        self.truth = pd.Series(words, table.id)
        self.campaign = new(table, classes=["lawyer", "parcel", "rest"], find="lawyer")

    def read_until(self, sign="is_complete"):
        while not getattr(self.campaign.status().finding, sign):
            self.answer(self.campaign.next(name="Ann"), "Ann")
        return self.campaign.status()

    def answer(self, sheet, name):
        self.campaign.add(sheet.assign(label=sheet.id.map(self.truth)), name=name)

    def test_a_few_appended_rows_are_read_before_it_stops_again(self):
        n_read = self.read_until().finding.n_read
        more = table_of([f"a court case {n}" + " and so on" * 20 for n in range(5)], "m")
        self.truth = pd.concat([self.truth, pd.Series("lawyer", more.id)])
        self.campaign.append(more)
        assert "the 5 rows appended" in self.campaign.status().advice
        finding = self.read_until().finding
        assert (finding.n_found, finding.n_read) == (35, n_read + 5)

    @pytest.mark.parametrize(
        "change", [{"find": "parcel"}, {"rename_classes": {"parcel": "lawyer"}}]
    )
    def test_another_class_starts_the_test_again(self, change):
        self.read_until()
        self.campaign.update(**change)
        assert "none of those has been read yet" in self.campaign.status().advice

    def test_a_rename_does_not(self):
        self.read_until()
        self.campaign.update(rename_classes={"lawyer": "legal"})
        assert self.campaign.status().finding.is_complete

    def test_rows_that_a_colleague_holds_may_be_the_missing_ones(self):
        held = self.campaign.next(name="Bob")
        assert (
            "20 rows handed out and not answered (Bob)"
            in self.read_until("is_nearly_complete").advice
        )
        self.answer(held, "Bob")
        assert self.read_until().finding.n_found == 30

    def test_rows_that_are_opened_again_were_never_ranked(self):
        for id in self.truth.index[self.truth == "lawyer"][:10]:
            self.campaign.skip(id)
        self.read_until("is_nearly_complete")
        self.campaign.update(reopen_skipped=True)
        assert "10 rows appended or opened again" in self.campaign.status().advice
        assert self.read_until().finding.n_found == 30

    def test_skipped_rows_may_be_too_and_can_be_read_again(self):
        self.campaign.add(self.campaign.next().assign(label="skip"))
        assert "20 rows skipped" in self.read_until("is_nearly_complete").advice
        assert main(["update", "c", "--reopen-skipped"]) == 0
        assert self.read_until().finding.n_found == 30
