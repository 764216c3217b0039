"""Queries on the log, and on two tables that hold what it says today.

Only ``derive`` writes those tables, from ``log.replay``. They keep status quick as the log grows.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from modal_bemps.campaign.log import Dispute, Entry, RowState, replay
from modal_bemps.campaign.store.classes import ClassQueries
from modal_bemps.campaign.store.queries import LISTED, Row, listed
from modal_bemps.data.cells import folded
from modal_bemps.runtime.progress import progress

_COLUMNS = "position, person, action, label, note, is_review, source, undoes, time"
_ROWS_AT_ONCE = 20_000


class RowLabel(NamedTuple):
    """An answered row. A label of None is a skip."""

    row: Row
    label: str | None
    person: str | None
    note: str | None
    is_confirmed: bool
    dispute: Dispute | None


class AnswerQueries(ClassQueries):
    """What people said."""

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
        write, now = self._label_writer(), time.time()
        values = ((*each[:3], write(each.label), *each[4:8], now) for each in entries)
        self._db.executemany(f"INSERT INTO log ({_COLUMNS}) VALUES (?,?,?,?,?,?,?,?,?)", values)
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

        clause = "" if positions is None else f"WHERE position IN {LISTED}"
        query = f"SELECT {_COLUMNS}, number FROM log {clause} ORDER BY position, number"
        found = self._db.execute(query, [] if positions is None else [listed(positions)])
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
        clause = "" if positions is None else f"WHERE position IN {LISTED}"
        values = [] if positions is None else [listed(positions)]
        return dict(self._db.execute(f"SELECT position, label FROM labels {clause}", values))

    def answered(self, positions: list[int] | None = None) -> list[RowLabel]:
        """Return those of these rows that are answered, or all that are, in the file's order."""
        clause = "" if positions is None else f"WHERE position IN {LISTED}"
        found = self._db.execute(
            "SELECT position, id, text, label, person, note, is_confirmed, dispute "
            f"FROM labels JOIN rows USING (position) {clause} ORDER BY position",
            [] if positions is None else [listed(positions)],
        )
        return [RowLabel(Row(*values[:3]), *values[3:]) for values in found]

    def disputed(self) -> list[int]:
        """Return the rows that people labelled differently, and that nobody has decided."""
        return self._column("SELECT position FROM labels WHERE dispute = 'disputed' ORDER BY 1")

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
            if (current := state.current) is None:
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
            self._db.execute(f"DELETE FROM {table} WHERE position IN {LISTED}", [listed(positions)])
        self._db.executemany("INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?)", labels)
        self._db.executemany("INSERT INTO other_answers VALUES (?, ?, ?, ?)", others)
