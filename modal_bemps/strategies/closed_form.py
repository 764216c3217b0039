"""BEMPS for a model that offers a posterior. ``scoring.posterior`` has the formulas."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from modal_bemps.adapters.pool import Pool
from modal_bemps.adapters.regressors import ExactProcess
from modal_bemps.fewshot.posterior import Points, Posterior
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.rows.containers import Positions, Rows, count, take
from modal_bemps.scoring import posterior as gains
from modal_bemps.scoring import rules
from modal_bemps.scoring.posterior import Trace, greedy_picks, total_gains
from modal_bemps.strategies.query import Batch, Query

TRACES: dict[rules.Rule, dict[str, Trace]] = {
    rules.brier_gain: {"class": gains.brier_trace, "multi_label": gains.label_brier_trace},
    rules.log_gain: {"class": gains.log_trace, "multi_label": gains.label_log_trace},
}
"""The rules that have a closed form."""
SHARPNESS, LABEL_SHARPNESS = 2.0, 0.5
"""Estimation rows' logits are multiplied by this, so that only near-ties count as uncertain.

With several labels they are softened instead, so that a rare label that may apply counts too.
"""
N_ESTIMATION = 800
"""They are drawn from the pool's most uncertain third, since the other rows gain little."""
LARGE_POOL, N_SHORTLISTED = 5000, 1500
"""Of a large pool, only a shortlist from that third is scored."""
N_CANDIDATES, MAX_PICKS = 600, 150
"""A larger batch is picked in parts, each from its own candidates, to bound the memory."""


@dataclass(frozen=True)
class ClosedForm:
    """The expected gain of pool rows at fixed estimation rows."""

    posterior: Posterior | ExactProcess
    X: Rows
    scored: Positions
    estimation: Any
    own_rows: Positions
    """Each estimation row's position in the pool, or -1."""
    share: float
    """The share of all rows that each estimation row stands for."""
    rule: rules.Rule
    label_kind: LabelKind
    device: torch.device

    @classmethod
    def of(
        cls,
        query: Query,
        rule: rules.Rule,
        given: Pool | None,
        size: int | None,
        device: torch.device,
    ) -> Self:
        """Choose the rows. With ``given`` or ``size``, sample uniformly and score every row."""
        (posterior, X), (_, source) = _posterior(query.pool), _posterior(given or query.pool)
        scored, eligible = np.arange(count(X)), np.arange(count(source))
        label_kind = query.pool.model.label_kind
        if given is None and size is None and label_kind.name != "number":
            is_large = count(X) > max(LARGE_POOL, 30 * query.size)
            ranked = query.ranked(_uncertainty(posterior, X, label_kind, roughly=is_large))[0]
            eligible = ranked[: max(N_ESTIMATION, len(ranked) // 3)]
            if is_large:
                scored = np.sort(_thinned(eligible, max(N_SHORTLISTED, 10 * query.size)))
        n_rows = min(len(eligible), size or N_ESTIMATION)
        rows = np.sort(query.rng.choice(eligible, n_rows, replace=False))
        own_rows = (
            rows if given is None and isinstance(posterior, Posterior) else np.full(n_rows, -1)
        )
        share = len(eligible) / count(source) / n_rows
        estimation = posterior.at(take(source, rows))
        return cls(posterior, X, scored, estimation, own_rows, share, rule, label_kind, device)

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
        blocks: Iterator[Any] = self.posterior.in_blocks(X, "Scoring")
        for points in blocks:
            label_variance = points.variance.to(self.device) + self.posterior.noise
            rows = self.scored[start : (start := start + len(label_variance))]
            covariance, traces = self._pairs(points, rows)
            totals[rows] = (
                total_gains(covariance, label_variance, traces, self._power).cpu().double()
            )
        return totals * self.posterior.temperature**2 * self.share

    def _greedy(self, ranked: Positions, size: int) -> Positions:
        rows = _thinned(ranked, N_CANDIDATES)
        points: Any = self.posterior.at(take(self.X, rows))
        covariance, traces = self._pairs(points, rows)
        among = points.covariance(points).to(self.device)
        picks = greedy_picks(covariance, among, self.posterior.noise, traces, size, self._power)
        return rows[picks]

    @property
    def _power(self) -> int:
        return 1 if self.label_kind.is_numeric else 2

    def _pairs(self, points: Points, rows: Positions) -> tuple[Tensor, Tensor]:
        """Return the covariances and the traces, [n, j]."""
        covariance = points.covariance(self.estimation).to(self.device)
        if self.label_kind.is_numeric:
            traces = torch.ones_like(covariance)
        else:
            both = (
                _sharpened(points.outputs, self.label_kind, sharpness=1),
                _sharpened(self.estimation.outputs, self.label_kind),
            )
            traces = TRACES[self.rule][self.label_kind.name](*(p.to(self.device) for p in both))
        # A row's gain at itself says nothing of new rows, and would favour the sampled ones.
        is_own = torch.from_numpy(rows[:, None] == self.own_rows).to(self.device)
        return covariance, traces.masked_fill_(is_own, 0)


def _sharpened(logits: Tensor, label_kind: LabelKind, sharpness: float = SHARPNESS) -> Tensor:
    if isinstance(label_kind, MultiLabel):  # There, a near-tie is one with the threshold.
        border = math.log(label_kind.threshold / (1 - label_kind.threshold))
        probabilities = (LABEL_SHARPNESS * (logits - border)).sigmoid()
    else:
        probabilities = (sharpness * logits).softmax(1)
    return probabilities.clamp_(min=1e-9)  # Their cubes would be denormal numbers, which are slow.


def _uncertainty(
    posterior: Posterior, X: Rows, label_kind: LabelKind, *, roughly: bool
) -> np.ndarray:
    """Return ``tr S``, which scales both what a row's label teaches and what the row can gain."""
    blocks = (posterior.without_kernel() if roughly else posterior).in_blocks(X, "Predicting")
    probabilities = (_sharpened(points.outputs, label_kind).double() for points in blocks)
    return torch.cat([(p * (1 - p)).sum(1).cpu() for p in probabilities]).numpy()


def _thinned(ranked: Positions, size: int) -> Positions:
    """Return the first rows and ever fewer of the next, since the first may all be alike."""
    if len(ranked) <= size:
        return ranked
    skipped = np.geomspace(1, len(ranked) - size + 1, size).astype(int) - 1
    return ranked[np.arange(size) + skipped]


def _posterior(pool: Pool) -> tuple[Any, Rows]:
    assert pool.posterior is not None
    return pool.posterior
