"""The apostrophe that stops a spreadsheet from running a CSV cell as a formula."""

import logging
import re
from collections.abc import Callable

import pandas as pd

logger = logging.getLogger(__name__)

# A text's own apostrophes get one more, so that taking one away always restores the text.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def guarded(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula.

    >>> [guarded(cell) for cell in ("=1+1", "-5", "plain")]
    ["'=1+1", '-5', 'plain']
    """
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell


def unguarded(cell: str) -> str:
    """Take away the apostrophe that ``guarded`` would have put there."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


class Guards:
    """Whether the apostrophes in a CSV or TSV file, seen whole or in parts, are our guards."""

    def __init__(self) -> None:
        self._n_guarded, self._has_formula = 0, False

    def look_at(self, table: pd.DataFrame) -> None:
        """Take in a part."""
        for cells in [list(table.columns), *(column.tolist() for _, column in table.items())]:
            for cell in filter(_FORMULA.match, cells):
                self._n_guarded += cell[0] == "'"
                self._has_formula |= cell[0] != "'" and guarded(cell) != cell

    def remover(self, is_ours: bool) -> Callable[[pd.DataFrame], pd.DataFrame] | None:
        """Return what gives an export's cells back as they were. Other files need nothing."""
        if not self._n_guarded or self._has_formula:  # We would have guarded that one too.
            return None
        notice = "An apostrophe stands before = + - or @ in %d of the cells, as in our exports. %s"
        if not is_ours:
            logger.warning(
                notice, self._n_guarded, "It is kept, since another program saved this file."
            )
            return None
        logger.warning(notice, self._n_guarded, "It is removed.")
        return lambda table: table.map(unguarded).astype(object).rename(columns=unguarded)
