"""Printing other people's text without letting it act on the terminal."""

import re
import sys
from typing import TextIO

# Control characters, line separators, the marks that reverse text, and halves of characters.
_ACTIVE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    r"""Spell out every character that a terminal would act on, except line breaks.

    >>> print(escape_controls("\x1b[2J[bold]"))
    \x1b[2J[bold]
    """
    plain = text.replace("\r\n", "\n").replace("\t", " ")
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], plain)


def one_line(text: str) -> str:
    """Return an id or a name as it can stand within a line."""
    return escape_controls(text).replace("\n", "\\n")


def say(text: str, stream: TextIO | None = None) -> None:
    """Print a message, even where the terminal's encoding lacks some of its characters."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    stream.write(escape_controls(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()
