"""Tables whose rows are image files."""

import logging
from pathlib import Path

import pandas as pd

from modal_bemps.data import limits
from modal_bemps.inputs.pixels import load

logger = logging.getLogger(__name__)

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".jp2",
    ".ppm",
    ".pgm",
)
_SHOWN = 10


def list_folder(folder: Path) -> pd.DataFrame:
    """Return the images in a folder and below it. Each one's path from there is also its id."""
    files = (
        file.relative_to(folder) for file in folder.rglob("*") if file.suffix.lower() in _SUFFIXES
    )
    paths = sorted(file.as_posix() for file in files if not any(p[0] == "." for p in file.parts))
    if not paths:
        raise ValueError(f"{folder} is a folder with no image in it. For texts, name a file.")
    limits.check_shape(len(paths))
    return pd.DataFrame({"id": paths, "image": paths}, range(1, len(paths) + 1), dtype=object)


def readable_rows(table: pd.DataFrame, column: str, folder: Path, name: str) -> pd.DataFrame:
    """Return the rows whose image can be read, and report the others."""
    table, causes = table.assign(**{column: table[column].str.strip().astype(object)}), {}
    for number, path in limits.with_progress(table[column].items(), "Reading", len(table)):
        try:
            path.encode()  # A file's name need not be valid text, and only text can be stored.
            load(folder / path)
        except (OSError, ValueError) as error:
            causes[number] = f"{path!r}: {error}"
    if len(causes) == len(table):
        raise ValueError(
            f"No image of {name} can be read. The first is {next(iter(causes.values()))}"
        )
    if causes:
        shown = "\n  ".join(list(causes.values())[:_SHOWN])
        logger.warning("Left out %d of the images, which can't be read:\n  %s", len(causes), shown)
    return table.drop(index=list(causes))
