"""The first pass over a pool, against transformers, sentence-transformers and ONNX Runtime.

    python benchmarks/encoding.py DATA/sst5/train.csv.gz

The baseline is the same model in float32 through transformers, on texts sorted by length in batches
of 32. The peers need `pip install sentence-transformers onnxruntime`. The share of the peak counts
the layers' matrix products over real tokens, against a large square product in our precision.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from huggingface_hub import hf_hub_download
from measure import median_seconds, print_machine, report, timed
from sklearn.preprocessing import normalize
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from modal_bemps import FewShotCommittee, ImageEncoder, TextEncoder, bemps_coremse, clear_cache
from modal_bemps.runtime.devices import resolve_device, uses_bf16

MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
DEVICE, BATCH = resolve_device("auto"), 32

Encode = Callable[[list], np.ndarray]
tokenizer_of = cache(AutoTokenizer.from_pretrained)


def mean_states(name: str, run: Callable[[dict], torch.Tensor], texts: list[str]) -> np.ndarray:
    tokenizer, order, parts = tokenizer_of(name), np.argsort([len(text) for text in texts]), []
    for start in range(0, len(texts), BATCH):
        batch = [texts[at] for at in order[start : start + BATCH]]
        inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        parts.append((run(inputs) * mask).sum(1) / mask.sum(1))
    return torch.cat(parts).numpy()[np.argsort(order)]


def through_transformers(name: str) -> Encode:
    model = AutoModel.from_pretrained(name).to(DEVICE)

    @torch.inference_mode()
    def run(inputs: dict) -> torch.Tensor:
        names = ("input_ids", "attention_mask")
        return model(**{name: inputs[name].to(DEVICE) for name in names}).last_hidden_state.cpu()

    return partial(mean_states, name, run)


def through_sentence_transformers(name: str) -> Encode:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name).encode


def through_onnx(file: str) -> Encode:
    import onnxruntime

    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", file))

    def run(inputs: dict) -> torch.Tensor:
        arrays = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
        return torch.from_numpy(session.run(None, arrays)[0])

    return partial(mean_states, MINILM, run)


def uncached(encode: Encode) -> Encode:
    def run(rows: list) -> np.ndarray:
        clear_cache(False)
        return encode(rows)

    return run


def compare(rows: list, methods: dict[str, Encode]) -> float:
    """Report each method against the first, and return the last one's seconds."""
    results = {name: normalize(encode(rows)) for name, encode in methods.items()}
    runs = [[timed(partial(encode, rows)) for encode in methods.values()] for _ in range(3)]
    times, expected = np.median(runs, 0), next(iter(results.values()))
    for (name, result), seconds in zip(results.items(), times, strict=True):
        cosine = (result * expected).sum(1).min()
        report(f"    {name}", f"{seconds:.2f} s: {times[0] / seconds:.2f}x, cosine {cosine:.4f}")
    return times[-1]


def share_of_peak(name: str, texts: list[str], seconds: float) -> float:
    layers = (w for key, w in AutoModel.from_pretrained(name).named_parameters() if "layer." in key)
    n_tokens = sum(map(len, tokenizer_of(name)(texts)["input_ids"]))
    work = n_tokens * sum(weight.numel() for weight in layers if weight.ndim == 2)
    square = torch.randn(2048, 2048, device=DEVICE)
    square = square.bfloat16() if uses_bf16(DEVICE) else square
    return work / seconds / (2048**3 / median_seconds(lambda: square @ square))


def on_texts(texts: list[str]) -> None:
    for name in (MINILM, DISTILBERT):
        print(name)
        methods = {
            "transformers": through_transformers(name),
            "sentence-transformers": through_sentence_transformers(name),
        }
        if name == MINILM:
            methods["ONNX Runtime"] = through_onnx("onnx/model.onnx")
            methods["ONNX Runtime, int8"] = through_onnx("onnx/model_quantized.onnx")
        methods["ours"] = uncached(TextEncoder(name, cache_dir=False).transform)
        seconds = compare(texts, methods)
        report("    our share of the peak", f"{share_of_peak(name, texts, seconds):.0%}")


def on_images() -> None:
    encoder = ImageEncoder(cache_dir=False)
    model = AutoModel.from_pretrained(encoder.model).to(DEVICE)
    processor = AutoImageProcessor.from_pretrained(encoder.model)

    @torch.inference_mode()
    def plain(images: list) -> np.ndarray:
        starts = range(0, len(images), BATCH)
        batches = (processor(images[at : at + BATCH], return_tensors="pt") for at in starts)
        return torch.cat([model(**batch.to(DEVICE)).pooler_output for batch in batches]).cpu()

    print(encoder.model)
    images = list(np.random.default_rng(0).integers(256, size=(64, 256, 256, 3), dtype=np.uint8))
    compare(images, {"transformers": plain, "ours": uncached(encoder.transform)})


def first_batch(texts: list[str]) -> None:
    def seconds(pool: list[str], work: Callable[..., object]) -> float:
        with tempfile.TemporaryDirectory() as folder:
            committee = FewShotCommittee(classes=["good", "bad"], unlabelled=pool, cache_dir=folder)
            return timed(lambda: work(committee, pool))

    seconds(texts[:10], FewShotCommittee.predict)  # Loads the models.
    pool = [f"{text} {copy}" for copy in range(25) for text in texts][:200_000]
    encoding = seconds(pool[:2000], FewShotCommittee.predict)
    batch = seconds(pool, partial(bemps_coremse, n_instances=20))
    report(
        f"A first batch from {len(pool):,} texts",
        f"{batch:.1f} s: {batch / encoding:.2f} of the time to predict 2,000 new ones",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a CSV file with a column named text")
    parser.add_argument("--only", choices=["texts", "images", "first-batch"])
    args = parser.parse_args()
    texts = pd.read_csv(args.file, keep_default_na=False).text.tolist()
    print_machine()
    report("Precision", "bf16" if uses_bf16(DEVICE) else "float32")
    if args.only in (None, "texts"):
        on_texts(texts[:1000])
    if args.only in (None, "images"):
        on_images()
    if args.only in (None, "first-batch"):
        first_batch(texts)
