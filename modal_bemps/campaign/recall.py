"""When nearly all rows of a class have been found (Callaghan and Mueller-Hansen 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RECALL, LEVEL = 0.95, 0.05


@dataclass(frozen=True)
class Finding:
    """How far the search for a class is."""

    name: str
    n_found: int
    n_read: int
    p_value: float
    """Of the hypothesis that recall is still under 95%."""

    @property
    def is_complete(self) -> bool:
        """Whether 95% recall is reached with 95% confidence."""
        return self.p_value < LEVEL


def p_value(n_rows: int, n_read: int, n_found: int, ranked: Sequence[bool]) -> float:
    """Test whether recall is under 95%. ``ranked`` says, in order, which offers were found.

    The last n offers count as a random sample of the rows that were open before them, which is
    cautious, since the model offers the likeliest.
    """
    if n_read == n_rows:
        return 0.0
    if not ranked or not n_found:
        return 1.0
    from scipy.stats import hypergeom  # Slow to import.

    n, k = np.arange(1, len(ranked) + 1), np.cumsum(ranked[::-1])
    needed = np.floor(n_found / RECALL + 1e-9 + 1 - (n_found - k))
    n_open = n_rows - n_read + n
    return float(
        np.where(needed > n_open, 0, hypergeom.cdf(k, n_open, needed.clip(max=n_open), n)).min()
    )
