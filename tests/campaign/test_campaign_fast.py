"""Predicting a large file: cheap models for its easy rows, and a cache that stays as it was."""

import numpy as np
import pandas as pd
import pytest

from modal_bemps import FewShotCommittee, clear_cache
from modal_bemps.cli.main import main
from modal_bemps.fewshot.cascade import Cascade
from modal_bemps.networks.sentence import SentenceBackbone


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    for name, size in {"MIN_TAUGHT": 300, "MAX_TAUGHT": 300, "N_CHECKED": 100}.items():
        monkeypatch.setattr(f"modal_bemps.campaign.fast.{name}", size)
    monkeypatch.setattr("modal_bemps.tables.reading.PART_ROWS", 400)


@pytest.fixture
def encoded(monkeypatch):
    """The texts that have gone through an encoder's layers, by its name."""
    texts = {}
    embed = SentenceBackbone._embed

    def watched(self, rows):
        texts.setdefault(self.model.name, []).extend(rows)
        return embed(self, rows)

    monkeypatch.setattr(SentenceBackbone, "_embed", watched)
    return texts


@pytest.fixture
def large(tickets):
    """It is sorted, so that its first part is no sample of it."""
    copies = [tickets.assign(text=tickets.text + f" copy {number}") for number in range(4)]
    return pd.concat(copies).sort_values("text", ignore_index=True)[["text"]]


@pytest.fixture
def labelled(tickets):
    return tickets.assign(label=tickets.truth[:150]).drop(columns="truth")


def test_fast_agrees_with_the_full_model_and_encodes_few_rows(
    new, labelled, large, encoded, capsys
):
    campaign = new(labelled)
    full = campaign.predict(large)
    large.to_csv("large.csv", index=False)
    encoded.clear()
    main(["predict", "c", "large.csv", "--fast", "--output", "out.csv"])
    fast = pd.read_csv("out.csv")
    assert "of 100 held-out rows" in capsys.readouterr().out
    assert fast.columns.tolist() == full.columns.tolist()
    assert fast.text.tolist() == large.text.tolist()
    assert (fast.prediction == full.prediction).mean() >= 0.98
    assert (fast.confidence - full.confidence).abs().mean() < 0.1
    (texts,) = encoded.values()
    assert len(texts) < len(large) / 2


def test_a_second_student_runs_the_first_encoder_only(tickets, large, tiny_model, encoded):
    first, second = tiny_model(), tiny_model("bert")
    noise = np.random.default_rng(0).choice(["a", "b"], 60)
    model = FewShotCommittee([first, second]).fit(tickets.text[:60], noise)
    texts = large.text.sample(frac=1, random_state=0).tolist()
    cascade = Cascade.fit(model, texts[:600])
    clear_cache()
    encoded.clear()
    predicted = cascade.predict_proba(texts[600:]).argmax(1)
    assert len(encoded[second]) < len(encoded[first]) < 1000
    assert (predicted == model.predict_proba(texts[600:]).argmax(1)).mean() >= 0.97


def test_a_rare_class_is_not_lost_among_the_disagreements(minilm):
    animals = [
        "otter",
        "heron",
        "lynx",
        "badger",
        "falcon",
        "salmon",
        "gecko",
        "walrus",
        "bison",
        "lemur",
        "stork",
        "ferret",
    ]
    rng = np.random.default_rng(0)
    frames = ["my {} is late again", "where is the {}", "a question about my {}", "{} trouble"]
    topics = {"post": ["parcel", "letter", "delivery"], "money": ["refund", "invoice", "payment"]}
    topics["animal"] = animals

    def texts(labels):
        return [
            f"{rng.choice(frames).format(rng.choice(topics[label]))} {at}"
            for at, label in enumerate(labels)
        ]

    labels = list(topics) * 12
    model = FewShotCommittee([minilm]).fit(texts(labels), labels)
    cascade = Cascade.fit(model, texts(["post", "money"] * 200 + ["animal"] * 2))
    rare = texts(["animal"] * 100)
    assert cascade.cost < 0.2
    fast, full = (each.predict_proba(rare).argmax(1) for each in (cascade, model))
    assert (fast == full).mean() > 0.95


def test_what_the_text_does_not_show_is_left_to_the_full_model(new, labelled, large, caplog):
    rng = np.random.default_rng(0)
    guesses = rng.choice(["billing", "account", "delivery"], len(labelled))
    table = labelled.assign(llm=guesses, label=pd.Series(guesses[:150]))
    campaign = new(table, weak_label_columns=["llm"])
    large["llm"] = rng.choice(guesses, len(large))
    caplog.set_level("INFO", "modal_bemps")
    fast = campaign.predict(large, fast=True)
    assert "can't answer enough" in caplog.text
    assert fast.attrs["agreement"] is None
    pd.testing.assert_frame_equal(fast, campaign.predict(large), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "n_rows", "reason"),
    [({}, 50, "too few"), ({"multi_label": True}, 700, "one class")],
)
def test_where_it_cannot_save_time_it_says_why(
    new, labelled, large, caplog, options, n_rows, reason
):
    campaign = new(labelled, **options)
    caplog.set_level("INFO", "modal_bemps")
    fast = campaign.predict(large[:n_rows], fast=True)
    assert reason in caplog.text
    pd.testing.assert_frame_equal(fast, campaign.predict(large[:n_rows]))


def test_a_fine_tuned_model_has_students_too(new, labelled, large):
    campaign = new(labelled, fine_tune=True)
    fast = campaign.predict(large, fast=True)
    assert (fast.prediction == campaign.predict(large).prediction).mean() >= 0.97


def test_it_refuses_to_void_a_promise(new, labelled, large):
    with pytest.raises(ValueError, match="promise about the full model"):
        new(labelled).predict(large, fast=True, min_accuracy=0.9)


def test_a_one_off_prediction_reads_the_cache_and_adds_nothing(new, labelled, encoded):
    campaign = new(labelled)
    campaign.model()
    unseen = [f"seen only once {number}" for number in range(30)]
    rows = pd.DataFrame({"text": [*labelled.text[:20], *unseen]})
    for _ in range(2):
        encoded.clear()
        campaign.predict(rows)
        assert list(encoded.values()) == [unseen]
