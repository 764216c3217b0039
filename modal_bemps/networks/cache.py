"""Features computed once per row: kept in memory within a budget, and on disk within a limit.

On disk they are in one SQLite file, which processes share. No failure of that file reaches the
caller. What can't be read counts as absent, what can't be written is left out, and a file whose
structure is damaged is deleted. SQLite doesn't notice damage within a value, so each entry has a
checksum.
"""

import hashlib
import json
import logging
import os
import sqlite3
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor

from modal_bemps.runtime.arguments import bytes_from_environment
from modal_bemps.runtime.devices import has_free_memory
from modal_bemps.runtime.loops import blocks

logger = logging.getLogger(__name__)

CacheDir: TypeAlias = str | os.PathLike[str] | Literal[False] | None
T = TypeVar("T")

_ENTRY_OVERHEAD = 600  # Bytes of Python and torch bookkeeping around one cached tensor.
_LOCK = threading.RLock()
_CACHES: dict[tuple[Path | None, str, torch.device], "_Cache"] = {}
"""This process's caches, by their folder, their kind of feature and the device that reads them."""

_SCRATCH: ContextVar["_Scratch | None"] = ContextVar("scratch", default=None)
_SCRATCH_BYTES = 1 << 27

FILE_NAME = "features-v2.sqlite"

_IDLE_SECONDS = 24 * 3600
_RECENT_SECONDS = 600
"""A use this soon after the last one is not recorded, so that most reads write nothing."""
_LOCK_SECONDS = 10
_KEYS_PER_QUERY = 900  # Before version 3.32, SQLite takes 999 parameters.
_PAGE_BYTES = 16384  # Smaller pages waste space on vectors, and larger ones on token states.

_SETTINGS = """
PRAGMA synchronous = OFF;  -- What a power cut damages is computed again.
PRAGMA secure_delete = OFF;
PRAGMA foreign_keys = ON;
PRAGMA mmap_size = 1000000000000;  -- As much as SQLite will map, which saves a copy of each page.
"""
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = FULL;  -- The file shrinks when entries are deleted.
BEGIN IMMEDIATE;
-- Entries that were written together are evicted together.
CREATE TABLE IF NOT EXISTS batches (id INTEGER PRIMARY KEY, last_used REAL, n_bytes INTEGER);
CREATE TABLE IF NOT EXISTS entries (
    kind TEXT,
    digest BLOB,
    batch INTEGER REFERENCES batches ON DELETE CASCADE,
    dtype TEXT,
    shape TEXT,
    checksum INTEGER,
    content BLOB,
    UNIQUE (kind, digest)
);
CREATE INDEX IF NOT EXISTS entries_by_batch ON entries (batch);
PRAGMA user_version = 1;
COMMIT;
"""

_FAILURES = (OSError, sqlite3.Error, TypeError, ValueError)
"""The last two come from a damaged value, such as a number in place of bytes."""
_UNAVAILABLE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}
"""The errors that say nothing against the file's content."""


def cached(
    compute: Callable[[list[T]], list[Tensor]],
    rows: Sequence[T],
    content: Callable[[T], bytes],
    *,
    key: tuple[object, ...],
    fallback_key: tuple[object, ...] | None = None,
    cache_dir: CacheDir,
    device: torch.device,
) -> list[Tensor]:
    """Return a tensor per row, calling ``compute`` only on rows whose ``content`` is new.

    ``key`` must hold all else that the result depends on. What is on disk under ``fallback_key``
    is used too. The tensors are shared: don't write to them. Each is on the CPU or on ``device``.
    """
    folder = _folder(cache_dir)
    kind = _kind(key)
    digests = [hashlib.sha256(content(row)).digest()[:16] for row in rows]
    rows_by_digest = dict(zip(digests, rows, strict=True))
    with _LOCK:
        if (folder, kind, device) not in _CACHES:
            fallback_kind = _kind(fallback_key) if fallback_key else None
            _CACHES[folder, kind, device] = _Cache(folder, kind, fallback_kind, device)
        cache = _CACHES[folder, kind, device]
        scratch = _SCRATCH.get()
        if scratch is None:
            entries = cache.get(rows_by_digest, compute)
        else:
            entries = scratch.get(cache, rows_by_digest, compute)
    return [entries[digest] for digest in digests]


@contextmanager
def without_filling_cache() -> Iterator[None]:
    """Use cached features and add none, for rows that will not come again."""
    token = _SCRATCH.set(_Scratch())
    try:
        yield
    finally:
        _SCRATCH.reset(token)


def clear_cache(cache_dir: CacheDir = None) -> None:
    """Empty the feature cache, in memory and in ``cache_dir``. Other files there stay."""
    folder = _folder(cache_dir)
    with _LOCK:
        _CACHES.clear()
        if folder and folder.is_dir():
            _File(folder).delete()


def _kind(key: tuple[object, ...]) -> str:
    """Return a short name for the kind of feature that a key describes."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:24]


def _folder(cache_dir: CacheDir) -> Path | None:
    """Return the folder that ``cache_dir`` means, or None for memory alone."""
    if cache_dir is False:
        return None
    if cache_dir is None:
        cache_dir = os.environ.get("MODAL_BEMPS_CACHE_DIR") or user_cache_path("modal_bemps")
    if not isinstance(cache_dir, str | os.PathLike):
        raise TypeError(f"cache_dir must be a folder, None or False, got {cache_dir!r}.")
    return Path(cache_dir).expanduser().absolute()


class _Cache:
    """One kind of feature, by the digest of its row.

    It never evicts its own entries from memory, or a pool over the budget would never hit.
    """

    def __init__(
        self, folder: Path | None, kind: str, fallback_kind: str | None, device: torch.device
    ) -> None:
        self.file = _File(folder) if folder else None
        self.kind = kind
        self.device = device
        self.readable_kinds = [kind, fallback_kind] if fallback_kind else [kind]
        self.memory: dict[bytes, Tensor] = {}
        self.cpu_bytes = 0

    def get(
        self, rows: dict[bytes, T], compute: Callable[[list[T]], list[Tensor]]
    ) -> dict[bytes, Tensor]:
        """Return each row's entry: from memory, or else from disk, or else computed."""
        in_memory = {digest: self.memory[digest] for digest in rows if digest in self.memory}
        if len(in_memory) == len(rows):
            return in_memory
        disk_limit = bytes_from_environment("MODAL_BEMPS_CACHE_GB", default=20)
        memory_budget = bytes_from_environment("MODAL_BEMPS_MEMORY_GB", default=2)

        fetched = self.read([digest for digest in rows if digest not in in_memory])
        missing = [digest for digest in rows if digest not in in_memory and digest not in fetched]
        if missing:
            tensors = compute([rows[digest] for digest in missing])
            computed = dict(zip(missing, tensors, strict=True))
            if self.file:
                self.file.write(self.kind, computed, disk_limit)
            fetched |= computed
        return in_memory | self._remember(fetched, memory_budget)

    def read(self, digests: list[bytes]) -> dict[bytes, Tensor]:
        """Return those entries that are in memory or on disk."""
        found = {digest: self.memory[digest] for digest in digests if digest in self.memory}
        if self.file:
            for kind in self.readable_kinds:
                found |= self.file.read(kind, [digest for digest in digests if digest not in found])
        return found

    def forget(self) -> None:
        """Free the memory that the entries take."""
        self.memory = {}
        self.cpu_bytes = 0

    def _remember(self, entries: dict[bytes, Tensor], budget: int) -> dict[bytes, Tensor]:
        """Keep the entries on a GPU that has room, or else on the CPU within ``budget`` bytes.

        Other kinds of feature give way to this one. Returns the entries, wherever they then are.
        """
        device = self.device
        n_bytes = sum(tensor.nbytes + _ENTRY_OVERHEAD for tensor in entries.values())
        others = [cache for cache in _CACHES.values() if cache is not self]
        if not has_free_memory(device, n_bytes):
            for other in others:
                other.forget()
        if device.type == "cpu" or not has_free_memory(device, n_bytes):
            if self.cpu_bytes + n_bytes > budget:
                return entries
            self.cpu_bytes += n_bytes
            device = torch.device("cpu")
            for other in others:
                if sum(cache.cpu_bytes for cache in _CACHES.values()) > budget:
                    other.forget()
        entries = {digest: tensor.to(device) for digest, tensor in entries.items()}
        self.memory |= entries
        return entries


class _Scratch:
    """The latest few new features, since one prediction may read a row more than once."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[_Cache, bytes], Tensor] = OrderedDict()
        self._n_bytes = 0

    def get(
        self, cache: _Cache, rows: dict[bytes, T], compute: Callable[[list[T]], list[Tensor]]
    ) -> dict[bytes, Tensor]:
        """Return each row's entry: from here, or else from the cache, or else computed."""
        found = {key: self._entries[cache, key] for key in rows if (cache, key) in self._entries}
        found |= cache.read([digest for digest in rows if digest not in found])
        missing = [digest for digest in rows if digest not in found]
        tensors = compute([rows[digest] for digest in missing]) if missing else []
        for digest, tensor in zip(missing, tensors, strict=True):
            found[digest] = self._entries[cache, digest] = tensor
            self._n_bytes += tensor.nbytes
        while self._n_bytes > _SCRATCH_BYTES:
            _, oldest = self._entries.popitem(last=False)
            self._n_bytes -= oldest.nbytes
        return found


class _File:
    """Tensors in a folder's SQLite file, by their kind of feature and their row's digest.

    It holds no connection between calls, so threads and forked processes need no care.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / FILE_NAME
        self._has_warned = False
        self._was_locked = False

    def read(self, kind: str, digests: Sequence[bytes]) -> dict[bytes, Tensor]:
        """Return those entries that are on disk and undamaged."""
        entries: dict[bytes, Tensor] = {}
        with suppress(*_FAILURES):
            if digests and self._file.exists():
                with self._connection() as db:
                    entries, batches = _select(db, kind, digests)
                    _record_use(db, batches)  # If this fails, the entries still count.
        return entries

    def write(self, kind: str, entries: Mapping[bytes, Tensor], limit: int) -> None:
        """Add the entries, unless the disk is full or the file would exceed ``limit`` bytes."""
        try:
            if _n_bytes(entries) > limit:
                raise OSError("it has reached MODAL_BEMPS_CACHE_GB")
            if not self._file.exists():
                self._create()
            with self._connection() as db:
                _insert_within_limit(db, kind, entries, limit)
        except _FAILURES as error:
            if not self._has_warned:
                logger.warning("The feature cache in %s can't grow: %s.", self._folder, error)
            self._has_warned = True

    def _create(self) -> None:
        # Private, since features reveal their rows.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file.touch(mode=0o600)

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Open the file, and delete it if the block finds it damaged."""
        # A suspended process keeps its lock. Wait for that once, and not for every batch.
        timeout = 0 if self._was_locked else _LOCK_SECONDS
        try:
            with closing(sqlite3.connect(self._file, timeout=timeout)) as db:
                db.executescript(_SETTINGS)
                (has_tables,) = db.execute("PRAGMA user_version").fetchone()
                if not has_tables:
                    db.executescript(_SCHEMA)
                yield db
                if db.total_changes:
                    self._was_locked = False
        except _FAILURES as error:
            if _error_code(error) == sqlite3.SQLITE_BUSY:
                self._was_locked = True
            if not isinstance(error, OSError) and _error_code(error) not in _UNAVAILABLE:
                logger.info("Deleting the feature cache %s: it is damaged.", self._file)
                self.delete()
            raise

    def delete(self) -> None:
        """Delete the cache's files. Other files in the folder stay."""
        self._file.unlink(missing_ok=True)
        self._file.with_name(f"{FILE_NAME}-journal").unlink(missing_ok=True)


def _select(
    db: sqlite3.Connection, kind: str, digests: Sequence[bytes]
) -> tuple[dict[bytes, Tensor], set[int]]:
    """Return the entries whose checksums hold, and the batches that they are in."""
    entries = {}
    batches = set()
    for part in blocks(len(digests), 1, _KEYS_PER_QUERY):
        placeholders = ", ".join("?" * len(digests[part]))
        records = db.execute(
            "SELECT digest, batch, dtype, shape, checksum, content FROM entries "
            f"WHERE kind = ? AND digest IN ({placeholders})",
            [kind, *digests[part]],
        )
        for digest, batch, dtype, shape, checksum, content in records:
            if checksum == _checksum(kind, digest, dtype, shape, content):
                array = np.ndarray(_parse_shape(shape), dtype, bytearray(content))
                entries[digest] = torch.from_numpy(array)
                batches.add(batch)
    return entries, batches


@lru_cache(maxsize=4096)
def _parse_shape(shape: str) -> tuple[int, ...]:
    return tuple(json.loads(shape))


def _record_use(db: sqlite3.Connection, batches: set[int]) -> None:
    """Note that the batches are in use, which keeps them from being evicted."""
    now = time.time()
    query = "SELECT 1 FROM batches WHERE id = ? AND last_used < ?"
    with db:
        for batch in batches:
            if db.execute(query, [batch, now - _RECENT_SECONDS]).fetchall():
                db.execute("UPDATE batches SET last_used = ? WHERE id = ?", [now, batch])


def _insert_within_limit(
    db: sqlite3.Connection, kind: str, entries: Mapping[bytes, Tensor], limit: int
) -> None:
    """Insert the entries, evicting idle ones for as long as there is no room."""
    while True:
        # Set for each attempt: SQLite takes no limit below the file's present size.
        db.execute(f"PRAGMA max_page_count = {max(1, limit // _PAGE_BYTES)}").fetchall()
        try:
            _insert(db, kind, entries)
            return
        except sqlite3.OperationalError as error:
            if _error_code(error) != sqlite3.SQLITE_FULL:
                raise
        if not _evict_idle(db, _n_bytes(entries)):
            raise OSError("it has reached MODAL_BEMPS_CACHE_GB, or the disk is full")


def _insert(db: sqlite3.Connection, kind: str, entries: Mapping[bytes, Tensor]) -> None:
    """Insert all the entries as one batch, or none of them."""
    with db:
        cursor = db.execute(
            "INSERT INTO batches (last_used, n_bytes) VALUES (?, ?)",
            [time.time(), _n_bytes(entries)],
        )
        for digest, tensor in entries.items():
            array = tensor.cpu().contiguous().numpy()
            dtype = array.dtype.str
            shape = json.dumps(array.shape)
            checksum = _checksum(kind, digest, dtype, shape, array.data)
            db.execute(
                "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)",
                [kind, digest, cursor.lastrowid, dtype, shape, checksum, array.data],
            )


def _evict_idle(db: sqlite3.Connection, n_bytes: int) -> bool:
    """Delete about ``n_bytes`` of idle batches, oldest first, and tell whether there were any.

    Batches in use stay. Evicting the least recently used would, on a pool larger than the limit,
    always delete what the next scan needs first.
    """
    idle = db.execute(
        "SELECT id, n_bytes FROM batches WHERE last_used < ? ORDER BY last_used",
        [time.time() - _IDLE_SECONDS],
    ).fetchall()
    n_changes = db.total_changes
    n_freed = 0
    with db:
        for batch, size in idle:
            db.execute("DELETE FROM batches WHERE id = ?", [batch])
            n_freed += size
            if n_freed >= n_bytes:
                break
    return db.total_changes > n_changes


def _checksum(kind: str, digest: bytes, dtype: str, shape: str, content: bytes | memoryview) -> int:
    description = digest + f"{kind}{dtype}{shape}".encode()
    return zlib.crc32(content, zlib.crc32(description))


def _n_bytes(entries: Mapping[bytes, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in entries.values())


def _error_code(error: Exception) -> int:
    """Return SQLite's primary result code, or 0 for an error from elsewhere."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
