"""Digests of what a campaign wrote, which tell its own output from an edited one."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import pandas as pd

from modal_bemps.campaign.store import Store, open_store


def remember(folder: Path, file: Path, predictions: pd.DataFrame | None) -> None:
    """Note a file that was just written, and the predictions in it."""
    with suppress(OSError):  # A campaign that is read-only can still be exported.
        digests = {"file": _file_digest(file)}
        if predictions is not None:
            digests["predictions"] = _digest(*(column for _, column in predictions.items()))
        with open_store(folder, writes=True) as store:
            store.add_written(digests, file.stat().st_mtime)


def is_untouched(store: Store, file: Path) -> bool:
    """Tell whether we wrote these very bytes under this name."""
    return _file_digest(file) in store.written("file")


def are_our_predictions(store: Store, file: Path, table: pd.DataFrame) -> bool:
    """Check a prediction and its confidence or spread, whose index has the rows' positions."""
    table, finder = table.sort_index(), store.finder()
    is_numeric = store.settings().kind == "number"
    classes = _numbers(table.prediction) if is_numeric else table.prediction.map(finder.find)
    confidences = _numbers(table.iloc[:, 1])
    times = store.written("predictions")
    if is_numeric or any(when <= file.stat().st_mtime for when in times.values()):
        return _digest(classes, confidences) in times
    # Older than every digest, so perhaps from release 0.1, which kept none.
    is_plausible = classes.notna().all() and confidences.between(0, 1).all()
    return len(table) == store.settings().n_rows and bool(is_plausible)


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        named = hashlib.sha256(os.fsencode(file.name) + b"\0")
        return hashlib.file_digest(stream, lambda: named).hexdigest()


def _numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)


def _digest(*columns: pd.Series) -> str:
    """Numbers are rounded, since a spreadsheet saves fewer digits."""
    content = [[f"{c:.4f}" if isinstance(c, float) else c for c in each] for each in columns]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
