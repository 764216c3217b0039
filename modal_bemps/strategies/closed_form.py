"""BEMPS for a model that offers a posterior. ``scoring.posterior`` has the formulas."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from modal_bemps.adapters.libraries import ExactProcess
from modal_bemps.adapters.pool import Pool
from modal_bemps.fewshot.posterior import Points, Posterior
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.rows.containers import Positions, Rows, count, take
from modal_bemps.scoring import posterior as gains
from modal_bemps.scoring import rules
from modal_bemps.scoring.posterior import Trace, greedy_picks, total_gains
from modal_bemps.scoring.selection import Scores
from modal_bemps.strategies.query import Batch, Query, deal_into_parts

TRACE_OF_RULE: dict[rules.Rule, Trace] = {
    rules.brier_gain: gains.brier_trace,
    rules.log_gain: gains.log_trace,
}
"""The rules that have a closed form, with their traces for one class per item."""

SHARPNESS = 2.0
"""Estimation rows' logits are multiplied by this, so that only near-ties count as uncertain."""
LABEL_SHARPNESS = 0.5
"""With several labels they are softened instead, so that a rare label that may apply counts too."""
N_ESTIMATION = 800
"""They are drawn from the pool's most uncertain third, since the other rows gain little."""
LARGE_POOL = 5000
N_SHORTLISTED = 1500
"""Of a large pool, only a shortlist from that third is scored."""
N_CANDIDATES = 600
MAX_PICKS = 150
"""A larger batch is picked in parts, each from its own candidates, to bound the memory."""

LEAST_PROBABILITY = 1e-9
"""The cubes of smaller ones would be denormal numbers, which are slow."""


@dataclass(frozen=True)
class ClosedForm:
    """The expected gain of pool rows at fixed estimation rows."""

    posterior: Posterior | ExactProcess
    X: Rows
    scored: Positions
    estimation: Any
    """The posterior at the estimation rows."""
    estimation_positions: Positions
    """Each estimation row's position in the pool, or -1."""
    share: float
    """The share of all rows that each estimation row stands for."""
    rule: rules.Rule
    formula: "_ClassFormula | _NumberFormula"
    device: torch.device

    @classmethod
    def of(
        cls,
        query: Query,
        rule: rules.Rule,
        estimation_pool: Pool | None,
        n_estimation: int | None,
        device: torch.device,
    ) -> Self:
        """Choose the estimation rows, and the rows to score.

        With ``estimation_pool`` or ``n_estimation``, sample uniformly and score every row.
        """
        posterior, X = _posterior_and_rows(query.pool)
        _, X_estimation = _posterior_and_rows(estimation_pool or query.pool)
        label_kind = query.pool.model.label_kind
        formula = _FORMULAS[label_kind.name](label_kind)

        scored = np.arange(count(X))
        eligible = np.arange(count(X_estimation))
        is_default = estimation_pool is None and n_estimation is None
        if is_default and isinstance(formula, _ClassFormula):
            is_large = count(X) > max(LARGE_POOL, 30 * query.size)
            rough = posterior.without_kernel() if is_large else posterior
            ranked, _ = query.ranked(formula.uncertainty(rough, X))
            eligible = ranked[: max(N_ESTIMATION, len(ranked) // 3)]
            if is_large:
                scored = np.sort(_thinned(eligible, max(N_SHORTLISTED, 10 * query.size)))

        n_rows = min(len(eligible), n_estimation or N_ESTIMATION)
        rows = np.sort(query.rng.choice(eligible, n_rows, replace=False))
        estimation = posterior.at(take(X_estimation, rows))
        skips_own_gain = estimation_pool is None and isinstance(posterior, Posterior)
        positions = rows if skips_own_gain else np.full(n_rows, -1)
        share = len(eligible) / count(X_estimation) / n_rows
        return cls(posterior, X, scored, estimation, positions, share, rule, formula, device)

    def batch(self, query: Query, top_fraction: float, diversify: bool) -> Batch:
        """Return the best rows, or the greedy picks among the best ``top_fraction``."""
        scores = self._scores()
        if query.size == 1 or not diversify:
            return query.by_score(scores)

        def select(ranked: Positions) -> Positions:
            size = min(query.size, len(ranked))
            n_top = min(int(top_fraction * len(ranked)), len(self.scored))
            parts = deal_into_parts(ranked[: max(size, n_top)], size, MAX_PICKS)
            return np.concatenate([self._greedy(rows, n_picks) for rows, n_picks in parts])

        return query.by_score(scores, select)

    def _scores(self) -> Tensor:
        """Return each row's gain, and 0 for the rows that are not scored."""
        totals = torch.zeros(count(self.X), dtype=torch.float64)
        X = self.X if len(self.scored) == count(self.X) else take(self.X, self.scored)
        blocks: Iterator[Any] = self.posterior.in_blocks(X, "Scoring")
        start = 0
        for points in blocks:
            label_variance = points.variance.to(self.device) + self.posterior.noise
            rows = self.scored[start : start + len(label_variance)]
            covariance, traces = self._pairs(points, rows)
            block_totals = total_gains(covariance, label_variance, traces, self.formula.power)
            totals[rows] = block_totals.cpu().double()
            start += len(rows)
        return totals * self.posterior.temperature**2 * self.share

    def _greedy(self, ranked: Positions, size: int) -> Positions:
        rows = _thinned(ranked, N_CANDIDATES)
        points: Any = self.posterior.at(take(self.X, rows))
        covariance, traces = self._pairs(points, rows)
        among = points.covariance(points).to(self.device)
        noise = self.posterior.noise
        picks = greedy_picks(covariance, among, noise, traces, size, self.formula.power)
        return rows[picks]

    def _pairs(self, points: Points, rows: Positions) -> tuple[Tensor, Tensor]:
        """Return the covariances and the traces of these rows with the estimation rows, [n, j]."""
        covariance = points.covariance(self.estimation).to(self.device)
        traces = self.formula.traces(self.rule, points, self.estimation, covariance)
        # A row's gain at itself says nothing of new rows, and would favour the sampled ones.
        is_itself = torch.from_numpy(rows[:, None] == self.estimation_positions).to(self.device)
        return covariance, traces.masked_fill_(is_itself, 0)


@dataclass
class _ClassFormula:
    """The parts of the gain that depend on the kind of label, for one class per row."""

    label_kind: LabelKind

    power = 2
    """Of the label's variance, in the gain's denominator."""
    trace_of_rule: ClassVar[dict[rules.Rule, Trace]] = TRACE_OF_RULE

    def traces(
        self, rule: rules.Rule, points: Points, estimation: Points, covariance: Tensor
    ) -> Tensor:
        """Return the traces, in the covariance's shape and on its device."""
        p = self._probabilities(points.outputs, sharpness=1).to(covariance.device)
        r = self._probabilities(estimation.outputs, SHARPNESS).to(covariance.device)
        return self.trace_of_rule[rule](p, r)

    def uncertainty(self, posterior: Posterior, X: Rows) -> Scores:
        """Return ``tr S``, which scales both what a row's label teaches and what it can gain."""
        parts = []
        for points in posterior.in_blocks(X, "Predicting"):
            p = self._probabilities(points.outputs, SHARPNESS).double()
            parts.append((p * (1 - p)).sum(1).cpu())
        return torch.cat(parts).numpy()

    def _probabilities(self, logits: Tensor, sharpness: float) -> Tensor:
        return (sharpness * logits).softmax(1).clamp_(min=LEAST_PROBABILITY)


class _MultiLabelFormula(_ClassFormula):
    """For several labels per row. A near-tie is one with the threshold."""

    label_kind: MultiLabel

    trace_of_rule: ClassVar[dict[rules.Rule, Trace]] = {
        rules.brier_gain: gains.label_brier_trace,
        rules.log_gain: gains.label_log_trace,
    }

    def _probabilities(self, logits: Tensor, sharpness: float) -> Tensor:
        """Soften all rows alike, whatever the ``sharpness`` for classes."""
        threshold = self.label_kind.threshold
        border = math.log(threshold / (1 - threshold))
        softened = LABEL_SHARPNESS * (logits - border)
        return softened.sigmoid().clamp_(min=LEAST_PROBABILITY)


@dataclass
class _NumberFormula:
    """For a number per row, where the gain depends on the covariance alone."""

    label_kind: LabelKind

    power = 1

    def traces(
        self, rule: rules.Rule, points: Points, estimation: Points, covariance: Tensor
    ) -> Tensor:
        return torch.ones_like(covariance)


_FORMULAS: dict[str, type[_ClassFormula | _NumberFormula]] = {
    "class": _ClassFormula,
    "multi_label": _MultiLabelFormula,
    "number": _NumberFormula,
}
"""By kind of label."""


def _thinned(ranked: Positions, size: int) -> Positions:
    """Return the first rows and ever fewer of the next, since the first may all be alike."""
    if len(ranked) <= size:
        return ranked
    skipped = np.geomspace(1, len(ranked) - size + 1, size).astype(int) - 1
    return ranked[np.arange(size) + skipped]


def _posterior_and_rows(pool: Pool) -> tuple[Any, Rows]:
    assert pool.posterior is not None
    return pool.posterior
