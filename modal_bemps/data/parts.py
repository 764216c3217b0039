"""Reading a table in parts, so that memory doesn't grow with a large file."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import parquet

from modal_bemps.data.decoding import open_stream
from modal_bemps.data.delimited import delimited_parts
from modal_bemps.data.options import ReadOptions
from modal_bemps.data.records import decoded_lines, from_frame, from_records
from modal_bemps.data.tables import Source, cleaned, format_of, path_of, read_table

MAX_WHOLE_BYTES, PART_ROWS = 10_000_000, 5000

_STREAMED = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")


def read_in_parts(source: Source, **options: Any) -> Iterator[pd.DataFrame]:
    """Yield ``read_table``'s result: whole, or for a large CSV, JSON Lines or Parquet in parts."""
    path = path_of(source)
    if not path or format_of(path) not in _STREAMED or path.stat().st_size <= MAX_WHOLE_BYTES:
        yield read_table(source, **options)
        return
    how, columns = ReadOptions(**options), None
    try:
        for part in _parts(path, how):
            table = cleaned(part, how)
            columns = table.columns if columns is None else columns
            if late := [name for name in table.columns if name not in columns]:
                raise ValueError(
                    f"the column {late[0]!r} is missing from its first {PART_ROWS:,} rows."
                )
            if len(table):
                yield table.reindex(columns=columns, fill_value="")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"Cannot read {source}: it is not all {error.encoding}. Pass --encoding."
        ) from error
    except (ValueError, EOFError) as error:
        raise ValueError(f"Cannot read {source}: {error}") from error


def _parts(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    if format_of(path) == ".parquet":
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(PART_ROWS):
                yield from_frame(batch.to_pandas(types_mapper=pd.ArrowDtype))
        return
    with open_stream(path, options.encoding) as text:
        if format_of(path) in (".csv", ".tsv"):
            yield from delimited_parts(text, options, PART_ROWS)
            return
        lines = decoded_lines(text, is_held_whole=False)
        while part := list(islice(lines, PART_ROWS)):
            yield from_records(part)
