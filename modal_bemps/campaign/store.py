"""Every query of a campaign's database. ``database`` has the tables and opens the file."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from modal_bemps.campaign import database
from modal_bemps.data.limits import with_progress

_ROWS = "SELECT position, id, text FROM rows"
_LISTED = "(SELECT value FROM json_each(?))"  # One query is far faster than one per row.


class Row(NamedTuple):
    """A stored row."""

    position: int
    id: str
    text: str


@dataclass(frozen=True)
class Settings:
    """What ``init`` was told, and what it found in the file."""

    source: str | None
    n_rows: int
    columns: list[str]
    id_column: str | None
    text_column: str
    label_column: str | None
    model: str | None
    strategy: str
    batch_size: int
    random_state: int

    @property
    def other_columns(self) -> list[str]:
        """The columns that are neither the id nor the text."""
        return [name for name in self.columns if name not in (self.id_column, self.text_column)]


@contextmanager
def open_store(folder: Path, *, writes: bool = False) -> Iterator["Store"]:
    """Yield one consistent view. What is written is on disk at the end, or none of it is."""
    with database.transaction(folder, writes=writes) as db:
        yield Store(db)


@contextmanager
def new_store(folder: Path) -> Iterator["Store"]:
    """Yield an empty campaign to fill. It is a temporary file, renamed on success."""
    with database.creating(folder) as db:
        yield Store(db)


class Store:
    """A campaign within one transaction. An answer is a label, or None for a skip."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    # Settings and classes

    def settings(self) -> Settings:
        """Return the settings."""
        stored = self._db.execute("SELECT name, json FROM settings")
        return Settings(**{name: json.loads(value) for name, value in stored})

    def set_settings(self, settings: Settings) -> None:
        """Replace the settings."""
        values = [(name, json.dumps(value)) for name, value in asdict(settings).items()]
        self._db.executemany("REPLACE INTO settings VALUES (?, ?)", values)

    def classes(self) -> list[str]:
        """Return the classes in the order that they were named."""
        return self._column("SELECT name FROM classes ORDER BY number")

    def add_classes(self, names: list[str]) -> None:
        """Append new classes."""
        self._db.executemany("INSERT INTO classes (name) VALUES (?)", zip(names))

    # Rows

    def add_rows(self, rows: Iterable[tuple[int, str, str | None, str, str]], total: int) -> None:
        """Store each row's position, id, id as a number, text, and other cells as JSON."""
        rows = with_progress(rows, "Storing", total)
        self._db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", rows)

    def row(self, id: str) -> Row | None:
        """Return the row that has exactly this id."""
        return next(self._rows("WHERE id = ?", id), None)

    def rows_at(self, positions: Iterable[int]) -> Iterator[Row]:
        """Yield these rows, reading each only when it is asked for."""
        return (next(self._rows("WHERE position = ?", int(at))) for at in positions)

    def rows_with_ids(self, ids: list[str]) -> Iterator[Row]:
        """Yield the rows that have exactly these ids."""
        return with_progress(
            self._rows(f"WHERE id IN {_LISTED}", json.dumps(ids)), "Finding", len(ids)
        )

    def rows_numbered(self, number: str) -> list[Row]:
        """Return the rows whose id is this number, or becomes it in a spreadsheet."""
        return list(self._rows("WHERE id = ?1 OR number = ?1", number))

    def has_ids_that_spreadsheets_change(self) -> bool:
        """Tell whether any id is like 007."""
        return any(self._rows("WHERE number IS NOT NULL LIMIT 1"))

    def cells(self, positions: list[int] | None, total: int) -> list[tuple[Any, ...]]:
        """Return the id, text, label and other cells of the rows at ``positions``, or of all."""
        query = "SELECT rows.id, text, label, others FROM {} LEFT JOIN answers USING (position) "
        if positions is None:
            found = self._db.execute(query.format("rows") + "ORDER BY position")
        else:
            listed = query.format("json_each(?) JOIN rows ON rows.position = value")
            found = self._db.execute(listed + "ORDER BY key", [json.dumps(positions)])
        return [(*row[:3], *json.loads(row[3])) for row in with_progress(found, "Reading", total)]

    # Answers

    def answers(self, positions: list[int]) -> dict[int, str | None]:
        """Return the answers that these rows have."""
        return dict(self._answers_in("answers", positions))

    def answers_ever_given(self, positions: list[int]) -> set[tuple[int, str | None]]:
        """Return the position and label of each answer that these rows have, or once had."""
        return {*self._answers_in("answers", positions), *self._answers_in("replaced", positions)}

    def add_answers(self, answers: Sequence[tuple[int, str | None]]) -> None:
        """Store answers, by position, for rows that have none."""
        rows = with_progress(answers, "Storing", len(answers))
        self._db.executemany("INSERT INTO answers VALUES (?, ?)", rows)

    def withdraw_answers(self, positions: list[int]) -> None:
        """Leave these rows with no answer, and keep the old ones in the history."""
        listed, chosen = [json.dumps(positions)], f"FROM answers WHERE position IN {_LISTED}"
        self._db.execute(f"INSERT INTO replaced SELECT * {chosen}", listed)
        self._db.execute(f"DELETE {chosen}", listed)

    def answer_counts(self) -> dict[str | None, int]:
        """Return how many rows have each answer."""
        return dict(self._db.execute("SELECT label, count(*) FROM answers GROUP BY label"))

    def answered_texts(self) -> list[tuple[int, str, str | None]]:
        """Return each answered row's position, text and answer, in the file's order."""
        query = "SELECT position, text, label FROM answers JOIN rows USING (position)"
        return self._db.execute(f"{query} ORDER BY position").fetchall()

    # Batches and rounds

    def offered_rows(self) -> Iterator[Row]:
        """Yield every row that was ever in a batch."""
        return self._rows("JOIN offers USING (position)")

    def pending_rows(self) -> list[Row]:
        """Return the rows that were offered and have no answer, in the order offered."""
        unanswered = "position NOT IN (SELECT position FROM answers)"
        return list(self._rows(f"JOIN offers USING (position) WHERE {unanswered} ORDER BY turn"))

    def add_offers(self, offers: Iterable[tuple[int, str | None]]) -> None:
        """Store a batch's positions and predictions, except for rows answered meanwhile."""
        self._db.executemany(
            "INSERT INTO offers (position, prediction) SELECT ?1, ?2 "
            "WHERE ?1 NOT IN (SELECT position FROM answers)",
            offers,
        )

    def recent_matches(self, limit: int) -> list[int]:
        """Return 1 or 0 for whether each of the latest predictions equals the label given later."""
        return self._column(
            "SELECT prediction = label FROM offers JOIN answers USING (position) "
            "WHERE prediction IS NOT NULL AND label IS NOT NULL ORDER BY turn DESC LIMIT ?",
            limit,
        )

    def add_round(self, digest: str, predictions: list[str | None]) -> None:
        """Store a model's predictions on the sample, unless the last round had the same model."""
        # After a batch of skips the model is the same one, and "no change" would be a false signal.
        if self._column("SELECT lesson FROM rounds ORDER BY number DESC LIMIT 1") != [digest]:
            values = [digest, json.dumps(predictions)]
            self._db.execute("INSERT INTO rounds VALUES (NULL, ?, ?)", values)

    def round_predictions(self) -> list[list[str]]:
        """Return each round's predictions on the sample."""
        return list(map(json.loads, self._column("SELECT predictions FROM rounds ORDER BY number")))

    # Written files

    def add_written(self, digests: dict[str, str], time: float) -> None:
        """Store the digests, by kind, of a file that was written at this time."""
        self._db.execute(database.WRITTEN_TABLE)
        rows = [(kind, digest, time) for kind, digest in digests.items()]
        self._db.executemany("INSERT OR IGNORE INTO written VALUES (?, ?, ?)", rows)

    def written(self, kind: str) -> dict[str, float]:
        """Return the time of each digest of this kind."""
        if not self._column("SELECT 1 FROM sqlite_master WHERE name = 'written'"):
            return {}
        return dict(self._db.execute("SELECT digest, time FROM written WHERE kind = ?", [kind]))

    def _rows(self, clause: str, *values: object) -> Iterator[Row]:
        return map(Row._make, self._db.execute(f"{_ROWS} {clause}", values))

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self._db.execute(query, values)]

    def _answers_in(self, table: str, positions: list[int]) -> sqlite3.Cursor:
        query = f"SELECT position, label FROM {table} WHERE position IN {_LISTED}"
        return self._db.execute(query, [json.dumps(positions)])
