"""From an experiment's folder to its report: one HTML page, its figures and their numbers."""

import base64
import io
import logging
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import pandas as pd

from modal_bemps.committees import VALIDATIONS
from modal_bemps.experiments import comparison
from modal_bemps.experiments.folder import (
    ALL_LABELS,
    VERSION,
    ExperimentFolder,
    ExperimentSettings,
    Run,
    dataset_part,
    read_results,
)
from modal_bemps.labels.metrics import LOSSES, METRICS, metrics_in
from modal_bemps.strategies.table import STRATEGIES
from modal_bemps.tables.writing import write_table

logger = logging.getLogger(__name__)


def render(
    pictures: Mapping[str, tuple[str, bytes]],
    summary: pd.DataFrame,
    settings: ExperimentSettings,
    datasets: ExperimentSettings,
    notes: Sequence[str],
) -> str:
    """Return the page. ``pictures`` holds a description and a PNG for each file name."""
    curves: list[tuple[str, str]] = []
    matrices: list[tuple[str, str]] = []
    for name, (description, png) in pictures.items():
        group = matrices if name.startswith("pairwise") else curves
        group.append((description, base64.b64encode(png).decode()))
    source = files("modal_bemps.experiments").joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        notes=notes,
        curves=curves,
        matrices=matrices,
        datasets=[
            (name, datasets[name], _results(table))
            for name, table in summary.groupby("dataset", sort=False)
        ],
        settings=[
            (part, ", ".join(f"{name}={value!r}" for name, value in values.items()))
            for part, values in settings.items()
            if not part.startswith("data set ")
        ],
    )


def _results(table: pd.DataFrame) -> pd.DataFrame:
    main = metrics_in(table)[0]
    table = table.sort_values(f"mean_{main}", ascending=False, kind="stable")

    def percent(name: str, sign: str = "") -> list[str]:
        return [
            _number(100 * mean, f"{sign}.1f") + ("" if math.isnan(ci) else f" ± {100 * ci:.1f}")
            for mean, ci in zip(table[name], table[f"{name}_ci"], strict=True)
        ]

    columns = {"Strategy": table.method, "Seeds": table.n_seeds}
    if table.labels_to_match.notna().any():
        columns["Labels to match"] = [
            _number(labels, ",.0f", "not reached") for labels in table.labels_to_match
        ]
        columns["Mean points above random"] = percent("mean_gain", "+")
    columns[f"Mean {METRICS[main][0].lower()}{METRICS[main][1:]} (%)"] = percent(f"mean_{main}")
    for name in metrics_in(table):
        title = METRICS[name]
        if name not in LOSSES:
            columns[f"{title} (%)"] = percent(name)
        else:
            columns[title] = [_number(value, ".3f") for value in table[name]]
    columns["Seconds per fit"] = [_number(value, ".2f") for value in table.fit_seconds]
    columns["Seconds per query"] = [_number(value, ".2f") for value in table.query_seconds]
    return pd.DataFrame(columns)


def _number(value: float, form: str, missing: str = "n/a") -> str:
    return missing if math.isnan(value) else format(value, form)


if TYPE_CHECKING:
    from matplotlib.figure import Figure


_COMPARED = ("entity_f1", "accuracy", "f1_weighted", "f1_micro", "f1_macro", "correlation", "rmse")
_NO_GLYPH = "The figures' font lacks letters of some names. Set matplotlib's font.family."
_OPTIONAL = ("gain_over_random.png", *(f"pairwise_{metric}.png" for metric in _COMPARED))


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
    store, results = ExperimentFolder(folder), read_results(folder)
    settings = store.settings()
    results = _chosen(results.assign(model=results.get("model", "")), model=models)
    results = _of_one_kind(_chosen(results, dataset=datasets))
    main = metrics_in(results)[0]
    whole_pool = results[results.strategy == ALL_LABELS].sort_values(main, na_position="first")
    whole_pool = whole_pool.drop_duplicates("dataset", keep="last").set_index("dataset")
    rounds = results[results.strategy != ALL_LABELS]
    rounds = _chosen(rounds, strategy=strategies, validation=validations)
    rounds, notes = _comparable(_with_methods(rounds), settings["protocol"]["n_rounds"])
    if results.model.nunique() > 1 and len(whole_pool):
        notes.append("The all-labels line is the best model's.")
    if rounds.get("entity_f1", pd.Series()).hasnans:  # Some data set has no entity tags.
        rounds = rounds.drop(columns="entity_f1")
    unit = "Labels"
    if any("pool_words" in part for part in settings.values()):
        rounds, unit = comparison.at_equal_words(rounds), "Words labelled"
        notes.append(
            "A label is one word's tag. Runs are compared at equal numbers of words, read off "
            "between their rounds, up to the fewest words that any run ended with."
        )
    baseline = next(iter(rounds.method[rounds.strategy == "random"]), None)
    if baseline is None:
        notes.append("Without the strategy 'random' there is no count of labels to match it.")
    elif baseline != "random":
        notes.append(f"Gains and labels to match are measured against {baseline!r}.")
    if rounds.n_extra_labels.any():
        notes.append("Gains and wins compare equal rounds, so a fixed set's labels are free there.")
    rounds = comparison.with_gain(rounds, baseline)
    curves, summary = comparison.mean_curves(rounds), comparison.summarise(rounds, baseline)
    compared = [metric for metric in _COMPARED if metric in rounds][:2]
    wins = {metric: comparison.pairwise_wins(rounds, metric) for metric in compared}

    pictures = _as_png(_figures(rounds, curves, wins, whole_pool, unit))
    label_kind = store.path / "report" if output is None else Path(output).expanduser()
    label_kind.mkdir(parents=True, exist_ok=True)
    for name in set(_OPTIONAL) - set(pictures):  # Remove an earlier report's figures.
        (label_kind / name).unlink(missing_ok=True)
    for name, (_, content) in pictures.items():
        (label_kind / name).write_bytes(content)
    pairs = pd.DataFrame({metric: matrix.stack() for metric, matrix in wins.items()})
    _write_csv(label_kind / "pairwise.csv", pairs.rename_axis(["winner", "loser"]).reset_index())
    _write_csv(label_kind / "curves.csv", curves)
    _write_csv(label_kind / "summary.csv", summary)
    pairs_run = zip(rounds.dataset, rounds.model, strict=True)
    described = {name: settings[dataset_part(name, model)] for name, model in pairs_run}
    html = render(pictures, summary, settings, described, notes)
    (label_kind / "report.html").write_text(html, encoding="utf-8", errors="replace")
    return label_kind / "report.html"


def _chosen(rounds: pd.DataFrame, **choices: Iterable[str] | None) -> pd.DataFrame:
    for column, names in choices.items():
        if names is not None:
            wanted, present = [names] if isinstance(names, str) else list(names), rounds[column]
            if missing := [name for name in wanted if name not in set(present)]:
                raise ValueError(
                    f"No chosen run has the {column} {missing[0]!r}: "
                    f"there are {sorted(set(present))}."
                )
            rounds = rounds[present.isin(wanted)]
    if rounds.empty:
        raise ValueError("There is nothing to report: no strategy's run is chosen.")
    return rounds


def _of_one_kind(results: pd.DataFrame) -> pd.DataFrame:
    """Drop the metrics that only other data sets have."""
    results = results.drop(
        columns=[name for name in metrics_in(results) if results[name].isna().all()]
    )
    if sum(name in results for name in ("accuracy", "f1_micro", "rmse")) > 1:
        raise ValueError(
            "The data sets have different kinds of label, and so different metrics. Report one "
            "kind at a time, with datasets= or --datasets."
        )
    return results


def _with_methods(rounds: pd.DataFrame) -> pd.DataFrame:
    """Name each curve, by its model if that has a name, and its set-up where that matters."""
    several = rounds.groupby("model").validation.nunique().max() > 1
    # A fixed set of sentences has other words with every seed.
    extra = rounds.groupby(["dataset", "validation"]).n_extra_labels.transform("mean")
    rounds = rounds.assign(n_extra_labels=extra.round().astype(int))

    def method(model: str, strategy: str, validation: str, n_extra: int) -> str:
        name = f"{model}, {strategy}" if model else strategy
        if n_extra:
            return f"{name}, {validation} (+{n_extra} labels)"
        return f"{name}, {validation}" if several else name

    def rank(column: pd.Series) -> pd.Series:
        known = list(STRATEGIES) if column.name == "strategy" else VALIDATIONS
        return column.map({name: place for place, name in enumerate(known)})

    rounds = rounds.sort_values(["strategy", "validation"], key=rank, kind="stable")
    rounds = rounds.sort_values("model", kind="stable")
    names = map(method, rounds.model, rounds.strategy, rounds.validation, rounds.n_extra_labels)
    return rounds.assign(method=list(names)).sort_values("dataset", kind="stable")


def _comparable(rounds: pd.DataFrame, n_rounds: int) -> tuple[pd.DataFrame, list[str]]:
    """End each data set's curves at one round: a curve must not change its seeds along the way."""
    notes = []
    reached = rounds.groupby(list(Run._fields))["round"].transform("max")
    # The round that keeps most results, of the runs that have got that far.
    kept = (rounds["round"] + 1) * rounds.groupby(["dataset", "round"]).seed.transform("size")
    best = rounds["round"].where(kept == kept.groupby(rounds.dataset).transform("max"))
    end = best.groupby(rounds.dataset).transform("max")
    if n_behind := ((reached < end) & (rounds["round"] == 0)).sum():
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


def _figures(
    rounds: pd.DataFrame,
    curves: pd.DataFrame,
    wins: dict[str, pd.DataFrame],
    whole_pool: pd.DataFrame,
    unit: str,
) -> Iterator[tuple[str, str, "Figure"]]:
    from modal_bemps.experiments import figures  # Running an experiment needs no matplotlib.

    styles = figures.line_styles(dict(zip(rounds.method, rounds.strategy, strict=True)))
    for metric in wins:
        title = METRICS[metric]
        lines = whole_pool[metric][whole_pool.index.isin(curves.dataset)].to_dict()
        axis = title if metric in LOSSES else f"{title} (%)"
        figure = figures.learning_curves(curves, metric, axis, styles, lines, unit)
        yield f"curves_{metric}.png", f"{title} against labels", figure
        if len(styles) > 1:
            figure = figures.wins_matrix(wins[metric], title)
            yield f"pairwise_{metric}.png", f"Pairwise wins in {title}", figure
    if not (paired := curves.dropna(subset="gain")).empty:
        title = METRICS[metrics_in(rounds)[0]]
        figure = figures.gains(paired, title, styles, unit)
        yield "gain_over_random.png", f"{title} above random", figure


def _as_png(figures: Iterable[tuple[str, str, "Figure"]]) -> dict[str, tuple[str, bytes]]:
    pictures = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        for name, description, figure in figures:
            png = io.BytesIO()
            figure.savefig(png, format="png", dpi=130)
            pictures[name] = description, png.getvalue()
    # matplotlib warns once per missing letter and figure.
    for message in {re.sub(r"^Glyph.*", _NO_GLYPH, str(each.message)) for each in caught}:
        logger.warning("%s", message)
    return pictures


def _write_csv(file: Path, table: pd.DataFrame) -> None:
    table = table.assign(version=VERSION).round(6)
    write_table(table.astype(object).where(table.notna(), None), file)
