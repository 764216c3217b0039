"""The commands ``experiment`` and ``report``."""

import argparse
import sys
from pathlib import Path
from typing import Any

from modal_bemps.cli.options import (
    READING,
    add_device,
    add_kinds,
    add_reading,
    class_names,
)
from modal_bemps.cli.terminal import say
from modal_bemps.committees import VALIDATIONS
from modal_bemps.strategies.table import STRATEGIES

_DATA = ("pool_size", "test_size", "multi_label", "numeric")
_FILE = ("test_file", "text_column", "label_column", "classes", *READING)
_PROTOCOL = ("seeds", "n_start", "batch_size", "n_rounds", "validations", "n_validation", "n_jobs")
_COMMITTEE = ("model", "trainable_layers", "n_members", "max_length", "device")
_NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}
_NAMES: dict[str, Any] = {"nargs": "+", "metavar": "NAME"}


def add_commands(subparsers: Any) -> None:
    """Add both commands to the main parser."""
    parser = subparsers.add_parser(
        "experiment",
        help="compare strategies on labelled data",
        description="Simulate labelling, by default with the paper's protocol, and write a "
        "report. Run it again to resume, or to add data sets, strategies or seeds.",
    )
    parser.set_defaults(run=_experiment)
    parser.add_argument("folder", help="where the results are kept")
    parser.add_argument(
        "--jobs", dest="n_jobs", **_NUMBER, help="rounds computed at once; -1 is all cores (1)"
    )
    _add_data(parser.add_argument_group("data").add_argument)
    _add_protocol(parser.add_argument_group("protocol").add_argument)
    _add_committee(parser.add_argument_group("committee").add_argument)

    parser = subparsers.add_parser(
        "report",
        help="draw a campaign's status, or an experiment's results",
        description="Write one HTML page, and for an experiment its figures as PNG and their "
        "numbers as CSV.",
    )
    parser.set_defaults(run=_report)
    parser.add_argument("folder", help="the campaign's or the experiment's folder")
    parser.add_argument(
        "-o", "--output", help="a campaign's page, or an experiment's folder (folder/report)"
    )
    parser.add_argument("--datasets", **_NAMES, help="only these data sets")
    parser.add_argument("--strategies", **_NAMES, help="only these strategies")
    parser.add_argument("--validations", **_NAMES, help="only these validation set-ups")
    parser.add_argument("--models", **_NAMES, help="only these models")


def _add_data(add: Any) -> None:
    add(
        "--datasets", **_NAMES, help="agnews, pubmed, imdb, sst5 (all four, unless --file is given)"
    )
    add("--data-dir", metavar="FOLDER", help="read each from FOLDER/NAME, not from the hub")
    add("--file", help="your own table of texts and labels")
    add("--test-file", metavar="FILE", help="its test set (a fifth of --file)")
    add("--text-column", metavar="NAME", help="its column of texts (text)")
    add("--label-column", metavar="NAME", help="its column of labels (label)")
    add("--classes", type=class_names, metavar="A,B,C", help="its classes (those among its labels)")
    add_kinds(add)
    add_reading(add)
    add("--pool-size", **_NUMBER, help="use at most N pool rows")
    add("--test-size", **_NUMBER, help="use at most N test rows, or take N from --file")


def _add_protocol(add: Any) -> None:
    add("--strategies", **_NAMES, choices=STRATEGIES, help="%(choices)s (all)")
    add("--seeds", nargs="+", type=int, metavar="SEED", help="the seeds themselves (0 1 2 3 4)")
    add("--start", dest="n_start", **_NUMBER, help="labels at the start, stratified (26)")
    add("--batch-size", **_NUMBER, help="labels per round (50)")
    add("--rounds", dest="n_rounds", **_NUMBER, help="batches (10)")
    add("--validations", **_NAMES, choices=VALIDATIONS, help="%(choices)s (dynamic)")
    add("--validation-size", dest="n_validation", **_NUMBER, help="rows in the fixed set (200)")
    add("--no-all-labels", action="store_true", help="skip the fit on the whole pool")


def _add_committee(add: Any) -> None:
    add(
        "--committees",
        **_NAMES,
        choices=("text", "few-shot"),
        help="compare TextCommittee and FewShotCommittee, or run either (text)",
    )
    add(
        "--with-encoders",
        **_NAMES,
        dest="encoders",
        help="the few-shot committee's encoders (auto)",
    )
    add("--model", help="a Hugging Face encoder, by name or as a folder (DistilBERT)")
    add(
        "--trainable-layers",
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="N",
        help="0 trains only heads and is the fastest ('all' on a GPU, 1 on a CPU)",
    )
    add("--members", dest="n_members", **_NUMBER, help="committee members (5)")
    add("--max-length", **_NUMBER, help="tokens read per text (128)")
    add_device(add)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the options that were typed, so that the library's defaults are the only ones."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _datasets(args: argparse.Namespace) -> dict[str, Any]:
    from modal_bemps.experiments.datasets import HUB_SETS, load_dataset, read_dataset

    if args.file is None and (stray := list(_given(args, *_FILE))):
        flag = READING.get(stray[0], f"--{stray[0].replace('_', '-')}")
        raise ValueError(f"{flag} needs --file.")
    if args.data_dir is not None and args.file is not None and not args.datasets:
        raise ValueError("--data-dir needs --datasets. --file takes a path of its own.")
    names = args.datasets or ([] if args.file is not None else list(HUB_SETS))
    datasets = {name: load_dataset(name, **_given(args, "data_dir", *_DATA)) for name in names}
    if args.file is not None:
        name = Path(Path(args.file).name.removesuffix(".gz")).stem
        if name in datasets:
            raise ValueError(f"--file and --datasets both give a data set {name!r}. Drop one.")
        datasets[name] = read_dataset(args.file, **_given(args, *_FILE, *_DATA))
    return datasets


def _every_strategy(committee: Any) -> list[str]:
    """Leave out ALPS for a model with no masked-language head, such as a sentence encoder."""
    encoder = committee._new_encoder()
    try:
        encoder.model.masked_language_model(encoder.device)
    except OSError as error:
        say(f"note: ALPS is left out. {error}", sys.stderr)
        return [name for name in STRATEGIES if name != "alps"]
    return list(STRATEGIES)


def _experiment(args: argparse.Namespace) -> None:
    if args.n_validation is not None and "fixed" not in (args.validations or ()):
        raise ValueError("--validation-size needs --validations fixed.")
    if args.numeric:
        if "text" in (args.committees or ()):
            raise ValueError("TextCommittee needs classes. With --numeric, leave out --committees.")
        args.committees = ["few-shot"]
        args.strategies = args.strategies or ["coremse", "random"]
    chosen = args.committees or ["text"]
    if args.encoders and "few-shot" not in chosen:
        raise ValueError("--with-encoders needs --committees few-shot.")
    if "text" not in chosen and _given(args, *_COMMITTEE).keys() - {"device"}:
        raise ValueError(
            "--model, --trainable-layers, --members and --max-length need --committees text."
        )
    datasets = _datasets(args)  # First, so that a mistake in them is reported at once.

    from modal_bemps.committees.text import TextCommittee
    from modal_bemps.experiments import run_experiment, write_report
    from modal_bemps.fewshot.estimators import FewShotCommittee, FewShotRegressor

    text = TextCommittee(**_given(args, *_COMMITTEE))
    few_shot = FewShotRegressor if args.numeric else FewShotCommittee
    models = {"text": text, "few-shot": few_shot(**_given(args, "encoders", "device"))}
    run_experiment(
        args.folder,
        datasets,
        {name: models[name] for name in args.committees} if args.committees else text,
        args.strategies or _every_strategy(text),
        all_labels=not args.no_all_labels,
        **_given(args, *_PROTOCOL),
    )
    say(f"Report: {write_report(args.folder)}")


def _report(args: argparse.Namespace) -> None:
    from modal_bemps.campaign.campaign import Campaign, holds_campaign

    choices = _given(args, "datasets", "strategies", "validations", "models")
    if holds_campaign(args.folder) and not choices:
        say(f"Report: {Campaign(args.folder).report(args.output)}")
    else:
        from modal_bemps.experiments import write_report

        say(f"Report: {write_report(args.folder, output=args.output, **choices)}")
