"""Features computed once per row: kept in memory within a budget, and on disk within a limit.

A shard is a safetensors file that never changes once it has its name, so processes share a
folder without locks. It holds the rows of many entries end to end (``values``), and for each
entry its key, its last row (``ends``) and a checksum. Small shards are merged, so that the number
of files follows the amount of data and not the number of calls.
"""

import hashlib
import logging
import math
import os
import threading
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from modal_bemps.runtime.devices import has_free_memory

logger = logging.getLogger(__name__)

FORMAT_VERSION = "1"
_SUFFIX = f".v{FORMAT_VERSION}.features"
_IDLE_SECONDS = 24 * 3600
_SMALL_BYTES, _MAX_SMALL_SHARDS = 8_000_000, 8
_TYPES = {"e": torch.float16, "f": torch.float32}
_DAMAGE = (OSError, SafetensorError, ValueError, RuntimeError, LookupError, TypeError)


class _Entry(NamedTuple):
    shard: Path
    start: int
    end: int
    checksum: int


class Shards:
    """The files of one kind of feature, in ``root / kind``."""

    def __init__(self, root: Path, kind: str) -> None:
        self._root, self._folder = root, root / kind
        self._index: dict[bytes, _Entry] = {}
        self._known: set[Path] = set()
        self._warned = False

    def read(self, keys: Iterable[bytes]) -> dict[bytes, Tensor]:
        """Return those entries that are on disk and undamaged."""
        keys = list(keys)
        found = self._read_indexed(keys)
        if missing := [key for key in keys if key not in found]:
            self._index_new_shards()  # Another process may have written or merged them.
            found |= self._read_indexed(missing)
        return found

    def write(self, entries: Mapping[bytes, Tensor], limit: int) -> None:
        """Add the entries, unless the disk is full or all shards would exceed ``limit`` bytes."""
        content = _serialise(entries)
        try:
            if not _make_room(self._root, limit - len(content)):
                raise OSError("it has reached MODAL_BEMPS_CACHE_GB")
            self._write_shard(content)
            self._merge_small_shards()
        except OSError as error:
            if not self._warned:
                logger.warning("The feature cache in %s can't grow: %s.", self._root, error)
            self._warned = True

    def _read_indexed(self, keys: list[bytes]) -> dict[bytes, Tensor]:
        wanted = defaultdict(list)
        for key in keys:
            if key in self._index:
                wanted[self._index[key].shard].append(key)
        found: dict[bytes, Tensor] = {}
        for shard, its_keys in wanted.items():
            try:
                found |= dict(self._read_shard(shard, its_keys))
            except _DAMAGE:
                self._discard(shard)
        return found

    def _write_shard(self, content: bytes) -> None:
        shard = self._folder / f"{uuid.uuid4().hex}{_SUFFIX}"
        partial = shard.with_suffix(".features-partial")
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)  # Private: features reveal their rows.
            partial.write_bytes(content)
            partial.replace(shard)
        finally:
            with suppress(OSError):
                partial.unlink()

    def _merge_small_shards(self) -> None:
        self._index_new_shards()
        small = set()
        for shard in self._known:
            with suppress(FileNotFoundError):
                if shard.stat().st_size < _SMALL_BYTES:
                    small.add(shard)
        if len(small) <= _MAX_SMALL_SHARDS:
            return
        small = set(sorted(small)[: 2 * _MAX_SMALL_SHARDS])  # Release 0.1 may have left thousands.
        keys = [key for key, entry in self._index.items() if entry.shard in small]
        if entries := self._read_indexed(keys):
            self._write_shard(_serialise(entries))
        for shard in small:
            with suppress(OSError):
                shard.unlink()
        self._known -= small
        self._index_new_shards()

    def _read_shard(self, shard: Path, keys: list[bytes]) -> Iterator[tuple[bytes, Tensor]]:
        # Mapped only while entries are copied out, so the pages never pile up in this process.
        with safe_open(shard, "np") as file:
            values = file.get_slice("values")
            for key in keys:
                entry = self._index[key]
                value = values[entry.start : entry.end]
                if _checksum(key, value) != entry.checksum:
                    raise ValueError("wrong checksum")
                yield key, torch.from_numpy(value)
        with suppress(OSError):
            os.utime(shard)

    def _index_new_shards(self) -> None:
        present: set[Path] = set()
        with suppress(OSError):
            present = set(self._folder.glob(f"*{_SUFFIX}"))
        for shard in sorted(present - self._known):
            self._known.add(shard)
            try:
                with safe_open(shard, "np") as file:
                    keys, ends, sums = map(file.get_tensor, ("keys", "ends", "checksums"))
                spans = zip([0, *ends[:-1].tolist()], ends.tolist(), sums.tolist(), strict=True)
                for key, span in zip(keys, spans, strict=True):
                    self._index[key.tobytes()] = _Entry(shard, *span)
            except _DAMAGE:
                self._discard(shard)

    def _discard(self, shard: Path) -> None:
        logger.info("Dropping %s from the feature cache: it is damaged or gone.", shard)
        self._index = {key: entry for key, entry in self._index.items() if entry.shard != shard}
        with suppress(OSError):
            shard.unlink()


def all_shards(root: Path) -> list[Path]:
    """List the cache's files of every kind and version, killed writers' leftovers included."""
    return [*root.glob("*/*.v*.features"), *root.glob("*/*.v*.features-partial")]


def _serialise(entries: Mapping[bytes, Tensor]) -> bytes:
    values = [value.cpu().contiguous() for value in entries.values()]
    tensors = {
        "keys": torch.tensor([list(key) for key in entries], dtype=torch.uint8),
        "ends": torch.tensor([len(value) for value in values]).cumsum(0),
        "checksums": torch.tensor(list(map(_checksum, entries, map(Tensor.numpy, values)))),
        "values": torch.cat(values),
    }
    return save(tensors, metadata={"format_version": FORMAT_VERSION})


def _checksum(key: bytes, value: np.ndarray) -> int:
    described = key + f"{_TYPES[value.dtype.char]}{value.shape}".encode()
    return zlib.crc32(value.data, zlib.crc32(described))


def _make_room(root: Path, allowed: int) -> bool:
    """Delete idle shards, oldest first, until at most ``allowed`` bytes remain, if that can be.

    Shards in use stay. Evicting the least recently used would, on a pool larger than the
    limit, always delete what the next scan needs first.
    """
    shards = []
    for shard in all_shards(root):
        with suppress(FileNotFoundError):  # Another process got there first.
            stat = shard.stat()
            shards.append((stat.st_mtime, stat.st_size, shard))
    total = sum(size for _, size, _ in shards)
    for last_used, size, shard in sorted(shards):
        if not 0 <= allowed < total or time.time() - last_used < _IDLE_SECONDS:
            break
        shard.unlink(missing_ok=True)
        total -= size
    return total <= allowed


CacheDir: TypeAlias = str | os.PathLike[str] | Literal[False] | None
T = TypeVar("T")

_ENTRY_OVERHEAD = 600  # Bytes of Python and torch bookkeeping around one cached tensor.
_LOCK = threading.RLock()
_CACHES: dict[tuple[Path | None, str], "_Cache"] = {}


def cached(
    compute: Callable[[list[T]], list[Tensor]],
    rows: Sequence[T],
    content: Callable[[T], bytes],
    *,
    settings: tuple[object, ...],
    as_good: tuple[object, ...] | None = None,
    cache_dir: CacheDir,
    device: torch.device,
) -> list[Tensor]:
    """Return a tensor per row, calling ``compute`` only on rows whose ``content`` is new.

    ``settings`` must hold all else that the result depends on. What is on disk under the settings
    ``as_good`` is used too. The tensors are shared: don't write to them. Each is on the CPU or on
    ``device``.
    """
    root, kind = _root(cache_dir), _kind(settings)
    keys = [hashlib.sha256(content(row)).digest()[:16] for row in rows]
    with _LOCK:
        if (root, kind) not in _CACHES:
            _CACHES[root, kind] = _Cache(
                [Shards(root, _kind(each)) for each in (settings, as_good) if root and each]
            )
        found = _CACHES[root, kind].get(dict(zip(keys, rows, strict=True)), compute, device)
    return [found[key] for key in keys]


def clear_cache(cache_dir: CacheDir = None) -> None:
    """Empty the feature cache, in memory and in ``cache_dir``. Other files there stay."""
    root = _root(cache_dir)
    with _LOCK:
        _CACHES.clear()
        for shard in all_shards(root) if root else []:
            shard.unlink(missing_ok=True)


class _Cache:
    """One kind of feature. Entries are not evicted, or a pool over the budget would never hit."""

    def __init__(self, shards: list[Shards]) -> None:
        """All ``shards`` are read, and the first is written."""
        self.shards = shards
        self.memory: dict[bytes, Tensor] = {}
        self.host_bytes = 0

    def get(
        self,
        rows: dict[bytes, T],
        compute: Callable[[list[T]], list[Tensor]],
        device: torch.device,
    ) -> dict[bytes, Tensor]:
        found = {key: self.memory[key] for key in rows if key in self.memory}
        if len(found) == len(rows):
            return found
        disk_limit = _bytes_from_environment("MODAL_BEMPS_CACHE_GB", default=20)
        budget = _bytes_from_environment("MODAL_BEMPS_MEMORY_GB", default=2)
        fetched: dict[bytes, Tensor] = {}
        for shards in self.shards:
            fetched |= shards.read(key for key in rows if key not in found and key not in fetched)
        if unseen := [key for key in rows if key not in found and key not in fetched]:
            computed = dict(zip(unseen, compute([rows[key] for key in unseen]), strict=True))
            if self.shards:
                self.shards[0].write(computed, disk_limit)
            fetched |= computed
        return found | self._remember(fetched, budget, device)

    def _remember(
        self, entries: dict[bytes, Tensor], budget: int, device: torch.device
    ) -> dict[bytes, Tensor]:
        size = sum(value.nbytes + _ENTRY_OVERHEAD for value in entries.values())
        others = [other for other in _CACHES.values() if other is not self]
        if not has_free_memory(device, size):  # Free other kinds of feature first.
            for other in others:
                other.memory, other.host_bytes = {}, 0
        if device.type == "cpu" or not has_free_memory(device, size):
            if self.host_bytes + size > budget:
                return entries
            self.host_bytes += size
            device = torch.device("cpu")
            for other in others:
                if sum(each.host_bytes for each in _CACHES.values()) > budget:
                    other.memory, other.host_bytes = {}, 0
        entries = {key: value.to(device) for key, value in entries.items()}
        self.memory |= entries
        return entries


def _kind(settings: tuple[object, ...]) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:24]


def _root(cache_dir: CacheDir) -> Path | None:
    if cache_dir is False:
        return None
    if cache_dir is None:
        cache_dir = os.environ.get("MODAL_BEMPS_CACHE_DIR") or user_cache_path("modal_bemps")
    if not isinstance(cache_dir, str | os.PathLike):
        raise TypeError(f"cache_dir must be a folder, None or False, got {cache_dir!r}.")
    return Path(cache_dir).expanduser().absolute()


def _bytes_from_environment(name: str, default: float) -> int:
    value = os.environ.get(name) or default
    try:
        if 0 <= float(value) < math.inf:
            return int(float(value) * 1e9)
    except ValueError:
        pass
    raise ValueError(f"{name} must be a number of gigabytes, 0 or more, got {value!r}.")
