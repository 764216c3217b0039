"""Describing data, committees and strategies as JSON, to notice changes when a run resumes."""

import hashlib
import inspect
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from modal_bemps.adapters.model import Model
from modal_bemps.adapters.pool import Pool
from modal_bemps.experiments.datasets import Dataset
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.multi_label import label_kind_for
from modal_bemps.rows.keys import Keys, content_keys
from modal_bemps.scoring.gain import expected_gain
from modal_bemps.strategies.table import public_name

_SET_BY_RUNNER = {"random_state", "validation", "validation_data"}
_WHERE_IT_RUNS = {"cache_dir", "device", "n_jobs", "verbose"}
_FIRST_PARAMETERS = {
    *("estimator", "model", "trainable_layers", "n_members", "classes", "n_dropout"),
    *("max_epochs", "learning_rate", "batch_size", "max_length", "length_penalty"),
}
"""Those of our committees in release 0.1. Never add to these: stored digests depend on them."""


class Parameters(dict[str, Any]):
    """An estimator's description, which knows the parameters that are at their defaults."""

    at_default: set[str]


def describe_dataset(data: Dataset, model: Model) -> dict[str, Any]:
    """Return the sizes, and digests of the rows and labels in their order."""
    label_kind = label_kind_for(data.y_pool, model.label_kind)
    return {
        "pool_size": len(data.y_pool),
        "test_size": len(data.y_test),
        **(
            {"pool_words": label_kind.spans(data.y_pool).total} if label_kind.item == "word" else {}
        ),
        "classes": label_kind.classes(data.y_pool).tolist(),
        **({"credit": data.credit} if data.credit else {}),
        "pool_digest": _digest(Pool(model, data.X_pool).keys(), data.y_pool),
        "test_digest": _digest(Pool(model, data.X_test).keys(), data.y_test),
    }


def describe(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Return ``value`` as JSON data that is the same in every process."""
    inner = partial(describe, within=(*within, id(value)))
    if callable(value) and (name := public_name(value)):
        return name
    if value is expected_gain:
        return "expected_gain"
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
    if inspect.isfunction(value):
        # Users edit their own functions between runs, and every lambda has the same name.
        closure = inspect.getclosurevars(value).nonlocals
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, closure]
        content = json.dumps(_without_newer_defaults(inner(parts)))
        return f"{value.__qualname__} ({_hash(content.encode())})"
    if inspect.iscode(value):
        return [value.co_code.hex(), inner(value.co_consts), inner(value.co_names)]
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    call = {"__call__": type(value).__call__} if callable(value) else {}
    described = {"class": type(value).__qualname__, **inner({**_state(value), **call})}
    if not hasattr(value, "get_params"):
        return described
    parameters = Parameters(described)
    parameters.at_default = {
        name
        for name, parameter in inspect.signature(type(value)).parameters.items()
        if parameter.default is not parameter.empty
        and inner(parameter.default) == described.get(name)
    }
    return parameters


def changes(place: str, old: Any, new: Any) -> Iterator[str]:
    """Yield the innermost values in which a stored description differs from today's."""
    if isinstance(new, Parameters) and isinstance(old, dict) and old.get("class") == new["class"]:
        # A parameter that a later release added is no change while it is at its default.
        for name in new:
            if name in old:
                yield from changes(f"{place}.{name}", old[name], new[name])
            elif name not in new.at_default:
                yield f"{place}.{name} was not set and is now {new[name]!r:.300}"
        for name in old.keys() - new.keys():
            if old[name] != "deprecated":  # scikit-learn's default for one that it will remove.
                yield f"{place}.{name} was {old[name]!r:.300} and is now not set"
    elif isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for name in old:
            yield from changes(f"{place}.{name}", old[name], new[name])
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) < 20:
        for at, pair in enumerate(zip(old, new, strict=True)):
            yield from changes(f"{place}[{at}]", *pair)
    elif old != new:
        yield f"{place} was {old!r:.300} and is now {new!r:.300}"


def _without_newer_defaults(value: Any) -> Any:
    """Drop our committees' later parameters where they are at their defaults."""
    if isinstance(value, list):
        return list(map(_without_newer_defaults, value))
    if not isinstance(value, dict):
        return value
    later = set()
    if isinstance(value, Parameters) and value["class"].endswith("Committee"):
        later = value.at_default - _FIRST_PARAMETERS
    return {
        name: _without_newer_defaults(item) for name, item in value.items() if name not in later
    }


def _state(value: Any) -> Mapping[str, Any]:
    if not hasattr(value, "get_params"):
        return getattr(value, "__dict__", {"value": re.sub(r" at 0x\w+", "", repr(value))})
    ignored = _SET_BY_RUNNER | _WHERE_IT_RUNS
    return {name: v for name, v in value.get_params(deep=False).items() if name not in ignored}


def _digest(keys: Keys, y: Labels) -> str:
    labels = json.dumps(y.tolist(), default=lambda v: sorted(v) if isinstance(v, set) else v.item())
    return _hash(keys.astype("<u8").tobytes() + labels.encode())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
