"""Which way a text's lines run, so that the arrow keys can follow them."""

import re
import unicodedata

_LINE = re.compile(r"[^\r\n\u2029]+")


def right_to_left_lines(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each line that a browser sets from right to left.

    >>> right_to_left_lines("Oslo שלום\\n1. שלום Oslo")
    [(10, 22)]
    """
    return [line.span() for line in _LINE.finditer(text) if _is_right_to_left(line[0])]


def _is_right_to_left(line: str) -> bool:
    """Go by the first character that has a direction, as Unicode's rule P2 does."""
    categories = map(unicodedata.bidirectional, line)
    return next((each for each in categories if each in ("L", "R", "AL")), "L") != "L"
