"""Features computed once per row: kept in memory within a budget, and on disk within a limit."""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import torch
from platformdirs import user_cache_path
from torch import Tensor

from modal_bemps.networks.shards import Shards, all_shards
from modal_bemps.runtime.devices import has_free_memory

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
