"""The report's pictures. They are bare figures, so pyplot's state and back end stay untouched."""

import math
from collections.abc import Iterable, Mapping
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from modal_bemps.labels.metrics import LOSSES
from modal_bemps.strategies.table import STRATEGIES

Style = dict[str, Any]

# Colour-blind readers can't tell twelve colours apart, so each line also has its own marker,
# filled or hollow, and similar colours have different dashes.
_COLOURS = (
    *("#f0409a", "#d02000", "#3f90da", "#000000", "#ffa90e", "#6a1bb0"),
    *("#909090", "#7b4a12", "#00d0c0", "#117733", "#a6d000", "#e0b0ff"),
)
_MARKERS = "posX^DvP<*h>"
_DASHES = ("-", "-", "-", "-", "--", "--", "-.", ":", ":", "-.", "--", (0, (6, 1, 1, 1, 1, 1)))
_REFERENCE: Style = {"color": "#555555", "linestyle": (0, (8, 4)), "linewidth": 1}
_LONGEST_NAME = 40


def line_styles(strategies: Mapping[str, str]) -> dict[str, Style]:
    """Return a style per method, given its strategy. Ours look the same in every report."""
    slots: dict[str, int] = {}
    for method, strategy in strategies.items():
        if strategy in STRATEGIES and list(STRATEGIES).index(strategy) not in slots.values():
            slots[method] = list(STRATEGIES).index(strategy)
    free = (slot for slot in range(2 * len(strategies)) if slot not in slots.values())
    chosen = {method: slots[method] if method in slots else next(free) for method in strategies}
    return {
        method: {
            "color": _COLOURS[slot % len(_COLOURS)],
            "marker": _MARKERS[slot % len(_MARKERS)],
            "linestyle": _DASHES[slot % len(_DASHES)],
            "linewidth": 1.5,
            "markersize": 9 if _MARKERS[slot % len(_MARKERS)] == "*" else 6,
            "markerfacecolor": "white" if slot // 6 % 2 else "auto",
        }
        for method, slot in chosen.items()
    }


def learning_curves(
    curves: pd.DataFrame,
    column: str,
    title: str,
    styles: Mapping[str, Style],
    all_labels: Mapping[str, float],
    unit: str,
) -> Figure:
    """Draw a panel per data set: means, their intervals, and the all-labels line."""
    panels, scale = list(curves.groupby("dataset", sort=False)), _scale(column)
    lines = (Line2D([], [], **style) for style in styles.values())
    handles = dict(zip(_short_names(styles), lines, strict=True))
    if all_labels:
        handles["all labels"] = Line2D([], [], **_REFERENCE)
    n_columns = 3 if len(panels) > 4 else min(2, len(panels))
    n_rows = math.ceil(len(panels) / n_columns)
    size = (5.5 * n_columns, 4.4 * n_rows + 0.8) if n_columns > 1 else (9, 6.2)
    figure = Figure(size, layout="constrained")
    for place, (dataset, table) in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, place)
        shown = scale * table[column]
        for offset, (method, style) in reversed(list(enumerate(styles.items()))):  # First on top.
            curve, opacity = table[table.method == method], min(0.15, 0.35 / len(styles))
            _draw_curve(axes, curve, column, style, opacity, offset / len(styles))
        if dataset in all_labels:
            shown = np.append(shown, scale * all_labels[dataset])
            axes.axhline(shown[-1], **_REFERENCE)
        # The lines set the scale: the first round's wide bands would squeeze them together.
        spare = max(1 if scale > 1 else 0.01 * max(shown), 0.08 * np.ptp(shown))
        axes.set(ylim=(min(shown) - spare, max(shown) + spare), xlabel=unit, ylabel=title)
        axes.set_title(_short(dataset), parse_math=False)
    legend = figure.legend(
        handles.values(),
        [""] * len(handles),  # Set below: matplotlib hides a label that starts with "_".
        loc="outside lower center",
        ncols=max(1, min(6, int(11 * size[0]) // (max(map(len, handles)) + 10))),
        handlelength=4,
        frameon=False,
    )
    for text, name in zip(legend.get_texts(), handles, strict=True):
        text.set(text=name, parse_math=False)
    return figure


def gains(curves: pd.DataFrame, title: str, styles: Mapping[str, Style], unit: str) -> Figure:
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
    n, names = len(wins), _short_names(wins.index)
    side = max(4.5, 0.55 * n + 1.5) + 0.07 * max(map(len, names))
    figure = Figure((side + 0.8, side), layout="constrained")
    axes, values = figure.add_subplot(), wins.to_numpy()
    darkest = max(values.max(), 1)
    axes.imshow(np.ma.array(values, mask=np.eye(n, dtype=bool)), cmap="Blues", vmin=0, vmax=darkest)
    for (row, column), value in np.ndenumerate(values):
        colour = "white" if value > 0.6 * darkest else "black" if value else "#767676"
        text = "" if row == column else f"{value:.2f}"
        axes.text(column, row, text, ha="center", va="center", color=colour)
    for row, total in enumerate(values.sum(1)):
        axes.text(n, row, f"{total:.2f}", ha="center", va="center", fontweight="bold")
    axes.axvline(n - 0.5, color="black", linewidth=1)
    slant: Style = {"rotation": 45, "rotation_mode": "anchor", "ha": "right"}
    axes.set_xticks(range(n + 1), [*names, "total"], parse_math=False, **slant)
    axes.set_yticks(range(n), names, parse_math=False)
    axes.set(xlim=(-0.5, n + 0.5), title=f"{title}: the row beats the column")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def _draw_curve(
    axes: Axes, curve: pd.DataFrame, column: str, style: Style, opacity: float, offset: float = 0
) -> None:
    x, mean, margin = (
        curve.labels,
        *(_scale(column) * curve[name] for name in (column, f"{column}_ci")),
    )
    axes.fill_between(x, mean - margin, mean + margin, color=style["color"], alpha=opacity, lw=0)
    step = max(1, len(curve) // 10)  # On long curves each method's markers start at another point.
    axes.plot(x, mean, markevery=(int(offset * step), step), **style)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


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
