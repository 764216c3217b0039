"""Writing batches and exports, and never over anything that the campaign doesn't hold."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd

from modal_bemps.campaign import rows
from modal_bemps.campaign.batches import SUGGESTION
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.sheets import (
    SKIP,
    RowFinder,
    Sheet,
    answers_in,
    count_unknown,
    normalised_text,
)
from modal_bemps.campaign.store import Store, open_store
from modal_bemps.labels.cells import plain_label
from modal_bemps.tables.cells import as_number, as_text, folded
from modal_bemps.tables.writing import Choices, check_output, could_be_ours, write_table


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
    table, finder = table.sort_index(), store.parser()
    is_numeric = store.settings().label_kind.is_numeric
    classes = _numbers(table.prediction) if is_numeric else table.prediction.map(finder.parse)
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


class Output:
    """A file to write. It is checked at once, so that a refusal comes before any training."""

    def __init__(
        self, folder: Path, path: str | os.PathLike[str], force: bool, formula_guard: bool
    ) -> None:
        self._folder, self._file = folder, check_output(path)
        self._force, self._formula_guard = force, formula_guard
        self._checked = self._version()
        self._check()

    def write(
        self,
        table: pd.DataFrame | Iterable[pd.DataFrame],
        *,
        predictions: pd.DataFrame | None = None,
        choices: Choices | None = None,
    ) -> None:
        """Replace the file with the table, whose columns of ``predictions`` are remembered."""
        if self._version() != self._checked:  # Somebody saved it while the model trained.
            self._check()
        write_table(table, self._file, formula_guard=self._formula_guard, choices=choices)
        remember(self._folder, self._file, predictions)

    def write_sheet(self, sheet: pd.DataFrame) -> None:
        """Replace the file with rows to label. A workbook gets a drop-down of the classes."""
        with open_store(self._folder) as store:
            classes, kind = store.classes(), store.settings().label_kind
        values = list(dict.fromkeys([*kind.choices(classes), SKIP]))
        self.write(sheet, choices=Choices(values, not kind.is_multi_label) if classes else None)

    def _version(self) -> tuple[int, int] | None:
        found = self._file.stat() if self._file.exists() else None
        return None if found is None else (found.st_size, found.st_mtime_ns)

    def _check(self) -> None:
        file = self._file
        if not file.exists():
            return
        with open_store(self._folder) as store:
            settings, classes = store.settings(), store.classes()
            if str(file.resolve()) in (settings.source, *settings.appended):
                raise FileExistsError(
                    f"{file} is the campaign's original file. Name another output."
                )
            if self._force or not file.stat().st_size or is_untouched(store, file):
                return
        try:
            sheet = Sheet.read(file, settings, classes, whole=True)
            with open_store(self._folder) as store:
                cause = _why_keep(store, file, sheet)
        except ValueError as error:
            cause = str(error)
        if cause:
            raise FileExistsError(
                f"{file} is left as it is. Name another output, or pass --force to replace it.\n"
                f"{cause}"
            )


def _why_keep(store: Store, file: Path, sheet: Sheet) -> str | None:
    """Say what would be lost with the file, if anything."""
    settings = store.settings()
    if sheet.table.columns.empty:
        return None
    if _is_original(store, settings, file, sheet):
        return "It is the campaign's original file, or a copy of it."
    if sheet.ids is None:
        return "It is not a batch or an export of this campaign."
    if sheet.labels is not None and (n_new := count_unknown(store, answers_in(store, sheet)[0])):
        return f"It holds labels that were never added ({n_new:,}). Add it first."
    ids, texts = sheet.ids, sheet.texts or [""] * len(sheet.ids)
    if "" in ids:
        return f"Row {sheet.numbers[ids.index('')]} has no id, so it was never added."
    finder = RowFinder(store, ids)
    positions = [finder.find(id, text).position for id, text in zip(ids, texts, strict=True)]
    predicted = sheet.predicted
    stored, stored_texts = rows.labelled_table(store, settings, predicted, positions)
    if row := _first_edit(sheet.numbers, texts, stored_texts):
        return f"The text in row {row} is not the campaign's."
    derived = [name for name in (rows.PERSON, rows.DISPUTE) if name not in settings.columns]
    for name, cells in sheet.others.drop(columns=[*predicted, *derived], errors="ignore").items():
        if name not in stored:
            if not _is_row_count(name, cells) and not _are_suggestions(store, name, cells):
                return f"Its column {name!r} is not part of the campaign."
        elif row := _first_edit(sheet.numbers, cells.tolist(), stored[name].tolist()):
            return f"The {name!r} in row {row} is not the campaign's."
    if predicted and not are_our_predictions(
        store, file, sheet.others[predicted].set_axis(positions)
    ):
        return "Its predictions are not as the campaign wrote them."
    return None


def _is_original(store: Store, settings: Settings, file: Path, sheet: Sheet) -> bool:
    """Know the table that the campaign was made from by its cells, wherever it is now."""
    if list(sheet.table.columns) != settings.columns:
        return False
    is_in_place = settings.source is not None and Path(settings.source).exists()
    has_its_name = file.name == Path(settings.source or "").name
    if has_its_name and not is_in_place:  # Moved, and perhaps edited since.
        return True
    if len(sheet.table) != settings.n_first_rows:
        return False
    if is_in_place and not has_its_name and could_be_ours(file):
        return False  # An export has the original's cells until a label is given.
    original = rows.original_table(store, settings)[: settings.n_first_rows]
    return not any(
        _first_edit(sheet.numbers, sheet.table[name].tolist(), original[name].tolist())
        for name in settings.columns
    )


def _first_edit(numbers: list[int], cells: list[str], stored: list[str]) -> int | None:
    """Return the first row whose cell says something new. Rows are numbered from 1."""
    for number, cell, before in zip(numbers, cells, stored, strict=True):
        is_new = cell.strip() if before else plain_label(cell)  # R saves an empty cell as NA.
        if cell != before and is_new and _value(cell) != _value(as_text(before)):
            return number
    return None


def _value(cell: str) -> str:
    """Return the cell without what a spreadsheet may change when it saves the file."""
    text = normalised_text(cell)
    return as_number(text) or (folded(text) if folded(text) in ("true", "false") else text)


def _is_row_count(name: str, cells: pd.Series) -> bool:
    """pandas and R put one, with no name, before the columns that they save."""
    counts = (list(map(str, range(start, start + len(cells)))) for start in (0, 1))
    return name == "column 1" and cells.tolist() in counts


def _are_suggestions(store: Store, name: str, cells: pd.Series) -> bool:
    return name == SUGGESTION and all(map(store.parser().parse, filter(plain_label, cells)))
