"""What release 0.2 stored opens whole and can be worked on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import FEW_SHOT, TEXTS

import modal_bemps
from modal_bemps import Campaign, bemps_coremse


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "0.2", tmp_path / "release"))


@pytest.mark.parametrize("name", FEW_SHOT)
def test_a_saved_model_predicts_as_it_did(name):
    kind, _, y = FEW_SHOT[name]
    model = getattr(modal_bemps, kind).load(f"committees/{name}", device="cpu")
    outputs = getattr(model, "predict_proba", model.predict)(TEXTS[::7])
    expected = json.loads(Path("outputs.json").read_text())[name]
    np.testing.assert_allclose(outputs, expected, atol=1e-3)
    assert isinstance(model.predict(TEXTS)[0], set) == isinstance(y[0], set)
    assert len(set(bemps_coremse(model, TEXTS, 4))) == 4


def test_the_campaign_is_whole_and_goes_on():
    campaign = Campaign("campaign")
    status = campaign.status()
    assert status.counts == {"billing": 2, "account": 1, "delivery": 2}
    assert (status.people, status.agreement[:2]) == ({"A": 4, "B": 3}, (3, 1))
    assert (status.accuracy.metric, status.n_pending) == ("micro F1", 4)
    assert_exports_as_it_did(campaign, "export.csv")
    campaign.add(campaign.next().assign(label="account"))
    assert len(campaign.next()) == 2


def test_a_teams_answers_decisions_and_history_are_whole():
    campaign = Campaign("team")
    assert_exports_as_it_did(campaign, "team.csv")
    status, was = campaign.status(), json.loads(Path("team.json").read_text())
    assert status.counts == was["counts"]
    assert list(status.agreement) == pytest.approx(was["agreement"])
    assert status.people == {"Ann": 7, "Bob": 7, "Cy": 3}
    disputes = campaign.export().label_status.tolist()
    assert disputes == [None, "disputed", "decided", "decided", None, None, None, *["decided"] * 2]
    history = campaign.answers(history=True)
    said = set(zip(history.id, history.person, history.label, strict=True))
    assert said >= {tuple(each) for each in was["ever_said"]}
    assert history.note.dropna().tolist() == ["unsure"]
    assert history.time.isna().all()
    campaign.update(rename_classes={"b": "z"})
    assert campaign.answers().query("id == '2'").label.tolist() == ["a", "z"]


def assert_exports_as_it_did(campaign, file):
    campaign.export("again.csv")
    old, new = (pd.read_csv(name, dtype=str) for name in (file, "again.csv"))
    assert new.drop(columns="label_status").equals(old)
