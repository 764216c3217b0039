"""Finding and loading models, and telling users what a model can't read."""

import json
import shutil

import numpy as np
import pytest
import transformers

from modal_bemps import ImageCommittee, TextCommittee, TokenCommittee
from modal_bemps.networks import model_files, pretrained
from modal_bemps.networks.model_files import check_model

TEXTS, LABELS = ["good film", "bad film", "fine acting", "dull plot"], [1, 0, 1, 0]
THAI = ["อาหารอร่อยมาก", "บริการแย่มาก", "ส่งของเร็วดี", "สินค้าเสียหาย"]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def frozen(model, **options):
    return TextCommittee(model, trainable_layers=0, max_epochs=1, cache_dir=False, **options)


def test_no_kernel_is_fetched_from_the_hub(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *__: asked.append(use)
    )
    frozen(folder).fit(["texts that no other test has"] * 4, LABELS)
    assert asked == [False]


def test_a_download_that_lacks_a_shard_is_resumed(folder, tmp_path, monkeypatch):
    model = transformers.AutoModel.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="10KB")
    shard = sorted(folder.glob("model-*"))[-1]
    shard.rename(tmp_path / "shard")
    with pytest.raises(OSError, match=f"has no {shard.name}"):
        frozen(folder).fit(TEXTS, LABELS)
    monkeypatch.setattr(pretrained, "cached_folder", lambda name: folder)
    monkeypatch.setattr(
        pretrained, "_download", lambda *_: (tmp_path / "shard").rename(shard).parent
    )
    assert frozen("some/model").fit(TEXTS, LABELS).predict_proba(TEXTS).shape == (4, 2)


def test_an_image_processor_inside_processor_config(tiny_image_model, tmp_path):
    folder = shutil.copytree(tiny_image_model(), tmp_path / "model")
    images = np.random.default_rng(0).random((4, 9, 9))
    committee = ImageCommittee(folder, random_state=0, cache_dir=False)
    expected = committee.fit(images, LABELS).vote_proba(images)
    old = folder / "preprocessor_config.json"
    nested = {"image_processor": json.loads(old.read_text())}
    digest = model_files.revision_of(folder)
    (folder / "processor_config.json").write_text(json.dumps(nested))
    assert model_files.revision_of(folder) == digest
    old.unlink()
    committee.fit(images, LABELS).save(tmp_path / "saved")
    np.testing.assert_array_equal(
        ImageCommittee.load(tmp_path / "saved").vote_proba(images), expected
    )


def test_a_tokenizer_that_needs_sentencepiece_says_so(folder, monkeypatch):
    (folder / "tokenizer.json").unlink()
    (folder / "spm.model").write_bytes(b"\n\x0e\n\x05[PAD]")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "DebertaV2Tokenizer"}')
    monkeypatch.setattr(pretrained, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install sentencepiece"):
        frozen(folder).fit(TEXTS, LABELS)


def test_a_model_is_checked_without_its_weights(minilm, folder, tiny_image_model, tmp_path):
    check_model(minilm)
    check_model(folder)
    for model, cause in [
        ("facebook/dinov2-small", "for images, not for text"),
        (tiny_image_model(), "no tokenizer"),
        ("distilbert/distilbert-bsae-uncased", "Check the spelling"),
        (tmp_path / "no" / "folder", "neither a folder"),
        ("google-t5/t5-small", "encoder-decoder"),
    ]:
        with pytest.raises((OSError, ValueError), match=cause):
            check_model(model)


def test_a_model_that_cannot_be_checked_offline_gets_a_notice(monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    check_model("some/model")
    assert "can't be reached" in caplog.text


def test_texts_that_the_tokenizer_does_not_know_get_one_notice(minilm, caplog):
    committee = frozen(minilm).fit([*TEXTS, "a fine film 🎬"], [*LABELS, 0])
    assert not caplog.text
    committee.predict([*THAI, "an english text"])
    committee.predict([text * 2 for text in THAI])
    assert caplog.text.count("unknown to the tokenizer") == 1
    assert "In 80% of a batch of texts" in caplog.text
    assert "paraphrase-multilingual-MiniLM-L12-v2" in caplog.text


def test_unknown_words_get_the_notice_too(minilm, caplog):
    TokenCommittee(minilm, max_epochs=1).fit([THAI], [LABELS])
    assert "In 100% of a batch of words" in caplog.text


def test_texts_that_are_cut_off_get_a_notice(minilm, caplog):
    frozen(minilm, max_length=8).fit([*TEXTS[:2], "very " * 9, "so " * 9], LABELS)
    assert "50% of a batch of texts are cut off after 8 tokens" in caplog.text
