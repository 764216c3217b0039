"""What the campaign's commands say about it."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from modal_bemps.campaign import summary
from modal_bemps.cli.terminal import one_line

if TYPE_CHECKING:
    import pandas as pd

    from modal_bemps.campaign.answers import Change, Report
    from modal_bemps.campaign.intake import Appended
    from modal_bemps.campaign.status import Status

_WIDTH, _N_POINTS, _N_IDS = 79, 6, 8


def classes(state: Status) -> str:
    """List the classes."""
    if not state.counts:
        return "Labels are numbers."
    return f"Classes: {', '.join(map(one_line, state.counts))}"


def nothing_left(state: Status) -> str:
    """Say why there is no row to label."""
    if state.n_pending:
        return " ".join(
            [f"Other people hold the {summary.rows(state.n_pending)} left.", *holds(state)]
        )
    return "Every row is labelled or skipped."


def holds(state: Status) -> list[str]:
    """Say who holds rows, and how to free them."""
    lines = [one_line(summary.hold(each)) for each in state.holds]
    return [*lines, "To free rows: modal-bemps release DIR --name NAME"] if lines else []


def change(changed: Change) -> str:
    """Say which label replaced which."""
    before, after = changed.before or "(skipped)", changed.after or "(skipped)"
    return one_line(f"Changed id {changed.id}: {before} -> {after}")


def added(report: Report) -> str:
    """Say what a sheet did, with every changed label."""
    summary = (
        f"Added: {report.labelled:,} labelled, {report.skipped:,} skipped, "
        f"{len(report.changed):,} changed, {report.unchanged:,} already known, "
        f"{report.blank:,} left blank."
    )
    return "\n".join([*map(change, report.changed), summary])


def appended(result: Appended) -> str:
    """Say which rows were new."""
    lines = [
        f"Appended {summary.rows(result.added)}, and took {result.labelled:,} of the file's labels."
    ]
    for ids, what in [
        (result.repeats, "Left out as repeats of rows that the campaign has"),
        (result.copies, "Appended, though another row has the same text"),
    ]:
        if ids:
            shown = ", ".join(map(one_line, ids[:_N_IDS])) + ", ..." * (len(ids) > _N_IDS)
            lines.append(f"{what}: {len(ids):,} (id {shown}).")
    return "\n".join(lines)


def found(table: pd.DataFrame) -> str:
    """List rows, one per line."""
    lines = (f"{row.id}  {' '.join(row.text.split())}" for row in table.itertuples())
    return "\n".join(one_line(line if len(line) <= 160 else f"{line[:157]}...") for line in lines)


def status(state: Status) -> str:
    """Say everything that is known about the campaign."""
    headline, method = summary.accuracy(state)
    parts = [
        [summary.progress(state), *_wrapped(summary.settings(state))],
        holds(state),
        [*_wrapped(headline), *_wrapped(method, "  ")],
        _classes(state),
        _titled(
            "Commonest confusions:",
            [f"{n:,}  {a} predicted as {b}" for a, b, n in state.confusions],
        ),
        _curve(state),
        _titled("Answers per person:", [f"{n:,}  {name}" for name, n in state.people.items()]),
        _wrapped(summary.agreement(state)),
        _wrapped(state.advice),
        [f"{purpose}: {command}" for purpose, command in summary.next_steps(state)],
    ]
    return "\n\n".join("\n".join(map(one_line, part)) for part in parts if part)


def _classes(state: Status) -> list[str]:
    if not state.counts:
        return []
    room = max(5, min(30, max(map(len, state.counts))))

    def line(name: str, n_labels: str, n_missed: str, score: str) -> str:
        missed = f"  {n_missed:>15}" if state.weak_classes else ""
        return f"  {name:<{room}}  {n_labels:>6}{missed}  {score}".rstrip()

    lines = [
        line(
            name,
            f"{state.counts[name]:,}",
            f"{state.weak_classes.get(name, 0):,.0f}",
            summary.score(state.scores.get(name)),
        )
        for name in summary.classes_in_order(state)
    ]
    title = _wrapped(f"Classes. {summary.on_classes(state)}")
    return [*title, line("Class", "Labels", "Expected misses", ""), *lines]


def _curve(state: Status) -> list[str]:
    sizes = list(state.curve)
    shown = sizes[:: -max(1, -(-len(sizes) // _N_POINTS))][::-1] if len(sizes) > 1 else []
    figures = ((n, state.curve[n]) for n in shown)
    lines = [f"{n:>5,} labels  {summary.figure(each.estimate, each.metric)}" for n, each in figures]
    return _titled("Learning curve, on new rows:", lines)


def _titled(title: str, lines: list[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent)
