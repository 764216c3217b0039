"""Users' tables, in any format or as a folder of images, read as text."""

import codecs
import json
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from itertools import count
from pathlib import Path
from typing import Any, TextIO, TypeAlias, TypeGuard

import numpy as np
import pandas as pd

from modal_bemps.rows.images import thumbnail
from modal_bemps.tables import formats, grids
from modal_bemps.tables.cells import MAX_SHOWN, Guards, folded, unguarded
from modal_bemps.tables.delimited import open_text, read_delimited, read_lines
from modal_bemps.tables.grids import ReadOptions, check_bytes, check_shape, long_cell, with_progress
from modal_bemps.tables.records import from_frame, read_json, read_json_lines, read_parquet
from modal_bemps.tables.references import holds_references, read_references
from modal_bemps.tables.workbooks import read_workbook
from modal_bemps.tables.writing import write_errors

logger = logging.getLogger(__name__)

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

Preparation: TypeAlias = Callable[[pd.DataFrame], pd.DataFrame]
"""What is done to a table just before its formula guards are removed."""

PART_ROWS = 5000
_PART_FILES = 100


def read_table(source: Source, **options: Any) -> pd.DataFrame:
    """Return a table's cells as strings, without its empty rows.

    The options are those of ``ReadOptions``. The index holds each row's number as a spreadsheet
    or an editor shows it.
    """
    (table,) = _parts(source, ReadOptions(**options))
    return table


def read_in_parts(
    source: Source, prepare: Preparation | None = None, **options: Any
) -> Iterator[pd.DataFrame]:
    """Yield a table without its formula guards, in parts, so that memory doesn't grow with it.

    The parts wait in a temporary file until all are read, since the last may have a fault, a new
    column, or a cell that decides about the guards.
    """
    columns: dict[str, None] = {}
    guards = Guards()
    has_rows = False
    with tempfile.TemporaryFile("w+") as waiting:
        for part in _parts(source, ReadOptions(**options, part_rows=PART_ROWS)):
            columns |= dict.fromkeys(part.columns)
            guards.count(part)
            if len(part):
                has_rows = True
                with write_errors(Path(tempfile.gettempdir())):
                    waiting.write(json.dumps(part.to_dict("split")) + "\n")
                    waiting.flush()
        has_guards = _has_our_guards(source, columns, guards)
        waiting.seek(0)
        for line in waiting if has_rows else ["{}"]:
            part = pd.DataFrame(**json.loads(line), dtype=object)
            part = part.reindex(columns=list(columns), fill_value="").astype(object)
            yield _unguarded_table(part, prepare) if has_guards else part


def without_guards(
    table: pd.DataFrame, source: Source, prepare: Preparation | None = None
) -> pd.DataFrame:
    """Return a table that was read whole without its formula guards, if we put them there."""
    if not _is_delimited(path_of(source)):
        return table
    guards = Guards()
    guards.count(table)
    has_guards = _has_our_guards(source, table.columns, guards)
    return _unguarded_table(table, prepare) if has_guards else table


def _is_delimited(file: Path | None) -> TypeGuard[Path]:
    return file is not None and file.suffix.lower() in formats.DELIMITED


def _has_our_guards(source: Source, columns: Collection[str], guards: Guards) -> bool:
    """Tell whether a file has guards, and the byte-order mark and a column of our exports."""
    file = path_of(source)
    if not _is_delimited(file):
        return False
    with file.open("rb") as stream:
        has_mark = stream.read(3) == codecs.BOM_UTF8
    has_our_column = "label" in columns or "prediction" in columns
    return guards.should_remove(is_our_export=has_mark and has_our_column)


def _unguarded_table(table: pd.DataFrame, prepare: Preparation | None) -> pd.DataFrame:
    table = prepare(table) if prepare else table
    return table.map(unguarded).astype(object).rename(columns=unguarded)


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


def _parts(source: Source, options: ReadOptions) -> Iterator[pd.DataFrame]:
    path = path_of(source)
    try:
        parts = _read(path, options) if path else [from_frame(source)]
        for at, part in enumerate(parts):
            table = _cleaned(part, options)
            if at == 0:
                table = _without_survey_headers(table)
            table.attrs = part.attrs
            yield table
    except ValueError as error:
        raise ValueError(f"Cannot read {name_of(source)}: {error}") from error


def _read(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    if path.is_fifo():
        raise ValueError("it is a pipe, which can be read only once. Save it as a file first.")
    size = path.stat().st_size
    kind = formats.format_of(path)
    is_limited = not (options.part_rows and kind in formats.READ_IN_PARTS)
    if is_limited:
        check_bytes(size)
    if formats.is_workbook(path):
        yield read_workbook(path, options)
    elif options.sheet_name is not None:
        raise ValueError("only a workbook has sheets. Leave out --sheet.")
    elif path.suffix.lower() == ".parquet":
        yield from read_parquet(path, options.part_rows)
    elif kind in formats.CONLL:
        raise ValueError("it holds tagged words, which only a campaign with --spans reads.")
    elif kind in formats.TEXT or _holds_references(path):
        with open_text(path, options.encoding, is_limited=is_limited) as text:
            yield from _read_text(text, kind, options)
    else:
        raise ValueError(
            f"its extension must say its format: {', '.join(formats.READ)}, or .txt for one text "
            "per line."
        )


def _holds_references(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as text:
        return holds_references(text)


def _read_text(text: TextIO, kind: str, options: ReadOptions) -> Iterator[pd.DataFrame]:
    if kind in formats.REFERENCES or holds_references(text):
        return iter([read_references(text)])
    if kind == ".json":
        return iter([read_json(text)])
    if kind in formats.JSON_LINES:
        return read_json_lines(text, options.part_rows)
    return read_lines(text, options) if kind == ".txt" else read_delimited(text, options)


def _cleaned(table: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
    """Check the cells, name the columns, and drop the rows and unnamed columns that are empty."""
    check_shape(*table.shape)
    kept: dict[str, pd.Series] = {}
    has_content = np.zeros(len(table), dtype=bool)
    for at, (header, column) in enumerate(table.items(), 1):
        cells = column.tolist()
        lengths = np.fromiter(map(len, cells), int, len(cells))
        if lengths.max(initial=0) > grids.MAX_CELL_LENGTH:
            raise long_cell(table.index[lengths.argmax()])
        filled = (lengths > 0) & ~np.fromiter(map(str.isspace, cells), bool, len(cells))
        has_content |= filled
        if not (header.strip() or filled.any()):
            continue
        name = header.strip() or f"column {at}"
        if name in kept:
            if folded(name) in map(folded, options.columns):
                raise ValueError(f"it has two columns named {name!r}. Rename one.")
            numbered = (f"{name} ({number})" for number in count(2))
            name = next(new for new in numbered if new not in kept and new not in table)
        kept[name] = column
    return pd.DataFrame(kept, index=table.index, dtype=object)[has_content]


def _without_survey_headers(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the questions and the ids that Qualtrics writes below a table's header."""
    top = table.head(2).to_numpy().tolist()
    for n_headers, row in enumerate(top, 1):
        if any(cell.startswith('{"ImportId":') for cell in row):
            return table[n_headers:]
    if top and ("ResponseId", "Response ID") in zip(table, top[0], strict=True):
        return table[1:]
    return table


def list_images(folder: Path) -> pd.DataFrame:
    """Return the images in a folder and below it. Each one's path from there is also its id."""
    files = sorted(file.relative_to(folder).as_posix() for file in _files_below(folder))
    paths = [file for file in files if file.lower().endswith(formats.IMAGES)]
    if not paths:
        raise ValueError(f"{folder} is a folder with no image in it. For texts, name a file.")
    others = [file for file in files if not file.lower().endswith(formats.IMAGES)]
    if others:
        notice = "Left out %d of the files, which have no extension of an image, such as %r."
        logger.warning(notice, len(others), others[0])
    check_shape(len(paths))
    return pd.DataFrame({"id": paths, "image": paths}, range(1, len(paths) + 1), dtype=object)


def read_texts(folder: Path, encoding: str | None) -> Iterator[pd.DataFrame]:
    """Yield the .txt files in a folder and below it, a row each, with their paths as ids."""
    files = sorted(file.relative_to(folder).as_posix() for file in _files_below(folder))
    paths = [file for file in files if file.lower().endswith(".txt")]
    if not paths:
        raise ValueError(f"{folder} is a folder with no .txt file in it.")
    others = [file for file in files if not file.lower().endswith(".txt")]
    if others:
        notice = "Left out %d of the files, which are not named *.txt, such as %r."
        logger.warning(notice, len(others), others[0])
    for part in grids.in_parts(enumerate(paths, 1), _PART_FILES):
        rows = [(path, _whole_text(folder / path, encoding)) for _, path in part]
        yield pd.DataFrame(rows, [number for number, _ in part], ["id", "text"], object)


def _whole_text(file: Path, encoding: str | None) -> str:
    try:
        with open_text(file, encoding, is_limited=True) as stream:
            text = stream.read(grids.MAX_CELL_LENGTH + 1)
        if len(text) > grids.MAX_CELL_LENGTH:
            raise ValueError(f"it has more than {grids.MAX_CELL_LENGTH:,} characters. Split it.")
    except ValueError as error:
        raise ValueError(f"Cannot read {file}: {error}") from error
    return text


def _files_below(folder: Path) -> Iterator[Path]:
    """Yield the visible files. Each linked folder is visited once, by its own name if inside."""
    home = folder.resolve()
    seen = set()
    for root, folders, files in os.walk(folder, followlinks=True):
        real = Path(root).resolve()
        is_detour = real.is_relative_to(home) and real != home / Path(root).relative_to(folder)
        if real in seen or is_detour or real in home.parents:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != ".")
        yield from (Path(root, name) for name in files if name[0] != ".")


def with_readable_images(table: pd.DataFrame, column: str, folder: Path, name: str) -> pd.DataFrame:
    """Return the rows whose image can be read, and report the others."""
    table = table.assign(**{column: table[column].str.strip().astype(object)})
    causes = {}
    for number, path in with_progress(table[column].items(), "Reading", len(table)):
        try:
            path.encode()  # A file's name need not be valid text, and only text can be stored.
            thumbnail(folder / path, 64)
        except (OSError, ValueError) as error:
            causes[number] = f"{path!r}: {error}"
    if len(causes) == len(table):
        first = next(iter(causes.values()))
        raise ValueError(f"No image of {name} can be read. The first is {first}")
    if causes:
        shown = "\n  ".join(list(causes.values())[:MAX_SHOWN])
        logger.warning("Left out %d of the images, which can't be read:\n  %s", len(causes), shown)
    return table.drop(index=list(causes))
