"""The campaign's commands. Each imports what it needs as it runs, so that --help is instant.

A command names the options that it handles, and passes the others on to ``Campaign``.
"""

import shlex
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from modal_bemps.campaign import phrases, summary
from modal_bemps.cli import reports
from modal_bemps.cli.options import (
    PATH,
    Command,
    comma_separated,
    device_option,
    label_kind_options,
    reading_options,
    together,
    typed,
)
from modal_bemps.cli.reports import one_line, say
from modal_bemps.strategies.table import STRATEGIES
from modal_bemps.tables import formats

if TYPE_CHECKING:
    import pandas as pd

    from modal_bemps.campaign.campaign import Campaign
    from modal_bemps.campaign.outputs import Output
    from modal_bemps.campaign.status import Status

_READ_FORMATS = formats.listed(formats.READ)
_WRITTEN_FORMATS = formats.listed(formats.WRITTEN)

_folder_argument = click.argument("folder", type=PATH, metavar="DIR", help="the campaign's folder")
_name_option = click.option(
    "--name", metavar="NAME", help="who labels; people with different names get different rows"
)
_n_option = click.option("-n", default=20, metavar="N", help="how many rows (20)")
_empty_lists_option = click.option(
    "--empty-lists",
    type=click.Choice(["none", "open"]),
    help="with several labels or spans, whether [] says that a row has none or is open",
)
_batch_options = together(
    click.option("--checks", is_flag=True, help="only the check rows that status needs"),
    click.option(
        "--more-checks", type=click.IntRange(1), metavar="N", help="only check rows, so many"
    ),
    click.option("--suggest", is_flag=True, help="show the model's suggestions"),
    click.option("--show", type=comma_separated, metavar="A,B", help="other columns to show"),
)
_column_options = together(
    click.option(
        "--weak-label-column",
        "weak_label_columns",
        multiple=True,
        metavar="NAME",
        help='guesses from an LLM, a rule or an older model; repeat it for several; "" takes none',
    ),
    click.option(
        "--weak-label-file", type=PATH, metavar="FILE", help="add such columns from here, by id"
    ),
    click.option(
        "--feature-column",
        "feature_columns",
        multiple=True,
        metavar="NAME",
        help='numbers, dates or categories for the model; repeat it for several; "" takes none',
    ),
)
_settings_options = together(
    click.option(
        "--describe", multiple=True, metavar="CLASS=TEXT", help="for people, and for the model"
    ),
    click.option("--find", metavar="CLASS", help='offer its likeliest rows first; "" stops that'),
    click.option(
        "--target-accuracy",
        type=float,
        metavar="X",
        help="such as 0.95: label until so much of the file is surely right; 0 stops that",
    ),
    click.option(
        "--model", metavar="NAME", help="a Hugging Face encoder's name or folder, or default"
    ),
    click.option("--fine-tune/--no-fine-tune", default=None, help="in place of the few-shot model"),
    click.option(
        "--strategy",
        type=click.Choice(list(STRATEGIES)),
        metavar="NAME",
        help=f"{', '.join(STRATEGIES)}; at first coremse, or cover when fine-tuning",
    ),
    click.option("--batch-size", type=int, metavar="N", help="rows per round, at first 20"),
    click.option(
        "--check-share", type=float, metavar="X", help="rows chosen at random, at first 0.2"
    ),
    click.option(
        "--double-share", type=float, metavar="X", help="rows given to two people, at first 0"
    ),
)


def _text_column_option(default: str) -> Callable[[Any], Any]:
    return click.option(
        "--text-column",
        multiple=True,
        metavar="NAME",
        help=f"repeat it to read several together; default: {default}",
    )


def _output_options(*, required: bool) -> Callable[[Any], Any]:
    return together(
        click.option(
            "-o",
            "--output",
            type=PATH,
            required=required,
            metavar="FILE",
            help=f"{_WRITTEN_FORMATS}; for spans also .conll",
        ),
        click.option("--force", is_flag=True, help="replace FILE even if it holds somebody's work"),
        click.option(
            "--no-formula-guard",
            "formula_guard",
            flag_value=False,
            default=True,
            help="in CSV and TSV, put no apostrophe before a cell that starts with = + - or @",
        ),
    )


@click.command(cls=Command)
@_folder_argument
@click.argument(
    "files",
    nargs=-1,
    required=True,
    metavar="FILE...",
    type=PATH,
    help=f"{_READ_FORMATS}, .txt with a text per line, or a folder of images",
)
@click.option(
    "--classes",
    type=comma_separated,
    metavar="A,B,C",
    help="default: those among the file's labels",
)
@label_kind_options
@click.option(
    "--spans", is_flag=True, default=None, help="mark entities in the texts; also reads CoNLL"
)
@_text_column_option(default="text, or title and abstract")
@click.option("--image-column", metavar="NAME", help="a column of image files, in place of texts")
@click.option("--id-column", metavar="NAME", help='default: id; "" numbers the rows')
@click.option(
    "--label-column",
    metavar="NAME",
    help='default: label; "" takes none; folder: subfolders\' names',
)
@_column_options
@_settings_options
@click.option("--seed", "random_state", type=int, metavar="N", help="default: 0")
@_empty_lists_option
@reading_options
def init(folder: str, files: Sequence[str], describe: Sequence[str], **options: Any) -> None:
    """Start a campaign from files of texts, or a folder of images."""
    from modal_bemps.campaign.campaign import Campaign

    if describe:
        descriptions = _pairs(describe, "--describe")
        classes = options["classes"] or list(descriptions)
        options["classes"] = _with_descriptions(classes, descriptions)
    campaign = Campaign.create(folder, files, **typed(options))
    counts = _counts(campaign)
    say(summary.progress(counts))
    say(reports.classes(counts))
    if summary.columns(counts):
        say(one_line(summary.columns(counts)))
    quoted = shlex.quote(folder)
    other_way = f", or modal-bemps label {quoted} (terminal)"
    if counts.label_kind.has_offsets:
        other_way = ""
    say(f"Next: modal-bemps serve {quoted} (browser){other_way}")


@click.command(cls=Command)
@_folder_argument
@click.option("--id", metavar="ID", help="label or correct this one row")
@_batch_options
@_name_option
@device_option
def label(
    folder: str,
    id: str | None,
    checks: bool,
    more_checks: int | None,
    suggest: bool,
    show: list[str] | None,
    name: str | None,
    device: str,
) -> None:
    """Label in the terminal, one text at a time."""
    from modal_bemps.cli.labelling import label_batches, label_checks, label_rows

    campaign = _open_to_type(folder)
    columns = show or []
    if id is not None:
        label_rows(campaign, {id: None}, name, show=columns)
    elif checks or more_checks:
        label_checks(campaign, more_checks or True, name, device, show=columns)
    else:
        label_batches(campaign, name, device, suggest=suggest, show=columns)


@click.command(cls=Command)
@_folder_argument
@click.option(
    "--port", type=int, metavar="N", help="default: 8750, or any free one if that is taken"
)
@click.option("--host", default="127.0.0.1", metavar="HOST", help="0.0.0.0 lets in other computers")
@click.option("--public-url", metavar="URL", help="its address behind a reverse proxy")
@click.option("--no-browser", is_flag=True, help="only print the link")
@device_option
def serve(
    folder: str, port: int | None, host: str, public_url: str | None, no_browser: bool, device: str
) -> None:
    """Label in the browser, alone or as a team."""
    from modal_bemps.web.server import Server

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop as for Ctrl-C.
    with Server(_open(folder), host, port, device, public_url) as server:
        say(f"Open this link, and share it only with those who should label:\n\n  {server.link}\n")
        say("Every label is saved at once. Ctrl-C stops the server.")
        if not no_browser:
            server.open_in_browser()
        server.run()


@click.command("next", cls=Command)
@_folder_argument
@_batch_options
@_name_option
@_output_options(required=True)
@device_option
def next_batch(
    folder: str, output: str, name: str | None, more_checks: int | None, **options: Any
) -> None:
    """Write the rows to label next, as a sheet."""
    campaign = _open_to_type(folder)
    checks = options["checks"] = more_checks or options["checks"]
    if checks or campaign.pending().empty:
        say("Choosing the next batch.")
    batch = campaign.next(output, name=name, **typed(options))
    if not batch.empty:
        _say_sheet_is_written(campaign, len(batch), folder, output, name)
    elif checks:
        say(f"No more check rows are needed. So {output} has no rows.")
    else:
        say(f"{reports.nothing_left(_counts(campaign))} So {output} has no rows.")


@click.command(cls=Command)
@_folder_argument
@click.argument("file", type=PATH, help=f"{_READ_FORMATS}, with the columns id and label")
@_name_option
@_empty_lists_option
@reading_options
def add(folder: str, file: str, **options: Any) -> None:
    """Take the labels from a filled-in sheet, all or none."""
    campaign = _open(folder)
    report = campaign.add(file, **typed(options))
    say(reports.added(report))
    status = campaign.status()
    say(f"{summary.progress(status)} {summary.agreement(status)}".strip())
    if status.finding or status.guarantee:
        say(one_line(status.advice))


@click.command(cls=Command)
@_folder_argument
@click.option("--name", metavar="NAME", help="whose rows; default: those taken with no name")
def release(folder: str, name: str | None) -> None:
    """Let others have the rows that a person holds."""
    campaign = _open(folder)
    n_freed = campaign.release(name)
    say(f"Freed {phrases.rows(n_freed)}.")
    for line in reports.holds(_counts(campaign)):
        say(line)


@click.command(cls=Command)
@_folder_argument
@click.option("--refresh", is_flag=True, help="fit today's model first, and judge that")
@device_option
def status(folder: str, refresh: bool, device: str) -> None:
    """Show the counts, how good the model is, and whether to go on."""
    campaign = _open(folder)
    say(reports.full_status(campaign.status(refresh=refresh, device=device)))


@click.command(cls=Command)
@_folder_argument
@click.argument("words", nargs=-1, metavar="[WORD]...", help="rows with any of these")
@click.option("--like", metavar="ID", help="rows that are like this one")
@click.option("--for-class", metavar="CLASS", help="rows that would help this class")
@click.option("--label", is_flag=True, help="label the rows found, in the terminal")
@_name_option
@_n_option
@_output_options(required=False)
@device_option
def search(
    folder: str,
    words: Sequence[str],
    label: bool,
    name: str | None,
    output: str | None,
    force: bool,
    formula_guard: bool,
    **options: Any,
) -> None:
    """Find open rows by their words, by their similarity to a row, or to help a class."""
    from modal_bemps.cli.labelling import label_rows

    campaign = _open_to_type(folder) if label or output else _open(folder)
    file = None if output is None else _output_file(campaign, output, force, formula_guard)
    matches = campaign.search(_query(words), **typed(options))
    if matches.empty:
        say("No open row fits.")
    elif file and output:
        file.write_sheet(matches)
        _say_sheet_is_written(campaign, len(matches), folder, output, name)
    elif label:
        label_rows(campaign, dict.fromkeys(matches.id), name)
    else:
        say(reports.row_list(matches))
        if _counts(campaign).label_kind.has_offsets:
            say("To label these rows, search for their ids in the browser.")
        else:
            say("To label these rows, add --label, or --output FILE for a sheet.")


@click.command(cls=Command)
@_folder_argument
@_name_option
@_n_option
@_output_options(required=False)
@device_option
def review(
    folder: str,
    name: str | None,
    n: int,
    output: str | None,
    force: bool,
    formula_guard: bool,
    device: str,
) -> None:
    """Go through the labels that the model doubts most."""
    from modal_bemps.cli.labelling import label_rows

    campaign = _open_to_type(folder)
    file = None if output is None else _output_file(campaign, output, force, formula_guard)
    suspects = campaign.suspects(n, device=device)
    if suspects.empty:
        say("There is no label to review.")
    elif file and output:
        file.write_sheet(_review_sheet(campaign, suspects))
        _say_sheet_is_written(campaign, len(suspects), folder, output, name)
    else:
        suggestions = dict(zip(suspects.id, suspects.suggestion, strict=True))
        label_rows(campaign, suggestions, name)


@click.command(cls=Command)
@_folder_argument
@click.argument("file", type=PATH, help="more rows, with the same columns")
@_empty_lists_option
@reading_options
def append(folder: str, file: str, **options: Any) -> None:
    """Add more rows. Those that the campaign already has are reported."""
    campaign = _open(folder)
    result = campaign.append(file, **typed(options))
    say(reports.appended(result))
    say(summary.progress(_counts(campaign)))


@click.command(cls=Command)
@_folder_argument
@click.option("--add-classes", type=comma_separated, metavar="D,E", help="new classes")
@click.option(
    "--rename-class", multiple=True, metavar="OLD=NEW", help="if NEW exists, merge the two"
)
@click.option(
    "--remove-classes", type=comma_separated, metavar="A,B", help="their rows are open again"
)
@click.option(
    "--skipped-as", metavar="CLASS", help="give all skipped rows this class, such as other"
)
@click.option("--image-folder", type=PATH, metavar="DIR", help="where the images are, after a move")
@click.option("--reopen-skipped", is_flag=True, help="offer all skipped rows again")
@click.option("--confirm-labels", is_flag=True, help="no labelled row has the added classes")
@_column_options
@_settings_options
@reading_options
def update(
    folder: str, describe: Sequence[str], rename_class: Sequence[str], **options: Any
) -> None:
    """Add, describe, rename, merge or remove classes, or change the settings."""
    campaign = _open(folder)
    if describe:
        classes = campaign.classes + (options["add_classes"] or [])
        options["add_classes"] = _with_descriptions(classes, _pairs(describe, "--describe"))
    campaign.update(rename_classes=_pairs(rename_class, "--rename-class"), **typed(options))
    counts = _counts(campaign)
    say(reports.classes(counts))
    say(one_line(summary.settings(counts)))
    say(summary.progress(counts))


@click.command(cls=Command)
@_folder_argument
@click.option("--predict", is_flag=True, help="add prediction and confidence")
@click.option("--probabilities", is_flag=True, help="add those, and each class's probability")
@click.option("--only-labelled", is_flag=True, help="leave out the other rows")
@click.option("--prodigy", is_flag=True, help="spans as Prodigy has them, and not as doccano does")
@click.option("--answers", is_flag=True, help="every person's answer, a line for each")
@click.option("--history", is_flag=True, help="the answers, also replaced and undone ones")
@_output_options(required=True)
@device_option
def export(
    folder: str,
    output: str,
    predict: bool,
    probabilities: bool,
    only_labelled: bool,
    prodigy: bool,
    answers: bool,
    history: bool,
    device: str,
    **writing: bool,
) -> None:
    """Write every row with its label, or every person's answers."""
    if answers or history:
        if predict or probabilities or only_labelled or prodigy:
            raise ValueError(
                "--answers goes with neither --predict nor --only-labelled, nor --prodigy."
            )
        table = _open(folder).answers(output, history=history, **writing)
        say(f"Wrote {phrases.rows(len(table))} of answers to {output}.")
    else:
        table = _open(folder).export(
            output,
            predict=predict,
            probabilities=probabilities,
            only_labelled=only_labelled,
            prodigy=prodigy,
            device=device,
            **writing,
        )
        n_labelled = table.label.count()
        if formats.format_of(Path(output)) in formats.CONLL:  # It has no place for open rows.
            say(f"Wrote the labelled passages to {output}: {phrases.rows(n_labelled)} in full.")
        else:
            say(f"Wrote {phrases.rows(len(table))} to {output}, {n_labelled:,} with a label.")


@click.command(cls=Command)
@_folder_argument
@click.argument("file", type=PATH, help="the rows to predict")
@_text_column_option(default="the campaign's")
@click.option(
    "--min-accuracy",
    type=float,
    metavar="X",
    help="such as 0.95: mark the rows that are that often right",
)
@click.option("--fast", is_flag=True, help="let cheaper models answer a large file's easy rows")
@_output_options(required=True)
@reading_options
@device_option
def predict(
    folder: str,
    file: str,
    text_column: Sequence[str],
    min_accuracy: float | None,
    fast: bool,
    output: str,
    force: bool,
    formula_guard: bool,
    device: str,
    **reading: Any,
) -> None:
    """Write another file's rows with the model's predictions."""
    from modal_bemps.campaign.browsing import outline
    from modal_bemps.campaign.engines import check_device
    from modal_bemps.campaign.intake import parts_to_predict
    from modal_bemps.campaign.predictions import Predictor

    if Path(file).expanduser().resolve() == Path(output).expanduser().resolve():
        raise ValueError(f"{output} is the file to predict. Name another output.")
    campaign = _open(folder)
    output_file = _output_file(campaign, output, force, formula_guard)
    settings = outline(campaign.folder).settings
    read = partial(parts_to_predict, settings, file, list(text_column) or None, **typed(reading))
    parts = read()
    first_part = next(parts)  # So that a fault in the file is reported before the model is fitted.
    check_device(device)
    predictor = Predictor.fit(
        campaign.folder, settings, read(), min_accuracy=min_accuracy, fast=fast, device=device
    )
    threshold = predictor.threshold
    n_rows = 0
    n_accepted = 0

    def predicted_parts() -> Iterator["pd.DataFrame"]:
        nonlocal n_rows, n_accepted
        for part in map(predictor, chain([first_part], parts)):
            n_rows += len(part)
            n_accepted += part.is_accepted.sum() if threshold else 0
            yield part

    output_file.write(predicted_parts())
    say(f"Wrote {phrases.rows(n_rows)} to {output}.")
    if predictor.fast:
        say(predictor.fast.note)
    if threshold:
        say(f"is_accepted is true for {n_accepted:,} of them. {summary.threshold(threshold)}")
        if threshold.n_more:
            say(f"To label those: {_more_checks_command(folder, threshold.n_more)}")


@click.command(cls=Command)
@_folder_argument
@click.option("--by", metavar="NAME", help="a column to group by; dates are grouped by month")
@_output_options(required=False)
@device_option
def shares(
    folder: str, by: str | None, output: str | None, force: bool, formula_guard: bool, device: str
) -> None:
    """Estimate each class's share of the rows, or a number's mean."""
    from modal_bemps.campaign.engines import check_device
    from modal_bemps.campaign.shares import estimate_shares

    campaign = _open(folder)
    check_device(device)
    file = None if output is None else _output_file(campaign, output, force, formula_guard)
    found = estimate_shares(campaign.folder, by, device)
    if file:
        file.write(found.table)
        say(f"Wrote {phrases.rows(len(found.table))} to {output}.")
    else:
        say(reports.share_table(found))
    say(one_line(summary.shares(found)))
    if found.n_to_halve:
        say(f"To label more: {_more_checks_command(folder, found.n_to_halve)}")


def _more_checks_command(folder: str, n_checks: int) -> str:
    return shlex.join(["modal-bemps", "label", folder, "--more-checks", str(n_checks)])


def _open(folder: str) -> "Campaign":
    from modal_bemps.campaign.campaign import Campaign

    return Campaign(folder)


def _open_to_type(folder: str) -> "Campaign":
    """Open a campaign, if its labels can be given in the terminal or in a sheet."""
    from modal_bemps.campaign.browsing import outline

    campaign = _open(folder)
    outline(campaign.folder).settings.check_is_typed(folder)
    return campaign


def _counts(campaign: "Campaign") -> "Status":
    """Return the status without the model's figures, which take longer."""
    from modal_bemps.campaign.browsing import outline

    return outline(campaign.folder).status


def _output_file(campaign: "Campaign", output: str, force: bool, formula_guard: bool) -> "Output":
    from modal_bemps.campaign.outputs import Output

    return Output(campaign.folder, output, force, formula_guard)


def _pairs(values: Sequence[str], flag: str) -> dict[str, str]:
    """Split the values of an option that is given as NAME=TEXT, any number of times."""
    for value in values:
        if "=" not in value:
            raise ValueError(f"{flag} takes two parts with = between them, got {value!r}.")
    return dict(value.split("=", 1) for value in values)


def _with_descriptions(classes: list[str], descriptions: dict[str, str]) -> dict[str, str | None]:
    """Return each class with its description, or None."""
    from modal_bemps.campaign.class_changes import class_named

    described: dict[str, str | None] = dict.fromkeys(classes)
    for name, description in descriptions.items():
        described[class_named(classes, name)] = description
    return described


def _query(words: Sequence[str]) -> str | None:
    """Join the words to search for. Among several, a phrase gets its quotes back from the shell."""
    if len(words) > 1:
        words = [f'"{word}"' if " " in word.strip() else word for word in words]
    return " ".join(words) or None


def _review_sheet(campaign: "Campaign", suspects: "pd.DataFrame") -> "pd.DataFrame":
    """Add who gave each label, so that edits count as corrections and not as second answers."""
    from modal_bemps.campaign.browsing import with_ids

    rows = with_ids(campaign.folder, "", suspects.id.tolist())
    people = [row.answer and row.answer.person for row in rows]
    # After a new class no row has a doubt, and the column tells add to confirm unchanged labels.
    sheet = suspects if suspects.doubt.isna().all() else suspects.drop(columns="doubt")
    return sheet.assign(labelled_by=people) if any(people) else sheet


def _say_sheet_is_written(
    campaign: "Campaign", n_rows: int, folder: str, output: str, name: str | None
) -> None:
    add_command = ["modal-bemps", "add", folder, output]
    if name:
        add_command += ["--name", name]
    say(f"Wrote {phrases.rows(n_rows)} to {output}.")
    say(reports.classes(_counts(campaign)))
    say(f"Fill in the labels, then: {shlex.join(add_command)}")
