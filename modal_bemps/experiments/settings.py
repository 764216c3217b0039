"""Plain descriptions of data, committees and strategies, by which a changed one is noticed."""

import hashlib
import inspect
import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from modal_bemps.data.datasets import Dataset
from modal_bemps.inputs.keys import content_keys
from modal_bemps.inputs.labels import Labels
from modal_bemps.inputs.rows import Rows

_SET_BY_RUNNER = {"random_state", "validation", "validation_data"}
_WHERE_IT_RUNS = {"cache_dir", "device", "n_jobs", "verbose"}
_DEPTH = 12  # Objects and closures may refer to themselves.


def describe_dataset(data: Dataset) -> dict[str, Any]:
    """Return the sizes, and digests of the rows and labels in their order."""
    return {
        "pool_size": len(data.y_pool),
        "test_size": len(data.y_test),
        "classes": np.unique(data.y_pool).tolist(),
        "pool_digest": _digest(data.X_pool, data.y_pool),
        "test_digest": _digest(data.X_test, data.y_test),
    }


def describe(value: Any, depth: int = _DEPTH) -> Any:
    """Return ``value`` as JSON data that is the same in every process. Code counts by its name."""
    inner = partial(describe, depth=depth - 1)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if np.isfinite(value) else str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type) or not depth:
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if getattr(value, "shape", ()):
        return _digest(value, np.array([]))
    if isinstance(value, partial):
        bound = {**dict(enumerate(value.args)), **value.keywords}
        return {"function": inner(value.func), "arguments": inner(bound)}
    if inspect.ismethod(value):
        return {"method": value.__name__, "of": inner(value.__self__)}
    if inspect.isfunction(value) and value.__closure__:
        closure = inspect.getclosurevars(value).nonlocals
        return {"function": value.__qualname__, "closure": inner(closure)}
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    return {"class": type(value).__qualname__, **inner(_state(value))}


def _state(value: Any) -> Mapping[str, Any]:
    if not hasattr(value, "get_params"):
        return getattr(value, "__dict__", {})
    ignored = _SET_BY_RUNNER | _WHERE_IT_RUNS
    return {name: v for name, v in value.get_params(deep=False).items() if name not in ignored}


def _digest(X: Rows, y: Labels) -> str:
    content = content_keys(X).astype("<u8").tobytes() + json.dumps(y.tolist()).encode()
    return hashlib.sha256(content).hexdigest()[:16]
