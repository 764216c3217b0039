"""Finding the rows of one class, as in screening papers for a review."""

from typing import Any

import numpy as np

from modal_bemps.inputs.rows import Rows
from modal_bemps.runtime.seeds import Seed
from modal_bemps.strategies.query import Batch, Query
from modal_bemps.strategies.run import Picks, run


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
