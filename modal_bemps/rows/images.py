"""Images as users hold them: files, PIL images and arrays.

None is decoded until it is needed, and then only within limits. This needs no torch, so the
labelling server can use it.
"""

import hashlib
import os
import stat
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pi_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image
from scipy import sparse

from modal_bemps.rows.containers import Rows, as_rows, is_tensor
from modal_bemps.rows.keys import Keys
from modal_bemps.runtime.loops import progress

_CHANNELS = (1, 3, 4)
_CLOCK_TICK_NS = 3_000_000_000

Picture: TypeAlias = Path | Image.Image | NDArray[Any]
"""An array is [height, width] or [height, width, channels]."""

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 1_000_000_000
MAX_ASPECT = 200
"""Scaling a thinner image's short side up to the model's would take gigabytes."""

# Not all that Pillow reads: it hands EPS to Ghostscript, which runs the program in the file.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "HEIF", "JPEG2000", "PPM")
# By EXIF orientation. Pillow's exif_transpose also rewrites the other tags, and fails on odd ones.
_ROTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LARGE_PIXELS = 16_000_000
_ONE_LARGE_IMAGE = threading.Lock()
_WHITE_OF_12_BITS = 4095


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

    is_column = len(shape) == 2 and not sparse.issparse(X)
    rows = np.ravel(X) if is_column else X
    return all(map(is_image, rows))


def _picture(row: object) -> Picture:
    """Return a row as an absolute path, a PIL image or an array with its channels last."""
    if isinstance(row, str | os.PathLike):
        return Path(os.path.expanduser(row)).absolute()  # noqa: PTH111 (Path's fails on "~$a.jpg".)
    if isinstance(row, Image.Image):
        _check_size(*row.size)
        return row
    array = _pixels_of_tensor(row) if is_tensor(row) else np.asarray(row)
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3) or isinstance(row, pd.DataFrame):
        raise ValueError(f"{row!r:.60} is no path, PIL image or array of pixels.")
    if array.ndim == 3:
        channels_first = array.shape[0] in _CHANNELS
        channels_last = array.shape[2] in _CHANNELS
        if not (channels_first or channels_last):
            raise ValueError(f"an array of shape {array.shape} has no axis of 1, 3 or 4 channels.")
        if channels_first and (is_tensor(row) or not channels_last):
            array = np.moveaxis(array, 0, -1)
    _check_size(array.shape[1], array.shape[0])
    _white_level(array)
    return array


def _pixels_of_tensor(tensor: Any) -> np.ndarray:
    import torch

    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy lacks bf16.
    return np.asarray(tensor.detach().cpu().to(dtype))


def image_keys(pictures: list[Picture]) -> Keys:
    """Return a number per image that only its copies share, such as files with the same bytes."""
    keys = np.empty(len(pictures), dtype=np.uint64)
    with progress("Reading", len(pictures), "image") as bar:
        for position, picture in enumerate(pictures):
            keys[position] = int.from_bytes(digest(picture)[:8])
            bar.update()
    return keys


def digest(picture: Picture) -> bytes:
    """Return a hash of the image's content, which for a file is its bytes."""
    if not isinstance(picture, Path):
        image = load(picture)
        return hashlib.sha256(b"%d,%d:%b" % (*image.size, image.tobytes())).digest()
    with _errors_with_name(picture):
        about = _checked_stat(picture)
        times = about.st_mtime_ns, about.st_ctime_ns
        # A file that was just written can change again without its times changing.
        if time.time_ns() - max(times) <= _CLOCK_TICK_NS:
            return _file_digest(str(picture))
        return _remembered_file_digest(str(picture), (about.st_ino, about.st_size, *times))


@lru_cache(maxsize=1 << 20)
def _remembered_file_digest(file: str, _stamp: tuple[int, ...]) -> bytes:
    return _file_digest(file)


def _file_digest(file: str) -> bytes:
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def load(picture: Picture, *, scales_12_bits: bool = True) -> Image.Image:
    """Return the image upright and in RGB, with white behind what is transparent."""
    with _errors_with_name(picture):
        if isinstance(picture, np.ndarray):
            return _rgb(_from_array(picture))
        if isinstance(picture, Image.Image):
            return _rgb(picture, scales_12_bits)
        with _opened(picture) as image:
            return _rgb(image, scales_12_bits)


def thumbnail(file: Path, longest: int) -> Image.Image:
    """Return a small copy with nothing but pixels. Threads take turns with large images."""
    with _errors_with_name(file), _opened(file) as image:
        image.draft(None, (longest, longest))  # A JPEG decodes straight to a smaller size.
        is_large = image.width * image.height > _LARGE_PIXELS
        with _ONE_LARGE_IMAGE if is_large else nullcontext():
            small = _rgb(image, longest=longest).copy()
            image.close()
    small.info.clear()
    return small


def is_readable(file: Path, checked_at: float) -> bool:
    """Tell whether an image that could be read at that time still can."""
    try:
        about = file.stat()
    except OSError:
        return False
    is_unchanged = max(about.st_mtime, about.st_ctime) < checked_at
    return is_unchanged or _decodes(file, about.st_ctime_ns, about.st_mtime_ns, about.st_size)


@lru_cache(maxsize=1 << 17)
def _decodes(file: Path, *_stamp: int) -> bool:
    try:
        thumbnail(file, 64)
    except (OSError, ValueError):
        return False
    return True


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    _checked_stat(file)
    Image.init()
    if "HEIF" not in Image.OPEN:
        pi_heif.register_heif_opener()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # We set the limit.
        with Image.open(file, formats=[f for f in _FORMATS if f in Image.OPEN]) as image:
            _check_size(*image.size)
            yield image


def _rgb(
    image: Image.Image, scales_12_bits: bool = True, longest: int | None = None
) -> Image.Image:
    """Return the image upright and in RGB, shrunk to ``longest`` if that is given."""
    image.load()  # First, because Pillow rotates a TIFF as it loads.
    rotation = None
    with suppress(Exception):  # Broken EXIF data is common, and the pixels are still usable.
        rotation = _ROTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode[0] in "IF":  # Pillow would clip deep greys to white.
        array = np.asarray(image)
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
            # Cameras and scanners store 12 bits in 16, which would be nearly black.
            has_12_bits = scales_12_bits and array.max() <= _WHITE_OF_12_BITS
            array = array.astype(np.uint16) * (16 if has_12_bits else 1)
        image = _from_array(array)
    if longest:  # Before the steps that copy it.
        if image.mode in ("1", "P"):  # Pillow would only drop pixels.
            image = image.convert("L" if image.mode == "1" else "RGBA")
        image.thumbnail((longest, longest))
    if rotation is not None:
        image = image.transpose(rotation)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.dtype != np.uint8:
        scaled = array * np.float32(255 / _white_level(array))
        array = scaled.round().clip(0, 255).astype(np.uint8)
    if array.shape[2:] == (1,):
        array = array[..., 0]
    return Image.fromarray(array)


def _check_size(width: int, height: int) -> None:
    """Refuse an image that is too large or too thin."""
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"it has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,}. Shrink it."
        )
    if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
        raise ValueError(
            f"it has {width:,} x {height:,} pixels, and one side may be at most {MAX_ASPECT} times "
            "the other. Crop it."
        )


def _checked_stat(file: Path) -> os.stat_result:
    """Return a file's status, unless it is no regular file or is too large."""
    about = file.stat()
    if not stat.S_ISREG(about.st_mode):
        raise ValueError("it is a folder or a device, not a file.")
    if about.st_size > MAX_FILE_BYTES:
        raise ValueError(f"it has {about.st_size:,} bytes, and the limit is {MAX_FILE_BYTES:,}.")
    return about


def _white_level(array: NDArray[Any]) -> int:
    """Return the brightest value, by type. Guessing it from the values would brighten the dark."""
    if array.dtype.kind in "bf":
        white = 1
    elif array.dtype.kind == "u" and array.dtype.itemsize == 2:
        white = 65535
    else:
        white = 255
    # Resampling leaves floats a little out of range.
    if array.dtype != np.uint8 and not -0.01 <= array.min() <= array.max() <= white + 0.01:
        raise ValueError(
            f"its {array.dtype} pixels run from {array.min():g} to {array.max():g}, but must lie "
            f"between 0 and {white}. Divide by the value of white, and don't standardise."
        )
    return white


@contextmanager
def _errors_with_name(picture: Picture) -> Iterator[None]:
    """Turn whatever goes wrong into an error that names the image."""
    file = picture if isinstance(picture, Path) else getattr(picture, "filename", None)
    name = repr(str(file)) if file else f"{picture!r:.80}"
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(f"The image {name} does not exist.") from error
    except Image.UnidentifiedImageError as error:
        raise ValueError(
            f"The image {name} is damaged, or in none of the formats {', '.join(_FORMATS)}."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise all kinds on damaged files.
        cause = str(error) or "its file was closed before it was read. Pass its path."
        raise ValueError(f"The image {name} can't be used: {cause}") from error
