"""Uncertainty Herding (Bae, Oliveira and Sutherland, ICLR 2025)."""

import logging
import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize

from modal_bemps.adapters.pool import Pool
from modal_bemps.inputs.rows import Positions, Rows, count, join
from modal_bemps.runtime.blocks import blocks
from modal_bemps.runtime.seeds import Seed
from modal_bemps.scoring.uncertainty import one_minus_margin, row_scores
from modal_bemps.selection import greedy_cover
from modal_bemps.strategies.query import Batch, Query
from modal_bemps.strategies.run import Picks, run

logger = logging.getLogger(__name__)

MAX_ROWS, MAX_PICKS = 4000, 1000
"""A larger pool is sampled, and a larger batch picked in parts, each from a sample of its own."""

_ROUNDING = 1e-5


def herding_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
    X_labelled: Rows | None = None,
) -> Picks:
    """Pick rows that cover the uncertain rows which no labelled row covers yet.

    With U one minus a row's margin, k a Gaussian kernel on unit features whose radius is the
    smallest distance between labelled rows, and c a row's largest k with any labelled or picked
    row, each pick x has the largest ``mean_j U[j] max(k(x, j) - c[j], 0)``. That is its score.

    ``X_labelled`` is by default the learner's ``X_training``. Pass it with a bare estimator.
    """
    choose = partial(_herd, X_labelled)
    return run(choose, learner, X, n_instances, random_state, return_scores, needs="features")


def _herd(labelled: Rows | None, query: Query) -> Batch:
    if (labelled := query.X_labelled if labelled is None else labelled) is None:
        logger.info("Herding knows of no labelled row, so it covers the pool from scratch.")
    else:
        labelled = query.pool.model.check_rows(labelled, "X_labelled")
    shuffled, copies = query.ranked(np.zeros(len(query.pool)))
    size = min(query.size, len(shuffled))
    n_parts = math.ceil(size / MAX_PICKS)
    batches = [
        _pick(query.pool, shuffled[at::n_parts][:MAX_ROWS], labelled, len(range(at, size, n_parts)))
        for at in range(n_parts)
    ]
    return query.with_copies(batches, copies)


def _pick(pool: Pool, rows: Positions, labelled: Rows | None, size: int) -> Batch:
    sample = pool.subset(rows)
    uncertainty = row_scores(one_minus_margin, sample.mean_vote).cpu().float().numpy()
    order = np.argsort(-uncertainty, kind="stable")  # So that margin decides where gains tie.
    rows, uncertainty, sample = rows[order], uncertainty[order], sample.subset(order)
    # In one pool, so that both are centred and scaled alike.
    both = (
        Pool(pool.model, join(sample.X, labelled))
        if labelled is not None and count(labelled)
        else sample
    )
    if (features := both.features()) is None:
        raise TypeError(
            f"Herding needs numeric features, and {pool.model.name} exposes none. Put the steps "
            "that make its features first in a Pipeline, or use bemps_cover."
        )
    if not features.shape[1]:  # Sparse columns that are all zero have been dropped.
        features = np.zeros((features.shape[0], 1))
    vectors = normalize(features).astype(np.float32)
    own, known = vectors[: len(rows)], vectors[len(rows) :]
    # Without two labelled rows, as many random rows as will be labelled say what the radius is.
    squared_radius = _smallest_squared_distance(
        known if count(known) > 1 else own[np.argsort(order)[: size + 1]]
    )
    kernel = _gaussian(euclidean_distances(own, squared=True), squared_radius)
    covered = np.zeros(len(rows), dtype=np.float32)
    for part in blocks(count(known), len(rows)):
        distances = euclidean_distances(known[part], own, squared=True)
        covered = np.maximum(covered, _gaussian(distances, squared_radius).max(0))
    kernel -= covered
    picks, scores = greedy_cover(kernel.clip(min=0) * uncertainty, np.ones(len(rows)), size)
    return rows[picks], scores / len(rows)


def _smallest_squared_distance(vectors: Any) -> float:
    """Copies don't count."""
    smallest = 4.0
    for part in blocks(count(vectors), count(vectors)):
        distances = euclidean_distances(vectors[part], vectors, squared=True)
        smallest = distances.min(where=distances > _ROUNDING, initial=smallest)
    return float(smallest)


def _gaussian(squared_distances: NDArray[Any], squared_radius: float) -> NDArray[Any]:
    return np.exp(np.maximum(squared_distances / -squared_radius, -60))
