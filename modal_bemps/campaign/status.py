"""Where a campaign stands. It is read from the stored state, and needs no model."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from modal_bemps.campaign import checks, estimates, recall
from modal_bemps.campaign.advice import advice
from modal_bemps.campaign.estimates import Accuracy, ClassScore
from modal_bemps.campaign.recall import Finding
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Store
from modal_bemps.campaign.store.offers import Hold
from modal_bemps.campaign.store.rounds import Round
from modal_bemps.data.classes import ClassFinder
from modal_bemps.stopping.changes import share_changed, window_start

_N_CONFUSIONS, _RECENT = 5, 100


class Agreement(NamedTuple):
    """Of the rows that two people labelled: how many, how many alike, and Cohen's kappa."""

    n_rows: int
    n_agreed: int
    kappa: float | None


@dataclass(frozen=True)
class Status:
    """A campaign's counts, how good its model is, and whether to go on."""

    n_rows: int
    n_labelled: int
    n_skipped: int
    n_pending: int
    counts: dict[str, int]
    """Labelled rows per class."""
    accuracy: Accuracy | None
    """Of the latest round's model. None until a check row has a label."""
    changes: list[float]
    """For each round of training but the first, the share of predictions that it changed."""
    model: str | None
    strategy: str
    batch_size: int
    fine_tune: bool = False
    scores: dict[str, ClassScore] = field(default_factory=dict)
    confusions: list[tuple[str, str, int]] = field(default_factory=list)
    """The commonest errors on the check rows: the label, the prediction, and how often."""
    curve: dict[int, Accuracy] = field(default_factory=dict)
    """Each round's model by its number of labels, all judged on today's check rows."""
    advice: str = ""
    """Whether more labels are still paying."""
    finding: Finding | None = None
    people: dict[str, int] = field(default_factory=dict)
    agreement: Agreement | None = None
    n_disputed: int = 0
    """Rows that people labelled differently, and that nobody has decided."""
    holds: list[Hold] = field(default_factory=list)
    """Who holds pending rows, how many, and until when."""


def counts_in(store: Store) -> Status:
    """Return the counts and the settings alone, which is quick enough for every label."""
    settings, found, finder = store.settings(), store.answer_counts(), store.finder()
    n_skipped, counts = found.pop(None, 0), dict.fromkeys(store.classes(), 0)
    for label, n in found.items() if counts else ():
        for name in finder.classes_in(label or ""):
            counts[name] += n
    return Status(
        n_rows=settings.n_rows,
        n_labelled=sum(found.values()),
        n_skipped=n_skipped,
        n_pending=len(store.pending_rows()),
        counts=counts,
        accuracy=None,
        changes=[],
        model=settings.model,
        strategy=settings.strategy,
        batch_size=settings.batch_size,
        fine_tune=settings.fine_tune,
        holds=store.holds(time.time()),
    )


def status_in(store: Store) -> Status:
    """Return the campaign's whole status."""
    settings, rounds = store.settings(), store.rounds()
    predictions = [_by_position(each, settings) for each in rounds]
    numeric = settings.kind == "number"
    status = replace(
        _with_estimates(counts_in(store), store, rounds),
        changes=[_changed(*pair, numeric) for pair in pairwise(predictions)],
        finding=_finding(store, settings.find) if settings.find else None,
        people=store.person_counts(),
        agreement=_agreement(store),
        n_disputed=len(store.disputed()),
    )
    sizes = [each.n_labels for each in rounds if each.n_labels is not None]
    recent = None
    if (start := window_start(sizes)) is not None:
        changed = _changed(predictions[start - len(sizes)], predictions[-1], numeric)
        recent = sizes[-1] - sizes[start], changed
    return replace(status, advice=advice(status, recent))


def _with_estimates(status: Status, store: Store, rounds: list[Round]) -> Status:
    settings, finder = store.settings(), store.finder()
    truth = checks.check_labels(store, checks.random_order(settings))
    judged = {
        each.n_labels: (each, rows)
        for each in rounds
        if each.n_labels is not None and (rows := _check_rows(each, truth))
    }
    if not judged:
        return replace(status, accuracy=_version_1_accuracy(store))
    curve = {n: _estimate(*judged[n], settings, finder) for n in sorted(judged)}
    latest = next(each.n_labels for each in reversed(rounds) if each.n_labels in judged) or 0
    status = replace(status, accuracy=curve[latest], curve=curve)
    if settings.kind == "number":
        return status
    pairs = [(label, prediction) for label, prediction, _ in judged[latest][1]]
    sides = ([finder.classes_in(label) for label in side] for side in zip(*pairs, strict=True))
    errors = Counter(pair for pair in pairs if pair[0] != pair[1] and settings.kind == "class")
    return replace(
        status,
        scores=estimates.class_scores(list(status.counts), *sides),
        confusions=[(*pair, n) for pair, n in errors.most_common(_N_CONFUSIONS)],
    )


def _check_rows(round: Round, truth: dict[int, str]) -> list[tuple[str, str, float]]:
    """Return the label, the prediction and its confidence at each check row."""
    rows = zip(round.positions or [], round.predictions, round.confidences or [], strict=True)
    return [(truth[at], label, sure or 0) for at, label, sure in rows if label and at in truth]


def _estimate(
    round: Round, rows: list[tuple[str, str, float]], settings: Settings, finder: ClassFinder
) -> Accuracy:
    labels, predictions, confidences = zip(*rows, strict=True)
    if settings.kind == "class":
        overall = fmean(sure for sure in round.confidences or [] if sure is not None)
        return estimates.accuracy(list(map(str.__eq__, labels, predictions)), confidences, overall)
    measure = estimates.rmse if settings.kind == "number" else estimates.micro_f1
    return measure(*([finder.value(label) for label in side] for side in (labels, predictions)))


def _version_1_accuracy(store: Store) -> Accuracy | None:
    """Until it has check rows, an upgraded campaign keeps the figure that it had."""
    answers = store.answers()
    offers = [
        o for o in store.offers() if not o.reason and o.prediction and answers.get(o.position)
    ]
    if not (hits := [offer.prediction == answers[offer.position] for offer in offers[-_RECENT:]]):
        return None
    method = (
        f"There are no check rows yet, so this compares the predictions for the latest {len(hits)} "
        "picked rows with their labels. Those rows are the hard ones: accuracy on the whole file "
        "is usually far higher."
    )
    return Accuracy(fmean(hits), *estimates.wilson(sum(hits), len(hits)), len(hits), method)


def _by_position(round: Round, settings: Settings) -> dict[int, str]:
    positions = checks.version_1_sample(settings) if round.positions is None else round.positions
    return {at: label for at, label in zip(positions, round.predictions, strict=True) if label}


def _changed(before: dict[int, str], after: dict[int, str], numeric: bool) -> float:
    if not (shared := before.keys() & after.keys()):
        return 1.0
    return share_changed(
        *([each[at] for at in shared] for each in (before, after)), numeric=numeric
    )


def _finding(store: Store, name: str) -> Finding:
    finder = store.finder()
    read = {at: name in finder.classes_in(label) for at, label in store.answers().items() if label}
    ranked = [read[o.position] for o in store.offers() if o.reason == "find" and o.position in read]
    counts = len(read), sum(read.values())
    return Finding(name, *counts[::-1], recall.p_value(store.settings().n_rows, *counts, ranked))


def _agreement(store: Store) -> Agreement | None:
    if not (pairs := store.label_pairs()):
        return None
    first, second = zip(*pairs, strict=True)
    kappa = None if store.settings().kind == "number" else estimates.kappa(first, second)
    return Agreement(len(pairs), sum(map(str.__eq__, first, second)), kappa)
