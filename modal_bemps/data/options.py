"""How a table is to be read."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the user said about a file, and what the caller expects of it."""

    encoding: str | None = None
    """For text with no byte-order mark. By default UTF-8, or else Windows-1252."""
    sheet_name: str | None = None
    """A workbook's sheet. By default the one visible sheet that has a key column."""
    header: bool = True
    """Without one, the columns are named "column 1", "column 2" and so on."""
    quotes: bool | None = None
    """Whether quotes enclose cells, or are part of the texts. By default the file shows which."""
    columns: Sequence[str] = ("id", "text", "label")
    """Names that the header may have. They tell it from a title above it."""
    keys: Sequence[str] = ("text",)
    """Names of the column that tells the table from a workbook's other sheets."""
    whole: bool = False
    """Refuse a file that holds more than the table, such as a title or another sheet."""
    part_rows: int | None = None
    """Read so many rows at a time where the format allows it, and then any number of them."""
