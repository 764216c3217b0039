import re
import shutil

import modAL.models
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from transformers import AutoImageProcessor, AutoModel

from modal_bemps import (
    ActiveLearner,
    FewShotCommittee,
    ImageCommittee,
    ImageEncoder,
    TextCommittee,
    bemps_coremse,
    margin_sampling,
)
from modal_bemps.networks.backbone import pad
from modal_bemps.rows import images

DIGITS, LABELS = load_digits(n_class=3, return_X_y=True)
DIGITS = (DIGITS.reshape(-1, 8, 8) * 15).astype(np.uint8)
MODES = [("dinov2", 0), ("dinov2", 1), ("vit", 2), ("vit", "all"), ("resnet", 0), ("resnet", "all")]


@pytest.fixture
def quick(tiny_image_model):
    defaults = {"n_members": 2, "max_epochs": 2, "random_state": 0, "device": "cpu"}
    return lambda kind="dinov2", **options: ImageCommittee(
        **{"model": tiny_image_model(kind)} | defaults | options
    )


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(40)]
    for number, path in enumerate(paths):
        Image.fromarray(DIGITS[number]).resize((8 + number, 30)).save(path)
    return paths


@pytest.fixture
def decoded(monkeypatch):
    seen, load = [], images.load
    monkeypatch.setattr(images, "load", lambda picture, **_: seen.append(picture) or load(picture))
    return seen


@pytest.mark.parametrize(
    ("name", "pooled"),
    [
        ("facebook/dinov2-small", lambda output: output.pooler_output),
        ("microsoft/resnet-50", lambda output: output.pooler_output.flatten(1)),
        ("google/vit-base-patch16-224", lambda output: output.last_hidden_state[:, 0]),
    ],
)
@torch.no_grad()
def test_every_mode_computes_a_real_models_own_output(name, pooled):
    picture = Image.fromarray(DIGITS[0]).convert("RGB")
    inputs = AutoImageProcessor.from_pretrained(name, backend="pil")(picture, return_tensors="pt")
    expected = pooled(AutoModel.from_pretrained(name)(**inputs))
    for layers in (0, "all") if "resnet" in name else (0, 2, "all"):
        mode = ImageCommittee(name, trainable_layers=layers, device="cpu")._new_mode()
        (output,) = features = mode.inputs([DIGITS[0]])
        if layers:
            body, width = mode.pretrained_layers()
            output = body.eval()(**pad(features, mode.encoder.device))
            assert output.shape == (1, width)
        torch.testing.assert_close(output, expected, atol=0.05 if layers else 1e-4, rtol=0)


def test_the_defaults_learn_from_few_labels():
    committee = ImageCommittee(random_state=0).fit(DIGITS[:12], LABELS[:12])
    assert committee.trainable_layers_ == 0
    assert committee.score(DIGITS[12:27], LABELS[12:27]) > 0.85


@pytest.mark.parametrize(("kind", "layers"), MODES)
def test_members_learn_differ_and_ignore_their_batch(quick, kind, layers):
    committee = quick(kind, trainable_layers=layers, max_epochs=10, learning_rate=5e-3)
    assert committee.fit(DIGITS[:48], LABELS[:48]).score(DIGITS[48:99], LABELS[48:99]) > 0.6
    votes = committee.vote_proba(DIGITS[:5])
    assert not np.allclose(votes[:, 0], votes[:, 1])
    np.testing.assert_allclose(committee.vote_proba(DIGITS[3:4]), votes[3:4], atol=1e-5)


def test_fine_tuning_keeps_batch_norms_statistics(quick):
    committee = quick("resnet", trainable_layers="all").fit(DIGITS[:12], LABELS[:12])
    trained = committee.members_[0].module_.body.model
    pretrained = AutoModel.from_pretrained(committee.model)
    assert all(map(torch.equal, trained.buffers(), pretrained.buffers()))
    assert not any(map(torch.equal, trained.parameters(), pretrained.parameters()))


@pytest.mark.parametrize("layers", [0, 1])
def test_from_the_second_round_on_no_file_is_decoded(quick, files, decoded, tmp_path, layers):
    learner = ActiveLearner(quick(trainable_layers=layers, cache_dir=tmp_path / "cache"))
    for _ in range(3):
        positions, batch = learner.query(pd.Series(files, index=range(40, 0, -1)), n_instances=8)
        learner.teach(batch, LABELS[positions])
        assert sorted(decoded) == sorted(files)


def test_a_file_that_changed_is_read_again(quick, files):
    committee = quick().fit(files, LABELS[:40])
    first, second = committee.vote_proba(files[:2])
    shutil.copyfile(files[1], files[0])
    np.testing.assert_allclose(committee.vote_proba(files[:1])[0], second, atol=1e-6)
    assert not np.allclose(first, second)


def test_a_file_that_changes_while_it_is_read_is_not_cached(quick, files, monkeypatch, tmp_path):
    committee, load = quick(cache_dir=tmp_path).fit(files[2:], LABELS[2:40]), images.load
    monkeypatch.setattr(images, "load", lambda file, **_: load(shutil.copyfile(files[1], file)))
    with pytest.raises(OSError, match=r"0\.png' changed while"):
        committee.predict(files[:1])


def test_files_with_the_same_bytes_are_copies(quick, files):
    committee = quick().fit(files, LABELS[:40])
    best = files[margin_sampling(committee, files)[0]]
    pool = files + [shutil.copy(best, best.with_stem(f"copy {n}")) for n in range(9)]
    assert len({pool[at].read_bytes() for at in margin_sampling(committee, pool, 6)}) == 6


def test_a_learner_takes_any_mix_and_a_bad_file_changes_nothing(quick, files):
    learner = ActiveLearner(quick(), X_training=DIGITS[:6], y_training=LABELS[:6])
    pool = [files[6], str(files[7]), Image.fromarray(DIGITS[8]).convert("CMYK"), np.ones((9, 5, 4))]
    positions, batch = learner.query(pool, n_instances=4)
    learner.teach(batch, LABELS[6 + positions])
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        learner.teach([files[10], "gone.png"], [0, 1])
    assert len(learner.X_training) == len(learner.y_training) == 10


def test_a_learner_keeps_what_it_was_taught(quick, files, monkeypatch):
    learner, frame = ActiveLearner(quick()), np.zeros((8, 8), dtype=np.uint8)
    for digit in range(3):
        frame[:] = DIGITS[digit]
        learner.teach([frame], [digit])
    monkeypatch.chdir(files[3].parent)
    learner.teach([files[3].name], [0])
    np.testing.assert_array_equal(learner.X_training[:3], DIGITS[:3])
    assert learner.X_training[3] == files[3]


def test_other_architectures_train_whole_or_say_why_not(quick):
    committee = quick("mobilenet_v2", trainable_layers="all", n_members=1, max_epochs=1)
    assert np.isfinite(committee.fit(DIGITS[:6], LABELS[:6]).vote_proba(DIGITS[:2])).all()
    with pytest.raises(ValueError, match="mask_ratio=0"):
        quick("vit_mae").fit(DIGITS[:6], LABELS[:6])


@pytest.mark.modal
def test_modals_own_learner_takes_paths_and_refuses_a_list_of_images(quick, files):
    names = list(map(str, files))
    learner = modAL.models.ActiveLearner(quick(), bemps_coremse, names[:9], LABELS[:9])
    positions, batch = learner.query(names[9:], n_instances=3)
    learner.teach(batch, LABELS[9 + positions])
    assert len(learner.y_training) == 12
    for pool in ([Image.fromarray(digit) for digit in DIGITS[:4]], [DIGITS[0], DIGITS[1, :, :7]]):
        with pytest.raises(TypeError, match=r"Use modal_bemps\.ActiveLearner"):
            learner.query(pool)


@pytest.mark.parametrize("validation", ["constant", "none"])
def test_frozen_members_differ_under_shared_splits(quick, files, validation):
    votes = quick(validation=validation, max_epochs=None).fit(files, LABELS[:40]).vote_proba(files)
    assert np.abs(votes[:, 0] - votes[:, 1]).max() > 0.01


@pytest.mark.parametrize(("kind", "layers"), MODES)
def test_a_saved_committee_is_whole(quick, files, tmp_path, kind, layers):
    held = [files[0], DIGITS[1] / 255, Image.fromarray(DIGITS[2])], LABELS[:3]
    committee = quick(kind, trainable_layers=layers, validation="fixed", validation_data=held)
    votes = committee.fit(files[3:15], LABELS[3:15]).vote_proba(files)
    committee.save(tmp_path / "saved")
    loaded = ImageCommittee.load(tmp_path / "saved", device="cpu")
    np.testing.assert_array_equal(loaded.vote_proba(files), votes)
    np.testing.assert_array_equal(loaded.fit(files[3:15], LABELS[3:15]).vote_proba(files), votes)
    with pytest.raises(ValueError, match="class 'ImageCommittee'"):
        TextCommittee.load(tmp_path / "saved")


def test_the_wrong_kind_of_model_is_named(quick, tiny_model, tiny_image_model):
    with pytest.raises(OSError, match="no image processor"):
        quick(model=tiny_model()).fit(DIGITS[:6], LABELS[:6])
    with pytest.raises(OSError, match="no tokenizer"):
        TextCommittee(tiny_image_model()).fit(["a", "b"], [0, 1])
    with pytest.raises(ValueError, match=r"resnet. Use 0 or 'all'"):
        quick("resnet", trainable_layers=1).fit(DIGITS[:6], LABELS[:6])


@pytest.mark.parametrize("kind", ["few-shot", "neural"])
def test_a_model_saved_while_12_bit_images_were_dark_reads_them_so(
    kind, tiny_image_model, tmp_path
):
    deep = np.random.default_rng(0).integers(4096, size=(8, 32, 32), dtype=np.uint16)
    files = [tmp_path / f"{n}.png" for n in range(8)]
    for array, file in zip(deep, files, strict=True):
        Image.fromarray(array).save(file)
    model = FewShotCommittee([ImageEncoder(tiny_image_model())])
    if kind == "neural":
        model = ImageCommittee(tiny_image_model(), n_members=2, random_state=0)
    expected = model.fit(deep, [0, 1] * 4).predict_proba(deep)  # Arrays go by their type alone.
    model.save(folder := tmp_path / "saved")
    (manifest,) = folder.glob("*.json")
    as_released = re.sub(r',\s*"scales_12_bits": true', "", manifest.read_text())
    manifest.write_text(re.sub(r'"format_version": \d', '"format_version": 1', as_released))
    assert type(model).load(folder).predict_proba(files) == pytest.approx(expected, abs=1e-2)
    assert model.predict_proba(files) != pytest.approx(expected, abs=1e-4)
