"""The keys in a saved few-shot model are a promise: users' folders must go on opening."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs

from modal_bemps import FewShotCommittee, FewShotRegressor, ImageEncoder, TextEncoder

X, y = make_blobs(40, 4, centers=3, random_state=0)
IMAGES = np.random.default_rng(0).random((40, 8, 8))

KEYS = {
    "fit": "kind target classes n_labels is_trained posterior n_members seed layout",
    "posterior": "readers inducing view_weights noise explained temperature readout weak_labels",
    "features": "views",
    "classes": "",
    "label sets": "form threshold",
    "number": "",
    "class readout": "kernel_weights feature_weights prior prior_weights bias words word_weights",
    "label set readout": "kernel_weights names keywords weights bias",
    "number readout": "kernel_weights bias",
    "name prior": "views vectors bias",
    "name scores": "views vectors mean words_view words",
    "keywords": "view n_rows n_with_label",
    "embeddings": "backbone widths mean scale",
    "n-grams": "unit weights",
    "numbers": "transformer mean scale limits ranks",
    "ranks": "quantiles mean scale",
    "neighbourhood": "views axes rows",
    "word model": "weights bias",
    "given embeddings": "",
    "table layout": "text_column feature_columns weak_label_columns",
    "feature columns": "encoder limits mean scale",
    "column encoder": "columns",
    "number column": "notation median has_gaps",
    "category column": "categories",
    "weak label model": "row_kind reader smoother weights",
    "guess reader": "label_kind classes centre limits",
    "guess smoother": "inducing view_weights coefficients pool_keys left_out",
    "weights": "with_guesses without_guesses",
    "combination": "model_weight guess_weights smoothed_weights bias confusions error_ratio",
    "text model": "model max_length head layers allows_cpu_bf16",
    "image model": "model scales_12_bits allows_cpu_bf16",
    "sentence head": "is_trained prompt pools_prompt lower_case window poolings steps",
    "step": "weight bias activation width",
    "TextEncoder": "model prompt layers max_length",
    "ImageEncoder": "model",
}


def saved(model, folder):
    model.save(folder)
    return json.loads((folder / "committee.json").read_text())


def load_edited(manifest, folder):
    (folder / "committee.json").write_text(json.dumps(manifest))
    return FewShotCommittee.load(folder)


def parts(manifest):
    """Return the content of each kind of part in a manifest. Editing it edits the manifest."""
    contents = {}

    def visit(data):
        if isinstance(data, list):
            for item in data:
                visit(item)
        elif isinstance(data, dict):
            [(kind, content)] = data.items()
            if isinstance(content, dict):
                contents[kind] = content
                visit(list(content.values()))

    visit([*manifest["parameters"].values(), *manifest["attributes"].values()])
    return contents


def test_every_part_is_stored_under_its_keys(
    reviews, minilm, tiny_model, tiny_image_model, tmp_path
):
    texts, labels = reviews[0][:40], reviews[1][:40]
    letters = list("abcdefghij")
    table = pd.DataFrame({"text": texts, "n": y, "plan": labels, "llm": labels})
    models = [
        FewShotCommittee(["words"], unlabelled=table, weak_label_columns="llm").fit(table, labels),
        FewShotCommittee(classes=dict(enumerate(X[:3]))).fit(X, y),
        FewShotCommittee([TextEncoder(minilm)]).fit(texts[:2], ["a", "b"]),
        FewShotCommittee([tiny_model()], classes=letters, unlabelled=reviews[0][:200]),
        FewShotCommittee([tiny_model(), "words"], classes=letters).fit(texts[:2], [{"a"}, {"b"}]),
        FewShotCommittee(["words"]).fit(texts, labels),
        FewShotCommittee([ImageEncoder(tiny_image_model())]).fit(IMAGES, y),
        FewShotRegressor().fit(X, X[:, 0]),
    ]
    kinds = set()
    for model in models:
        for kind, content in parts(saved(model, tmp_path)).items():
            assert set(content) == set(KEYS[kind].split()), kind
            kinds.add(kind)
    assert kinds == set(KEYS)


def test_the_parameters_and_attributes_are_stored_under_their_keys(tmp_path):
    table = pd.DataFrame(X, columns=list("abcd"))
    manifest = saved(FewShotCommittee(classes=[0, 1, 2]).fit(table, y), tmp_path)
    assert manifest["format_version"] == 3
    parameters = {"encoders", "n_members", "random_state", "other_class", "classes"}
    assert set(manifest["parameters"]) == parameters
    assert set(manifest["attributes"]) == {"n_features_in_", "feature_names_in_", "_fit"}


@pytest.mark.parametrize("key", ["colour", "row_kind"])
def test_an_unknown_key_is_damage_even_if_a_field_has_its_name(key, tmp_path):
    manifest = saved(FewShotCommittee().fit(X, y), tmp_path)
    parts(manifest)["fit"][key] = "numbers"
    with pytest.raises(ValueError, match=f"damaged.*{key}"):
        load_edited(manifest, tmp_path)


def test_a_missing_key_is_damage_even_if_its_field_has_a_default(tmp_path):
    manifest = saved(FewShotCommittee().fit(X, X > 0), tmp_path)
    del parts(manifest)["label sets"]["threshold"]
    with pytest.raises(ValueError, match=r"damaged.*threshold"):
        load_edited(manifest, tmp_path)


def as_version_1(manifest, missing):
    later = {"fit": ["layout"], "posterior": ["weak_labels"]}
    for kind, keys in (missing | later | {"class readout": ["words", "word_weights"]}).items():
        for key in keys:
            del parts(manifest)[kind][key]
    del manifest["parameters"]["other_class"]
    return manifest | {"format_version": 1}


def test_version_1_reads_numbers_without_limits_or_ranks(tmp_path):
    wide = np.tile(X, 70)  # Too wide for ranks, whose view version 1 never has.
    model = FewShotCommittee().fit(wide, y)
    manifest = as_version_1(saved(model, tmp_path), {"numbers": ["limits", "ranks"]})
    load_edited(manifest, tmp_path).save(tmp_path)
    loaded = FewShotCommittee.load(tmp_path)
    assert loaded.predict_proba(wide) == pytest.approx(model.predict_proba(wide))
    assert loaded.predict_proba(3 * wide) != pytest.approx(model.predict_proba(3 * wide))


def test_version_1_does_not_scale_12_bit_images(tiny_image_model, tmp_path):
    model = FewShotCommittee([tiny_image_model()]).fit(IMAGES, y)
    manifest = as_version_1(saved(model, tmp_path), {"image model": ["scales_12_bits"]})
    loaded = load_edited(manifest, tmp_path)
    assert parts(saved(loaded, tmp_path))["image model"]["scales_12_bits"] is False


def test_version_1_reads_a_sentence_models_steps(reviews, minilm, tmp_path):
    texts, labels = reviews[0][:6], list("ababab")
    model = FewShotCommittee([minilm]).fit(texts, labels)
    manifest = as_version_1(saved(model, tmp_path), {"step": ["width"]})
    loaded = load_edited(manifest, tmp_path)
    assert loaded.predict_proba(texts) == pytest.approx(model.predict_proba(texts), abs=1e-4)


def test_version_2_predicts_as_it_did(tmp_path):
    model = FewShotCommittee().fit(X, y)
    manifest = saved(model, tmp_path)
    del parts(manifest)["fit"]["layout"], parts(manifest)["posterior"]["weak_labels"]
    loaded = load_edited(manifest | {"format_version": 2}, tmp_path)
    np.testing.assert_allclose(loaded.predict_proba(X), model.predict_proba(X))
