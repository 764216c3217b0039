"""One round: fit the labels so far, take a snapshot of that model, and store a batch."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from modal_bemps.campaign.audit import audit_of
from modal_bemps.campaign.betting import Floats
from modal_bemps.campaign.checks import check_turns, random_order
from modal_bemps.campaign.columns import contents, model_rows
from modal_bemps.campaign.new_classes import notice_earlier_labels
from modal_bemps.campaign.recall import finding_in
from modal_bemps.campaign.snapshot import Snapshot
from modal_bemps.campaign.store import Offer, Reason, Row, Store, open_store
from modal_bemps.campaign.training import TrainingSet
from modal_bemps.rows.containers import Positions, Rows, take
from modal_bemps.rows.sampling import max_rows_to_encode
from modal_bemps.strategies.table import labelled_argument, strategy_named

logger = logging.getLogger(__name__)

MAX_SEARCHED = 50_000
"""The most rows scored where each should have its chance: in a search or for a target."""
_SHARE_BY_STRATEGY = 0.07
_MOST_BY_STRATEGY = 500
"""With a target accuracy, the strategy picks such a share of the rows, and then doubt does."""


class _BatchPlan(NamedTuple):
    """Where a batch's check rows go, and which rows are left to pick from."""

    is_check: list[bool]
    """For each place in the batch."""
    check_rows: list[int]
    other_free_rows: Positions


class _Candidates(NamedTuple):
    """The rows that a batch is picked from."""

    rows: list[Row]
    inputs: Rows
    """The same rows as the model takes them."""


def offer_batch(folder: Path, device: str, person: str = "", *, renew: int = 0) -> None:
    """Store a new batch, unless another command has just stored one that this person can take.

    With ``renew``, that many rows take the place of the offers that nobody has been given yet.
    """
    with _one_round_at_a_time(folder):
        with open_store(folder) as store:
            if not renew and store.pending_for(person, time.time()):
                return
            settings = store.settings()
            size = renew or settings.batch_size
            audit = audit_of(store)
            if audit and not audit.needs_model:
                return  # See ``offer_at_once``.
            snapshot = Snapshot.read(store)
            is_stored = snapshot.is_stored_in(store)
            replaced = store.unclaimed_offers() if renew else []
            plan = _plan_batch(store, snapshot.order, size, replaced)
            free, ranked_for = _rows_to_rank(store, plan.other_free_rows)
            candidates = _candidates(store, free, snapshot.labelled, size)

        # The file is not locked while the model works, so that people can go on labelling.
        predictions = None
        if settings.find:
            picks = _likeliest_offers(snapshot.labelled, candidates, size, ranked_for, device)
        else:
            model = snapshot.training.fit(device)
            doubts = _doubts(model, snapshot, candidates) if audit else None
            if audit and doubts is not None and audit.should_freeze(doubts):
                _freeze(folder, model, snapshot, device)
                return
            n_picks = size - len(plan.check_rows)
            picks = _picked_offers(model, snapshot, candidates, n_picks, doubts)
            if not is_stored:
                predictions = snapshot.predict(model, device)

        with open_store(folder, writes=True) as store:
            if store.descriptions().keys() != snapshot.labelled.classes.keys():
                return  # They changed meanwhile, and these predictions would name the old ones.
            if renew:
                store.remove_offers(store.unclaimed_offers())
            if audit:  # One that no longer counts must not come back as new rows get labels.
                store.drop_audit()
            # Again, since people may have taken check rows while the model was fitted.
            plan = _plan_batch(store, snapshot.order, size, replaced=[])
            store.add_offers(_with_check_rows(picks, plan, settings.n_rows))
            if not candidates.rows:  # Images that are lost must still be offered, to be skipped.
                offer_at_random(store, size - len(plan.check_rows))
            snapshot.save(store, predictions)


def offer_at_once(store: Store, size: int) -> None:
    """Offer rows without waiting for a model: a running audit's next ones, or random ones."""
    audit = audit_of(store)
    if audit and not audit.wants_rows:
        return
    if audit and audit.is_running:
        audit.offer(size)
    else:
        offer_at_random(store, size)


def offer_at_random(store: Store, size: int = 1, *, as_checks: bool = False) -> None:
    """Offer rows without a model, so that nobody waits for them. That makes them check rows."""
    settings = store.settings()
    offered = {offer.position for offer in store.offers()}
    free = _free_rows(store, random_order(settings), offered)
    are_checks = as_checks or settings.mixes_in_checks
    reason: Reason = "check" if are_checks else "pick"
    store.add_offers(Offer(at, None, reason, settings.n_rows) for at in free[:size].tolist())


def judge_model(folder: Path, device: str) -> None:
    """Store a round for today's model, unless the latest has it, and offer no rows."""
    with open_store(folder) as store:
        snapshot = Snapshot.read(store)
        if snapshot.is_stored_in(store):
            return
    model = snapshot.training.fit(device)
    predictions = snapshot.predict(model, device)
    with open_store(folder, writes=True) as store:
        snapshot.save(store, predictions)


def fitted_model(folder: Path, device: str) -> Any:
    """Return the model of all labels so far. If refits can judge it, it also counts as a round."""
    with open_store(folder) as store:
        notice_earlier_labels(store)
        snapshot = Snapshot.read(store)
        is_stored = snapshot.is_stored_in(store)
    labelled = snapshot.labelled
    labelled.check_can_predict()
    model = labelled.fit(device)
    if labelled.engine.can_refit and not is_stored:
        predictions = snapshot.predict(model, device)
        # A campaign that is read-only can still predict.
        with suppress(OSError), open_store(folder, writes=True) as store:
            snapshot.save(store, predictions)
    return model


@contextmanager
def _one_round_at_a_time(folder: Path) -> Iterator[None]:
    """Let one command choose a batch. Labels can be given meanwhile."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.warning("Waiting for another command that is using this campaign's model.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _plan_batch(store: Store, order: Positions, size: int, replaced: list[int]) -> _BatchPlan:
    """Plan the next batch, as if the ``replaced`` offers had never been made."""
    settings = store.settings()
    offered = {offer.position for offer in store.offers()}.difference(replaced)
    is_check = check_turns(settings, len(offered), size)
    free = _free_rows(store, order, offered)
    n_checks = sum(is_check)
    return _BatchPlan(is_check, free[:n_checks].tolist(), free[n_checks:])


def _with_check_rows(picks: list[Offer], plan: _BatchPlan, n_rows: int) -> Iterator[Offer]:
    """Yield a batch in its planned order. Either kind of row may run out."""
    checks = (Offer(at, None, "check", n_rows) for at in plan.check_rows)
    others = iter(picks)
    for is_check in plan.is_check:
        yield from islice(checks if is_check else others, 1)


def _free_rows(store: Store, order: Positions, offered: set[int]) -> Positions:
    return order[~np.isin(order, [*offered, *store.answers()])]


def _rows_to_rank(store: Store, free: Positions) -> tuple[Positions, str | None]:
    """Return the rows to choose from and, if all are searched for a class, that class's identity.

    Where only rows that came late keep a search from ending, reading them is the shortest way.
    """
    name = store.settings().find
    if not name:
        return free, None
    finding = finding_in(store, name)
    unranked = free[np.isin(free, finding.unranked)]
    if finding.is_nearly_complete and len(unranked):
        return unranked, None
    return free, store.class_identity(name)


def _candidates(store: Store, free: Positions, labelled: TrainingSet, size: int) -> _Candidates:
    """Return the first free rows, whose features stay cached.

    Copies of answered rows only fill up a batch, unless they have the class that is being found.
    """
    settings = labelled.settings
    if settings.find:
        limit = MAX_SEARCHED
    elif settings.target_accuracy:
        limit = min(MAX_SEARCHED, max_rows_to_encode(len(labelled.labels)))
    else:
        limit = min(labelled.engine.max_candidates, max_rows_to_encode(len(labelled.labels)))
    limit = max(limit, size)

    def is_found(label: str | None) -> bool:
        return label is not None and settings.find in settings.label_kind.classes_in(label)

    answered_rows = [each.row for each in store.answered() if not is_found(each.label)]
    answered = set(contents(store, answered_rows))

    def free_rows(*, are_copies: bool) -> Iterator[Row]:
        for start in range(0, len(free), limit):
            part = store.rows_at(free[start : start + limit])
            for row, content in zip(part, contents(store, part), strict=True):
                if (content in answered) == are_copies and settings.can_read(row.text):
                    yield row

    rows = list(islice(free_rows(are_copies=False), limit))
    rows += islice(free_rows(are_copies=True), max(size - len(rows), 0))
    return _Candidates(rows, model_rows(store, rows))


def _doubts(model: Any, snapshot: Snapshot, candidates: _Candidates) -> Floats | None:
    """Return the model's probability that it is wrong at each candidate, if it can predict."""
    if not (candidates.rows and snapshot.training.can_predict):
        return None
    return 1 - model.predict_proba(candidates.inputs).max(1)


def _freeze(folder: Path, model: Any, snapshot: Snapshot, device: str) -> None:
    """Store the model's prediction for every open row, and so start an audit."""
    with open_store(folder) as store:
        settings = store.settings()
        open_rows = list(store.open_rows())
        rows = [row for row in open_rows if settings.can_read(row.text)]
        inputs = model_rows(store, rows)
    if not rows:
        return
    probabilities = model.predict_proba(inputs)
    classes = model.classes_[probabilities.argmax(1)].tolist()
    doubts = (1 - probabilities.max(1)).tolist()
    # A lost image gets any class, and so much doubt that it is offered first.
    frozen = dict.fromkeys((row.position for row in open_rows), (classes[0], 1.0))
    frozen.update(
        zip((row.position for row in rows), zip(classes, doubts, strict=True), strict=True)
    )
    predictions = snapshot.predict(model, device)
    with open_store(folder, writes=True) as store:
        if store.descriptions() != snapshot.labelled.classes:
            return  # They changed meanwhile.
        store.remove_offers(store.unclaimed_offers())
        store.freeze((position, *guess) for position, guess in frozen.items())
        snapshot.save(store, predictions)


def _picked_offers(
    model: Any, snapshot: Snapshot, candidates: _Candidates, size: int, doubts: Floats | None
) -> list[Offer]:
    """Return the picks, each with the model's suggestion. ``doubts`` are for a target accuracy."""
    size = min(size, len(candidates.rows))
    if not size:
        return []
    settings = snapshot.labelled.settings
    n_by_strategy = min(_SHARE_BY_STRATEGY * settings.n_rows, _MOST_BY_STRATEGY)
    if doubts is not None and len(snapshot.labelled.labels) >= n_by_strategy:
        picks = np.argsort(-doubts, kind="stable")[:size]
    else:
        strategy = strategy_named(settings.strategy)
        learner, pool = settings.engine.for_strategy(model, candidates.inputs)
        _, labelled = settings.engine.for_strategy(model, snapshot.labelled.rows)
        picks = strategy(learner, pool, size, **labelled_argument(strategy, labelled))
    batch = take(candidates.rows, picks)
    suggestions: list[str | None] = [None] * size
    if snapshot.training.can_predict:
        outputs = model.label_kind.outputs(model, take(candidates.inputs, picks))
        suggestions = model.label_kind.predictions(model, outputs).labels
    return [
        Offer(row.position, suggestion, "pick", settings.n_rows)
        for row, suggestion in zip(batch, suggestions, strict=True)
    ]


def _likeliest_offers(
    labelled: TrainingSet, candidates: _Candidates, size: int, ranked_for: str | None, device: str
) -> list[Offer]:
    """Return the candidates that most likely have the class to find."""
    from modal_bemps.campaign.screening import likeliest  # scikit-learn is slow to import.

    if not candidates.rows:
        return []
    picks = likeliest(labelled, candidates.inputs, min(size, len(candidates.rows)), device)
    n_rows = labelled.settings.n_rows
    return [
        Offer(row.position, None, "find", n_rows, ranked_for)
        for row in take(candidates.rows, picks)
    ]
