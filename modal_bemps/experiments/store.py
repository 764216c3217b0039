"""An experiment's folder: ``experiment.json`` with the settings, and a JSON line per round."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from modal_bemps.experiments.rounds import Run
from modal_bemps.experiments.settings import changes
from modal_bemps.runtime.files import atomic_write, sync

VERSION = 1
ALL_LABELS = "all labels"
"""The strategy name of the run that trains on the whole pool."""

_REQUIRED = ["dataset", "strategy", "validation", "seed", "round", "picks"]
_LINE_REMEDY = "Delete from that line on, and those rounds are computed again."

Record = dict[str, Any]
Settings = dict[str, dict[str, Any]]


class Store:
    """Rounds are appended under a lock. A line that a kill cut short is dropped."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self._settings_file = self.folder / "experiment.json"
        self._run_files: dict[Run, _RunFile] = {}

    def settings(self) -> Settings:
        """Return what the stored rounds were computed with."""
        if not self._settings_file.exists():
            if self.run_files():
                raise FileNotFoundError(
                    f"{self._settings_file} is missing, so the settings of the runs beside it "
                    "are unknown. Restore it, or use another folder."
                )
            return {}
        file, remedy = self._settings_file, "Restore it, or use another folder."
        stored = _parse(file.read_bytes(), str(file), ["settings"], remedy)
        return dict(stored["settings"])

    def merged(self, settings: Settings) -> Settings:
        """Return the stored settings with these added. Raise if they contradict each other."""
        stored = self.settings()
        found = [
            change
            for part, values in settings.items()
            if part in stored
            for change in changes(part, _ignoring_credit(values, stored[part]), values)
        ]
        if found:
            raise ValueError(
                f"{self.folder} holds results of other settings ({'; '.join(found)}). "
                "Go back to those to resume, or use another folder."
            )
        return stored | {part: values for part, values in settings.items() if part not in stored}

    def run_files(self) -> list[Path]:
        """Return the file of every run that has finished a round."""
        return sorted((self.folder / "runs").glob("[!.]*.jsonl"))

    def rounds(self, run: Run) -> list[Record]:
        """Return the run's finished rounds."""
        return self._file(run).rounds()

    def add(self, record: Record, settings: Settings) -> None:
        """Keep a round, unless another process finished it first.

        Settings are saved with the first finished round, so a run that fails can be corrected.
        """
        run = Run.of(record)
        with FileLock(self.folder / ".lock"):
            if (merged := self.merged(settings)) != self.settings():
                content = {"version": VERSION, "settings": merged}
                with atomic_write(self._settings_file) as draft:
                    draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
            if len(self.rounds(run)) == record["round"]:
                self._file(run).append({"version": VERSION, **record})

    def _file(self, run: Run) -> "_RunFile":
        return self._run_files.setdefault(run, _RunFile(self.folder / "runs" / _file_name(run)))


class _RunFile:
    """One run's rounds. Each line is read once, however often they are asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: list[Record] = []
        self._end = 0  # Of the last record, without its line break.

    def rounds(self) -> list[Record]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as stream:
            stream.seek(self._end)
            for line in stream:
                if not line.strip():
                    continue
                if not line.endswith(b"\n") and not line.rstrip().endswith(b"}"):
                    break  # Being written, or cut short by a kill.
                self._records.append(self._checked(line))
                self._end = stream.tell() - (len(line) - len(line.rstrip()))
        return self._records

    def append(self, record: Record) -> None:
        """Call ``rounds`` first, under the same lock."""
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as stream:
            stream.truncate(self._end)
            stream.write(b"\n" * bool(self._end) + json.dumps(record).encode() + b"\n")
        sync(self._path)

    def _checked(self, line: bytes) -> Record:
        number, file = len(self._records), self._path
        place = f"Line {number + 1} of {file}"
        record = _parse(line, place, _REQUIRED, _LINE_REMEDY)
        if record["round"] != number:
            raise ValueError(f"{place} should hold round {number}. {_LINE_REMEDY}")
        if (name := _file_name(Run.of(record))) != file.name:
            raise ValueError(f"{place} belongs in {name}. Move copies out of {file.parent}.")
        return record


def read_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Return an experiment's finished rounds, one per row. It may still be running."""
    store = Store(folder)
    records = [record for file in store.run_files() for record in _RunFile(file).rounds()]
    if not records:
        raise FileNotFoundError(f"{store.folder} holds no finished round of an experiment.")
    table = pd.DataFrame(records).drop(columns="version")
    if "model" in table:
        table = table.fillna({"model": ""})
    order = [name for name in (*Run._fields, "round") if name in table]
    return table.sort_values(order, ignore_index=True)


def dataset_part(dataset: str, model: str) -> str:
    """Return the name of a data set's settings. Its digests depend on how a model reads rows."""
    return f"data set {dataset} for {model}" if model else f"data set {dataset}"


def slug(name: str) -> str:
    """Return a part of a file name that is safe everywhere, and differs for different names."""
    plain = re.sub(r"[^a-z0-9_]+", "_", name.lower())[:40]
    if plain == name:
        return name
    return f"{plain}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"


def _file_name(run: Run) -> str:
    return f"{'.'.join(slug(str(part)) for part in run.names().values())}.jsonl"


def _ignoring_credit(new: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Return the stored settings with today's credit line, which changes no result."""
    notes = {"credit": new["credit"]} if "credit" in new else {}
    return {name: value for name, value in stored.items() if name != "credit"} | notes


def _parse(text: bytes, place: str, required: list[str], remedy: str) -> Record:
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
    if missing := [name for name in required if name not in content]:
        raise ValueError(f"{place} is damaged: it has no {missing[0]!r}. {remedy}")
    return dict(content)
