"""An experiment's folder: a JSON line per round, and the settings that the rounds depend on."""

import json
import os
import re
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import pandas as pd
from filelock import FileLock

from modal_bemps.experiments.descriptions import changes, short_hash
from modal_bemps.runtime.files import atomic_write, sync

VERSION = 1
ALL_LABELS = "all labels"
"""The strategy name of the run that trains on the whole pool."""

_REQUIRED = ["dataset", "strategy", "validation", "seed", "round", "picks"]
_LINE_REMEDY = "Delete from that line on, and those rounds are computed again."
_SETTINGS_REMEDY = "Restore it, or use another folder."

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
    digest = short_hash(name.encode(errors="surrogatepass"))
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


def _without_credit(part: dict[str, Any]) -> dict[str, Any]:
    """Return a part of the settings without a data set's credit line, which changes no result."""
    rest = copy(part)  # An estimator's description keeps its defaults.
    rest.pop("credit", None)
    return rest
