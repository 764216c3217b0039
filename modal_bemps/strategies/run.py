"""What every strategy does first and last: the checks, the seed, the cold start, the result."""

import logging
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from modal_bemps.adapters.model import Model
from modal_bemps.adapters.pool import Pool
from modal_bemps.compat import queries
from modal_bemps.compat.learners import estimator_of
from modal_bemps.inputs.arguments import check_count
from modal_bemps.inputs.rows import Positions, Rows
from modal_bemps.runtime.devices import without_callers_modes
from modal_bemps.runtime.seeds import Seed, generator, peek_seed
from modal_bemps.scoring.votes import members_agree
from modal_bemps.strategies.query import Batch, Query

logger = logging.getLogger(__name__)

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
    with queries.no_second_attempt(), without_callers_modes():
        size = check_count("n_instances", n_instances)
        model = Model(estimator_of(learner), getattr(learner, "_target", None))
        pool = Pool(model, model.check_rows(X, "The pool"))
        if not len(pool):
            raise ValueError("The pool is empty: there is no row left to pick.")
        queries.check_retrievable(X, size)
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
    return (positions, scores) if return_scores or queries.wants_scores(learner) else positions


def _check_model(model: Model, needs: Needs) -> None:
    if needs in _ONE_PER_ROW and model.target.item != "row":
        raise TypeError(
            f"{_ONE_PER_ROW[needs]} per row, and a {model.name} has one per {model.target.item}. "
            "Use BEMPS, which also gives a diverse batch, or margin, entropy or BALD."
        )
    if model.target.kind == "number" and needs != "nothing":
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
    needed = {"class": "two classes", "labels": "differing labels", "number": "a label"}
    notice = f"Cold start: the model has not been fitted on {needed[query.pool.model.target.kind]} "
    notice += "yet, so the batch is %s."
    if (embeddings := query.pool.embeddings()) is None:
        logger.warning(notice, "random")
        return query.in_pick_order(lambda rows: rows[: query.size])
    logger.warning(notice, "spread over the pool's embeddings")
    return query.near_centres(embeddings)
