"""Recording what people say about rows: a class, or a skip."""

import json
import sqlite3
from typing import NamedTuple

from modal_bemps.campaign.ids import Row
from modal_bemps.campaign.store import LISTED
from modal_bemps.data.limits import counted


class Answer(NamedTuple):
    """A class for a row, or None to skip it."""

    row: Row
    label: str | None


class Change(NamedTuple):
    """An answer that replaced another. None stands for a skip."""

    id: str
    before: str | None
    after: str | None


class Report(NamedTuple):
    """What a set of answers did: how many rows were newly labelled, newly skipped, and so on."""

    labelled: int
    skipped: int
    unchanged: int
    blank: int
    changed: list[Change]


def record(db: sqlite3.Connection, answers: list[Answer]) -> Report:
    """Store answers for distinct rows, keeping those that they replace."""
    earlier = dict(_stored(db, "answers", [row.position for row, _label in answers]))
    new, changed, replaced, n_skipped = {}, [], [], 0
    for (position, id, _text), label in answers:
        if position not in earlier:
            new[position] = label
            n_skipped += label is None
        elif earlier[position] != label:
            new[position] = label
            replaced.append(position)
            changed.append(Change(id, earlier[position], label))
    withdraw(db, replaced)
    rows = ((position, new[position]) for position in sorted(new))
    db.executemany("INSERT INTO answers VALUES (?, ?)", counted(rows, "Storing", len(new)))
    n_labelled = len(new) - len(changed) - n_skipped
    return Report(n_labelled, n_skipped, len(answers) - len(new), 0, changed)


def withdraw(db: sqlite3.Connection, positions: list[int]) -> None:
    """Leave these rows with no answer."""
    listed = [json.dumps(positions)]
    db.execute(f"INSERT INTO replaced SELECT * FROM answers WHERE position IN {LISTED}", listed)
    db.execute(f"DELETE FROM answers WHERE position IN {LISTED}", listed)


def count_unknown(db: sqlite3.Connection, answers: list[Answer]) -> int:
    """Count the answers that the campaign doesn't have and never had."""
    known = ever_given(db, [row.position for row, _label in answers])
    return sum((row.position, label) not in known for row, label in answers)


def ever_given(db: sqlite3.Connection, positions: list[int]) -> set[tuple[int, str | None]]:
    """Return the position and label of each answer that these rows have, or once had."""
    return {*_stored(db, "answers", positions), *_stored(db, "replaced", positions)}


def _stored(db: sqlite3.Connection, table: str, positions: list[int]) -> sqlite3.Cursor:
    query = f"SELECT position, label FROM {table} WHERE position IN {LISTED}"
    return db.execute(query, [json.dumps(positions)])
