"""Reading the table in an Excel or OpenDocument workbook."""

import logging
import zipfile
import zlib
from pathlib import Path

import pandas as pd
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from modal_bemps.data import limits
from modal_bemps.data.cells import as_text, folded
from modal_bemps.data.headers import Grid, Header, find_header, table_below
from modal_bemps.data.options import ReadOptions
from modal_bemps.data.workbook_xml import XmlScan, scan_xml
from modal_bemps.data.xlsx_cells import with_missing_cells
from modal_bemps.data.xlsx_writing import CHOICES_SHEET

logger = logging.getLogger(__name__)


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
    if options.whole and len(grids) > 1:
        raise ValueError(f"it has the sheets {_listed(list(grids))}.")
    headers = {title: find_header(grid, options) for title, grid in grids.items()}
    title = _choose(grids, headers, options)
    return table_below(grids[title], headers[title], options)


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
    if longer := [title for title in grids if sizes[title] > sizes[chosen]]:
        notice = "The sheet %r is read, though %s has more rows. Name another with --sheet."
        logger.warning(notice, chosen, repr(longer[0]))
    return chosen


def _grids(path: Path, options: ReadOptions) -> dict[str, Grid]:
    found = scan_xml(path) if zipfile.is_zipfile(path) else XmlScan()
    if options.whole and found.has_annotations:
        raise ValueError("it has comments, drawings or coloured cells.")
    # As a stream, since the content tells the format more reliably than the extension does.
    with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
        grids = {
            title: [] if found.is_sparse else _grid(book.get_sheet_by_name(title))
            for title in _titles(book, options)
        }
    return with_missing_cells(grids, path, found) if found.is_sparse or found.has_gaps else grids


def _titles(book: CalamineWorkbook, options: ReadOptions) -> list[str]:
    sheets = [about for about in book.sheets_metadata if about.typ == SheetTypeEnum.WorkSheet]
    if (name := options.sheet_name) is None:
        shown = (s for s in sheets if s.visible == SheetVisibleEnum.Visible or options.whole)
        return [about.name for about in shown if about.name != CHOICES_SHEET]
    titles = [about.name for about in sheets]
    if named := [title for title in titles if folded(title) == folded(as_text(name))]:
        return [name] if name in named else named
    raise ValueError(f"it has no sheet {name!r}, only {_listed(titles)}.")


def _grid(sheet: CalamineSheet) -> Grid:
    """An empty row has no cells."""
    if sheet.start is None or sheet.end is None:
        return []
    limits.check_shape(sheet.end[0], sheet.end[1] + 1)
    margin, empty = ("",) * sheet.start[1], [""] * sheet.width
    rows = limits.with_progress(sheet.iter_rows(), "Reading", sheet.end[0] + 1)
    return [() if row == empty else (*margin, *map(as_text, row)) for row in rows]


def _listed(titles: list[str]) -> str:
    return " and ".join(map(repr, titles))
