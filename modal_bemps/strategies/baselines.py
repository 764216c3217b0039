"""The short strategies: the baselines that BEMPS is measured against, and relevance sampling.

Each takes ``(learner, X, n_instances)`` and returns positions in X as ``bemps_sampling`` does.
Those with no score of their own return pick order, and report it as scores n, n - 1, ..., 1.
MOCU is beside BEMPS, whose batches it shares.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from modal_bemps.adapters.pool import Pool
from modal_bemps.networks.backbone import concatenate
from modal_bemps.networks.model_files import DEFAULT_TEXT_MODEL
from modal_bemps.networks.text import TextBackbone, surprisals
from modal_bemps.rows.containers import Rows, check_texts
from modal_bemps.runtime.seeds import Seed
from modal_bemps.scoring.selection import Scores, k_means_plus_plus
from modal_bemps.scoring.votes import (
    entropy,
    mutual_information,
    one_minus_margin,
    row_scores,
)
from modal_bemps.strategies.query import Batch, Picks, Query, run, with_rank_scores

_ALPS_LENGTH = 128
_ALPS_SHARE = 0.15
"""A text's vector holds the surprisals of this random share of its first tokens."""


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

    return run("random", choose, learner, X, n_instances, random_state, return_scores)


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

    return run("entropy", choose, learner, X, n_instances, random_state, return_scores)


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

    return run("margin", choose, learner, X, n_instances, random_state, return_scores)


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

    return run("bald", choose, learner, X, n_instances, random_state, return_scores)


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
        has_classes = learner if hasattr(learner, "classes_") else query.pool.model.estimator
        return query.by_score(_probability_of(target, has_classes.classes_, query.pool))

    return run("relevance", choose, learner, X, n_instances, random_state, return_scores)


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
    return run("badge", _badge, learner, X, n_instances, random_state, return_scores)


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
    return run("alps", choose, learner, X, n_instances, random_state, return_scores)


def _probability_of(target: Any, classes: Any, pool: Pool) -> Tensor:
    """Return each item's probability of the class ``target``."""
    probabilities = pool.mean_vote[:, 0]
    if pool.model.label_kind.is_multi_label:
        if np.ndim(classes[0]):  # A forest has the classes 0 and 1 for each column.
            classes = range(len(classes))
        # Each label's "yes". scikit-learn gives a lone label a first column for "no".
        probabilities = probabilities[:, -len(classes) :, 1]
    classes = np.asarray(classes).tolist()
    if target not in classes:
        raise ValueError(f"target={target!r} is not among the model's classes, {classes!r:.200}.")
    return probabilities[:, classes.index(target)]


def _badge(query: Query) -> Batch:
    vote, h = query.pool.last_layer()
    if h is None:
        raise TypeError(
            f"BADGE needs numeric features, and {query.pool.model.name} exposes "
            "none. Use a TextCommittee, a Pipeline whose earlier steps make the features, or a "
            "skorch module that ends in an nn.Linear layer."
        )
    p = vote[:, 0].cpu().double().numpy()
    one_hot = p.argmax(-1)[..., None] == np.arange(p.shape[-1])
    a = (p - one_hot).reshape(len(p), -1)
    is_sparse = sparse.issparse(h)
    h_norms = np.ravel(h.multiply(h).sum(1)) if is_sparse else np.einsum("nd,nd->n", h, h)
    unusable = np.flatnonzero(~np.isfinite(h_norms))
    if unusable.size:
        raise ValueError(
            f"BADGE needs finite features, but row {unusable[0]} has NaN or infinity. "
            "Put an imputer in the Pipeline."
        )

    def products(row: int) -> Scores:
        h_row = h[[row]].toarray()[0] if is_sparse else h[row]
        return (a @ a[row]) * (h @ h_row)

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
    if encoder is None:
        encoder = TextBackbone.load(model or DEFAULT_TEXT_MODEL, max_length=_ALPS_LENGTH)
    encoder = replace(encoder, max_length=min(encoder.max_length, _ALPS_LENGTH))
    chunks = encoder.row_chunks(texts, "Reading surprisals")
    vectors = (_alps_vectors(encoder, query.rng, chunk) for chunk in chunks)
    return query.near_centres(concatenate(vectors, len(texts)))


def _alps_vectors(encoder: TextBackbone, rng: np.random.Generator, texts: Sequence[str]) -> Tensor:
    vectors = torch.zeros(len(texts), _ALPS_LENGTH)
    for vector, values in zip(vectors, surprisals(encoder, texts), strict=True):
        vector[: len(values)] = values.cpu()
    is_sampled = rng.random(vectors.shape) < _ALPS_SHARE
    return vectors * torch.from_numpy(is_sampled)
