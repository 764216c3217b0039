"""BEMPS for a model that offers a posterior. ``scoring.posterior`` has the formulas."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from modal_bemps.adapters.pool import Pool
from modal_bemps.inputs.rows import Positions, Rows, count, take
from modal_bemps.posterior.model import Points, Posterior
from modal_bemps.scoring import rules
from modal_bemps.scoring.posterior import Trace, brier_trace, greedy_picks, log_trace, total_gains
from modal_bemps.strategies.query import Batch, Query

TRACES: dict[rules.Rule, Trace] = {rules.brier_gain: brier_trace, rules.log_gain: log_trace}
"""The rules that have a closed form."""
SHARPNESS = 2.0
"""The logits are multiplied by this, so that only near-ties count as uncertain."""
N_ESTIMATION = 800
"""They are drawn from the pool's most uncertain third, since the other rows gain little."""
LARGE_POOL, N_SHORTLISTED = 5000, 1500
"""Of a large pool, only a shortlist from that third is scored."""
N_CANDIDATES, MAX_PICKS = 600, 150
"""A larger batch is picked in parts, each from its own candidates, to bound the memory."""


@dataclass(frozen=True)
class ClosedForm:
    """The expected gain of pool rows at fixed estimation rows."""

    posterior: Posterior
    X: Rows
    scored: Positions
    estimation: Points
    own_rows: Positions
    """Each estimation row's position in the pool, or -1."""
    share: float
    """The share of all rows that each estimation row stands for."""
    trace: Trace
    device: torch.device

    @classmethod
    def of(
        cls, query: Query, trace: Trace, given: Pool | None, size: int | None, device: torch.device
    ) -> Self:
        """Choose the rows. With ``given`` or ``size``, sample uniformly and score every row."""
        (posterior, X), (_, source) = _posterior(query.pool), _posterior(given or query.pool)
        scored, eligible = np.arange(count(X)), np.arange(count(source))
        if given is None and size is None:
            is_large = count(X) > max(LARGE_POOL, 30 * query.size)
            ranked = query.ranked(_uncertainty(posterior, X, roughly=is_large))[0]
            eligible = ranked[: max(N_ESTIMATION, len(ranked) // 3)]
            if is_large:
                scored = np.sort(_thinned(eligible, max(N_SHORTLISTED, 10 * query.size)))
        n_rows = min(len(eligible), size or N_ESTIMATION)
        rows = np.sort(query.rng.choice(eligible, n_rows, replace=False))
        own_rows = rows if given is None else np.full(n_rows, -1)
        share = len(eligible) / count(source) / n_rows
        estimation = posterior.at(take(source, rows))
        return cls(posterior, X, scored, estimation, own_rows, share, trace, device)

    def batch(self, query: Query, top_fraction: float, diversify: bool) -> Batch:
        """Return the best rows, or the greedy picks among the best ``top_fraction``."""
        scores = self._scores()
        if query.size == 1 or not diversify:
            return query.by_score(scores)

        def diverse(ranked: Positions) -> Positions:
            size = min(query.size, len(ranked))
            kept = ranked[: max(size, min(int(top_fraction * len(ranked)), len(self.scored)))]
            n_parts = math.ceil(size / MAX_PICKS)
            parts = [(kept[at::n_parts], len(range(at, size, n_parts))) for at in range(n_parts)]
            return np.concatenate([self._greedy(*part) for part in parts])

        return query.by_score(scores, diverse)

    def _scores(self) -> Tensor:
        totals, start = torch.zeros(count(self.X), dtype=torch.float64), 0
        X = self.X if len(self.scored) == count(self.X) else take(self.X, self.scored)
        for points in self.posterior.in_blocks(X, "Scoring"):
            rows = self.scored[start : (start := start + len(points.features))]
            covariance, traces = self._pairs(points, rows)
            label_variance = points.variance.to(self.device) + self.posterior.noise
            totals[rows] = total_gains(covariance, label_variance, traces).cpu().double()
        return totals * self.posterior.temperature**2 * self.share

    def _greedy(self, ranked: Positions, size: int) -> Positions:
        rows = _thinned(ranked, N_CANDIDATES)
        points = self.posterior.at(take(self.X, rows))
        covariance, traces = self._pairs(points, rows)
        among = points.covariance(points).to(self.device)
        return rows[greedy_picks(covariance, among, self.posterior.noise, traces, size)]

    def _pairs(self, points: Points, rows: Positions) -> tuple[Tensor, Tensor]:
        """Return the covariances and the traces, [n, j]."""
        p, r = (_sharpened(each.logits).to(self.device) for each in (points, self.estimation))
        # A row's gain at itself says nothing of new rows, and would favour the sampled ones.
        is_own = torch.from_numpy(rows[:, None] == self.own_rows).to(self.device)
        traces = self.trace(p, r).masked_fill_(is_own, 0)
        return points.covariance(self.estimation).to(self.device), traces


def _sharpened(logits: Tensor) -> Tensor:
    # The floor keeps the probabilities' cubes clear of denormal numbers, which are slow.
    return (SHARPNESS * logits).softmax(1).clamp_(min=1e-9)


def _uncertainty(posterior: Posterior, X: Rows, *, roughly: bool) -> np.ndarray:
    """Return ``tr S``, which scales both what a row's label teaches and what the row can gain."""
    blocks = (posterior.without_kernel() if roughly else posterior).in_blocks(X, "Predicting")
    probabilities = (_sharpened(points.logits).double() for points in blocks)
    return torch.cat([(p * (1 - p)).sum(1).cpu() for p in probabilities]).numpy()


def _thinned(ranked: Positions, size: int) -> Positions:
    """Return the first rows and ever fewer of the next, since the first may all be alike."""
    if len(ranked) <= size:
        return ranked
    skipped = np.geomspace(1, len(ranked) - size + 1, size).astype(int) - 1
    return ranked[np.arange(size) + skipped]


def _posterior(pool: Pool) -> tuple[Posterior, Rows]:
    assert pool.posterior is not None
    return pool.posterior
