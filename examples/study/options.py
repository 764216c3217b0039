"""The options that the study's scripts share. Their defaults are the paper's settings."""

import argparse
from typing import Any

from modal_bemps import TextCommittee
from modal_bemps.experiments import load_dataset


def read_options(description: str, *, folder: str, datasets: list[str], rounds: int) -> Any:
    """Return the arguments of ``run_experiment`` that the command line can change."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", default=folder, help="results are kept and resumed here")
    parser.add_argument("--datasets", nargs="+", default=datasets)
    parser.add_argument("--data-dir", help="a local folder in place of the Hugging Face hub")
    parser.add_argument("--pool-size", type=int)
    parser.add_argument("--test-size", type=int)
    parser.add_argument("--model", default=TextCommittee().model)
    parser.add_argument("--trainable-layers", default="auto", help="all on a GPU, 1 on a CPU")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()

    subset = {"data_dir": args.data_dir, "pool_size": args.pool_size, "test_size": args.test_size}
    layers = (
        int(args.trainable_layers) if args.trainable_layers.isdecimal() else args.trainable_layers
    )
    return {
        "folder": args.folder,
        "datasets": {name: load_dataset(name, **subset) for name in args.datasets},
        "committee": TextCommittee(args.model, trainable_layers=layers),
        "seeds": args.seeds,
        "n_rounds": args.rounds,
        "n_jobs": args.jobs,
    }
