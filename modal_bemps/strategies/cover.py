"""The default strategy: BEMPS's Brier gain, for a batch that covers the uncertain rows.

The greedy cover follows Uncertainty Herding (Bae et al. 2025). docs/strategies.md gives the reason
for each constant.
"""

import logging
import math
import warnings
from typing import Any

import numpy as np

from modal_bemps.adapters.pool import Pool
from modal_bemps.rows.containers import Positions, Rows
from modal_bemps.runtime.loops import progress
from modal_bemps.runtime.seeds import Seed
from modal_bemps.scoring.selection import Scores, greedy_cover
from modal_bemps.scoring.similarity import brier_uncertainty, cosine_similarity
from modal_bemps.scoring.votes import centred, row_scores
from modal_bemps.strategies.query import Batch, Picks, Query, run

logger = logging.getLogger(__name__)

MIN_ESTIMATION = 2000
ESTIMATION_PER_PICK = 4
MIN_CANDIDATES = 500
CANDIDATES_PER_PICK = 10
MAX_PICKS = 1000
"""A larger batch is picked in parts, each from its own share of the pool, to bound the memory."""


def bemps_cover(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
) -> Picks:
    """Pick the rows whose labels together promise the largest Brier gain at the uncertain rows.

    This is our variant of BEMPS, for a committee or any classifier with ``predict_proba``. A label
    is expected to help the rows with similar features. Each pick is the row that adds most to the
    earlier picks' gain, and that addition is its score.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> bemps_cover(RandomForestClassifier().fit(X[::10], y[::10]), X, n_instances=4).shape
    (4,)
    """
    return run("cover", _cover, learner, X, n_instances, random_state, return_scores)


def _cover(query: Query) -> Batch:
    pool = query.pool
    # Where the votes will stand in for features, the mean vote must not be predicted as well.
    needs_votes = pool.model.is_committee and not pool.has_features
    votes = pool.votes if needs_votes else pool.mean_vote
    uncertainty = row_scores(brier_uncertainty, votes).cpu().numpy()
    if not uncertainty.any():
        warnings.warn(
            "The model is certain of every row in this pool, so every score is 0 and the batch is "
            "random. Use one with graded probabilities, or a committee whose members differ.",
            stacklevel=4,
        )
    ranked, copies = query.ranked(uncertainty)
    size = min(query.size, len(ranked))
    n_parts = math.ceil(size / MAX_PICKS)
    # Split the ranking into parts in blocks of 100, so that each part is equally uncertain and
    # near-duplicates stay in one part.
    part_of = np.arange(len(ranked)) // (MAX_PICKS // 10) % n_parts
    picks_per_part = np.bincount(part_of[:size]).tolist()
    parts = []
    with progress("Picking", n_parts, "part") as bar:
        for part, n_picks in enumerate(picks_per_part):
            parts.append(_pick(pool, uncertainty, ranked[part_of == part], n_picks))
            bar.update()
    positions, scores = query.with_copies(parts, copies)
    return positions, scores / len(uncertainty)


def _pick(pool: Pool, uncertainty: Scores, rows: Positions, size: int) -> Batch:
    """Pick among the first of the ranked ``rows``, for the gain at their most uncertain items."""
    n_estimation = max(MIN_ESTIMATION, ESTIMATION_PER_PICK * size)
    rows = rows[:n_estimation]
    items, owners = pool.pooling.items(rows)
    if not len(items):
        return rows[:size], np.zeros(size)
    most_uncertain_first = np.argsort(-uncertainty[items], kind="stable")
    kept = np.sort(most_uncertain_first[:n_estimation])
    items = items[kept]
    owners = owners[kept]
    vectors = pool.subset(rows).features(kept)
    if vectors is None:
        vectors = _stand_in_features(pool, items)

    candidates = rows[: max(MIN_CANDIDATES, CANDIDATES_PER_PICK * size)]
    candidate_items = np.flatnonzero(owners < len(candidates))
    similarities = cosine_similarity(vectors, candidate_items)
    rho = np.zeros((len(candidates), len(items)), dtype=np.float32)
    for owner, similarity in zip(owners[candidate_items], similarities, strict=True):
        np.maximum(rho[owner], similarity, out=rho[owner])  # A sentence's most similar word counts.
    gains = rho**2 * uncertainty[items]
    picks, scores = greedy_cover(gains, pool.pooling.costs(candidates), size)
    return candidates[picks], scores


def _stand_in_features(pool: Pool, items: Positions) -> Any:
    if pool.model.is_committee:
        logger.info("The model has no numeric features: its votes say which rows are similar.")
        _, deviations = centred(pool.votes[items].cpu().float())
        return deviations.flatten(1).numpy()
    logger.warning(
        "The model has neither numeric features nor members, so the batch is not diverse. Put the "
        "steps that make its features first in a Pipeline, or use ClassifierCommittee(model)."
    )
    return np.zeros((len(items), 1))
