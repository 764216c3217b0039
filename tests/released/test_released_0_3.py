"""What release 0.3 stored opens whole and can be worked on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from cases import FEW_SHOT_3, outputs_of

import modal_bemps
from modal_bemps import Campaign, bemps_coremse


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "0.3", tmp_path / "release"))


@pytest.mark.parametrize("name", FEW_SHOT_3)
def test_a_saved_model_predicts_as_it_did(name):
    kind, _, X, _ = FEW_SHOT_3[name]
    model = getattr(modal_bemps, kind).load(f"committees/{name}", device="cpu")
    expected = json.loads(Path("outputs.json").read_text())[name]
    np.testing.assert_allclose(outputs_of(model, X), expected, atol=3e-3)
    assert len(set(bemps_coremse(model, X, 4))) == 4


@pytest.mark.parametrize("name", ["weak", "spans"])
def test_a_campaign_is_whole_and_goes_on(name, tiny_model):
    campaign = Campaign(name)
    campaign.export("again.jsonl")
    assert Path("again.jsonl").read_bytes() == Path(f"{name}.jsonl").read_bytes()
    campaign.answers(history=True).to_csv("again.csv", index=False)
    assert Path("again.csv").read_bytes() == Path(f"{name}_answers.csv").read_bytes()
    campaign.update(model=tiny_model())
    assert campaign.export(predict=True).prediction.notna().all()
