"""Every query of a campaign's database. ``database`` has the tables and opens the file."""

import json
from collections.abc import Iterator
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


@contextmanager
def open_store(folder: Path, *, writes: bool = False) -> Iterator["Store"]:
    """Yield one consistent view. What is written is on disk at the end, or none of it is."""
    with database.transaction(folder, writes=writes) as db:
        yield Store(db, folder)


@contextmanager
def new_store(folder: Path) -> Iterator["Store"]:
    """Yield an empty campaign to fill. It is a temporary file, renamed on success."""
    with database.creating(folder) as db:
        yield Store(db, folder)


class Store(RowQueries, AnswerQueries, OfferQueries, RoundQueries):
    """A campaign within one transaction."""

    def set_settings(self, settings: Settings) -> None:
        """Replace the settings."""
        values = [(name, json.dumps(value)) for name, value in asdict(settings).items()]
        self._db.executemany("REPLACE INTO settings VALUES (?, ?)", values)

    def add_written(self, digests: dict[str, str], time: float) -> None:
        """Store the digests, by kind, of a file that was written at this time."""
        rows = [(kind, digest, time) for kind, digest in digests.items()]
        self._db.executemany("INSERT OR IGNORE INTO written VALUES (?, ?, ?)", rows)

    def written(self, kind: str) -> dict[str, float]:
        """Return the time of each digest of this kind."""
        return dict(self._db.execute("SELECT digest, time FROM written WHERE kind = ?", [kind]))
