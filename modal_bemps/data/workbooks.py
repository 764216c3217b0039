"""Excel workbooks, read and written."""

import io
import re
import tempfile
import traceback
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import xlsxwriter
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.worksheet import Worksheet

from modal_bemps.data import limits
from modal_bemps.data.cells import as_text, folded
from modal_bemps.data.headers import Grid, find_header, table_below

_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CELL_LENGTH = 1_048_576, 16_384, 32_767
_NO_VALUE = re.compile(rb' t="e"|</f><(?:v ?/>|v>0?</v>|/c>)')
_UNCOMPUTED = re.compile(rb'fullCalcOnLoad="(?:1|true)"')
_NEEDS_CODE = re.compile(r"_(?=x[0-9a-fA-F]{4})|[\x00-\x08\x0b-\x1f\ufffe\uffff]")


def read_workbook(path: Path, names: Sequence[str]) -> pd.DataFrame:
    """Read the one visible sheet that has the expected columns."""
    grids = _grids(path)
    headers = {title: find_header(grid, names) for title, grid in grids.items()}
    most = max((header.n_named for header in headers.values()), default=0)
    best = [title for title, header in headers.items() if header.n_named == most]
    if most and len(best) > 1:
        raise ValueError(
            f"its sheets {best[0]!r} and {best[1]!r} both look like the table. Hide or remove one."
        )
    return table_below(grids[best[0]], headers[best[0]]) if best else pd.DataFrame()


def _grids(path: Path) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_bytes(sum(part.file_size for part in archive.infolist()))
            has_gaps = _found(_NO_VALUE, archive, "worksheets/")
            is_uncomputed = _found(_UNCOMPUTED, archive, "workbook.xml")
        with CalamineWorkbook.from_path(path) as book:
            for about in book.sheets_metadata:
                is_shown = about.visible == SheetVisibleEnum.Visible
                if is_shown and about.typ == SheetTypeEnum.WorkSheet:
                    grids[about.name] = _grid(book.get_sheet_by_name(about.name))
    except (zipfile.BadZipFile, zlib.error, CalamineError) as error:
        raise ValueError(
            f"it does not open as an xlsx workbook: {error}. If it has a password, remove that."
        ) from error
    return _with_gaps_filled(grids, path, is_uncomputed) if has_gaps else grids


def _found(pattern: re.Pattern[bytes], archive: zipfile.ZipFile, part: str) -> bool:
    return any(pattern.search(archive.read(name)) for name in archive.namelist() if part in name)


def _grid(sheet: CalamineSheet) -> Grid:
    last_row, last_column = sheet.end or (0, 0)
    limits.check_shape(last_row, last_column + 1)
    rows = limits.counted(sheet.to_python(skip_empty_area=False), "Reading", last_row + 1)
    return [tuple(map(as_text, row)) for row in rows]


def _with_gaps_filled(grids: dict[str, Grid], path: Path, is_uncomputed: bool) -> dict[str, Grid]:
    """Restore what calamine, the faster reader, reads as empty or as a placeholder.

    That is an error such as #N/A, or a formula that was never computed, which is how pandas
    saves a text that starts with "=". XlsxWriter gives such a formula the value 0.
    """
    import openpyxl

    filled: dict[str, Grid] = {}
    no_value = (None, 0) if is_uncomputed else (None,)
    with (
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
        closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
    ):
        for title, grid in grids.items():
            gaps = {}
            for book in (values, formulas):
                book[title].reset_dimensions()  # The size that a sheet declares may be wrong.
            cells = (chain.from_iterable(book[title]) for book in (values, formulas))
            for value, formula in zip(*cells, strict=True):
                if value.data_type == "e":
                    gaps[value.row, value.column] = as_text(value.value)
                elif (formula.data_type, value.data_type) == ("f", "n") and value.value in no_value:
                    gaps[value.row, value.column] = as_text(formula.value)
            filled[title] = _with_cells(grid, gaps)
    return filled


def _with_cells(grid: Grid, cells: dict[tuple[int, int], str]) -> Grid:
    """Set cells by row and column, from 1. They may lie beyond the grid's edge."""
    height = max([len(grid), *(row for row, _ in cells)])
    width = max([0, *map(len, grid), *(column for _, column in cells)])
    limits.check_shape(height - 1, width)
    rows = [[*row, *[""] * (width - len(row))] for row in [*grid, *[()] * (height - len(grid))]]
    for (row, column), text in cells.items():
        rows[row - 1][column - 1] = text
    return rows


def write_workbook(table: pd.DataFrame, rows: Iterable[Sequence[Any]], path: Path) -> None:
    """Write every text as a text cell, which no spreadsheet runs or converts."""
    if len(table) >= _EXCEL_ROWS or table.shape[1] > _EXCEL_COLUMNS:
        raise ValueError(
            f"An xlsx sheet holds {_EXCEL_ROWS:,} rows and {_EXCEL_COLUMNS:,} columns, and this "
            f"table has {len(table):,} and {table.shape[1]:,}. Write .csv, .jsonl or .parquet."
        )
    packed = io.BytesIO()
    with tempfile.TemporaryDirectory() as scratch, _os_errors():
        options = {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        with xlsxwriter.Workbook(packed, options) as book:
            sheet = book.add_worksheet(worksheet_class=_ExactSheet)
            style = book.add_format({"num_format": "@", "text_wrap": True, "valign": "top"})
            sheet.freeze_panes(1, 0)
            for at, name in enumerate(table.columns):
                is_text = table.dtypes.iloc[at].kind != "f"
                width = 80 if folded(name) == "text" else 20
                sheet.set_column(at, at, width, style if is_text else None)
            _write_row(sheet, 0, list(table.columns), style)
            for number, row in enumerate(rows, 1):
                _write_row(sheet, number, row, style)
    path.write_bytes(packed.getbuffer())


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
    def _escape_control_characters(text: str) -> str:
        """Write _xHHHH_ codes as XlsxWriter does, and also where two of them would overlap."""
        return _NEEDS_CODE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
