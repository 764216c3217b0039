"""What the parts of the store share."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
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

    def __init__(self, db: sqlite3.Connection, folder: Path | None = None) -> None:
        self._db, self._folder = db, folder

    def settings(self) -> Settings:
        """Return the settings."""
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

    def _rows(self, clause: str, *values: object) -> Iterator[Row]:
        query = f"SELECT position, rows.id, text FROM rows {clause}"
        return map(Row._make, self._db.execute(query, values))

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self._db.execute(query, values)]
