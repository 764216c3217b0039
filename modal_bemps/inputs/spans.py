"""The positions of each row's items in a flat array, such as each sentence's words."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from modal_bemps.inputs.rows import Positions


class Spans:
    """Where each row's items lie, when all rows' items are laid end to end."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.sizes = np.fromiter(sizes, dtype=np.intp)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.total = int(self.sizes.sum())

    def items(self, rows: ArrayLike) -> Positions:
        """Return the positions of these rows' items, row after row.

        >>> Spans([2, 0, 3]).items([2, 1, 0]).tolist()
        [2, 3, 4, 0, 1]
        """
        rows = np.asarray(rows, dtype=np.intp)
        sizes = self.sizes[rows]
        shifts = self.starts[rows] - (np.cumsum(sizes) - sizes)
        return np.arange(sizes.sum()) + np.repeat(shifts, sizes)

    def split(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Return each row's part of ``values``, which has one entry per item."""
        return np.split(values, self.starts[1:])

    def owners(self) -> Positions:
        """Return each item's row."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)
