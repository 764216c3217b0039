"""Timing and memory, measured the same way in every benchmark."""

import multiprocessing
import os
import platform
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

T = TypeVar("T")


class FixedVotes:
    """A committee whose votes are ready, so that only the strategy is measured."""

    def __init__(self, votes: np.ndarray) -> None:
        self.votes, self.classes_ = votes, np.arange(votes.shape[-1])

    def vote_proba(self, X: Any) -> np.ndarray:
        return self.votes


def random_votes(rows: int, members: int = 5, classes: int = 5) -> np.ndarray:
    """Softmax votes of members who share a signal and add noise of their own."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((rows, members, classes), dtype=np.float32)
    logits *= 0.7
    logits += 1.5 * rng.standard_normal((rows, 1, classes), dtype=np.float32)
    return torch.from_numpy(logits).softmax(-1).numpy()


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median of several runs, after one that warms up."""
    work()
    return statistics.median(timed(work) for _ in range(repeats))


def seconds_and_gb(work: Callable[[], object]) -> tuple[float, float]:
    """One run's time, and how far resident memory rose during it, sampled every 5 ms."""
    process, done = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    seconds = timed(work)
    done.set()
    watcher.join()
    return seconds, (max(*readings, process.memory_info().rss) - readings[0]) / 1e9


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """Memory that an earlier measurement freed would hide what this one needs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_machine() -> None:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} threads, "
        f"{gpu}, torch {torch.__version__}"
    )


def report(name: str, result: str) -> None:
    print(f"{name:<44} {result}", flush=True)
