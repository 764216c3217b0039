"""A model's answers about one set of rows: checked, and computed at most once."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.exceptions import NotFittedError
from torch import Tensor

from modal_bemps.adapters.estimators import outputs_of
from modal_bemps.adapters.model import Model
from modal_bemps.adapters.outputs import Outputs
from modal_bemps.adapters.pooling import Pooling
from modal_bemps.adapters.votes import check_vote_count
from modal_bemps.labels.arrays import Labels
from modal_bemps.networks.text import TextBackbone
from modal_bemps.rows.containers import Positions, Rows, count, take
from modal_bemps.rows.keys import Keys, content_keys
from modal_bemps.rows.sampling import stable_sample
from modal_bemps.scoring.similarity import scale_by_range
from modal_bemps.scoring.votes import check_label_votes, check_number_votes, check_votes

_CHECKS: dict[str, Callable[[Any, str], Tensor]] = {
    "class": check_votes,
    "multi_label": check_label_votes,
    "number": check_number_votes,
}


class Pool:
    """The rows ``X``, which ``model.check_rows`` has returned, as the model sees them."""

    def __init__(self, model: Model, X: Rows) -> None:
        self.model, self.X = model, X

    def __len__(self) -> int:
        """Return the number of rows."""
        return count(self.X)

    def subset(self, rows: Positions) -> "Pool":
        """Return the pool of some of these rows."""
        return Pool(self.model, take(self.X, rows))

    def rows_to_encode(self, batch_size: int, *, is_cold: bool) -> Positions | None:
        """Return the rows to pick from, where encoding all would keep the user waiting."""
        limit = self._outputs.max_rows_to_encode(is_cold) if self.model.is_our_committee else None
        if limit is None or len(self) <= (size := max(limit, 4 * batch_size)):
            return None
        return stable_sample(self.X, size)

    @cached_property
    def votes(self) -> Tensor:
        """A committee's votes: [items, members] and then classes, or labels and (no, yes)."""
        return self._checked(self._outputs.votes())

    @cached_property
    def mean_vote(self) -> Tensor:
        """The model's probabilities as the votes of one member, [items, 1, classes]."""
        if self._outputs.mean_needs_votes:
            return self.votes.mean(1, keepdim=True, dtype=torch.float64)
        return self._checked(self._outputs.mean_vote()[:, None])

    @cached_property
    def pooling(self) -> Pooling:
        """Each row's items, and what it costs to label."""
        return self._outputs.pooling() or Pooling(len(self))

    @property
    def posterior(self) -> tuple[Any, Rows] | None:
        """The model's posterior in closed form, if it has one, and the rows as it reads them."""
        return self._outputs.posterior()

    def noise(self, X: Rows | None, y: Labels | None) -> float:
        """Return a numeric label's variance, given the rows that the model was fitted on, if any.

        Where the model can't tell, it is taken to be the members' mean variance.
        """
        known = self if X is None else Pool(self.model, X)
        noise = known._outputs.noise(None if y is None else np.ravel(y))
        return self.votes.var(1).mean().item() if noise is None else noise

    @property
    def device(self) -> torch.device | None:
        """Where the model runs, if that is known."""
        return self._outputs.device

    @property
    def has_features(self) -> bool:
        """Whether there are features. Assumed for our committees, to save a forward pass."""
        return self.model.ends_in_our_committee or self.subset(np.arange(1)).features() is not None

    def features(self, items: Positions | None = None) -> Any:
        """Return vectors whose cosines say how similar the items are, or None if there are none."""
        features = self._outputs.features(items)
        if features is None:
            return None
        if self._outputs.features_need_scaling or sparse.issparse(features):
            return scale_by_range(features)
        return features - features.mean(0)  # In float32 a large mean would swamp the cosines.

    def last_layer(self) -> tuple[Tensor, Any]:
        """Return the last linear layer's probabilities, [items, 1, classes], and its input."""
        vote, features = self._outputs.last_layer()
        return self.mean_vote if vote is None else self._checked(vote[:, None]), features

    def keys(self) -> Keys:
        """Return a number per row that only its copies share."""
        return self._outputs.keys() if self.model.is_our_committee else content_keys(self.X)

    def embeddings(self) -> Tensor | None:
        """Return a vector per row that needs no labels, if the model has one."""
        outputs = self._outputs_before_fit()
        return outputs.embeddings() if outputs else None

    def text_encoder(self, name: str | os.PathLike[str] | None) -> tuple[TextBackbone | None, Rows]:
        """Return the model's own text encoder, or the named one in its place, and its input."""
        outputs = self._outputs_before_fit()
        if outputs and (encoder := outputs.text_encoder(name)):
            return encoder, outputs.rows
        return None, self.X

    @cached_property
    def _outputs(self) -> Outputs:
        estimator = self.model.estimator
        return (
            estimator.outputs(self.X)
            if self.model.is_our_committee
            else outputs_of(estimator, self.X)
        )

    def _outputs_before_fit(self) -> Outputs | None:
        """Return our committee's outputs, unless a Pipeline's step before it needs a fit first."""
        try:
            return self._outputs if self.model.ends_in_our_committee else None
        except NotFittedError:
            return None

    def _checked(self, votes: Any) -> Tensor:
        n_items = self.pooling.n_items
        P = _CHECKS[self.model.label_kind.name](votes, "The model's votes")
        check_vote_count(len(P), n_items)
        return P
