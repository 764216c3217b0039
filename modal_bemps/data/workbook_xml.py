"""A quick search of a zipped workbook's XML for what calamine, our reader, handles badly."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from modal_bemps.data import limits

_NO_VALUE = re.compile(rb' t="e"|</f><(?:v ?/>|v>0?</v>|/c>)')
_UNCOMPUTED = re.compile(rb'fullCalcOnLoad="(?:1|true)"')
_ANNOTATIONS = {
    "omments": re.compile(rb"[<:](?:comment|threadedComment) "),
    "drawings/": re.compile(rb"Anchor\b"),
    "styles.xml": re.compile(rb'patternType="solid"'),
}
_XLSX_COLUMN = re.compile(rb' r="([A-Z]{1,3})[0-9]+"[^>/]*>')  # Of a cell that has content.
_XLSX_ROW = re.compile(rb' r="([0-9]+)"[^>/]*>')
_ODS_TAG = re.compile(rb"<table:(table|table-row|(?:covered-)?table-cell)(?=[\s/>])([^>]*)>")
_ODS_REPEATS = re.compile(rb'-repeated="([0-9]+)"')


class XmlScan(NamedTuple):
    """What the search found."""

    has_gaps: bool = False
    """An error such as #N/A, or a formula with no value."""
    is_uncomputed: bool = False
    """No spreadsheet has computed the formulas, so a 0 is only a placeholder."""
    is_sparse: bool = False
    """A cell lies far from the others, and calamine would allocate all that lie between."""
    has_annotations: bool = False
    """Comments, drawings or coloured cells."""


def scan_xml(path: Path) -> XmlScan:
    """Search an xlsx file. Refuse any workbook that is too large, and a sparse ods file."""
    with zipfile.ZipFile(path) as archive:
        limits.check_bytes(sum(part.file_size for part in archive.infolist()))

        def parts(name: str) -> Iterator[bytes]:
            return (archive.read(part) for part in archive.namelist() if name in part)

        for xml in parts("content.xml"):
            _check_ods(xml)
        return XmlScan(
            any(map(_NO_VALUE.search, parts("worksheets/"))),
            any(map(_UNCOMPUTED.search, parts("workbook.xml"))),
            any(map(_is_sparse_xlsx, parts("worksheets/"))),
            any(mark.search(xml) for name, mark in _ANNOTATIONS.items() for xml in parts(name)),
        )


def _is_sparse(n_rows: int, n_columns: int, xml: bytes) -> bool:
    """A cell with content takes at least 20 bytes, so here 19 cells in 20 are empty."""
    return n_rows * n_columns > max(len(xml), 2_000_000)


def _is_sparse_xlsx(xml: bytes) -> bool:
    """The size that a sheet declares may be wrong, so the cells' addresses are read."""
    n_rows = max(map(int, _XLSX_ROW.findall(xml)), default=0)
    columns = {match[1] for match in _XLSX_COLUMN.finditer(xml)}
    return _is_sparse(n_rows, max(map(_column_number, columns), default=0), xml)


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**at for at, letter in enumerate(reversed(letters)))


def _check_ods(xml: bytes) -> None:
    row = column = width = 0
    for match in _ODS_TAG.finditer(xml):
        tag, attributes = match.groups()
        repeats = int(found[1]) if (found := _ODS_REPEATS.search(attributes)) else 1
        if tag == b"table":
            row = width = 0
        elif tag == b"table-row":
            row, column = row + repeats, 0
        else:
            column += repeats
            if b"value-type" in attributes and _is_sparse(row, width := max(width, column), xml):
                raise ValueError(
                    f"it has a cell in row {row} and column {column}, far from the others. "
                    "Delete that cell, or save the file as xlsx."
                )
