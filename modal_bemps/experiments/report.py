"""From an experiment's folder to its report: one HTML page, its figures and their numbers."""

import base64
import logging
import math
import os
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd

from modal_bemps.committees import VALIDATIONS
from modal_bemps.experiments import comparison
from modal_bemps.experiments.descriptions import dataset_part
from modal_bemps.experiments.folder import (
    ALL_LABELS,
    VERSION,
    ExperimentFolder,
    ExperimentSettings,
    Run,
    read_results,
)
from modal_bemps.labels.metrics import LOSSES, METRICS, metrics_in
from modal_bemps.strategies.table import STRATEGIES
from modal_bemps.tables.writing import write_table

logger = logging.getLogger(__name__)

_COMPARED = ("entity_f1", "accuracy", "f1_weighted", "f1_micro", "f1_macro", "correlation", "rmse")
"""The first two of these that the results have are drawn and compared."""
_GAIN_FILE = "gain_over_random.png"
_OPTIONAL_FILES = (_GAIN_FILE, *(f"pairwise_{metric}.png" for metric in _COMPARED))
_BASELINE = "random"


class _Picture(NamedTuple):
    file_name: str
    description: str
    png: bytes


def write_report(
    folder: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    datasets: Iterable[str] | None = None,
    strategies: Iterable[str] | None = None,
    validations: Iterable[str] | None = None,
    models: Iterable[str] | None = None,
) -> Path:
    """Write one self-contained HTML page, its figures as PNG and their numbers as CSV.

    Parameters
    ----------
    folder : path
        Of an experiment, which may still be running.
    output : path, optional
        The folder to write to, by default ``report`` inside ``folder``.
    datasets, strategies, validations, models : list of str, optional
        Report only these.

    Returns
    -------
    pathlib.Path
        The page.
    """
    stored = ExperimentFolder(folder)
    results = read_results(folder)
    settings = stored.settings()
    if "model" not in results:
        results["model"] = ""
    results = _chosen(results, "model", models)
    results = _chosen(results, "dataset", datasets)
    results = _of_one_kind(results)
    whole_pool = _best_on_whole_pool(results)
    rounds = results[results.strategy != ALL_LABELS]
    rounds = _chosen(rounds, "strategy", strategies)
    rounds = _chosen(rounds, "validation", validations)
    if rounds.empty:
        raise ValueError("There is nothing to report: no strategy's run is chosen.")

    rounds, notes = _comparable(_with_methods(rounds), settings["protocol"]["n_rounds"])
    if results.model.nunique() > 1 and len(whole_pool):
        notes.append("The all-labels line is the best model's.")
    if "entity_f1" in rounds and rounds.entity_f1.hasnans:  # Some data set has no entity tags.
        rounds = rounds.drop(columns="entity_f1")
    unit = "Labels"
    if any("pool_words" in part for part in settings.values()):
        unit = "Words labelled"
        rounds = comparison.at_equal_words(rounds)
        notes.append(
            "A label is one word's tag. Runs are compared at equal numbers of words, read off "
            "between their rounds, up to the fewest words that any run ended with."
        )
    baseline = next(iter(rounds.method[rounds.strategy == _BASELINE]), None)
    notes += _notes_on_gains(rounds, baseline)

    rounds = comparison.with_gain(rounds, baseline)
    curves = comparison.mean_curves(rounds)
    summary = comparison.summarise(rounds, baseline)
    compared = [metric for metric in _COMPARED if metric in rounds][:2]
    wins = {metric: comparison.pairwise_wins(rounds, metric) for metric in compared}
    pictures = _draw(rounds, curves, wins, whole_pool, unit)

    output = stored.path / "report" if output is None else Path(output).expanduser()
    output.mkdir(parents=True, exist_ok=True)
    _write_pictures(output, pictures)
    pairs = pd.DataFrame({metric: matrix.stack() for metric, matrix in wins.items()})
    _write_csv(output / "pairwise.csv", pairs.rename_axis(["winner", "loser"]).reset_index())
    _write_csv(output / "curves.csv", curves)
    _write_csv(output / "summary.csv", summary)
    page = output / "report.html"
    html = _render(rounds, summary, pictures, settings, notes)
    page.write_text(html, encoding="utf-8", errors="replace")
    return page


# Choosing the rounds


def _chosen(rounds: pd.DataFrame, column: str, names: Iterable[str] | None) -> pd.DataFrame:
    """Return the rounds that have one of these names in a column. None keeps all."""
    if names is None:
        return rounds
    wanted = [names] if isinstance(names, str) else list(names)
    present = sorted(set(rounds[column]))
    for name in wanted:
        if name not in present:
            raise ValueError(f"No chosen run has the {column} {name!r}: there are {present}.")
    return rounds[rounds[column].isin(wanted)]


def _of_one_kind(results: pd.DataFrame) -> pd.DataFrame:
    """Drop the metrics that only other data sets have, and refuse a mix of kinds of label."""
    unused = [name for name in metrics_in(results) if results[name].isna().all()]
    results = results.drop(columns=unused)
    if sum(name in results for name in ("accuracy", "f1_micro", "rmse")) > 1:
        raise ValueError(
            "The data sets have different kinds of label, and so different metrics. Report one "
            "kind at a time, with datasets= or --datasets."
        )
    return results


def _best_on_whole_pool(results: pd.DataFrame) -> pd.DataFrame:
    """Return each data set's best fit on all labels, by the main metric."""
    fits = results[results.strategy == ALL_LABELS]
    fits = fits.sort_values(metrics_in(results)[:1], na_position="first")
    return fits.drop_duplicates("dataset", keep="last").set_index("dataset")


def _with_methods(rounds: pd.DataFrame) -> pd.DataFrame:
    """Name each curve, by its model if that has a name, and its set-up where that matters."""
    has_several_setups = rounds.groupby("model").validation.nunique().max() > 1
    # A fixed set of sentences has other words with every seed.
    extra = rounds.groupby(["dataset", "validation"]).n_extra_labels.transform("mean")
    rounds = rounds.assign(n_extra_labels=extra.round().astype(int))

    def method(model: str, strategy: str, validation: str, n_extra: int) -> str:
        name = f"{model}, {strategy}" if model else strategy
        if n_extra:
            return f"{name}, {validation} (+{n_extra} labels)"
        return f"{name}, {validation}" if has_several_setups else name

    def rank(column: pd.Series) -> pd.Series:
        known = list(STRATEGIES) if column.name == "strategy" else VALIDATIONS
        return column.map({name: place for place, name in enumerate(known)})

    rounds = rounds.sort_values(["strategy", "validation"], key=rank, kind="stable")
    rounds = rounds.sort_values("model", kind="stable")
    names = map(method, rounds.model, rounds.strategy, rounds.validation, rounds.n_extra_labels)
    return rounds.assign(method=list(names)).sort_values("dataset", kind="stable")


def _comparable(rounds: pd.DataFrame, n_rounds: int) -> tuple[pd.DataFrame, list[str]]:
    """End each data set's curves at one round, and return notes on what is missing.

    A curve must not change its seeds along the way, so runs that end earlier are left out.
    """
    notes = []
    reached = rounds.groupby(list(Run._fields))["round"].transform("max")
    end = _fullest_round(rounds)
    n_behind = ((reached < end) & (rounds["round"] == 0)).sum()
    if n_behind:
        notes.append(f"Unfinished runs left out: {n_behind}.")
    rounds = rounds[(reached >= end) & (rounds["round"] <= end)]
    for dataset, last in rounds.groupby("dataset")["round"].max().items():
        if last < n_rounds:
            notes.append(f"{dataset!r} has reached only round {last} of {n_rounds}.")
    if rounds.groupby(["dataset", "seed"]).method.nunique().min() < rounds.method.nunique():
        notes.append(
            "Not every strategy has every data set and seed. Pairs are compared on what they "
            "share, so row totals favour those with more runs."
        )
    for note in notes:
        logger.warning("%s", note)
    if rounds.groupby(["dataset", "method"]).seed.nunique().max() < 2:
        notes.append("One seed gives no intervals and no significant wins.")
    return rounds, notes


def _fullest_round(rounds: pd.DataFrame) -> pd.Series:
    """Return for each row the latest round at which its data set would keep the most results."""
    n_runs = rounds.groupby(["dataset", "round"]).seed.transform("size")
    n_kept = (rounds["round"] + 1) * n_runs
    is_fullest = n_kept == n_kept.groupby(rounds.dataset).transform("max")
    return rounds["round"].where(is_fullest).groupby(rounds.dataset).transform("max")


def _notes_on_gains(rounds: pd.DataFrame, baseline: str | None) -> list[str]:
    notes = []
    if baseline is None:
        notes.append(f"Without the strategy {_BASELINE!r} there is no count of labels to match it.")
    elif baseline != _BASELINE:
        notes.append(f"Gains and labels to match are measured against {baseline!r}.")
    if rounds.n_extra_labels.any():
        notes.append("Gains and wins compare equal rounds, so a fixed set's labels are free there.")
    return notes


# Writing the files


def _draw(
    rounds: pd.DataFrame,
    curves: pd.DataFrame,
    wins: dict[str, pd.DataFrame],
    whole_pool: pd.DataFrame,
    unit: str,
) -> list[_Picture]:
    from modal_bemps.experiments import figures  # Running an experiment needs no matplotlib.

    styles = figures.line_styles(dict(zip(rounds.method, rounds.strategy, strict=True)))
    whole_pool = whole_pool[whole_pool.index.isin(curves.dataset)]
    drawn = {}
    descriptions = {}
    for metric, matrix in wins.items():
        name = f"curves_{metric}.png"
        all_labels = whole_pool[metric].to_dict()
        drawn[name] = figures.learning_curves(curves, metric, styles, all_labels, unit)
        descriptions[name] = f"{METRICS[metric]} against labels"
        if len(styles) > 1:
            name = f"pairwise_{metric}.png"
            drawn[name] = figures.wins_matrix(matrix, METRICS[metric])
            descriptions[name] = f"Pairwise wins in {METRICS[metric]}"
    paired = curves.dropna(subset="gain")
    if not paired.empty:
        title = METRICS[metrics_in(rounds)[0]]
        drawn[_GAIN_FILE] = figures.gains(paired, title, styles, unit)
        descriptions[_GAIN_FILE] = f"{title} above random"
    return [_Picture(name, descriptions[name], png) for name, png in figures.as_png(drawn).items()]


def _write_pictures(folder: Path, pictures: list[_Picture]) -> None:
    for name in _OPTIONAL_FILES:  # An earlier report may have had more.
        (folder / name).unlink(missing_ok=True)
    for picture in pictures:
        (folder / picture.file_name).write_bytes(picture.png)


def _write_csv(file: Path, table: pd.DataFrame) -> None:
    table = table.assign(version=VERSION).round(6)
    write_table(table.astype(object).where(table.notna(), None), file)


def _render(
    rounds: pd.DataFrame,
    summary: pd.DataFrame,
    pictures: list[_Picture],
    settings: ExperimentSettings,
    notes: list[str],
) -> str:
    """Return the page, with the pictures inside it."""
    curves: list[tuple[str, str]] = []
    matrices: list[tuple[str, str]] = []
    for picture in pictures:
        section = matrices if picture.file_name.startswith("pairwise") else curves
        section.append((picture.description, base64.b64encode(picture.png).decode()))

    model_of_dataset = dict(zip(rounds.dataset, rounds.model, strict=True))
    datasets = []
    for name, table in summary.groupby("dataset", sort=False):
        description = settings[dataset_part(name, model_of_dataset[name])]
        datasets.append((name, description, _results_table(table)))

    other_settings = [
        (part, ", ".join(f"{name}={value!r}" for name, value in values.items()))
        for part, values in settings.items()
        if not part.startswith("data set ")
    ]
    source = files("modal_bemps.experiments").joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        notes=notes, curves=curves, matrices=matrices, datasets=datasets, settings=other_settings
    )


def _results_table(summary: pd.DataFrame) -> pd.DataFrame:
    """Return one data set's summary as the page's cells, best mean first."""
    main = metrics_in(summary)[0]
    summary = summary.sort_values(f"mean_{main}", ascending=False, kind="stable")
    columns = {"Strategy": summary.method, "Seeds": summary.n_seeds}
    if summary.labels_to_match.notna().any():
        columns["Labels to match"] = _numbers(summary.labels_to_match, ",.0f", "not reached")
        columns["Mean points above random"] = _percentages(summary, "mean_gain", "+.1f")
    main_title = METRICS[main][0].lower() + METRICS[main][1:]
    columns[f"Mean {main_title} (%)"] = _percentages(summary, f"mean_{main}")
    for name in metrics_in(summary):
        if name in LOSSES:
            columns[METRICS[name]] = _numbers(summary[name], ".3f")
        else:
            columns[f"{METRICS[name]} (%)"] = _percentages(summary, name)
    columns["Seconds per fit"] = _numbers(summary.fit_seconds, ".2f")
    columns["Seconds per query"] = _numbers(summary.query_seconds, ".2f")
    return pd.DataFrame(columns)


def _percentages(summary: pd.DataFrame, column: str, form: str = ".1f") -> list[str]:
    """Return a column's means in percent, each with its interval if it has one."""
    means = _numbers(100 * summary[column], form)
    margins = 100 * summary[f"{column}_ci"]
    return [
        mean if math.isnan(margin) else f"{mean} ± {margin:.1f}"
        for mean, margin in zip(means, margins, strict=True)
    ]


def _numbers(values: pd.Series, form: str, missing: str = "n/a") -> list[str]:
    return [missing if math.isnan(value) else format(value, form) for value in values]
