"""One round: train on the labels so far, choose a batch, and store it."""

from itertools import islice
from pathlib import Path

import numpy as np

from modal_bemps.campaign.model import ModelInputs, committee_for, locked_model_folder
from modal_bemps.campaign.store import Row, Store, open_store
from modal_bemps.runtime.pacing import rows_in_reach
from modal_bemps.strategies.names import labelled_argument, strategy_named

MAX_CANDIDATES = 20_000
"""The most rows scored per round, so that the wait stops growing with the pool."""
N_SAMPLED = 1000
"""Rows whose predictions are compared from round to round."""


def offer_batch(folder: Path, device: str) -> None:
    """Store a new batch, unless another command has just done so or no row is left."""
    with locked_model_folder(folder) as model_folder:
        with open_store(folder) as store:
            if store.pending_rows():
                return
            settings = store.settings()
            inputs = ModelInputs.read(store)
            # The same order every round, so that the same rows are scored, from cached features.
            order = np.random.default_rng(settings.random_state).permutation(settings.n_rows)
            candidates = _candidates(store, order, settings.batch_size, len(inputs.labels))
            sample = [row.text for row in store.rows_at(np.sort(order[:N_SAMPLED]))]
        if not candidates:
            return
        committee = committee_for(inputs, model_folder, device)
        strategy, texts = strategy_named(settings.strategy), [row.text for row in candidates]
        size = min(settings.batch_size, len(candidates))
        picks = strategy(committee, texts, size, **labelled_argument(strategy, inputs.texts))
        batch = [candidates[at] for at in picks]
        predictions: list[str | None] = [None] * len(batch)
        if inputs.is_learnable:
            predictions = committee.predict([row.text for row in batch] + sample).tolist()
        with open_store(folder, writes=True) as store:
            store.add_offers(zip([row.position for row in batch], predictions, strict=False))
            if inputs.is_learnable:
                store.add_round(inputs.digest(), predictions[len(batch) :])


def _candidates(store: Store, order: np.ndarray, batch_size: int, n_labels: int) -> list[Row]:
    """Return open rows. Copies of an answered text only fill up a batch."""
    answered = {position: text for position, text, _ in store.answered_texts()}
    known = set(answered.values())
    most = max(min(MAX_CANDIDATES, rows_in_reach(n_labels)), batch_size)
    is_open = ~np.isin(order, list(answered))
    new = list(islice((r for r in store.rows_at(order[is_open]) if r.text not in known), most))
    copies = (row for row in store.rows_at(order[is_open]) if row.text in known)
    return new + list(islice(copies, max(batch_size - len(new), 0)))
