"""A member for several labels per row, from a classifier that may take only one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags

from modal_bemps.adapters.wrappers import final_step
from modal_bemps.committees.base import TrainingSet
from modal_bemps.committees.members import fit_member, takes_codes
from modal_bemps.committees.splits import Split

_NO_AND_YES = np.arange(2)


@dataclass(frozen=True)
class PerLabel:
    """For each label a classifier, or the 0 or 1 that all its training rows have."""

    parts: list[Any]

    @property
    def first(self) -> Any:
        """A classifier whose features stand for all, if there is one."""
        return next((part for part in self.parts if not isinstance(part, int)), None)


def fit_multi_label(estimator: Any, data: TrainingSet, split: Split, seed: int) -> Any:
    """Fit one clone where the estimator predicts probabilities for several labels itself."""
    if _takes_matrix(estimator) and data.codes.shape[1] > 1:
        return fit_member(estimator, data, _NO_AND_YES, split, seed)

    def part(column: np.ndarray) -> Any:
        if len(answers := np.unique(column[split.training])) == 1:
            return int(answers[0])
        return fit_member(estimator, replace(data, codes=column), _NO_AND_YES, split, seed)

    return PerLabel([part(column) for column in data.codes.T])


def _takes_matrix(estimator: Any) -> bool:
    step = final_step(estimator)
    if not isinstance(step, BaseEstimator) or takes_codes(estimator):
        return False
    tags = get_tags(step)
    is_multi = tags.classifier_tags is not None and tags.classifier_tags.multi_label
    return is_multi and hasattr(step, "predict_proba")
