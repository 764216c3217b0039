"""A status in words, for the terminal and for pages. Its imports are light, for --help."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from modal_bemps.campaign.phrases import first_few, percent, rows

if TYPE_CHECKING:
    from modal_bemps.campaign.figures import Accuracy
    from modal_bemps.campaign.shares import Shares
    from modal_bemps.campaign.status import Status
    from modal_bemps.campaign.store import Hold
    from modal_bemps.campaign.threshold import Threshold
    from modal_bemps.labels.estimates import ClassScore


def progress(status: Status) -> str:
    """Say how far the campaign is."""
    total = rows(status.n_rows)
    if status.n_documents:
        total = f"{rows(status.n_rows, 'passage')} of {rows(status.n_documents, 'document')}"
    return (
        f"{total}: {status.n_labelled:,} labelled, {status.n_skipped:,} skipped, "
        f"{status.n_open:,} open."
    )


def settings(status: Status) -> str:
    """Say how batches are chosen."""
    if status.finding:
        chosen = f"that are likeliest to be {status.finding.name}"
    elif status.guarantee:
        chosen = f"that lead soonest to {percent(status.guarantee.target)} right labels"
    elif status.strategy == status.engine.default_strategy:
        chosen = "that should teach it most"
    else:
        chosen = f"chosen by the strategy {status.strategy}"
    model = status.engine.describe()
    sentences = f"Model: {model}.", columns(status), f"Each batch has {rows(status.batch_size)}"
    return f"{' '.join(filter(None, sentences))} {chosen}."


def columns(status: Status) -> str:
    """Say which columns the model reads beside the text, if any."""
    roles = {"Weak labels": status.weak_labels, "Features": status.feature_columns}
    return " ".join(f"{role}: {', '.join(names)}." for role, names in roles.items() if names)


def weak_labels(status: Status) -> tuple[str, list[tuple[str, str, str]]]:
    """Return a heading, and a name, a figure and a remark for each column and for the model."""
    judged = [found for found in status.weak_labels.values() if found]
    metric = f": {judged[0].metric} on the whole file's check rows" if judged else ""
    lines = [
        (name, _with_interval(found), found.method)
        if found
        else (name, "no guess on a check row yet", "")
        for name, found in status.weak_labels.items()
    ]
    model = status.new_row_accuracy
    if judged and model:
        remark = f"With {model.n_labels:,} labels, and the weak labels."
        lines.append(("Our model", _with_interval(model), remark))
    return f"Weak labels{metric}", lines


def threshold(found: Threshold) -> str:
    """Say which predictions can be acted on, or what it takes to know."""
    right = f"right at least {percent(found.min_accuracy)} of the time"
    checks = rows(found.n_checks, "check row")
    if found.n_more == 0:
        return (
            f"Predictions with a confidence of {found.confidence:.4f} or more are accepted: about "
            f"{found.share:.0%} of rows like the campaign's. With 95% confidence, as a group they "
            f"are {right}. That comes from {checks}."
        )
    cause = f"No prediction is accepted: {checks} can't show that any are {right}."
    if found.n_more is None:
        return (
            f"{cause} The model's surest ones are wrong too often for this file's open rows to "
            "show it either. Label or append more rows, or ask for less."
        )
    return f"{cause} It takes about {found.n_more:,} more."


def shares(found: Shares) -> str:
    """Say what the shares rest on, and how to narrow their intervals."""
    from modal_bemps.labels.estimates import MIN_CHECKS

    if not found.n_to_halve:
        return "Every row is labelled or skipped, so these figures are exact."
    sentences = [f"The 95% intervals come from {rows(found.n_checks, 'check row')}."]
    if found.thin_groups:
        names = first_few(found.thin_groups)
        where = f" in {names}" if names else ""
        sentences.append(
            f"There are under {MIN_CHECKS}{where}, so the model's estimate is unchecked there, and "
            "the interval allows for any label on the open rows."
        )
    if found.n_checks >= MIN_CHECKS:
        sentences.append(f"About {found.n_to_halve:,} more would make them half as wide.")
    return " ".join(sentences)


def share_ends(line: Any, is_mean: bool) -> tuple[str, str]:
    """Return a line of a table of shares as its figure and its interval."""
    spell = "{:.4g}".format if is_mean else "{:.1%}".format
    interval = "unknown" if math.isnan(line.low) else f"{spell(line.low)} to {spell(line.high)}"
    return "none" if math.isnan(line.share) else spell(line.share), interval


def figure(value: float, metric: str) -> str:
    """Return an error as a number, and anything else in percent."""
    return f"{value:.3g}" if metric == "RMSE" else f"{value:.0%}"


def accuracy(status: Status) -> tuple[str, str]:
    """Return the estimate with its interval, and what it describes and rests on."""
    on_new_rows = status.new_row_accuracy
    notes = []
    if on_new_rows and status.n_open and not on_new_rows.is_vague:
        interval = _with_interval(on_new_rows)
        notes.append(f"On {_new_rows(status)} like the file's, hard ones included: {interval}.")

    found = status.accuracy
    if found is not None:
        headline = f"Estimated {found.metric} on {_scope(status, found)}: {_with_interval(found)}."
        return headline, " ".join([found.method, *notes])

    name = "accuracy" if status.counts else "error"
    if status.label_kind.has_offsets:
        name = status.label_kind.metric
    if notes:
        headline = f"Estimated {name} on the open rows: none yet."
    elif status.outdated_by:
        headline = f"Estimated {name}: none for now."
    else:
        headline = f"Estimated {name}: none yet."
    return headline, " ".join([_why_none(status), *notes])


def next_steps(status: Status) -> list[tuple[str, str]]:
    """Return what the status calls for, each as a purpose and a command."""
    steps = []
    if status.lacks_a_class:
        steps.append(('To label the skipped rows as "other"', "update DIR --skipped-as other"))
    if status.should_reopen_skipped:
        steps.append(("To read the skipped rows again", "update DIR --reopen-skipped"))
    if status.guarantee:
        if status.guarantee.is_met:
            steps.append(("For every row's final_label", "export DIR --predict --output FILE"))
    elif status.lacks_check_rows:
        command = "serve DIR" if status.label_kind.has_offsets else "label DIR --checks"
        steps.append((f"To label {status.n_checks_needed} check rows and no others", command))
    elif not (status.is_current or status.finding) and status.n_labelled:
        steps.append(("To judge today's model", "status DIR --refresh"))
    if status.weak_classes and status.n_labelled and not status.guarantee:
        steps.append(("To find rows that would help a class", "search DIR --for-class NAME"))
    return [(purpose, f"modal-bemps {command}") for purpose, command in steps]


def classes_in_order(status: Status) -> list[str]:
    """Return the classes, worst first where that is known."""
    return sorted(status.counts, key=lambda name: -status.weak_classes.get(name, 0))


def on_classes(status: Status) -> str:
    """Say how the classes are ranked, and which have no label."""
    sentences = []
    if status.weak_classes:
        sentences.append(
            "Worst first, by the open rows of each that the model expects to miss. That is a "
            "ranking, not a measurement."
        )
    unseen = [name for name, count in status.counts.items() if not count]
    if status.n_labelled and unseen:
        sentences.append(f"No label yet: {', '.join(unseen)}.")
    return " ".join(sentences)


def score(of_class: ClassScore | None) -> str:
    """Say how well one class is predicted, if enough check rows have it."""
    if of_class is None or of_class.recall is None:
        return ""
    if of_class.precision is None:
        precision = "never predicted"
    else:
        precision = f"precision {of_class.precision:.0%}"
    return f"{precision}, recall {of_class.recall:.0%} of {of_class.n_true} {of_class.unit}"


def agreement(status: Status) -> str:
    """Say how often two people gave a row the same label."""
    found = status.agreement
    if found is None:
        return ""
    kappa = "" if found.kappa is None else f" Cohen's kappa is {found.kappa:.2f}."
    f1 = status.agreement_f1
    on_entities = "" if f1 is None else f" Their entity F1 is {f1:.0%}."
    left = f" Still disputed: {rows(status.n_disputed)}." if status.n_disputed else ""
    return (
        f"Two people agree on {found.n_agreed:,} of {rows(found.n_rows)}.{kappa}{on_entities}{left}"
    )


def _scope(status: Status, found: Accuracy) -> str:
    """Say which rows an estimate describes, and which model if that is not today's."""
    if status.n_open == 0:
        scope = _new_rows(status)
    elif status.n_open == 1:
        scope = "the 1 open row"
    else:
        scope = f"the {status.n_open:,} open rows"
    if status.is_current:
        return scope
    if found.n_labels == status.n_labelled:
        return f"{scope}, before the latest changes"
    return f"{scope}, when the model had {found.n_labels:,} labels"


def _new_rows(status: Status) -> str:
    """Say what a figure for new rows stands for. One document says nothing of others."""
    if status.n_documents is None:
        return "new rows"
    return "new documents" if status.n_documents > 1 else "new passages"


def _with_interval(found: Accuracy) -> str:
    low = figure(found.low, found.metric)
    high = figure(found.high, found.metric)
    if found.is_vague:
        return f"anywhere from {low} to {high}"
    return f"{figure(found.estimate, found.metric)} (95% interval {low} to {high})"


def _why_none(status: Status) -> str:
    if status.outdated_by:
        return f"{status.outdated_by} since the last round, whose figure no longer holds."
    if status.finding:
        return "There are no check rows while a class is being found."
    if status.guarantee:
        return "With a target accuracy, batches have no check rows."
    if status.n_checks_needed == status.n_open > 0:
        return "So few rows are open that it is as quick to label them as to check them."
    if status.n_checks_needed:
        return (
            f"It needs labels on {status.n_checks_needed} check rows, which are chosen at random."
        )
    return "No round has judged the model yet."


def hold(held: Hold) -> str:
    """Say who holds rows, and until when in local time."""
    who = held.person or "Somebody with no name"
    return f"{who} holds {rows(held.n_rows)} until {held.until.astimezone():%a %d %b, %H:%M}."
