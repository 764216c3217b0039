"""One round: train on the labels so far, choose a batch, and store it."""

import json
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from modal_bemps.campaign.ids import Row
from modal_bemps.campaign.model import Lesson, committee_for
from modal_bemps.campaign.store import Settings, transaction
from modal_bemps.strategies.names import strategy_named

logger = logging.getLogger(__name__)

MAX_CANDIDATES = 20_000
"""Rows scored per round, so that the wait stops growing with the pool."""
N_WATCHED = 1000
"""Rows whose predictions are compared from round to round."""


def pending_in(db: sqlite3.Connection) -> list[Row]:
    """Return the rows that were offered and have no answer, in the order offered."""
    found = db.execute(
        "SELECT position, id, text FROM offers JOIN rows USING (position) "
        "WHERE position NOT IN (SELECT position FROM answers) ORDER BY turn"
    )
    return list(map(Row._make, found))


def lesson_in(db: sqlite3.Connection, settings: Settings) -> Lesson:
    """Return the labelled rows in the file's order, so the order of labelling doesn't matter."""
    rows = db.execute(
        "SELECT text, label FROM answers JOIN rows USING (position) WHERE label IS NOT NULL "
        "ORDER BY position"
    ).fetchall()
    texts, labels = [text for text, _ in rows], [label for _, label in rows]
    return Lesson(settings.model, settings.random_state, texts, labels)


@contextmanager
def model_turn(folder: Path) -> Iterator[Path]:
    """Yield the model's folder to one command at a time. Labels can be given meanwhile."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.warning("Waiting for another command that is using this campaign's model.")
        lock.acquire()
    try:
        yield folder / "model"
    finally:
        lock.release()


def offer_batch(folder: Path, device: str) -> None:
    """Store a new batch, unless another command has just done so or no row is left."""
    with model_turn(folder) as model_folder:
        with transaction(folder) as db:
            if pending_in(db):
                return
            settings = Settings.read(db)
            lesson = lesson_in(db, settings)
            # One order for good: the same rows are scored each round, from cached features.
            order = np.random.default_rng(settings.random_state).permutation(settings.n_rows)
            candidates = _candidates(db, order, settings.batch_size)
            watched = [row.text for row in _rows_at(db, np.sort(order[:N_WATCHED]))]
        if not candidates:
            return
        committee = committee_for(lesson, model_folder, device)
        picks = strategy_named(settings.strategy)(
            committee, [row.text for row in candidates], min(settings.batch_size, len(candidates))
        )
        batch = [candidates[at] for at in picks]
        guesses: list[str | None] = [None] * len(batch)
        if lesson.has_two_classes:
            guesses = committee.predict([row.text for row in batch] + watched).tolist()
        with transaction(folder, writes=True) as db:
            db.executemany(
                "INSERT INTO offers (position, prediction) SELECT ?1, ?2 "
                "WHERE ?1 NOT IN (SELECT position FROM answers)",
                zip([row.position for row in batch], guesses, strict=False),
            )
            if lesson.has_two_classes:
                _record_round(db, lesson.digest(), guesses[len(batch) :])


def _candidates(db: sqlite3.Connection, order: np.ndarray, batch_size: int) -> list[Row]:
    """Return open rows. Copies of an answered text only fill up a batch."""
    answered = dict(db.execute("SELECT position, text FROM answers JOIN rows USING (position)"))
    known, most = set(answered.values()), max(MAX_CANDIDATES, batch_size)
    is_open = ~np.isin(order, list(answered))
    new = list(islice((r for r in _rows_at(db, order[is_open]) if r.text not in known), most))
    copies = (row for row in _rows_at(db, order[is_open]) if row.text in known)
    return new + list(islice(copies, max(batch_size - len(new), 0)))


def _rows_at(db: sqlite3.Connection, positions: np.ndarray) -> Iterator[Row]:
    for position in positions:
        found = db.execute(
            "SELECT position, id, text FROM rows WHERE position = ?", [int(position)]
        )
        yield Row(*found.fetchone())


def _record_round(db: sqlite3.Connection, lesson: str, predictions: list[str | None]) -> None:
    # After a batch of skips the model is the same one, and "no change" would be a false signal.
    if db.execute("SELECT lesson FROM rounds ORDER BY number DESC").fetchone() != (lesson,):
        db.execute("INSERT INTO rounds VALUES (NULL, ?, ?)", [lesson, json.dumps(predictions)])
