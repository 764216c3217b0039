"""The cells of an xlsx file that calamine, the faster reader, can't give us."""

import datetime
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from modal_bemps.data import limits
from modal_bemps.data.cells import as_text
from modal_bemps.data.headers import Grid
from modal_bemps.data.workbook_xml import XmlScan


def with_missing_cells(grids: dict[str, Grid], path: Path, found: XmlScan) -> dict[str, Grid]:
    """Add every cell of a sparse workbook, or else those that calamine reads as empty or as 0.

    That is an error such as #N/A, or a formula that was never computed, which is how pandas
    saves a text that starts with "=". XlsxWriter gives such a formula the value 0.
    """
    import openpyxl

    with (
        path.open("rb") as stream,
        closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as values,
        closing(openpyxl.load_workbook(stream, read_only=True)) as formulas,
    ):
        return {
            title: _with_cells(grid, dict(_missing(values[title], formulas[title], found)))
            for title, grid in grids.items()
        }


def _missing(values: Any, formulas: Any, found: XmlScan) -> Iterator[tuple[tuple[int, int], str]]:
    no_value = (None, 0) if found.is_uncomputed else (None,)
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # The size that a sheet declares may be wrong.
    for value, formula in zip(*map(chain.from_iterable, (values, formulas)), strict=True):
        if (formula.data_type, value.data_type) == ("f", "n") and value.value in no_value:
            yield (value.row, value.column), as_text(formula.value)
        elif value.value is not None and (found.is_sparse or value.data_type == "e"):
            yield (value.row, value.column), _as_calamine_reads(value.value)


def _as_calamine_reads(value: object) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(unescape(as_text(value)))


def _with_cells(grid: Grid, cells: dict[tuple[int, int], str]) -> Grid:
    """Set cells by row and column, from 1. They may lie beyond the grid's edge."""
    cells = {place: text for place, text in cells.items() if text.strip()}
    height = max([len(grid), *(row for row, _ in cells)])
    width = max([0, *map(len, grid), *(column for _, column in cells)])
    filled = {number: row for number, row in enumerate(grid, 1) if row}
    numbers = {*filled, *(row for row, _ in cells)}
    limits.check_shape(height - 1)
    limits.check_shape(len(numbers) - 1, width)
    rows = {number: [*filled.get(number, ()), *[""] * width][:width] for number in numbers}
    for (row, column), text in cells.items():
        rows[row][column - 1] = text
    return [rows.get(number, ()) for number in range(1, height + 1)]
