"""Votes and features of an estimator that follows scikit-learn's conventions."""

import os
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from modal_bemps.adapters.pooling import Pooling
from modal_bemps.adapters.votes import probabilities
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.networks.text import TextBackbone
from modal_bemps.rows.containers import Positions, Rows, as_rows, count, holds_text
from modal_bemps.rows.keys import Keys, content_keys


class Outputs:
    """What the last step of a model says about the rows that reach it. Nothing is checked here."""

    device: torch.device | None = None
    """Where the model runs, if that is known."""
    features_need_scaling = True
    """Whether the features' columns need scaling before they can be compared."""

    def __init__(self, estimator: Any, rows: Rows) -> None:
        self.estimator, self.rows = estimator, rows

    @property
    def mean_needs_votes(self) -> bool:
        """Whether the mean vote comes from ``votes``, and not from ``mean_vote``."""
        return not hasattr(self.estimator, "predict_proba")

    def votes(self) -> Any:
        """Return a committee's votes, [items, members, classes]."""
        model = self.estimator
        return (
            model.vote_proba(self.rows) if hasattr(model, "vote_proba") else model.vote(self.rows)
        )

    def noise(self, y: Labels | None) -> float | None:
        """Return the variance of a numeric label, if it is known. ``y`` are these rows' labels."""
        return None

    def mean_vote(self) -> Any:
        """Return the probabilities, [items, classes]."""
        return probabilities(self.estimator, self.rows)

    def features(self, items: Positions | None = None) -> Any:
        """Return the input of the last linear layer, dense or sparse, or None if there is none.

        ``items`` are the sorted positions that are wanted, where a row has several items.
        """
        return _as_numbers(self.rows)

    def last_layer(self) -> tuple[Any, Any]:
        """Return the probabilities that the features lead to, and the features.

        The probabilities are None where they are the mean vote.
        """
        return None, self.features()

    def posterior(self) -> tuple[Any, Rows] | None:
        """Return the model's posterior in closed form, if it has one, and the rows for it."""
        return None

    def max_rows_to_encode(self, is_cold: bool) -> int | None:
        """Return the most rows that a query should encode, if there is such a limit."""
        return None

    def embeddings(self) -> Tensor | None:
        """Return a vector per row that needs no labels, if the model has one."""
        return None

    def text_encoder(self, name: str | os.PathLike[str] | None) -> TextBackbone | None:
        """Return the model's own text encoder, if it has one, or the named one in its place."""
        return None

    def keys(self) -> Keys:
        """Return a number per row that only its copies share."""
        return content_keys(self.rows)

    def pooling(self) -> Pooling | None:
        """Return each row's items and cost, where a row is not one item."""
        return None


@runtime_checkable
class Committee(Protocol):
    """What our committees offer beyond scikit-learn's methods."""

    @property
    def label_kind(self) -> LabelKind:
        """The kind of label."""

    @property
    def is_trained(self) -> bool:
        """Whether it has been fitted on labels of two classes."""

    @property
    def needs_labels(self) -> bool:
        """Whether it must be fitted before it can vote."""

    def check_rows(self, X: Rows, name: str = "X") -> Rows:
        """Return the rows as the members take them, or raise."""

    def outputs(self, rows: Rows) -> Outputs:
        """Return the votes and features of checked rows, each computed when it is asked for."""


def _as_numbers(X: Rows) -> Any:
    """Return the rows as floats, with a column per category and NaN for gaps, or else None."""
    if isinstance(X, Tensor):
        X = X.detach().to("cpu", torch.promote_types(X.dtype, torch.float32))
    try:
        if holds_text(X := as_rows(X)):
            return None
        if isinstance(X, pd.DataFrame):
            X = X.set_axis(range(X.shape[1]), axis=1)  # Names may repeat.
            X = pd.get_dummies(X, columns=X.select_dtypes("category").columns)
            X = X.to_numpy(dtype=float, na_value=np.nan)
        rows = X if sparse.issparse(X) else np.asarray(X).reshape(count(X), -1)
        fits_float32 = np.can_cast(rows.dtype, np.float32)
        return rows.astype(np.float32 if fits_float32 else np.float64, copy=False)
    except (TypeError, ValueError):
        return None
