"""The strategies that BEMPS is measured against. MOCU is beside BEMPS, whose batches it shares.

Each takes ``(learner, X, n_instances)`` and returns positions in X as ``bemps_sampling`` does.
Those with no score of their own return pick order, and report it as scores n, n - 1, ..., 1.
"""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize
from torch import Tensor

from modal_bemps.adapters.pool import Pool
from modal_bemps.networks.batches import concatenate
from modal_bemps.networks.model_files import DEFAULT_TEXT_MODEL
from modal_bemps.networks.surprisal import surprisals
from modal_bemps.networks.text import TextBackbone
from modal_bemps.rows.containers import Positions, Rows, check_texts, count, join
from modal_bemps.runtime.blocks import blocks
from modal_bemps.runtime.seeds import Seed
from modal_bemps.scoring.selection import Scores, greedy_cover, k_means_plus_plus
from modal_bemps.scoring.uncertainty import (
    entropy,
    mutual_information,
    one_minus_margin,
    row_scores,
)
from modal_bemps.strategies.query import Batch, Picks, Query, run, with_rank_scores

logger = logging.getLogger(__name__)

_ALPS_LENGTH = 128
_ALPS_SHARE = 0.15


def random_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
) -> Picks:
    """Pick rows uniformly, without replacement. Copies of a row count as separate rows."""

    def choose(query: Query) -> Batch:
        return with_rank_scores(query.rng.choice(len(query.pool), query.size, replace=False))

    return run(choose, learner, X, n_instances, random_state, return_scores, needs="nothing")


def max_entropy_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
) -> Picks:
    """Pick the rows whose predicted probabilities have the most entropy (Holub et al. 2008)."""

    def choose(query: Query) -> Batch:
        return query.by_score(row_scores(entropy, query.pool.mean_vote))

    return run(choose, learner, X, n_instances, random_state, return_scores, needs="probabilities")


def margin_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
) -> Picks:
    """Pick the rows whose two likeliest classes are closest. The score is 1 minus that margin."""

    def choose(query: Query) -> Batch:
        return query.by_score(row_scores(one_minus_margin, query.pool.mean_vote))

    return run(choose, learner, X, n_instances, random_state, return_scores, needs="probabilities")


def bald_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
) -> Picks:
    """Pick the rows that members disagree on most, ``H(m) - mean_e H(P)`` (Houlsby et al. 2011)."""

    def choose(query: Query) -> Batch:
        return query.by_score(row_scores(mutual_information, query.pool.votes))

    return run(choose, learner, X, n_instances, random_state, return_scores, needs="committee")


def badge_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
) -> Picks:
    """Pick rows whose last-layer gradients are long and far apart (Ash et al. 2020).

    A row's gradient is the outer product of ``a = p - onehot(argmax p)`` and h, the input of a
    network's last linear layer or a plain estimator's feature row. It is never built:
    the inner product of two gradients is ``(a . a') (h . h')``.
    """
    return run(_badge, learner, X, n_instances, random_state, return_scores, needs="gradients")


def alps_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    random_state: Seed = None,
    return_scores: bool = False,
    model: str | os.PathLike[str] | None = None,
) -> Picks:
    """Cluster texts by where they surprise a masked language model (Yuan et al. 2020).

    It uses no labels. ``model`` is a pretrained masked language model, by name or as a folder:
    by default a ``TextCommittee``'s own, and otherwise DistilBERT.
    """
    choose = partial(_alps, model)
    return run(choose, learner, X, n_instances, random_state, return_scores, needs="nothing")


def _badge(query: Query) -> Batch:
    vote, h = query.pool.last_layer()
    if h is None:
        raise TypeError(
            f"BADGE needs numeric features, and {query.pool.model.name} exposes "
            "none. Use a TextCommittee, a Pipeline whose earlier steps make the features, or a "
            "skorch module that ends in an nn.Linear layer."
        )
    a = vote[:, 0].cpu().double().numpy()
    a = (a - (a.argmax(-1)[..., None] == np.arange(a.shape[-1]))).reshape(len(a), -1)
    is_sparse = sparse.issparse(h)
    h_norms = np.ravel(h.multiply(h).sum(1)) if is_sparse else np.einsum("nd,nd->n", h, h)
    if (unusable := np.flatnonzero(~np.isfinite(h_norms))).size:
        raise ValueError(
            f"BADGE needs finite features, but row {unusable[0]} has NaN or infinity. "
            "Put an imputer in the Pipeline."
        )

    def products(row: int) -> Scores:
        return (a @ a[row]) * (h @ (h[[row]].toarray()[0] if is_sparse else h[row]))

    norms = np.square(a).sum(1) * h_norms
    return query.in_pick_order(
        lambda rows: k_means_plus_plus(rows, norms, products, query.size, query.rng)
    )


def _alps(model: str | os.PathLike[str] | None, query: Query) -> Batch:
    encoder, rows = query.pool.text_encoder(model)
    try:
        texts = check_texts(rows, "The pool")
    except ValueError as error:
        raise TypeError(f"ALPS is for text only. {error}") from error
    encoder = encoder or TextBackbone.load(model or DEFAULT_TEXT_MODEL, max_length=_ALPS_LENGTH)
    encoder = replace(encoder, max_length=min(encoder.max_length, _ALPS_LENGTH))
    chunks = encoder.row_chunks(texts, "Reading surprisals")
    vectors = (_alps_vectors(encoder, query.rng, chunk) for chunk in chunks)
    return query.near_centres(concatenate(vectors, len(texts)))


def _alps_vectors(encoder: TextBackbone, rng: np.random.Generator, texts: Sequence[str]) -> Tensor:
    vectors = torch.zeros(len(texts), _ALPS_LENGTH)
    for vector, values in zip(vectors, surprisals(encoder, texts), strict=True):
        vector[: len(values)] = values.cpu()
    return vectors * torch.from_numpy(rng.random(vectors.shape) < _ALPS_SHARE)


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


def relevance_sampling(
    learner: Any,
    X: Rows,
    n_instances: int = 1,
    *,
    target: Any,
    random_state: Seed = None,
    return_scores: bool = False,
) -> Picks:
    """Pick the rows most likely to have the class ``target``. The score is that probability.

    This finds a class's rows soonest, and is not meant to give the best model.
    """

    def choose(query: Query) -> Batch:
        owner = learner if hasattr(learner, "classes_") else query.pool.model.estimator
        classes = owner.classes_
        vote = query.pool.mean_vote[:, 0]
        if vote.ndim == 3:  # Several labels. A forest has the classes 0 and 1 for each column.
            vote, classes = vote[..., 1], range(len(classes)) if np.ndim(classes[0]) else classes
            vote = vote[:, -len(classes) :]  # scikit-learn gives a lone label a column for "no".
        if target not in (classes := np.asarray(classes).tolist()):
            raise ValueError(
                f"target={target!r} is not among the model's classes, {classes!r:.200}."
            )
        return query.by_score(vote[:, classes.index(target)])

    return run(choose, learner, X, n_instances, random_state, return_scores, needs="probabilities")
