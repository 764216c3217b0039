"""Queries on what people said. An answer is a label, or None for a skip."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from modal_bemps.campaign.store.queries import LISTED, Queries, Row, listed
from modal_bemps.data.limits import with_progress

_TO_HISTORY = "INSERT INTO replaced SELECT position, label, person, note FROM answers"
_LABEL_COLUMNS = (
    ("answers", "label"),
    ("second_answers", "label"),
    ("second_answers", "first_label"),
    ("offers", "prediction"),
)


class Given(NamedTuple):
    """An answered row."""

    row: Row
    label: str | None
    person: str | None
    note: str | None
    is_confirmed: bool


class SecondAnswer(NamedTuple):
    """Another person's label for a row, and the label that the row had then."""

    position: int
    person: str
    label: str
    first_label: str


class AnswerQueries(Queries):
    """A row has one answer that counts. Those that it replaced are kept."""

    def answers(self, positions: list[int] | None = None) -> dict[int, str | None]:
        """Return the answers that these rows have, or that all have."""
        if positions is None:
            return dict(self._db.execute("SELECT position, label FROM answers"))
        return dict(self._answers_in("answers", positions))

    def answers_ever_given(self, positions: list[int]) -> set[tuple[int, str | None]]:
        """Return the position and label of each answer that these rows have, or once had."""
        tables = ("answers", "replaced", "second_answers")
        return {answer for table in tables for answer in self._answers_in(table, positions)}

    def answered(self, positions: list[int] | None = None) -> list[Given]:
        """Return those of these rows that are answered, or all that are, in the file's order."""
        clause = "" if positions is None else f"WHERE position IN {LISTED}"
        found = self._db.execute(
            "SELECT position, id, text, label, person, note, is_confirmed "
            f"FROM answers JOIN rows USING (position) {clause} ORDER BY position",
            [] if positions is None else [listed(positions)],
        )
        return [Given(Row(*values[:3]), *values[3:]) for values in found]

    def answer_counts(self) -> dict[str | None, int]:
        """Return how many rows have each answer."""
        return dict(self._db.execute("SELECT label, count(*) FROM answers GROUP BY label"))

    def person_counts(self) -> dict[str, int]:
        """Return how many answers each named person has given."""
        people = "SELECT person FROM answers UNION ALL SELECT person FROM second_answers"
        query = f"SELECT person, count(*) FROM ({people}) WHERE person != '' GROUP BY person"
        return dict(self._db.execute(query))

    def has_names_and_notes(self) -> tuple[bool, bool]:
        """Tell whether any answer has a person's name, and whether any has a note."""
        names, notes = self._db.execute("SELECT count(person), count(note) FROM answers").fetchone()
        return names > 0, notes > 0

    def add_answers(self, answers: Sequence[tuple[int, str | None]], person: str = "") -> None:
        """Store answers, by position, for rows that have none."""
        rows = ((*each, person or None) for each in with_progress(answers, "Storing", len(answers)))
        self._db.executemany("INSERT INTO answers (position, label, person) VALUES (?, ?, ?)", rows)

    def withdraw_answers(self, positions: list[int]) -> None:
        """Leave these rows with no answer, and keep the old ones in the history."""
        self._db.execute(f"{_TO_HISTORY} WHERE position IN {LISTED}", [listed(positions)])
        self._db.execute(f"DELETE FROM answers WHERE position IN {LISTED}", [listed(positions)])

    def replace_labels(self, new_labels: dict[str, str | None]) -> None:
        """Change labels everywhere at once, keeping the old ones. None leaves a row open again."""
        pairs, old = [json.dumps(new_labels)], "(SELECT key FROM json_each(?1))"
        self._db.execute(f"{_TO_HISTORY} WHERE label IN {old}", pairs)
        gone = "(SELECT key FROM json_each(?1) WHERE value IS NULL)"
        for table, column in _LABEL_COLUMNS:
            if table != "offers":
                self._db.execute(f"DELETE FROM {table} WHERE {column} IN {gone}", pairs)
            new = f"(SELECT value FROM json_each(?1) WHERE key = {column})"
            self._db.execute(f"UPDATE {table} SET {column} = {new} WHERE {column} IN {old}", pairs)

    def labels_in_use(self) -> list[str]:
        """Return every label that an answer or a suggestion has."""
        each = (f"SELECT {column} AS label FROM {table}" for table, column in _LABEL_COLUMNS)
        return self._column(f"SELECT label FROM ({' UNION '.join(each)}) WHERE label IS NOT NULL")

    def set_note(self, position: int, note: str) -> None:
        """Put a note on a row's answer, in place of any that it has."""
        self._db.execute("UPDATE answers SET note = ? WHERE position = ?", [note or None, position])

    def confirm(self, positions: list[int], is_confirmed: bool = True) -> None:
        """Mark these rows' answers as looked at again, or take the mark away."""
        query = f"UPDATE answers SET is_confirmed = ? WHERE position IN {LISTED}"
        self._db.execute(query, [is_confirmed, listed(positions)])

    def second_turns(self, person: str) -> dict[int, tuple[bool, str | None]]:
        """Return the rows that another has labelled, and that this person was given as well.

        With each comes whether this person has answered it too, and how.
        """
        found = self._db.execute(
            "SELECT position, s.person IS NOT NULL, s.label FROM ("
            "  SELECT position, person FROM claims WHERE person = ?1"
            "  UNION SELECT position, person FROM second_answers WHERE person = ?1) "
            "LEFT JOIN second_answers s USING (position, person) JOIN answers a USING (position) "
            "WHERE a.label IS NOT NULL AND coalesce(a.person, '') != ?1",
            [person],
        )
        return {position: (bool(is_answered), label) for position, is_answered, label in found}

    def set_second_answer(self, position: int, person: str, label: str | None) -> None:
        """Store another person's answer beside the one that counts."""
        query = "REPLACE INTO second_answers SELECT position, ?, ?, label FROM answers"
        self._db.execute(f"{query} WHERE position = ?", [person, label, position])

    def withdraw_second_answer(self, position: int, person: str) -> bool:
        """Take it back, and tell whether there was one."""
        query = "DELETE FROM second_answers WHERE position = ? AND person = ?"
        return self._db.execute(query, [position, person]).rowcount > 0

    def second_answers(self) -> list[SecondAnswer]:
        """Return those that are no skips."""
        query = "SELECT position, person, label, first_label FROM second_answers"
        return list(map(SecondAnswer._make, self._db.execute(f"{query} WHERE label IS NOT NULL")))

    def _answers_in(self, table: str, positions: list[int]) -> list[tuple[int, str | None]]:
        query = f"SELECT position, label FROM {table} WHERE position IN {LISTED}"
        return self._db.execute(query, [listed(positions)]).fetchall()
