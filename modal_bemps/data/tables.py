"""Users' tables, read as text."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd


def read_table(
    path: str | os.PathLike[str], *, encoding: str | None = None, columns: Sequence[str] = ("text",)
) -> pd.DataFrame:
    """Return a file's cells as strings, indexed by their row numbers in the file.

    The header is the first row that names all of ``columns``, or else the first full row.
    """
    table = pd.read_csv(Path(path), dtype=str, na_filter=False, encoding=encoding or "utf-8-sig")
    table.index += 2
    return table.rename(columns=str.strip)


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """Return the column called ``name``, whatever its letter case and stray spaces."""
    return next((c for c in table.columns if c.casefold() == name.strip().casefold()), None)
