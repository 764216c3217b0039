"""What the campaign's commands say about it."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from modal_bemps.cli.terminal import one_line
from modal_bemps.networks.model_files import DEFAULT_TEXT_MODEL

if TYPE_CHECKING:
    from modal_bemps.campaign.answers import Change, Report
    from modal_bemps.campaign.status import Status


def rows(count: int) -> str:
    """Return a number of rows in words."""
    return f"{count:,} row{'' if count == 1 else 's'}"


def progress(state: Status) -> str:
    """Say how far the campaign is."""
    return (
        f"{rows(state.n_rows)}: {state.n_labelled:,} labelled, {state.n_skipped:,} skipped, "
        f"{state.n_pending:,} pending."
    )


def classes(state: Status) -> str:
    """List the classes."""
    return f"Classes: {', '.join(map(one_line, state.counts))}"


def settings(state: Status) -> str:
    """Say how batches are chosen."""
    model = state.model or DEFAULT_TEXT_MODEL
    return f"Model: {model}. Strategy: {state.strategy}. Batch size: {state.batch_size}."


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


def status(state: Status) -> str:
    """Say everything that is known about the campaign."""
    digits = len(f"{max(state.counts.values()):,}")
    counts = [f"  {count:>{digits},}  {one_line(name)}" for name, count in state.counts.items()]
    parts = [[progress(state), settings(state)], ["Labels per class:", *counts]]
    return "\n\n".join(map("\n".join, [*parts, _accuracy(state), _changes(state)]))


def _accuracy(state: Status) -> list[str]:
    if (accuracy := state.accuracy) is None:
        return _note(
            "Estimated accuracy: none yet.",
            "It compares a trained model's predictions for a batch with the labels given "
            "afterwards, so it needs one such batch. Actively chosen rows will bias it.",
        )
    return _note(
        f"Estimated accuracy: {accuracy.estimate:.0%} "
        f"(95% interval {accuracy.low:.0%} to {accuracy.high:.0%}).",
        accuracy.method,
    )


def _changes(state: Status) -> list[str]:
    title = "Predictions changed between rounds:"
    if not state.changes:
        return _note(f"{title} not known yet.", "It needs two rounds with a trained model.")
    return _note(
        f"{title} {', '.join(f'{share:.1%}' for share in state.changes[-5:])} (latest last).",
        "This is measured on the same random rows each round. Once it has stopped falling for a "
        "few rounds, more labels change little: a hint to stop, not a proof.",
    )


def _note(headline: str, explanation: str) -> list[str]:
    return [headline, *textwrap.wrap(explanation, 79, initial_indent="  ", subsequent_indent="  ")]
