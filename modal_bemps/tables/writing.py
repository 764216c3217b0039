"""Writing a table in the format that its file's extension names, whole or not at all."""

import csv
import io
import json
import os
import re
import tempfile
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pandas as pd
import pyarrow as pa
import xlsxwriter
from pyarrow import parquet
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.worksheet import Worksheet

from modal_bemps.runtime.files import atomic_write
from modal_bemps.tables import formats
from modal_bemps.tables.cells import folded, guarded
from modal_bemps.tables.grids import with_progress
from modal_bemps.tables.references import write_ris

Rows: TypeAlias = Iterable[Sequence[Any]]

CHOICES_SHEET = "modal_bemps_choices"

_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CELL_LENGTH = 1_048_576, 16_384, 32_767
_ARROW_TYPES = {"f": pa.float64(), "b": pa.bool_()}
_NEEDS_CODE = re.compile(r"_(?=x[0-9a-fA-F]{4})|[\x00-\x08\x0b-\x1f\ufffe\uffff]")


class Choices(NamedTuple):
    """What a drop-down offers, and whether a cell may hold anything else."""

    values: list[str]
    are_all: bool


def check_output(path: str | os.PathLike[str], written: Sequence[str] = formats.WRITTEN) -> Path:
    """Return the path, if a table can be written there. Call it before any long work."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in written:
        extensions = formats.listed(written)
        raise ValueError(f"Cannot write {file}: its extension must be {extensions}.")
    if file.is_dir():
        raise IsADirectoryError(f"Cannot write {file}: it is a folder.")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {file}: there is no folder {file.parent}.")
    if file.is_file():
        with write_errors(file):
            file.open("rb+").close()
    return file


def write_table(
    table: pd.DataFrame | Iterable[pd.DataFrame],
    path: str | os.PathLike[str],
    *,
    formula_guard: bool = True,
    choices: Choices | None = None,
) -> None:
    """Write columns of floats, of booleans, or of strings and None.

    An earlier file goes only on success. The table may come in parts. A workbook offers the
    ``choices`` in its column "label".
    """
    file = check_output(path)
    suffix = file.suffix.lower()
    parts = iter([table] if isinstance(table, pd.DataFrame) else table)
    first = next(parts)
    names = list(first.columns)
    parts = chain([first], parts)
    rows = chain.from_iterable(map(_rows, parts))
    with write_errors(file), atomic_write(file) as draft:
        if suffix == ".parquet":
            _write_parquet(parts, first.dtypes, draft)
        elif suffix == ".xlsx":
            _write_workbook(first, rows, draft, choices)
        elif suffix == ".ris":
            write_ris(names, rows, draft)
        elif suffix in formats.DELIMITED:
            separator = "," if suffix == ".csv" else "\t"
            _write_delimited(names, rows, draft, separator, formula_guard)
        else:
            _write_json_lines(names, rows, draft)


@contextmanager
def write_errors(file: Path) -> Iterator[None]:
    """Make an error name this file, and not its draft."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {file}: {error.strerror or error}."
        if isinstance(error, PermissionError) and file.exists():
            message += " If it is open in another program, such as Excel, close it and try again."
        raise type(error)(message) from error


def _rows(table: pd.DataFrame) -> Iterator[Sequence[Any]]:
    columns = [_cells(column) for _, column in table.items()]
    return with_progress(zip(*columns, strict=True), "Writing", len(table))


def _cells(column: pd.Series) -> list[Any]:
    if column.dtype != object and column.hasnans:
        column = column.astype(object).where(column.notna(), None)
    return list(column.tolist())


def _write_delimited(names: list[str], rows: Rows, path: Path, separator: str, guard: bool) -> None:
    rows = chain([names], rows)
    if guard:
        rows = ([guarded(c) if isinstance(c, str) else c for c in row] for row in rows)
    # Without the byte-order mark, Excel takes the file for the computer's legacy encoding.
    with path.open("w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream, delimiter=separator).writerows(rows)


def _write_json_lines(names: list[str], rows: Rows, path: Path) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    with path.open("w", encoding="utf-8", newline="") as stream:
        for row in rows:
            line = encode(dict(zip(names, row, strict=True)))
            for mark in "\x85\u2028\u2029":  # Some readers end a line at these.
                line = line.replace(mark, f"\\u{ord(mark):04x}")
            stream.write(line + "\n")


def _write_parquet(parts: Iterable[pd.DataFrame], dtypes: pd.Series, path: Path) -> None:
    types = {name: _ARROW_TYPES.get(dtype.kind, pa.string()) for name, dtype in dtypes.items()}
    schema = pa.schema(types)
    with parquet.ParquetWriter(path, schema) as writer:
        for part in parts:
            writer.write_table(pa.table({name: _cells(part[name]) for name in types}, schema))


def _write_workbook(table: pd.DataFrame, rows: Rows, path: Path, choices: Choices | None) -> None:
    """Write every text as a text cell, which no spreadsheet runs or converts."""
    _check_size(*table.shape)
    packed = io.BytesIO()
    with tempfile.TemporaryDirectory() as scratch, _os_errors():
        options = {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        with xlsxwriter.Workbook(packed, options) as book:
            sheet = book.add_worksheet(worksheet_class=_ExactSheet)
            style = book.add_format({"num_format": "@", "text_wrap": True, "valign": "top"})
            sheet.freeze_panes(1, 0)
            for at, name in enumerate(table.columns):
                is_text = table.dtypes.iloc[at].kind not in "fb"
                width = 80 if folded(name) == "text" else 20
                sheet.set_column(at, at, width, style if is_text else None)
            _write_row(sheet, 0, list(table.columns), style)
            for number, row in enumerate(rows, 1):
                _check_size(number, len(row))
                _write_row(sheet, number, row, style)
            if choices and len(table):
                _add_drop_down(book, sheet, table, choices)
    path.write_bytes(packed.getbuffer())


def _check_size(n_rows: int, n_columns: int) -> None:
    if n_rows >= _EXCEL_ROWS or n_columns > _EXCEL_COLUMNS:
        raise ValueError(
            f"An xlsx sheet holds {_EXCEL_ROWS:,} rows and {_EXCEL_COLUMNS:,} columns, and this "
            f"table has {n_rows:,} and {n_columns:,}. Write .csv, .jsonl or .parquet."
        )


def _add_drop_down(book: Any, sheet: Any, table: pd.DataFrame, choices: Choices) -> None:
    """Offer the choices from a hidden sheet, since a list in the rule holds only 255 characters."""
    listing = book.add_worksheet(CHOICES_SHEET, worksheet_class=_ExactSheet)
    for number, value in enumerate(choices.values):
        listing.write_string(number, 0, value)
    listing.very_hidden()
    source = f"={CHOICES_SHEET}!$A$1:$A${len(choices.values)}"
    at = table.columns.get_loc("label")
    rule = {"validate": "list", "source": source, "show_error": choices.are_all}
    sheet.data_validation(1, at, len(table), at, rule | {"error_type": "warning"})


@contextmanager
def _os_errors() -> Iterator[None]:
    try:
        yield
    except FileCreateError as error:  # XlsxWriter's wrapper around an OSError.
        # It leaves its zip file open, which would print a traceback if it outlived our buffer.
        traceback.clear_frames(error.args[0].__traceback__)
        raise error.args[0] from None


def _write_row(sheet: Any, number: int, row: Sequence[Any], style: Any) -> None:
    for at, cell in enumerate(row):
        if isinstance(cell, float):
            sheet.write_number(number, at, cell)
        elif isinstance(cell, bool):
            sheet.write_boolean(number, at, cell)
        elif not cell:
            continue
        elif len(cell.encode("utf-16-le")) > 2 * _EXCEL_CELL_LENGTH:
            raise ValueError(
                f"Row {number + 1} has a cell longer than the {_EXCEL_CELL_LENGTH:,} characters "
                "that xlsx holds. Write .csv, .jsonl or .parquet."
            )
        else:
            sheet.write_string(number, at, cell, style)


class _ExactSheet(Worksheet):
    @staticmethod
    def _escape_control_characters(cell: str | int) -> str:
        """Write _xHHHH_ codes as XlsxWriter does, and also where two of them would overlap."""
        return _NEEDS_CODE.sub(lambda match: f"_x{ord(match[0]):04X}_", str(cell))
