"""Plain descriptions of data, committees and strategies, by which a changed one is noticed."""

import hashlib
import inspect
import json
import logging
import os
import re
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from modal_bemps.committees.intake import row_keys
from modal_bemps.data.datasets import Dataset
from modal_bemps.inputs.keys import Keys, content_keys
from modal_bemps.inputs.labels import Labels
from modal_bemps.inputs.tags import are_tags, flatten

_SET_BY_RUNNER = {"random_state", "validation", "validation_data"}
_WHERE_IT_RUNS = {"cache_dir", "device", "n_jobs", "verbose"}


def describe_dataset(data: Dataset, committee: Any) -> dict[str, Any]:
    """Return the sizes, and digests of the rows and labels in their order."""
    return {
        "pool_size": len(data.y_pool),
        "test_size": len(data.y_test),
        **({"pool_words": sum(map(len, data.y_pool))} if are_tags(data.y_pool) else {}),
        "classes": np.unique(flatten(data.y_pool)).tolist(),
        **({"credit": data.credit} if data.credit else {}),
        "pool_digest": _digest(row_keys(committee, data.X_pool), data.y_pool),
        "test_digest": _digest(row_keys(committee, data.X_test), data.y_test),
    }


def describe(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Return ``value`` as JSON data that is the same in every process."""
    inner = partial(describe, within=(*within, id(value)))
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if np.isfinite(value) else str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    # Objects and closures may refer to themselves, or to all of a library.
    if isinstance(value, type | ModuleType | logging.Logger) or id(value) in within:
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if getattr(value, "shape", ()):
        return _digest(content_keys(value), np.array([]))
    if isinstance(value, partial):
        bound = {str(place): item for place, item in enumerate(value.args)} | value.keywords
        return {"function": inner(value.func), "arguments": inner(bound)}
    if inspect.ismethod(value):
        return {"method": value.__name__, "of": inner(value.__self__)}
    if inspect.isfunction(value) and not _is_ours(value):
        # Users edit their own functions between runs, and every lambda has the same name.
        closure = inspect.getclosurevars(value).nonlocals
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, closure]
        return f"{value.__qualname__} ({_hash(json.dumps(inner(parts)).encode())})"
    if inspect.iscode(value):
        return [value.co_code.hex(), inner(value.co_consts), inner(value.co_names)]
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    call = {"__call__": type(value).__call__} if callable(value) else {}
    return {"class": type(value).__qualname__, **inner({**_state(value), **call})}


def _is_ours(function: Any) -> bool:
    # Not by __module__, which functools.wraps copies to a user's wrapper.
    return str(function.__globals__.get("__name__")).startswith("modal_bemps.")


def _state(value: Any) -> Mapping[str, Any]:
    if not hasattr(value, "get_params"):
        return getattr(value, "__dict__", {"value": re.sub(r" at 0x\w+", "", repr(value))})
    ignored = _SET_BY_RUNNER | _WHERE_IT_RUNS
    return {name: v for name, v in value.get_params(deep=False).items() if name not in ignored}


def _digest(keys: Keys, y: Labels) -> str:
    labels = json.dumps(y.tolist(), default=np.generic.item)
    return _hash(keys.astype("<u8").tobytes() + labels.encode())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
