"""A view in which each row has moved toward its nearest unlabelled rows.

Rows of one class tend to lie in one dense patch. Moving them together lets a label reach its whole
patch, and less of the next one, which matters most where the classes are many and close.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from modal_bemps.posterior.features import Features, View

MIN_ROWS, MIN_CLASSES = 200, 10
"""Among fewer unlabelled rows the nearest are not near, and fewer classes are seldom patches."""

_WIDTH, _NEIGHBOURS, _OWN_WEIGHT = 128, 7, 0.3
_COPY = 0.995
"""A row this similar is the row itself. It doesn't count, so new rows fare as the pool's do."""


@dataclass(frozen=True)
class Neighbourhood:
    """It reads earlier views, where other readers read rows."""

    views: list[int]
    axes: Tensor
    """[those views' width, 128]: the unlabelled rows' principal axes, which make searches quick."""
    rows: Tensor
    """[u, 128]"""

    @classmethod
    def fit(cls, rows: Features, views: list[int]) -> Self:
        """Keep the unlabelled rows, as these views see them."""
        X = Features([rows.views[at] for at in views], rows.device).dense
        axes = torch.linalg.eigh(X.T @ X).eigenvectors[:, -_WIDTH:].contiguous()
        return cls(views, axes, normalize(X @ axes))

    def without_rows(self) -> Self:
        """Return a far cheaper reader, which leaves every row where it is."""
        return replace(self, rows=self.rows[:0])

    def __call__(self, features: Features) -> list[View]:
        """Return one view."""
        views = Features([features.views[at] for at in self.views], features.device)
        own = normalize(views.dense_times(self.axes))
        if not len(self.rows):
            return [own]
        return [normalize(_OWN_WEIGHT * own + neighbours_mean(own, self.rows))]


def neighbours_mean(rows: Tensor, among: Tensor) -> Tensor:
    """Return a weighted mean of each row's nearest others. All rows have unit length."""
    similarities = rows @ among.T
    similarities.masked_fill_(similarities > _COPY, -1)
    nearest = similarities.topk(_NEIGHBOURS + 1)
    # Weights fall to 0 at the last one, so that it doesn't matter which wins a tie there.
    weights = normalize(nearest.values - nearest.values[:, -1:], p=1)
    return embedding_bag(nearest.indices, among, per_sample_weights=weights, mode="sum")
