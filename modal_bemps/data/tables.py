"""Users' tables, in any format, read as text."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from modal_bemps.data import limits
from modal_bemps.data.cells import folded
from modal_bemps.data.decoding import open_text
from modal_bemps.data.delimited import read_delimited, read_lines
from modal_bemps.data.records import from_frame, read_json_lines, read_parquet
from modal_bemps.data.workbooks import read_workbook


def read_table(
    path: str | os.PathLike[str] | pd.DataFrame,
    *,
    encoding: str | None = None,
    columns: Sequence[str] = ("id", "text", "label"),
) -> pd.DataFrame:
    """Return a table's cells as strings, without its empty rows.

    Parameters
    ----------
    path : path or DataFrame
        A .csv, .tsv, .jsonl or .txt file, each perhaps with .gz, or a .parquet or .xlsx file.
    encoding : str, optional
        For text with no byte-order mark. By default UTF-8, or else Windows-1252.
    columns : list of str
        Names that the header may have. They tell it from a title above it.

    Returns
    -------
    DataFrame
        Its index holds each row's number as a spreadsheet or an editor shows it.
    """
    try:
        if isinstance(path, pd.DataFrame):
            return _tidy(from_frame(path))
        return _tidy(_read(Path(path).expanduser(), encoding, columns))
    except ValueError as error:
        raise ValueError(f"Cannot read {name_of(path)}: {error}") from error


def name_of(source: str | os.PathLike[str] | pd.DataFrame) -> str:
    """Return what messages call a table."""
    return "the table" if isinstance(source, pd.DataFrame) else os.fspath(source)


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """Return the column called ``name``, whatever its letter case and stray spaces."""
    found = [column for column in table.columns if folded(column) == folded(name)]
    if len(found) > 1:
        raise ValueError(
            f"The columns {found[0]!r} and {found[1]!r} could both be {name!r}. Rename one."
        )
    return found[0] if found else None


def _read(path: Path, encoding: str | None, names: Sequence[str]) -> pd.DataFrame:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    limits.check_bytes(path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return read_parquet(path)
    if suffix == ".xlsx":
        return read_workbook(path, names)
    match Path(path.stem).suffix.lower() if suffix == ".gz" else suffix:
        case ".csv" | ".tsv":
            return read_delimited(open_text(path, encoding), names)
        case ".jsonl" | ".ndjson":
            return read_json_lines(open_text(path, encoding))
        case ".txt":
            return read_lines(open_text(path, encoding), names)
    raise ValueError(
        "its extension must say its format: .csv, .tsv, .jsonl, .parquet, .xlsx, or .txt for one "
        "text per line."
    )


def _tidy(table: pd.DataFrame) -> pd.DataFrame:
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
                raise ValueError(f"it has two columns named {name!r}. Rename one.")
            kept[name] = column
    return pd.DataFrame(kept, index=table.index, dtype=object)[has_content]
