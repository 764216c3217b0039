"""What release 0.2 stored opens whole and can be worked on."""

import json
import shutil
from pathlib import Path

import numpy as np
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
    campaign.export("again.csv")
    assert Path("again.csv").read_bytes() == Path("export.csv").read_bytes()
    campaign.add(campaign.next().assign(label="account"))
    assert len(campaign.next()) == 2
