"""The model's own process, so that no request waits for it or shares Python's lock with it."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

from modal_bemps.campaign import browsing
from modal_bemps.campaign.rounds import offer_batch
from modal_bemps.runtime.loops import report_progress_to

logger = logging.getLogger(__name__)

MIN_QUEUE = 20
"""Rows that wait to be handed out, which must outlast a round."""

_CONTEXT = multiprocessing.get_context("spawn")
_PAUSE, _PAUSE_AFTER_ERROR, _PATIENCE = 0.2, 10, 3  # Seconds.
_MAX_RESULTS, _MAX_NOTICES = 4, 3
_LOADING = "Loading the model, which is downloaded the first time"
_STOPPED = "The model was stopped, perhaps because memory ran out. It starts again by itself."


class Worker:
    """It fits again whenever the campaign has changed, and runs other slow jobs between fits."""

    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.device, self.error = folder, device, ""
        self.notices: list[str] = []
        self._progress = ""
        self._pool = self._new_pool()
        self._jobs: dict[str, Future[Any]] = {}
        self._lock, self._is_stopped = threading.RLock(), threading.Event()
        self._fitted_version: str | None = None

    @property
    def activity(self) -> str:
        """What the model is busy with, if that takes long."""
        return self._progress or ("" if self._fitted_version or self.error else _LOADING)

    def start(self) -> None:
        """Begin with a round."""
        threading.Thread(target=self._fit_after_changes, daemon=True).start()

    def stop(self) -> None:
        """End the process. Whatever it was writing is whole or absent."""
        self._is_stopped.set()
        # Before Python 3.14, a pool has no public way to end a job that is running.
        for process in list((self._pool._processes or {}).values()):
            process.kill()
        self._pool.shutdown(cancel_futures=True)

    def result(self, key: str, job: Callable[[], Any]) -> Any:
        """Return a job's result, or None while it runs: then call again with the same key."""
        with self._lock:
            if key not in self._jobs:
                self._jobs[key] = self._submit(job)
            future = self._jobs[key]
            for old in [each for each in self._jobs if self._jobs[each].done()][:-_MAX_RESULTS]:
                del self._jobs[old]
        if not wait([future], _PATIENCE).done:
            return None
        if future.exception():
            with self._lock:
                self._jobs.pop(key, None)
        return _result_of(future)

    def _fit_after_changes(self) -> None:
        """Watch the campaign itself, so that other commands' changes count as the page's do."""
        pause = 0.0
        while not self._is_stopped.wait(pause):
            try:
                if (version := browsing.version(self.folder)) != self._fitted_version:
                    size = max(MIN_QUEUE, browsing.outline(self.folder).settings.batch_size)
                    round = partial(offer_batch, self.folder, self.device, renew=size)
                    _result_of(self._submit(round))
                self.error, self._fitted_version = "", version
            except Exception as error:  # Labelling goes on without the model.
                if not self._is_stopped.is_set() and str(error) != self.error:
                    logger.warning("The model could not be fitted: %s", error)
                self.error = str(error) or type(error).__name__
            # Another command may be waiting for its turn with the model.
            pause = _PAUSE_AFTER_ERROR if self.error else _PAUSE

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        with self._lock:
            try:
                future = self._pool.submit(job)
            except BrokenExecutor:
                self._pool = self._new_pool()
                future = self._pool.submit(job)
        future.add_done_callback(lambda _: setattr(self, "_progress", ""))
        return future

    def _new_pool(self) -> ProcessPoolExecutor:
        reader, writer = _CONTEXT.Pipe(duplex=False)
        threading.Thread(target=self._listen, args=[reader], daemon=True).start()
        return ProcessPoolExecutor(1, _CONTEXT, _set_up_process, (writer,))

    def _listen(self, reader: Connection) -> None:
        with suppress(EOFError, OSError), reader:
            while True:
                is_notice, text = reader.recv()
                if not is_notice:
                    self._progress = text
                elif text not in self.notices:
                    self.notices = [*self.notices, text][-_MAX_NOTICES:]
                    logger.warning("%s", text)


def _result_of(future: Future[Any]) -> Any:
    try:
        return future.result()
    except (BrokenExecutor, MemoryError) as error:
        raise OSError(_STOPPED) from error


class _Reporter(logging.Handler):
    """In the model's process, sends notices and progress to the server."""

    def __init__(self, writer: Connection) -> None:
        super().__init__(logging.WARNING)
        self._writer = writer

    def emit(self, record: logging.LogRecord) -> None:
        self._writer.send((True, record.getMessage()))

    def progress(self, activity: str, share: float) -> None:
        self._writer.send((False, f"{activity}: {share:.0%}" if share < 1 else ""))


def _set_up_process(writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server ends this process.
    reporter = _Reporter(writer)
    logging.getLogger("modal_bemps").addHandler(reporter)
    report_progress_to(reporter.progress)
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115  Other bars would cover the link.
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process leaks.
    if hasattr(os, "nice"):
        os.nice(10)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
