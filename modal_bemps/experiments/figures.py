"""The report's pictures. They are bare figures, so pyplot's state and back end stay untouched."""

import io
import itertools
import logging
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from textwrap import fill
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from modal_bemps.labels.metrics import LOSSES, METRICS
from modal_bemps.strategies.table import STRATEGIES

logger = logging.getLogger(__name__)

LineStyle: TypeAlias = dict[str, Any]

_REFERENCE: LineStyle = {"color": "#555555", "linestyle": (0, (8, 4)), "linewidth": 1}
_LONGEST_NAME = 40
_NO_GLYPH = "The figures' font lacks letters of some names. Set matplotlib's font.family."


def line_styles(strategies: Mapping[str, str]) -> dict[str, LineStyle]:
    """Return a style per method, given its strategy.

    The first method with one of our strategies gets that row's line in the table of strategies, so
    it looks the same in every report. The other methods get the lines that are left.
    """
    slot_of_strategy = {name: slot for slot, name in enumerate(STRATEGIES)}
    slots = {}
    for method, strategy in strategies.items():
        if strategy in slot_of_strategy:
            slots[method] = slot_of_strategy.pop(strategy)
    taken = set(slots.values())
    free = (slot for slot in itertools.count() if slot not in taken)
    return {
        method: _line_style(slots[method] if method in slots else next(free))
        for method in strategies
    }


def learning_curves(
    curves: pd.DataFrame,
    metric: str,
    styles: Mapping[str, LineStyle],
    all_labels: Mapping[str, float],
    unit: str,
) -> Figure:
    """Draw a panel per data set: means, their intervals, and the all-labels line."""
    panels = list(curves.groupby("dataset", sort=False))
    n_columns = 3 if len(panels) > 4 else min(2, len(panels))
    n_rows = math.ceil(len(panels) / n_columns)
    size = (5.5 * n_columns, 4.4 * n_rows + 0.8) if n_columns > 1 else (9, 6.2)
    figure = Figure(size, layout="constrained")
    title = METRICS[metric] if metric in LOSSES else f"{METRICS[metric]} (%)"
    for place, (dataset, table) in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, place)
        _draw_panel(axes, table, metric, styles, all_labels.get(dataset))
        axes.set(xlabel=unit, ylabel=title)
        axes.set_title(_short(dataset), parse_math=False)
    legend = dict(zip(_short_names(styles), styles.values(), strict=True))
    if all_labels:
        legend["all labels"] = _REFERENCE
    _draw_legend(figure, legend)
    return figure


def gains(curves: pd.DataFrame, title: str, styles: Mapping[str, LineStyle], unit: str) -> Figure:
    """Draw each method's lead over random in a panel of its own, where no band hides another."""
    panels = list(curves.groupby("dataset", sort=False))
    methods = [method for method in styles if method in set(curves.method)]
    size = (max(6, 1.45 * len(methods) + 1), 2.1 * len(panels) + 1.2)
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(len(panels), len(methods), sharex=True, sharey="row", squeeze=False)
    for row, (dataset, table) in zip(grid, panels, strict=True):
        for axes, method in zip(row, methods, strict=True):
            axes.axhline(0, color="black", linewidth=1)
            style = styles[method] | {"marker": "", "linestyle": "-"}
            _draw_curve(axes, table[table.method == method], "gain", style, 0.25)
        row[0].set_ylabel(fill(_short(dataset), 20), parse_math=False)
    for axes, name in zip(grid[0], _short_names(methods), strict=True):
        axes.set_title(fill(name, 14), parse_math=False)
    figure.suptitle(f"{title} above random with the same seed (points)")
    figure.supxlabel(unit, fontsize="medium")
    return figure


def wins_matrix(wins: pd.DataFrame, title: str) -> Figure:
    """Draw the pairwise matrix, with each row's total on its right."""
    n = len(wins)
    names = _short_names(wins.index)
    side = max(4.5, 0.55 * n + 1.5) + 0.07 * max(map(len, names))
    figure = Figure((side + 0.8, side), layout="constrained")
    axes = figure.add_subplot()
    values = wins.to_numpy()
    darkest = max(values.max(), 1)
    off_diagonal = np.ma.array(values, mask=np.eye(n, dtype=bool))
    axes.imshow(off_diagonal, cmap="Blues", vmin=0, vmax=darkest)
    for (row, column), value in np.ndenumerate(values):
        text = "" if row == column else f"{value:.2f}"
        axes.text(column, row, text, ha="center", va="center", color=_text_colour(value / darkest))
    for row, total in enumerate(values.sum(1)):
        axes.text(n, row, f"{total:.2f}", ha="center", va="center", fontweight="bold")
    axes.axvline(n - 0.5, color="black", linewidth=1)
    slant: dict[str, Any] = {"rotation": 45, "rotation_mode": "anchor", "ha": "right"}
    axes.set_xticks(range(n + 1), [*names, "total"], parse_math=False, **slant)
    axes.set_yticks(range(n), names, parse_math=False)
    axes.set(xlim=(-0.5, n + 0.5), title=f"{title}: the row beats the column")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def as_png(figures: Mapping[str, Figure]) -> dict[str, bytes]:
    """Return each figure as a PNG file's content."""
    pngs = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        for name, figure in figures.items():
            stream = io.BytesIO()
            figure.savefig(stream, format="png", dpi=130)
            pngs[name] = stream.getvalue()
    # matplotlib warns once per missing letter and figure.
    messages = {re.sub(r"^Glyph.*", _NO_GLYPH, str(warning.message)) for warning in caught}
    for message in messages:
        logger.warning("%s", message)
    return pngs


def _line_style(slot: int) -> LineStyle:
    rows = list(STRATEGIES.values())
    row = rows[slot % len(rows)]
    is_hollow = slot // 6 % 2 == 1
    return {
        "color": row.colour,
        "marker": row.marker,
        "linestyle": row.dashes,
        "linewidth": 1.5,
        "markersize": 9 if row.marker == "*" else 6,
        "markerfacecolor": "white" if is_hollow else "auto",
    }


def _draw_panel(
    axes: Axes,
    curves: pd.DataFrame,
    metric: str,
    styles: Mapping[str, LineStyle],
    all_labels: float | None,
) -> None:
    """Draw one data set's curves, the first method's on top."""
    opacity = min(0.15, 0.35 / len(styles))
    for place, method in reversed(list(enumerate(styles))):
        curve = curves[curves.method == method]
        _draw_curve(axes, curve, metric, styles[method], opacity, place / len(styles))
    shown = _scale(metric) * curves[metric]
    if all_labels is not None:
        level = _scale(metric) * all_labels
        axes.axhline(level, **_REFERENCE)
        shown = np.append(shown, level)
    # The lines set the scale: the first round's wide bands would squeeze them together.
    least_spare = 0.01 * max(shown) if metric in LOSSES else 1
    spare = max(least_spare, 0.08 * np.ptp(shown))
    axes.set_ylim(min(shown) - spare, max(shown) + spare)


def _draw_curve(
    axes: Axes,
    curve: pd.DataFrame,
    column: str,
    style: LineStyle,
    opacity: float,
    offset: float = 0,
) -> None:
    x = curve.labels
    mean = _scale(column) * curve[column]
    margin = _scale(column) * curve[f"{column}_ci"]
    axes.fill_between(x, mean - margin, mean + margin, color=style["color"], alpha=opacity, lw=0)
    step = max(1, len(curve) // 10)  # On long curves each method's markers start at another point.
    axes.plot(x, mean, markevery=(int(offset * step), step), **style)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_legend(figure: Figure, styles: Mapping[str, LineStyle]) -> None:
    letters_per_line = int(11 * figure.get_figwidth())
    letters_per_entry = max(map(len, styles)) + 10
    legend = figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        [""] * len(styles),  # Set below: matplotlib hides a label that starts with "_".
        loc="outside lower center",
        ncols=max(1, min(6, letters_per_line // letters_per_entry)),
        handlelength=4,
        frameon=False,
    )
    for text, name in zip(legend.get_texts(), styles, strict=True):
        text.set(text=name, parse_math=False)


def _text_colour(darkness: float) -> str:
    if darkness > 0.6:
        return "white"
    return "black" if darkness else "#767676"


def _scale(metric: str) -> int:
    return 1 if metric in LOSSES else 100


def _short_names(names: Iterable[str]) -> list[str]:
    """Shorten the names, unless two would then look alike."""
    short = list(map(_short, names))
    return short if len(set(short)) == len(short) else list(names)


def _short(name: str) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"
