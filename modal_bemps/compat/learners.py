"""Looking inside modAL's learners."""

from typing import Any

from modAL.models.base import BaseLearner


def estimator_of(learner: Any) -> Any:
    """Return a learner's estimator, after any fit that it has put off. Anything else stays."""
    while isinstance(learner, BaseLearner):
        getattr(learner, "_run_deferred_fit", lambda: None)()
        learner = learner.estimator
    return learner
