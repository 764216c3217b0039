"""What release 0.1 stored opens whole and can be worked on."""

import json
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import COMMITTEES, EXPERIMENTS, rows_for
from sklearn.linear_model import LogisticRegression

import modal_bemps
from modal_bemps import Campaign, TextCommittee, bemps_coremse
from modal_bemps.campaign import database
from modal_bemps.experiments import read_results, write_report

RELEASE = Path(__file__).parent / "0.1"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def test_the_campaign_is_whole():
    campaign = Campaign("campaign")
    status = campaign.status()
    assert status.counts == {"billing": 3, "account": 1, "delivery": 1}
    assert (status.n_rows, status.n_skipped, status.accuracy) == (12, 1, None)
    assert (status.strategy, status.batch_size) == ("cover", 4)
    assert campaign.pending().id.tolist() == ["009", "004"]
    campaign.export("again.csv")
    assert Path("again.csv").read_bytes() == Path("export.csv").read_bytes()


def test_the_campaign_remembers_its_correction():
    Path("old.csv").write_text("id,text,label\n003,Where is my parcel?,account\n")
    assert Campaign("campaign").add("old.csv").changed == []  # A new label would be a change.


def test_a_migration_is_whole_or_absent_and_keeps_a_backup(monkeypatch):
    file, backup = Path("campaign/campaign.sqlite"), Path("campaign/campaign.version-1.sqlite")
    before, tables = file.read_bytes(), dump(file)
    with monkeypatch.context() as patch:
        patch.setattr(database, "MIGRATIONS", (*database.MIGRATIONS, ("UPDATE nowhere SET x = 1",)))
        with pytest.raises(OSError, match="no such table"):
            Campaign("campaign")
    assert file.read_bytes() == before
    status = Campaign("campaign").status()
    assert status.fine_tune
    assert dump(backup) == tables
    for name in ("settings", "rows", "offers"):
        rows = tables[name]
        assert [row[: len(rows[0])] for row in dump(file)[name][: len(rows)]] == rows
    kept = [json.loads(row[-1])["predictions"] for row in dump(file)["rounds"]]
    assert kept == [json.loads(row[-1]) for row in tables["rounds"]] != []
    ids = [row[1] for row in tables["rows"]]
    history = Campaign("campaign").answers(history=True).fillna({"label": ""})
    for name, stands in [("answers", True), ("replaced", False)]:
        kept = history[history.stands == stands]
        expected = sorted((ids[position], label or "") for position, label in tables[name])
        assert sorted(zip(kept.id, kept.label, strict=True)) == expected != []
    backup.replace(file)
    assert Campaign("campaign").status() == status


def dump(file):
    with closing(sqlite3.connect(file)) as db:
        names = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {name: db.execute(f"SELECT * FROM {name}").fetchall() for (name,) in names}


def test_the_campaign_changes_its_model_only_when_told():
    campaign = Campaign("campaign")
    assert isinstance(campaign.model(), TextCommittee)
    campaign.update(fine_tune=False)
    assert isinstance(campaign.model(), modal_bemps.FewShotCommittee)
    assert campaign.status().strategy == "coremse"


def test_the_campaign_goes_on():
    campaign = Campaign("campaign")
    sheet = pd.read_csv("batch.csv", dtype=str)
    sheet["label"] = ["billing", "delivery", "account", "billing"]
    report = campaign.add(sheet)
    assert (report.labelled, report.unchanged) == (2, 1)
    assert report.changed == [("005", "billing", "delivery")]
    assert set(campaign.next().id) == {"006", "007", "008", "011"}
    assert len(campaign.status().changes) == 1


@pytest.mark.parametrize("name", COMMITTEES)
def test_a_saved_committee_votes_as_it_did_and_learns_on(name):
    kind = COMMITTEES[name][0]
    X, y = rows_for(kind)
    committee = getattr(modal_bemps, kind).load(f"committees/{name}", device="cpu")
    expected = json.loads(Path("votes.json").read_text())[name]
    np.testing.assert_allclose(np.concatenate(committee.vote_proba(X[:3])), expected, atol=1e-3)
    assert len(set(bemps_coremse(committee.fit(X[::2], y[::2]), X, 4))) == 4
    committee.save(f"committees/{name}")
    again = type(committee).load(f"committees/{name}", device="cpu")
    assert list(again.predict(X)) == list(committee.predict(X))


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_resumes(name):
    if name == "pipeline" and LogisticRegression().l1_ratio is None:
        pytest.skip("Before scikit-learn 1.8, the stored estimator had other defaults.")
    folder = Path("experiments", name)
    stored = read_results(folder)
    stopped = folder / "runs" / "words.coremse.dynamic.0.jsonl"
    stopped.write_text(stopped.read_text().splitlines(keepends=True)[0])
    results = EXPERIMENTS[name](folder, seeds=[0, 1])
    assert len(results) == 1 + 3 * 2 * 3
    kept = "seed == 0 and (strategy != 'coremse' or round == 0)"
    assert results.query(kept).to_dict("records") == stored.query(kept).to_dict("records")
    assert "top rows" in write_report(folder).read_text()


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_later_parameter_that_is_set_is_a_change(name, monkeypatch):
    for kind in (modal_bemps.TextCommittee, modal_bemps.ClassifierCommittee):
        monkeypatch.setattr(modal_bemps, kind.__name__, partial(kind, class_weight="balanced"))
    with pytest.raises(ValueError, match="class_weight was not set and is now 'balanced'"):
        EXPERIMENTS[name](f"experiments/{name}", seeds=[0])


def test_resuming_under_newer_training_defaults_gets_a_notice(caplog):
    for _ in range(2):
        EXPERIMENTS["text"]("experiments/text", seeds=[0, 1])
    assert caplog.text.count("come from release 0.1") == 1
