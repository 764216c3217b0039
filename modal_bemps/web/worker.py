"""The model's own process, so that no request waits for it or shares Python's lock with it."""

import io
import logging
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from modal_bemps.campaign.rounds import offer_batch
from modal_bemps.campaign.store import open_store

logger = logging.getLogger(__name__)

MIN_QUEUE = 20
"""Rows that wait to be handed out, which must outlast a round."""

_CONTEXT = multiprocessing.get_context("spawn")
_PAUSE, _PAUSE_AFTER_ERROR, _PATIENCE = 0.2, 10, 3  # Seconds.
_BAR = re.compile(r"([^\r\n:\x1b]{1,60}): +([0-9]+%|[0-9.]+[kMG]B)")
_LOADING, _DOWNLOADING, _LINE_BYTES = "Loading the model", "Downloading the model", 300


class Worker:
    """It fits again whenever the labels have changed, and runs other slow jobs between fits."""

    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.device, self.error = folder, device, ""
        self._line = _CONTEXT.Array("c", _LINE_BYTES, lock=False)
        self._pool = self._new_pool()
        self._jobs: dict[str, Future[Any]] = {}
        self._is_due, self._is_stopped = threading.Event(), threading.Event()
        self._has_fitted = False

    @property
    def activity(self) -> str:
        """What the model is busy with, if that takes long."""
        line = self._line.value.decode(errors="ignore")
        return line or ("" if self._has_fitted or self.error else _LOADING)

    def start(self) -> None:
        """Begin with a round."""
        self.refit()
        threading.Thread(target=self._fit_when_due, daemon=True).start()

    def stop(self) -> None:
        """End the process. Whatever it was writing is whole or absent."""
        self._is_stopped.set()
        self._is_due.set()
        # Before Python 3.14, a pool has no public way to end a job that is running.
        for process in list((self._pool._processes or {}).values()):
            process.kill()
        self._pool.shutdown(cancel_futures=True)

    def refit(self) -> None:
        """Ask for a round with the labels as they are now."""
        self._is_due.set()

    def result(self, key: str, job: Callable[[], Any], *, is_waiting: bool) -> Any:
        """Return a job's result, or None while it runs: then call again, with ``is_waiting``."""
        future = self._jobs.get(key)
        # A result that nobody stayed for may be hours old.
        if future is None or (future.done() and not is_waiting):
            future = self._jobs[key] = self._submit(job)
        if not wait([future], _PATIENCE).done:
            return None
        self._jobs.pop(key, None)
        return future.result()

    def _fit_when_due(self) -> None:
        while self._is_due.wait() and not self._is_stopped.is_set():
            self._is_due.clear()
            try:
                with open_store(self.folder) as store:
                    size = max(MIN_QUEUE, store.settings().batch_size)
                self._submit(partial(offer_batch, self.folder, self.device, renew=size)).result()
                self.error, self._has_fitted = "", True
            except Exception as error:  # Labelling goes on without the model.
                if not self._is_stopped.is_set() and str(error) != self.error:
                    logger.warning("The model could not be fitted: %s", error)
                self.error = str(error) or type(error).__name__
            # Another command may be waiting for its turn with the model.
            time.sleep(_PAUSE_AFTER_ERROR if self.error else _PAUSE)

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        try:
            future = self._pool.submit(job)
        except BrokenExecutor:  # As when the system killed it for its memory.
            self._pool = self._new_pool()
            future = self._pool.submit(job)
        future.add_done_callback(lambda _: setattr(self._line, "value", b""))
        return future

    def _new_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, _CONTEXT, _set_up_process, (self._line,))


class _ProgressLine(io.TextIOBase):
    """Stands in for a terminal, and keeps the latest progress bar's words and percentage."""

    def __init__(self, line: Any) -> None:
        self._line = line

    def isatty(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if bar := _BAR.search(text):
            # The hub names a download by the end of its address, and leaves full bars standing.
            name = _DOWNLOADING if "B/s" in text else bar[1].strip()
            line = "" if bar[2] == "100%" else f"{name}: {bar[2]}"
            self._line.value = line.encode()[: _LINE_BYTES - 1]
        return len(text)


def _set_up_process(line: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server ends this process.
    sys.stderr = _ProgressLine(line)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process leaks.
    if hasattr(os, "nice"):
        os.nice(10)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
