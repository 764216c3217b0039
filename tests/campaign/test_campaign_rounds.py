"""Rounds with a real model: the cold start, the cache, the estimates and the predictions."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from modal_bemps import Campaign, TextCommittee
from modal_bemps.campaign.engines import FineTunedEngine
from modal_bemps.cli.main import main

THINGS = {
    "food": ["pizza", "soup", "bread", "cheese", "pasta", "salad", "rice", "cake"],
    "animal": ["dog", "cat", "horse", "lion", "tiger", "wolf", "bear", "fox"],
}
TRUTH = {form.format(t): c for c in THINGS for t in THINGS[c] for form in ("a {}", "the {}")}


def start(folder, model, n_seeds=0, **options):
    table = pd.DataFrame({"text": list(TRUTH), "label": "", "prediction": "old"})
    seeds = [*range(n_seeds), *range(16, 16 + n_seeds)]
    table.loc[seeds, "label"] = table.text[seeds].map(TRUTH)
    options = {"batch_size": 6, "fine_tune": True, "check_share": 0} | options
    return Campaign.create(folder, table, classes=list(THINGS), model=model, **options)


def answer(campaign):
    batch = campaign.next()
    campaign.add(batch.assign(label=batch.text.map(TRUTH)))
    return batch


def test_from_a_cold_start_to_predictions(tmp_path, minilm, caplog, capsys):
    campaign = start(tmp_path, minilm)
    batches = [answer(campaign)]
    assert "Cold start" in caplog.text
    assert (campaign.status().accuracy, campaign.status().changes) == (None, [])
    guesses = []
    for _ in range(2):
        guesses.append(campaign.export(predict=True).set_index("id"))
        batches.append(answer(campaign))
    assert pd.concat(batches).id.nunique() == 18

    status = campaign.status()
    assert status.accuracy is None
    assert len(status.changes) == 1

    table = guesses[1]
    assert list(table) == ["text", "label", "prediction_original", "prediction", "confidence"]
    assert table.label.count() == 12
    assert (table.prediction == table.text.map(TRUTH)).mean() > 0.8
    assert table.confidence.between(0.5, 1).all()
    assert main(["status", str(tmp_path)]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "Estimated accuracy: none yet" in said


def test_a_fine_tuned_model_is_judged_on_rows_that_it_did_not_get(
    tmp_path, tiny_model, monkeypatch
):
    campaign, fit, trained_on = (
        start(tmp_path, tiny_model(), 3, check_share=0.5),
        TextCommittee.fit,
        [],
    )
    monkeypatch.setattr(TextCommittee, "fit", lambda *a: trained_on.append(len(a[1])) or fit(*a))
    answer(campaign)
    campaign.next()
    assert trained_on[-1] + campaign.status().accuracy.n_rows == 12
    campaign.model()
    assert trained_on[-1] == 12


def test_status_names_the_default_model(tmp_path, capsys):
    Campaign.create(
        tmp_path, pd.DataFrame({"text": ["a text"]}), classes=["a", "b"], fine_tune=True
    )
    assert main(["status", str(tmp_path)]) == 0
    assert "Model: distilbert/distilbert-base-uncased, fine-tuned." in capsys.readouterr().out


def test_two_commands_share_one_round(tmp_path, tiny_model, monkeypatch):
    campaign, fits, fit = start(tmp_path, tiny_model(), n_seeds=3), [], TextCommittee.fit
    monkeypatch.setattr(TextCommittee, "fit", lambda *a: fits.append(1) or fit(*a))
    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(lambda _: Campaign(tmp_path).next(), range(2))
    assert one.equals(other)
    assert len(one) == 6
    assert len(fits) == 1

    campaign.add(one.assign(label="skip"))
    assert not set(campaign.next().id) & set(one.id)
    assert campaign.status().changes == []
    assert {file.name for file in tmp_path.iterdir()} <= {"campaign.sqlite", ".lock"}


def test_each_row_is_offered_once_and_copies_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(FineTunedEngine, "max_candidates", 4)
    table = pd.DataFrame({"text": ["same"] * 6 + list("abcde")})
    campaign = Campaign.create(
        tmp_path,
        table,
        classes=["x", "y"],
        strategy="random",
        batch_size=3,
        fine_tune=True,
        check_share=0,
    )
    campaign.label(1, "x")
    offered = []
    while len(batch := campaign.next()):
        offered += zip(batch.id, batch.text, strict=True)
        campaign.add(batch.assign(label="skip"))
    assert sorted(int(id) for id, _ in offered) == list(range(2, 12))
    assert sorted(text for _, text in offered[:6]) == [*"abcde", "same"]


def test_a_wrong_model_changes_nothing(tmp_path, minilm, tiny_image_model):
    (tmp_path / "empty").mkdir()
    campaign = start(tmp_path / "c", minilm)
    for model, cause in [
        (tmp_path / "empty", "has no config"),
        (tiny_image_model(), "image|tokenizer"),
    ]:
        with pytest.raises(OSError, match=cause):
            start(tmp_path / "d", model)
        with pytest.raises(OSError, match=cause):
            campaign.update(model=model, add_classes=["plant"])
    assert not (tmp_path / "d").exists()
    assert (campaign.status().model, campaign.classes) == (minilm, list(THINGS))


def test_the_device_reaches_the_model(tmp_path, tiny_model, monkeypatch, capsys):
    campaign, devices = start(tmp_path, tiny_model(), n_seeds=3), []
    predict = TextCommittee.predict_proba
    monkeypatch.setattr(
        TextCommittee, "predict_proba", lambda c, X: devices.append(c.device) or predict(c, X)
    )
    output = ["-o", str(tmp_path / "out.csv")]
    for command in (["next", *output], ["export", "--predict", *output], ["label"]):
        assert main([*command, str(tmp_path), "--device", "gpu"]) == 1
        assert "device must be" in capsys.readouterr().err
    assert main(["next", str(tmp_path), *output, "--device", "cpu"]) == 0
    campaign.export(predict=True, device="cpu")
    assert len(devices) > 1
    assert set(devices) == {"cpu"}
