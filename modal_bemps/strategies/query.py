"""Turning a pool's scores into a batch of distinct rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pandas as pd
from torch import Tensor

from modal_bemps.adapters.pool import Pool
from modal_bemps.inputs.keys import Keys
from modal_bemps.inputs.labels import Labels
from modal_bemps.inputs.rows import Positions, Rows
from modal_bemps.selection import Scores, nearest_to_centres, ranking

Batch: TypeAlias = tuple[Positions, Scores]
Choose: TypeAlias = Callable[[Positions], Positions]


@dataclass(frozen=True)
class Query:
    """A request for ``size`` rows of a pool. Copies of a row only fill up a batch."""

    pool: Pool
    size: int
    rng: np.random.Generator
    X_labelled: Rows | None = None
    y_labelled: Labels | None = None
    """What the learner has been taught, if there is a learner."""

    def ranked(self, scores: Scores) -> tuple[Positions, Positions]:
        """Return the distinct rows, best score first, and apart from them their copies."""
        return self._separate_copies(ranking(self.pool.pooling.scores(scores), self.rng))

    def by_score(self, scores: Tensor, choose: Choose | None = None) -> Batch:
        """Return the best-scored rows, or those that ``choose`` takes from their ranking."""
        values = self.pool.pooling.scores(scores.cpu().numpy())
        ranked = ranking(values, self.rng)
        picked = np.zeros(len(values), dtype=bool)
        picked[self._choose_distinct(ranked, choose or (lambda rows: rows[: self.size]))] = True
        positions = ranked[picked[ranked]]
        return positions, values[positions]

    def in_pick_order(self, choose: Choose) -> Batch:
        """Return what ``choose`` takes from the shuffled rows, for a strategy with no score."""
        return with_rank_scores(self._choose_distinct(self.rng.permutation(len(self.pool)), choose))

    def with_copies(self, parts: list[Batch], copies: Positions) -> Batch:
        """Join the parts of a batch, best score first, and fill it with copies, which score 0."""
        n_missing = self.size - sum(len(positions) for positions, _ in parts)
        filler = copies[:n_missing], np.zeros(n_missing)
        positions, scores = map(np.concatenate, zip(*parts, filler, strict=True))
        order = np.argsort(-scores, kind="stable")
        return positions[order], scores[order]

    def near_centres(self, vectors: Tensor) -> Batch:
        """Return the rows nearest the k-means centres of the whole pool's vectors."""
        return self.in_pick_order(
            lambda rows: nearest_to_centres(rows, vectors.__getitem__, self.size, self.rng)
        )

    @cached_property
    def _keys(self) -> Keys:
        return self.pool.keys()

    def _separate_copies(self, ranked: Positions) -> tuple[Positions, Positions]:
        is_copy = pd.Index(self._keys[ranked]).duplicated()
        return ranked[~is_copy], ranked[is_copy]

    def _choose_distinct(self, ranked: Positions, choose: Choose) -> Positions:
        distinct, copies = self._separate_copies(ranked)
        picks = choose(distinct)
        return np.concatenate([picks, copies[: self.size - len(picks)]])


def with_rank_scores(positions: Positions) -> Batch:
    """Give picks that have no score the scores n, n - 1, ..., 1."""
    return positions, np.arange(len(positions), 0, -1, dtype=np.float64)
