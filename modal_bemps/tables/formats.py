"""The file formats of tables, by extension. It imports no library, so that --help can list them."""

import os
from collections.abc import Sequence
from pathlib import Path

DELIMITED = (".csv", ".tsv")
JSON_LINES = (".jsonl", ".ndjson")
REFERENCES = (".ris", ".nbib")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
CONLL = (".conll", ".iob", ".iob2", ".bio")
"""A tagged word per line. Only campaigns of spans read and write them."""

TYPED = (".json", *JSON_LINES, ".parquet")
"""Those whose cells have types. Programs write them, and people don't."""
READ = (*DELIMITED, *TYPED, *REFERENCES, *WORKBOOKS)
"""Those that are read as tables. A .txt file is read too, with a text per line."""
READ_IN_PARTS = (*DELIMITED, *JSON_LINES, ".parquet")
TEXT = (*DELIMITED, ".json", *JSON_LINES, *REFERENCES, ".txt")
"""Those that are decoded as text, and may also end in .gz."""
WRITTEN = (*DELIMITED, *JSON_LINES, ".parquet", ".xlsx", ".ris")
IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm"),
)
"""The files that are the rows of a folder of images."""


def format_of(path: Path) -> str:
    """Return a file's extension, or that of the file inside a .gz."""
    if path.suffix.lower() == ".gz":
        path = Path(path.stem)
    return path.suffix.lower()


def is_workbook(path: str | os.PathLike[str]) -> bool:
    """Tell whether a file's format has sheets."""
    return Path(path).suffix.lower() in WORKBOOKS


def listed(formats: Sequence[str]) -> str:
    """Return the extensions for a message.

    >>> listed(WORKBOOKS)
    '.xlsx, .xlsm, .xls or .ods'
    """
    return f"{', '.join(formats[:-1])} or {formats[-1]}"
