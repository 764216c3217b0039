"""Uncertainty Herding (Bae et al. 2025)."""

import logging
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize

from modal_bemps.adapters.pool import Pool
from modal_bemps.rows.containers import Positions, Rows, count, join
from modal_bemps.runtime.loops import blocks
from modal_bemps.runtime.seeds import Seed
from modal_bemps.scoring.selection import greedy_cover
from modal_bemps.scoring.votes import one_minus_margin, row_scores
from modal_bemps.strategies.query import Batch, Picks, Query, deal_into_parts, run

logger = logging.getLogger(__name__)

MAX_ROWS = 4000
"""A larger pool is sampled."""
MAX_PICKS = 1000
"""A larger batch is picked in parts, each from a sample of its own."""

_ROUNDING = 1e-5
"""Rows at a smaller squared distance are copies."""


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
    return run("herding", choose, learner, X, n_instances, random_state, return_scores)


def _herd(labelled: Rows | None, query: Query) -> Batch:
    if labelled is None:
        labelled = query.X_labelled
    if labelled is None:
        logger.info("Herding knows of no labelled row, so it covers the pool from scratch.")
    else:
        labelled = query.pool.model.check_rows(labelled, "X_labelled")
    shuffled, copies = query.ranked(np.zeros(len(query.pool)))
    size = min(query.size, len(shuffled))
    parts = [
        _pick(query.pool, rows[:MAX_ROWS], labelled, n_picks)
        for rows, n_picks in deal_into_parts(shuffled, size, MAX_PICKS)
    ]
    return query.with_copies(parts, copies)


def _pick(pool: Pool, rows: Positions, labelled: Rows | None, size: int) -> Batch:
    """Pick among the shuffled ``rows``."""
    sample = pool.subset(rows)
    uncertainty = row_scores(one_minus_margin, sample.mean_vote).cpu().float().numpy()
    order = np.argsort(-uncertainty, kind="stable")  # So that margin decides where gains tie.
    rows = rows[order]
    uncertainty = uncertainty[order]
    vectors, labelled_vectors = _unit_features(sample.subset(order), labelled)

    if count(labelled_vectors) > 1:
        squared_radius = _smallest_squared_distance(labelled_vectors)
    else:  # As many random rows as will be labelled say what the radius is.
        random_rows = np.argsort(order)[: size + 1]
        squared_radius = _smallest_squared_distance(vectors[random_rows])

    covered = np.zeros(len(rows), dtype=np.float32)
    for block in blocks(count(labelled_vectors), len(rows)):
        distances = euclidean_distances(labelled_vectors[block], vectors, squared=True)
        covered = np.maximum(covered, _gaussian(distances, squared_radius).max(0))
    kernel = _gaussian(euclidean_distances(vectors, squared=True), squared_radius)
    kernel -= covered
    picks, scores = greedy_cover(kernel.clip(min=0) * uncertainty, np.ones(len(rows)), size)
    return rows[picks], scores / len(rows)


def _unit_features(sample: Pool, labelled: Rows | None) -> tuple[Any, Any]:
    """Return the sample's vectors and the labelled rows', centred and scaled alike."""
    both = sample
    if labelled is not None and count(labelled):
        both = Pool(sample.model, join(sample.X, labelled))
    features = both.features()
    if features is None:
        raise TypeError(
            f"Herding needs numeric features, and {sample.model.name} exposes none. Put the steps "
            "that make its features first in a Pipeline, or use bemps_cover."
        )
    if not features.shape[1]:  # Sparse columns that are all zero have been dropped.
        features = np.zeros((features.shape[0], 1))
    vectors = normalize(features).astype(np.float32)
    return vectors[: len(sample)], vectors[len(sample) :]


def _smallest_squared_distance(vectors: Any) -> float:
    """Return the smallest squared distance between two unit vectors that are not copies."""
    smallest = 4.0  # That of opposite vectors.
    for block in blocks(count(vectors), count(vectors)):
        distances = euclidean_distances(vectors[block], vectors, squared=True)
        smallest = distances.min(where=distances > _ROUNDING, initial=smallest)
    return float(smallest)


def _gaussian(squared_distances: NDArray[Any], squared_radius: float) -> NDArray[Any]:
    return np.exp(np.maximum(squared_distances / -squared_radius, -60))
