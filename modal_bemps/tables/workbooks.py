"""Reading the table in an Excel or OpenDocument workbook.

calamine reads it, for speed. openpyxl supplies only the cells that calamine would lose.
"""

import datetime
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)
from xlsxwriter.utility import xl_cell_to_rowcol

from modal_bemps.tables.cells import as_text, folded
from modal_bemps.tables.grids import (
    Grid,
    Header,
    ReadOptions,
    check_bytes,
    check_shape,
    find_header,
    table_below,
    with_progress,
)
from modal_bemps.tables.writing import CHOICES_SHEET

logger = logging.getLogger(__name__)

_NO_VALUE = re.compile(rb' t="e"|</f><(?:v ?/>|v>0?</v>|/c>)')
_UNCOMPUTED = re.compile(rb'fullCalcOnLoad="(?:1|true)"')
_ANNOTATIONS = {
    "omments": re.compile(rb"[<:](?:comment|threadedComment) "),
    "drawings/": re.compile(rb"Anchor\b"),
    "worksheets/": re.compile(rb"[<:](?:hyperlink |rPr>)"),
    "sharedStrings": re.compile(rb"[<:]rPr>"),  # Part of a cell has a style of its own.
    # A filled cell, or text that is struck through or not black.
    "styles.xml": re.compile(
        rb'patternType="solid"|[<:]strike(?! val="(?:0|false)")'
        rb'|[<:]color (?:rgb="(?!..000000")|theme="(?!1"))'
    ),
}
_XLSX_COLUMN = re.compile(rb' r="([A-Z]{1,3})[0-9]+"[^>/]*>')  # Of a cell that has content.
_XLSX_ROW = re.compile(rb' r="([0-9]+)"[^>/]*>')
_ODS_TAG = re.compile(rb"<table:(table|table-row|(?:covered-)?table-cell)(?=[\s/>])([^>]*)>")
_ODS_REPEATS = re.compile(rb'-repeated="([0-9]+)"')


class _XmlScan(NamedTuple):
    """What a workbook's XML shows that calamine would misread."""

    has_gaps: bool = False
    """An error such as #N/A, or a formula with no value."""
    is_uncomputed: bool = False
    """No spreadsheet has computed the formulas, so a 0 is only a placeholder."""
    is_sparse: bool = False
    """A cell lies far from the others, and calamine would allocate all that lie between."""


def read_workbook(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Read the named sheet, or the one visible sheet that has a key column."""
    try:
        grids = {title: grid for title, grid in _grids(path, options).items() if any(grid)}
    except (zipfile.BadZipFile, zlib.error, CalamineError) as error:
        raise ValueError(
            f"it does not open as a workbook: {error}. If it has a password, remove that."
        ) from error
    if not grids:
        return pd.DataFrame()
    headers = {title: find_header(grid, options) for title, grid in grids.items()}
    title = _choose(grids, headers, options)
    return table_below(grids[title], headers[title], options)


def holds_only_one_table(path: Path) -> bool:
    """Tell whether a workbook is xlsx with one sheet, and no comment, drawing, link or colour."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return False
        for name, annotation in _ANNOTATIONS.items():
            if any(annotation.search(xml) for xml in _xml_parts(archive, name)):
                return False
    with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
        return len(set(book.sheet_names) - {CHOICES_SHEET}) == 1


def stored_numbers(path: Path) -> set[str]:
    """Return the cells that a workbook holds as numbers, which have lost their spelling."""
    if zipfile.is_zipfile(path) and _scan_xml(path).is_sparse:
        grids = _grids(path, ReadOptions())
        return {cell for grid in grids.values() for row in grid for cell in row}
    with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
        sheets = [book.get_sheet_by_name(title).to_python() for title in book.sheet_names]
    cells = (cell for sheet in sheets for row in sheet for cell in row)
    return {as_text(cell) for cell in cells if isinstance(cell, int | float)}


def _choose(grids: dict[str, Grid], headers: dict[str, Header], options: ReadOptions) -> str:
    keys = set(map(folded, options.keys))
    fits = [
        title
        for title, grid in grids.items()
        if not options.header or keys.intersection(map(folded, grid[headers[title].at]))
    ]
    if len(fits) > 1:
        raise ValueError(
            f"each of its sheets {_listed(fits)} could be the table. Name one with --sheet."
        )
    sizes = {title: sum(map(bool, grid)) for title, grid in grids.items()}
    chosen = max(fits or grids, key=lambda title: (headers[title].n_named, sizes[title]))
    longer = [title for title in grids if sizes[title] > sizes[chosen]]
    if longer:
        notice = "The sheet %r is read, though %s has more rows. Name another with --sheet."
        logger.warning(notice, chosen, repr(longer[0]))
    return chosen


def _grids(path: Path, options: ReadOptions) -> dict[str, Grid]:
    found = _scan_xml(path) if zipfile.is_zipfile(path) else _XmlScan()
    # As a stream, since the content tells the format more reliably than the extension does.
    with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
        grids = {
            title: [] if found.is_sparse else _grid(book.get_sheet_by_name(title))
            for title in _titles(book, options)
        }
    return _with_missing_cells(grids, path, found) if found.is_sparse or found.has_gaps else grids


def _titles(book: CalamineWorkbook, options: ReadOptions) -> list[str]:
    sheets = [about for about in book.sheets_metadata if about.typ == SheetTypeEnum.WorkSheet]
    name = options.sheet_name
    if name is None:
        shown = [about.name for about in sheets if about.visible == SheetVisibleEnum.Visible]
        return [title for title in shown if title != CHOICES_SHEET]
    titles = [about.name for about in sheets]
    named = [title for title in titles if folded(title) == folded(as_text(name))]
    if named:
        return [name] if name in named else named
    raise ValueError(f"it has no sheet {name!r}, only {_listed(titles)}.")


def _grid(sheet: CalamineSheet) -> Grid:
    """Return a sheet's cells as text. An empty row has no cells."""
    if sheet.start is None or sheet.end is None:
        return []
    check_shape(sheet.end[0], sheet.end[1] + 1)
    margin = ("",) * sheet.start[1]
    empty = [""] * sheet.width
    rows = with_progress(sheet.iter_rows(), "Reading", sheet.end[0] + 1)
    return [() if row == empty else (*margin, *map(as_text, row)) for row in rows]


def _listed(titles: list[str]) -> str:
    return " and ".join(map(repr, titles))


def _scan_xml(path: Path) -> _XmlScan:
    """Search an xlsx file. Refuse any workbook that is too large, and a sparse ods file."""
    with zipfile.ZipFile(path) as archive:
        check_bytes(sum(part.file_size for part in archive.infolist()))
        for xml in _xml_parts(archive, "content.xml"):
            _check_ods(xml)
        return _XmlScan(
            has_gaps=any(map(_NO_VALUE.search, _xml_parts(archive, "worksheets/"))),
            is_uncomputed=any(map(_UNCOMPUTED.search, _xml_parts(archive, "workbook.xml"))),
            is_sparse=any(map(_is_sparse_xlsx, _xml_parts(archive, "worksheets/"))),
        )


def _xml_parts(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """Yield the content of each of a workbook's parts whose path has this name in it."""
    return (archive.read(part) for part in archive.namelist() if name in part)


def _is_sparse(n_rows: int, n_columns: int, xml: bytes) -> bool:
    """Tell whether 19 in 20 of a large sheet's cells are empty. Others take 20 bytes or more."""
    return n_rows * n_columns > max(len(xml), 2_000_000)


def _is_sparse_xlsx(xml: bytes) -> bool:
    """Measure a sheet by its cells' addresses, since the size that it declares may be wrong."""
    n_rows = max(map(int, _XLSX_ROW.findall(xml)), default=0)
    letters = {match[1] for match in _XLSX_COLUMN.finditer(xml)}
    numbers = [xl_cell_to_rowcol(f"{column.decode()}1")[1] + 1 for column in letters]
    return _is_sparse(n_rows, max(numbers, default=0), xml)


def _check_ods(xml: bytes) -> None:
    row = column = width = 0
    for match in _ODS_TAG.finditer(xml):
        tag, attributes = match.groups()
        repeated = _ODS_REPEATS.search(attributes)
        repeats = int(repeated[1]) if repeated else 1
        if tag == b"table":
            row = width = 0
        elif tag == b"table-row":
            row += repeats
            column = 0
        else:
            column += repeats
            if b"value-type" not in attributes:
                continue
            width = max(width, column)
            if _is_sparse(row, width, xml):
                raise ValueError(
                    f"it has a cell in row {row} and column {column}, far from the others. "
                    "Delete that cell, or save the file as xlsx."
                )


def _with_missing_cells(grids: dict[str, Grid], path: Path, found: _XmlScan) -> dict[str, Grid]:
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


def _missing(values: Any, formulas: Any, found: _XmlScan) -> Iterator[tuple[tuple[int, int], str]]:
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
    check_shape(height - 1)
    check_shape(len(numbers) - 1, width)
    rows = {number: [*filled.get(number, ()), *[""] * width][:width] for number in numbers}
    for (row, column), text in cells.items():
        rows[row][column - 1] = text
    return [rows.get(number, ()) for number in range(1, height + 1)]
