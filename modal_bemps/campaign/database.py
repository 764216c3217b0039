"""A campaign's SQLite file: creating it, upgrading it, and transactions on it."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path, PurePath
from urllib.parse import quote

from filelock import FileLock

from modal_bemps.campaign.migrations import MIGRATIONS
from modal_bemps.runtime.files import atomic_write

FILE = "campaign.sqlite"

_APPLICATION_ID = int.from_bytes(b"BMPS")
_PRIVATE_FOLDER, _PRIVATE_FILE = 0o700, 0o600
_TIMEOUT = 120  # Seconds to wait for another command's transaction.
_DURABLE = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON"  # The latter is for macOS.
# Of version 1. A new campaign goes through the migrations too, so that all files are alike.
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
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
_INDEXES = (
    "CREATE UNIQUE INDEX rows_by_id ON rows (id)",
    "CREATE INDEX rows_by_number ON rows (number) WHERE number IS NOT NULL",
)


def check_absent(folder: Path) -> None:
    """Refuse a file, or a folder that already holds a campaign."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file. Name the campaign's folder, then the table.")
    if (folder / FILE).exists():
        raise FileExistsError(
            f"{folder} already holds a campaign, and it is left as it is. Name another folder, "
            "or use update to add classes or change the model."
        )


@contextmanager
def creating(folder: Path) -> Iterator[sqlite3.Connection]:
    """Yield an empty campaign to fill. It is a temporary file, renamed on success."""
    folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
    draft = folder / f".partial-{FILE}"
    with FileLock(folder / ".lock"):
        check_absent(folder)
        draft.unlink(missing_ok=True)
        try:
            draft.touch(_PRIVATE_FILE)  # The folder may be one that others can read.
            with _clear_errors(folder), closing(sqlite3.connect(draft, isolation_level=None)) as db:
                db.executescript(f"{_DURABLE}; PRAGMA journal_mode = MEMORY; BEGIN; {_SCHEMA}")
                _apply_migrations(db, 1)
                yield db
                for index in _INDEXES:
                    db.execute(index)
                db.execute("COMMIT")
            # SQLite would replay a deleted campaign's journal into the new one.
            (folder / f"{FILE}-journal").unlink(missing_ok=True)
            draft.replace(folder / FILE)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def transaction(folder: Path, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
    """Yield one consistent view. What is written is on disk at the end, or none of it is."""
    file = folder / FILE
    if not file.is_file():
        raise FileNotFoundError(
            f"{folder} holds no campaign: it has no {FILE}. Make one with init."
        )
    with _clear_errors(folder), ExitStack() as stack:
        db = sqlite3.connect(_uri(file), _TIMEOUT, isolation_level=None, uri=True)
        stack.callback(db.close)
        # No write-ahead log: between commands the one file is everything, and can be copied.
        db.executescript(f"{_DURABLE}; PRAGMA trusted_schema = OFF; PRAGMA cache_size = -262144")
        if _version(db, file) <= len(MIGRATIONS):
            if os.access(file, os.W_OK) and os.access(folder, os.W_OK):
                _migrate(db, file)
            else:
                db = stack.enter_context(_upgraded_copy(db, file))
        db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        yield db
        db.execute("COMMIT")


def _uri(file: PurePath) -> str:
    """Escape the whole path: ``as_uri`` makes a network server a host, which SQLite refuses."""
    return f"file:{quote(os.fsencode(file), safe='')}?mode=rw"


def _version(db: sqlite3.Connection, file: Path) -> int:
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise ValueError(f"{file} is not a modal_bemps campaign.")
    version, latest = db.execute("PRAGMA user_version").fetchone()[0], 1 + len(MIGRATIONS)
    if not 1 <= version <= latest:
        raise ValueError(
            f"{file} has format version {version}, and this modal_bemps reads up to version "
            f"{latest}. Upgrade modal_bemps."
        )
    return int(version)


def _migrate(db: sqlite3.Connection, file: Path) -> None:
    """Bring the file to the latest version in one transaction, and keep a copy of it as it was."""
    db.execute("BEGIN IMMEDIATE")
    if (version := _version(db, file)) <= len(MIGRATIONS):  # Or another command was quicker.
        with (
            atomic_write(file.with_name(f"{file.stem}.version-{version}{file.suffix}")) as draft,
            closing(sqlite3.connect(_uri(file), uri=True)) as source,
            closing(sqlite3.connect(draft)) as backup,
        ):
            shutil.copymode(file, draft)
            source.backup(backup)
        _apply_migrations(db, version)
    db.execute("COMMIT")


@contextmanager
def _upgraded_copy(db: sqlite3.Connection, file: Path) -> Iterator[sqlite3.Connection]:
    """A read-only file of an older version is read through a temporary copy, read-only too."""
    with closing(sqlite3.connect("", isolation_level=None)) as copy:
        db.backup(copy)
        copy.execute("PRAGMA trusted_schema = OFF")
        _apply_migrations(copy, _version(copy, file))
        copy.execute("PRAGMA query_only = ON")
        yield copy


def _apply_migrations(db: sqlite3.Connection, version: int) -> None:
    for step in chain.from_iterable(MIGRATIONS[version - 1 :]):
        db.execute(step) if isinstance(step, str) else step(db)
    from modal_bemps.campaign.store import Store

    Store(db).derive()
    db.execute(f"PRAGMA user_version = {1 + len(MIGRATIONS)}")


@contextmanager
def _clear_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        file, code = folder / FILE, getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            raise TimeoutError(
                f"Another program has kept {file} locked for {_TIMEOUT} seconds, so nothing was "
                "changed. Try again once it has finished."
            ) from error
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise ValueError(f"{file} is damaged or is not a campaign: {error}.") from error
        if isinstance(error, sqlite3.OperationalError):
            raise OSError(
                f"Cannot use {file}: {error}. Check that the disk is not full and that the folder "
                "is writable. This step changed nothing, and all earlier labels are kept."
            ) from error
        raise
