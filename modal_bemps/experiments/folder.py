"""An experiment's folder: a JSON line per round, and the settings that the rounds depend on.

``experiment.json`` describes the data, models and strategies, so that a run can't resume with
other ones. Stored folders depend on every detail of these descriptions.
"""

import hashlib
import inspect
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from copy import copy
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
from filelock import FileLock

from modal_bemps.adapters.model import Model
from modal_bemps.adapters.pool import Pool
from modal_bemps.experiments.datasets import Dataset
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.kinds import label_kind_for
from modal_bemps.rows.keys import Keys, content_keys
from modal_bemps.runtime.files import atomic_write, sync
from modal_bemps.scoring.gain import expected_gain
from modal_bemps.strategies.table import public_name

VERSION = 1
ALL_LABELS = "all labels"
"""The strategy name of the run that trains on the whole pool."""

_REQUIRED = ["dataset", "strategy", "validation", "seed", "round", "picks"]
_LINE_REMEDY = "Delete from that line on, and those rounds are computed again."
_SETTINGS_REMEDY = "Restore it, or use another folder."

_SET_BY_RUNNER = {"random_state", "validation", "validation_data"}
_WHERE_IT_RUNS = {"cache_dir", "device", "n_jobs", "verbose"}
_FIRST_PARAMETERS = {
    *("estimator", "model", "trainable_layers", "n_members", "classes", "n_dropout"),
    *("max_epochs", "learning_rate", "batch_size", "max_length", "length_penalty"),
}
"""Those of our committees in release 0.1. Never add to these: stored digests depend on them."""
_LONG_LIST = 20
"""A change in a shorter list is named by its position."""

RoundRecord: TypeAlias = dict[str, Any]
ExperimentSettings: TypeAlias = dict[str, dict[str, Any]]
"""The description of each part, such as "protocol" or "strategy cover"."""


class Run(NamedTuple):
    """What names one learning curve."""

    dataset: str
    strategy: str
    validation: str
    seed: int
    model: str = ""
    """Empty where an experiment has one unnamed committee."""

    @classmethod
    def of(cls, record: RoundRecord) -> Self:
        """Return the run that a stored round belongs to."""
        return cls(**{name: record[name] for name in cls._fields if name in record})

    def stored_fields(self) -> dict[str, Any]:
        """Return the fields that each of its rounds is stored with."""
        return {name: value for name, value in self._asdict().items() if value != ""}

    def file_name(self) -> str:
        """Return the name of the file that holds its rounds."""
        parts = [_slug(str(value)) for value in self.stored_fields().values()]
        return ".".join([*parts, "jsonl"])


class ExperimentFolder:
    """The stored settings and rounds. Several processes may add to them at once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._settings_file = self.path / "experiment.json"
        self._run_files: dict[Run, _RunFile] = {}

    def settings(self) -> ExperimentSettings:
        """Return what the stored rounds were computed with."""
        file = self._settings_file
        if file.exists():
            content = _parse(file.read_bytes(), str(file), ["settings"], _SETTINGS_REMEDY)
            return dict(content["settings"])
        if self._run_paths():
            raise FileNotFoundError(
                f"{file} is missing, so the settings of the runs beside it are unknown. "
                + _SETTINGS_REMEDY
            )
        return {}

    def check_settings(self, settings: ExperimentSettings) -> None:
        """Raise if these settings contradict the stored ones."""
        stored = self.settings()
        found: list[str] = []
        for part, values in settings.items():
            if part in stored:
                found += changes(part, _without_credit(stored[part]), _without_credit(values))
        if found:
            raise ValueError(
                f"{self.path} holds results of other settings ({'; '.join(found)}). "
                "Go back to those to resume, or use another folder."
            )

    def rounds(self, run: Run) -> list[RoundRecord]:
        """Return the run's finished rounds."""
        return self._run_file(run).rounds()

    def all_rounds(self) -> list[RoundRecord]:
        """Return the finished rounds of every run."""
        return [record for path in self._run_paths() for record in _RunFile(path).rounds()]

    def add(self, record: RoundRecord, settings: ExperimentSettings) -> None:
        """Store a round, unless another process finished it first.

        Settings are saved with the first finished round, so a run that fails can be corrected.
        """
        run = Run.of(record)
        with FileLock(self.path / ".lock"):
            self.check_settings(settings)
            self._add_settings(settings)
            if len(self.rounds(run)) == record["round"]:
                self._run_file(run).append({"version": VERSION, **record})

    def _add_settings(self, settings: ExperimentSettings) -> None:
        stored = self.settings()
        added = {part: values for part, values in settings.items() if part not in stored}
        if added:
            content = {"version": VERSION, "settings": stored | added}
            with atomic_write(self._settings_file) as draft:
                draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    def _run_paths(self) -> list[Path]:
        return sorted((self.path / "runs").glob("[!.]*.jsonl"))

    def _run_file(self, run: Run) -> "_RunFile":
        if run not in self._run_files:
            self._run_files[run] = _RunFile(self.path / "runs" / run.file_name())
        return self._run_files[run]


class _RunFile:
    """One run's rounds. Each line is read once, and one that a kill cut short is dropped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: list[RoundRecord] = []
        self._end = 0  # Of the last record, without its line break.

    def rounds(self) -> list[RoundRecord]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as stream:
            stream.seek(self._end)
            for line in stream:
                content = line.rstrip()
                if not content:
                    continue
                if not line.endswith(b"\n") and not content.endswith(b"}"):
                    break  # Being written, or cut short by a kill.
                self._records.append(self._checked(line))
                self._end = stream.tell() - len(line) + len(content)
        return self._records

    def append(self, record: RoundRecord) -> None:
        """Write a round after the last whole one. Call ``rounds`` first, under the same lock."""
        self._path.parent.mkdir(exist_ok=True)
        separator = b"\n" if self._end else b""
        with self._path.open("ab") as stream:
            stream.truncate(self._end)
            stream.write(separator + json.dumps(record).encode() + b"\n")
        sync(self._path)

    def _checked(self, line: bytes) -> RoundRecord:
        number = len(self._records)
        place = f"Line {number + 1} of {self._path}"
        record = _parse(line, place, _REQUIRED, _LINE_REMEDY)
        if record["round"] != number:
            raise ValueError(f"{place} should hold round {number}. {_LINE_REMEDY}")
        name = Run.of(record).file_name()
        if name != self._path.name:
            raise ValueError(f"{place} belongs in {name}. Move copies out of {self._path.parent}.")
        return record


def read_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Return an experiment's finished rounds, one per row. It may still be running."""
    stored = ExperimentFolder(folder)
    records = stored.all_rounds()
    if not records:
        raise FileNotFoundError(f"{stored.path} holds no finished round of an experiment.")
    table = pd.DataFrame(records).drop(columns="version")
    if "model" in table:
        table = table.fillna({"model": ""})
    order = [name for name in (*Run._fields, "round") if name in table]
    return table.sort_values(order, ignore_index=True)


def _slug(name: str) -> str:
    """Return a part of a file name that is safe everywhere, and differs for different names."""
    plain = re.sub(r"[^a-z0-9_]+", "_", name.lower())[:40]
    if plain == name:
        return name
    digest = _hash(name.encode(errors="surrogatepass"))
    return f"{plain}-{digest[:8]}"


def _parse(text: bytes, place: str, required: list[str], remedy: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
        version = content["version"]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{place} is damaged, or not an experiment's: {error!r}. {remedy}"
        ) from error
    if version != VERSION:
        raise ValueError(
            f"{place} has format version {version!r}, and this release reads {VERSION}. "
            "Upgrade modal_bemps."
        )
    for name in required:
        if name not in content:
            raise ValueError(f"{place} is damaged: it has no {name!r}. {remedy}")
    return dict(content)


# Describing settings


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
    return f"{function.__qualname__} ({_hash(content.encode())})"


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
    return _hash(keys.astype("<u8").tobytes() + labels.encode())


def _hash(content: bytes) -> str:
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


def _without_credit(part: dict[str, Any]) -> dict[str, Any]:
    """Return a part of the settings without a data set's credit line, which changes no result."""
    rest = copy(part)  # An estimator's description keeps its defaults.
    rest.pop("credit", None)
    return rest
