"""Features computed once per row: kept in memory within a budget, and on disk within a limit."""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import torch
from platformdirs import user_cache_path
from torch import Tensor

from modal_bemps.networks.cache_file import CacheFile
from modal_bemps.runtime.devices import has_free_memory

CacheDir: TypeAlias = str | os.PathLike[str] | Literal[False] | None
T = TypeVar("T")

_ENTRY_OVERHEAD = 600  # Bytes of Python and torch bookkeeping around one cached tensor.
_LOCK = threading.RLock()
_CACHES: dict[tuple[Path | None, str], "_Cache"] = {}
"""This process's caches, by their folder and their kind of feature."""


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
        if (folder, kind) not in _CACHES:
            fallback_kind = _kind(fallback_key) if fallback_key else None
            _CACHES[folder, kind] = _Cache(folder, kind, fallback_kind)
        entries = _CACHES[folder, kind].get(rows_by_digest, compute, device)
    return [entries[digest] for digest in digests]


def clear_cache(cache_dir: CacheDir = None) -> None:
    """Empty the feature cache, in memory and in ``cache_dir``. Other files there stay."""
    folder = _folder(cache_dir)
    with _LOCK:
        _CACHES.clear()
        if folder and folder.is_dir():
            CacheFile(folder).delete()


class _Cache:
    """One kind of feature, by the digest of its row.

    It never evicts its own entries from memory, or a pool over the budget would never hit.
    """

    def __init__(self, folder: Path | None, kind: str, fallback_kind: str | None) -> None:
        self.file = CacheFile(folder) if folder else None
        self.kind = kind
        self.readable_kinds = [kind, fallback_kind] if fallback_kind else [kind]
        self.memory: dict[bytes, Tensor] = {}
        self.cpu_bytes = 0

    def get(
        self,
        rows: dict[bytes, T],
        compute: Callable[[list[T]], list[Tensor]],
        device: torch.device,
    ) -> dict[bytes, Tensor]:
        """Return each row's entry: from memory, or else from disk, or else computed."""
        in_memory = {digest: self.memory[digest] for digest in rows if digest in self.memory}
        if len(in_memory) == len(rows):
            return in_memory
        disk_limit = _bytes_from_environment("MODAL_BEMPS_CACHE_GB", default=20)
        memory_budget = _bytes_from_environment("MODAL_BEMPS_MEMORY_GB", default=2)

        missing = [digest for digest in rows if digest not in in_memory]
        fetched: dict[bytes, Tensor] = {}
        if self.file:
            for kind in self.readable_kinds:
                fetched |= self.file.read(kind, missing)
                missing = [digest for digest in missing if digest not in fetched]
        if missing:
            tensors = compute([rows[digest] for digest in missing])
            computed = dict(zip(missing, tensors, strict=True))
            if self.file:
                self.file.write(self.kind, computed, disk_limit)
            fetched |= computed
        return in_memory | self._remember(fetched, memory_budget, device)

    def forget(self) -> None:
        """Free the memory that the entries take."""
        self.memory = {}
        self.cpu_bytes = 0

    def _remember(
        self, entries: dict[bytes, Tensor], budget: int, device: torch.device
    ) -> dict[bytes, Tensor]:
        """Keep the entries on a GPU that has room, or else on the CPU within ``budget`` bytes.

        Other kinds of feature give way to this one. Returns the entries, wherever they then are.
        """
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


def _bytes_from_environment(name: str, default: float) -> int:
    """Return a variable's number of gigabytes, in bytes."""
    value = os.environ.get(name) or default
    with suppress(ValueError):
        gigabytes = float(value)
        if 0 <= gigabytes < math.inf:
            return int(gigabytes * 1e9)
    raise ValueError(f"{name} must be a number of gigabytes, 0 or more, got {value!r}.")
