"""The first pass over a pool: its precision, and how much of the pool a round waits for."""

import numpy as np
import pandas as pd
import pytest
import torch

import modal_bemps as mb
from modal_bemps.networks.sentence import SentenceBackbone
from modal_bemps.networks.text import TextBackbone
from modal_bemps.runtime.devices import uses_bf16


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def test_bf16_barely_moves_embeddings_and_can_be_turned_off(cpu_with_bf16, reviews, monkeypatch):
    images = np.random.default_rng(0).random((1, 8, 8))
    for encoder, rows in ((mb.TextEncoder(), reviews[0][:4]), (mb.ImageEncoder(), images)):
        encoder.set_params(device="cpu", cache_dir=False)
        mb.clear_cache(False)
        monkeypatch.setenv("MODAL_BEMPS_PRECISION", "auto")
        fast = encoder.transform(rows)
        monkeypatch.setenv("MODAL_BEMPS_PRECISION", "float32")
        exact = encoder.transform(rows)
        assert (fast != exact).any()
        assert cosines(fast, exact).min() > 0.999


@pytest.mark.parametrize("kind", ["frozen", "one layer", "few-shot"])
def test_a_committee_fitted_in_float32_goes_on_in_it(kind, tiny_model, reviews, tmp_path, request):
    texts, labels = reviews[0][:12], reviews[1][:12]
    where = {"cache_dir": False, "device": "cpu"}
    committee = mb.TextCommittee(tiny_model(), trainable_layers=int(kind != "frozen"), max_epochs=1)
    committee = mb.FewShotCommittee([tiny_model()]) if kind == "few-shot" else committee
    expected = committee.set_params(**where).fit(texts, labels).vote_proba(texts)
    committee.save(tmp_path)
    request.getfixturevalue("cpu_with_bf16")
    mb.clear_cache(False)
    loaded = type(committee).load(tmp_path, **where)
    assert loaded.vote_proba(texts) == pytest.approx(expected, abs=1e-6)
    assert np.isfinite(loaded.fit(texts, labels).vote_proba(texts)).all()


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ({"architecture": "x86_64", "avx512_bf16": True}, True),
        ({"architecture": "x86_64", "avx512_f": True, "avx512_bf16": False}, False),
        ({"architecture": "arm64", "bf16": True}, False),
    ],
)
def test_only_avx512_bf16_counts_as_bf16(monkeypatch, capabilities, expected):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: capabilities)
    assert uses_bf16(torch.device("cpu")) is expected


def test_features_cached_in_float32_serve_bf16_too(tiny_model, tmp_path, request, monkeypatch):
    encoder = mb.TextEncoder(tiny_model(), cache_dir=tmp_path, device="cpu")
    expected = encoder.transform(["a text"])
    request.getfixturevalue("cpu_with_bf16")
    monkeypatch.setattr(SentenceBackbone, "_embed", None)
    assert (encoder.transform(["a text"]) == expected).all()


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reach a model, when the first query may encode ten."""
    monkeypatch.setenv("MODAL_BEMPS_FIRST_ROWS", "10")
    mb.clear_cache()
    texts = []
    for kind, name in ((SentenceBackbone, "_embed"), (TextBackbone, "inputs")):
        work = getattr(kind, name)
        monkeypatch.setattr(
            kind, name, lambda s, rows, work=work: texts.extend(rows) or work(s, rows)
        )
    return texts


def test_each_round_encodes_a_little_more_of_the_pool(encoded, tiny_model, reviews):
    answers = dict(zip(*reviews, strict=True))
    pool = reviews[0][:200]
    committee = mb.FewShotCommittee(
        [tiny_model()], classes=["negative", "positive"], unlabelled=pool
    )
    learner = mb.ActiveLearner(committee.set_params(random_state=0), mb.bemps_coremse)
    picks, batch = learner.query(pool, n_instances=2)
    assert len(encoded) == 10 + 2  # With the classes' names.
    assert set(batch) <= set(encoded)
    assert learner.query(pool, n_instances=2)[0].tolist() == picks.tolist()
    taught = [*batch, *reviews[0][200:238]]
    learner.teach(taught, [answers[text] for text in taught])
    learner.query([text for text in pool if text not in batch], n_instances=2)
    assert len(set(encoded) & set(pool)) == 20 + 2
    assert len(set(learner.query(pool, n_instances=200)[0])) == 200


def test_a_neural_committee_limits_only_its_cold_start(encoded, tiny_model, reviews):
    committee, pool = mb.TextCommittee(tiny_model(), trainable_layers=0), reviews[0][:50]
    assert len(set(mb.bemps_coremse(committee, pool + pool[:1] * 99, 2))) == 2
    assert len(encoded) == 10
    mb.bemps_coremse(committee.fit(pool[:8], reviews[1][:8]), pool, 2)
    assert len(encoded) == 50


def test_a_campaigns_first_batch_reads_only_the_first_rows(encoded, tiny_model, reviews, tmp_path):
    table = pd.DataFrame({"text": reviews[0]})
    options = {"classes": ["good", "bad"], "model": tiny_model(), "batch_size": 3}
    assert len(mb.Campaign.create(tmp_path / "campaign", table, **options).next()) == 3
    assert len([text for text in encoded if text not in options["classes"]]) == 10


def test_a_bad_setting_is_named(monkeypatch, tiny_model):
    monkeypatch.setenv("MODAL_BEMPS_FIRST_ROWS", "many")
    with pytest.raises(ValueError, match="MODAL_BEMPS_FIRST_ROWS must be a whole number"):
        mb.bemps_coremse(mb.TextCommittee(tiny_model()), ["a", "b"])
