"""What the commands print, and how: other people's text never acts on the terminal."""

from __future__ import annotations

import math
import re
import sys
import textwrap
from typing import TYPE_CHECKING, TextIO

from modal_bemps.campaign import phrases, summary

if TYPE_CHECKING:
    import pandas as pd

    from modal_bemps.campaign.answers import Change, Report
    from modal_bemps.campaign.intake import Appended
    from modal_bemps.campaign.shares import Shares
    from modal_bemps.campaign.status import Status

# Control characters, line separators, the marks that reverse text, and halves of characters.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PARAGRAPH_WIDTH = 79
_MAX_ROW_WIDTH = 160
_MAX_CURVE_POINTS = 6
_MAX_IDS = 8


def say(text: str, stream: TextIO | None = None) -> None:
    """Print a message, even where the terminal's encoding lacks some of its characters."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    printable = escape_controls(text).encode(encoding, "backslashreplace").decode(encoding)
    stream.write(f"{printable}\n")
    stream.flush()


def escape_controls(text: str) -> str:
    r"""Spell out every character that a terminal would act on, except line breaks.

    >>> print(escape_controls("\x1b[2J[bold]"))
    \x1b[2J[bold]
    """
    plain = text.replace("\r\n", "\n").replace("\t", " ")
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], plain)


def one_line(text: str) -> str:
    """Return an id or a name as it can stand within a line."""
    return escape_controls(text).replace("\n", "\\n")


def classes(status: Status) -> str:
    """List the classes."""
    if not status.counts:
        return "Labels are numbers."
    return f"Classes: {', '.join(map(one_line, status.counts))}"


def nothing_left(status: Status) -> str:
    """Say why there is no row to label."""
    if status.guarantee and status.guarantee.is_met:
        return status.advice
    if not status.n_pending:
        return "Every row is labelled or skipped."
    reason = f"Other people hold the {phrases.rows(status.n_pending)} left."
    return " ".join([reason, *holds(status)])


def holds(status: Status) -> list[str]:
    """Say who holds rows, and how to free them."""
    if not status.holds:
        return []
    lines = [one_line(summary.hold(hold)) for hold in status.holds]
    return [*lines, "To free rows: modal-bemps release DIR --name NAME"]


def changed_label(change: Change) -> str:
    """Say which label replaced which."""
    before = change.before or "(skipped)"
    after = change.after or "(skipped)"
    return one_line(f"Changed id {change.id}: {before} -> {after}")


def added(report: Report) -> str:
    """Say what a sheet did, with every changed label."""
    changes = [changed_label(change) for change in report.changed]
    totals = (
        f"Added: {report.labelled:,} labelled, {report.skipped:,} skipped, "
        f"{len(report.changed):,} changed, {report.unchanged:,} already known, "
        f"{report.blank:,} left blank."
    )
    return "\n".join([*changes, totals])


def appended(result: Appended) -> str:
    """Say which rows were new."""
    lines = [
        f"Appended {phrases.rows(result.added)}, and took {result.labelled:,} of the file's labels."
    ]
    if result.repeats:
        lines.append(f"Left out as repeats of rows that the campaign has: {_ids(result.repeats)}.")
    if result.copies:
        lines.append(f"Appended, though another row has the same text: {_ids(result.copies)}.")
    return "\n".join(lines)


def row_list(table: pd.DataFrame) -> str:
    """List rows by id and text, one per line."""
    lines = []
    for row in table.itertuples():
        line = f"{row.id}  {' '.join(row.text.split())}"
        if len(line) > _MAX_ROW_WIDTH:
            line = f"{line[: _MAX_ROW_WIDTH - 3]}..."
        lines.append(one_line(line))
    return "\n".join(lines)


def share_table(found: Shares) -> str:
    """List the shares with their intervals, under their groups if they have any."""
    table = found.table
    width = min(30, max(map(len, table["class"])))
    groups = table.iloc[:, 0] if found.by else [""] * len(table)
    lines = []
    previous = ""
    for group, name, line in zip(groups, table["class"], table.itertuples(), strict=True):
        if group != previous:
            lines.append(group)
            previous = group
        figure, interval = summary.share_ends(line, found.is_mean)
        lines.append(f"  {name:<{width}}  {figure:>6}  ({interval})")
    return "\n".join(map(one_line, lines))


def full_status(status: Status) -> str:
    """Say everything that is known about the campaign."""
    headline, method = summary.accuracy(status)
    is_done = status.guarantee and status.guarantee.is_met  # Then today's model is not the result.
    confusions = [f"{n:,}  {label} predicted as {guess}" for label, guess, n in status.confusions]
    people = [f"{n:,}  {name}" for name, n in status.people.items()]
    sections = [
        [summary.progress(status), *_wrapped(summary.settings(status))],
        holds(status),
        [] if is_done else [*_wrapped(headline), *_wrapped(method, indent="  ")],
        _weak_labels(status),
        _class_table(status),
        _titled("Commonest confusions:", confusions),
        _titled("Learning curve, on new rows:", _curve_points(status)),
        _titled("Answers per person:", people),
        _wrapped(summary.agreement(status)),
        _wrapped(status.advice),
        [f"{purpose}: {command}" for purpose, command in summary.next_steps(status)],
    ]
    paragraphs = ["\n".join(map(one_line, lines)) for lines in sections if lines]
    return "\n\n".join(paragraphs)


def _ids(ids: list[str]) -> str:
    """Count the ids, and name the first few."""
    shown = [one_line(id) for id in ids[:_MAX_IDS]]
    if len(ids) > _MAX_IDS:
        shown.append("...")
    return f"{len(ids):,} (id {', '.join(shown)})"


def _weak_labels(status: Status) -> list[str]:
    heading, columns = summary.weak_labels(status)
    lines = []
    for name, figure, remark in columns:
        lines += [f"{name}: {figure}", *_wrapped(remark, indent="  ")]
    return _titled(f"{heading}.", lines)


def _class_table(status: Status) -> list[str]:
    if not status.counts:
        return []
    longest_name = max(len(name) for name in ["Class", *status.counts])
    name_width = min(longest_name, 30)

    def table_row(name: str, n_labels: str, n_missed: str, score: str) -> str:
        missed = f"  {n_missed:>15}" if status.weak_classes else ""
        return f"  {name:<{name_width}}  {n_labels:>6}{missed}  {score}".rstrip()

    lines = _wrapped(f"Classes. {summary.on_classes(status)}")
    lines.append(table_row("Class", "Labels", "Expected misses", ""))
    for name in summary.classes_in_order(status):
        n_labels = f"{status.counts[name]:,}"
        n_missed = f"{status.weak_classes.get(name, 0):,.0f}"
        score = summary.score(status.scores.get(name))
        lines.append(table_row(name, n_labels, n_missed, score))
    return lines


def _curve_points(status: Status) -> list[str]:
    """List a few evenly spaced points of the learning curve, always with the latest."""
    points = list(status.curve.items())
    if len(points) < 2:
        return []
    step = math.ceil(len(points) / _MAX_CURVE_POINTS)
    first = (len(points) - 1) % step
    return [
        f"{n_labels:>5,} labels  {summary.figure(accuracy.estimate, accuracy.metric)}"
        for n_labels, accuracy in points[first::step]
    ]


def _titled(title: str, lines: list[str]) -> list[str]:
    if not lines:
        return []
    return [title, *(f"  {line}" for line in lines)]


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _PARAGRAPH_WIDTH, initial_indent=indent, subsequent_indent=indent)
