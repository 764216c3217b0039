"""Images as users hold them: files, PIL images and arrays. None is decoded until it is needed."""

import hashlib
import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy import sparse

from modal_bemps.rows.containers import Rows, as_rows, is_tensor
from modal_bemps.rows.keys import Keys
from modal_bemps.rows.pixels import (
    Picture,
    check_size,
    checked_stat,
    errors_with_name,
    load,
    white_level,
)
from modal_bemps.runtime.progress import progress

_CHANNELS = (1, 3, 4)
_CLOCK_TICK_NS = 3_000_000_000


def check_images(X: Rows, name: str = "X") -> list[Picture]:
    """Return the images in ``X``, without reading files or copying pixels."""
    if isinstance(X, str | os.PathLike | Image.Image):
        raise TypeError(
            f"{name} is one path or image, not a list. Wrap it: [image]. For a folder, pass "
            "sorted(Path(folder).glob('*.jpg'))."
        )
    X = as_rows(X, name)
    shape = tuple(getattr(X, "shape", ()))
    if shape[1:] == (1,):
        X = np.asarray(X, dtype=object)[:, 0]
    elif len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNELS):
        raise ValueError(
            f"{name} must be images, one per row, but has shape {shape}. Reshape flat rows to "
            "(rows, height, width), put a single image in a list, or pass a table's column alone."
        )
    pictures = []
    for position, row in enumerate(X):
        try:
            pictures.append(_picture(row))
        except ValueError as error:
            raise ValueError(
                f"{name} has no usable image at position {position}: {error}"
            ) from error
    return pictures


def digest(picture: Picture) -> bytes:
    """Return a hash of the image's content, which for a file is its bytes."""
    if not isinstance(picture, Path):
        image = load(picture)
        return hashlib.sha256(b"%d,%d:%b" % (*image.size, image.tobytes())).digest()
    with errors_with_name(picture):
        about = checked_stat(picture)
        times = about.st_mtime_ns, about.st_ctime_ns
        # A file that was just written can change again without its times changing.
        settled = time.time_ns() - max(times) > _CLOCK_TICK_NS
        read = _file_digest if settled else _file_digest.__wrapped__
        return read(str(picture), (about.st_ino, about.st_size, *times))


def image_keys(pictures: list[Picture]) -> Keys:
    """Return a number per image that only its copies share, such as files with the same bytes."""
    keys = np.empty(len(pictures), dtype=np.uint64)
    with progress("Reading", len(pictures), "image") as bar:
        for position, picture in enumerate(pictures):
            keys[position] = int.from_bytes(digest(picture)[:8])
            bar.update()
    return keys


def looks_like_images(X: Rows) -> bool:
    """Tell images from texts and from rows of numbers. A string needs an image's file ending."""
    shape = getattr(X, "shape", (0,))
    if shape[1:] not in ((), (1,)):
        return len(shape) > 2
    endings = (*Image.registered_extensions(), ".heic", ".heif")

    def is_image(row: Any) -> bool:
        if isinstance(row, str):
            return row.lower().endswith(endings)
        return isinstance(row, os.PathLike | Image.Image) or getattr(row, "ndim", 0) > 1

    return all(map(is_image, np.ravel(X) if len(shape) == 2 and not sparse.issparse(X) else X))


@lru_cache(maxsize=1 << 20)
def _file_digest(file: str, _stamp: tuple[int, ...]) -> bytes:
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _picture(row: object) -> Picture:
    if isinstance(row, str | os.PathLike):
        return Path(os.path.expanduser(row)).absolute()  # noqa: PTH111 (Path's fails on "~$a.jpg".)
    if isinstance(row, Image.Image):
        check_size(*row.size)
        return row
    array = _pixels_of_tensor(row) if is_tensor(row) else np.asarray(row)
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3) or isinstance(row, pd.DataFrame):
        raise ValueError(f"{row!r:.60} is no path, PIL image or array of pixels.")
    if array.ndim == 3:
        first, last = array.shape[0] in _CHANNELS, array.shape[2] in _CHANNELS
        if not (first or last):
            raise ValueError(f"an array of shape {array.shape} has no axis of 1, 3 or 4 channels.")
        if first and (is_tensor(row) or not last):
            array = np.moveaxis(array, 0, -1)
    check_size(array.shape[1], array.shape[0])
    white_level(array)
    return array


def _pixels_of_tensor(tensor: Any) -> np.ndarray:
    import torch

    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy lacks bf16.
    return np.asarray(tensor.detach().cpu().to(dtype))
