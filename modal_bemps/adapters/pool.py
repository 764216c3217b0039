"""A model's answers about one set of rows: checked, and computed at most once."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import NotFittedError
from torch import Tensor

from modal_bemps.adapters.estimators import check_vote_count
from modal_bemps.adapters.model import Model
from modal_bemps.adapters.protocol import ModelProtocol, Pooling
from modal_bemps.labels.arrays import Labels
from modal_bemps.networks.text import TextBackbone
from modal_bemps.rows.containers import Positions, Rows, count, take
from modal_bemps.rows.keys import Keys
from modal_bemps.rows.sampling import stable_sample
from modal_bemps.scoring.similarity import scale_by_range
from modal_bemps.scoring.votes import check_label_votes, check_number_votes, check_votes

_VOTE_CHECKS: dict[str, Callable[[Any, str], Tensor]] = {
    "class": check_votes,
    "multi_label": check_label_votes,
    "number": check_number_votes,
}
_MIN_ROWS_PER_PICK = 4


class Pool:
    """The rows ``X``, which ``model.check_rows`` has returned, as the model sees them."""

    def __init__(self, model: Model, X: Rows) -> None:
        self.model = model
        self.X = X

    def __len__(self) -> int:
        """Return the number of rows."""
        return count(self.X)

    def subset(self, rows: Positions) -> "Pool":
        """Return the pool of some of these rows."""
        return Pool(self.model, take(self.X, rows))

    def keys(self) -> Keys:
        """Return a number per row that only its copies share."""
        return self.model.adapted.row_keys(self.X)

    def is_empty(self) -> NDArray[np.bool_]:
        """Return which rows have no item to label, as a sentence with no word."""
        if not self.model.traits.checks_rows:  # A Pipeline's rows may not be sentences yet.
            return np.zeros(len(self), dtype=bool)
        return np.asarray(self.model.label_kind.spans(self.X).sizes == 0)

    def rows_to_encode(self, batch_size: int, *, is_cold: bool) -> Positions | None:
        """Return the rows to pick from, where encoding all would keep the user waiting."""
        limit = self.model.adapted.encoding_limit(self.X, is_cold=is_cold)
        if limit is None:
            return None
        size = max(limit, _MIN_ROWS_PER_PICK * batch_size)
        if len(self) <= size:
            return None
        return stable_sample(self.model.adapted.encoded_part(self.X), size)

    @cached_property
    def votes(self) -> Tensor:
        """A committee's votes: [items, members] and then classes, or labels and (no, yes)."""
        step, rows = self._unwrapped
        return self._checked(step.member_votes(rows))

    @cached_property
    def mean_vote(self) -> Tensor:
        """The model's probabilities as the votes of one member, [items, 1, classes]."""
        step, rows = self._unwrapped
        probabilities = step.mean_vote(rows)
        if probabilities is None:
            return self.votes.mean(1, keepdim=True, dtype=torch.float64)
        return self._checked(probabilities[:, None])

    @cached_property
    def pooling(self) -> Pooling:
        """Each row's items, and what it costs to label."""
        step, rows = self._unwrapped
        return step.pooling(rows) or Pooling(len(self))

    @cached_property
    def posterior(self) -> tuple[Any, Rows] | None:
        """The model's posterior in closed form, if it has one, and the rows as it reads them."""
        step, rows = self._unwrapped
        return step.posterior(rows)

    @property
    def device(self) -> torch.device | None:
        """Where the model runs, if that is known."""
        step, _ = self._unwrapped
        return step.compute_device

    @property
    def has_features(self) -> bool:
        """Whether there are features. Unless the model says so, one row is tried."""
        return self.model.traits.assume_features or self.subset(np.arange(1)).features() is not None

    def features(self, items: Positions | None = None) -> Any:
        """Return vectors whose cosines say how similar the items are, or None if there are none."""
        step, rows = self._unwrapped
        features = step.features(rows, items)
        if features is None:
            return None
        if sparse.issparse(features) or not step.traits.has_encoder:
            return scale_by_range(features)
        return features - features.mean(0)  # In float32 a large mean would swamp the cosines.

    def last_layer(self) -> tuple[Tensor, Any]:
        """Return the last linear layer's probabilities, [items, 1, classes], and its input."""
        step, rows = self._unwrapped
        probabilities, features = step.last_layer(rows)
        if probabilities is None:
            return self.mean_vote, features
        return self._checked(probabilities[:, None]), features

    def noise(self, X: Rows | None, y: Labels | None) -> float:
        """Return a numeric label's variance, given the rows that the model was fitted on, if any.

        Where the model can't tell, it is taken to be the members' mean variance.
        """
        step, rows = self._unwrapped if X is None else self.model.adapted.unwrap(X)
        noise = step.label_noise(rows, None if y is None else np.ravel(y))
        return self.votes.var(1).mean().item() if noise is None else noise

    def embeddings(self) -> Tensor | None:
        """Return a vector per row that needs no labels, if the model has one."""
        if not self._reaches_encoder():
            return None
        step, rows = self._unwrapped
        return step.embeddings(rows)

    def text_encoder(self, name: str | os.PathLike[str] | None) -> tuple[TextBackbone | None, Rows]:
        """Return the model's own text encoder, or the named one in its place, and its input."""
        texts = self.model.adapted.encoded_part(self.X)
        if not self._reaches_encoder():
            return None, texts
        step, rows = self._unwrapped
        encoder = step.text_encoder(name)
        return encoder, texts if encoder is None else rows

    @cached_property
    def _unwrapped(self) -> tuple[ModelProtocol, Rows]:
        return self.model.adapted.unwrap(self.X)

    def _reaches_encoder(self) -> bool:
        """Tell whether the model has an encoder, with no step before it that awaits a fit."""
        if not self.model.traits.has_encoder:
            return False
        try:
            _ = self._unwrapped
        except NotFittedError:
            return False
        return True

    def _checked(self, votes: Any) -> Tensor:
        n_items = self.pooling.n_items  # First, so that a pool with no items gets its own error.
        checked = _VOTE_CHECKS[self.model.label_kind.name](votes, "The model's votes")
        check_vote_count(len(checked), n_items)
        return checked
