"""A status in words, for the terminal and for pages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from modal_bemps.networks.model_files import DEFAULT_TEXT_MODEL

if TYPE_CHECKING:
    from modal_bemps.campaign.estimates import ClassScore
    from modal_bemps.campaign.status import Status
    from modal_bemps.campaign.store.offers import Hold


def rows(count: int) -> str:
    """Return a number of rows in words."""
    return f"{count:,} row{'' if count == 1 else 's'}"


def progress(status: Status) -> str:
    """Say how far the campaign is."""
    return (
        f"{rows(status.n_rows)}: {status.n_labelled:,} labelled, {status.n_skipped:,} skipped, "
        f"{status.n_pending:,} pending."
    )


def settings(status: Status) -> str:
    """Say how batches are chosen."""
    model = "few-shot" + (f", on {status.model}" if status.model else "")
    if status.fine_tune:
        model = f"{status.model or DEFAULT_TEXT_MODEL}, fine-tuned"
    strategy = f"the likeliest rows of {status.finding.name}" if status.finding else status.strategy
    return f"Model: {model}. Strategy: {strategy}. Batch size: {status.batch_size}."


def figure(value: float, metric: str) -> str:
    """Return an error as a number, and anything else in percent."""
    return f"{value:.3g}" if metric == "RMSE" else f"{value:.0%}"


def accuracy(status: Status) -> tuple[str, str]:
    """Return the estimate with its interval, and how it was made."""
    if (found := status.accuracy) is None:
        why = (
            "It needs labels on check rows, which are chosen at random and mixed into batches, "
            "and a round that has predicted them."
        )
        if status.finding:
            why = "There are no check rows while a class is being found."
        return f"Estimated {'accuracy' if status.counts else 'error'}: none yet.", why
    estimate, low, high = (figure(x, found.metric) for x in (found.estimate, found.low, found.high))
    return f"Estimated {found.metric}: {estimate} (95% interval {low} to {high}).", found.method


def score(of_class: ClassScore) -> str:
    """Say how well one class is predicted."""
    if not of_class.n_true:
        return "too rare to judge: no check row has it"
    if of_class.recall is None:
        return f"too rare to judge: {of_class.n_hits} of {of_class.n_true} check rows found"
    precision = (
        "never predicted" if of_class.precision is None else f"precision {of_class.precision:.0%}"
    )
    return f"{precision}, recall {of_class.recall:.0%} of {of_class.n_true} check rows"


def agreement(status: Status) -> str:
    """Say how often two people gave a row the same label."""
    if (found := status.agreement) is None:
        return ""
    kappa = "" if found.kappa is None else f" Cohen's kappa is {found.kappa:.2f}."
    left = f" Still disputed: {rows(status.n_disputed)}." if status.n_disputed else ""
    return f"Two people agree on {found.n_agreed:,} of {rows(found.n_rows)}.{kappa}{left}"


def hold(held: Hold) -> str:
    """Say who holds rows, and until when in local time."""
    who = held.person or "Somebody with no name"
    return f"{who} holds {rows(held.n_rows)} until {held.until.astimezone():%a %d %b, %H:%M}."
