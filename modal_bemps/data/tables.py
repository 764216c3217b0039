"""Users' tables, in any format, read as text."""

import os
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from modal_bemps.data import limits
from modal_bemps.data.cells import folded
from modal_bemps.data.decoding import open_text
from modal_bemps.data.delimited import read_delimited, read_lines
from modal_bemps.data.options import ReadOptions
from modal_bemps.data.records import from_frame, read_json, read_json_lines, read_parquet
from modal_bemps.data.ris import read_ris
from modal_bemps.data.workbooks import read_workbook

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


def read_table(source: Source, **options: Any) -> pd.DataFrame:
    """Return a table's cells as strings, without its empty rows.

    The options are those of ``ReadOptions``. The index holds each row's number as a spreadsheet
    or an editor shows it.
    """
    how, name = ReadOptions(**options), name_of(source)
    try:
        if isinstance(source, pd.DataFrame):
            return cleaned(from_frame(source), how)
        return cleaned(_read(Path(source).expanduser(), how), how)
    except ValueError as error:
        raise ValueError(f"Cannot read {name}: {error}") from error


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


def _read(path: Path, options: ReadOptions) -> pd.DataFrame:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    limits.check_bytes(path.stat().st_size)
    if is_workbook(path):
        return read_workbook(path, options)
    if options.sheet_name is not None:
        raise ValueError("only a workbook has sheets. Leave out --sheet.")
    if path.suffix.lower() == ".parquet":
        return read_parquet(path)
    match format_of(path):
        case ".csv" | ".tsv":
            return read_delimited(open_text(path, options.encoding), options)
        case ".json":
            return read_json(open_text(path, options.encoding))
        case ".jsonl" | ".ndjson":
            return read_json_lines(open_text(path, options.encoding))
        case ".ris":
            return read_ris(open_text(path, options.encoding))
        case ".txt":
            return read_lines(open_text(path, options.encoding), options)
    raise ValueError(
        "its extension must say its format: .csv, .tsv, .json, .jsonl, .parquet, .ris, "
        f"{', '.join(_WORKBOOKS)}, or .txt for one text per line."
    )


def cleaned(table: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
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
