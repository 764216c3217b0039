"""What every strategy does: the checks, the seed, the cold start, and a batch of distinct rows."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from torch import Tensor

from modal_bemps.adapters import modal
from modal_bemps.adapters.modal import estimator_of
from modal_bemps.adapters.model import Model
from modal_bemps.adapters.pool import Pool
from modal_bemps.labels.arrays import Labels
from modal_bemps.rows.containers import Positions, Rows
from modal_bemps.rows.keys import Keys
from modal_bemps.runtime.arguments import check_count
from modal_bemps.runtime.devices import without_callers_modes
from modal_bemps.runtime.seeds import Seed, generator, peek_seed
from modal_bemps.scoring.selection import Scores, nearest_to_centres, ranking
from modal_bemps.scoring.votes import members_agree

logger = logging.getLogger(__name__)

Batch: TypeAlias = tuple[Positions, Scores]
Choose: TypeAlias = Callable[[Positions], Positions]


@dataclass(frozen=True)
class Query:
    """A request for ``size`` rows of a pool. Copies of a row only fill up a batch."""

    pool: Pool
    size: int
    rng: np.random.Generator
    X_labelled: Rows | None = None
    y_labelled: Labels | None = None
    """What the learner has been taught, if there is a learner."""

    def ranked(self, scores: Scores) -> tuple[Positions, Positions]:
        """Return the distinct rows, best score first, and apart from them their copies."""
        return self._separate_copies(ranking(self.pool.pooling.scores(scores), self.rng))

    def by_score(self, scores: Tensor, choose: Choose | None = None) -> Batch:
        """Return the best-scored rows, or those that ``choose`` takes from their ranking."""
        values = self.pool.pooling.scores(scores.cpu().numpy())
        ranked = ranking(values, self.rng)
        picked = np.zeros(len(values), dtype=bool)
        picked[self._choose_distinct(ranked, choose or (lambda rows: rows[: self.size]))] = True
        positions = ranked[picked[ranked]]
        return positions, values[positions]

    def in_pick_order(self, choose: Choose) -> Batch:
        """Return what ``choose`` takes from the shuffled rows, for a strategy with no score."""
        return with_rank_scores(self._choose_distinct(self.rng.permutation(len(self.pool)), choose))

    def with_copies(self, parts: list[Batch], copies: Positions) -> Batch:
        """Join the parts of a batch, best score first, and fill it with copies, which score 0."""
        n_missing = self.size - sum(len(positions) for positions, _ in parts)
        filler = copies[:n_missing], np.zeros(n_missing)
        positions, scores = map(np.concatenate, zip(*parts, filler, strict=True))
        order = np.argsort(-scores, kind="stable")
        return positions[order], scores[order]

    def near_centres(self, vectors: Tensor) -> Batch:
        """Return the rows nearest the k-means centres of the whole pool's vectors."""
        return self.in_pick_order(
            lambda rows: nearest_to_centres(rows, vectors.__getitem__, self.size, self.rng)
        )

    @cached_property
    def _keys(self) -> Keys:
        return self.pool.keys()

    def _separate_copies(self, ranked: Positions) -> tuple[Positions, Positions]:
        is_copy = pd.Index(self._keys[ranked]).duplicated()
        return ranked[~is_copy], ranked[is_copy]

    def _choose_distinct(self, ranked: Positions, choose: Choose) -> Positions:
        distinct, copies = self._separate_copies(ranked)
        picks = choose(distinct)
        return np.concatenate([picks, copies[: self.size - len(picks)]])


def with_rank_scores(positions: Positions) -> Batch:
    """Give picks that have no score the scores n, n - 1, ..., 1."""
    return positions, np.arange(len(positions), 0, -1, dtype=np.float64)


Picks: TypeAlias = Positions | Batch
Needs: TypeAlias = Literal[
    "committee", "posterior", "covariance", "gradients", "features", "probabilities", "nothing"
]
"""A committee's votes will do for a posterior. Only "covariance" is also offered by regressors."""

_ONE_PER_ROW = {"gradients": "BADGE needs one gradient", "features": "Herding needs one vector"}


def run(
    choose: Callable[[Query], Batch],
    learner: Any,
    X: Rows,
    n_instances: int,
    random_state: Seed,
    return_scores: bool,
    *,
    needs: Needs,
) -> Picks:
    """Check a strategy's arguments, let ``choose`` pick, and answer in the caller's form."""
    with modal.no_second_attempt(), without_callers_modes():
        size = check_count("n_instances", n_instances)
        model = Model(estimator_of(learner), getattr(learner, "_label_kind", None))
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
        rng = _generator(random_state, model, len(pool))
        is_cold = needs != "nothing" and model.is_cold(learner)
        encoded = None if needs == "nothing" else pool.rows_to_encode(size, is_cold=is_cold)
        if encoded is not None:
            logger.info(
                "Picking from %d of %d rows: see MODAL_BEMPS_FIRST_ROWS.", len(encoded), len(pool)
            )
            pool = pool.subset(encoded)
        if is_cold:
            choose = _cold_start
        elif needs == "committee" or (needs in ("posterior", "covariance") and not pool.posterior):
            _check_members(pool)
        taught = (getattr(learner, name, None) for name in ("X_training", "y_training"))
        positions, scores = choose(Query(pool, min(size, len(pool)), rng, *taught))
    positions = positions if encoded is None else encoded[positions]
    return (positions, scores) if return_scores or modal.wants_scores(learner) else positions


def _check_model(model: Model, needs: Needs) -> None:
    item = model.label_kind.item
    if needs in _ONE_PER_ROW and item != "row":
        raise TypeError(
            f"{_ONE_PER_ROW[needs]} per row, and a {model.name} has one per {item}. "
            "Use BEMPS, which also gives a diverse batch, or margin, entropy or BALD."
        )
    if model.label_kind.is_numeric and needs != "nothing":
        _check_regressor(model, needs)
        return
    if needs == "nothing" or model.is_committee:
        return
    if needs in ("committee", "posterior", "covariance"):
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
    if not (model.is_committee or model.is_gaussian_process):
        raise TypeError(
            f"This strategy needs a committee, whose members can disagree, and got one "
            f"{model.name}. Make one with RegressorCommittee(estimator), or pass a forest, "
            "bagging, a Gaussian process or any regressor with vote."
        )


def _check_members(pool: Pool) -> None:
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
    needed = {"class": "two classes", "multi_label": "differing labels", "number": "a label"}
    notice = (
        f"Cold start: the model has not been fitted on {needed[query.pool.model.label_kind.name]} "
    )
    notice += "yet, so the batch is %s."
    if (embeddings := query.pool.embeddings()) is None:
        logger.warning(notice, "random")
        return query.in_pick_order(lambda rows: rows[: query.size])
    logger.warning(notice, "spread over the pool's embeddings")
    return query.near_centres(embeddings)
