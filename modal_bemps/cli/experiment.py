"""The commands ``experiment`` and ``report``."""

import argparse
from typing import Any

from modal_bemps.strategies.names import STRATEGIES

_VALIDATIONS = ("dynamic", "constant", "none", "fixed")
_PROTOCOL = ("seeds", "n_start", "batch_size", "n_rounds", "validations", "n_validation")
_COMMITTEE = ("model", "trainable_layers", "n_members", "max_length", "device")


def add_commands(subparsers: Any) -> None:
    """Add both commands to the main parser."""
    parser = subparsers.add_parser("experiment", help="compare strategies on labelled data")
    parser.set_defaults(run=_experiment)
    add = parser.add_argument
    add("folder")
    add("--datasets", nargs="+")
    add("--data-dir")
    add("--pool-size", type=int)
    add("--test-size", type=int)
    add("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    add("--seeds", nargs="+", type=int)
    add("--start", dest="n_start", type=int)
    add("--batch-size", type=int)
    add("--rounds", dest="n_rounds", type=int)
    add("--validations", nargs="+", choices=_VALIDATIONS)
    add("--validation-size", dest="n_validation", type=int)
    add("--no-all-labels", dest="all_labels", action="store_false")
    add("--model")
    add("--trainable-layers", type=_layers)
    add("--members", dest="n_members", type=int)
    add("--max-length", type=int)
    add("--device")
    add("--jobs", type=int)


def _layers(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the options that were typed, so that the library's defaults are the only ones."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _experiment(args: argparse.Namespace) -> None:
    from modal_bemps.committees.text import TextCommittee
    from modal_bemps.experiments import load_dataset, run_experiment

    sizes = _given(args, ("data_dir", "pool_size", "test_size"))
    run_experiment(
        args.folder,
        {name: load_dataset(name, **sizes) for name in args.datasets},
        TextCommittee(**_given(args, _COMMITTEE)),
        args.strategies,
        all_labels=args.all_labels,
        n_jobs=args.jobs,
        **_given(args, _PROTOCOL),
    )
