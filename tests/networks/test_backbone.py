"""Our fast layers against each model's own forward pass."""

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

from modal_bemps.networks import bert
from modal_bemps.networks.backbone import by_length, pad, stack_batches
from modal_bemps.networks.modes import choose_mode
from modal_bemps.networks.text import TextBackbone, surprisals

CPU = torch.device("cpu")
TEXTS = ["What a film!", "", "It drags on and on, and then, mercifully, it just stops.", "东京 🎬"]
REAL = [
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
]


def encoder_of(name):
    return TextBackbone.load(name, False, CPU, max_length=128)


@pytest.fixture(params=[*REAL, "tiny xlm-roberta"])
def name(request, tiny_model):
    return tiny_model(request.param[5:]) if request.param.startswith("tiny") else request.param


@torch.no_grad()
def test_every_mode_computes_the_models_own_output(name):
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    alone = [model(torch.tensor([tokenizer.encode(text)]))[0][0] for text in TEXTS]
    means = torch.cat(encoder_of(name).vectors(TEXTS))
    torch.testing.assert_close(means, torch.stack([s.mean(0) for s in alone]), atol=2e-5, rtol=0)
    # Only the float16 of the cached states sets the top layers apart.
    for layers, tolerance in (("all", 2e-5), (1, 1e-2), (2, 1e-2)):
        mode = choose_mode(encoder_of(name), layers)
        first = mode.pretrained_layers()[0].eval()(**pad(mode.inputs(TEXTS), CPU))
        torch.testing.assert_close(
            first, torch.stack([s[0] for s in alone]), atol=tolerance, rtol=0
        )


@pytest.mark.parametrize("kind", ["distilbert", "bert", "roberta"])
def test_the_folded_layer_has_the_full_layers_output_and_gradients(tiny_model, kind):
    model = AutoModel.from_pretrained(tiny_model(kind)).double()
    layer = bert.layers_of(model)[-1].eval()
    states = torch.randn(3, 7, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(7) < torch.tensor([[7], [1], [4]])
    results = []
    whole = layer(states, mask, bert.real_tokens(mask))
    for output in (whole[:, 0], layer.first_token(states, mask)):
        gradients = torch.autograd.grad(
            output.sin().sum(), [*layer.parameters()], materialize_grads=True
        )
        results.append([output, *gradients])
    torch.testing.assert_close(*results, atol=1e-10, rtol=0)


def test_surprisals_are_the_masked_language_models(distilbert):
    model, tokenizer = (
        AutoModelForMaskedLM.from_pretrained(distilbert),
        AutoTokenizer.from_pretrained(distilbert),
    )
    for text, values in zip(TEXTS, surprisals(encoder_of(distilbert), TEXTS), strict=True):
        ids = tokenizer.encode(text)
        with torch.no_grad():
            log_p = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        expected = [0, *(-log_p[at, ids[at]].item() for at in range(1, len(ids) - 1)), 0]
        assert values.tolist() == pytest.approx(expected, abs=1e-3)


def test_surprisals_never_hold_a_whole_batch_of_logits(tiny_model):
    encoder, sizes = encoder_of(tiny_model("roberta", 30_000)), []
    decoder = encoder.model.masked_language_model(CPU).get_output_embeddings()
    with decoder.register_forward_hook(lambda _, __, output: sizes.append(output.nbytes)):
        surprisals(encoder, [f"{number} " + "w " * 50 for number in range(30)])
    assert sum(sizes) > 150e6 > 32e6 > max(sizes)


def test_batches_hold_rows_of_like_length_within_the_token_budget():
    assert list(by_length([3, 50, 4, 9, 10, 2], 20)) == [[1], [4, 3], [2, 0, 5]]


def test_batches_shrink_after_running_out_of_memory(caplog):
    def total(inputs, mask):
        if mask.numel() > 100:
            raise torch.OutOfMemoryError
        return inputs.sum(1)

    rows = [torch.ones(length % 40 + 1) for length in range(200)]
    assert stack_batches(total, rows, CPU).tolist() == list(map(len, rows))
    assert "half the size" in caplog.text
    with pytest.raises(torch.OutOfMemoryError):
        stack_batches(total, [torch.ones(101)], CPU)


def test_inference_batches_can_be_capped(monkeypatch):
    sizes, rows = [], [torch.ones(10)] * 12
    monkeypatch.setenv("MODAL_BEMPS_BATCH_TOKENS", "50")
    stack_batches(lambda inputs, mask: sizes.append(len(inputs)) or inputs, rows, CPU)
    assert sizes == [5, 5, 2]
    monkeypatch.setenv("MODAL_BEMPS_BATCH_TOKENS", "many")
    with pytest.raises(ValueError, match="MODAL_BEMPS_BATCH_TOKENS must be a whole number"):
        stack_batches(lambda inputs, mask: inputs, rows, CPU)
