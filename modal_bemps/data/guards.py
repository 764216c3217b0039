"""The apostrophe that stops a spreadsheet from running a CSV cell as a formula."""

import logging
import re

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


def without_guards(table: pd.DataFrame, is_ours: bool) -> pd.DataFrame:
    """Return the cells of a CSV or TSV export as they were. Other files keep their apostrophes."""
    columns = [list(table.columns), *(column.tolist() for _, column in table.items())]
    marked = [cell for cells in columns for cell in cells if cell[:1] == "'"]
    if not (n_guarded := sum(unguarded(cell) != cell for cell in marked)):
        return table
    if any(cell[:1] != "'" and guarded(cell) != cell for cells in columns for cell in cells):
        return table  # We would have guarded this one too.
    notice = "An apostrophe stands before = + - or @ in %d of the cells, as in our exports. %s"
    if not is_ours:
        logger.warning(notice, n_guarded, "It is kept, since another program saved this file.")
        return table
    logger.warning(notice, n_guarded, "It is removed.")
    return table.map(unguarded).astype(object).rename(columns=unguarded)
