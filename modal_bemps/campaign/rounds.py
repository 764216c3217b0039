"""One round: fit the labels so far, note how good that model is, and store a batch."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from modal_bemps.campaign import checks, predictions
from modal_bemps.campaign.model import ModelInputs, one_round_at_a_time
from modal_bemps.campaign.store import Row, Store, open_store
from modal_bemps.campaign.store.offers import Offer, Reason
from modal_bemps.campaign.store.rounds import Round
from modal_bemps.runtime.pacing import max_rows_to_encode
from modal_bemps.strategies.names import labelled_argument, strategy_named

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
            state = _State.read(store)
            size = renew or state.inputs.settings.batch_size
            is_check, check_rows, free = _plan(store, state.order, size, renews=bool(renew))
            candidates = _candidates(store, free, state.inputs, size)
        if state.inputs.settings.find:
            picks, round = _found(state.inputs, candidates, size, device), None
        else:
            model = state.training.fit(device)
            picks = _picked(model, state, candidates, size - len(check_rows))
            round = state.round_of(model, device)
        with open_store(folder, writes=True) as store:
            if store.descriptions().keys() != state.inputs.classes.keys():
                return  # They changed meanwhile, and these predictions would name the old ones.
            store.remove_offers(store.unclaimed_offers() if renew else [])
            # Again, since people may have taken check rows while the model was fitted.
            is_check, check_rows, _ = _plan(store, state.order, size, renews=False)
            sources = {True: (Offer(at, None, "check") for at in check_rows), False: iter(picks)}
            store.add_offers(filter(None, [next(sources[kind], None) for kind in is_check]))
            state.save(store, round)


def offer_at_random(store: Store) -> None:
    """Offer one row without a model, so that nobody waits for it. That makes it a check row."""
    settings = store.settings()
    free = _free(store, checks.random_order(settings), {offer.position for offer in store.offers()})
    reason: Reason = "check" if settings.check_share and not settings.find else "pick"
    store.add_offers(Offer(at, None, reason) for at in free[:1].tolist())


def fitted_model(folder: Path, device: str) -> Any:
    """Return the model of all labels so far. A few-shot one also counts as a round."""
    with open_store(folder) as store:
        state = _State.read(store)
        is_known = store.is_latest_round(state.inputs.digest())
    if not state.inputs.can_predict:
        needed = (
            "a label" if state.inputs.settings.kind == "number" else "labels of at least 2 classes"
        )
        raise ValueError(f"Predicting needs {needed}. Label more rows.")
    model = state.inputs.fit(device)
    if not (is_known or state.inputs.settings.fine_tune):
        round = state.round_of(model, device)
        # A campaign that is read-only can still predict.
        with suppress(OSError), open_store(folder, writes=True) as store:
            state.save(store, round)
    return model


@dataclass(frozen=True)
class _State:
    """What a round reads before it lets go of the file."""

    inputs: ModelInputs
    order: NDArray[np.intp]
    sample: list[Row]
    training: ModelInputs
    """A fine-tuned model can't leave rows out afterwards, so it doesn't get the check rows."""

    @classmethod
    def read(cls, store: Store) -> Self:
        order = checks.random_order(store.settings())
        inputs, checked = ModelInputs.read(store, order), checks.check_labels(store, order)
        size = min(checks.N_SAMPLED, max_rows_to_encode(len(inputs.labels)))
        sample = store.rows_at(order[: min(max(size, 2 * len(checked)), checks.MAX_SAMPLED)])
        held_back = inputs.without(checked if inputs.settings.fine_tune else ())
        return cls(inputs, order, sample, held_back if held_back.can_predict else inputs)

    def predict(self, model: Any, rows: list[Row]) -> predictions.Outputs:
        texts = [self.inputs.settings.model_input(row.text) for row in rows]
        return predictions.outputs_at(model, texts)

    def round_of(self, model: Any, device: str) -> Round | None:
        if not self.training.can_predict:
            return None
        positions, outputs = [row.position for row in self.sample], self.predict(model, self.sample)
        _, in_sample, in_training = np.intersect1d(
            positions, self.training.positions, return_indices=True
        )
        is_fine_tuned = self.inputs.settings.fine_tune
        if in_sample.size and not is_fine_tuned:
            left_out = predictions.left_out_outputs(model, self.training, device)
            outputs[in_sample] = left_out[in_training]
        labels, confidences = predictions.as_labels(model, outputs)
        for at in in_sample if is_fine_tuned else ():
            labels[at] = confidences[at] = None
        return Round(len(self.inputs.labels), positions, labels, confidences)

    def save(self, store: Store, round: Round | None) -> None:
        if round:
            store.add_round(self.inputs.digest(), round, self.inputs.settings.batch_size)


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


def _candidates(store: Store, free: NDArray[np.intp], inputs: ModelInputs, size: int) -> list[Row]:
    """Return the first free rows, whose features stay cached. Copies only fill up a batch."""
    settings = inputs.settings
    most = MAX_CANDIDATES if settings.fine_tune else MAX_FEW_SHOT_CANDIDATES
    most = MAX_SEARCHED if settings.find else min(most, max_rows_to_encode(len(inputs.labels)))
    most, known = max(most, size), {each.row.text for each in store.answered()}

    def rows() -> Iterator[Row]:
        for start in range(0, len(free), most):
            yield from store.rows_at(free[start : start + most])

    new = list(islice((row for row in rows() if row.text not in known), most))
    return new + list(islice((row for row in rows() if row.text in known), max(size - len(new), 0)))


def _picked(model: Any, state: _State, candidates: list[Row], size: int) -> list[Offer]:
    if not (size := min(size, len(candidates))):
        return []
    inputs, strategy = state.inputs, strategy_named(state.inputs.settings.strategy)
    rows = [inputs.settings.model_input(row.text) for row in candidates]
    picks = strategy(model, rows, size, **labelled_argument(strategy, inputs.rows))
    batch = [candidates[at] for at in picks]
    labels: list[str | None] = [None] * size
    if state.training.can_predict:
        labels, _ = predictions.as_labels(model, state.predict(model, batch))
    return [Offer(row.position, label, "pick") for row, label in zip(batch, labels, strict=True)]


def _found(inputs: ModelInputs, candidates: list[Row], size: int, device: str) -> list[Offer]:
    from modal_bemps.campaign.screening import likeliest

    if not candidates:
        return []
    rows = [inputs.settings.model_input(row.text) for row in candidates]
    picks = likeliest(inputs, rows, min(size, len(rows)), device)
    return [Offer(candidates[at].position, None, "find") for at in picks]
