"""Every query of a campaign's database. ``database`` opens the file, ``migrations`` has its tables.

What people said is one log that is only added to. The tables ``labels`` and ``other_answers``
keep status quick as it grows, and only ``Store.derive`` writes them, from ``log.replay``.
"""

import hashlib
import json
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from modal_bemps.campaign import database
from modal_bemps.campaign.keys import new_keys
from modal_bemps.campaign.log import Dispute, Entry, RowState, replay
from modal_bemps.campaign.settings import Settings
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.kinds import LabelParser
from modal_bemps.runtime.loops import progress
from modal_bemps.tables.cells import folded
from modal_bemps.tables.grids import with_progress

Reason: TypeAlias = Literal["pick", "check", "find", "audit"]
"""Why a row was offered: a strategy picked it, it is a check row, a likely find, or audited."""

_ROWS_AT_ONCE = 20_000

_LIST = "(SELECT value FROM json_each(?))"  # One query is far faster than one per row.
_LOG_COLUMNS = "position, person, action, label, note, is_review, source, undoes, time"
_OTHER_CELLS = (  # A document's first passage holds them for all.
    "coalesce((SELECT first.others FROM passages JOIN rows AS first "
    "ON first.position = passages.position - ordinal + 1 "
    "WHERE passages.position = rows.position), others)"
)
_OFFERS = "JOIN offers USING (position)"
_UNANSWERED = "position NOT IN (SELECT position FROM labels)"
_FROZEN = "frozen JOIN classes ON classes.number = frozen.class"
_UNFREE = "SELECT position FROM labels UNION SELECT position FROM offers"
_CHOSEN_BY_PEOPLE = "position NOT IN (SELECT position FROM offers WHERE reason != 'find')"
# In the conditions below, ?1 is a person, ?2 the time, and ?3 the share that two people label.
_NOT_HELD_BY_ANOTHER = (
    "position NOT IN (SELECT position FROM claims WHERE person != ?1 AND until > ?2)"
)
_LABELLED_BY_OTHERS_ONLY = (
    "label IS NOT NULL AND coalesce(person, '') != ?1 "
    "AND position NOT IN (SELECT position FROM other_answers WHERE person = ?1)"
)
# Multiplicative hashing spreads the share evenly over the file.
_IN_DOUBLE_SHARE = "(position + 1) * 2654435761 % 4294967296 < ?3 * 4294967296"
_DUE_A_SECOND_ANSWER = (
    f"?3 > 0 AND ?1 != '' AND person != ?1 AND label IS NOT NULL AND {_IN_DOUBLE_SHARE} "
    "AND position NOT IN (SELECT position FROM other_answers)"
)


class Row(NamedTuple):
    """A stored row."""

    position: int
    id: str
    text: str


class Passage(NamedTuple):
    """Which part of a long document a row is. A document's passages are consecutive rows."""

    document: str
    """Its id."""
    number: int
    """From 1."""
    n_passages: int


class StoredClass(NamedTuple):
    """A class, which may have been removed or merged into another."""

    number: int
    name: str
    description: str | None
    key: str | None
    removed_after: int | None
    """The number of the log's last entry when it was removed or merged."""
    merged_into: int | None

    @property
    def is_removed(self) -> bool:
        """Whether it is gone."""
        return self.removed_after is not None


class RowLabel(NamedTuple):
    """An answered row. A label of None is a skip."""

    row: Row
    label: str | None
    person: str | None
    note: str | None
    is_confirmed: bool
    dispute: Dispute | None


class Offer(NamedTuple):
    """A row in a batch."""

    position: int
    prediction: str | None
    reason: Reason
    n_rows: int
    """Of the file that it was chosen from."""
    ranked_for: str | None = None
    """The identity of a class, if it was among the likeliest of all free rows to have it."""
    log_version: int = 0
    """The log's last entry when it was stored."""


class Hold(NamedTuple):
    """How many pending rows are kept for a person, and until when. No name is ""."""

    person: str
    n_rows: int
    until: datetime


class RoundHeader(NamedTuple):
    """Which model a round had. It is small, so that all rounds' can be read at once."""

    digest: str
    """Of all that the model was trained on."""
    model: str
    """The engine's identity. Empty in a migrated round, which held no check rows out."""
    classes_digest: str | None
    """Of the classes and their descriptions, without their names, if it is known."""
    n_labels: int
    n_rows: int
    log_version: int
    changed: float | None = None
    """The share of predictions that differ from those of the round before."""
    number: int = 0


class RoundPredictions(NamedTuple):
    """A model's predictions on a random sample."""

    positions: list[int]
    predictions: list[str | None]
    """At a labelled row, with its label left out of the regression but not of the tuning."""
    confidences: list[float | None]
    held_out: list[tuple[int, str | None, float | None]]
    """The same three for labelled check rows, from a model that was fitted without them."""
    copies: list[int]
    """The rows that were predicted with the label of a copy."""
    n_texts: int
    """How many distinct texts the open rows in the sample have."""
    missed: dict[str, float]
    """By class, the share of the open rows that are expected to have it and not to get it."""
    of_new_documents: Sequence[tuple[int, str | None, float | None]] = ()
    """As ``held_out``, for passages, from a model that had no passage of their document."""


class AuditHeader(NamedTuple):
    """The classes and the log's last entry, when an audit's predictions were frozen."""

    classes_digest: str
    log_version: int


class FrozenRow(NamedTuple):
    """A row that was open when the predictions were frozen."""

    position: int
    prediction: str
    doubt: float
    """The model's probability that its prediction is wrong."""
    step: int | None
    """The order in which rows stopped being free to draw."""
    chance: float | None
    stake: float | None
    """Of its draw. A row that was not drawn has None or 0."""


_OFFER_COLUMNS = ", ".join(Offer._fields)


@contextmanager
def open_store(folder: Path, *, writes: bool = False) -> Iterator["Store"]:
    """Yield one consistent view. What is written is on disk at the end, or none of it is."""
    with database.transaction(folder, writes=writes, after_upgrade=_derive_all) as db:
        yield Store(db, folder)


@contextmanager
def new_store(folder: Path) -> Iterator["Store"]:
    """Yield an empty campaign to fill. It is a temporary file, renamed on success."""
    with database.creating(folder) as db:
        yield Store(db, folder)


class Store:
    """A campaign within one transaction."""

    def __init__(self, db: sqlite3.Connection, folder: Path | None = None) -> None:
        self._db = db
        self._folder = folder

    def settings(self) -> Settings:
        """Return the settings, with the folder where the images are today."""
        stored = self._db.execute("SELECT name, json FROM settings")
        settings = Settings(**{name: json.loads(value) for name, value in stored})
        if not (self._folder and settings.images_from_campaign):
            return settings
        beside = (self._folder / settings.images_from_campaign).resolve()
        if str(beside) != settings.image_folder:  # The campaign was moved, and its images may be.
            first_rows = self._column("SELECT text FROM rows ORDER BY position LIMIT 20")
            if any((beside / path).is_file() for path in first_rows):
                return replace(settings, image_folder=str(beside))
        return settings

    def set_settings(self, settings: Settings) -> None:
        """Replace the settings."""
        values = [(name, json.dumps(value)) for name, value in asdict(settings).items()]
        self._db.executemany("REPLACE INTO settings VALUES (?, ?)", values)

    # Rows. They and their cells are only ever added.

    def add_rows(self, rows: Iterable[tuple[int, str, str | None, str, str]], total: int) -> None:
        """Store each row's position, id, id as a number, text, and other cells as JSON."""
        rows = with_progress(rows, "Storing", total)
        self._db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", rows)

    def set_other_cells(self, cells: Iterable[str], total: int) -> None:
        """Replace every row's other cells, as JSON in the file's order, after a join."""
        values = with_progress(enumerate(cells), "Storing", total)
        self._db.executemany("UPDATE rows SET others = ?2 WHERE position = ?1", values)

    def add_passages(self, passages: Mapping[int, Passage]) -> None:
        """Note which rows, by position, are parts of a document."""
        values = ((position, *passage) for position, passage in passages.items())
        self._db.executemany("INSERT INTO passages VALUES (?, ?, ?, ?)", values)

    def passages(self, positions: Iterable[int] | None = None) -> dict[int, Passage]:
        """Return those of these rows that are parts of a document, or all, in the file's order."""
        clause, values = _only(positions)
        found = self._db.execute(f"SELECT * FROM passages {clause} ORDER BY position", values)
        return {position: Passage(*passage) for position, *passage in found}

    def passages_of(self, document: str) -> list[Row]:
        """Return the passages of the document with this id, or none if there is no such one."""
        clause = "JOIN passages USING (position) WHERE document = ? ORDER BY position"
        return list(self._rows(clause, document))

    def n_documents(self) -> int:
        """Count the rows as they were given, before any was cut into passages."""
        n_later = self._column("SELECT count(*) FROM passages WHERE ordinal > 1")[0]
        return self.settings().n_rows - int(n_later)

    def row(self, id: str) -> Row | None:
        """Return the row that has exactly this id."""
        return next(self._rows("WHERE id = ?", id), None)

    def rows_at(self, positions: Iterable[int]) -> list[Row]:
        """Return these rows, in this order."""
        return list(
            self._rows("JOIN json_each(?) ON position = value ORDER BY key", _as_list(positions))
        )

    def all_rows(self) -> Iterator[Row]:
        """Yield every row, in the file's order."""
        return self._rows("ORDER BY position")

    def open_rows(self) -> Iterator[Row]:
        """Yield the rows that have no answer."""
        return self._rows("WHERE position NOT IN (SELECT position FROM labels)")

    def rows_with_ids(self, ids: list[str]) -> Iterator[Row]:
        """Yield the rows that have exactly these ids."""
        return with_progress(
            self._rows(f"WHERE id IN {_LIST}", json.dumps(ids)), "Finding", len(ids)
        )

    def rows_numbered(self, number: str) -> list[Row]:
        """Return the rows whose id is this number, or becomes it in a spreadsheet."""
        return list(self._rows("WHERE id = ?1 OR number = ?1", number))

    def has_ids_that_spreadsheets_change(self) -> bool:
        """Tell whether any id is like 007."""
        return any(self._rows("WHERE number IS NOT NULL LIMIT 1"))

    def cells(self, positions: list[int] | None, total: int) -> list[tuple[Any, ...]]:
        """Return the id, text, label, person, note, dispute and other cells of these rows."""
        columns = f"rows.id, text, label, person, note, dispute, {_OTHER_CELLS}"
        query = f"SELECT {columns} FROM {{}} LEFT JOIN labels USING (position) "
        if positions is None:
            found = self._db.execute(query.format("rows") + "ORDER BY position")
        else:
            chosen = query.format("json_each(?) JOIN rows ON rows.position = value")
            found = self._db.execute(chosen + "ORDER BY key", [_as_list(positions)])
        return [(*row[:6], *json.loads(row[6])) for row in with_progress(found, "Reading", total)]

    # Classes, in the order that they were named

    def classes_ever(self) -> dict[int, StoredClass]:
        """Return the classes by number, with those that are gone."""
        query = f"SELECT {', '.join(StoredClass._fields)} FROM classes ORDER BY number"
        return {values[0]: StoredClass(*values) for values in self._db.execute(query)}

    def stored_classes(self) -> list[StoredClass]:
        """Return today's classes."""
        return [each for each in self.classes_ever().values() if not each.is_removed]

    def classes(self) -> list[str]:
        """Return the classes' names."""
        return [each.name for each in self.stored_classes()]

    def descriptions(self) -> dict[str, str | None]:
        """Return the classes' names, each with its description."""
        return {each.name: each.description for each in self.stored_classes()}

    def class_numbers(self) -> dict[str, int]:
        """Return the classes' names, each with the number that the log knows it by."""
        return {each.name: each.number for each in self.stored_classes()}

    def classes_digest(self) -> str:
        """Return a digest that changes with the classes and their descriptions, but not names."""
        content = json.dumps([(each.number, each.description) for each in self.stored_classes()])
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def class_identity(self, name: str) -> str:
        """Return what stays the same when this class is renamed, and changes when it is merged."""
        classes = self.classes_ever()
        today = {number: successor(classes, number) for number in classes}
        numbers = [n for n, each in today.items() if each.name == name and not each.is_removed]
        return json.dumps(numbers)

    def parser(self) -> LabelParser:
        """Return what reads this campaign's labels."""
        return LabelParser(self.settings().label_kind, self.classes())

    def add_classes(self, descriptions: Mapping[str, str | None]) -> None:
        """Store new classes. The others keep their keys."""
        taken = [each.key for each in self.stored_classes() if each.key]
        keys = new_keys(list(descriptions), taken)
        self._db.executemany(
            "INSERT INTO classes (name, description, key) VALUES (?, ?, ?)",
            [(name, text, keys.get(name)) for name, text in descriptions.items()],
        )

    def update_class(self, changed: StoredClass) -> None:
        """Replace the class that has this number."""
        self._db.execute("REPLACE INTO classes VALUES (?, ?, ?, ?, ?, ?)", changed)

    def _label_writer(self) -> Callable[[str | None], str | None]:
        """Return what spells a label for the log: a number as it is, and classes by number."""
        kind = self.settings().label_kind
        numbers = self.class_numbers()

        def write(label: str | None) -> str | None:
            if label is None or not numbers:
                return label
            if not isinstance(kind, ClassLabel):
                return kind.renamed(label, lambda name: str(numbers[name]))
            return json.dumps(sorted(numbers[name] for name in kind.classes_in(label)))

        return cache(write)

    def _label_reader(self) -> Callable[[str | None], tuple[str | None, int | None]]:
        """Return what gives a logged label in today's names, and when its last class went."""
        classes = self.classes_ever()
        kind = self.settings().label_kind

        def name_today(number: str) -> str | None:
            today = successor(classes, int(number))
            return None if today.is_removed else today.name

        def read(logged: str | None) -> tuple[str | None, int | None]:
            if logged is None:
                return None, None
            if not isinstance(kind, ClassLabel):  # Spans of the other classes are all still there.
                return kind.renamed(logged, name_today), None
            given = [successor(classes, number) for number in json.loads(logged)]
            kept = [each for each in given if not each.is_removed]
            if kept or not given:
                return kind.format([each.name for each in kept]), None
            void_after = max(each.removed_after or 0 for each in given)
            return kind.format([each.name for each in given]), void_after

        return cache(read)

    # What people said

    def person(self, name: str) -> str:
        """Return a name as it was first spelled, since letter case doesn't tell people apart."""
        spelled = self._column("SELECT name FROM people WHERE folded = ?", folded(name))
        return str(spelled[0]) if spelled else name

    def add_person(self, name: str) -> str:
        """Remember a name's spelling if it is the first, and return the one that counts."""
        self._db.execute("INSERT OR IGNORE INTO people VALUES (?, ?)", [folded(name), name])
        return self.person(name)

    def append(self, entries: Sequence[Entry]) -> None:
        """Add entries to the log, with the present time."""
        write = self._label_writer()
        now = time.time()
        values = ((*each[:3], write(each.label), *each[4:8], now) for each in entries)
        self._db.executemany(f"INSERT INTO log ({_LOG_COLUMNS}) VALUES (?,?,?,?,?,?,?,?,?)", values)
        self.derive({each.position for each in entries})

    def add_first_labels(self, labels: Iterable[tuple[int, str]]) -> None:
        """Store the labels, by position, that new rows came with."""
        self.append([Entry(position, "", "answer", label) for position, label in labels])

    def log_version(self) -> int:
        """Return the latest entry's number."""
        return int(self._column("SELECT coalesce(max(number), 0) FROM log")[0])

    def state(self, position: int) -> RowState:
        """Return where one row stands."""
        return dict(self.states([position])).get(position, RowState())

    def states(self, positions: Iterable[int] | None = None) -> Iterator[tuple[int, RowState]]:
        """Yield those of these rows that have entries, or all that have, in the file's order."""
        read = self._label_reader()

        def entry(values: tuple[Any, ...]) -> Entry:
            label, void_after = read(values[3])
            return Entry._make((*values[:3], label, *values[4:], void_after))

        clause, values = _only(positions)
        query = f"SELECT {_LOG_COLUMNS}, number FROM log {clause} ORDER BY position, number"
        found = self._db.execute(query, values)
        for position, entries in groupby(map(entry, found), lambda each: each.position):
            yield position, replay(list(entries))

    def derive(self, positions: Iterable[int] | None = None) -> None:
        """Bring these rows' labels, or all, into line with the log and the classes."""
        if positions is None:
            positions = self._column("SELECT DISTINCT position FROM log")
        ordered = sorted(positions)
        with progress("Storing", len(ordered), "row") as bar:
            for start in range(0, len(ordered), _ROWS_AT_ONCE):
                part = ordered[start : start + _ROWS_AT_ONCE]
                self._derive(part)
                bar.update(len(part))

    def answers(self, positions: list[int] | None = None) -> dict[int, str | None]:
        """Return the label, or None for a skip, of those of these rows that have one, or of all."""
        clause, values = _only(positions)
        return dict(self._db.execute(f"SELECT position, label FROM labels {clause}", values))

    def answered(self, positions: list[int] | None = None) -> list[RowLabel]:
        """Return those of these rows that are answered, or all that are, in the file's order."""
        clause, values = _only(positions)
        found = self._db.execute(
            "SELECT position, id, text, label, person, note, is_confirmed, dispute "
            f"FROM labels JOIN rows USING (position) {clause} ORDER BY position",
            values,
        )
        return [RowLabel(Row(position, id, text), *answer) for position, id, text, *answer in found]

    def first_labels(self, positions: Iterable[int], since: int) -> dict[int, str]:
        """Return the first label that each of these rows got after that entry, unless undone."""
        labels = {}
        for position, state in self.states(positions):
            undone = {entry.undoes for entry in state.entries}
            for entry in state.ever_said:
                if entry.label and entry.number > since and entry.number not in undone:
                    labels[position] = entry.label
                    break
        return labels

    def answered_by_several(self) -> list[int]:
        """Return the rows that have an answer beside the one that counts."""
        return self._column("SELECT DISTINCT position FROM other_answers")

    def disputed(self) -> list[int]:
        """Return the rows that people labelled differently, and that nobody has decided."""
        return self._column("SELECT position FROM labels WHERE dispute = 'disputed' ORDER BY 1")

    def labelled_before(self, log_version: int) -> list[int]:
        """Return the labelled rows whose label nobody has given or confirmed since that entry."""
        return self._column(
            "SELECT position FROM labels WHERE label IS NOT NULL AND position NOT IN "
            "(SELECT position FROM log WHERE number > ?1 AND label IS NOT NULL AND number NOT IN "
            "(SELECT undoes FROM log WHERE number > ?1 AND undoes IS NOT NULL)) ORDER BY position",
            log_version,
        )

    def answer_counts(self) -> dict[str | None, int]:
        """Return how many rows have each label, and under None how many are skipped."""
        return dict(self._db.execute("SELECT label, count(*) FROM labels GROUP BY label"))

    def person_counts(self) -> dict[str, int]:
        """Return how many rows each named person has answered."""
        people = " UNION ".join(
            f"SELECT position, person FROM {table} WHERE person != ''"
            for table in ("labels", "other_answers")
        )
        return dict(self._db.execute(f"SELECT person, count(*) FROM ({people}) GROUP BY person"))

    def remarks_in_use(self) -> tuple[bool, ...]:
        """Tell whether any row's label has a person's name, a note, and a dispute."""
        query = "SELECT count(person), count(note), count(dispute) FROM labels"
        return tuple(map(bool, self._db.execute(query).fetchone()))

    def label_pairs(self) -> list[tuple[str, str]]:
        """Return each second answer's label, after the first answer's."""
        query = "SELECT first_label, label FROM other_answers WHERE first_label IS NOT NULL"
        return self._db.execute(query).fetchall()

    def _derive(self, positions: list[int]) -> None:
        labels, others = [], []
        for position, state in self.states(positions):
            current = state.current
            if current is None:
                continue
            credit = current.person or None, current.note
            labels.append((position, current.label, *credit, state.is_confirmed, state.dispute))
            first, *seconds = state.labelled or [current]
            others += [
                (position, each.person, each.label, first.label if each in seconds else None)
                for each in state.answers.values()
                if each is not current
            ]
        for table in ("labels", "other_answers"):
            self._db.execute(
                f"DELETE FROM {table} WHERE position IN {_LIST}", [_as_list(positions)]
            )
        self._db.executemany("INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?)", labels)
        self._db.executemany("INSERT INTO other_answers VALUES (?, ?, ?, ?)", others)

    # Offers and claims. An offer with no answer is pending. A claim keeps a row from others.

    def offered_rows(self) -> Iterator[Row]:
        """Yield every row that was ever in a batch."""
        return self._rows(_OFFERS)

    def offers(self, positions: list[int] | None = None) -> list[Offer]:
        """Return these rows' offers, or all, in the order offered."""
        clause, values = _only(positions)
        query = f"SELECT {_OFFER_COLUMNS} FROM offers {clause} ORDER BY turn"
        return list(map(Offer._make, self._db.execute(query, values)))

    def offers_for(self, reason: Reason) -> list[Offer]:
        """Return the offers of one kind."""
        found = self._db.execute(f"SELECT {_OFFER_COLUMNS} FROM offers WHERE reason = ?", [reason])
        return list(map(Offer._make, found))

    def chosen_since(self, log_version: int) -> list[tuple[int, int]]:
        """Return the later entries for rows that were neither picked nor drawn, oldest first.

        Each is the number of a row's first such entry, and its position.
        """
        return self._db.execute(
            "SELECT min(number), position FROM log NOT INDEXED WHERE number > ? "
            f"AND {_CHOSEN_BY_PEOPLE} GROUP BY position ORDER BY 1",
            [log_version],
        ).fetchall()

    def first_entries_of_chosen(self) -> dict[int, int]:
        """Return the first entry's number for each row that was neither picked nor drawn."""
        query = f"SELECT position, min(number) FROM log WHERE {_CHOSEN_BY_PEOPLE} GROUP BY position"
        return dict(self._db.execute(query))

    def n_changed_since(self, log_version: int) -> int:
        """Count the rows with a later entry, except for first answers to picks and check rows."""
        query = (
            "SELECT count(DISTINCT position) FROM log AS late NOT INDEXED WHERE number > ?1 AND "
            f"({_CHOSEN_BY_PEOPLE} OR "
            "EXISTS (SELECT 1 FROM log WHERE position = late.position AND number <= ?1))"
        )
        return int(self._column(query, log_version)[0])

    def reopened(self) -> list[int]:
        """Return the rows that had an answer, and are open again."""
        return self._column("SELECT position FROM log EXCEPT SELECT position FROM labels")

    def checks_left_blank(self) -> list[int]:
        """Return the open check rows whose holder went on to answer a later one."""
        return self._column(
            "WITH latest AS (SELECT coalesce(person, '') AS person, max(turn) AS turn FROM offers "
            "JOIN labels USING (position) WHERE reason = 'check' GROUP BY 1) "
            f"SELECT DISTINCT position FROM claims {_OFFERS} JOIN latest USING (person) "
            f"WHERE reason = 'check' AND offers.turn < latest.turn AND {_UNANSWERED}"
        )

    def pending_rows(self) -> list[Row]:
        """Return the rows that were offered and have no answer, in the order offered."""
        return list(self._rows(f"{_OFFERS} WHERE {_UNANSWERED} ORDER BY turn"))

    def pending_for(self, person: str, now: float) -> list[Row]:
        """Return the pending rows that nobody else holds."""
        clause = f"{_OFFERS} WHERE {_UNANSWERED} AND {_NOT_HELD_BY_ANOTHER} ORDER BY turn"
        return list(self._rows(clause, person, now))

    def due_a_second_answer(self, person: str, now: float) -> list[Row]:
        """Return the rows of the double share that others labelled, and that nobody else holds."""
        share = self.settings().double_share
        if not share:
            return []
        clause = (
            f"{_OFFERS} JOIN labels USING (position) "
            f"WHERE {_DUE_A_SECOND_ANSWER} AND {_NOT_HELD_BY_ANOTHER} ORDER BY turn"
        )
        return list(self._rows(clause, person, now, share))

    def hidden_from(self, person: str) -> set[int]:
        """Return the rows whose label this person must not see, since they are to answer too."""
        given = "position IN (SELECT position FROM claims WHERE person = ?1 AND until > ?2)"
        query = (
            f"SELECT position FROM labels WHERE {given} AND {_LABELLED_BY_OTHERS_ONLY} "
            f"UNION SELECT position FROM labels {_OFFERS} WHERE {_DUE_A_SECOND_ANSWER}"
        )
        return set(self._column(query, person, time.time(), self.settings().double_share))

    def add_offers(self, offers: Iterable[Offer]) -> None:
        """Store a batch, except for rows that were answered or offered meanwhile."""
        self._db.executemany(
            f"INSERT OR IGNORE INTO offers ({_OFFER_COLUMNS}) "
            "SELECT ?1, ?2, ?3, ?4, ?5, (SELECT coalesce(max(number), 0) FROM log) "
            "WHERE ?1 NOT IN (SELECT position FROM labels)",
            (offer[:-1] for offer in offers),
        )

    def rename_predictions(self, renamed: Callable[[str], str | None]) -> None:
        """Change the offers' predictions, as after a class is renamed."""
        found = self._db.execute("SELECT prediction, turn FROM offers WHERE prediction IS NOT NULL")
        values = [(renamed(prediction), turn) for prediction, turn in found]
        self._db.executemany("UPDATE offers SET prediction = ? WHERE turn = ?", values)

    def unclaimed_offers(self) -> list[int]:
        """Return the pending rows that nobody was ever given."""
        unseen = "position NOT IN (SELECT position FROM claims)"
        return self._column(f"SELECT position FROM offers WHERE {_UNANSWERED} AND {unseen}")

    def remove_offers(self, positions: list[int]) -> None:
        """Take these rows out of their batches."""
        self._db.execute(f"DELETE FROM offers WHERE position IN {_LIST}", [_as_list(positions)])

    def claimed(self, person: str, now: float) -> set[int]:
        """Return the rows that this person holds."""
        query = "SELECT position FROM claims WHERE person = ? AND until > ?"
        return set(self._column(query, person, now))

    def given_to(self, person: str) -> set[int]:
        """Return the rows that this person was given and has not answered, however long ago."""
        return set(self._column("SELECT position FROM claims WHERE person = ?", person))

    def holds(self, now: float) -> list[Hold]:
        """Return who holds rows that have no answer."""
        found = self._db.execute(
            f"SELECT person, count(*), max(until) FROM claims WHERE until > ? AND {_UNANSWERED} "
            "GROUP BY person",
            [now],
        )
        return [Hold(name, n, datetime.fromtimestamp(until, UTC)) for name, n, until in found]

    def holders(self, positions: list[int]) -> list[str]:
        """Return the named people who hold any of these rows."""
        query = f"SELECT DISTINCT person FROM claims WHERE position IN {_LIST} AND until > ?"
        return sorted(filter(None, self._column(query, _as_list(positions), time.time())))

    def claim(self, positions: list[int], person: str, until: float) -> None:
        """Keep these rows for a person, at least until then."""
        self._db.executemany(
            "INSERT INTO claims VALUES (?, ?, ?) "
            "ON CONFLICT (position, person) DO UPDATE SET until = max(until, excluded.until)",
            [(position, person, until) for position in positions],
        )

    def end_claims(self, person: str, before: float) -> None:
        """Free the rows that this person would hold until some time before that."""
        query = "UPDATE claims SET until = 0 WHERE person = ? AND until <= ?"
        self._db.execute(query, [person, before])

    def remove_claims(self, positions: list[int], person: str) -> None:
        """Forget that this person was given these rows."""
        query = f"DELETE FROM claims WHERE person = ? AND position IN {_LIST}"
        self._db.execute(query, [person, _as_list(positions)])

    # Rounds. Each keeps the classes' names of its day, and is read in today's.

    def round_headers(self) -> list[RoundHeader]:
        """Return every round's header, oldest first."""
        query = f"SELECT {', '.join(RoundHeader._fields)} FROM rounds ORDER BY number"
        return list(map(RoundHeader._make, self._db.execute(query)))

    def round_predictions(self, number: int) -> RoundPredictions:
        """Return one round's predictions."""
        query = "SELECT classes, content FROM rounds WHERE number = ?"
        classes, content = map(json.loads, self._db.execute(query, [number]).fetchone())
        found = RoundPredictions(**content)
        renamed = self._renamer(classes)
        return found._replace(
            of_new_documents=[
                (at, label and renamed(label), sure) for at, label, sure in found.of_new_documents
            ],
            predictions=[label and renamed(label) for label in found.predictions],
            held_out=[(at, label and renamed(label), sure) for at, label, sure in found.held_out],
            missed={renamed(name): share for name, share in found.missed.items()},
        )

    def add_round(
        self, header: RoundHeader, classes: dict[str, int], predictions: RoundPredictions
    ) -> None:
        """Store a round, with the numbers of the classes that it names."""
        columns = [*RoundHeader._fields[:-1], "classes", "content"]
        self._db.execute(
            f"INSERT INTO rounds ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
            [*header[:-1], json.dumps(classes), json.dumps(predictions._asdict())],
        )

    def remove_round(self, number: int) -> None:
        """Forget a round."""
        self._db.execute("DELETE FROM rounds WHERE number = ?", [number])

    def _renamer(self, numbers: dict[str, int]) -> Callable[[str], str]:
        """Return what gives a round's label in today's names. A removed class stays as it is."""
        classes = self.classes_ever()
        kind = self.settings().label_kind
        names = {name: successor(classes, number).name for name, number in numbers.items()}

        def renamed(label: str) -> str:
            return kind.renamed(label, lambda name: names.get(name, name)) or label

        return cache(renamed)

    # The audit of frozen predictions

    def freeze(self, predictions: Iterable[tuple[int, str, float]]) -> None:
        """Start an audit of rows, each with a class and a doubt, in place of any earlier one."""
        numbers = self.class_numbers()
        self.drop_audit()
        self._db.execute(
            "INSERT INTO audit VALUES (?, ?)", [self.classes_digest(), self.log_version()]
        )
        values = ((position, numbers[name], doubt) for position, name, doubt in predictions)
        self._db.executemany("INSERT INTO frozen (position, class, doubt) VALUES (?, ?, ?)", values)

    def drop_audit(self) -> None:
        """Forget the frozen predictions. The answers that the audit brought stay."""
        self._db.execute("DELETE FROM audit")
        self._db.execute("DELETE FROM frozen")

    def audit_header(self) -> AuditHeader | None:
        """Return when the predictions were frozen, if they were."""
        found = self._db.execute("SELECT classes_digest, log_version FROM audit").fetchone()
        return AuditHeader(*found) if found else None

    def frozen_predictions(self) -> dict[int, str]:
        """Return each frozen row's class, in today's names."""
        return dict(self._db.execute(f"SELECT position, name FROM {_FROZEN}"))

    def used_frozen_rows(self) -> list[FrozenRow]:
        """Return those that have a step, in order, and then the others that are not free."""
        found = self._db.execute(
            f"SELECT position, name, doubt, step, chance, stake FROM {_FROZEN} WHERE position IN "
            f"(SELECT position FROM frozen WHERE step IS NOT NULL UNION {_UNFREE}) "
            "ORDER BY step IS NULL, step, position"
        )
        return list(map(FrozenRow._make, found))

    def free_frozen_doubts(self, stride: int) -> dict[int, float]:
        """Return the doubts of the rows that can be drawn, or of one in so many."""
        query = (
            "SELECT position, doubt FROM frozen WHERE step IS NULL AND position % ? = 0 "
            f"AND position NOT IN ({_UNFREE}) ORDER BY position"
        )
        return dict(self._db.execute(query, [stride]))

    def n_open_frozen_rows(self) -> int:
        """Count the frozen rows that have no answer."""
        answered = "SELECT count(*) FROM labels JOIN frozen USING (position)"
        return int(self._column(f"SELECT (SELECT count(*) FROM frozen) - ({answered})")[0])

    def open_unfrozen_positions(self) -> list[int]:
        """Return the open rows that have no frozen prediction."""
        unfrozen = "position NOT IN (SELECT position FROM frozen)"
        return self._column(f"SELECT position FROM rows WHERE {unfrozen} AND {_UNANSWERED}")

    def add_audit_steps(self, draws: Iterable[tuple[int, float, float]]) -> None:
        """Record draws, each a position, a chance and a stake, after the unfree rows."""
        unfree = self._column(
            f"SELECT position FROM frozen WHERE step IS NULL AND position IN ({_UNFREE})"
        )
        first = self._column(
            "SELECT coalesce(max(step), 0) + 1 FROM frozen WHERE step IS NOT NULL"
        )[0]
        steps = enumerate([*((position, None, None) for position in unfree), *draws], first)
        query = "UPDATE frozen SET step = ?1, chance = ?3, stake = ?4 WHERE position = ?2"
        self._db.executemany(query, ((step, *draw) for step, draw in steps))

    # Files that the campaign wrote

    def add_digest(self, digest: str, kind: str) -> None:
        """Store a digest of a file that was written or added. A known one keeps its kind."""
        self._db.execute("INSERT OR IGNORE INTO written VALUES (?, ?)", [kind, digest])

    def digest_kind(self, digest: str) -> str | None:
        """Return the kind that a digest was stored with, or None if it is unknown."""
        found = self._db.execute("SELECT kind FROM written WHERE digest = ?", [digest]).fetchone()
        return str(found[0]) if found else None

    def _rows(self, clause: str, *values: object) -> Iterator[Row]:
        query = f"SELECT position, rows.id, text FROM rows {clause}"
        return map(Row._make, self._db.execute(query, values))

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self._db.execute(query, values)]


def successor(classes: Mapping[int, StoredClass], number: int) -> StoredClass:
    """Return the class that this one has been merged into, or else itself."""
    found = classes[number]
    return found if found.merged_into is None else successor(classes, found.merged_into)


def _derive_all(db: sqlite3.Connection) -> None:
    Store(db).derive()


def _as_list(positions: Iterable[int]) -> str:
    """Return the argument of ``_LIST``."""
    return json.dumps(list(map(int, positions)))


def _only(positions: Iterable[int] | None) -> tuple[str, list[str]]:
    """Return the clause that keeps these rows, or all, and its arguments."""
    if positions is None:
        return "", []
    return f"WHERE position IN {_LIST}", [_as_list(positions)]
