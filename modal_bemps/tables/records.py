"""Tables whose cells have types: JSON, Parquet and data frames."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from modal_bemps.tables.cells import CLASS_NAMES, as_text
from modal_bemps.tables.grids import check_bytes, check_shape, in_parts, with_progress


def read_json(text: TextIO) -> pd.DataFrame:
    """Read an array of objects or of texts, an object of columns, or JSON Lines."""
    try:
        document = json.load(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}.") from error
        text.seek(0)
        return from_records(next(in_parts(_decoded_lines(text), None)))
    except RecursionError:
        raise ValueError("its JSON is nested too deeply.") from None
    return from_records(enumerate(_records_in(document), 1))


def _records_in(document: Any) -> list[Any]:
    if isinstance(document, list):
        return [{"text": item} if isinstance(item, str) else item for item in document]
    values = list(document.values()) if isinstance(document, dict) else []
    arrays = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(arrays) > 1:
        raise ValueError("it holds several arrays of objects. Save the one to read by itself.")
    if arrays:  # As in {"version": 1, "data": [...]}.
        return arrays[0]
    if values and all(isinstance(value, dict | list) for value in values):  # As pandas writes.
        return list(pd.DataFrame(document, dtype=object).to_dict("records"))
    return [document]


def read_json_lines(text: TextIO, part_rows: int | None) -> Iterator[pd.DataFrame]:
    """Read one object per line, or an array that was given this extension."""
    is_array = text.read(1) == "["
    text.seek(0)
    if is_array:
        return iter([read_json(text)])
    return map(from_records, in_parts(_decoded_lines(text), part_rows))


def _decoded_lines(text: TextIO) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    for number, line in enumerate(text, 1):
        if not line.strip():
            continue
        try:
            yield number, decoder.decode(line)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"row {number} is not one whole JSON object: {cause}.") from error


def from_records(numbered: Iterable[tuple[int, Any]]) -> pd.DataFrame:
    """Return a row for each numbered object. A key that an object lacks is an empty cell."""
    records: dict[int, dict[str, str]] = {}
    names: dict[str, str] = {}
    for number, record in with_progress(numbered, "Reading"):
        if not isinstance(record, dict):
            raise ValueError(f'row {number} is not a JSON object such as {{"text": "..."}}.')
        records[number] = {names.setdefault(k, k): as_text(v) for k, v in record.items()}
    check_shape(len(records), len(names))
    rows = [tuple(record.get(name, "") for name in names) for record in records.values()]
    return _table(rows, list(records), list(names))


def read_parquet(path: Path, part_rows: int | None) -> Iterator[pd.DataFrame]:
    """Read a Parquet file. To be read whole, its footer must show it to be within the limits."""
    try:
        with parquet.ParquetFile(path) as file:
            footer = file.metadata
            schema = file.schema_arrow
            if part_rows is None:
                check_shape(footer.num_rows, footer.num_columns)
                groups = map(footer.row_group, range(footer.num_row_groups))
                check_bytes(sum(group.total_byte_size for group in groups))
            parts = file.iter_batches(part_rows) if part_rows and footer.num_rows else [file.read()]
            start = 0
            for part in parts:
                # Arrow's own types, or whole numbers with a gap among them would become floats.
                frame = part.to_pandas(types_mapper=pd.ArrowDtype)
                table = from_frame(_with_range_index(frame, schema, start))
                table.index += start
                table.attrs[CLASS_NAMES] = _class_names(schema)
                yield table
                start += len(frame)
    except pa.ArrowException as error:
        raise ValueError(f"it is not a whole Parquet file: {error}") from error


def _with_range_index(frame: pd.DataFrame, schema: pa.Schema, start: int) -> pd.DataFrame:
    """Restore ids that pandas stored as a range, which Arrow drops from a part of the file."""
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"kind": "range", "name": name, "start": first, "step": step}]:
            ids = pd.RangeIndex(start, start + len(frame)) * step + first
            return frame.set_axis(ids.rename(name))
    return frame


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names of Hugging Face's ``ClassLabel`` columns, and of lists of them."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        match feature:
            case (
                {"names": list(found)}
                | {"feature": {"names": list(found)}}
                | [{"names": list(found)}]
            ):
                names[column] = list(map(as_text, found))
    return names


def from_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a frame's cells as text, its rows numbered from 1. A named index is a column."""
    check_shape(*frame.shape)
    named = [name for name in frame.index.names if name is not None and name not in frame]
    if named:
        frame = frame.reset_index(named)
    columns = [map(as_text, column.tolist()) for _, column in frame.items()]
    rows = list(with_progress(zip(*columns, strict=True), "Reading", len(frame)))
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
