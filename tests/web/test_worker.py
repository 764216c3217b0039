"""The process that runs the model's jobs."""

import logging
import multiprocessing
import os
import time
from functools import partial

import pytest

from modal_bemps.web.worker import JobProcess

_ENDLESS_JOB = """
import logging, time
from modal_bemps.runtime import loops
loops._DELAY = 0
logging.getLogger("modal_bemps").warning("Much is unknown.")
loops.progress("Encoding", 20, "row").update(9)
time.sleep(600)
"""


@pytest.fixture
def process():
    process = JobProcess()
    yield process
    process.stop()


def test_it_outlives_an_error_and_starts_again_after_dying(process):
    pid = process.submit(os.getpid).result()
    assert pid != os.getpid()
    with pytest.raises(ValueError, match="invalid literal"):
        process.submit(partial(int, "x")).result()
    with pytest.raises(OSError, match="memory ran out"):
        process.submit(partial(exec, "raise MemoryError")).result()
    assert process.submit(os.getpid).result() == pid

    dying = process.submit(partial(os._exit, 1))
    waiting = process.submit(os.getpid)
    with pytest.raises(OSError, match="The model was stopped"):
        dying.result()
    assert waiting.result() != pid


def test_a_running_job_reports_and_stopping_ends_it_but_no_other_process(process):
    other = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(600,))
    other.start()
    try:
        running = process.submit(partial(exec, _ENDLESS_JOB, {}))
        waiting = process.submit(os.getpid)
        while not (process.progress or running.done()):
            time.sleep(0.05)
        assert (process.progress, process.notices) == ("Encoding: 45%", ["Much is unknown."])

        process.stop()
        assert isinstance(running.exception(), OSError)
        assert waiting.cancelled() or isinstance(waiting.exception(), OSError)
        assert other.is_alive()
    finally:
        other.kill()


def test_an_old_notice_goes_with_the_next_job(process, monkeypatch):
    process.submit(partial(logging.getLogger("modal_bemps").warning, "Cold start.")).result()
    process.submit(os.getpid).result()
    assert process.notices == ["Cold start."]
    monkeypatch.setattr("modal_bemps.web.worker._NOTICE_SECONDS", 0)
    process.submit(os.getpid).result()
    assert process.notices == []
