"""Tables whose rows are image files."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from modal_bemps.rows.pixels import thumbnail
from modal_bemps.tables import limits

logger = logging.getLogger(__name__)

FOLDER = "folder"
"""The column that has the name of each image's subfolder, if it is asked for."""

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm"),
)
_SHOWN = 10


def list_folder(folder: Path) -> pd.DataFrame:
    """Return the images in a folder and below it. Each one's path from there is also its id."""
    files = sorted(file.relative_to(folder).as_posix() for file in _files_below(folder))
    paths = [file for file in files if file.lower().endswith(_SUFFIXES)]
    if paths and (others := [file for file in files if not file.lower().endswith(_SUFFIXES)]):
        notice = "Left out %d of the files, which have no extension of an image, such as %r."
        logger.warning(notice, len(others), others[0])
    if not paths:
        raise ValueError(f"{folder} is a folder with no image in it. For texts, name a file.")
    limits.check_shape(len(paths))
    return pd.DataFrame({"id": paths, "image": paths}, range(1, len(paths) + 1), dtype=object)


def subfolders(paths: pd.Series) -> pd.Series:
    """Return the name of the subfolder that each image is in, or "" for none."""
    return paths.map(lambda path: Path(path).parent.name).astype(object)


def _files_below(folder: Path) -> Iterator[Path]:
    """Follow links to folders, but visit each folder once, and by its own name if it is inside."""
    home, seen = folder.resolve(), set()
    for root, folders, files in os.walk(folder, followlinks=True):
        real = Path(root).resolve()
        is_detour = real.is_relative_to(home) and real != home / Path(root).relative_to(folder)
        if real in seen or is_detour or real in home.parents:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != ".")
        yield from (Path(root, name) for name in files if name[0] != ".")


def readable_rows(table: pd.DataFrame, column: str, folder: Path, name: str) -> pd.DataFrame:
    """Return the rows whose image can be read, and report the others."""
    table, causes = table.assign(**{column: table[column].str.strip().astype(object)}), {}
    for number, path in limits.with_progress(table[column].items(), "Reading", len(table)):
        try:
            path.encode()  # A file's name need not be valid text, and only text can be stored.
            thumbnail(folder / path, 64)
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
