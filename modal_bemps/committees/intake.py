"""Checking rows and labels outside a fit, in the way that the model they are meant for needs."""

from typing import Any

import numpy as np

from modal_bemps.committees.base import BaseCommittee
from modal_bemps.committees.token import TokenCommittee
from modal_bemps.committees.wrappers import final_step
from modal_bemps.inputs.keys import Keys, content_keys
from modal_bemps.inputs.labels import Labels, check_labels, encode
from modal_bemps.inputs.rows import Rows, check_rows, count
from modal_bemps.inputs.tags import check_sentences, check_tags


def check_targets(model: Any, X: Rows, y: Any, name: str = "y") -> Labels:
    """Return a label per row or, for a model that tags words, a list of tags per row."""
    n_rows = count(check_rows(X))
    if not isinstance(committee := final_step(model), TokenCommittee):
        labels = check_labels(y, n_rows, name)
        if isinstance(committee, BaseCommittee) and committee.classes is not None:
            encode(labels, np.unique(check_labels(committee.classes, name="classes")), name)
        return labels
    if not isinstance(model, TokenCommittee):  # Only the Pipeline's fit will show the sentences.
        return check_tags(y, n_rows, name)
    return model._check_tags(check_sentences(X), y, name)


def row_keys(model: Any, X: Rows) -> Keys:
    """Return a number per row that only its copies share."""
    return model._keys(X) if isinstance(model, BaseCommittee) else content_keys(X)
