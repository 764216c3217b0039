"""Counts, shares and lists of names, as a campaign's messages spell them."""

from collections.abc import Sequence


def rows(count: int, noun: str = "row") -> str:
    """Return a number of rows in words."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def percent(share: float) -> str:
    """Return a share that a user chose, with all its digits."""
    return f"{100 * share:g}%"


def first_few(names: Sequence[str]) -> str:
    """Return a few names, or the first three and how many more there are."""
    if len(names) <= 4:
        return ", ".join(names)
    return f"{', '.join(names[:3])} and {len(names) - 3} more"
