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
from modal_bemps.data.xlsx_writing import write_workbook
from modal_bemps.runtime.files import atomic_write

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx")


def check_output(path: str | os.PathLike[str]) -> Path:
    """Return the path, if a table can be written there. Call it before any long work."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in _SUFFIXES:
        raise ValueError(
            f"Cannot write {file}: its extension must be .csv, .tsv, .jsonl, .parquet or .xlsx."
        )
    if file.is_dir():
        raise IsADirectoryError(f"Cannot write {file}: it is a folder.")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {file}: there is no folder {file.parent}.")
    if file.is_file():
        with _explained(file):
            file.open("rb+").close()
    return file


def write_table(
    table: pd.DataFrame, path: str | os.PathLike[str], *, formula_guard: bool = True
) -> None:
    """Write columns of floats, or of strings and None. An earlier file goes only on success."""
    file = check_output(path)
    suffix = file.suffix.lower()
    with _explained(file), atomic_write(file) as draft:
        if suffix == ".parquet":
            _write_parquet(table, draft)
        elif suffix == ".xlsx":
            write_workbook(table, _rows(table), draft)
        elif suffix in (".csv", ".tsv"):
            _write_delimited(table, draft, "," if suffix == ".csv" else "\t", formula_guard)
        else:
            _write_json_lines(table, draft)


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
def _explained(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot write {file}: {error.strerror or error}."
        if isinstance(error, PermissionError) and file.exists():
            message += " If it is open in another program, such as Excel, close it and try again."
        raise type(error)(message) from error


def _rows(table: pd.DataFrame) -> Iterator[Sequence[Any]]:
    columns = [column.tolist() for _, column in table.items()]
    return with_progress(zip(*columns, strict=True), "Writing", len(table))


def _write_delimited(table: pd.DataFrame, path: Path, separator: str, guard: bool) -> None:
    rows: Iterable[Sequence[Any]] = chain([list(table.columns)], _rows(table))
    if guard:
        rows = ([guarded(c) if isinstance(c, str) else c for c in row] for row in rows)
    # Without the byte-order mark, Excel takes the file for the computer's legacy encoding.
    with path.open("w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream, delimiter=separator).writerows(rows)


def _write_json_lines(table: pd.DataFrame, path: Path) -> None:
    encode, names = json.JSONEncoder(ensure_ascii=False).encode, list(table.columns)
    with path.open("w", encoding="utf-8", newline="") as stream:
        for row in _rows(table):
            line = encode(dict(zip(names, row, strict=True)))
            for mark in "\x85\u2028\u2029":  # Some readers end a line at these.
                line = line.replace(mark, f"\\u{ord(mark):04x}")
            stream.write(line + "\n")


def _write_parquet(table: pd.DataFrame, path: Path) -> None:
    columns = {
        name: pa.array(column.tolist(), pa.float64() if column.dtype.kind == "f" else pa.string())
        for name, column in table.items()
    }
    parquet.write_table(pa.table(columns), path)
