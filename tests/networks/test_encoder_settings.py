"""TextEncoder follows a sentence-transformers setting, or refuses the model."""

import json
import shutil

import pytest
from sentence_transformers import SentenceTransformer

from modal_bemps import TextEncoder
from modal_bemps.networks import sentence
from modal_bemps.networks.pretrained import Pretrained

MINILM, TEXTS = "sentence-transformers/all-MiniLM-L6-v2", ["Where is my card?"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    SentenceTransformer(MINILM, device="cpu").save(str(folder := tmp_path_factory.mktemp("saved")))
    return folder


@pytest.fixture
def changed(saved, tmp_path):
    def changed(name, **settings):
        file = shutil.copytree(saved, tmp_path / "model") / name
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))
        return file.parent

    return changed


def test_embeddings_are_truncated_as_the_model_says(changed):
    folder = changed("config_sentence_transformers.json", truncate_dim=64)
    theirs = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    assert TextEncoder(folder).transform(TEXTS) == pytest.approx(theirs, abs=5e-3)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ("config.json", {"model_type": "t5"}, "T5"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"max_length": 4}}},
            "processing",
        ),
        ("config_sentence_transformers.json", {"from_the_future": 1}, "from_the_future"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(changed, name, settings, cause):
    with pytest.raises(ValueError, match=f"{cause}.*FunctionTransformer"):
        TextEncoder(changed(name, **settings)).transform(TEXTS)


def test_static_embeddings_are_refused_as_such(tmp_path):
    module = {"path": "", "type": "sentence_transformers.models.StaticEmbedding"}
    (tmp_path / "modules.json").write_text(json.dumps([module]))
    with pytest.raises(ValueError, match="static embeddings"):
        TextEncoder(tmp_path).transform(TEXTS)


def test_e5_gets_its_prompt():
    def embedded(**options):
        return TextEncoder("intfloat/e5-small-v2", **options).transform(TEXTS).tolist()

    assert embedded() == embedded(prompt="query: ") != embedded(prompt="")


def test_a_download_that_lacks_the_pooling_file_is_completed(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(saved, tmp_path / "commit", ignore=shutil.ignore_patterns("1_*"))
    model = Pretrained("somebody/model", *list(vars(Pretrained.find(folder)).values())[1:])

    def download(*_, **__):
        shutil.copytree(saved, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*"))

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda *_, **__: [])
    assert sentence.read_head(model).poolings == ["mean"]
