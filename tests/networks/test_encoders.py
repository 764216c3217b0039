"""TextEncoder against sentence-transformers itself, and both encoders as transformers."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from huggingface_hub import constants
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from transformers import AutoModel, AutoTokenizer

import modal_bemps as mb
from modal_bemps.networks import sentence
from modal_bemps.networks.model_files import model_files
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.networks.sentence import POOLINGS, SentenceBackbone

TEXTS = ["Where is my CARD?", "", "  two  spaces ", "Nice 😀, très bien", "a b c d e f g h i j k"]


@pytest.fixture
def sentence_model(tiny_model, tmp_path):
    def make(*later, kind="bert", window=60, **options):
        first = modules.Transformer(tiny_model(kind), max_seq_length=window)
        model = SentenceTransformer(modules=[first, *later], device="cpu", **options)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return tmp_path / "model", model

    return make


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "prompt"),
    [("sentence-transformers/all-MiniLM-L6-v2", None), ("intfloat/e5-small-v2", "query: ")],
)
def test_real_models_embed_as_in_sentence_transformers(name, prompt):
    ours = mb.TextEncoder(name, prompt=prompt, device="cpu").transform(TEXTS)
    theirs = SentenceTransformer(name, device="cpu").encode(TEXTS, prompt=prompt)
    assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "lists_commits"), [("minilm", True), ("minilm", False), ("distilbert", True)]
)
def test_settings_that_could_not_be_downloaded_are_not_guessed(
    kind, lists_commits, request, tmp_path, monkeypatch
):
    name = request.getfixturevalue(kind)
    expected = mb.TextEncoder(name).transform(TEXTS)
    # A hub cache as transformers leaves it: the weights, and none of the settings.
    folder, cache = Pretrained.find(name).folder, constants.HF_HUB_CACHE
    copy = tmp_path / folder.relative_to(cache)
    copy.mkdir(parents=True)
    for file in model_files(folder):
        (copy / file.name).symlink_to(file)
    shutil.copytree(folder.parents[1] / "refs", copy.parents[1] / "refs")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    if not lists_commits:  # On such a mirror, the download returns what is already there.
        monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: copy)

    def embed(*, offline):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        return mb.TextEncoder(name).transform(TEXTS)

    with pytest.raises(OSError, match="Run once with the network"):
        embed(offline=True)
    assert (embed(offline=False) == expected).all()
    sentence._download_settings.cache_clear()  # As in a new process.
    assert (embed(offline=True) == expected).all()


@pytest.mark.parametrize("pools_prompt", [True, False])
@pytest.mark.parametrize("kind", ["bert", "electra"])
def test_every_pooling_with_dense_layers_and_a_prompt(sentence_model, pools_prompt, kind):
    folder, theirs = sentence_model(
        modules.Pooling(16, tuple(reversed(POOLINGS)), include_prompt=pools_prompt),
        modules.Dense(16 * len(POOLINGS), 12),
        modules.Normalize(),
        modules.Dense(12, 7, bias=False, activation_function=None),
        kind=kind,
        prompts={"task": "sort: "},
        default_prompt_name="task",
    )
    ours = mb.TextEncoder(folder, device="cpu").transform(TEXTS)
    assert ours == pytest.approx(theirs.encode(TEXTS), abs=1e-5)


def test_the_older_layout_of_settings_and_weights(sentence_model):
    folder, theirs = sentence_model(modules.Pooling(16, ("cls", "max")), modules.Dense(32, 5))
    flags = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    torch.save(theirs[2].state_dict(), folder / "2_Dense/pytorch_model.bin")
    (folder / "2_Dense/model.safetensors").unlink()
    ours = mb.TextEncoder(folder, device="cpu").transform(TEXTS)
    assert ours == pytest.approx(theirs.encode(TEXTS), abs=1e-5)


def test_a_changed_head_is_not_answered_from_the_cache(sentence_model):
    folder, _ = sentence_model(modules.Pooling(16, "mean"))
    before = mb.TextEncoder(folder).transform(TEXTS)
    edit(folder / "1_Pooling/config.json", pooling_mode="max")
    assert (mb.TextEncoder(folder).transform(TEXTS) >= before - 1e-6).all()
    assert (mb.TextEncoder(folder).transform(TEXTS) > before + 0.1).any()


def test_a_long_text_is_the_mean_of_its_windows_up_to_the_limit(sentence_model, caplog):
    folder, theirs = sentence_model(modules.Pooling(16, "mean"), window=13)
    parts = [" ".join(letters) for letters in ("abcdefghij", "klmnopqrst", "uvw")]
    windows = theirs.encode(parts, prompt="z ")
    encoder = mb.TextEncoder(folder, prompt="z ", device="cpu")
    whole, short = encoder.transform([" ".join(parts), parts[2]])
    assert whole == pytest.approx(np.average(windows, 0, [10, 10, 3]), abs=1e-5)
    assert short == pytest.approx(windows[2], abs=1e-5)
    cut = encoder.set_params(max_length=23).transform([" ".join(parts) * 100_000])[0]
    assert cut == pytest.approx(windows[:2].mean(0), abs=1e-5)
    assert "raise the encoder's max_length" in caplog.text


@pytest.mark.parametrize("kind", ["distilbert", "electra"])
def test_a_plain_model_gives_mean_states_of_the_chosen_layers(tiny_model, kind):
    folder = tiny_model(kind)
    tokens = AutoTokenizer.from_pretrained(folder)(TEXTS[0], return_tensors="pt")["input_ids"]
    states = AutoModel.from_pretrained(folder)(tokens, output_hidden_states=True).hidden_states
    expected = torch.cat([states[at][0].mean(0) for at in (3, 2, 1)]).detach().numpy()
    ours = mb.TextEncoder(folder, layers=[2, 1], device="cpu").transform(TEXTS)
    assert ours[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "pools by 'attention'"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "a dense layer with"),
    ],
)
def test_settings_that_we_cannot_follow_are_refused(sentence_model, file, changes, cause):
    folder, _ = sentence_model(modules.Pooling(16), modules.Dense(16, 4))
    edit(folder / file, **changes)
    with pytest.raises(ValueError, match=cause):
        mb.TextEncoder(folder).fit(TEXTS)
    shutil.rmtree((folder / file).parent)
    with pytest.raises(ValueError, match=r"config\.json"):
        mb.TextEncoder(folder).fit(TEXTS)
    (folder / "modules.json").write_text('[{"type": "own.Code", "path": ""}]')
    with pytest.raises(ValueError, match="code of its own"):
        mb.TextEncoder(folder).fit(TEXTS)


@pytest.mark.parametrize(
    ("options", "rows", "cause"),
    [
        ({"layers": [4]}, TEXTS, "only 3 layers"),
        ({"layers": 2}, TEXTS, "layers must be a list"),
        ({"layers": [0]}, TEXTS, "at least 1"),
        ({"prompt": 1}, TEXTS, "prompt must be"),
        ({"prompt": "a " * 200}, TEXTS, "prompt fills"),
        ({"max_length": 0}, TEXTS, "max_length"),
        ({}, ["a", None], "position 1"),
        ({}, "one text", "one string"),
    ],
)
def test_mistakes_are_named(tiny_model, options, rows, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mb.TextEncoder(tiny_model(), **options).transform(rows)


def test_rows_are_read_once_and_results_are_the_callers_own(tiny_model, monkeypatch, tmp_path):
    encoder = mb.TextEncoder(tiny_model(), cache_dir=tmp_path)
    first = encoder.fit_transform(TEXTS)
    expected = first.copy()
    first[:] = 0
    monkeypatch.setattr(SentenceBackbone, "_embed", None)
    assert (clone(encoder).transform(pd.DataFrame({"text": TEXTS})) == expected).all()
    assert encoder.transform([]).shape == (0, 16)


def test_pandas_output_keeps_the_index(tiny_model):
    # A table, since scikit-learn keeps a Series' index only from 1.7.1.
    rows = pd.DataFrame({"text": TEXTS}, index=[5, 3, 1, 2, 4])
    table = mb.TextEncoder(tiny_model()).set_output(transform="pandas").fit_transform(rows)
    assert (table.index.tolist(), table.columns[-1]) == ([5, 3, 1, 2, 4], "textencoder15")


def test_any_classifier_on_embeddings_is_two_lines(reviews):
    texts, labels = reviews
    model = make_pipeline(mb.TextEncoder(), mb.ClassifierCommittee(LogisticRegression(C=10)))
    learner = mb.ActiveLearner(model, mb.bemps_coremse, texts[:200], labels[:200])
    assert len(learner.query(texts[200:], n_instances=5)[1]) == 5
    assert learner.score(texts[200:], labels[200:]) > 0.62


def test_an_image_encoder_gives_the_committees_frozen_features(tiny_image_model):
    images = np.random.default_rng(0).random((4, 9, 9))
    features = mb.ImageEncoder(tiny_image_model()).fit_transform(images)
    expected = mb.ImageCommittee(tiny_image_model()).embeddings(list(images))
    assert features == pytest.approx(expected.cpu().numpy())
