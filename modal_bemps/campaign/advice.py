"""Whether more labels are still paying, in a sentence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from modal_bemps.stopping.changes import TOLERANCE, WINDOW

if TYPE_CHECKING:
    from modal_bemps.campaign.recall import Finding
    from modal_bemps.campaign.status import Status

_MIN_LABELS = 5
"""With fewer labels than this, a class is not learned, however stable the predictions are."""


def advice(status: Status, recent: tuple[int, float] | None) -> str:
    """``recent`` is a number of the last labels, and the share of predictions that they changed."""
    if status.finding:
        return _on_finding(status.finding)
    if status.n_labelled + status.n_skipped == status.n_rows:
        return "Every row is labelled or skipped."
    if recent is None:
        return f"Keep labelling. After about {WINDOW} labels, this says whether more still pay."
    n_labels, changed = recent
    evidence = f"the last {n_labels:,} labels changed {changed:.1%} of the predictions"
    is_slowing = changed < TOLERANCE or _has_levelled_off(status)
    if is_slowing and (scarce := [name for name, n in status.counts.items() if n < _MIN_LABELS]):
        return (
            f"Keep labelling: {evidence}, but there are under {_MIN_LABELS} labels of "
            f"{some_of(scarce)}. Search for such rows, or remove a class that doesn't occur."
        )
    if changed < TOLERANCE:
        rare = [name for name, score in status.scores.items() if score.is_too_rare]
        doubt = f" But the model may still miss rows of {some_of(rare)}." if rare else ""
        return f"More labels are no longer paying much: {evidence}.{doubt}"
    if is_slowing:
        return (
            f"More labels may no longer be paying: {evidence}, but the check rows show no gain "
            "since the labels were half as many."
        )
    return f"More labels are still paying: {evidence}."


def some_of(names: Sequence[str]) -> str:
    """Name the first few classes."""
    others = f" and {len(names) - 3} more" if len(names) > 4 else ""
    return ", ".join(names[:3] if others else names) + others


def _has_levelled_off(status: Status) -> bool:
    earlier = [figure for n, figure in status.curve.items() if WINDOW <= n <= status.n_labelled / 2]
    if not earlier or not status.accuracy:
        return False
    gain = status.accuracy.estimate - earlier[-1].estimate
    return gain >= 0 if status.accuracy.metric == "RMSE" else gain <= 0


def _on_finding(finding: Finding) -> str:
    found = f"{finding.n_found:,} of the {finding.n_read:,} rows read are {finding.name}"
    if finding.is_complete:
        return f"You can stop: {found}, which is 95% of all such rows with 95% confidence."
    return (
        f"Keep reading: {found}, and 95% recall is not yet certain enough (p = "
        f"{finding.p_value:.2f}, and it must fall under 0.05). The test is cautious."
    )
