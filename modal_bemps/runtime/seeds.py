"""Randomness that never touches the caller's global generators."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import TypeAlias

import numpy as np
import torch

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None

# torch's generators belong to the process, so threads must take turns with them.
_TORCH_GENERATORS = threading.RLock()


def generator(random_state: Seed) -> np.random.Generator:
    """Return a generator for ``random_state``. ``None`` takes fresh entropy."""
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31))
    is_seed = isinstance(random_state, Integral) and int(random_state) >= 0
    if is_seed or random_state is None or isinstance(random_state, np.random.Generator):
        return np.random.default_rng(random_state)
    raise ValueError(
        "random_state must be None, a non-negative integer or a NumPy generator, "
        f"got {random_state!r}."
    )


def draw_seed(rng: np.random.Generator) -> int:
    """Draw an integer that scikit-learn, NumPy and torch all accept as a seed."""
    return int(rng.integers(2**31))


def peek_seed(random_state: Seed) -> int:
    """Return a seed for ``random_state`` without advancing it: a parameter must not change."""
    return draw_seed(generator(copy.deepcopy(random_state)))


@contextmanager
def torch_seed(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed torch for the block, then put its state back.

    Dropout, weight initialisation and data loaders offer no generator argument.
    """
    device = torch.device(device)
    gpus = [device.index or 0] if device.type == "cuda" else []
    with _TORCH_GENERATORS, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield
