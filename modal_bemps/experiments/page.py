"""The report as one HTML page, with its pictures inside and no script."""

import base64
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2
import pandas as pd

from modal_bemps.experiments.store import Settings
from modal_bemps.targets.metrics import LOSSES, METRICS, metrics_in


def render(
    pictures: Mapping[str, tuple[str, bytes]],
    summary: pd.DataFrame,
    settings: Settings,
    datasets: Settings,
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
