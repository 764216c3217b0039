"""Every query of a campaign's database. ``database`` has the tables and opens the file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import database
from modal_bemps.campaign.store.answers import AnswerQueries
from modal_bemps.campaign.store.offers import OfferQueries
from modal_bemps.campaign.store.queries import Row as Row
from modal_bemps.campaign.store.rounds import RoundQueries
from modal_bemps.campaign.store.rows import RowQueries
from modal_bemps.data.classes import ClassFinder
from modal_bemps.data.finders import finder_for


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


class Store(RowQueries, AnswerQueries, OfferQueries, RoundQueries):
    """A campaign within one transaction."""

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

    def descriptions(self) -> dict[str, str | None]:
        """Return the classes in that order, each with its description."""
        return dict(self._db.execute("SELECT name, description FROM classes ORDER BY number"))

    def set_classes(self, descriptions: Mapping[str, str | None]) -> None:
        """Replace the classes."""
        self._db.execute("DELETE FROM classes")
        query = "INSERT INTO classes (name, description) VALUES (?, ?)"
        self._db.executemany(query, descriptions.items())

    def finder(self) -> ClassFinder:
        """Return what reads this campaign's labels."""
        return finder_for(self.settings().kind, self.classes())

    def add_written(self, digests: dict[str, str], time: float) -> None:
        """Store the digests, by kind, of a file that was written at this time."""
        rows = [(kind, digest, time) for kind, digest in digests.items()]
        self._db.executemany("INSERT OR IGNORE INTO written VALUES (?, ?, ?)", rows)

    def written(self, kind: str) -> dict[str, float]:
        """Return the time of each digest of this kind."""
        return dict(self._db.execute("SELECT digest, time FROM written WHERE kind = ?", [kind]))
