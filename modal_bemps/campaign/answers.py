"""Recording what people say about rows: a class, or a skip."""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from modal_bemps.campaign.ids import Row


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


def record(db: sqlite3.Connection, answers: Iterable[Answer]) -> Report:
    """Store answers for distinct rows, keeping those that they replace."""
    labelled = skipped = unchanged = 0
    changed = []
    for row, label in answers:
        earlier = db.execute("SELECT label FROM answers WHERE position = ?", row[:1]).fetchone()
        if earlier == (label,):
            unchanged += 1
            continue
        if earlier:
            withdraw(db, row)
            changed.append(Change(row.id, earlier[0], label))
        elif label is None:
            skipped += 1
        else:
            labelled += 1
        db.execute("INSERT INTO answers VALUES (?, ?)", [row.position, label])
    return Report(labelled, skipped, unchanged, 0, changed)


def withdraw(db: sqlite3.Connection, row: Row) -> None:
    """Leave the row with no answer."""
    db.execute("INSERT INTO replaced SELECT * FROM answers WHERE position = ?", row[:1])
    db.execute("DELETE FROM answers WHERE position = ?", row[:1])


def was_recorded(db: sqlite3.Connection, answer: Answer) -> bool:
    """Tell whether the campaign has this answer, or had it once."""
    found = db.execute(
        "SELECT 1 FROM answers WHERE position = ?1 AND label IS ?2 UNION ALL "
        "SELECT 1 FROM replaced WHERE position = ?1 AND label IS ?2",
        [answer.row.position, answer.label],
    )
    return found.fetchone() is not None
