"""The campaign's commands. Each imports what it needs as it runs, so that --help is instant."""

import shlex
from argparse import Namespace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modal_bemps.campaign import summary
from modal_bemps.cli import reports
from modal_bemps.cli.options import READING, pairs
from modal_bemps.cli.terminal import one_line, say

if TYPE_CHECKING:
    import pandas as pd

    from modal_bemps.campaign.campaign import Campaign
    from modal_bemps.campaign.outputs import Output
    from modal_bemps.campaign.status import Status


def init(args: Namespace) -> None:
    """Start a campaign from a file of texts, or a folder of images."""
    from modal_bemps.campaign.campaign import Campaign

    options = _options(args, "describe")
    if args.describe:
        described = pairs(args.describe, "--describe")
        options["classes"] = _with_descriptions(args.classes or list(described), described)
    status = _counts(Campaign.create(args.folder, args.file, **options))
    folder = shlex.quote(args.folder)
    say(f"{summary.progress(status)}\n{reports.classes(status)}")
    say(f"Next: modal-bemps serve {folder} (browser), or modal-bemps label {folder} (terminal)")


def label(args: Namespace) -> None:
    """Label in the terminal, one text at a time."""
    from modal_bemps.cli.labelling import label_batches, label_checks, label_rows

    campaign = _open(args)
    if args.id is None and args.checks:
        label_checks(campaign, **_options(args, "checks", "suggest"))
    elif args.id is None:
        label_batches(campaign, **_options(args))
    else:
        label_rows(campaign, {args.id: None}, args.name, show=args.show or ())


def serve(args: Namespace) -> None:
    """Label in the browser, alone or as a team."""
    import signal

    from modal_bemps.web.server import Server

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop as for Ctrl-C.
    with Server(
        _open(args), args.host, args.port, args.device or "auto", args.public_url
    ) as server:
        say(f"Open this link, and share it only with those who should label:\n\n  {server.link}\n")
        say("Every label is saved at once. Ctrl-C stops the server.")
        if not args.no_browser:
            server.open_in_browser()
        server.run()


def next_batch(args: Namespace) -> None:
    """Write the rows to label next, as a sheet."""
    campaign = _open(args)
    if args.checks or campaign.pending().empty:
        say("Choosing the next batch.")
    batch = campaign.next(**_options(args))
    if batch.empty and args.checks:
        say(f"No more check rows are needed. So {args.output} has no rows.")
    elif batch.empty:
        say(f"{reports.nothing_left(_counts(campaign))} So {args.output} has no rows.")
    else:
        _say_written(args, len(batch), campaign)


def add(args: Namespace) -> None:
    """Take the labels from a filled-in sheet, all or none."""
    campaign = _open(args)
    say(reports.added(campaign.add(args.file, **_options(args))))
    status = campaign.status()
    say(f"{summary.progress(status)} {summary.agreement(status)}".strip())
    if status.finding:
        say(one_line(status.advice))


def release(args: Namespace) -> None:
    """Let others have the rows that a person holds."""
    campaign = _open(args)
    say(f"Freed {summary.rows(campaign.release(args.name))}.")
    if held := reports.holds(_counts(campaign)):
        say("\n".join(held))


def status(args: Namespace) -> None:
    """Show the counts, how good the model is, and whether to go on."""
    say(reports.status(_open(args).status(**_options(args))))


def search(args: Namespace) -> None:
    """Find open rows by their words, by their similarity to a row, or to help a class."""
    from modal_bemps.cli.labelling import label_rows

    campaign, file = _open(args), _output(args)
    words = " ".join(
        f'"{word}"' if " " in word.strip() and len(args.words) > 1 else word for word in args.words
    )
    options = {"for_class": args.for_class, "n": args.n, "device": args.device or "auto"}
    found = campaign.search(words or None, args.like, **options)
    if found.empty:
        say("No open row fits.")
    elif file:
        file.write_sheet(found)
        _say_written(args, len(found), campaign)
    elif args.label:
        label_rows(campaign, dict.fromkeys(found.id), args.name)
    else:
        say(reports.found(found))
        say("To label these rows, add --label, or --output FILE for a sheet.")


def review(args: Namespace) -> None:
    """Go through the labels that the model doubts most."""
    from modal_bemps.campaign.browsing import with_ids
    from modal_bemps.cli.labelling import label_rows

    campaign, file = _open(args), _output(args)
    found = campaign.suspects(args.n, device=args.device or "auto")
    if found.empty:
        say("There is no label to review.")
    elif file:
        # With the names beside them, edits count as corrections and not as second answers.
        lines = with_ids(campaign.folder, "", found.id.tolist())
        people = [line.given and line.given.person for line in lines]
        sheet = found.drop(columns="doubt")
        file.write_sheet(sheet.assign(labelled_by=people) if any(people) else sheet)
        _say_written(args, len(found), campaign)
    else:
        suggestions = dict(zip(found.id, found.suggestion, strict=True))
        label_rows(campaign, suggestions, args.name)


def append(args: Namespace) -> None:
    """Add more rows. Those that the campaign already has are reported."""
    campaign = _open(args)
    say(reports.appended(campaign.append(args.file, **_options(args))))
    say(summary.progress(_counts(campaign)))


def update(args: Namespace) -> None:
    """Add, describe, rename, merge or remove classes, or change the settings."""
    campaign = _open(args)
    options = _options(args, "describe", "rename_class")
    if args.describe:
        names = [*campaign.classes, *(args.add_classes or ())]
        options["add_classes"] = _with_descriptions(names, pairs(args.describe, "--describe"))
    campaign.update(rename_classes=pairs(args.rename_class or (), "--rename-class"), **options)
    status = _counts(campaign)
    say(f"{reports.classes(status)}\n{summary.settings(status)}\n{summary.progress(status)}")


def export(args: Namespace) -> None:
    """Write every row with its label, or every person's answers."""
    if args.answers or args.history:
        if args.predict or args.only_labelled:
            raise ValueError("--answers goes with neither --predict nor --only-labelled.")
        answers = _open(args).answers(**_options(args, "answers", "device"))
        say(f"Wrote {summary.rows(len(answers))} of answers to {args.output}.")
        return
    table = _open(args).export(**_options(args))
    say(f"Wrote {summary.rows(len(table))} to {args.output}, {table.label.count():,} with a label.")


def predict(args: Namespace) -> None:
    """Write another file's rows with the model's predictions."""
    from modal_bemps.campaign.intake import parts_to_predict
    from modal_bemps.campaign.predictions import with_predictions

    if Path(args.file).expanduser().resolve() == Path(args.output).expanduser().resolve():
        raise ValueError(f"{args.output} is the file to predict. Name another output.")
    campaign, file, sizes = _open(args), _output(args), []
    reading = {name: value for name, value in _options(args).items() if name in READING}
    parts = parts_to_predict(campaign._settings(), args.file, args.text_column, **reading)
    first = next(parts)  # So that a fault in the file is reported before the model is fitted.
    model = campaign.model(device=args.device or "auto")

    def counted(part: "pd.DataFrame") -> "pd.DataFrame":
        sizes.append(len(part))
        return part

    assert file
    file.write(map(counted, with_predictions(model, chain([first], parts))))
    say(f"Wrote {summary.rows(sum(sizes))} to {args.output}.")


def _options(args: Namespace, *but: str) -> dict[str, Any]:
    """Return the options that were given, so that the defaults are ``Campaign``'s own."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    return {name: given[name] for name in given.keys() - {"run", "folder", "file", *but}}


def _open(args: Namespace) -> "Campaign":
    from modal_bemps.campaign.campaign import Campaign

    return Campaign(args.folder)


def _counts(campaign: "Campaign") -> "Status":
    from modal_bemps.campaign.browsing import outline

    return outline(campaign.folder).status


def _output(args: Namespace) -> "Output | None":
    from modal_bemps.campaign.outputs import Output

    folder = Path(args.folder).expanduser().absolute()
    if args.output is None:
        return None
    return Output(folder, args.output, args.force, args.formula_guard)


def _with_descriptions(names: list[str], described: dict[str, str]) -> dict[str, str | None]:
    from modal_bemps.campaign.class_changes import class_named

    return dict.fromkeys(names) | {
        class_named(names, name): text for name, text in described.items()
    }


def _say_written(args: Namespace, n_rows: int, campaign: "Campaign") -> None:
    command = [
        "modal-bemps",
        "add",
        args.folder,
        args.output,
        *["--name", args.name] * bool(args.name),
    ]
    say(f"Wrote {summary.rows(n_rows)} to {args.output}.\n{reports.classes(_counts(campaign))}")
    say(f"Fill in the labels, then: {shlex.join(command)}")
