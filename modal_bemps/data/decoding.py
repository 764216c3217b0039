"""A file's bytes as lines of text."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

import charset_normalizer

from modal_bemps.data import limits

logger = logging.getLogger(__name__)

# Given every code page, the library misreads French and German.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\xc2-\xc5\xd0\xd1][\x80-\xbf]|[\xe2\xf0][\x80-\x9f]{2}"
)
"""Windows-1252 takes nearly any bytes, also a word of another alphabet, or damaged UTF-8."""
_SAMPLED_LINES = 2000


@contextmanager
def open_text(path: Path, encoding: str | None, *, is_limited: bool) -> Iterator[TextIO]:
    """Open a file as text, with its line endings as they are. It may be read more than once."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as stream:
            if is_limited and opener is gzip.open:
                limits.check_bytes(stream.seek(limits.MAX_BYTES + 1))
            sample = _sample(stream)
            chosen = _encoding_of(sample, encoding)
            text = io.TextIOWrapper(stream, chosen, newline="")
            _check_decodes(text)
            if chosen == "cp1252" and not encoding:
                _notice_code_page(path, text)
            text.seek(0)
            yield text
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is not a whole gzip file: {error}.") from error


def _sample(stream: IO[bytes]) -> bytes:
    """Return what tells encodings apart: a byte-order mark, or else the lines that aren't ASCII."""
    stream.seek(0)
    if (start := stream.read(4)).startswith((codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE)):
        return start
    stream.seek(0)
    return b"".join(islice((line for line in stream if not line.isascii()), _SAMPLED_LINES))


def _encoding_of(sample: bytes, named: str | None) -> str:
    """A byte-order mark counts most, then the user's word, then the order of ``_ENCODINGS``."""
    # No ranking by the library, which finds UTF-8 full of symbols unlikely.
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if named and not (match and match.bom):
        try:
            "".encode(named)
        except LookupError:
            raise ValueError(f"there is no encoding {named!r}. Try utf-8 or cp1252.") from None
        return named
    if not match or sample.startswith(codecs.BOM_UTF8) or _NOT_WESTERN.search(sample):
        return "utf-8-sig"
    return match.encoding


def _check_decodes(text: io.TextIOWrapper) -> None:
    text.seek(0)
    try:
        if "\0" in text.readline(200):
            raise ValueError(
                "it is not text, or it is UTF-16 with no byte-order mark. Check its extension, or "
                "pass --encoding utf-16-le or utf-16-be."
            )
        while text.read(1 << 20):
            pass
    except UnicodeError:
        text.seek(0)
        text.reconfigure(errors="replace")
        line = next((n for n, line in enumerate(text, 1) if "\ufffd" in line), 1)
        raise ValueError(
            f"line {line} is not valid {text.encoding.removesuffix('-sig')}. Name its encoding "
            "with --encoding, or save it as UTF-8."
        ) from None


def _notice_code_page(path: Path, text: io.TextIOWrapper) -> None:
    """No detector tells all code pages apart, but a person sees a wrong one at once."""
    text.seek(0)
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
