"""Writing batches and exports, and never over anything that the campaign doesn't hold.

The campaign keeps a digest of each file that may be replaced: one that it wrote, or such a file
with nothing but its labels changed, once ``add`` has taken them all.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd

from modal_bemps.campaign import span_files
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.sheets import SKIP, Sheet, file_digest, normalised_text
from modal_bemps.campaign.store import Store, open_store
from modal_bemps.tables import formats
from modal_bemps.tables.cells import as_number, as_text
from modal_bemps.tables.conll import write_conll
from modal_bemps.tables.workbooks import holds_only_one_table
from modal_bemps.tables.writing import Choices, check_output, write_table

MAX_SHEET_ROWS = 10_000
"""A longer table is known again only unchanged, since a digest of its cells would slow exports."""

# The kinds of digest, as they are stored.
_REPLACEABLE = "file"
_PARTLY_ADDED = "partly added file"
_CELLS = "cells"


class Output:
    """A file to write. It is checked at once, so that a refusal comes before any training."""

    def __init__(
        self, folder: Path, path: str | os.PathLike[str], force: bool, formula_guard: bool
    ) -> None:
        self._folder = folder
        with open_store(folder) as store:
            self._has_spans = store.settings().label_kind.has_offsets
        more_formats = formats.CONLL if self._has_spans else ()
        self._file = check_output(path, formats.WRITTEN + more_formats)
        self._force = force
        self._formula_guard = formula_guard
        self._checked_version = self._version()
        self._check()

    def write(
        self, table: pd.DataFrame | Iterable[pd.DataFrame], *, choices: Choices | None = None
    ) -> None:
        """Replace the file with the table, which may come in parts."""
        if self._version() != self._checked_version:  # Somebody saved it while the model trained.
            self._check()
        if self._has_spans:
            self._write_spans([table] if isinstance(table, pd.DataFrame) else table)
        else:
            write_table(table, self._file, formula_guard=self._formula_guard, choices=choices)
        digest = file_digest(self._file)
        # A campaign that is read-only can still be exported.
        with suppress(OSError), open_store(self._folder, writes=True) as store:
            store.add_digest(digest, _REPLACEABLE)
            if isinstance(table, pd.DataFrame) and len(table) <= MAX_SHEET_ROWS:
                store.add_digest(_cells_digest(self._file, table, store.settings()), _CELLS)

    def write_sheet(self, sheet: pd.DataFrame) -> None:
        """Replace the file with rows to label. A workbook gets a drop-down of the classes."""
        with open_store(self._folder) as store:
            classes = store.classes()
            kind = store.settings().label_kind
        values = list(dict.fromkeys([*kind.choices(classes), SKIP]))
        choices = Choices(values, are_all=not kind.is_multi_label) if classes else None
        self.write(sheet, choices=choices)

    def _write_spans(self, parts: Iterable[pd.DataFrame]) -> None:
        file, guard = self._file, self._formula_guard
        if file.suffix.lower() in formats.CONLL:
            write_conll(span_files.conll_lines(parts), file)
        else:
            spelled = (span_files.for_file(part, file, formula_guard=guard) for part in parts)
            write_table(spelled, file, formula_guard=guard)

    def _version(self) -> tuple[int, int] | None:
        if not self._file.exists():
            return None
        stat = self._file.stat()
        return stat.st_size, stat.st_mtime_ns

    def _check(self) -> None:
        file = self._file
        if not file.exists():
            return
        with open_store(self._folder) as store:
            settings = store.settings()
            if str(file.resolve()) in (settings.source, *settings.appended):
                raise FileExistsError(
                    f"{file} is the campaign's original file. Name another output."
                )
            if self._force or not file.stat().st_size:
                return
            kind = store.digest_kind(file_digest(file))
        if kind == _REPLACEABLE:
            return
        if kind == _PARTLY_ADDED:
            cause = (
                "It was added, but may hold more than add took from it: notes, comments, colours, "
                "another sheet, edited cells, or labels that were left out."
            )
        else:
            cause = (
                "It is not as the campaign wrote it, and was never added as it is now. If it holds "
                "labels, add it first."
            )
        raise FileExistsError(
            f"{file} is left as it is. Name another output, or pass --force to replace it.\n{cause}"
        )


def remember_added(store: Store, sheet: Sheet, *, took_all_labels: bool) -> None:
    """Record that a sheet's file was added, and whether anything would be lost with it."""
    if sheet.path is None or sheet.digest is None:
        return
    is_whole = took_all_labels and _differs_only_in_labels(store, Path(sheet.path), sheet)
    store.add_digest(sheet.digest, _REPLACEABLE if is_whole else _PARTLY_ADDED)


def _differs_only_in_labels(store: Store, file: Path, sheet: Sheet) -> bool:
    """Tell whether the file holds a table that we wrote under its name, labels, and no more."""
    if sheet.label_column != "label" or not 0 < len(sheet.table) <= MAX_SHEET_ROWS:
        return False
    if sheet.numbers[0] > 2:  # There is room for a title above the header.
        return False
    if store.digest_kind(_cells_digest(file, sheet.table, store.settings())) != _CELLS:
        return False
    return file.suffix.lower() != ".xlsx" or holds_only_one_table(file)


def _cells_digest(file: Path, table: pd.DataFrame, settings: Settings) -> str:
    """Return a digest of the file's name and its cells, in any order of rows and columns.

    Ids and labels are left out, since ``add`` accounts for each of them.
    """
    id_column = settings.id_column if settings.id_column in table else "id"
    names = sorted(set(table.columns) - {id_column, "label"})
    columns = []
    for name in names:
        cells = [_comparable(as_text(cell)) for cell in table[name].tolist()]
        if settings.label_kind.is_numeric and name in settings.predicted_columns:
            cells = [_rounded(cell) for cell in cells]
        columns.append(cells)
    content = json.dumps([file.resolve().name, names, sorted(zip(*columns, strict=True))])
    return hashlib.sha256(content.encode()).hexdigest()


def _comparable(cell: str) -> str:
    """Return the cell without what a spreadsheet may change when it saves the file."""
    text = normalised_text(cell)
    if text.lower() in ("true", "false"):
        return text.lower()
    return as_number(text) or text


def _rounded(cell: str) -> str:
    """Round a predicted number, of which a spreadsheet saves fewer digits than we write."""
    number = as_number(cell)
    return cell if number is None else f"{float(number):.4f}"
