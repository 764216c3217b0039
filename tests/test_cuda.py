"""A GPU's results against the CPU's. Without a GPU, they run on a simulated one.

Models come from a config, so these need no network.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from formulas import Table, random_votes
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from skorch import NeuralNetRegressor
from skorch.callbacks import Callback

from modal_bemps import (
    ClassifierCommittee,
    FewShotCommittee,
    FewShotRegressor,
    FewShotTagger,
    ImageCommittee,
    RegressorCommittee,
    TextCommittee,
    TextEncoder,
    TokenCommittee,
    clear_cache,
    expected_gain,
)
from modal_bemps.networks import cache
from modal_bemps.runtime import devices
from modal_bemps.strategies.table import STRATEGIES, strategy_named

pytestmark = pytest.mark.usefixtures("gpu")
TEXTS = [
    " ".join(f"w{(row * at) % 23}" for at in range(1 + row % 11)) + f" w{30 + row}"
    for row in range(60)
]
LABELS = [row % 3 for row in range(60)]
LABEL_SETS = [{name for name, step in [("a", 2), ("b", 3)] if row % step} for row in range(60)]
ROWS = np.random.default_rng(0).normal(size=(60, 4))
BF16 = 0.03


@pytest.fixture
def fit(tiny_model):
    defaults = {"n_members": 3, "max_epochs": 3, "random_state": 0, "cache_dir": False}
    return lambda **options: TextCommittee(tiny_model(), **defaults | options).fit(TEXTS, LABELS)


@pytest.mark.parametrize("rule", ["mse", "log", lambda p: (p**3).sum(-1)])
@pytest.mark.parametrize("spread", [1, 0.01])
def test_expected_gain(rule, spread):
    P = random_votes(500, spread=spread, zeros=0.1)
    cpu, gpu = (expected_gain(P, rule, device=device) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu, cpu, atol=1e-4 * cpu.max())


@pytest.mark.parametrize("name", ["coremse", "corelog", "mocu", "wmocu"])
@pytest.mark.parametrize("members", [5, 50])
def test_batches_repeat_and_carry_the_cpus_scores(name, members):
    table, strategy = Table(random_votes(400, members)), strategy_named(name)
    order, scores = strategy(table, table.pool, 400, return_scores=True, device="cpu")
    picks, gpu = strategy(table, table.pool, 20, return_scores=True, device="cuda", random_state=0)
    np.testing.assert_allclose(gpu, scores[np.argsort(order)][picks], atol=1e-4 * scores.max())
    assert strategy(table, table.pool, 20, device="cuda", random_state=0).tolist() == picks.tolist()


@pytest.mark.parametrize("layers", [0, 1, 2, "all"])
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_committee_moves_between_devices(fit, tmp_path, layers, source, target):
    committee = fit(trainable_layers=layers, n_dropout=2, device=source)
    committee.save(tmp_path)
    moved = TextCommittee.load(tmp_path, device=target, cache_dir=False)
    np.testing.assert_allclose(moved.vote_proba(TEXTS), committee.vote_proba(TEXTS), atol=BF16)


@pytest.mark.parametrize("layers", [0, 1, "all"])
def test_a_committee_learns(tiny_model, layers):
    y = [row % 2 for row in range(40)]
    X = [f"{'aaa' if label else 'zzz'} w{row}" for row, label in enumerate(y)]
    options = {"n_members": 1, "max_epochs": 10, "learning_rate": 0.01, "random_state": 0}
    committee = TextCommittee(tiny_model(), trainable_layers=layers, device="cuda", **options)
    assert committee.fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("layers", [1, "all"])
def test_every_step_sees_the_weights_that_the_last_one_left(fit, monkeypatch, layers):
    """Autocast keeps its bf16 copies of weights until the outermost such block ends."""
    errors = []
    linear = torch.nn.Linear.forward

    def checked(layer, x):
        output = linear(layer, x)
        with torch.autocast(x.device.type, enabled=False):
            expected = x.float() @ layer.weight.T + layer.bias
        errors.append(((output - expected).norm() / expected.norm()).item())
        return output

    monkeypatch.setattr(torch.nn.Linear, "forward", checked)
    with torch.autocast("cuda", enabled=False):
        fit(trainable_layers=layers, n_members=1, learning_rate=0.02)
    assert max(errors) < BF16


@pytest.mark.parametrize("layers", [0, 1, "all"])
@pytest.mark.parametrize("kind", [ImageCommittee, TokenCommittee])
def test_images_and_words(tiny_model, tiny_image_model, tmp_path, kind, layers):
    model, X, y = tiny_image_model(), np.random.default_rng(0).random((60, 9, 9)), LABELS
    if kind is TokenCommittee:
        model, X = tiny_model(), [text.split() for text in TEXTS]
        y = [[len(word) for word in words] for words in X]
    committee = kind(model, trainable_layers=layers, max_epochs=2, device="cuda").fit(X, y)
    for name in ("cover", "coremse"):
        assert len(set(strategy_named(name)(committee, X, 5))) == 5
    committee.save(tmp_path)
    gpu, cpu = (c.vote_proba(X) for c in (committee, kind.load(tmp_path, device="cpu")))
    np.testing.assert_allclose(np.concatenate(gpu), np.concatenate(cpu), atol=BF16)


def test_the_few_shot_tagger(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("modal_bemps.fewshot.tags.MIN_KEPT_WORDS", 200)
    X = [text.split() for text in TEXTS]
    y = [["I-X" if word.endswith("1") else "O" for word in words] for words in X]
    tagger = FewShotTagger([tiny_model()], device="cuda").fit(X, y)
    for name in ("cover", "coremse", "corelog", "bald"):
        assert len(set(strategy_named(name)(tagger, X, 5))) == 5
    tagger.save(tmp_path)
    gpu, cpu = (t.predict_proba(X) for t in (tagger, FewShotTagger.load(tmp_path, device="cpu")))
    np.testing.assert_allclose(np.concatenate(gpu), np.concatenate(cpu), atol=5 * BF16)


@pytest.mark.parametrize("layers", [0, 1, "all"])
def test_a_text_committee_with_several_labels(tiny_model, tmp_path, layers):
    options = {"trainable_layers": layers, "n_members": 2, "max_epochs": 2, "random_state": 0}
    committee = TextCommittee(tiny_model(), device="cuda", **options).fit(TEXTS, LABEL_SETS)
    for name in ("cover", "coremse", "corelog", "badge", "margin"):
        assert len(set(strategy_named(name)(committee, TEXTS, 5))) == 5
    committee.save(tmp_path)
    on_cpu = TextCommittee.load(tmp_path, device="cpu")
    np.testing.assert_allclose(committee.vote_proba(TEXTS), on_cpu.vote_proba(TEXTS), atol=BF16)


@pytest.mark.parametrize(
    ("kind", "y", "predict", "vote"),
    [
        (FewShotCommittee, LABEL_SETS, "predict_proba", "vote_proba"),
        (FewShotRegressor, np.sin(np.arange(60)), "predict", "vote"),
    ],
    ids=["several labels", "numbers"],
)
def test_few_shot_models(tiny_model, tmp_path, kind, y, predict, vote):
    model = kind([tiny_model(), "words"], unlabelled=TEXTS, device="cuda").fit(TEXTS[:30], y[:30])
    assert len(set(strategy_named("coremse")(model, TEXTS, 5))) == 5
    assert np.isfinite(getattr(model, vote)(TEXTS)).all()
    model.save(tmp_path)
    gpu, cpu = (getattr(m, predict)(TEXTS) for m in (model, kind.load(tmp_path, device="cpu")))
    np.testing.assert_allclose(gpu, cpu, atol=3 * BF16)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (ClassifierCommittee(LogisticRegression(), random_state=0), LABEL_SETS),
        (RegressorCommittee(Ridge(), random_state=0), ROWS[:, 0] ** 2),
        (GaussianProcessRegressor(alpha=0.1, optimizer=None), ROWS[:, 0] ** 2),
    ],
    ids=["several labels", "numbers", "process"],
)
def test_other_kinds_of_label_get_the_cpus_scores(model, y):
    model, strategy = model.fit(ROWS, y), strategy_named("coremse")
    order, scores = strategy(model, ROWS, 60, return_scores=True, device="cpu")
    picks, gpu = strategy(model, ROWS, 5, return_scores=True, device="cuda")
    np.testing.assert_allclose(gpu, scores[np.argsort(order)][picks], atol=1e-4 * scores.max())


def test_auto_trains_all_layers_and_leaves_the_gpus_generator_alone(fit):
    state = torch.cuda.get_rng_state()
    committee = fit()
    assert committee.trainable_layers_ == "all"
    assert all(len(set(strategy_named(name)(committee, TEXTS, 5))) == 5 for name in STRATEGIES)
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize("room", [True, False])
def test_features_and_idle_members_stay_on_the_gpu_only_while_they_fit(fit, monkeypatch, room):
    clear_cache(False)
    for module in (devices, cache):
        monkeypatch.setattr(module, "has_free_memory", lambda *_: room)
    committee = fit(trainable_layers=1)
    assert np.isfinite(committee.vote_proba(TEXTS)).all()
    weights = [weight for net in committee.members_ for weight in net.module_.parameters()]
    assert {tensor.is_cuda for tensor in weights + committee._mode.inputs(TEXTS)} == {room}


def test_the_cpu_is_never_handed_features_that_are_on_the_gpu(tiny_model, monkeypatch):
    monkeypatch.setenv("MODAL_BEMPS_PRECISION", "float32")  # Both then compute the same features.
    on_gpu = TextEncoder(tiny_model(), device="cuda").transform(TEXTS[:20])
    on_cpu = TextEncoder(tiny_model(), device="cpu").transform(TEXTS)
    np.testing.assert_allclose(on_cpu[:20], on_gpu, atol=1e-5)


def test_a_skorch_regressor_has_its_own_seed_on_the_gpu():
    class NotesSeed(Callback):
        def on_train_begin(self, net, **_):
            net.gpu_seed_ = torch.cuda.default_generators[0].initial_seed()

    module = partial(torch.nn.Linear, 4, 1)
    net = NeuralNetRegressor(module, max_epochs=1, callbacks=[NotesSeed()], device="cuda")
    X = ROWS.astype(np.float32)
    committee = RegressorCommittee(net, n_members=2, random_state=0).fit(X, X[:, 0])
    assert len({member.gpu_seed_ for member in committee.members_}) == 2


def test_mixing_devices_is_an_error():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(2).to("cuda")[:1].numpy()


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_bf16_can_be_turned_off(fit, tmp_path, monkeypatch, precision):
    committee = fit(trainable_layers=0, device="cpu")
    committee.save(tmp_path)
    monkeypatch.setenv("MODAL_BEMPS_PRECISION", precision)
    clear_cache(False)
    on_gpu = TextCommittee.load(tmp_path, device="cuda", cache_dir=False).vote_proba(TEXTS)
    clear_cache(False)
    is_exact = np.allclose(on_gpu, committee.vote_proba(TEXTS), rtol=0, atol=1e-5)
    assert is_exact == (precision == "float32" or torch.cuda.get_device_capability()[0] < 8)


def test_deberta_v1_runs_in_float32(tiny_model, monkeypatch):
    monkeypatch.setenv("MODAL_BEMPS_PRECISION", "float32")
    committee = TextCommittee(tiny_model("deberta"), n_members=1, max_epochs=1, cache_dir=False)
    assert np.isfinite(committee.fit(TEXTS, LABELS).vote_proba(TEXTS)).all()


def test_a_gpus_error_is_not_taken_for_a_damaged_file(fit, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: device is busy")

    fit(trainable_layers=0, device="cpu").save(tmp_path)
    move = torch.nn.Module.to
    monkeypatch.setattr(
        torch.nn.Module, "to", lambda self, to: fail() if "cuda" in str(to) else move(self, to)
    )
    with pytest.raises(RuntimeError, match=r"^CUDA error"):
        TextCommittee.load(tmp_path, device="cuda").predict(TEXTS)


def test_worker_processes_share_out_the_gpus(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for name in ("MainProcess", "LokyProcess-7", "LokyProcess-8", "ForkPoolWorker-9"):
        with monkeypatch.context() as patch:
            patch.setattr("multiprocessing.current_process", lambda n=name: SimpleNamespace(name=n))
            devices.use_own_gpu()
    assert chosen == [1, 0, 1]


@pytest.mark.parametrize(
    ("built", "expected"),
    [
        (["sm_80"], "cuda"),
        (["sm_90", "compute_90"], "cpu"),
        (["sm_75"], "cpu"),
        (["compute_75"], "cuda"),
    ],
)
def test_auto_leaves_a_gpu_that_torch_has_no_kernels_for(monkeypatch, built, expected):
    gpu = {"is_available": True, "device_count": 1, "current_device": 0}
    for name, value in (gpu | {"get_device_capability": (8, 6), "get_arch_list": built}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert devices.resolve_device("auto").type == expected
