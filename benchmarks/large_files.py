"""Predicting a large file: `predict --fast`, where the full model's time goes, and memory on Dask.

    python benchmarks/large_files.py speed DATA      # needs sentence-transformers
    python benchmarks/large_files.py profile DATA
    python benchmarks/large_files.py dask DATA       # needs dask[distributed] and dask[dataframe]

A campaign has the first 3,000 rows of NAME/test.csv.gz, 300 of them labelled, and predicts all of
NAME/train.csv.gz. Every run starts with an empty feature cache.
"""

import argparse
import cProfile
import os
import pstats
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from unittest.mock import patch

import pandas as pd
from measure import print_machine, report
from sklearn.linear_model import LogisticRegression
from synthetic import sentences, write_model

from modal_bemps import Campaign, FewShotCommittee, clear_cache
from modal_bemps.cli.main import main
from modal_bemps.networks.model_files import DEFAULT_SENTENCE_MODEL

N_LABELS = 300
N_TIMED = 5000
"""The full model and the baseline are timed on so many rows, and scaled."""

T = TypeVar("T")


def with_seconds(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def new_campaign(data: Path, name: str, folder: Path) -> tuple[Campaign, pd.DataFrame]:
    """Return the campaign, and its labelled rows."""
    rows = pd.read_csv(data / name / "test.csv.gz", keep_default_na=False)[:3000]
    table = rows.assign(label=rows.label[:N_LABELS])
    campaign = Campaign.create(folder / name, table, classes=sorted(rows.label.unique()))
    return campaign, rows[:N_LABELS]


def speed(data: Path, scratch: Path) -> None:
    for name in ("agnews", "banking77", "pubmed"):
        clear_cache()
        rows = pd.read_csv(data / name / "train.csv.gz", keep_default_na=False)
        print(f"{name}, {len(rows):,} rows")
        compare(*new_campaign(data, name, scratch), rows)


def compare(campaign: Campaign, labelled: pd.DataFrame, rows: pd.DataFrame) -> None:
    from sentence_transformers import SentenceTransformer

    first = rows[:N_TIMED]
    scale = len(rows) / N_TIMED
    _, to_fit = with_seconds(campaign.model)
    _, to_refit = with_seconds(campaign.model)
    fast, fast_seconds = with_seconds(lambda: campaign.predict(rows, fast=True))
    full, full_seconds = with_seconds(lambda: campaign.predict(first))
    full_seconds = to_refit + scale * (full_seconds - to_refit)
    encode = SentenceTransformer(DEFAULT_SENTENCE_MODEL, device="cpu").encode
    linear = LogisticRegression(C=10).fit(encode(labelled.text.tolist()), labelled.label)
    theirs, their_seconds = with_seconds(lambda: linear.predict(encode(first.text.tolist())))

    results = {
        "The full model, scaled": (full.prediction, full_seconds),
        "--fast": (fast.prediction[:N_TIMED], fast_seconds),
        "sentence-transformers, scaled": (theirs, scale * their_seconds),
    }
    for model, (predicted, seconds) in results.items():
        agreement = (predicted == full.prediction).mean()
        accuracy = (predicted == first.label).mean()
        speed_up = full_seconds / seconds
        report(
            model,
            f"{seconds:.0f} s, {speed_up:.2f}x, agreement {agreement:.2%}, accuracy {accuracy:.1%}",
        )
    first_fit = to_fit - to_refit
    speed_up = (first_fit + full_seconds) / (first_fit + fast_seconds)
    report("--fast, with the first fit in both", f"{first_fit:.0f} s more, {speed_up:.2f}x")
    report("Its own estimate of the agreement", str(fast.attrs["agreement"]))


def profile(data: Path, scratch: Path) -> None:
    """Profile the command on 2,000 rows of AG News, less the fit."""
    campaign, _ = new_campaign(data, "agnews", scratch)
    campaign.model()
    pd.read_csv(data / "agnews" / "train.csv.gz")[:2000].to_csv(scratch / "in.csv", index=False)
    profiler = cProfile.Profile()
    files = [campaign.folder, scratch / "in.csv", "--output", scratch / "out.csv"]
    with patch("modal_bemps.campaign.predictions.fitted_model", return_value=campaign.model()):
        profiler.runcall(main, ["predict", *map(str, files)])
    entries = pstats.Stats(profiler).stats  # type: ignore[attr-defined]
    total = max(entry[3] for entry in entries.values())
    steps = {
        "The encoders' layers": "states_after",
        "  Matrix products": r".*(_nn\.linear>|'addmm_').*",
        "  Attention": r".*scaled_dot_product_attention>",
        "Tokenising": "_tokenize",
        "Counting n-grams": "_term_frequencies",
        "The kernel": "view_kernels",
        "The cache's reads and writes": "_select|_insert",
        "Writing the output": "to_csv",
    }
    for step, pattern in steps.items():
        own = [entry[3] for (*_, name), entry in entries.items() if re.fullmatch(pattern, name)]
        report(step, f"{sum(own) / total:.1%}")


def dask(data: Path, scratch: Path) -> None:
    """The model has DistilBERT's width and no layers, which only makes encoding quick."""
    from distributed import Client

    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import cloudpickle
    import dask_predict

    cloudpickle.register_pickle_by_value(dask_predict)
    write_model(str(scratch / "encoder"), n_layers=0)
    texts = sentences(200_000, 12)
    model = FewShotCommittee([scratch / "encoder", "words"]).fit(
        texts[:N_LABELS], ["a", "b", "c"] * 100
    )
    model.save(scratch / "model")
    peaks = []
    for n_rows in (40_000, 200_000):
        source = scratch / str(n_rows)
        source.mkdir()
        for start in range(0, n_rows, 5000):
            pd.DataFrame({"text": texts[start : start + 5000]}).to_parquet(
                source / f"{start}.parquet"
            )
        with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
            dask_predict.predict(client, scratch / "model", source, scratch / f"out{n_rows}")
            by_worker = client.run(peak_gb)
        peaks.append(max(by_worker.values()))
        report(
            f"A worker's peak memory, {n_rows:,} rows",
            f"{peaks[-1]:.2f} GB: {peaks[-1] / peaks[0]:.2f}x",
        )


def peak_gb() -> float:
    """Return this process's peak resident memory, on Linux."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1e6


if __name__ == "__main__":
    tables = {table.__name__: table for table in (speed, profile, dask)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("data", type=Path)
    args = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MODAL_BEMPS_CACHE_DIR"] = str(Path(folder, "cache"))
        tables[args.table](args.data, Path(folder))
