import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.exceptions import NotFittedError

from modal_bemps import TextCommittee

TEXTS = ["good film", "bad film", "fine acting", "dull plot", "great fun", "a mess"] * 2
LABELS = ["007", "10"] * 6


@pytest.fixture
def fit(tiny_model):
    defaults = {"model": tiny_model(), "n_members": 2, "max_epochs": 2, "device": "cpu"}
    return lambda labels=LABELS, **options: TextCommittee(**defaults | options).fit(TEXTS, labels)


def votes_in(folder):
    return TextCommittee.load(folder, device="cpu").vote_proba(TEXTS)


@pytest.mark.parametrize("layers", [0, 1, "all"])
@pytest.mark.parametrize("labels", [LABELS, [True, False] * 6, [3] * 12])
def test_a_saved_committee_is_whole(fit, tiny_model, tmp_path, layers, labels):
    model = shutil.copytree(tiny_model(), tmp_path / "base")
    extra = pd.Series(TEXTS), np.array(labels)
    options = {"validation": "fixed", "validation_data": extra, "random_state": np.int64(3)}
    committee = fit(labels, model=model, trainable_layers=layers, n_dropout=2, **options)
    votes = committee.vote_proba(TEXTS)
    committee.save(tmp_path / "saved")
    shutil.rmtree(model)
    loaded = TextCommittee.load((tmp_path / "saved").rename(tmp_path / "moved"), device="cpu")
    np.testing.assert_array_equal(loaded.vote_proba(TEXTS), votes)
    assert loaded.predict(TEXTS).dtype == np.array(labels).dtype
    np.testing.assert_array_equal(loaded.fit(TEXTS, labels).vote_proba(TEXTS), votes)


def test_a_real_model_loads_offline_in_a_new_process(fit, minilm, tmp_path, monkeypatch):
    committee = fit(model=minilm)
    committee.save(tmp_path / "saved")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    code = f"""
from modal_bemps import TextCommittee
committee = TextCommittee.load("saved", device="cpu", cache_dir=False)
print(committee.predict_proba({TEXTS}).tolist())
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    np.testing.assert_allclose(json.loads(output), committee.predict_proba(TEXTS), atol=1e-4)


def test_pickled_pretrained_weights_are_saved_as_safetensors(fit, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "base")
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    committee = fit(model=model)
    committee.save(tmp_path / "saved")
    assert {file.suffix for file in (tmp_path / "saved").rglob("*.*")} == {".json", ".safetensors"}
    np.testing.assert_allclose(votes_in(tmp_path / "saved"), committee.vote_proba(TEXTS), atol=1e-5)


def test_saving_again_replaces_the_committee_and_nothing_else(fit, tiny_model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    fit().save(tmp_path)
    TextCommittee.load(tmp_path).save(tmp_path)
    (second := fit(model=tiny_model("bert"))).save(tmp_path)
    np.testing.assert_array_equal(votes_in(tmp_path), second.vote_proba(TEXTS))
    assert len(list(tmp_path.iterdir())) == 4
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_an_interrupted_save_leaves_the_old_committee(
    fit, tiny_model, tmp_path, monkeypatch, renames
):
    (first := fit()).save(tmp_path)
    second, allowed, replace = fit(model=tiny_model("bert")), iter(range(renames)), Path.replace

    def interrupted(source, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        second.save(tmp_path)
    np.testing.assert_array_equal(votes_in(tmp_path), first.vote_proba(TEXTS))


def test_a_full_disk_leaves_the_old_committee(fit, tmp_path):
    (first := fit()).save(tmp_path)
    second, before = fit(trainable_layers="all"), set(tmp_path.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            second.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(tmp_path.iterdir()) == before
    np.testing.assert_array_equal(votes_in(tmp_path), first.vote_proba(TEXTS))


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("committee.json", lambda b: b.replace(b'version": 1', b'version": 2'), "Upgrade"),
        ("committee.json", lambda b: b[:50], "damaged"),
        ("committee.json", lambda b: b.replace(b'"members-', b'"../members-'), "damaged"),
        ("members-*", lambda b: b[:-9], "damaged"),
        ("members-*", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "damaged"),
        ("model-*/model.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_named(fit, tmp_path, pattern, change, message):
    fit().save(tmp_path)
    (file,) = tmp_path.glob(pattern)
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        TextCommittee.load(tmp_path)


def test_nothing_to_save_or_to_load(tmp_path):
    with pytest.raises(NotFittedError):
        TextCommittee().save(tmp_path)
    with pytest.raises(FileNotFoundError, match="no saved committee"):
        TextCommittee.load(tmp_path)
