"""Tables whose cells have types: JSON Lines, Parquet and data frames."""

import json
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from modal_bemps.data import limits
from modal_bemps.data.cells import as_text


def read_json_lines(text: TextIO) -> pd.DataFrame:
    """Read one object per line. A key that an object lacks is an empty cell."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    records: dict[int, dict[str, str]] = {}
    names: dict[str, str] = {}
    for number, line in enumerate(limits.counted(islice(text, limits.MAX_ROWS + 1), "Reading"), 1):
        limits.check_shape(number)
        if not line.strip():
            continue
        try:
            record = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"row {number} is not one whole JSON object: {cause}.") from error
        if not isinstance(record, dict):
            raise ValueError(f'row {number} is not a JSON object such as {{"text": "..."}}.')
        records[number] = {names.setdefault(k, k): as_text(v) for k, v in record.items()}
    limits.check_shape(len(records), len(names))
    rows = [tuple(record.get(name, "") for name in names) for record in records.values()]
    return _table(rows, list(records), list(names))


def read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet file, once its footer shows it to be within the limits."""
    try:
        with parquet.ParquetFile(path) as file:
            footer = file.metadata
            limits.check_shape(footer.num_rows, footer.num_columns)
            groups = map(footer.row_group, range(footer.num_row_groups))
            limits.check_bytes(sum(group.total_byte_size for group in groups))
            # Arrow's own types, or whole numbers with a gap among them would become floats.
            return from_frame(file.read().to_pandas(types_mapper=pd.ArrowDtype))
    except pa.ArrowException as error:
        raise ValueError(f"it is not a whole Parquet file: {error}") from error


def from_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a frame's cells as text, its rows numbered from 1. A named index is a column."""
    limits.check_shape(*frame.shape)
    if named := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(named)
    columns = [map(as_text, column.tolist()) for _, column in frame.items()]
    rows = list(limits.counted(zip(*columns, strict=True), "Reading", len(frame)))
    return _table(rows, list(range(1, len(rows) + 1)), list(map(as_text, frame.columns)))


def _table(rows: list[tuple[str, ...]], numbers: list[int], names: list[str]) -> pd.DataFrame:
    for number, row in [(1, tuple(names)), *zip(numbers, rows, strict=True)]:
        try:
            "".join(row).encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"row {number} holds {error.object[error.start]!a}, which is half a character, "
                "as when an emoji is cut in two. Remove it."
            ) from None
    return pd.DataFrame(rows, index=numbers, columns=names, dtype=object)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it has the key {max(keys, key=keys.count)!r} twice")
    return record
