"""Test accuracy of each mode at its default settings, on randomly chosen labels.

    python benchmarks/accuracy.py DATA --modes 0 1 all --labels 526

DATA holds NAME/train.csv.gz and NAME/test.csv.gz, with columns text and label. Finished fits
are kept in --results, so a stopped run goes on where it was.
"""

import argparse
import itertools
import json
from pathlib import Path

import pandas as pd

from modal_bemps import TextCommittee

MODES = {
    "0": {"trainable_layers": 0},
    "1": {"trainable_layers": 1},
    "2": {"trainable_layers": 2},
    "dropout": {"trainable_layers": 1, "n_members": 1, "n_dropout": 5},
    "all": {"trainable_layers": "all"},
}


def accuracy(folder: Path, mode: str, labels: int, seed: int) -> float:
    train, test = (
        pd.read_csv(folder / f"{part}.csv.gz", keep_default_na=False) for part in ("train", "test")
    )
    known = train[:3000].sample(labels, random_state=seed)
    committee = TextCommittee(**MODES[mode], random_state=seed).fit(known.text, known.label)
    return 100 * committee.score(test.text, test.label)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--datasets", nargs="+", default=["trec", "sst5"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--labels", nargs="+", type=int, default=[526])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--results", type=Path, default=Path("runs/accuracy.jsonl"))
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    done = {tuple(json.loads(line)[:4]) for line in args.results.read_text().splitlines()}
    for job in itertools.product(args.datasets, args.modes, args.labels, args.seeds):
        if job not in done:
            result = accuracy(args.data / job[0], *job[1:])
            with args.results.open("a") as results:
                print(json.dumps([*job, result]), file=results)
    rows = map(json.loads, args.results.read_text().splitlines())
    table = pd.DataFrame(rows, columns=["data", "mode", "labels", "seed", "accuracy"])
    print(table.groupby(["data", "labels", "mode"]).accuracy.agg(["mean", "std", "count"]).round(1))


if __name__ == "__main__":
    main()
