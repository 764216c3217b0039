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
N_SAMPLED, N_KEPT = 2400, 800
"""By default, the gain is summed over a sample's most uncertain rows. The others add little."""
N_CANDIDATES, MAX_PICKS = 600, 150
"""A larger batch is picked in parts, each from its own candidates, to bound the memory."""
SHARPNESS = 2.0
"""The logits are multiplied by this, so that only near-ties count as uncertain."""


@dataclass(frozen=True)
class ClosedForm:
    """The expected gain of pool rows at fixed estimation rows."""

    posterior: Posterior
    X: Rows
    trace: Trace
    estimation: Points
    own_rows: Positions
    """Each estimation row's position in the pool, or -1."""
    n_sampled: int
    device: torch.device

    @classmethod
    def of(
        cls, query: Query, trace: Trace, given: Pool | None, size: int | None, device: torch.device
    ) -> Self:
        """Sample ``size`` estimation rows, from the pool unless others are ``given``."""
        (posterior, X), (_, source) = _posterior(query.pool), _posterior(given or query.pool)
        n_sampled = min(count(source), size or N_SAMPLED)
        rows = np.sort(query.rng.choice(count(source), n_sampled, replace=False))
        points = posterior.at(take(source, rows))
        if size is None:
            kept = sharpened(points).square().sum(1).argsort(stable=True)[:N_KEPT].cpu().numpy()
            points, rows = Points(posterior, points.features[kept]), rows[kept]
        own_rows = np.full(len(rows), -1) if given else rows
        return cls(posterior, X, trace, points, own_rows, n_sampled, device)

    def batch(self, query: Query, top_fraction: float, diversify: bool) -> Batch:
        """Return the best rows, or the greedy picks among the best ``top_fraction``."""
        scores = self._scores()
        if query.size == 1 or not diversify:
            return query.by_score(scores)

        def diverse(ranked: Positions) -> Positions:
            size = min(query.size, len(ranked))
            kept = ranked[: max(size, int(top_fraction * len(ranked)))]
            n_parts = math.ceil(size / MAX_PICKS)
            parts = [(kept[at::n_parts], len(range(at, size, n_parts))) for at in range(n_parts)]
            return np.concatenate([self._greedy(*part) for part in parts])

        return query.by_score(scores, diverse)

    def _scores(self) -> Tensor:
        totals, start = [], 0
        for points in self.posterior.in_blocks(self.X, "Scoring"):
            rows = np.arange(start, start := start + len(points.features))
            covariance, traces = self._pairs(points, rows)
            label_variance = points.variance.to(self.device) + self.posterior.noise
            totals.append(total_gains(covariance, label_variance, traces))
        return torch.cat(totals).double() * self.posterior.temperature**2 / self.n_sampled

    def _greedy(self, ranked: Positions, size: int) -> Positions:
        if (
            len(ranked) > N_CANDIDATES
        ):  # The best rows, and ever fewer of the next: all may be alike.
            skipped = np.geomspace(1, len(ranked) - N_CANDIDATES + 1, N_CANDIDATES).astype(int) - 1
            ranked = ranked[np.arange(N_CANDIDATES) + skipped]
        points = self.posterior.at(take(self.X, ranked))
        covariance, traces = self._pairs(points, ranked)
        among = points.covariance(points).to(self.device)
        return ranked[greedy_picks(covariance, among, self.posterior.noise, traces, size)]

    def _pairs(self, points: Points, rows: Positions) -> tuple[Tensor, Tensor]:
        """Return the covariances and the traces, [n, j]."""
        p, r = (sharpened(each).to(self.device) for each in (points, self.estimation))
        # A row's gain at itself says nothing of new rows, and would favour the sampled ones.
        is_own = torch.from_numpy(rows[:, None] == self.own_rows).to(self.device)
        traces = self.trace(p, r).masked_fill_(is_own, 0)
        return points.covariance(self.estimation).to(self.device), traces


def sharpened(points: Points) -> Tensor:
    """Return the probabilities that the gain is computed under, [n, c]."""
    # The floor keeps their cubes clear of denormal numbers, which are slow.
    return (SHARPNESS * points.logits).softmax(1).clamp_(min=1e-9)


def _posterior(pool: Pool) -> tuple[Posterior, Rows]:
    assert pool.posterior is not None
    return pool.posterior
