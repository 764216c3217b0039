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
from modal_bemps.campaign.store.offers import Offer
from modal_bemps.campaign.store.rounds import Round
from modal_bemps.runtime.pacing import rows_in_reach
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
            given = {offer.position for offer in store.offers()}
            given -= set(store.unclaimed_offers() if renew else ())
            taken = given | store.answers().keys()
            is_check = checks.check_turns(state.inputs.settings, len(given), size)
            if state.inputs.settings.find:
                is_check = [False] * size
            free = state.order[~np.isin(state.order, list(taken))]
            check_rows = store.rows_at(free[: sum(is_check)])
            candidates = _candidates(store, free[sum(is_check) :], state.inputs, size)
        if state.inputs.settings.find:
            offers, round = _found(state.inputs, candidates, size, device), None
        else:
            model = state.fit(device)
            picks = _picked(model, state.inputs, candidates, size - len(check_rows))
            offers = _offers(model, state, _interleaved(is_check, check_rows, picks))
            round = state.round_of(model, device)
        with open_store(folder, writes=True) as store:
            if store.descriptions().keys() != state.inputs.classes.keys():
                return  # They changed meanwhile, and these predictions would name the old ones.
            store.remove_offers(store.unclaimed_offers() if renew else [])
            store.add_offers(offers)
            state.save(store, round)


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
        sample = store.rows_at(order[: max(checks.N_SAMPLED, len(checked))])
        held_back = inputs.without(checked if inputs.settings.fine_tune else ())
        return cls(inputs, order, sample, held_back if held_back.can_predict else inputs)

    def fit(self, device: str) -> Any:
        return self.training.fit(device)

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


def _candidates(store: Store, free: NDArray[np.intp], inputs: ModelInputs, size: int) -> list[Row]:
    """Return the first free rows, whose features stay cached. Copies only fill up a batch."""
    settings = inputs.settings
    most = MAX_CANDIDATES if settings.fine_tune else MAX_FEW_SHOT_CANDIDATES
    most = MAX_SEARCHED if settings.find else min(most, rows_in_reach(len(inputs.labels)))
    most, known = max(most, size), {each.row.text for each in store.answered()}

    def rows() -> Iterator[Row]:
        for start in range(0, len(free), most):
            yield from store.rows_at(free[start : start + most])

    new = list(islice((row for row in rows() if row.text not in known), most))
    return new + list(islice((row for row in rows() if row.text in known), max(size - len(new), 0)))


def _picked(model: Any, inputs: ModelInputs, candidates: list[Row], size: int) -> list[Row]:
    if not (size := min(size, len(candidates))):
        return []
    strategy = strategy_named(inputs.settings.strategy)
    rows = [inputs.settings.model_input(row.text) for row in candidates]
    picks = strategy(model, rows, size, **labelled_argument(strategy, inputs.rows))
    return [candidates[at] for at in picks]


def _interleaved(
    is_check: list[bool], checked: list[Row], picks: list[Row]
) -> list[tuple[Row, bool]]:
    sources = {True: iter(checked), False: iter(picks)}
    return [(row, kind) for kind in is_check if (row := next(sources[kind], None))]


def _offers(model: Any, state: _State, batch: list[tuple[Row, bool]]) -> list[Offer]:
    labels: list[str | None] = [None] * len(batch)
    if batch and state.training.can_predict:
        labels, _ = predictions.as_labels(model, state.predict(model, [row for row, _ in batch]))
    return [
        Offer(row.position, label, "check" if is_check else "pick")
        for (row, is_check), label in zip(batch, labels, strict=True)
    ]


def _found(inputs: ModelInputs, candidates: list[Row], size: int, device: str) -> list[Offer]:
    from modal_bemps.campaign.screening import likeliest

    if not candidates:
        return []
    rows = [inputs.settings.model_input(row.text) for row in candidates]
    picks = likeliest(inputs, rows, min(size, len(rows)), device)
    return [Offer(candidates[at].position, None, "find") for at in picks]
