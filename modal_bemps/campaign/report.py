"""A campaign's status as one HTML page, with no script and no other file."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from modal_bemps.campaign import summary
from modal_bemps.campaign.figures import Accuracy
from modal_bemps.campaign.status import Status
from modal_bemps.runtime.files import atomic_write
from modal_bemps.tables.writing import write_errors

LEFT, TOP, RIGHT, BOTTOM = 48, 12, 620, 222


class Chart(NamedTuple):
    """A learning curve in the coordinates of its SVG."""

    line: str
    band: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def write_page(status: Status, title: str, file: Path) -> None:
    """Write the page. Only an earlier report is replaced."""
    if file.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"Cannot write {file}: a campaign's report is one page, named *.html.")
    if file.exists() and file.stat().st_size and b'content="modal-bemps"' not in file.read_bytes():
        raise FileExistsError(f"{file} is not a campaign's report, and is left as it is.")
    loader = jinja2.PackageLoader("modal_bemps.campaign")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = templates.get_template("report.html").render(
        TEMPLATE_GLOBALS, status=status, title=title
    )
    with write_errors(file), atomic_write(file) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def chart_of(curve: dict[int, Accuracy]) -> Chart:
    """Lay out a curve of two or more points."""
    figures = list(curve.values())
    low, high = min(each.low for each in figures), max(each.high for each in figures)
    xs, ys = _ticks(0, max(curve), least_step=1), _ticks(low, high, least_step=1e-9)

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / xs[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    def points(name: str, order: Any = iter) -> str:
        return " ".join(f"{x(n)},{y(getattr(curve[n], name))}" for n in order(curve))

    return Chart(
        points("estimate"),
        f"{points('high')} {points('low', reversed)}",
        [(x(value), f"{value:,.0f}") for value in xs],
        [(y(value), summary.figure(value, figures[0].metric)) for value in ys],
    )


def _ticks(low: float, high: float, least_step: float) -> list[float]:
    """Return about five round values that span the range."""
    wanted = max((high - low) / 5, least_step)
    power = 10.0 ** math.floor(math.log10(wanted))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


TEMPLATE_GLOBALS = {"summary": summary, "chart_of": chart_of}
"""What templates/status.html needs beside the status."""
