"""The paper's protocol on TREC, with every layer of a small encoder trained.

    python benchmarks/all_layers.py DATA runs/all_layers
    modal-bemps report runs/all_layers

A seed takes most of an hour of one core. Seeds are finished one by one, and a second call goes on
where the first stopped. Processes with different seeds can share the folder.
"""

import argparse
from pathlib import Path

from modal_bemps import TextCommittee
from modal_bemps.experiments import read_dataset, run_experiment

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LEARNING_RATE = 2e-4
"""Chosen on held-out training rows. The paper's 2e-5 is for a model twice as wide."""


def main() -> None:
    """Run the missing rounds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(8))
    arguments = parser.parse_args()

    files = arguments.data / "trec"
    trec = read_dataset(files / "train.csv.gz", test_file=files / "test.csv.gz", pool_size=2500)
    committee = TextCommittee(MODEL, trainable_layers="all", learning_rate=LEARNING_RATE)
    for seed in arguments.seeds:
        run_experiment(
            arguments.folder,
            {"trec": trec},
            committee,
            ["coremse", "herding", "random"],
            seeds=[seed],
            n_rounds=5,
            all_labels=False,
        )


if __name__ == "__main__":
    main()
