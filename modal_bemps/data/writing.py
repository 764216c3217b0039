"""Writing a table in the format that its file's extension names, whole or not at all."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from modal_bemps.data.cells import guarded
from modal_bemps.data.limits import counted
from modal_bemps.data.workbooks import write_workbook
from modal_bemps.runtime.files import replacing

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
    return file


def write_table(
    table: pd.DataFrame, path: str | os.PathLike[str], *, formula_guard: bool = True
) -> None:
    """Write columns of floats, or of strings and None. An earlier file goes only on success."""
    file = check_output(path)
    suffix = file.suffix.lower()
    try:
        with replacing(file) as draft:
            if suffix == ".parquet":
                _write_parquet(table, draft)
            elif suffix == ".xlsx":
                write_workbook(table, _rows(table), draft)
            elif suffix in (".csv", ".tsv"):
                _write_delimited(table, draft, "," if suffix == ".csv" else "\t", formula_guard)
            else:
                _write_json_lines(table, draft)
    except OSError as error:
        raise type(error)(f"Cannot write {file}: {error.strerror or error}.") from error


def _rows(table: pd.DataFrame) -> Iterator[Sequence[Any]]:
    columns = [column.tolist() for _, column in table.items()]
    return counted(zip(*columns, strict=True), "Writing", len(table))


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
