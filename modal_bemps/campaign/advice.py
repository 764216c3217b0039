"""Whether more labels are still paying, and what else is worth doing, in a sentence or two."""

from __future__ import annotations

from typing import TYPE_CHECKING

from modal_bemps.campaign.summary import rows, some_of
from modal_bemps.labels.metrics import TOLERANCE, WINDOW

if TYPE_CHECKING:
    from modal_bemps.campaign.recall import Finding
    from modal_bemps.campaign.status import Status

_MIN_LABELS = 5
"""With fewer labels than this, a class is not learned, however stable the predictions are."""
_MIN_CHECKS_FOR_A_TREND = 40


def advice(status: Status) -> str:
    """Say whether to go on."""
    if status.finding:
        return on_finding(status.finding)
    if status.lacks_a_class:
        return (
            f"{rows(status.n_skipped)} were skipped, and the model will give rows like them a "
            f'wrong class. If they fit no class, label them all as "other". {_on_labels(status)}'
        )
    return _on_labels(status)


def on_finding(finding: Finding) -> str:
    """Say whether to stop reading, and if not, why."""
    found = f"{finding.n_found:,} of the {rows(finding.n_read)} read are {finding.name}"
    if finding.is_complete:
        return f"You can stop: {found}, which is 95% of all such rows with 95% confidence."
    holders = f" ({some_of(finding.holders)})" if finding.holders else ""
    counts = {
        "appended or opened again": len(finding.unranked),
        f"handed out and not answered{holders}": finding.n_passed_over,
        "skipped": finding.n_skipped,
    }
    unseen = " and ".join(f"the {rows(n)} {how}" for how, n in counts.items() if n)
    if finding.is_nearly_complete:
        return (
            f"Keep reading: {found}, but more may be among {unseen}. Only those are left to read."
        )
    if not finding.n_ranked:
        return (
            f"Keep reading: {found}. When to stop is judged on rows that were ranked for this "
            "class among all of today's rows, and none of those has been read yet."
        )
    also = f" More may also be among {unseen}." if unseen else ""
    return (
        f"Keep reading: {found}, and it is not yet certain enough that those are 95% of them. "
        f"That takes a long run of rows with none.{also}"
    )


def _on_labels(status: Status) -> str:
    if not status.n_open:
        return "Every row is labelled or skipped."
    if status.outdated_by:
        return "Keep labelling. The next round judges the model as it is now."
    if status.lacks_check_rows and status.check_share:
        return (
            f"Keep labelling. It takes {status.n_checks_needed} more check rows to judge the model."
        )
    if status.recent_change is None:
        return (
            f"Keep labelling. It takes up to {WINDOW} more labels to tell whether they still help."
        )
    return _on_progress(status, *status.recent_change)


def _on_progress(status: Status, n_labels: int, changed: float) -> str:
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


def _has_levelled_off(status: Status) -> bool:
    earlier = [figure for n, figure in status.curve.items() if WINDOW <= n <= status.n_labelled / 2]
    now = status.new_row_accuracy
    if not (earlier and now) or now.n_rows < _MIN_CHECKS_FOR_A_TREND or now.is_vague:
        return False
    gain = now.estimate - earlier[-1].estimate
    return gain >= 0 if now.metric == "RMSE" else gain <= 0
