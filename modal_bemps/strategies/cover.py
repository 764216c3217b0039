"""The default strategy: BEMPS's Brier gain, for a batch that covers the doubtful rows.

The greedy cover follows Uncertainty Herding (Bae et al. 2025). The constants come from the search
in docs/study.md.
"""

import logging
import math
import warnings
from typing import Any

import numpy as np

from modal_bemps.committees import voters
from modal_bemps.committees.neural import NeuralCommittee
from modal_bemps.committees.wrappers import final_input, final_step
from modal_bemps.inputs.rows import Positions, Rows, take
from modal_bemps.inputs.spans import Spans
from modal_bemps.runtime.progress import progress
from modal_bemps.runtime.seeds import Seed
from modal_bemps.scoring.likeness import likeness, stakes, without_units
from modal_bemps.scoring.uncertainty import row_scores
from modal_bemps.scoring.votes import centred
from modal_bemps.selection import Scores, greedy_cover
from modal_bemps.strategies.query import Batch, Picks, Query, run

logger = logging.getLogger(__name__)

MIN_ESTIMATION, ESTIMATION_PER_PICK = 2000, 4
MIN_CANDIDATES, CANDIDATES_PER_PICK = 500, 10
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
    """Pick the rows whose labels together promise the largest Brier gain at the doubtful rows.

    This is our variant of BEMPS, for a committee or any classifier with ``predict_proba``. A label
    is expected to help the rows whose features are like its row's. Each pick is the row that adds
    most to what the earlier picks promise, and that addition is its score.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> bemps_cover(RandomForestClassifier().fit(X[::10], y[::10]), X, n_instances=4).shape
    (4,)
    """
    return run(_cover, learner, X, n_instances, random_state, return_scores, needs="classifier")


def _cover(query: Query) -> Batch:
    stake = row_scores(stakes, query.mean_vote()).cpu().numpy()
    if not stake.any():
        warnings.warn(
            "The model is certain of every row in this pool, so every score is 0 and the batch is "
            "random. Use one with graded probabilities, or a committee whose members differ.",
            stacklevel=4,
        )
    ranked, copies = query.ranked(stake)
    size = min(query.size, len(ranked))
    n_parts, parts = math.ceil(size / MAX_PICKS), []
    # Dealt in runs: shares are equally doubtful, and near-copies, which rank together, meet.
    shares = np.arange(len(ranked)) // (MAX_PICKS // 10) % n_parts
    with progress("Picking", n_parts, "part") as bar:
        for part, n_picks in enumerate(np.bincount(shares[:size]).tolist()):
            parts.append(_pick(query, stake, ranked[shares == part], n_picks))
            bar.update()
    parts.append((copies[: query.size - size], np.zeros(query.size - size)))
    positions, scores = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(-scores, kind="stable")
    return positions[order], scores[order] / len(stake)


def _pick(query: Query, stake: Scores, rows: Positions, size: int) -> Batch:
    """Pick among the first of the ranked ``rows``, for the gain at their most doubtful labels."""
    n_points, sentences = max(MIN_ESTIMATION, ESTIMATION_PER_PICK * size), query.sentences
    rows = rows[:n_points]
    labels = Spans(sentences.words.sizes[rows] if sentences else np.ones(len(rows)))
    stake = stake[sentences.words.items(rows) if sentences else rows]
    if not labels.total:
        return rows[:size], np.zeros(size)
    points = np.sort(np.argsort(-stake, kind="stable")[:n_points])
    candidates = rows[: max(MIN_CANDIDATES, CANDIDATES_PER_PICK * size)]
    owners = labels.owners()[points]
    sources = np.flatnonzero(owners < len(candidates))
    rho = likeness(_vectors(query, take(query.X, rows), points), sources)
    nearest = np.zeros((len(candidates), len(points)), dtype=np.float32)
    for owner, values in zip(owners[sources], rho, strict=True):  # A sentence's likest word counts.
        np.maximum(nearest[owner], values, out=nearest[owner])
    costs = sentences.costs[candidates] if sentences else np.ones(len(candidates))
    picks, scores = greedy_cover(nearest**2 * stake[points], costs, size)
    return candidates[picks], scores


def _vectors(query: Query, X: Rows, points: Positions) -> Any:
    """Return a vector for each of the ``points`` among the labels of ``X``."""
    if isinstance(committee := final_step(query.model), NeuralCommittee):
        features = committee._last_layer(final_input(query.model, X), points)[1]
        return features - features.mean(0)  # In float32 a large mean would swamp the cosines.
    if (features := voters.gradient_factors(query.model, X)[1]) is not None:
        return without_units(features)
    if voters.is_committee(query.model):
        logger.info("The model has no numeric features: its votes say which rows are alike.")
        P = query.checked(voters.votes(query.model, X), X)
        return centred(P.cpu().float())[1].flatten(1).numpy()
    logger.warning(
        "The model has neither numeric features nor members, so the batch is not diverse. Put the "
        "steps that make its features first in a Pipeline, or use ClassifierCommittee(model)."
    )
    return np.zeros((len(points), 1))
