"""FewShotCommittee against SetFit, on 226 random labels. It needs `pip install setfit`.

    python benchmarks/against_setfit.py DATA             # accuracy; up to half an hour per data set
    python benchmarks/against_setfit.py DATA --time      # seconds to fit

SetFit fine-tunes all-MiniLM-L6-v2 on 20 positive and 20 negative pairs per row. Its time is that
of its first steps, scaled. Finished fits are kept in --results, so a stopped run goes on.
"""

import argparse
import json
import math
import tempfile
from itertools import product
from os import environ
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from measure import median_seconds, print_machine, report, timed

import modal_bemps
from modal_bemps.experiments import Dataset, load_dataset

LABELS, PAIRS, BATCH, TIMED_STEPS = 226, 20, 16, 20
STEPS = math.ceil(LABELS * 2 * PAIRS / BATCH)


def labelled(data: Dataset, seed: int) -> tuple[list[str], list[str]]:
    rows = np.random.default_rng(seed).permutation(len(data.y_pool))[:LABELS]
    return [data.X_pool[row] for row in rows], [data.y_pool[row] for row in rows]


def fit_setfit(data: Dataset, seed: int, steps: int = -1) -> Any:
    import datasets
    import setfit

    texts, labels = labelled(data, seed)
    model = setfit.SetFitModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    with tempfile.TemporaryDirectory() as folder:
        options = setfit.TrainingArguments(
            output_dir=folder,
            batch_size=BATCH,
            num_iterations=PAIRS,
            max_steps=steps,
            seed=seed,
            save_strategy="no",
            report_to="none",
        )
        table = datasets.Dataset.from_dict({"text": texts, "label": labels})
        setfit.Trainer(model=model, args=options, train_dataset=table).train()
    return model


def fit_ours(data: Dataset, seed: int) -> Any:
    classes = sorted(set(data.y_pool))
    committee = modal_bemps.FewShotCommittee(classes=classes, unlabelled=data.X_pool)
    return committee.fit(*labelled(data, seed))


METHODS = {"setfit": fit_setfit, "ours": fit_ours}


def compare_accuracy(datasets: dict[str, Dataset], args: argparse.Namespace) -> None:
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    done = {tuple(json.loads(line)[:3]) for line in args.results.read_text().splitlines()}
    for name, method, seed in product(datasets, args.methods, args.seeds):
        if (name, method, seed) not in done:
            data = datasets[name]
            predicted = np.asarray(METHODS[method](data, seed).predict(data.X_test))
            with args.results.open("a") as results:
                accuracy = 100 * np.mean(predicted == data.y_test)
                print(json.dumps([name, method, seed, accuracy]), file=results)
    rows = map(json.loads, args.results.read_text().splitlines())
    table = pd.DataFrame(rows, columns=["data", "method", "seed", "accuracy"])
    print(table.pivot_table("accuracy", "method", "data", margins=True).round(1))


def compare_time(name: str, data: Dataset) -> None:
    fit_setfit(data, 0, 1)  # Its imports.
    overhead = timed(lambda: fit_setfit(data, 0, 1))
    steps = timed(lambda: fit_setfit(data, 0, 1 + TIMED_STEPS)) - overhead
    peer = overhead + steps * STEPS / TIMED_STEPS
    with tempfile.TemporaryDirectory() as folder, patch.dict(environ, MODAL_BEMPS_CACHE_DIR=folder):
        modal_bemps.clear_cache()
        first = timed(lambda: fit_ours(data, 0))
        later = median_seconds(lambda: fit_ours(data, 1), 3)
    report(
        f"{name}: SetFit {peer:.0f} s",
        f"our first fit, which encodes the pool, {first:.0f} s: 1/{peer / first:.0f}; "
        f"a later fit {later:.2f} s: 1/{peer / later:.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--datasets", nargs="+", default=["trec", "banking77", "sst5"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--results", type=Path, default=Path("runs/setfit.jsonl"))
    parser.add_argument("--time", action="store_true")
    args = parser.parse_args()
    datasets = {
        name: load_dataset(name, data_dir=args.data, pool_size=2500, test_size=800)
        for name in args.datasets
    }
    if not args.time:
        compare_accuracy(datasets, args)
        return
    print_machine()
    for name, data in datasets.items():
        compare_time(name, data)


if __name__ == "__main__":
    main()
