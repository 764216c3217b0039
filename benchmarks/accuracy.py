"""Test accuracy of each mode at its default settings, on randomly chosen labels.

    python benchmarks/accuracy.py DATA --modes 0 1 all --labels 526
    python benchmarks/accuracy.py DATA --datasets trec:number:0.98 --modes 0 1 logistic

DATA holds NAME/train.csv.gz and NAME/test.csv.gz, with columns text and label. Finished fits
are kept in --results, so a stopped run goes on where it was.

NAME:CLASS:SHARE sets one class against the rest, which get that share of the labels and of the
score. The mode "logistic" is a LogisticRegression on the features of mode 0.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from modal_bemps import TextCommittee
from modal_bemps.networks.text import TextBackbone

MODES = {
    "0": {"trainable_layers": 0},
    "1": {"trainable_layers": 1},
    "2": {"trainable_layers": 2},
    "dropout": {"trainable_layers": 1, "n_members": 1, "n_dropout": 5},
    "all": {"trainable_layers": "all"},
}


def model(mode: str, seed: int) -> object:
    if mode != "logistic":
        return TextCommittee(**MODES[mode], random_state=seed)
    encoder = TextBackbone.load(TextCommittee().model, max_length=128)
    encode = FunctionTransformer(
        lambda texts: torch.cat(encoder.vectors(list(texts))).cpu().numpy()
    )
    return make_pipeline(encode, LogisticRegression(max_iter=1000))


def accuracy(data: Path, task: str, mode: str, labels: int, seed: int) -> float:
    name, *skew = task.split(":")
    train, test = (
        pd.read_csv(data / name / f"{part}.csv.gz", keep_default_na=False)
        for part in ("train", "test")
    )
    known, weights = train[:3000].sample(labels, random_state=seed), None
    if skew:
        rare, share = skew[0], float(skew[1])
        train, test = (table.assign(label=table.label == rare) for table in (train[:3000], test))
        sizes = {False: round(share * labels), True: labels - round(share * labels)}
        parts = [train[train.label == key].sample(n, random_state=seed) for key, n in sizes.items()]
        known = pd.concat(parts)
        weights = np.where(test.label, (1 - share) / test.label.sum(), share / (~test.label).sum())
    fitted = model(mode, seed).fit(known.text, known.label)
    return 100 * np.average(fitted.predict(test.text) == test.label, weights=weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--datasets", nargs="+", default=["trec", "sst5"])
    parser.add_argument("--modes", nargs="+", choices=[*MODES, "logistic"], default=list(MODES))
    parser.add_argument("--labels", nargs="+", type=int, default=[526])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--results", type=Path, default=Path("runs/accuracy.jsonl"))
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    done = {tuple(json.loads(line)[:4]) for line in args.results.read_text().splitlines()}
    for job in itertools.product(args.datasets, args.modes, args.labels, args.seeds):
        if job not in done:
            result = accuracy(args.data, *job)
            with args.results.open("a") as results:
                print(json.dumps([*job, result]), file=results)
    rows = map(json.loads, args.results.read_text().splitlines())
    table = pd.DataFrame(rows, columns=["data", "mode", "labels", "seed", "accuracy"])
    print(table.groupby(["data", "labels", "mode"]).accuracy.agg(["mean", "std", "count"]).round(1))


if __name__ == "__main__":
    main()
