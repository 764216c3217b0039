"""Writing a table in the format that its file's extension names, whole or not at all."""

import codecs
import csv
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from modal_bemps.data.guards import guarded
from modal_bemps.data.limits import with_progress
from modal_bemps.data.references import write_ris
from modal_bemps.data.xlsx_writing import Choices, write_workbook
from modal_bemps.runtime.files import atomic_write

Rows = Iterable[Sequence[Any]]

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".ris")


def check_output(path: str | os.PathLike[str]) -> Path:
    """Return the path, if a table can be written there. Call it before any long work."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in _SUFFIXES:
        raise ValueError(
            f"Cannot write {file}: its extension must be .csv, .tsv, .jsonl, .parquet, .xlsx "
            "or .ris."
        )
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
    """Write columns of floats, or of strings and None. An earlier file goes only on success.

    The table may come in parts. A workbook offers the ``choices`` in its column "label".
    """
    file, parts = check_output(path), iter([table] if isinstance(table, pd.DataFrame) else table)
    suffix, first = file.suffix.lower(), next(parts)
    parts, names = chain([first], parts), list(first.columns)
    rows = chain.from_iterable(map(_rows, parts))
    with write_errors(file), atomic_write(file) as draft:
        if suffix == ".parquet":
            _write_parquet(parts, first.dtypes, draft)
        elif suffix == ".xlsx":
            write_workbook(first, rows, draft, choices)
        elif suffix == ".ris":
            write_ris(names, rows, draft)
        elif suffix in (".csv", ".tsv"):
            _write_delimited(names, rows, draft, "," if suffix == ".csv" else "\t", formula_guard)
        else:
            _write_json_lines(names, rows, draft)


def could_be_ours(file: Path) -> bool:
    """Tell whether a readable table has the marks that ``write_table`` leaves in its format."""
    if file.suffix.lower() in (".csv", ".tsv"):
        with file.open("rb") as stream:
            return stream.read(3) == codecs.BOM_UTF8
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            part = zipfile.Path(archive, "xl/worksheets/sheet1.xml")
            return part.exists() and b'state="frozen"' in part.read_bytes()
    return file.suffix.lower() in _SUFFIXES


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
    has_gaps = column.dtype != object and column.hasnans
    return list(column.astype(object).where(column.notna(), None) if has_gaps else column.tolist())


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
    types = {
        name: pa.float64() if kind.kind == "f" else pa.string() for name, kind in dtypes.items()
    }
    with parquet.ParquetWriter(path, schema := pa.schema(types)) as writer:
        for part in parts:
            writer.write_table(pa.table({name: _cells(part[name]) for name in types}, schema))
