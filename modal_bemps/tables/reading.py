"""Users' tables, in any format, read as text."""

import json
import os
import tempfile
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import numpy as np
import pandas as pd

from modal_bemps.tables import limits
from modal_bemps.tables.cells import Guards, folded
from modal_bemps.tables.delimited import open_text, read_delimited, read_lines
from modal_bemps.tables.exports import without_survey_headers
from modal_bemps.tables.headers import ReadOptions
from modal_bemps.tables.records import from_frame, read_json, read_json_lines, read_parquet
from modal_bemps.tables.references import holds_references, read_references
from modal_bemps.tables.workbooks import read_workbook
from modal_bemps.tables.writing import could_be_ours, write_errors

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

PART_ROWS = 5000

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_TEXT_FORMATS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".ris", ".nbib", ".txt")


def read_table(source: Source, **options: Any) -> pd.DataFrame:
    """Return a table's cells as strings, without its empty rows.

    The options are those of ``ReadOptions``. The index holds each row's number as a spreadsheet
    or an editor shows it.
    """
    (table,) = _parts(source, ReadOptions(**options))
    return table


def read_in_parts(source: Source, **options: Any) -> Iterator[pd.DataFrame]:
    """Yield a table without its formula guards, in parts, so that memory doesn't grow with it.

    The parts wait in a temporary file until all are read, since the last may have a fault, a new
    column, or a cell that decides about the guards.
    """
    columns: dict[str, None] = {}
    guards, has_rows = Guards(), False
    with tempfile.TemporaryFile("w+") as waiting:
        for part in _parts(source, ReadOptions(**options, part_rows=PART_ROWS)):
            columns |= dict.fromkeys(part.columns)
            guards.look_at(part)
            if len(part):
                has_rows = True
                with write_errors(Path(tempfile.gettempdir())):
                    waiting.write(json.dumps(part.to_dict("split")) + "\n")
                    waiting.flush()
        restore = guards.remover(is_our_export(source, columns)) if is_guarded(source) else None
        waiting.seek(0)
        for line in waiting if has_rows else ["{}"]:
            part = pd.DataFrame(**json.loads(line), dtype=object)
            part = part.reindex(columns=list(columns), fill_value="").astype(object)
            yield restore(part) if restore else part


def is_guarded(source: Source) -> bool:
    """Tell whether we would write this format with formula guards."""
    return bool((file := path_of(source)) and file.suffix.lower() in (".csv", ".tsv"))


def is_our_export(source: Source, columns: Collection[str]) -> bool:
    """Tell whether a file has the columns and the marks of one that we wrote."""
    file = path_of(source)
    return bool(file and ("label" in columns or "prediction" in columns) and could_be_ours(file))


def path_of(source: Source) -> Path | None:
    """Return a table's file or folder, or None for a DataFrame."""
    if isinstance(source, pd.DataFrame):
        return None
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"A table must be a path or a DataFrame, got a {type(source).__name__}. For texts, "
            'pass pd.DataFrame({"text": texts}).'
        )
    return Path(source).expanduser()


def name_of(source: Source) -> str:
    """Return what messages call a table."""
    return "the table" if path_of(source) is None else os.fspath(source)


def is_workbook(path: str | os.PathLike[str]) -> bool:
    """Tell whether a file's format has sheets."""
    return Path(path).suffix.lower() in _WORKBOOKS


def format_of(path: Path) -> str:
    """Return a file's extension, or that of the file inside a .gz."""
    return Path(path.stem if path.suffix.lower() == ".gz" else path).suffix.lower()


def _parts(source: Source, options: ReadOptions) -> Iterator[pd.DataFrame]:
    path = path_of(source)
    try:
        for at, part in enumerate(_read(path, options) if path else [from_frame(source)]):
            table = _cleaned(part, options)
            table = table if at else without_survey_headers(table)
            table.attrs = part.attrs
            yield table
    except ValueError as error:
        raise ValueError(f"Cannot read {name_of(source)}: {error}") from error


def _read(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    size, kind = path.stat().st_size, format_of(path)
    is_limited = not (
        options.part_rows and kind in (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
    )
    limits.check_bytes(size if is_limited else 0)
    if is_workbook(path):
        yield read_workbook(path, options)
    elif options.sheet_name is not None:
        raise ValueError("only a workbook has sheets. Leave out --sheet.")
    elif path.suffix.lower() == ".parquet":
        yield from read_parquet(path, options.part_rows)
    elif kind in _TEXT_FORMATS or _holds_references(path):
        with open_text(path, options.encoding, is_limited=is_limited) as text:
            yield from _read_text(text, kind, options)
    else:
        raise ValueError(
            "its extension must say its format: .csv, .tsv, .json, .jsonl, .parquet, .ris, .nbib, "
            f"{', '.join(_WORKBOOKS)}, or .txt for one text per line."
        )


def _holds_references(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as text:
        return holds_references(text)


def _read_text(text: TextIO, kind: str, options: ReadOptions) -> Iterator[pd.DataFrame]:
    if kind in (".ris", ".nbib") or holds_references(text):
        return iter([read_references(text)])
    if kind == ".json":
        return iter([read_json(text)])
    if kind in (".jsonl", ".ndjson"):
        return read_json_lines(text, options.part_rows)
    return read_lines(text, options) if kind == ".txt" else read_delimited(text, options)


def _cleaned(table: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
    """Check the cells, name the columns, and drop the rows and unnamed columns that are empty."""
    limits.check_shape(*table.shape)
    kept: dict[str, pd.Series] = {}
    has_content = np.zeros(len(table), dtype=bool)
    for at, (header, column) in enumerate(table.items(), 1):
        cells = column.tolist()
        lengths = np.fromiter(map(len, cells), int, len(cells))
        if lengths.max(initial=0) > limits.MAX_CELL_LENGTH:
            raise limits.long_cell(table.index[lengths.argmax()])
        filled = (lengths > 0) & ~np.fromiter(map(str.isspace, cells), bool, len(cells))
        has_content |= filled
        if header.strip() or filled.any():
            name = header.strip() or f"column {at}"
            if name in kept:
                if folded(name) in map(folded, options.columns):
                    raise ValueError(f"it has two columns named {name!r}. Rename one.")
                numbered = (f"{name} ({number})" for number in count(2))
                name = next(new for new in numbered if new not in kept and new not in table)
            kept[name] = column
    return pd.DataFrame(kept, index=table.index, dtype=object)[has_content]
