"""One round: fit the labels so far, take a snapshot of that model, and store a batch."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modal_bemps.campaign import checks
from modal_bemps.campaign.engines import ModelInputs, one_round_at_a_time
from modal_bemps.campaign.recall import finding_in
from modal_bemps.campaign.snapshot import Snapshot
from modal_bemps.campaign.store import Offer, Reason, Row, Store, open_store
from modal_bemps.rows.sampling import max_rows_to_encode
from modal_bemps.strategies.table import labelled_argument, strategy_named

MAX_CANDIDATES, MAX_FEW_SHOT_CANDIDATES = 20_000, 5000
"""The most rows scored per round, so that the wait stops growing with the pool."""
MAX_SEARCHED = 50_000
"""The same when finding a class, where every row should have its chance."""


def offer_batch(folder: Path, device: str, person: str = "", *, renew: int = 0) -> None:
    """Store a new batch, unless another command has just stored one that this person can take.

    With ``renew``, that many rows take the place of the offers that nobody has been given yet.
    """
    with one_round_at_a_time(folder):
        with open_store(folder) as store:
            if not renew and store.pending_for(person, time.time()):
                return
            state = Snapshot.read(store)
            settings = state.inputs.settings
            size = renew or settings.batch_size
            is_check, check_rows, free = _plan(store, state.order, size, renews=bool(renew))
            free, ranked_for = (
                _to_rank(store, free, settings.find) if settings.find else (free, None)
            )
            candidates = _candidates(store, free, state.inputs, size)
            is_known = state.is_known_to(store)
        if settings.find:
            picks, round = _found(state.inputs, candidates, size, ranked_for, device), None
        else:
            model = state.training.fit(device)
            picks = _picked(model, state, candidates, size - len(check_rows))
            round = None if is_known else state.round_of(model, device)
        with open_store(folder, writes=True) as store:
            if store.descriptions().keys() != state.inputs.classes.keys():
                return  # They changed meanwhile, and these predictions would name the old ones.
            store.remove_offers(store.unclaimed_offers() if renew else [])
            # Again, since people may have taken check rows while the model was fitted.
            is_check, check_rows, _ = _plan(store, state.order, size, renews=False)
            drawn = (Offer(at, None, "check", settings.n_rows) for at in check_rows)
            sources = {True: drawn, False: iter(picks)}
            store.add_offers(filter(None, [next(sources[kind], None) for kind in is_check]))
            if not candidates:  # Images that are lost must still be offered, to be skipped.
                offer_at_random(store, size - len(check_rows))
            state.save(store, round)


def offer_at_random(store: Store, size: int = 1, *, as_checks: bool = False) -> None:
    """Offer rows without a model, so that nobody waits for them. That makes them check rows."""
    settings = store.settings()
    free = _free(store, checks.random_order(settings), {offer.position for offer in store.offers()})
    are_checks = as_checks or (settings.check_share and not settings.find)
    reason: Reason = "check" if are_checks else "pick"
    store.add_offers(Offer(at, None, reason, settings.n_rows) for at in free[:size].tolist())


def judge_model(folder: Path, device: str) -> None:
    """Store a round for today's model, unless the latest has it, and offer no rows."""
    with open_store(folder) as store:
        state = Snapshot.read(store)
        if state.is_known_to(store):
            return
    round = state.round_of(state.training.fit(device), device)
    with open_store(folder, writes=True) as store:
        state.save(store, round)


def fitted_model(folder: Path, device: str) -> Any:
    """Return the model of all labels so far. A few-shot one also counts as a round."""
    with open_store(folder) as store:
        state = Snapshot.read(store)
        is_known = state.is_known_to(store)
    if not state.inputs.can_predict:
        needed = (
            "a label"
            if state.inputs.settings.label_kind.is_numeric
            else "labels of at least 2 classes"
        )
        raise ValueError(f"Predicting needs {needed}. Label more rows.")
    model = state.inputs.fit(device)
    if not (is_known or state.inputs.settings.fine_tune):
        round = state.round_of(model, device)
        # A campaign that is read-only can still predict.
        with suppress(OSError), open_store(folder, writes=True) as store:
            state.save(store, round)
    return model


def _plan(
    store: Store, order: NDArray[np.intp], size: int, *, renews: bool
) -> tuple[list[bool], list[int], NDArray[np.intp]]:
    """Return which of the next offers are check rows, those rows, and the other free ones."""
    settings, given = store.settings(), {offer.position for offer in store.offers()}
    given -= set(store.unclaimed_offers() if renews else ())
    is_check = [False] * size if settings.find else checks.check_turns(settings, len(given), size)
    free = _free(store, order, given)
    return is_check, free[: sum(is_check)].tolist(), free[sum(is_check) :]


def _free(store: Store, order: NDArray[np.intp], given: set[int]) -> NDArray[np.intp]:
    return order[~np.isin(order, [*given, *store.answers()])]


def _to_rank(
    store: Store, free: NDArray[np.intp], name: str
) -> tuple[NDArray[np.intp], str | None]:
    """Return the rows to search, and the class's identity if those are all the free rows.

    Where only rows that came late keep the search from ending, reading them is the shortest way.
    """
    finding = finding_in(store, name)
    unranked = free[np.isin(free, finding.unranked)]
    if finding.is_nearly_complete and len(unranked):
        return unranked, None
    return free, store.class_identity(name)


def _candidates(store: Store, free: NDArray[np.intp], inputs: ModelInputs, size: int) -> list[Row]:
    """Return the first free rows, whose features stay cached. Copies only fill up a batch."""
    settings = inputs.settings
    most = MAX_CANDIDATES if settings.fine_tune else MAX_FEW_SHOT_CANDIDATES
    most = MAX_SEARCHED if settings.find else min(most, max_rows_to_encode(len(inputs.labels)))
    most, finder = max(most, size), store.parser()
    known = {
        each.row.text
        for each in store.answered()
        if not (each.label and settings.find in finder.classes_in(each.label))  # Its copies count.
    }

    def rows() -> Iterator[Row]:
        for start in range(0, len(free), most):
            part = store.rows_at(free[start : start + most])
            yield from (row for row in part if settings.can_read(row.text))

    new = list(islice((row for row in rows() if row.text not in known), most))
    return new + list(islice((row for row in rows() if row.text in known), max(size - len(new), 0)))


def _picked(model: Any, state: Snapshot, candidates: list[Row], size: int) -> list[Offer]:
    if not (size := min(size, len(candidates))):
        return []
    inputs, strategy = state.inputs, strategy_named(state.inputs.settings.strategy)
    rows = [inputs.settings.model_input(row.text) for row in candidates]
    picks = strategy(model, rows, size, **labelled_argument(strategy, inputs.rows))
    batch = [candidates[at] for at in picks]
    labels: list[str | None] = [None] * size
    if state.training.can_predict:
        labels, _ = model.label_kind.predictions(model, state.predict(model, batch))
    pairs = zip(batch, labels, strict=True)
    return [Offer(row.position, label, "pick", inputs.settings.n_rows) for row, label in pairs]


def _found(
    inputs: ModelInputs, candidates: list[Row], size: int, ranked_for: str | None, device: str
) -> list[Offer]:
    from modal_bemps.campaign.screening import likeliest

    if not candidates:
        return []
    rows = [inputs.settings.model_input(row.text) for row in candidates]
    picks = likeliest(inputs, rows, min(size, len(rows)), device)
    return [
        Offer(candidates[at].position, None, "find", inputs.settings.n_rows, ranked_for)
        for at in picks
    ]
