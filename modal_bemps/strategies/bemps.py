"""Strategies that score a row by its label's expected effect on other rows' predictions.

Tan, Du and Buntine, "Diversity Enhanced Active Learning with Strictly Proper Scoring Rules",
NeurIPS 2021.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modal_bemps.adapters.pool import Pool
from modal_bemps.rows.containers import Positions, Rows, as_rows, count
from modal_bemps.rows.sampling import random_sample
from modal_bemps.runtime.arguments import check_count, check_positive
from modal_bemps.runtime.devices import Device, has_free_memory, resolve_device
from modal_bemps.runtime.loops import BLOCK, blocks
from modal_bemps.runtime.seeds import Seed
from modal_bemps.scoring import rules
from modal_bemps.scoring.gain import (
    gain_scores,
    gain_vectors,
    needs_shortlist,
    resolve_rule,
    shortlist_scores,
    shortlist_size,
)
from modal_bemps.scoring.selection import Vectors, nearest_to_centres
from modal_bemps.scoring.squared_error import number_scores, number_vectors
from modal_bemps.strategies.closed_form import TRACE_OF_RULE, ClosedForm
from modal_bemps.strategies.query import Batch, Picks, Query, run
from modal_bemps.strategies.word_gain import WordGain

N_ESTIMATION = 800
"""The default size of a sampled estimation pool, and so the length of a gain vector."""

_STRATEGY_OF_RULE: dict[rules.Rule, str] = {
    rules.brier_gain: "coremse",
    rules.log_gain: "corelog",
    rules.mocu_gain: "mocu",
    rules.weighted_mocu_gain: "wmocu",
}


def bemps_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    rule: str | rules.Convex = "mse",
    random_state: Seed = None,
    return_scores: bool = False,
    top_fraction: float = 0.5,
    diversify: bool = True,
    n_estimation: int | None = None,
    X_estimation: Rows | None = None,
    device: Device = "auto",
    exact: bool = False,
) -> Picks:
    """Pick the rows whose labels promise the largest gain in a proper score.

    One row is the best-scored. A batch is the rows nearest the k-means centres of the best
    rows' gain vectors, which say where in the estimation pool each label would help.

    With a few-shot model, "mse" and "log" have a closed form, and a batch is picked row by
    row, each with the largest gain once the earlier picks are labelled.

    Parameters
    ----------
    learner : modAL learner or committee, or an estimator
    X : rows
        The unlabelled pool.
    n_instances : int
    rule : "mse", "log" or callable
        As in ``expected_gain``.
    random_state : int, optional
        By default the committee's ``random_state`` seeds the strategy.
    return_scores : bool
    top_fraction : float
        The share of the pool, by score, that a batch is chosen from.
    diversify : bool
        False takes the plain top rows.
    n_estimation : int, optional
        How many estimation rows, or words, to sample. By default all for "mse", else 800;
        under the closed form, 800 of the most uncertain third.
    X_estimation : rows, optional
        The rows whose predictions matter, by default the pool.
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where to score. "auto" is a neural committee's device, or else a GPU if there is one.
    exact : bool
        Score every row exactly under "log", however long that takes. By default, with many rows
        and classes, its second-order form finds a shortlist and the clusters.

    Returns
    -------
    positions : array of int
        Distinct positions in ``X``, best score first.
    scores : array of float
        With ``return_scores=True``, and always for a stock modAL 0.4.2.1 learner.
    """
    bemps = _Bemps(
        resolve_rule(rule), top_fraction, diversify, n_estimation, X_estimation, device, exact
    )
    return run(bemps.name, bemps.choose, learner, X, n_instances, random_state, return_scores)


def bemps_coremse(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
    top_fraction: float = 0.5,
    diversify: bool = True,
    n_estimation: int | None = None,
    X_estimation: Rows | None = None,
    device: Device = "auto",
) -> Picks:
    """BEMPS with the Brier score, ``G(p) = sum_c p_c^2 - 1``. See ``bemps_sampling``.

    The score has a closed form, so the whole pool is its estimation pool at no extra cost.
    For a regressor it is the expected fall in squared error.
    """
    bemps = _Bemps(rules.brier_gain, top_fraction, diversify, n_estimation, X_estimation, device)
    return run(bemps.name, bemps.choose, learner, X, n_instances, random_state, return_scores)


def bemps_corelog(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
    top_fraction: float = 0.5,
    diversify: bool = True,
    n_estimation: int | None = None,
    X_estimation: Rows | None = None,
    device: Device = "auto",
    exact: bool = False,
) -> Picks:
    """BEMPS with the log score, ``G(p) = -H(p)``. See ``bemps_sampling``.

    The score is the same quantity as EPIG (Bickford Smith et al. 2023).
    """
    bemps = _Bemps(
        rules.log_gain, top_fraction, diversify, n_estimation, X_estimation, device, exact
    )
    return run(bemps.name, bemps.choose, learner, X, n_instances, random_state, return_scores)


def mocu_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
    top_fraction: float = 0.5,
    diversify: bool = True,
    n_estimation: int | None = None,
    X_estimation: Rows | None = None,
    device: Device = "auto",
) -> Picks:
    """MOCU, or expected loss reduction: ``G(p) = max_c p_c``. See ``bemps_sampling``.

    G is not strictly convex, so a label that would change no prediction scores exactly 0.
    Roy and McCallum 2001; Zhao et al. 2021.
    """
    bemps = _Bemps(rules.mocu_gain, top_fraction, diversify, n_estimation, X_estimation, device)
    return run(bemps.name, bemps.choose, learner, X, n_instances, random_state, return_scores)


def wmocu_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
    top_fraction: float = 0.5,
    diversify: bool = True,
    n_estimation: int | None = None,
    X_estimation: Rows | None = None,
    device: Device = "auto",
) -> Picks:
    """Weighted MOCU (Zhao et al. 2021), which smooths MOCU's ties. See ``bemps_sampling``.

    With more than two classes a score can be negative.
    """
    bemps = _Bemps(
        rules.weighted_mocu_gain, top_fraction, diversify, n_estimation, X_estimation, device
    )
    return run(bemps.name, bemps.choose, learner, X, n_instances, random_state, return_scores)


@dataclass(frozen=True)
class _Bemps:
    """The paper's Algorithms 2 and 3, for any rule.

    P holds the votes on the pool, and R those on the estimation pool.
    """

    rule: rules.Rule
    top_fraction: float
    diversify: bool
    n_estimation: int | None
    X_estimation: Rows | None
    device: Device
    exact: bool = False

    def __post_init__(self) -> None:
        check_positive("top_fraction", self.top_fraction, maximum=1)
        for name, value in {"diversify": self.diversify, "exact": self.exact}.items():
            if not isinstance(value, bool | np.bool_):
                raise ValueError(f"{name} must be True or False, got {value!r}.")
        if self.n_estimation is not None:
            check_count("n_estimation", self.n_estimation)
        if self.X_estimation is not None and not count(as_rows(self.X_estimation, "X_estimation")):
            raise ValueError("X_estimation is empty. Pass None to estimate on the pool.")
        resolve_device(self.device)

    @property
    def name(self) -> str:
        """The row in the table of strategies."""
        return _STRATEGY_OF_RULE.get(self.rule, "own rule")

    def choose(self, query: Query) -> Batch:
        """Pick by the closed form where the model and the rule have one, or else from votes."""
        pool = query.pool
        device = self._device_for(pool)
        if self.rule in TRACE_OF_RULE and pool.posterior:
            estimation_pool = self._estimation_pool(pool)
            if pool.model.label_kind.item == "word":
                of_words = WordGain.of(pool, self.rule, estimation_pool, self.n_estimation, device)
                return of_words.batch(query, self.diversify)
            gain = ClosedForm.of(query, self.rule, estimation_pool, self.n_estimation, device)
            return gain.batch(query, self.top_fraction, self.diversify)
        P = pool.votes
        if has_free_memory(device, P.nbytes):
            P = P.to(device)
        R = self._estimation_votes(query, P)
        if pool.model.label_kind.is_numeric:
            return self._from_numbers(query, P, R.to(P.device))
        if self.rule is rules.log_gain and not self.exact and needs_shortlist(P, R):
            return self._from_shortlist(query, P, R, device)
        return self._from_votes(query, P, R, device)

    def _from_votes(self, query: Query, P: Tensor, R: Tensor, device: torch.device) -> Batch:
        scores = gain_scores(self.rule, P, R, device)
        if not self._is_diverse(query):
            return query.by_score(scores)
        return self._diverse_batch(query, scores, self._vectors(query, P, R, device))

    def _from_numbers(self, query: Query, P: Tensor, R: Tensor) -> Batch:
        noise = query.pool.noise(query.X_labelled, query.y_labelled)
        sample = random_sample(R, self.n_estimation or N_ESTIMATION, query.rng)
        scores = number_scores(P, R, noise)
        if not self._is_diverse(query):
            return query.by_score(scores)
        return self._diverse_batch(
            query, scores, lambda rows: number_vectors(P[rows], sample, noise)
        )

    def _from_shortlist(self, query: Query, P: Tensor, R: Tensor, device: torch.device) -> Batch:
        """Let the second-order form pick a diverse batch, or more top rows than are asked for."""
        is_diverse = self._is_diverse(query)
        rough = replace(self, rule=rules.second_order_log_gain, diversify=is_diverse)
        size = query.size
        if not is_diverse:
            size = min(len(query.pool), shortlist_size(size, R))
        rows, _ = rough._from_votes(replace(query, size=size), P, R, device)
        items, _ = query.pool.pooling.items(rows)
        scores = torch.zeros(len(P), dtype=torch.float64)
        scores[items] = shortlist_scores(P[items], R, device).cpu()
        return query.by_score(scores, lambda ranked: ranked[np.isin(ranked, rows)][: query.size])

    def _is_diverse(self, query: Query) -> bool:
        return self.diversify and query.size > 1

    def _diverse_batch(self, query: Query, scores: Tensor, item_vectors: Vectors) -> Batch:
        vectors = query.pool.pooling.vectors(item_vectors)

        def select(ranked: Positions) -> Positions:
            n_kept = max(query.size, int(self.top_fraction * len(ranked)))
            return nearest_to_centres(ranked[:n_kept], vectors, query.size, query.rng)

        return query.by_score(scores, select)

    def _device_for(self, pool: Pool) -> torch.device:
        if self.device == "auto" and pool.device is not None:
            return pool.device
        return resolve_device(self.device)

    def _estimation_pool(self, pool: Pool) -> Pool | None:
        if self.X_estimation is None:
            return None
        return Pool(pool.model, pool.model.check_rows(self.X_estimation, "X_estimation"))

    def _estimation_votes(self, query: Query, P: Tensor) -> Tensor:
        size = self.n_estimation
        if size is None and self.rule is not rules.brier_gain:  # Brier takes all rows for free.
            size = N_ESTIMATION
        votes = P
        estimation_pool = self._estimation_pool(query.pool)
        if estimation_pool is not None:
            rows = random_sample(estimation_pool.X, size, query.rng)
            votes = Pool(estimation_pool.model, rows).votes
        return random_sample(votes, size, query.rng)

    def _vectors(self, query: Query, P: Tensor, R: Tensor, device: torch.device) -> Vectors:
        """Return the function that gives items' gain vectors."""
        length = min(len(R), self.n_estimation or N_ESTIMATION)
        is_short = rules.short_length(R.shape[1]) <= min(length, N_ESTIMATION)
        if self.rule in rules.QUADRATIC and is_short and R.ndim == 3:
            of_votes = rules.short_vector_map(rules.QUADRATIC[self.rule], R, device)
        else:
            of_votes = partial(gain_vectors, self.rule, random_sample(R, length, query.rng), device)

        def of_items(items: Positions) -> Tensor:
            # In parts, so that a forest's votes are never copied whole.
            parts = blocks(len(items), P[0].numel(), 32 * BLOCK)
            return torch.cat([of_votes(P[items[part]]) for part in parts])

        return of_items
