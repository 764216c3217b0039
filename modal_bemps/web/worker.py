"""The model's own process, so that no request waits for it or shares Python's lock with it."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tqdm import tqdm

from modal_bemps.campaign import browsing
from modal_bemps.campaign.rounds import offer_batch
from modal_bemps.runtime.loops import report_progress_to

logger = logging.getLogger(__name__)

Job: TypeAlias = Callable[[], Any]
_Topic: TypeAlias = Literal["progress", "notice", "result", "error"]

MIN_QUEUE = 20
"""Rows that wait to be handed out, which must outlast a round."""
PATIENCE_SECONDS = 3
"""How long a request waits for a job, before it gets a waiting page."""

_PAUSE_SECONDS = 0.2
_PAUSE_AFTER_ERROR_SECONDS = 10
_MAX_RESULTS = 4
_MAX_NOTICES = 3
_NOTICE_SECONDS = 30
_LOADING = "Loading the model, which is downloaded the first time"
_STOPPED = "The model was stopped, perhaps because memory ran out. It starts again by itself."


class Worker:
    """It fits again whenever the campaign has changed, and runs other slow jobs between fits."""

    def __init__(self, folder: Path, device: str) -> None:
        self.folder = folder
        self.device = device
        self.error = ""
        self.process = JobProcess()
        self._jobs: dict[str, Future[Any]] = {}
        self._jobs_lock = threading.Lock()
        self._is_stopped = threading.Event()
        self._fitted_version: str | None = None

    @property
    def activity(self) -> str:
        """What the model is busy with, if that takes long."""
        if self.process.progress:
            return self.process.progress
        return "" if self._fitted_version or self.error else _LOADING

    def start(self) -> None:
        """Begin with a round."""
        threading.Thread(target=self._fit_after_changes, daemon=True).start()

    def stop(self) -> None:
        """End the process. Whatever it was writing is whole or absent."""
        self._is_stopped.set()
        self.process.stop()

    def result(self, key: str, job: Job) -> Any:
        """Return a job's result, or None while it runs: then call again with the same key."""
        with self._jobs_lock:
            if key not in self._jobs:
                self._jobs[key] = self.process.submit(job)
            future = self._jobs[key]
            finished = [other for other in self._jobs if self._jobs[other].done()]
            for old in finished[:-_MAX_RESULTS]:
                del self._jobs[old]
        if not wait([future], PATIENCE_SECONDS).done:
            return None
        if future.exception():
            with self._jobs_lock:
                self._jobs.pop(key, None)
        return future.result()

    def _fit_after_changes(self) -> None:
        """Watch the campaign itself, so that other commands' changes count as the page's do."""
        pause = 0.0
        while not self._is_stopped.wait(pause):
            try:
                self._fit_if_changed()
                self.error = ""
            except Exception as error:  # Labelling goes on without the model.
                if not self._is_stopped.is_set() and str(error) != self.error:
                    logger.warning("The model could not be fitted: %s", error)
                self.error = str(error) or type(error).__name__
            # Another command may be waiting for its turn with the model.
            pause = _PAUSE_AFTER_ERROR_SECONDS if self.error else _PAUSE_SECONDS

    def _fit_if_changed(self) -> None:
        version = browsing.version(self.folder)
        if version == self._fitted_version:
            return
        size = max(MIN_QUEUE, browsing.outline(self.folder).settings.batch_size)
        self.process.submit(partial(offer_batch, self.folder, self.device, renew=size)).result()
        self._fitted_version = version


class JobProcess:
    """Runs one job at a time in a process that starts when needed, and can be ended at any time."""

    def __init__(self) -> None:
        self.progress = ""
        """How far the running job is, if it takes long."""
        self.notices: list[str] = []
        self._noticed_at = 0.0
        """The jobs' latest warnings."""
        self._thread = ThreadPoolExecutor(1)
        self._child: tuple[BaseProcess, Connection] | None = None
        self._lock = threading.Lock()  # So that no process starts after ``stop``.
        self._is_stopped = False

    def submit(self, job: Job) -> Future[Any]:
        """Queue a job. If the process dies during it, its result is an ``OSError``."""
        return self._thread.submit(self._run, job)

    def stop(self) -> None:
        """Kill the process, and drop the jobs that wait."""
        with self._lock:
            self._is_stopped = True
            self._kill()
        self._thread.shutdown(cancel_futures=True)

    def _run(self, job: Job) -> Any:
        # A notice that still holds comes again, and one that came once has had time to be read.
        if time.monotonic() - self._noticed_at > _NOTICE_SECONDS:
            self.notices = []
        connection = self._connection()
        try:
            connection.send(job)
            topic, content = self._outcome(connection)
        except (EOFError, OSError) as error:
            with self._lock:
                self._kill()  # Or it may still seem alive to the next job.
            raise OSError(_STOPPED) from error
        finally:
            self.progress = ""
        if topic == "result":
            return content
        if isinstance(content, MemoryError):
            raise OSError(_STOPPED) from content
        raise content

    def _connection(self) -> Connection:
        """Return the pipe to the process, after starting one if none is alive."""
        with self._lock:
            if self._is_stopped:
                raise OSError("The server is stopping.")
            if self._child is None or not self._child[0].is_alive():
                self._child = _start_process()
            return self._child[1]

    def _outcome(self, connection: Connection) -> tuple[_Topic, Any]:
        """Take in progress and notices, until the job's result or error comes."""
        while True:
            topic, content = connection.recv()
            if topic in ("result", "error"):
                return topic, content
            if topic == "progress":
                self.progress = content
            elif content not in self.notices:
                self.notices = [*self.notices, content][-_MAX_NOTICES:]
                self._noticed_at = time.monotonic()
                logger.warning("%s", content)

    def _kill(self) -> None:
        if self._child is not None:
            process, _ = self._child
            process.kill()
            process.join()


def _start_process() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve_jobs, args=[theirs], daemon=True)
    with theirs:  # Once it is closed here, the process's death ends the pipe.
        process.start()
    return process, ours


# All that follows runs in the model's process.


class _Reporter(logging.Handler):
    """Sends the server notices, progress and outcomes, from any thread."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self._connection = connection
        self._send_lock = threading.Lock()

    def send(self, topic: _Topic, content: Any) -> None:
        with self._send_lock:
            self._connection.send((topic, content))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("notice", record.getMessage())

    def progress(self, activity: str, share: float) -> None:
        self.send("progress", f"{activity}: {share:.0%}" if share < 1 else "")


def _serve_jobs(connection: Connection) -> None:
    reporter = _Reporter(connection)
    _set_up_process(reporter)
    with suppress(EOFError):  # The server is gone.
        while True:
            job = connection.recv()
            try:
                reporter.send("result", job())
            except Exception as error:
                reporter.send("error", error)


def _set_up_process(reporter: _Reporter) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server ends this process.
    logging.getLogger("modal_bemps").addHandler(reporter)
    report_progress_to(reporter.progress)
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115  Other bars would cover the link.
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process leaks.
    if hasattr(os, "nice"):
        os.nice(10)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End even a running job, if the server is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
