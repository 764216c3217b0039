"""A file's bytes as lines of text."""

import codecs
import gzip
import io
import logging
import zlib
from pathlib import Path

from modal_bemps.data import limits

logger = logging.getLogger(__name__)

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's.
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


def open_text(path: Path, encoding: str | None) -> io.TextIOWrapper:
    """Return the file's text, known to decode, with its line endings as they are."""
    data = _unpacked(path) if path.suffix.lower() == ".gz" else path.read_bytes()
    marked = next((name for name, marks in _MARKS.items() if data.startswith(marks)), None)
    chosen = marked or encoding or "utf-8"
    problem = _problem(data, chosen)
    if falls_back := bool(problem and not marked and not encoding):
        chosen = "windows-1252"
        problem = _problem(data, chosen)
    if problem:
        raise ValueError(f"{problem} Name its encoding with --encoding, or save it as UTF-8.")
    text = io.TextIOWrapper(io.BytesIO(data), chosen, newline="")
    if "\0" in text.readline(200):
        raise ValueError(
            "it is not text, or it is UTF-16 with no byte-order mark. Check its extension, or "
            "pass --encoding utf-16-le or utf-16-be."
        )
    if falls_back:
        logger.warning(
            "%s is not UTF-8, so it is read as Windows-1252. If that is wrong, pass --encoding.",
            path,
        )
    text.seek(0)
    return text


def _problem(data: bytes, encoding: str) -> str | None:
    try:
        data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        return f"line {line} is not valid {encoding.removesuffix('-sig')}."
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}. Try utf-8 or cp1252.") from None
    return None


def _unpacked(path: Path) -> bytes:
    try:
        with gzip.open(path) as stream:
            limits.check_bytes(stream.seek(limits.MAX_BYTES + 1))  # Measured without being held.
            stream.seek(0)
            return stream.read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is not a whole gzip file: {error}.") from error
