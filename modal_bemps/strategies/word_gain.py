"""BEMPS for a tagger that offers a posterior: words are scored, and sentences are picked.

Most words are plainly outside every entity, and neither teach nor learn. So only the most uncertain
ones are scored, for their gain at each other. ``scoring.posterior`` has the formulas. A word's gain
is that of a class times its own variance, so that it fades once a word like it is in the batch.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from modal_bemps.adapters.pool import Pool
from modal_bemps.fewshot.posterior import Points
from modal_bemps.fewshot.tags import TaggerState
from modal_bemps.rows.containers import Positions
from modal_bemps.scoring import posterior as gains
from modal_bemps.scoring import rules
from modal_bemps.scoring.similarity import brier_uncertainty
from modal_bemps.scoring.votes import row_scores
from modal_bemps.strategies.closed_form import (
    LEAST_PROBABILITY,
    MAX_PICKS,
    SHARPNESS,
    TRACE_OF_RULE,
)
from modal_bemps.strategies.query import Batch, Query, deal_into_parts

N_WORDS = 2000


class _Words(NamedTuple):
    """Some words of a pool."""

    sentences: Positions
    """Each one's position in the pool."""
    points: Points
    probabilities: Tensor


class _Tagged:
    """A pool, with the tagger's probabilities at its words."""

    def __init__(self, pool: Pool) -> None:
        assert pool.posterior is not None
        self.state: TaggerState
        self.state, self._sentences = pool.posterior
        self.pooling = pool.pooling
        marginals = self.state.lattice(self._sentences).marginals()
        self._probabilities = marginals.float().clamp(min=LEAST_PROBABILITY)
        self.uncertainty = row_scores(brier_uncertainty, marginals[:, None]).numpy()

    def most_uncertain(self, size: int, rows: Positions | None = None) -> _Words:
        """Return so many words of these sentences, or of all."""
        rows = np.arange(len(self._sentences)) if rows is None else np.sort(rows)
        words, owners = self.pooling.items(rows)
        kept = np.sort(np.argsort(-self.uncertainty[words], kind="stable")[:size])
        points = self.state.at(self._sentences, words[kept])
        return _Words(rows[owners[kept]], points, self._probabilities[words[kept]])


@dataclass(frozen=True)
class WordGain:
    """The expected gain of a pool's sentences at fixed estimation words."""

    pool: _Tagged
    estimation: _Words
    estimates_on_pool: bool
    scale: float
    """From a sum over the estimation words to the mean gain at all words."""
    rule: rules.Rule
    device: torch.device

    @classmethod
    def of(
        cls,
        pool: Pool,
        rule: rules.Rule,
        estimation_pool: Pool | None,
        n_estimation: int | None,
        device: torch.device,
    ) -> Self:
        """Choose the estimation words."""
        tagged = _Tagged(pool)
        source = tagged if estimation_pool is None else _Tagged(estimation_pool)
        estimation = source.most_uncertain(n_estimation or N_WORDS)
        scale = tagged.state.posterior.temperature**2 / source.pooling.n_items
        return cls(tagged, estimation, source is tagged, scale, rule, device)

    def batch(self, query: Query, diversify: bool) -> Batch:
        """Return the best sentences, each after the earlier picks are labelled if ``diversify``."""
        ranked, copies = query.ranked(self.pool.uncertainty)
        parts = deal_into_parts(ranked, min(query.size, len(ranked)), MAX_PICKS)
        return query.with_copies([self._pick(*part, diversify) for part in parts], copies)

    def _pick(self, rows: Positions, size: int, diversify: bool) -> Batch:
        words = self.pool.most_uncertain(N_WORDS, rows)
        covariance = words.points.covariance(self.estimation.points).to(self.device)
        traces = self._traces(words)
        noise = self.pool.state.posterior.noise
        groups = torch.from_numpy(pd.Index(rows).get_indexer(words.sentences))
        costs = torch.from_numpy(self.pool.pooling.costs(rows))
        if diversify:
            among = words.points.covariance(words.points).to(self.device)
            picks, scores = gains.greedy_group_picks(
                covariance, among, noise, traces, groups, costs, size
            )
            return rows[picks], self.scale * np.array(scores)
        label_variance = words.points.variance.to(self.device) + noise
        totals = gains.total_gains(covariance, label_variance, traces, power=1)
        best = gains.group_scores(totals, groups, costs).sort(descending=True, stable=True)
        return rows[best.indices[:size].numpy()], self.scale * best.values[:size].numpy()

    def _traces(self, words: _Words) -> Tensor:
        p = words.probabilities.to(self.device)
        r = self.estimation.probabilities.to(self.device)
        r = (SHARPNESS * r.log()).softmax(1).clamp(min=LEAST_PROBABILITY)
        traces = TRACE_OF_RULE[self.rule](p, r)
        if not self.estimates_on_pool:
            return traces
        # A sentence's gain at its own words says nothing of new sentences.
        is_own = torch.from_numpy(words.sentences[:, None] == self.estimation.sentences)
        return traces.masked_fill_(is_own.to(self.device), 0)
