"""Undoing a fit that failed halfway."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def rolled_back_on_error(estimator: object) -> Iterator[None]:
    """Restore ``estimator``, and every estimator inside it, if the block raises.

    They are restored in place, since the caller may hold a Pipeline's steps too. A deep copy
    would not do that, and fails on whatever can't be pickled.
    """
    parts: dict[int, Any] = {}
    _find_parts(estimator, parts)
    states = [
        (part, {name: _shallow_copy(value) for name, value in vars(part).items()})
        for part in parts.values()
        if not isinstance(part, torch.nn.Module)
    ]
    # A warm-started net goes on training the weights that it has.
    weights = [
        (tensor, tensor.detach().clone())
        for part in parts.values()
        if isinstance(part, torch.nn.Module)
        for tensor in (*part.parameters(), *part.buffers())
        if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter)
    ]
    try:
        yield
    except BaseException:
        for part, state in states:
            part.__dict__.clear()
            part.__dict__.update(state)
        for tensor, saved in weights:
            tensor.detach().copy_(saved)
        raise


def _find_parts(value: Any, parts: dict[int, Any]) -> None:
    if isinstance(value, list | tuple):
        for item in value:
            _find_parts(item, parts)
    elif isinstance(value, torch.nn.Module):
        parts[id(value)] = value
    elif hasattr(value, "fit") and isinstance(getattr(value, "__dict__", None), dict):
        is_new = id(value) not in parts
        parts[id(value)] = value
        # Our committees replace their members, and never change one.
        if is_new and not getattr(value, "_replaces_members", False):
            _find_parts(list(vars(value).values()), parts)


def _shallow_copy(value: object) -> object:
    return copy.copy(value) if isinstance(value, list | dict | set | np.ndarray) else value
