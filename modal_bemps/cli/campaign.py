"""The campaign's commands. Each imports what it needs as it runs, so that --help is instant."""

import argparse
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from modal_bemps.cli import reports
from modal_bemps.cli.options import add_device, add_reading, class_names
from modal_bemps.cli.terminal import say
from modal_bemps.strategies.names import DEFAULT_STRATEGY, STRATEGIES

if TYPE_CHECKING:
    from modal_bemps.campaign.campaign import Campaign

_READ = ".csv, .tsv, .json, .jsonl, .parquet, .xlsx, .xlsm, .xls or .ods"
_WRITTEN = ".csv, .tsv, .jsonl, .parquet or .xlsx"


def add_commands(subparsers: Any) -> None:
    """Add init, label, next, add, status, export and update."""

    def command(name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = subparsers.add_parser(
            name, help=run.__doc__, description=run.__doc__
        )
        parser.add_argument("folder", metavar="DIR", help="the campaign's folder")
        parser.set_defaults(run=run)
        return parser

    init = command("init", _init)
    init.add_argument("file", metavar="FILE", help=f"{_READ}, or .txt with one text per line")
    init.add_argument(
        "--classes",
        type=class_names,
        metavar="A,B,C",
        help="default: those among the file's labels",
    )
    init.add_argument("--text-column", metavar="NAME", help="default: text")
    init.add_argument("--id-column", metavar="NAME", help='default: id; "" numbers the rows')
    init.add_argument("--label-column", metavar="NAME", help='default: label; "" takes no labels')
    _add_settings(init)
    init.add_argument("--seed", type=int, dest="random_state", metavar="N", help="default: 0")
    label = command("label", _label)
    label.add_argument("--id", help="label or correct this one row")
    next_batch = command("next", _next)
    _add_output(next_batch)
    add = command("add", _add)
    add.add_argument("file", metavar="FILE", help=f"{_READ}, with the columns id and label")
    command("status", _status)
    export = command("export", _export)
    _add_output(export)
    export.add_argument("--predict", action="store_true", help="add prediction and confidence")
    update = command("update", _update)
    update.add_argument("--add-classes", type=class_names, metavar="D,E", help="new classes")
    _add_settings(update)
    for parser in (init, add):
        add_reading(parser.add_argument)
    for parser in (label, next_batch, export):
        add_device(parser.add_argument)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a Hugging Face encoder's name or folder")
    parser.add_argument("--strategy", choices=STRATEGIES, help=f"at first {DEFAULT_STRATEGY}")
    parser.add_argument("--batch-size", type=int, metavar="N", help="rows per round, at first 20")


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=_WRITTEN)
    parser.add_argument(
        "--force", action="store_true", help="replace FILE even if it holds somebody's work"
    )
    parser.add_argument(
        "--no-formula-guard",
        dest="formula_guard",
        action="store_false",
        help="in CSV and TSV, put no apostrophe before a cell that starts with = + - or @",
    )


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were given, so that the defaults are ``Campaign``'s own."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    return {name: given[name] for name in given.keys() - {"run", "folder", "file"}}


def _open(args: argparse.Namespace) -> "Campaign":
    from modal_bemps.campaign.campaign import Campaign

    return Campaign(args.folder)


def _init(args: argparse.Namespace) -> None:
    """Start a campaign from a file of texts."""
    from modal_bemps.campaign.campaign import Campaign

    status = Campaign.create(args.folder, args.file, **_options(args)).status()
    folder = shlex.quote(args.folder)
    say(f"{reports.progress(status)}\n{reports.classes(status)}")
    say(f"Next: modal-bemps label {folder}, or modal-bemps next {folder} --output batch.csv")


def _label(args: argparse.Namespace) -> None:
    """Label in the terminal, one text at a time."""
    from modal_bemps.cli.labelling import label

    label(_open(args), args.id, args.device or "auto")


def _next(args: argparse.Namespace) -> None:
    """Write the rows to label next, as a sheet."""
    campaign = _open(args)
    if campaign.pending().empty:
        say("Choosing the next batch.")
    batch = campaign.next(**_options(args))
    if batch.empty:
        say(f"Every row is labelled or skipped, so {args.output} has no rows.")
        return
    say(f"Wrote {reports.rows(len(batch))} to {args.output}.\n{reports.classes(campaign.status())}")
    say(f"Fill in the labels, then: {shlex.join(['modal-bemps', 'add', args.folder, args.output])}")


def _add(args: argparse.Namespace) -> None:
    """Take the labels from a filled-in sheet, all or none."""
    campaign = _open(args)
    say(reports.added(campaign.add(args.file, **_options(args))))
    say(reports.progress(campaign.status()))


def _status(args: argparse.Namespace) -> None:
    """Show the counts, an estimate of accuracy and a hint of when to stop."""
    say(reports.status(_open(args).status()))


def _export(args: argparse.Namespace) -> None:
    """Write every row with its label."""
    table = _open(args).export(**_options(args))
    say(f"Wrote {reports.rows(len(table))} to {args.output}, {table.label.count():,} with a label.")


def _update(args: argparse.Namespace) -> None:
    """Add classes, or change the model, strategy or batch size."""
    campaign = _open(args)
    campaign.update(**_options(args))
    status = campaign.status()
    say(f"{reports.classes(status)}\n{reports.settings(status)}")
