"""The report as one HTML page, with its pictures inside and no script."""

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd

from modal_bemps.experiments.store import Settings
from modal_bemps.targets.metrics import METRICS, metrics_in

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Active learning experiment</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem;
       color: #1a1a1a; background: white; overflow-wrap: break-word }
img { max-width: 100% }
img.matrix { width: 35rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #ddd; text-align: left }
.numbers :is(th, td) + :is(th, td) { text-align: right }
.numbers td + td { white-space: nowrap }
</style></head><body>
<h1>Active learning experiment</h1>"""

_CURVES = (
    "Means over seeds, with 95% t intervals where there are at least two. The all-labels line is "
    "one fit on the whole pool. A fixed validation set counts among the labels."
)
_MATRICES = (
    "After each batch on each data set, a two-sided paired t-test over seeds compares two "
    "strategies. Where p < 0.05, the winner's row gains 1 / batches in the loser's column, so a "
    "data set adds at most 1 to a cell. Row totals rank the strategies. This is the procedure of "
    "Ash et al. (2020); it does not correct for the number of tests."
)
_TABLES = (
    "Best mean first. Means are over the rounds after the start, the other metrics are "
    "of the last round, and ± is the 95% interval over seeds. Seconds are medians over the rounds. "
    "Labels to match: where the mean "
    "curve, interpolated between rounds, first reaches random's final value."
)


def render(
    pictures: Mapping[str, tuple[str, bytes]],
    summary: pd.DataFrame,
    settings: Settings,
    notes: Sequence[str],
) -> str:
    """Return the page. ``pictures`` holds a description and a PNG for each file name."""
    images: dict[bool, list[str]] = {False: [], True: []}
    for name, (description, png) in pictures.items():
        is_matrix = name.startswith("pairwise")
        images[is_matrix].append(
            f'<img class="{"matrix" if is_matrix else "curves"}" alt="{escape(description)}" '
            f'src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        )
    parts = [_HEAD, *(_tag("p", f"Note: {note}") for note in notes)]
    parts += [_tag("h2", "Learning curves"), _tag("p", _CURVES), *images[False]]
    if images[True]:
        parts += [_tag("h2", "Pairwise comparison"), _tag("p", _MATRICES), *images[True]]
    parts += [_tag("h2", "Results by data set"), _tag("p", _TABLES)]
    for name, table in summary.groupby("dataset", sort=False):
        parts += [_tag("h3", name), _tag("p", _about(name, settings)), _results(table)]
    used = [
        (part, ", ".join(f"{name}={value!r}" for name, value in values.items()))
        for part, values in settings.items()
        if not part.startswith("data set ")
    ]
    parts += [_tag("h2", "Settings"), _table(["Part", "Values"], used, "settings")]
    return "\n".join([*parts, "</body></html>\n"])


def _about(name: str, settings: Settings) -> str:
    data = settings[f"data set {name}"]
    credit = f" Data and labels: {data['credit']}." if "credit" in data else ""
    return (
        f"{data['pool_size']:,} pool rows, {data['test_size']:,} test rows, "
        f"{len(data['classes'])} classes.{credit}"
    )


def _results(table: pd.DataFrame) -> str:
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
        if name == "accuracy" or "f1" in name:
            columns[f"{title} (%)"] = percent(name)
        else:
            columns[title] = [_number(value, ".3f") for value in table[name]]
    columns["Seconds per fit"] = [_number(value, ".2f") for value in table.fit_seconds]
    columns["Seconds per query"] = [_number(value, ".2f") for value in table.query_seconds]
    return _table(columns, zip(*columns.values(), strict=True), "numbers")


def _number(value: float, form: str, missing: str = "n/a") -> str:
    return missing if math.isnan(value) else format(value, form)


def _table(header: Iterable[str], rows: Iterable[Iterable[Any]], kind: str) -> str:
    lines = ["".join(_tag("th", cell) for cell in header)]
    lines += ["".join(_tag("td", cell) for cell in row) for row in rows]
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div><table class="{kind}">\n{body}\n</table></div>'


def _tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"
