"""A finished file, the classes' shares and a safe threshold, on campaigns whose truth is known."""

import shutil

import numpy as np
import pandas as pd
import pytest

from modal_bemps import Campaign
from modal_bemps.campaign.session import Session
from modal_bemps.campaign.settings import Settings
from modal_bemps.cli.main import main

WORDS = {"billing": "charged invoice", "account": "login password", "delivery": "parcel courier"}
N_ROWS = 1000


@pytest.fixture(scope="module")
def rows():
    """The words say the class, except in one row in fifty. March has most of the billing."""
    rng = np.random.default_rng(0)
    truth = rng.choice(list(WORDS), N_ROWS, p=[0.6, 0.3, 0.1])
    shown = np.where(rng.random(N_ROWS) < 0.03, rng.choice(list(WORDS), N_ROWS), truth)
    is_march = rng.random(N_ROWS) < np.where(truth == "billing", 0.7, 0.2)
    table = {
        "id": [f"r{n}" for n in range(N_ROWS)],
        "text": [f"{WORDS[name]} {n}" for n, name in enumerate(shown)],
        "day": np.where(is_march, "15/03/2030", "02/04/2030"),
        "truth": truth,
    }
    return pd.DataFrame(table).set_index("id", drop=False).rename_axis(None)


def label_a_batch(campaign, rows, **options):
    batch = campaign.next(**options)
    campaign.add(batch.assign(label=batch.id.map(rows.truth)), name=options.get("name"))
    return batch


def finish(campaign, rows):
    while not label_a_batch(campaign, rows).empty:
        pass
    return campaign.status()


@pytest.fixture(scope="module")
def stages(tmp_path_factory, rows, tiny_model):
    """A campaign with a target of 90%: as its audit starts, and when it is done."""
    folder = tmp_path_factory.mktemp("stages")
    options = {"classes": list(WORDS), "model": tiny_model(), "batch_size": 10}
    campaign = Campaign.create(folder / "done", rows, target_accuracy=0.9, **options)
    while not campaign.status().guarantee.is_auditing:
        label_a_batch(campaign, rows)
    shutil.copytree(folder / "done", folder / "auditing")
    finish(campaign, rows)
    return folder


@pytest.fixture
def at(stages, tmp_path):
    return lambda stage: Campaign(shutil.copytree(stages / stage, tmp_path / stage))


def test_a_finished_file(at, rows, capsys):
    campaign = at("done")
    status = campaign.status()
    assert (status.guarantee.is_met, status.guarantee.n_more) == (True, 0)
    assert status.n_labelled < 250
    done = "Done. With 95% confidence, at least 90% of the 1,000 labels are right. People labelled"
    assert status.advice == f"{done} {status.n_labelled}."
    table = campaign.export(predict=True)
    assert (table.final_label == table.truth).mean() >= 0.9
    assert (table.final_label_source == np.where(table.label.isna(), "model", "person")).all()
    assert Session(campaign.folder).take_one(60) is None
    main(["next", str(campaign.folder), "-o", str(campaign.folder / "none.csv")])
    assert done in capsys.readouterr().out


def test_the_audit_is_blind_and_its_length_is_foreseen(at, rows):
    campaign = at("auditing")
    before = campaign.status()
    assert campaign.export(predict=True).final_label_source.str.contains("not guaranteed").any()
    assert campaign.next(suggest=True).suggestion.isna().all()
    n_more = finish(campaign, rows).n_labelled - before.n_labelled
    assert n_more / 5 < before.guarantee.n_more < 5 * n_more


def test_the_final_labels_are_the_audited_ones_whatever_the_model_becomes(at, rows):
    campaign = at("done")
    before = campaign.export(predict=True).final_label
    campaign.update(rename_classes={"billing": "money"}, feature_columns=["day"])
    assert campaign.status().guarantee.is_met
    assert campaign.export(predict=True).final_label.equals(before.replace("billing", "money"))


def test_people_who_disagree_with_the_model_are_not_told_that_it_is_done(at, rows):
    campaign = at("auditing")
    other = rows.assign(truth=rows.truth.mask(np.arange(N_ROWS) % 4 == 0, "delivery"))
    campaign.update(batch_size=100)
    assert finish(campaign, other).guarantee.is_met
    assert (campaign.export(predict=True).final_label == other.truth.to_numpy()).mean() >= 0.9


def test_a_held_row_keeps_the_guarantee_open_until_it_is_answered(at, rows):
    campaign = at("auditing")
    held = campaign.next(name="Ann")
    while not label_a_batch(campaign, rows, name="Bob").empty:
        pass
    assert not campaign.status().guarantee.is_met
    assert "held by Ann" in campaign.status().advice
    campaign.add(held.assign(label=held.id.map(rows.truth)), name="Ann")
    assert finish(campaign, rows).guarantee.is_met


def test_corrections_toward_the_model_dont_help_and_those_against_it_reopen(at, rows):
    campaign = at("auditing")
    wrong = {"billing": "account", "account": "delivery", "delivery": "billing"}
    batch = campaign.next()
    campaign.add(batch.assign(label=batch.id.map(rows.truth).map(wrong)))
    n_more = campaign.status().guarantee.n_more
    campaign.add(batch.assign(label=batch.id.map(rows.truth)))
    assert campaign.status().guarantee.n_more == n_more

    campaign = at("done")
    for id in campaign.answers().sort_values("time", kind="stable").id:
        campaign.label(id, wrong[rows.truth[id]])
    assert not campaign.status().guarantee.is_met


def test_a_cleared_row_is_asked_for_again(at, rows):
    campaign = at("auditing")
    first = label_a_batch(campaign, rows).id[0]
    finish(campaign, rows)
    campaign.clear(first)
    assert not campaign.status().guarantee.is_met
    assert campaign.next().id.tolist() == [first]


def test_skips_count_as_wrong(at, rows):
    campaign = at("done")
    campaign.add(
        rows[rows.id.isin(campaign.export().query("label.isna()").id[:101])].assign(label="skip")
    )
    status = campaign.status()
    assert not status.guarantee.is_met
    assert "90% can't be reached" in status.advice
    table = campaign.export(predict=True)
    assert table.final_label.isna().sum() == (table.final_label_source == "skipped").sum() == 101


@pytest.mark.parametrize(("n_new", "is_restarted"), [(30, False), (300, True)])
def test_appended_rows_reopen_it(at, rows, n_new, is_restarted):
    campaign = at("done")
    new = pd.DataFrame({"id": [f"n{n}" for n in range(n_new)], "truth": "delivery"})
    new = new.assign(text="charged invoice again " + new.id).set_index("id", drop=False)
    campaign.append(new.rename_axis(None))
    guarantee = campaign.status().guarantee
    assert (guarantee.is_met, bool(guarantee.restarted_by)) == (False, is_restarted)
    campaign.update(batch_size=40)
    assert finish(campaign, pd.concat([rows, new])).guarantee.is_met
    table = campaign.export(predict=True)
    assert (table.final_label == table.truth).mean() >= 0.9


@pytest.mark.parametrize(
    "change",
    [{"add_classes": ["other"]}, {"add_classes": {"billing": "money"}}, {"target_accuracy": 0.99}],
)
def test_other_classes_or_a_higher_target_reopen_it(at, change):
    campaign = at("done")
    campaign.update(**change)
    assert not campaign.status().guarantee.is_met
    assert len(campaign.next())


def test_many_lost_images_dont_keep_an_audit_from_starting(new, rows, monkeypatch):
    campaign = new(rows, target_accuracy=0.6)
    campaign.add(rows[:100].assign(label=rows.truth[:100]))
    monkeypatch.setattr(Settings, "can_read", lambda _, text: int(text.split()[-1]) < 800)
    assert len(campaign.next())
    assert campaign.status().guarantee.is_auditing


def test_a_tiny_file_is_done_by_labelling_it(new, tickets, work):
    campaign = new(tickets[:20], target_accuracy=0.9, batch_size=6)
    work(campaign, 3)
    assert campaign.status().guarantee.is_met
    assert campaign.export(predict=True).final_label.notna().all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_accuracy": 95}, "such as 0.95"),
        ({"target_accuracy": 0.9, "multi_label": True}, "needs one class per row"),
        ({"target_accuracy": 0.9, "numeric": True}, "needs one class per row"),
        ({"target_accuracy": 0.9, "find": "billing"}, "not both"),
    ],
)
def test_targets_that_cant_be_had(new, options, cause):
    with pytest.raises(ValueError, match=cause):
        new(**options)


@pytest.fixture(scope="module")
def checked(tmp_path_factory, rows, tiny_model):
    """Sixty searched-for labels of the rarest class, and 150 check rows."""
    folder = tmp_path_factory.mktemp("checked") / "c"
    campaign = Campaign.create(folder, rows, classes=list(WORDS), model=tiny_model())
    campaign.add(rows.query("truth == 'delivery'")[:60].assign(label="delivery"))
    label_a_batch(campaign, rows, checks=150)
    return campaign


def assert_holds(shares, truth):
    assert (shares.low <= truth).all()
    assert (truth <= shares.high).all()


def test_shares_are_not_the_labels_counts(checked, rows):
    shares = checked.shares().set_index("class")
    assert shares.columns.tolist() == ["share", "low", "high"]
    assert shares.share.sum() == pytest.approx(1)
    assert_holds(shares, rows.truth.value_counts(normalize=True)[shares.index])
    assert (shares.high - shares.low).max() < 0.09  # The check rows alone give 0.15.


def test_shares_by_month(checked, rows, capsys):
    shares = checked.shares(by="DAY").set_index(["day", "class"])
    months = rows.day.map({"15/03/2030": "2030-03", "02/04/2030": "2030-04"})
    assert_holds(shares, rows.truth.groupby(months).value_counts(normalize=True)[shares.index])
    main(["shares", str(checked.folder), "--by", "day"])
    shown = capsys.readouterr().out
    assert "2030-04" in shown
    assert "more would make them half as wide" in shown
    with pytest.raises(ValueError, match="no column 'week'"):
        checked.shares(by="week")
    with pytest.raises(ValueError, match="has 1,000 values"):
        checked.shares(by="id")


def test_rows_that_no_check_row_stands_for(checked, tmp_path, caplog):
    campaign = Campaign(shutil.copytree(checked.folder, tmp_path / "c"))
    more = pd.DataFrame({"id": range(500), "text": "charged invoice", "day": "2030-05-01"})
    campaign.append(more)
    may = campaign.shares(by="day").query("day == '2030-05'")
    assert (may.low.tolist(), may.high.tolist()) == ([0] * 3, [1] * 3)
    assert "under 10 in 2030-05" in caplog.text
    assert (campaign.shares().eval("high - low") > 1 / 3).all()
    assert not campaign.predict(more, min_accuracy=0.9).is_accepted.any()


def test_rows_that_people_choose_after_the_checks_dont_count_twice(new, rows):
    truth = rows.assign(truth=rows.truth.mask(np.arange(N_ROWS) % 14 == 0, "skip"))
    campaign = new(rows)
    label_a_batch(campaign, truth, checks=200)
    campaign.add(truth.query("truth == 'skip'").assign(label="skip"))
    skipped = campaign.shares().set_index("class").loc["(skipped)"]
    assert skipped.low <= 0.072 <= skipped.high
    assert skipped.share < 0.11


def test_skips_have_a_share_and_a_labelled_file_is_exact(new, tickets):
    labels = tickets.truth.mask(tickets.index < 100, "skip")
    campaign = new(tickets)
    campaign.add(tickets.assign(label=labels))
    shares = campaign.shares().set_index("class")
    assert shares.loc["(skipped)"].tolist() == [0.25] * 3
    assert shares.low["billing"] == shares.high["billing"] == (labels == "billing").mean()


@pytest.mark.parametrize("kind", ["multi_label", "numeric", "fine_tune"])
def test_shares_of_other_kinds(new, tickets, work, kind):
    truth = tickets.set_index("id").truth
    labels = {"multi_label": truth + ";account", "numeric": truth.str.len()}.get(kind, truth)
    campaign = new(**{kind: True})
    campaign.add(tickets[:30].assign(label=labels[:30].tolist()))
    work(campaign, truth=labels, checks=80)
    shares = campaign.shares().set_index("class")
    expected = (
        labels.mean() if kind == "numeric" else labels.str.get_dummies(";").mean()[shares.index]
    )
    assert_holds(shares, expected)
    assert (shares.high - shares.low).max() < 0.3
    if kind != "fine_tune":
        with pytest.raises(ValueError, match="needs one class per row"):
            campaign.predict(tickets, min_accuracy=0.9)


def test_accepted_predictions(checked, rows, tmp_path, capsys, caplog):
    table = checked.predict(rows, min_accuracy=0.9)
    assert table.is_accepted.dtype == bool
    assert table.is_accepted.mean() > 0.5
    assert table.query("is_accepted").eval("prediction == truth").mean() > 0.9
    assert table.drop(columns="is_accepted").equals(checked.predict(rows))

    assert not checked.predict(rows, min_accuracy=0.999).is_accepted.any()
    assert "No prediction is accepted" in caplog.text
    rows.to_csv(tmp_path / "new.csv", index=False)
    arguments = [checked.folder, tmp_path / "new.csv", "-o", tmp_path / "out.csv"]
    main(["predict", *map(str, arguments), "--min-accuracy", "0.9"])
    assert f"true for {table.is_accepted.sum():,} of them" in capsys.readouterr().out


def test_too_few_check_rows_say_how_many_it_takes(new, rows, caplog):
    campaign = new(rows)
    campaign.add(rows[:60].assign(label=rows.truth[:60]))
    label_a_batch(campaign, rows, checks=10)
    assert not campaign.predict(rows[:50], min_accuracy=0.9).is_accepted.any()
    assert "It takes about" in caplog.text


def test_an_export_for_a_paper(checked, tmp_path, caplog):
    table = checked.export(tmp_path / "all.csv", probabilities=True)
    probabilities = table[[f"probability_{name}" for name in WORDS]]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(probabilities.max(axis=1), table.confidence, atol=1e-4)
    assert table.is_check_row.sum() == checked.status(refresh=True).new_row_accuracy.n_rows
    assert table.label[table.is_check_row].notna().all()
    assert checked.add(tmp_path / "all.csv").labelled == 0
    assert not caplog.text


def test_the_report_states_the_method(new, tickets):
    campaign = new(classes={"billing": "<b>money</b>", "account": None, "delivery": None})
    campaign.add(tickets[:30].assign(label=tickets.truth[:30]), name="Ann")
    campaign.add(tickets[:30].assign(label=["billing"] * 3 + list(tickets.truth[3:30])), name="Bob")
    page = campaign.report().read_text()
    for fact in (
        "modal_bemps 0.",
        "word n-grams",
        "&lt;b&gt;money",
        "30 brought in",
        "(nominal) is 0.",
    ):
        assert fact in page


def test_several_files(new, tickets):
    tickets[:100].to_csv("march.csv", index=False)
    april = tickets[100:150].rename(columns={"text": "Text", "truth": "Label"})
    april.to_excel("april.xlsx", index=False)
    main(["init", "c", "march.csv", "april.xlsx"])
    table = Campaign("c").export()
    assert table.file.tolist() == ["march.csv"] * 100 + ["april.xlsx"] * 50
    assert table.text.tolist() == tickets.text[:150].tolist()
    assert table.label.count() == 50
    with pytest.raises(FileExistsError, match="original file"):
        Campaign("c").export("april.xlsx", force=True)

    tickets[150:160].to_csv("may.csv", index=False)
    Campaign("c").append("may.csv")
    assert Campaign("c").export().file.iloc[-1] == "may.csv"

    tickets[:3].to_csv("again.csv", index=False)
    tickets[["text"]].to_csv("no_ids.csv", index=False)
    for other, cause in {
        "again.csv": "row 2 of again.csv: the id 't0' is repeated from row 2 of march.csv",
        "no_ids.csv": "Make them alike",
        "march.csv": "named twice",
    }.items():
        with pytest.raises(ValueError, match=cause):
            Campaign.create("d", ["march.csv", other], classes=["a", "b"])


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        ("csv", pd.read_csv),
        ("tsv", pd.read_table),
        ("jsonl", lambda file: pd.read_json(file, lines=True)),
        ("parquet", pd.read_parquet),
        ("xlsx", lambda file: pd.read_excel(file, engine="openpyxl")),
    ],
)
def test_marks_are_written_in_every_format(checked, rows, tmp_path, suffix, read):
    file = tmp_path / f"out.{suffix}"
    is_check_row = checked.export(file, predict=True).is_check_row
    assert is_check_row.any()
    assert read(file).is_check_row.tolist() == is_check_row.tolist()
    assert checked.add(file).labelled == 0

    rows.to_csv(new_rows := tmp_path / "new.csv", index=False)
    file = tmp_path / f"predicted.{suffix}"
    main(["predict", str(checked.folder), str(new_rows), "-o", str(file), "--min-accuracy", "0.9"])
    is_accepted = checked.predict(rows, min_accuracy=0.9).is_accepted
    assert read(file).is_accepted.tolist() == is_accepted.tolist()
