"""Writing a file whole or not at all."""

import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_DRAFT = re.compile(r"\.partial-[0-9a-f]{32}")
_RETRY_WAITS = (0.05, 0.2, 0.75)  # Seconds.


@contextmanager
def atomic_write(file: Path) -> Iterator[Path]:
    """Yield a draft to fill. It takes the file's place and permissions once it is on disk."""
    target = file.resolve()
    _remove_abandoned_drafts(target.parent)
    draft = target.with_name(f".partial-{uuid.uuid4().hex}")
    with _owning(draft):
        draft.touch()
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        sync(draft)
        _rename(draft, target)


def sync(file: Path) -> None:
    """Return once the file's content would survive a power cut."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
        if sys.platform == "darwin":  # There, fsync leaves the data in the drive's cache.
            import fcntl

            with suppress(OSError):  # Network file systems lack it.
                fcntl.fcntl(stream, fcntl.F_FULLFSYNC)


@contextmanager
def _owning(draft: Path, *, blocking: bool = True) -> Iterator[None]:
    """Hold the draft's lock, which a killed process gives up, and then remove both files."""
    lock = FileLock(_lock_of(draft))
    lock.acquire(blocking=blocking)
    try:
        yield
    finally:
        lock.release()  # First, since Windows removes no open file.
        for file in (draft, _lock_of(draft)):
            with suppress(OSError):
                file.unlink()


def _lock_of(draft: Path) -> Path:
    return draft.with_name(f"{draft.name}.lock")


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove the drafts and locks that killed writers left. A live writer holds its lock."""
    names = {file.name.removesuffix(".lock") for file in folder.glob(".partial-*")}
    for name in filter(_DRAFT.fullmatch, names):
        # The error means that the lock is held, or that it is another user's.
        with suppress(OSError), _owning(folder / name, blocking=False):
            pass


def _rename(draft: Path, target: Path) -> None:
    """Replace the target by the draft, with a few retries.

    Windows replaces no open file, and a reader or a virus scanner has one open briefly.
    """
    for wait in _RETRY_WAITS:
        with suppress(PermissionError):
            draft.replace(target)
            return
        time.sleep(wait)
    draft.replace(target)
