"""Describing an experiment's data, models and strategies, so that it can't resume with others.

Stored folders depend on every detail of these descriptions.
"""

import hashlib
import inspect
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from modal_bemps.adapters.model import Model
from modal_bemps.adapters.pool import Pool
from modal_bemps.experiments.datasets import Dataset
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.kinds import label_kind_for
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
_LONG_LIST = 20
"""A change in a shorter list is named by its position."""


class _EstimatorDescription(dict[str, Any]):
    """An estimator's class and parameters, and the names of those that are at their defaults."""

    at_default: set[str]


def dataset_part(dataset: str, model: str) -> str:
    """Return the name of a data set's settings. Its digests depend on how a model reads rows."""
    return f"data set {dataset} for {model}" if model else f"data set {dataset}"


def describe_dataset(data: Dataset, model: Model) -> dict[str, Any]:
    """Return a data set's sizes, and digests of its rows and labels in their order."""
    label_kind = label_kind_for(data.y_pool, model.label_kind)
    description: dict[str, Any] = {"pool_size": len(data.y_pool), "test_size": len(data.y_test)}
    if label_kind.item == "word":
        description["pool_words"] = label_kind.spans(data.y_pool).total
    description["classes"] = label_kind.classes(data.y_pool).tolist()
    if data.credit:
        description["credit"] = data.credit
    description["pool_digest"] = _digest(Pool(model, data.X_pool).keys(), data.y_pool)
    description["test_digest"] = _digest(Pool(model, data.X_test).keys(), data.y_test)
    return description


def describe(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Return ``value`` as JSON data that is the same in every process.

    ``within`` holds the ids of the objects that it is part of.
    """
    if callable(value) and public_name(value):
        return public_name(value)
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

    within = (*within, id(value))
    inner = partial(describe, within=within)
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if getattr(value, "shape", ()):
        return _digest(content_keys(value), np.array([]))
    if isinstance(value, partial):
        positional = {str(place): item for place, item in enumerate(value.args)}
        return {"function": inner(value.func), "arguments": inner(positional | value.keywords)}
    if inspect.ismethod(value):
        return {"method": value.__name__, "of": inner(value.__self__)}
    if inspect.isfunction(value):
        return _describe_function(value, within)
    if inspect.iscode(value):
        return [value.co_code.hex(), inner(value.co_consts), inner(value.co_names)]
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    return _describe_object(value, within)


def _describe_function(function: FunctionType, within: tuple[int, ...]) -> str:
    """Return a function's name and a digest of its code, which users edit between runs."""
    closure = inspect.getclosurevars(function).nonlocals
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__, closure]
    content = json.dumps(_without_newer_defaults(describe(parts, within)))
    return f"{function.__qualname__} ({short_hash(content.encode())})"


def _describe_object(value: Any, within: tuple[int, ...]) -> dict[str, Any]:
    """Return an object's class and its state, which for an estimator is its parameters."""
    state = _state(value)
    if callable(value):
        state["__call__"] = type(value).__call__
    described = {"class": type(value).__qualname__, **describe(state, within)}
    if not hasattr(value, "get_params"):
        return described
    estimator = _EstimatorDescription(described)
    estimator.at_default = set()
    for name, parameter in inspect.signature(type(value)).parameters.items():
        has_default = parameter.default is not parameter.empty
        if has_default and describe(parameter.default, within) == described.get(name):
            estimator.at_default.add(name)
    return estimator


def _state(value: Any) -> dict[str, Any]:
    if hasattr(value, "get_params"):
        ignored = _SET_BY_RUNNER | _WHERE_IT_RUNS
        parameters = value.get_params(deep=False)
        return {name: item for name, item in parameters.items() if name not in ignored}
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {"value": re.sub(r" at 0x\w+", "", repr(value))}


def _without_newer_defaults(value: Any) -> Any:
    """Drop our committees' later parameters where they are at their defaults."""
    if isinstance(value, list):
        return [_without_newer_defaults(item) for item in value]
    if not isinstance(value, dict):
        return value
    later = set()
    if isinstance(value, _EstimatorDescription) and value["class"].endswith("Committee"):
        later = value.at_default - _FIRST_PARAMETERS
    return {
        name: _without_newer_defaults(item) for name, item in value.items() if name not in later
    }


def _digest(keys: Keys, y: Labels) -> str:
    def as_json(label: Any) -> Any:
        return sorted(label) if isinstance(label, set) else label.item()

    labels = json.dumps(y.tolist(), default=as_json)
    return short_hash(keys.astype("<u8").tobytes() + labels.encode())


def short_hash(content: bytes) -> str:
    """Return a digest of 16 hexadecimal digits."""
    return hashlib.sha256(content).hexdigest()[:16]


# Comparing settings


def changes(place: str, old: Any, new: Any) -> Iterator[str]:
    """Yield the innermost values in which a stored description differs from today's."""
    are_dicts = isinstance(old, dict) and isinstance(new, dict)
    are_lists = isinstance(old, list) and isinstance(new, list)
    if are_dicts and isinstance(new, _EstimatorDescription) and old.get("class") == new["class"]:
        yield from _parameter_changes(place, old, new)
    elif are_dicts and old.keys() == new.keys():
        for name in old:
            yield from changes(f"{place}.{name}", old[name], new[name])
    elif are_lists and len(old) == len(new) < _LONG_LIST:
        for position, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from changes(f"{place}[{position}]", old_item, new_item)
    elif old != new:
        yield f"{place} was {old!r:.300} and is now {new!r:.300}"


def _parameter_changes(
    place: str, old: dict[str, Any], new: _EstimatorDescription
) -> Iterator[str]:
    """Yield an estimator's changed parameters, but not new ones that are at their defaults."""
    for name in new:
        if name in old:
            yield from changes(f"{place}.{name}", old[name], new[name])
        elif name not in new.at_default:
            yield f"{place}.{name} was not set and is now {new[name]!r:.300}"
    for name in old.keys() - new.keys():
        if old[name] != "deprecated":  # scikit-learn's default for one that it will remove.
            yield f"{place}.{name} was {old[name]!r:.300} and is now not set"
