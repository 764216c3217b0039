"""The paper's protocol on TREC, with every layer of a small encoder trained.

    python benchmarks/all_layers.py DATA runs/all_layers
    modal-bemps report runs/all_layers

It is for a GPU: a seed takes most of an hour of one CPU core. A second call goes on where the
first stopped, and processes with different seeds or strategies can share the folder.
"""

import argparse
from functools import partial
from pathlib import Path

from modal_bemps import TextCommittee, bemps_coremse
from modal_bemps.experiments import read_dataset, run_experiment

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LEARNING_RATE = 2e-4
"""Chosen on held-out training rows. The paper's 2e-5 is for a model twice as wide."""
VARIANTS = {"coremse_top_tenth": partial(bemps_coremse, top_fraction=0.1)}


def main() -> None:
    """Run the missing rounds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(8))
    parser.add_argument("--strategies", nargs="+", default=["coremse", "herding", "random"])
    parser.add_argument("--learning-rate", type=float, default=LEARNING_RATE)
    arguments = parser.parse_args()

    files = arguments.data / "trec"
    run_experiment(
        arguments.folder,
        {"trec": read_dataset(files / "train.csv.gz", test_file=files / "test.csv.gz")},
        TextCommittee(MODEL, trainable_layers="all", learning_rate=arguments.learning_rate),
        {name: VARIANTS.get(name, name) for name in arguments.strategies},
        seeds=arguments.seeds,
        n_rounds=5,
        all_labels=False,
    )


if __name__ == "__main__":
    main()
