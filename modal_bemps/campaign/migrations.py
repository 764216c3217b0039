"""A campaign's tables: those of version 1, and the steps from each version to the next.

All that is known of the older formats is here. A step that was released never changes.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from modal_bemps.campaign.keys import new_keys
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.tables.cells import folded

Step: TypeAlias = str | Callable[[sqlite3.Connection], None]

# A new campaign goes through the migrations too, so that all files are alike.
VERSION_1 = """
CREATE TABLE settings (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE classes (number INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
CREATE TABLE rows (
    position INTEGER PRIMARY KEY,  -- In the file, from 0.
    id TEXT NOT NULL,
    number TEXT,                   -- What a spreadsheet makes of the id, where that differs.
    text TEXT NOT NULL,
    others TEXT NOT NULL           -- The remaining cells, as a JSON list.
);
-- What people said, and what they said before that. A NULL label is a skip.
CREATE TABLE answers (position INTEGER PRIMARY KEY REFERENCES rows, label TEXT);
CREATE TABLE replaced (position INTEGER NOT NULL REFERENCES rows, label TEXT);
-- The batches, in the order offered. An offer with no answer is pending.
CREATE TABLE offers (
    turn INTEGER PRIMARY KEY,
    position INTEGER NOT NULL UNIQUE REFERENCES rows,
    prediction TEXT                -- The model's, made before anybody answered.
);
CREATE TABLE rounds (
    number INTEGER PRIMARY KEY,
    lesson TEXT NOT NULL,          -- A digest of what the round's model was trained on.
    predictions TEXT NOT NULL      -- On the same sample of rows each round, as a JSON list.
);
"""
# Built after the rows are in, which takes one sort and not a search per row.
INDEXES = (
    "CREATE UNIQUE INDEX rows_by_id ON rows (id)",
    "CREATE INDEX rows_by_number ON rows (number) WHERE number IS NOT NULL",
)

_TO_VERSION_2 = (
    "INSERT INTO settings VALUES ('fine_tune', 'true')",
    "INSERT INTO settings SELECT 'n_first_rows', json FROM settings WHERE name = 'n_rows'",
    "ALTER TABLE classes ADD description TEXT",
    "ALTER TABLE answers ADD person TEXT",
    "ALTER TABLE answers ADD note TEXT",
    # Set once somebody has looked at the answer again, so that it is not doubted any more.
    "ALTER TABLE answers ADD is_confirmed INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE replaced ADD person TEXT",
    "ALTER TABLE replaced ADD note TEXT",
    # 'pick', 'check' or 'find'. This and the next three are NULL in what version 1 stored.
    "ALTER TABLE offers ADD reason TEXT",
    "ALTER TABLE rounds ADD n_labels INTEGER",
    "ALTER TABLE rounds ADD positions TEXT",
    "ALTER TABLE rounds ADD confidences TEXT",
    # Who has been given a row, and until when it is kept from others. No name is ''.
    """CREATE TABLE claims (
        position INTEGER NOT NULL REFERENCES rows, person TEXT NOT NULL, until REAL NOT NULL,
        PRIMARY KEY (position, person))""",
    # What another person said of a row, beside the label that it had then.
    """CREATE TABLE second_answers (
        position INTEGER NOT NULL REFERENCES rows, person TEXT NOT NULL, label TEXT,
        first_label TEXT, PRIMARY KEY (position, person))""",
    # Digests of a 'file' or of its 'predictions', with the time that its file system gave it.
    """CREATE TABLE IF NOT EXISTS written (
        kind TEXT NOT NULL, digest TEXT PRIMARY KEY, time REAL NOT NULL)""",
)

_TABLES_OF_VERSION_3 = (
    "ALTER TABLE classes RENAME TO old_classes",
    """CREATE TABLE classes (
        number INTEGER PRIMARY KEY, name TEXT NOT NULL, description TEXT, key TEXT,
        removed_after INTEGER, merged_into INTEGER REFERENCES classes)""",
    "INSERT INTO classes (number, name, description) SELECT * FROM old_classes",
    "CREATE TABLE people (folded TEXT PRIMARY KEY, name TEXT NOT NULL)",
    # A label is a number, or a JSON list of classes' numbers. Migrated entries have no time.
    """CREATE TABLE log (
        number INTEGER PRIMARY KEY, position INTEGER NOT NULL REFERENCES rows,
        person TEXT NOT NULL, action TEXT NOT NULL, label TEXT, note TEXT,
        is_review INTEGER NOT NULL, source TEXT, undoes INTEGER REFERENCES log, time REAL)""",
    "CREATE INDEX log_by_position ON log (position)",
    *(
        f"CREATE TRIGGER log_refuses_{change} BEFORE {change} ON log "
        "BEGIN SELECT RAISE(ABORT, 'the log is only added to'); END"
        for change in ("update", "delete")
    ),
    # These two are derived from the log: the answer that counts, and those that stand beside it.
    """CREATE TABLE labels (
        position INTEGER PRIMARY KEY REFERENCES rows, label TEXT, person TEXT, note TEXT,
        is_confirmed INTEGER NOT NULL, dispute TEXT)""",
    """CREATE TABLE other_answers (
        position INTEGER NOT NULL REFERENCES rows, person TEXT NOT NULL, label TEXT,
        first_label TEXT, PRIMARY KEY (position, person))""",
)


def _settings(db: sqlite3.Connection) -> dict[str, Any]:
    return {name: json.loads(text) for name, text in db.execute("SELECT name, json FROM settings")}


class _StoredAnswer(NamedTuple):
    """A row of version 2's answers, replaced answers or second answers."""

    person: str
    label: str | None
    note: str | None
    is_confirmed: bool
    first_label: str | None


def _fill_the_log(db: sqlite3.Connection) -> None:
    numbers = dict(db.execute("SELECT name, number FROM classes ORDER BY number"))
    keys = new_keys(list(numbers), taken=[])
    db.executemany("UPDATE classes SET key = ?2 WHERE name = ?1", keys.items())
    kind = _settings(db).get("kind", "class")

    @cache
    def person(name: str) -> str:
        db.execute("INSERT OR IGNORE INTO people VALUES (?, ?)", [folded(name), name])
        query = "SELECT name FROM people WHERE folded = ?"
        return str(db.execute(query, [folded(name)]).fetchone()[0])

    @cache
    def logged(label: str | None) -> str | None:
        if label is None or kind == "number":
            return label
        names = [label]
        if kind == "labels":
            names = [] if label == "(none)" else label.split(";")
        for name in names:
            if name not in numbers:  # The history has classes that were renamed or removed.
                query = "INSERT INTO classes (name, removed_after) VALUES (?, 0)"
                numbers[name] = db.execute(query, [name]).lastrowid
        return json.dumps(sorted(numbers[name] for name in names))

    def by_row(table: str, columns: str) -> defaultdict[int, list[_StoredAnswer]]:
        found = defaultdict(list)
        query = f"SELECT position, person, label, {columns} FROM {table} ORDER BY rowid"
        for position, name, *rest in db.execute(query).fetchall():
            found[position].append(_StoredAnswer(person(name or ""), *rest))
        return found

    answers = by_row("answers", "note, is_confirmed, NULL")
    replaced = by_row("replaced", "note, 0, NULL")
    seconds = by_row("second_answers", "NULL, 0, first_label")
    entries = [
        (at, answer.person, action, logged(answer.label), answer.note, answer.is_confirmed)
        for at in sorted({*answers, *replaced, *seconds})
        for action, answer in _entries(replaced[at], seconds[at], *answers[at])
    ]
    columns = "position, person, action, label, note, is_review"
    db.executemany(f"INSERT INTO log ({columns}) VALUES (?, ?, ?, ?, ?, ?)", entries)
    for (name,) in db.execute("SELECT DISTINCT person FROM claims").fetchall():
        db.execute("UPDATE OR REPLACE claims SET person = ? WHERE person = ?", [person(name), name])


def _entries(
    replaced: list[_StoredAnswer],
    seconds: list[_StoredAnswer],
    current: _StoredAnswer | None = None,
) -> Iterator[tuple[str, _StoredAnswer]]:
    """Yield the entries that leave a row with its label, its second answers and its history."""
    if current is None:
        yield from (("replaced", answer) for answer in [*replaced, *seconds])
        return
    first = _first_answer(replaced, seconds, current) if seconds else current
    beside = [answer for answer in seconds if answer.person != first.person]
    history = [*replaced, *(answer for answer in seconds if answer.person == first.person)]
    yield from (("replaced", answer) for answer in history if answer != first)
    yield from (("answer" if answer.label else "skip", answer) for answer in [first, *beside])
    differs = any(answer.label not in (None, first.label) for answer in beside)
    if first is not current or (differs and current.is_confirmed):
        yield "decision", current


def _first_answer(
    replaced: list[_StoredAnswer], seconds: list[_StoredAnswer], current: _StoredAnswer
) -> _StoredAnswer:
    """Return the answer that the second ones were given beside, as far as it still stands."""
    label = seconds[0].first_label
    second_people = {answer.person for answer in seconds}
    if label is None or (label == current.label and current.person not in second_people):
        return current
    earlier = [answer for answer in replaced if answer.person not in second_people]
    # A rename changed the second answers, but not the history.
    alike = [answer for answer in earlier if answer.label == label] or earlier[:1]
    if not alike:
        return current
    is_own_change = alike[-1].person == current.person and not current.is_confirmed
    return current if is_own_change and current.label else alike[-1]._replace(label=label)


_TO_VERSION_3: tuple[Step, ...] = (
    *_TABLES_OF_VERSION_3,
    _fill_the_log,
    *(f"DROP TABLE {name}" for name in ("old_classes", "answers", "replaced", "second_answers")),
)


def _describe_the_offers(db: sqlite3.Connection) -> None:
    settings = _settings(db)
    # The file was at least as long as the furthest row that had been offered.
    db.execute(
        """UPDATE offers SET n_rows = max(?, known.furthest + 1),
            log_version = (SELECT coalesce(max(number), 0) FROM log)
        FROM (SELECT turn, max(position) OVER (ORDER BY turn) AS furthest FROM offers) AS known
        WHERE offers.turn = known.turn""",
        [settings.get("n_first_rows")],
    )
    # Among more than two classes, the offers may have been ranked for another one than today's.
    numbers = dict(db.execute("SELECT name, number FROM classes WHERE removed_after IS NULL"))
    number = numbers.get(settings.get("find"))
    if len(numbers) <= 2 and number is not None:
        db.execute("UPDATE offers SET ranked_for = ? WHERE reason = 'find'", [f"[{number}]"])


def _fill_the_rounds(db: sqlite3.Connection) -> None:
    settings = _settings(db)
    kind = NumericLabel() if settings.get("kind") == "number" else ClassLabel()
    classes = dict(db.execute("SELECT name, number FROM classes WHERE removed_after IS NULL"))
    (log_version,) = db.execute("SELECT coalesce(max(number), 0) FROM log").fetchone()
    query = (
        "SELECT number, n_labels, positions, predictions, confidences FROM old_rounds ORDER BY 1"
    )
    before: dict[int, str] | None = None
    for number, n_labels, *lists in db.execute(query):
        positions, labels, confidences = (json.loads(each or "null") for each in lists)
        model = ""
        if positions is None:
            # Version 1 predicted the same rows in every round, and may have trained on them.
            # Under a model's name of their own, its rounds never give a figure.
            model = "version 1"
            rng = np.random.default_rng(settings.get("random_state", 0))
            positions = sorted(rng.permutation(settings["n_first_rows"])[:1000].tolist())
        now = {at: label for at, label in zip(positions, labels, strict=True) if label}
        pairs = [(label, now[at]) for at, label in (before or {}).items() if at in now]
        changed = kind.share_changed(*zip(*pairs, strict=True)) if pairs else 1.0
        content = {
            "positions": positions,
            "predictions": labels,
            "confidences": confidences or [None] * len(labels),
            "held_out": [],
            "copies": [],
            "n_texts": len(labels),
            "missed": {},
        }
        # A sample that has none of the appended rows is older than they are.
        is_older = max(positions, default=0) < settings["n_first_rows"]
        n_rows = settings["n_first_rows" if is_older else "n_rows"]
        header = (
            number,
            model,
            n_labels or 0,
            n_rows,
            log_version,
            None if before is None else changed,
        )
        values = [*header, json.dumps(classes), json.dumps(content)]
        db.execute("INSERT INTO rounds VALUES (?, '', ?, NULL, ?, ?, ?, ?, ?, ?)", values)
        before = now


_TO_VERSION_4: tuple[Step, ...] = (
    """UPDATE settings SET json = '"multi_label"' WHERE json = '"labels"' AND name = 'kind'""",
    # Version 1 offered picks alone, and gave each batch out at once, to nobody by name.
    """INSERT OR IGNORE INTO claims SELECT position, '', 0 FROM offers
        WHERE reason IS NULL AND position NOT IN (SELECT position FROM log)""",
    "UPDATE offers SET reason = 'pick' WHERE reason IS NULL",
    "ALTER TABLE offers ADD n_rows INTEGER",
    "ALTER TABLE offers ADD ranked_for TEXT",
    "ALTER TABLE offers ADD log_version INTEGER",
    _describe_the_offers,
    "ALTER TABLE rounds RENAME TO old_rounds",
    # The two large columns come last, so that the others are read without them.
    """CREATE TABLE rounds (
        number INTEGER PRIMARY KEY, digest TEXT NOT NULL, model TEXT NOT NULL,
        classes_digest TEXT, n_labels INTEGER NOT NULL, n_rows INTEGER NOT NULL,
        log_version INTEGER NOT NULL, changed REAL,
        classes TEXT NOT NULL, content TEXT NOT NULL)""",
    _fill_the_rounds,
    "DROP TABLE old_rounds",
    "DELETE FROM written WHERE kind = 'predictions'",
    "ALTER TABLE written DROP COLUMN time",
)

_TO_VERSION_5: tuple[Step, ...] = (
    # One line at most: when the predictions were frozen.
    "CREATE TABLE audit (classes_digest TEXT NOT NULL, log_version INTEGER NOT NULL)",
    # A row gets a step when it can no longer be drawn, and a stake if it was drawn.
    """CREATE TABLE frozen (
        position INTEGER PRIMARY KEY REFERENCES rows, class INTEGER NOT NULL REFERENCES classes,
        doubt REAL NOT NULL, step INTEGER, chance REAL, stake REAL)""",
    "CREATE INDEX frozen_by_step ON frozen (step) WHERE step IS NOT NULL",
    # The rows that are parts of a long document. Only the first holds the document's other cells.
    """CREATE TABLE passages (
        position INTEGER PRIMARY KEY REFERENCES rows, document TEXT NOT NULL,
        ordinal INTEGER NOT NULL, n_passages INTEGER NOT NULL)""",
    "CREATE INDEX passages_by_document ON passages (document)",
)
MIGRATIONS: tuple[tuple[Step, ...], ...] = (
    _TO_VERSION_2,
    _TO_VERSION_3,
    _TO_VERSION_4,
    _TO_VERSION_5,
)
