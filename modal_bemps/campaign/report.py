"""A campaign's status as one HTML page, with no script and no other file."""

import math
from pathlib import Path
from typing import NamedTuple

import jinja2

from modal_bemps.campaign import phrases, summary
from modal_bemps.campaign.figures import Accuracy
from modal_bemps.campaign.method import Method
from modal_bemps.campaign.status import Status
from modal_bemps.runtime.files import atomic_write
from modal_bemps.tables.writing import write_errors

_LEFT, _TOP, _RIGHT, _BOTTOM = 48, 12, 620, 222
"""The edges of the plot, within the SVG of templates/status.html."""


class Chart(NamedTuple):
    """A learning curve in the coordinates of its SVG."""

    line: str
    band: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def write_page(status: Status, method: Method, title: str, file: Path) -> None:
    """Write the page. Only an earlier report is replaced."""
    if file.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"Cannot write {file}: a campaign's report is one page, named *.html.")
    if file.exists() and file.stat().st_size and b'content="modal-bemps"' not in file.read_bytes():
        raise FileExistsError(f"{file} is not a campaign's report, and is left as it is.")
    loader = jinja2.PackageLoader("modal_bemps.campaign")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    template = templates.get_template("report.html")
    page = template.render(TEMPLATE_GLOBALS, status=status, method=method, title=title)
    with write_errors(file), atomic_write(file) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def chart_of(curve: dict[int, Accuracy]) -> Chart:
    """Lay out a curve of two or more points."""
    figures = list(curve.values())
    lowest = min(figure.low for figure in figures)
    highest = max(figure.high for figure in figures)
    xs = _ticks(0, max(curve), least_step=1)
    ys = _ticks(lowest, highest, least_step=1e-9)

    def x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / xs[-1], 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    line = [f"{x(n)},{y(figure.estimate)}" for n, figure in curve.items()]
    upper_edge = [f"{x(n)},{y(figure.high)}" for n, figure in curve.items()]
    lower_edge = [f"{x(n)},{y(figure.low)}" for n, figure in curve.items()]
    return Chart(
        line=" ".join(line),
        band=" ".join(upper_edge + lower_edge[::-1]),
        x_ticks=[(x(value), f"{value:,.0f}") for value in xs],
        y_ticks=[(y(value), summary.figure(value, figures[0].metric)) for value in ys],
    )


def _ticks(low: float, high: float, least_step: float) -> list[float]:
    """Return about five round values that span the range."""
    wanted = max((high - low) / 5, least_step)
    power = 10.0 ** math.floor(math.log10(wanted))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return [step * n for n in range(first, last + 1)]


TEMPLATE_GLOBALS = {"phrases": phrases, "summary": summary, "chart_of": chart_of}
"""What templates/status.html needs beside the status."""
