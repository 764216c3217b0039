"""The commands ``experiment`` and ``report``. They import what they need as they run."""

import sys
from pathlib import Path
from typing import Any

import click

from modal_bemps.cli.options import (
    PATH,
    Command,
    ListOption,
    comma_separated,
    device_option,
    label_kind_options,
    reading_options,
    typed,
)
from modal_bemps.cli.reports import say
from modal_bemps.committees import VALIDATIONS
from modal_bemps.strategies.table import STRATEGIES

# The options of ``experiment``, by the call that takes them.
_DATA_OPTIONS = ("pool_size", "test_size", "multi_label", "numeric")
_FILE_OPTIONS = (
    "test_file",
    "text_column",
    "label_column",
    "classes",
    "encoding",
    "sheet_name",
    "header",
    "quotes",
)
_PROTOCOL_OPTIONS = (
    "seeds",
    "n_start",
    "batch_size",
    "n_rounds",
    "validations",
    "n_validation",
    "n_jobs",
)
_TEXT_COMMITTEE_OPTIONS = ("model", "trainable_layers", "n_members", "max_length")


def _number_or_word(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


@click.command(
    cls=Command,
    short_help="Compare strategies on labelled data.",
    headings={"--datasets": "Data", "--strategies": "Protocol", "--committees": "Committee"},
)
@click.argument("folder", type=PATH, help="where the results are kept")
@click.option(
    "--jobs", "n_jobs", type=int, metavar="N", help="rounds computed at once; -1 is all cores (1)"
)
@click.option(
    "--datasets",
    cls=ListOption,
    metavar="NAME",
    help="agnews, pubmed, imdb, sst5 (all four, unless --file is given)",
)
@click.option(
    "--data-dir", type=PATH, metavar="FOLDER", help="read each from FOLDER/NAME, not from the hub"
)
@click.option("--file", type=PATH, metavar="FILE", help="your own table of texts and labels")
@click.option("--test-file", type=PATH, metavar="FILE", help="its test set (a fifth of --file)")
@click.option("--text-column", metavar="NAME", help="its column of texts (text)")
@click.option("--label-column", metavar="NAME", help="its column of labels (label)")
@click.option(
    "--classes", type=comma_separated, metavar="A,B,C", help="its classes (those among its labels)"
)
@label_kind_options
@reading_options
@click.option("--pool-size", type=int, metavar="N", help="use at most N pool rows")
@click.option(
    "--test-size", type=int, metavar="N", help="use at most N test rows, or take N from --file"
)
@click.option(
    "--strategies",
    cls=ListOption,
    type=click.Choice(list(STRATEGIES)),
    metavar="NAME",
    help=f"{', '.join(STRATEGIES)} (all)",
)
@click.option(
    "--seeds", cls=ListOption, type=int, metavar="SEED", help="the seeds themselves (0 1 2 3 4)"
)
@click.option(
    "--start", "n_start", type=int, metavar="N", help="labels at the start, stratified (26)"
)
@click.option("--batch-size", type=int, metavar="N", help="labels per round (50)")
@click.option("--rounds", "n_rounds", type=int, metavar="N", help="batches (10)")
@click.option(
    "--validations",
    cls=ListOption,
    type=click.Choice(VALIDATIONS),
    metavar="NAME",
    help=f"{', '.join(VALIDATIONS)} (dynamic)",
)
@click.option(
    "--validation-size", "n_validation", type=int, metavar="N", help="rows in the fixed set (200)"
)
@click.option("--no-all-labels", is_flag=True, help="skip the fit on the whole pool")
@click.option(
    "--committees",
    cls=ListOption,
    type=click.Choice(["text", "few-shot"]),
    metavar="NAME",
    help="text, few-shot: compare TextCommittee and FewShotCommittee, or run either (text)",
)
@click.option(
    "--with-encoders",
    "encoders",
    cls=ListOption,
    metavar="NAME",
    help="the few-shot committee's encoders (auto)",
)
@click.option(
    "--model", metavar="NAME", help="a Hugging Face encoder, by name or as a folder (DistilBERT)"
)
@click.option(
    "--trainable-layers",
    type=_number_or_word,
    metavar="N",
    help="0 trains only heads and is the fastest ('all' on a GPU, 1 on a CPU)",
)
@click.option("--members", "n_members", type=int, metavar="N", help="committee members (5)")
@click.option("--max-length", type=int, metavar="N", help="tokens read per text (128)")
@device_option
def experiment(folder: str, no_all_labels: bool, **options: Any) -> None:
    """Simulate labelling, by default with the paper's protocol, and write a report.

    Run it again to resume, or to add data sets, strategies or seeds.
    """
    options = typed(options)
    if "numeric" in options:
        options.setdefault("committees", ["few-shot"])
        for_numbers = [name for name, row in STRATEGIES.items() if row.takes_numbers]
        options.setdefault("strategies", for_numbers)
    _check_combination(options)
    datasets = _datasets(options)  # Before the slow imports, so that a mistake is reported at once.

    from modal_bemps.experiments import run_experiment, write_report

    run_experiment(
        folder,
        datasets,
        _models(options),
        options.get("strategies") or _every_strategy(options),
        all_labels=not no_all_labels,
        **_only(options, *_PROTOCOL_OPTIONS),
    )
    say(f"Report: {write_report(folder)}")


@click.command(cls=Command, short_help="Draw a campaign's status, or an experiment's results.")
@click.argument("folder", type=PATH, help="the campaign's or the experiment's folder")
@click.option(
    "-o", "--output", type=PATH, help="a campaign's page, or an experiment's folder (folder/report)"
)
@click.option("--datasets", cls=ListOption, metavar="NAME", help="only these data sets")
@click.option("--strategies", cls=ListOption, metavar="NAME", help="only these strategies")
@click.option("--validations", cls=ListOption, metavar="NAME", help="only these validation set-ups")
@click.option("--models", cls=ListOption, metavar="NAME", help="only these models")
def report(folder: str, output: str | None, **filters: Any) -> None:
    """Write one HTML page, and for an experiment its figures as PNG and their numbers as CSV."""
    from modal_bemps.campaign.campaign import Campaign, holds_campaign

    filters = typed(filters)
    if holds_campaign(folder) and not filters:
        page = Campaign(folder).report(output)
    else:
        from modal_bemps.experiments import write_report

        page = write_report(folder, output=output, **filters)
    say(f"Report: {page}")


def _only(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _check_combination(options: dict[str, Any]) -> None:
    """Refuse an option that the others would leave without effect."""
    committees = options.get("committees", ["text"])
    if "n_validation" in options and "fixed" not in options.get("validations", []):
        raise ValueError("--validation-size needs --validations fixed.")
    if "numeric" in options and "text" in committees:
        raise ValueError("TextCommittee needs classes. With --numeric, leave out --committees.")
    if "encoders" in options and "few-shot" not in committees:
        raise ValueError("--with-encoders needs --committees few-shot.")
    if _only(options, *_TEXT_COMMITTEE_OPTIONS) and "text" not in committees:
        raise ValueError(
            "--model, --trainable-layers, --members and --max-length need --committees text."
        )
    if "file" not in options:
        for param in experiment.params:
            if param.name in _FILE_OPTIONS and param.name in options:
                flags = " or ".join(param.opts + param.secondary_opts)
                raise ValueError(f"{flags} needs --file.")
    elif "data_dir" in options and "datasets" not in options:
        raise ValueError("--data-dir needs --datasets. --file takes a path of its own.")


def _datasets(options: dict[str, Any]) -> dict[str, Any]:
    """Load the named data sets and the user's file. With neither, load the paper's."""
    from modal_bemps.experiments.datasets import HUB_SETS, load_dataset, read_dataset

    file = options.get("file")
    default_names = list(HUB_SETS) if file is None else []
    datasets = {
        name: load_dataset(name, **_only(options, "data_dir", *_DATA_OPTIONS))
        for name in options.get("datasets", default_names)
    }
    if file is not None:
        name = Path(Path(file).name.removesuffix(".gz")).stem
        if name in datasets:
            raise ValueError(f"--file and --datasets both give a data set {name!r}. Drop one.")
        datasets[name] = read_dataset(file, **_only(options, *_FILE_OPTIONS, *_DATA_OPTIONS))
    return datasets


def _models(options: dict[str, Any]) -> Any:
    """Return the committees by name, or the text committee alone if none was named."""
    from modal_bemps.committees.huggingface import TextCommittee
    from modal_bemps.fewshot.estimators import FewShotCommittee, FewShotRegressor

    text = TextCommittee(**_only(options, *_TEXT_COMMITTEE_OPTIONS, "device"))
    if "committees" not in options:
        return text
    few_shot_type = FewShotRegressor if "numeric" in options else FewShotCommittee
    few_shot = few_shot_type(**_only(options, "encoders", "device"))
    models = {"text": text, "few-shot": few_shot}
    return {name: models[name] for name in options["committees"]}


def _every_strategy(options: dict[str, Any]) -> list[str]:
    """Return all strategies, but ALPS only if the model has a masked-language head."""
    from modal_bemps.networks.model_files import DEFAULT_TEXT_MODEL
    from modal_bemps.networks.pretrained import Pretrained
    from modal_bemps.runtime.devices import resolve_device

    model = Pretrained.find(options.get("model", DEFAULT_TEXT_MODEL))
    try:
        model.masked_language_model(resolve_device(options["device"]))
    except OSError as error:  # As for a sentence encoder.
        say(f"note: ALPS is left out. {error}", sys.stderr)
        return [name for name, row in STRATEGIES.items() if not row.needs_text]
    return list(STRATEGIES)
