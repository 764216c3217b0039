"""Writing a table as an xlsx workbook."""

import io
import re
import tempfile
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.worksheet import Worksheet

from modal_bemps.data.cells import folded

CHOICES_SHEET = "modal_bemps_choices"

_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CELL_LENGTH = 1_048_576, 16_384, 32_767
_NEEDS_CODE = re.compile(r"_(?=x[0-9a-fA-F]{4})|[\x00-\x08\x0b-\x1f\ufffe\uffff]")


class Choices(NamedTuple):
    """What a drop-down offers, and whether a cell may hold anything else."""

    values: list[str]
    are_all: bool


def write_workbook(
    table: pd.DataFrame, rows: Iterable[Sequence[Any]], path: Path, choices: Choices | None
) -> None:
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
                is_text = table.dtypes.iloc[at].kind != "f"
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
    """The values go on a hidden sheet, since a list in the rule itself holds 255 characters."""
    listing = book.add_worksheet(CHOICES_SHEET, worksheet_class=_ExactSheet)
    for number, value in enumerate(choices.values):
        listing.write_string(number, 0, value)
    listing.very_hidden()
    source, at = f"={CHOICES_SHEET}!$A$1:$A${len(choices.values)}", table.columns.get_loc("label")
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
