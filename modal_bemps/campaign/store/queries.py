"""What the parts of the store share."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from modal_bemps.campaign.settings import Settings

LISTED = "(SELECT value FROM json_each(?))"  # One query is far faster than one per row.


class Row(NamedTuple):
    """A stored row."""

    position: int
    id: str
    text: str


def listed(positions: Iterable[int]) -> str:
    """Return the argument of ``LISTED``."""
    return json.dumps(list(map(int, positions)))


class Queries:
    """A campaign within one transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def settings(self) -> Settings:
        """Return the settings."""
        stored = self._db.execute("SELECT name, json FROM settings")
        return Settings(**{name: json.loads(value) for name, value in stored})

    def _rows(self, clause: str, *values: object) -> Iterator[Row]:
        query = f"SELECT position, rows.id, text FROM rows {clause}"
        return map(Row._make, self._db.execute(query, values))

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self._db.execute(query, values)]
