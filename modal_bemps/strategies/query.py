"""What every strategy does: the checks, the seed, the cold start, and a batch of distinct rows."""

import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from torch import Tensor

from modal_bemps.adapters import modal
from modal_bemps.adapters.model import Model, model_of
from modal_bemps.adapters.pool import Pool
from modal_bemps.labels.arrays import Labels
from modal_bemps.rows.containers import Positions, Rows
from modal_bemps.rows.keys import Keys
from modal_bemps.runtime.arguments import check_count
from modal_bemps.runtime.devices import without_callers_modes
from modal_bemps.runtime.seeds import Seed, generator, peek_seed
from modal_bemps.scoring.selection import Scores, nearest_to_centres, ranking
from modal_bemps.scoring.votes import members_agree
from modal_bemps.strategies.table import ALL_STRATEGIES, Needs

logger = logging.getLogger(__name__)

Batch: TypeAlias = tuple[Positions, Scores]
Picks: TypeAlias = Positions | Batch
"""What a strategy returns: positions, or on request positions and scores."""
Select: TypeAlias = Callable[[Positions], Positions]
"""Takes a batch from the distinct rows, which it gets in order of preference."""

_NEEDS_MEMBERS = ("committee", "posterior", "covariance")
_ONE_PER_ROW = {"gradients": "BADGE needs one gradient", "features": "Herding needs one vector"}


@dataclass(frozen=True)
class Query:
    """A request for ``size`` rows of a pool. Copies and empty sentences only fill up a batch."""

    pool: Pool
    size: int
    rng: np.random.Generator
    X_labelled: Rows | None = None
    y_labelled: Labels | None = None
    """What the learner has been taught, if there is a learner."""

    def ranked(self, scores: Scores) -> tuple[Positions, Positions]:
        """Return the distinct rows, best score first, and apart from them their copies."""
        row_scores = self.pool.pooling.scores(scores)
        return self._separate_copies(ranking(row_scores, self.rng))

    def by_score(self, scores: Tensor, select: Select | None = None) -> Batch:
        """Return the best-scored rows, or those that ``select`` takes from their ranking."""
        row_scores = self.pool.pooling.scores(scores.cpu().numpy())
        ranked = ranking(row_scores, self.rng)
        is_picked = np.zeros(len(row_scores), dtype=bool)
        is_picked[self._select_distinct(ranked, select)] = True
        positions = ranked[is_picked[ranked]]
        return positions, row_scores[positions]

    def in_pick_order(self, select: Select | None = None) -> Batch:
        """Return random rows, or those that ``select`` takes from the shuffled pool."""
        shuffled = self.rng.permutation(len(self.pool))
        return with_rank_scores(self._select_distinct(shuffled, select))

    def near_centres(self, vectors: Tensor) -> Batch:
        """Return the rows nearest the k-means centres of the whole pool's vectors."""
        return self.in_pick_order(
            lambda rows: nearest_to_centres(rows, vectors.__getitem__, self.size, self.rng)
        )

    def with_copies(self, parts: list[Batch], copies: Positions) -> Batch:
        """Join the parts of a batch, best score first, and fill it with copies, which score 0."""
        positions = np.concatenate([part[0] for part in parts])
        scores = np.concatenate([part[1] for part in parts])
        n_missing = self.size - len(positions)
        positions = np.concatenate([positions, copies[:n_missing]])
        scores = np.concatenate([scores, np.zeros(n_missing)])
        order = np.argsort(-scores, kind="stable")
        return positions[order], scores[order]

    @cached_property
    def _keys(self) -> Keys:
        return self.pool.keys()

    def _separate_copies(self, ranked: Positions) -> tuple[Positions, Positions]:
        adds_nothing = pd.Index(self._keys[ranked]).duplicated() | self.pool.is_empty()[ranked]
        return ranked[~adds_nothing], ranked[adds_nothing]

    def _select_distinct(self, ranked: Positions, select: Select | None) -> Positions:
        distinct, copies = self._separate_copies(ranked)
        picks = distinct[: self.size] if select is None else select(distinct)
        return np.concatenate([picks, copies[: self.size - len(picks)]])


def run(
    name: str,
    choose: Callable[[Query], Batch],
    learner: Any,
    X: Rows,
    n_instances: int,
    random_state: Seed,
    return_scores: bool,
) -> Picks:
    """Check a strategy's arguments, let ``choose`` pick, and answer in the caller's form.

    ``name`` is the strategy's row in the table, which says what it needs of the model.
    """
    needs = ALL_STRATEGIES[name].needs
    with modal.no_second_attempt(), without_callers_modes():
        size = check_count("n_instances", n_instances)
        model = model_of(learner)
        pool = Pool(model, model.check_rows(X, "The pool"))
        if not len(pool):
            raise ValueError("The pool is empty: there is no row left to pick.")
        modal.check_retrievable(X, size)
        _check_model(model, needs)
        if size > len(pool):
            warnings.warn(
                f"n_instances={size}, but the pool has only {len(pool)} rows: returning all.",
                stacklevel=3,
            )
            size = len(pool)
        rng = _generator(random_state, model, len(pool))

        sample = None
        if needs != "nothing":
            is_cold = model.is_cold(learner)
            sample = pool.rows_to_encode(size, is_cold=is_cold)
            if sample is not None:
                notice = "Picking from %d of %d rows: see MODAL_BEMPS_FIRST_ROWS."
                logger.info(notice, len(sample), len(pool))
                pool = pool.subset(sample)
            if is_cold:
                choose = _cold_start
            else:
                _check_members(pool, needs)

        X_labelled = getattr(learner, "X_training", None)
        y_labelled = getattr(learner, "y_training", None)
        positions, scores = choose(Query(pool, size, rng, X_labelled, y_labelled))
    if sample is not None:
        positions = sample[positions]
    if return_scores or modal.wants_scores(learner):
        return positions, scores
    return positions


def with_rank_scores(positions: Positions) -> Batch:
    """Give picks that have no score the scores n, n - 1, ..., 1."""
    return positions, np.arange(len(positions), 0, -1, dtype=np.float64)


def deal_into_parts(rows: Positions, size: int, max_picks: int) -> list[tuple[Positions, int]]:
    """Deal the rows out in turn, so that no part of a batch of ``size`` exceeds ``max_picks``.

    Return each part's rows and its number of picks.
    """
    n_parts = math.ceil(size / max_picks)
    return [(rows[part::n_parts], len(range(part, size, n_parts))) for part in range(n_parts)]


def _check_model(model: Model, needs: Needs) -> None:
    if needs == "nothing":
        return
    item = model.label_kind.item
    if needs in _ONE_PER_ROW and item != "row":
        raise TypeError(
            f"{_ONE_PER_ROW[needs]} per row, and a {model.name} has one per {item}. "
            "Use BEMPS, which also gives a diverse batch, or margin, entropy or BALD."
        )
    if model.label_kind.is_numeric:
        _check_regressor(model, needs)
    else:
        _check_classifier(model, needs)


def _check_classifier(model: Model, needs: Needs) -> None:
    if model.is_committee:
        return
    if needs in _NEEDS_MEMBERS:
        raise TypeError(
            f"This strategy needs a committee, whose members can disagree, and got one "
            f"{model.name}. Make one with ClassifierCommittee(estimator), or pass a forest, "
            "bagging, soft voting or any object with vote_proba."
        )
    if not hasattr(model.estimator, "predict_proba"):
        raise TypeError(
            f"This strategy needs class probabilities, and {model.name} has no predict_proba. "
            "Wrap it in ClassifierCommittee(estimator) or in CalibratedClassifierCV."
        )


def _check_regressor(model: Model, needs: Needs) -> None:
    if needs != "covariance":
        raise TypeError(
            f"This strategy needs classes, and a {model.name} predicts numbers. Use bemps_coremse, "
            "random_sampling or, where predict takes return_std, modAL's max_std_sampling."
        )
    if not (model.is_committee or model.traits.has_posterior):
        raise TypeError(
            f"This strategy needs a committee, whose members can disagree, and got one "
            f"{model.name}. Make one with RegressorCommittee(estimator), or pass a forest, "
            "bagging, a Gaussian process or any regressor with vote."
        )


def _check_members(pool: Pool, needs: Needs) -> None:
    """Where the strategy will read votes, check that they can disagree."""
    if needs not in _NEEDS_MEMBERS:
        return
    if needs != "committee" and pool.posterior:
        return
    if pool.votes.shape[1] < 2:
        raise ValueError(
            "This strategy needs a committee of at least 2 members, and this one has 1. "
            "Raise n_members, or set n_dropout to vote with dropout masks."
        )
    if members_agree(pool.votes):
        warnings.warn(
            "The committee's members never disagree on this pool, so every score is 0 and "
            "the batch is random. Give them different seeds or different training rows.",
            stacklevel=4,
        )


def _generator(random_state: Seed, model: Model, n_rows: int) -> np.random.Generator:
    if random_state is not None or model.random_state is None:
        return generator(random_state)
    # The pool shrinks from round to round, so each round draws anew.
    return np.random.default_rng([peek_seed(model.random_state), n_rows])


def _cold_start(query: Query) -> Batch:
    notice = "Cold start: the model has not been fitted on %s yet, so the batch is %s."
    needed = query.pool.model.label_kind.needed_to_learn
    embeddings = query.pool.embeddings()
    if embeddings is None:
        logger.warning(notice, needed, "random")
        return query.in_pick_order()
    logger.warning(notice, needed, "spread over the pool's embeddings")
    return query.near_centres(embeddings)
