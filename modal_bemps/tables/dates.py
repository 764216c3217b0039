"""Whether a column's dates have the day or the month first."""

import re
from collections.abc import Hashable, Iterable

_YEAR_LAST = re.compile(r"([0-9]{1,2})([-/.]) ?([0-9]{1,2})[-/.] ?[0-9]{2}")


def is_day_first(cells: Iterable[str], column: Hashable) -> bool:
    """Tell whether dates such as 31/12/2030 have the day first, or raise if they don't show it.

    Where the numbers don't decide, dates with dots have the day first. Other cells don't count.
    """
    dates = list(filter(None, map(_YEAR_LAST.match, cells)))
    shows_day_first = any(int(date[1]) > 12 >= int(date[3]) for date in dates)
    shows_month_first = any(int(date[3]) > 12 >= int(date[1]) for date in dates)
    if shows_day_first != shows_month_first:
        return shows_day_first
    unclear = [date.string for date in dates if date[2] != "."]
    if unclear:
        raise ValueError(
            f"In the column {column!r}, it can't be told whether dates such as {unclear[0]!r} have "
            "the day or the month first. Write them like 2030-12-31."
        )
    return bool(dates)
