"""The edge that all strategies share: checks, seeds, copies, the cold start and the result."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError
from torch import Tensor

from modal_bemps.committees import voters
from modal_bemps.committees.intake import row_keys
from modal_bemps.committees.neural import NeuralCommittee
from modal_bemps.committees.token import TokenCommittee
from modal_bemps.committees.wrappers import final_input, final_step, first_input
from modal_bemps.compat import queries
from modal_bemps.inputs.arguments import check_count, check_fraction
from modal_bemps.inputs.rows import Positions, Rows, check_rows, count
from modal_bemps.inputs.spans import Spans
from modal_bemps.networks.batches import joined
from modal_bemps.runtime.seeds import Seed, generator, peek_seed
from modal_bemps.scoring.votes import check_votes, members_agree
from modal_bemps.selection import Scores, nearest_to_centres, ranking
from modal_bemps.strategies.pooling import Sentences

logger = logging.getLogger(__name__)

Batch: TypeAlias = tuple[Positions, Scores]
Picks: TypeAlias = Positions | Batch
Needs: TypeAlias = Literal["committee", "classifier", "nothing"]


@dataclass
class Query:
    """One checked request for ``size`` rows of the pool ``X``."""

    model: Any
    X: Rows
    size: int
    rng: np.random.Generator

    def final_rows(self) -> Rows | None:
        """Return the pool as a Pipeline's last step gets it, unless a step is still unfitted."""
        try:
            return final_input(self.model, self.X)
        except NotFittedError:
            return None

    @cached_property
    def sentences(self) -> Sentences | None:
        """The pool's sentences, if the model votes on words."""
        return self._sentences_in(self.X)

    def votes(self, X: Rows | None = None) -> Tensor:
        """Return the committee's checked votes on the pool, or on other rows."""
        rows = self.X if X is None else X
        P = self.checked(voters.votes(self.model, rows), rows)
        if P.shape[1] < 2:
            raise ValueError(
                "This strategy needs a committee of at least 2 members, and this one has 1. "
                "Raise n_members, or set n_dropout to vote with dropout masks."
            )
        if X is None and members_agree(P):
            warnings.warn(
                "The committee's members never disagree on this pool, so every score is 0 and "
                "the batch is random. Give them different seeds or different training rows.",
                stacklevel=5,
            )
        return P

    def mean_vote(self) -> Tensor:
        """Return the model's checked probabilities as the votes of one member."""
        return self.checked(voters.mean_vote(self.model, self.X)[:, None], self.X)

    def checked(self, votes: Any, X: Rows) -> Tensor:
        """Return a model's votes on ``X`` as a tensor, if they are sound."""
        sentences = self.sentences if X is self.X else self._sentences_in(X)
        expected = sentences.words.total if sentences else count(X)
        P = check_votes(votes, "The model's votes")
        if len(P) != expected:
            raise ValueError(f"The model gave votes for {len(P)} rows, but got {expected}.")
        return P

    def ranked(self, scores: Scores) -> tuple[Positions, Positions]:
        """Return the distinct rows, best score first, and apart from them their copies."""
        return self._set_copies_apart(ranking(self._of_rows(scores), self.rng))

    def by_score(
        self, scores: Tensor, choose: Callable[[Positions], Positions] | None = None
    ) -> Batch:
        """Return the best-scored rows, or those that ``choose`` takes from their ranking."""
        values = self._of_rows(scores.cpu().numpy())
        ranked = ranking(values, self.rng)
        picked = np.zeros(len(values), dtype=bool)
        picked[self._without_copies(ranked, choose or (lambda rows: rows[: self.size]))] = True
        positions = ranked[picked[ranked]]
        return positions, values[positions]

    def in_pick_order(self, choose: Callable[[Positions], Positions]) -> Batch:
        """Return what ``choose`` takes from the shuffled rows, for a strategy with no score."""
        return ranked_batch(self._without_copies(self.rng.permutation(count(self.X)), choose))

    def near_centres(self, vectors: Tensor) -> Batch:
        """Return the rows nearest the k-means centres of the whole pool's vectors."""
        return self.in_pick_order(
            lambda rows: nearest_to_centres(rows, vectors.__getitem__, self.size, self.rng)
        )

    def _sentences_in(self, X: Rows) -> Sentences | None:
        committee = final_step(self.model)
        if not isinstance(committee, TokenCommittee):
            return None
        words = Spans(map(len, committee._check_rows(final_input(self.model, X))))
        if not words.total:
            raise ValueError("There is no word to score: every sentence is empty.")
        return Sentences(words, check_fraction("length_penalty", committee.length_penalty))

    def _of_rows(self, scores: Scores) -> Scores:
        return self.sentences.scores(scores) if self.sentences else scores

    def _set_copies_apart(self, ranked: Positions) -> tuple[Positions, Positions]:
        is_copy = pd.Index(row_keys(self.model, self.X)[ranked]).duplicated()
        return ranked[~is_copy], ranked[is_copy]

    def _without_copies(
        self, ranked: Positions, choose: Callable[[Positions], Positions]
    ) -> Positions:
        """Offer ``choose`` each row's first copy. The others only fill up a batch."""
        distinct, copies = self._set_copies_apart(ranked)
        picks = choose(distinct)
        return np.concatenate([picks, copies[: self.size - len(picks)]])


def ranked_batch(positions: Positions) -> Batch:
    """Give picks that have no score their countdown, from the batch's size to 1."""
    return positions, np.arange(len(positions), 0, -1, dtype=np.float64)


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
    with queries.only_once():
        size = check_count("n_instances", n_instances)
        rows = check_rows(X, "The pool")
        if not count(rows):
            raise ValueError("The pool is empty: there is no row left to pick.")
        queries.check_retrievable(X, size)
        model = voters.model_of(learner)
        _check_model(model, needs)
        if size > count(rows):
            warnings.warn(
                f"n_instances={size}, but the pool has only {count(rows)} rows: returning all.",
                stacklevel=3,
            )
        rng = _generator(random_state, model, count(rows))
        query = Query(model, first_input(model, rows, "The pool"), min(size, count(rows)), rng)
        if needs != "nothing" and voters.is_cold(learner):
            choose = _cold_start
        positions, scores = choose(query)
    return (positions, scores) if return_scores or queries.wants_scores(learner) else positions


def _check_model(model: Any, needs: Needs) -> None:
    if needs == "nothing" or voters.is_committee(model):
        return
    name = type(final_step(model)).__name__
    if needs == "committee":
        raise TypeError(
            f"This strategy needs a committee, whose members can disagree, and got one {name}. "
            "Make one with ClassifierCommittee(estimator), or pass a forest, bagging, soft "
            "voting or any object with vote_proba."
        )
    if not hasattr(model, "predict_proba"):
        raise TypeError(
            f"This strategy needs class probabilities, and {name} has no predict_proba. Wrap it "
            "in ClassifierCommittee(estimator) or in CalibratedClassifierCV."
        )


def _generator(random_state: Seed, model: Any, n_rows: int) -> np.random.Generator:
    inherited = getattr(final_step(model), "random_state", None)
    if random_state is not None or inherited is None:
        return generator(random_state)
    # The pool shrinks from round to round, so each round draws anew.
    return np.random.default_rng([peek_seed(inherited), n_rows])


def _cold_start(query: Query) -> Batch:
    notice = "Cold start: the model has not been fitted on two classes yet, so the batch is %s."
    committee = final_step(query.model)
    if not isinstance(committee, NeuralCommittee) or (rows := query.final_rows()) is None:
        logger.warning(notice, "random")
        return query.in_pick_order(lambda rows: rows[: query.size])
    rows, encoder = committee._check_rows(rows, "The pool"), committee._new_encoder()
    logger.warning(notice, "spread over the pool's embeddings")
    return query.near_centres(joined(encoder.embeddings(rows), len(rows)))
