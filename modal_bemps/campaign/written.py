"""Digests of what a campaign wrote, which tell its own output from an edited one."""

import hashlib
import json
import os
import sqlite3
from contextlib import suppress
from pathlib import Path

import pandas as pd

from modal_bemps.campaign.store import Settings, classes_in, transaction
from modal_bemps.data.classes import ClassFinder

# Made on first use, since format version 1 doesn't require it.
_TABLE = """CREATE TABLE IF NOT EXISTS written (
    kind TEXT NOT NULL,  -- 'file' or 'predictions'
    digest TEXT PRIMARY KEY,
    time REAL NOT NULL   -- The file's, as its file system gave it.
)"""


def remember(folder: Path, file: Path, predictions: pd.DataFrame | None) -> None:
    """Note a file that was just written, and the predictions in it."""
    with suppress(OSError):  # A campaign that is read-only can still be exported.
        digests = {"file": _file_digest(file)}
        if predictions is not None:
            digests["predictions"] = _digest(predictions.prediction, predictions.confidence)
        with transaction(folder, writes=True) as db:
            db.execute(_TABLE)
            rows = [(kind, digest, file.stat().st_mtime) for kind, digest in digests.items()]
            db.executemany("INSERT OR IGNORE INTO written VALUES (?, ?, ?)", rows)


def is_untouched(db: sqlite3.Connection, file: Path) -> bool:
    """Tell whether we wrote these very bytes under this name."""
    return _file_digest(file) in _times(db, "file")


def are_our_predictions(db: sqlite3.Connection, file: Path, table: pd.DataFrame) -> bool:
    """Check the columns prediction and confidence. The column "at" has the rows' positions."""
    table, finder = table.sort_values("at"), ClassFinder(classes_in(db))
    classes = table.prediction.map(finder.find)
    confidences = pd.to_numeric(table.confidence.str.replace(",", "."), errors="coerce")
    times = _times(db, "predictions")
    if any(when <= file.stat().st_mtime for when in times.values()):
        return _digest(classes, confidences) in times
    # Older than every digest, so perhaps from release 0.1, which kept none.
    is_plausible = classes.notna().all() and confidences.between(0, 1).all()
    return len(table) == Settings.read(db).n_rows and bool(is_plausible)


def _times(db: sqlite3.Connection, kind: str) -> dict[str, float]:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'written'").fetchone():
        return {}
    return dict(db.execute("SELECT digest, time FROM written WHERE kind = ?", [kind]))


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        named = hashlib.sha256(os.fsencode(file.name) + b"\0")
        return hashlib.file_digest(stream, lambda: named).hexdigest()


def _digest(classes: pd.Series, confidences: pd.Series) -> str:
    content = [classes.tolist(), [f"{confidence:.4f}" for confidence in confidences.tolist()]]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
