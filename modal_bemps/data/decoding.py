"""A file's bytes as lines of text."""

import codecs
import gzip
import io
import logging
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer

from modal_bemps.data import limits

logger = logging.getLogger(__name__)

# Given every code page, the library misreads French and German.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def open_text(path: Path, encoding: str | None) -> io.TextIOWrapper:
    """Return the file's text, known to decode, with its line endings as they are."""
    data = _unpacked(path) if path.suffix.lower() == ".gz" else path.read_bytes()
    chosen = _encoding_of(data, encoding)
    _check_decodes(data, chosen)
    text = io.TextIOWrapper(io.BytesIO(data), chosen, newline="")
    _check_text(path, text, is_guessed=not encoding)
    return text


@contextmanager
def open_stream(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open a file too large to hold, in the encoding that its first lines show."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as stream:
        start = stream.read(1 << 20)
    chosen = _encoding_of(start[: start.rfind(b"\n")], encoding)
    with opener(path, "rt", encoding=chosen, newline="") as text:
        _check_text(path, text, is_guessed=not encoding)
        yield text


def _check_text(path: Path, text: io.TextIOWrapper, *, is_guessed: bool) -> None:
    if "\0" in text.readline(200):
        raise ValueError(
            "it is not text, or it is UTF-16 with no byte-order mark. Check its extension, or "
            "pass --encoding utf-16-le or utf-16-be."
        )
    text.seek(0)
    if text.encoding == "cp1252" and is_guessed:
        _notice_code_page(path, text)
        text.seek(0)


def _encoding_of(data: bytes, named: str | None) -> str:
    """A byte-order mark counts most, then the user's word, then the order of ``_ENCODINGS``."""
    # No threshold and no ranking by the library, which finds UTF-8 full of symbols unlikely.
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if named and not (match and match.bom):
        try:
            "".encode(named)
        except LookupError:
            raise ValueError(f"there is no encoding {named!r}. Try utf-8 or cp1252.") from None
        return named
    return match.encoding if match and not data.startswith(codecs.BOM_UTF8) else "utf-8-sig"


def _check_decodes(data: bytes, encoding: str) -> None:
    try:
        data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} is not valid {encoding.removesuffix('-sig')}. Name its encoding with "
            "--encoding, or save it as UTF-8."
        ) from None


def _notice_code_page(path: Path, text: io.TextIOWrapper) -> None:
    """No detector tells code pages apart reliably, but a person sees a wrong one at once."""
    for number, line in enumerate(text, 1):
        if found := _NOT_ASCII.search(line):
            logger.warning(
                "%s is not UTF-8, so it is read as Windows-1252. Line %d then reads %r. If that is "
                "wrong, pass --encoding.",
                path,
                number,
                line[max(found.start() - 40, 0) :][:120].rstrip(),
            )
            return


def _unpacked(path: Path) -> bytes:
    try:
        with gzip.open(path) as stream:
            limits.check_bytes(stream.seek(limits.MAX_BYTES + 1))  # Without keeping it in memory.
            stream.seek(0)
            return stream.read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is not a whole gzip file: {error}.") from error
