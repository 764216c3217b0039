"""A campaign's SQLite file: creating it, upgrading it, and transactions on it."""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path, PurePath
from typing import TypeAlias
from urllib.parse import quote

from filelock import FileLock

from modal_bemps.campaign.migrations import INDEXES, MIGRATIONS, VERSION_1
from modal_bemps.runtime.files import atomic_write

FILE = "campaign.sqlite"

AfterUpgrade: TypeAlias = Callable[[sqlite3.Connection], None]
"""Rebuilds the derived tables of a file that was just migrated, in the same transaction."""

_APPLICATION_ID = int.from_bytes(b"BMPS")
_PRIVATE_FOLDER, _PRIVATE_FILE = 0o700, 0o600
_TIMEOUT = 120  # Seconds to wait for another command's transaction.
_DURABLE = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON"  # The latter is for macOS.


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
                db.executescript(f"{_DURABLE}; PRAGMA journal_mode = MEMORY; BEGIN; {VERSION_1}")
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                _apply_migrations(db, 1)
                yield db
                for index in INDEXES:
                    db.execute(index)
                db.execute("COMMIT")
            # SQLite would replay a deleted campaign's journal into the new one.
            (folder / f"{FILE}-journal").unlink(missing_ok=True)
            draft.replace(folder / FILE)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def transaction(
    folder: Path, *, writes: bool, after_upgrade: AfterUpgrade
) -> Iterator[sqlite3.Connection]:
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
        if _version(db, file) < _latest_version():
            if os.access(file, os.W_OK) and os.access(folder, os.W_OK):
                _upgrade(db, file, after_upgrade)
            else:
                db = stack.enter_context(_upgraded_copy(db, file, after_upgrade))
        db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        yield db
        db.execute("COMMIT")


def _uri(file: PurePath) -> str:
    """Return a file's URI. ``as_uri`` would make a network server a host, which SQLite refuses."""
    return f"file:{quote(os.fsencode(file), safe='')}?mode=rw"


def _latest_version() -> int:
    return 1 + len(MIGRATIONS)


def _version(db: sqlite3.Connection, file: Path) -> int:
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise ValueError(f"{file} is not a modal_bemps campaign.")
    (version,) = db.execute("PRAGMA user_version").fetchone()
    latest = _latest_version()
    if not 1 <= version <= latest:
        raise ValueError(
            f"{file} has format version {version}, and this modal_bemps reads up to version "
            f"{latest}. Upgrade modal_bemps."
        )
    return int(version)


def _upgrade(db: sqlite3.Connection, file: Path, after_upgrade: AfterUpgrade) -> None:
    """Bring the file to the latest version in one transaction, and keep a copy of it as it was."""
    db.execute("BEGIN IMMEDIATE")
    version = _version(db, file)
    if version < _latest_version():  # Or another command was quicker.
        with (
            atomic_write(file.with_name(f"{file.stem}.version-{version}{file.suffix}")) as draft,
            closing(sqlite3.connect(_uri(file), uri=True)) as source,
            closing(sqlite3.connect(draft)) as backup,
        ):
            shutil.copymode(file, draft)
            source.backup(backup)
        _apply_migrations(db, version)
        after_upgrade(db)
    db.execute("COMMIT")


@contextmanager
def _upgraded_copy(
    db: sqlite3.Connection, file: Path, after_upgrade: AfterUpgrade
) -> Iterator[sqlite3.Connection]:
    """Yield a temporary copy of a read-only file in the latest version. It is read-only too."""
    with closing(sqlite3.connect("", isolation_level=None)) as copy:
        db.backup(copy)
        copy.execute("PRAGMA trusted_schema = OFF")
        _apply_migrations(copy, _version(copy, file))
        after_upgrade(copy)
        copy.execute("PRAGMA query_only = ON")
        yield copy


def _apply_migrations(db: sqlite3.Connection, version: int) -> None:
    for step in chain.from_iterable(MIGRATIONS[version - 1 :]):
        if isinstance(step, str):
            db.execute(step)
        else:
            step(db)
    db.execute(f"PRAGMA user_version = {_latest_version()}")


@contextmanager
def _clear_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        file = folder / FILE
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The low byte is the primary code.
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
