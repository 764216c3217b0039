"""The paper's protocol on TREC, with every layer of a small encoder trained.

    python benchmarks/all_layers.py curves DATA runs/all_layers
    modal-bemps report runs/all_layers
    python benchmarks/all_layers.py members DATA runs/all_layers   # what picks the first batch

A seed's curves take half an hour of one CPU core. A second call goes on where the first stopped,
and processes with different seeds or strategies can share the folder.
"""

import argparse
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from measure import FixedVotes

from modal_bemps import TextCommittee, bemps_coremse
from modal_bemps.experiments import Dataset, read_dataset, read_results, run_experiment
from modal_bemps.labels.metrics import measure
from modal_bemps.runtime.devices import autocast, uses_bf16

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LEARNING_RATE = 2e-4
"""Chosen on held-out training rows. The paper's 2e-5 is for a model twice as wide."""
COREMSE = {
    "coremse_tenth": partial(bemps_coremse, top_fraction=0.1),
    "coremse": bemps_coremse,
    "coremse_all": partial(bemps_coremse, top_fraction=1),
}


def curves(trec: Dataset, committee: TextCommittee, options: argparse.Namespace) -> None:
    """Run the missing rounds, a seed at a time."""
    for seed in options.seeds:
        run_experiment(
            options.folder,
            {"trec": trec},
            committee,
            {name: COREMSE.get(name, name) for name in options.strategies},
            seeds=[seed],
            n_rounds=options.rounds,
            all_labels=False,
        )


def members(trec: Dataset, committee: TextCommittee, options: argparse.Namespace) -> None:
    """Describe the votes on the pool after each seed's first labels, which `curves` has stored."""
    first_rounds = read_results(options.folder).query("round == 0").drop_duplicates("seed")
    start_rows = first_rounds.set_index("seed").start_rows
    X, y = np.array(trec.X_pool, dtype=object), np.array(trec.y_pool)
    figures = {}
    for seed in options.seeds:
        start = start_rows[seed]
        committee.set_params(random_state=seed).fit(X[start], y[start])
        votes = committee.vote_proba(np.delete(X, start))
        truth = committee.classes_.searchsorted(np.delete(y, start))
        epochs = [np.argmin(net.history[:, "valid_loss"]) + 1 for net in committee.members_]
        figures[seed] = {"earliest best epoch": min(epochs), "latest best epoch": max(epochs)}
        figures[seed].update(describe(votes, truth))
    table = pd.DataFrame(figures)
    print(table.assign(mean=table.mean(axis="columns")).round(4).to_string())


def describe(votes: np.ndarray, truth: np.ndarray) -> Iterable[tuple[str, float]]:
    """Yield the committee's calibration and spread, and how many of its picks it knows already."""
    mean = votes.mean(1, dtype=float)
    is_right = mean.argmax(1) == truth
    confidences = votes.max(2).mean(0)
    yield "accuracy", is_right.mean()
    yield "confidence", mean.max(1).mean()
    yield "calibration error", measure(mean, truth)["calibration_error"]
    yield "least sure member's confidence", confidences.min()
    yield "surest member's confidence", confidences.max()
    yield "spread: variance, summed over the classes", votes.var(1).sum(1).mean()
    pool = np.arange(len(votes))[:, None]
    for name, strategy in COREMSE.items():
        picks = strategy(FixedVotes(votes), pool, 50, random_state=0)
        yield f"accuracy on the picks of {name}", is_right[picks].mean()


def main() -> None:
    tables = {table.__name__: table for table in (curves, members)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(8))
    parser.add_argument("--strategies", nargs="+", default=["coremse", "herding", "random"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--learning-rate", type=float, default=LEARNING_RATE)
    options = parser.parse_args()

    files = options.data / "trec"
    trec = read_dataset(files / "train.csv.gz", test_file=files / "test.csv.gz", pool_size=2500)
    committee = TextCommittee(MODEL, trainable_layers="all", learning_rate=options.learning_rate)
    # Members train in bf16 on a CPU that has it too, as they do on a GPU: it saves a third.
    with patch("modal_bemps.networks.modes.autocast", lambda at, _: autocast(at, uses_bf16(at))):
        tables[options.table](trec, committee, options)


if __name__ == "__main__":
    main()
