"""Strategies that score a row by its label's expected effect on other rows' predictions.

Tan, Du and Buntine, "Diversity Enhanced Active Learning with Strictly Proper Scoring Rules",
NeurIPS 2021.
"""

from collections.abc import Callable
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
from modal_bemps.runtime.blocks import BLOCK, blocks
from modal_bemps.runtime.devices import Device, has_free_memory, resolve_device
from modal_bemps.runtime.seeds import Seed
from modal_bemps.scoring import brier, rules, shortlist
from modal_bemps.scoring.gain import gain_scores, gain_vectors, resolve_rule
from modal_bemps.scoring.selection import Vectors, nearest_to_centres
from modal_bemps.scoring.squared_error import number_scores, number_vectors
from modal_bemps.strategies.closed_form import TRACES, ClosedForm
from modal_bemps.strategies.query import Batch, Needs, Picks, Query, run

N_ESTIMATION = 800
"""The default size of a sampled estimation pool, and so the length of a gain vector."""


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

    With a ``FewShotCommittee``, "mse" and "log" have a closed form, and a batch is picked row by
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
    choose = _Bemps(
        resolve_rule(rule), top_fraction, diversify, n_estimation, X_estimation, device, exact
    )
    return run(choose, learner, X, n_instances, random_state, return_scores, needs=choose.needs)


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
    choose = _Bemps(rules.brier_gain, top_fraction, diversify, n_estimation, X_estimation, device)
    return run(choose, learner, X, n_instances, random_state, return_scores, needs=choose.needs)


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
    choose = _Bemps(
        rules.log_gain, top_fraction, diversify, n_estimation, X_estimation, device, exact
    )
    return run(choose, learner, X, n_instances, random_state, return_scores, needs=choose.needs)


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
    choose = _Bemps(rules.mocu_gain, top_fraction, diversify, n_estimation, X_estimation, device)
    return run(choose, learner, X, n_instances, random_state, return_scores, needs=choose.needs)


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
    choose = _Bemps(
        rules.weighted_mocu_gain, top_fraction, diversify, n_estimation, X_estimation, device
    )
    return run(choose, learner, X, n_instances, random_state, return_scores, needs=choose.needs)


@dataclass(frozen=True)
class _Bemps:
    """The paper's Algorithms 2 and 3, for any rule."""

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
    def needs(self) -> Needs:
        if self.rule is rules.brier_gain:
            return "covariance"
        return "posterior" if self.rule in TRACES else "committee"

    def __call__(self, query: Query) -> Batch:
        pool = query.pool
        device = (self.device == "auto" and pool.device) or resolve_device(self.device)
        if self.rule in TRACES and pool.posterior:
            gain = ClosedForm.of(query, self.rule, self._given(pool), self.n_estimation, device)
            return gain.batch(query, self.top_fraction, self.diversify)
        P = pool.votes
        P = P.to(device) if has_free_memory(device, P.nbytes) else P
        R = self._estimation_votes(query, P)
        if pool.model.label_kind.is_numeric:
            return self._from_numbers(query, P, R.to(P.device))
        if self.rule is rules.log_gain and not self.exact and shortlist.is_slow(P, R):
            return self._from_shortlist(query, P, R, device)
        return self._from_votes(query, P, R, device)

    def _from_shortlist(self, query: Query, P: Tensor, R: Tensor, device: torch.device) -> Batch:
        """Let the second-order form pick a diverse batch, or more top rows than are asked for."""
        pooling, size = query.pool.pooling, query.size
        rough = replace(self, rule=rules.second_order_log_gain)
        if size == 1 or not self.diversify:
            rough = replace(rough, diversify=False)
            size = min(len(query.pool), shortlist.shortlist_size(size, R))
        rows, _ = rough._from_votes(replace(query, size=size), P, R, device)
        items, _ = pooling.items(rows)
        scores = torch.zeros(len(P), dtype=torch.float64)
        scores[items] = shortlist.rescored(P[items], R, device).cpu()
        return query.by_score(scores, lambda ranked: ranked[np.isin(ranked, rows)][: query.size])

    def _from_numbers(self, query: Query, P: Tensor, R: Tensor) -> Batch:
        noise = query.pool.noise(query.X_labelled, query.y_labelled)
        sample = random_sample(R, self.n_estimation or N_ESTIMATION, query.rng)
        scores = number_scores(P, R, noise)
        return self._batch(
            query, scores, lambda: lambda rows: number_vectors(P[rows], sample, noise)
        )

    def _from_votes(self, query: Query, P: Tensor, R: Tensor, device: torch.device) -> Batch:
        scores = gain_scores(self.rule, P, R, device)
        return self._batch(query, scores, partial(self._vectors, query, P, R, device))

    def _batch(self, query: Query, scores: Tensor, get_vectors: Callable[[], Vectors]) -> Batch:
        if query.size == 1 or not self.diversify:
            return query.by_score(scores)
        vectors = query.pool.pooling.vectors(get_vectors())

        def diverse(ranked: Positions) -> Positions:
            kept = ranked[: max(query.size, int(self.top_fraction * len(ranked)))]
            return nearest_to_centres(kept, vectors, query.size, query.rng)

        return query.by_score(scores, diverse)

    def _given(self, pool: Pool) -> Pool | None:
        if self.X_estimation is None:
            return None
        return Pool(pool.model, pool.model.check_rows(self.X_estimation, "X_estimation"))

    def _estimation_votes(self, query: Query, P: Tensor) -> Tensor:
        size = self.n_estimation or (None if self.rule is rules.brier_gain else N_ESTIMATION)
        if given := self._given(query.pool):
            P = Pool(given.model, random_sample(given.X, size, query.rng)).votes
        return random_sample(P, size, query.rng)

    def _vectors(self, query: Query, P: Tensor, R: Tensor, device: torch.device) -> Vectors:
        length = min(len(R), self.n_estimation or N_ESTIMATION)
        is_short = brier.short_length(R.shape[1]) <= min(length, N_ESTIMATION)
        if self.rule in rules.QUADRATIC and is_short and R.ndim == 3:
            vectors = brier.short_vector_map(rules.QUADRATIC[self.rule], R, device)
        else:
            vectors = partial(gain_vectors, self.rule, random_sample(R, length, query.rng), device)
        # In parts, so that a forest's votes are never copied whole.
        return lambda rows: torch.cat(
            [vectors(P[rows[part]]) for part in blocks(len(rows), P[0].numel(), 32 * BLOCK)]
        )
