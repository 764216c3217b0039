"""Our committees' votes and features, as strategies get them."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modal_bemps.adapters.estimators import MemberOutputs
from modal_bemps.adapters.pooling import Pooling
from modal_bemps.networks.batches import concatenate
from modal_bemps.networks.inference import last_layer_input, last_layer_output
from modal_bemps.networks.objectives import objective_for
from modal_bemps.networks.text import TextBackbone
from modal_bemps.rows.containers import Positions
from modal_bemps.rows.keys import Keys
from modal_bemps.rows.sampling import max_rows_to_encode
from modal_bemps.runtime.devices import resolve_device


class CommitteeOutputs(MemberOutputs):
    """They skip the committee's public methods, which would check the rows again."""

    @property
    def mean_needs_votes(self) -> bool:
        """Whether ``predict_proba`` is the mean of the votes, as it is unless a user changed it."""
        return not self._is_overridden("predict_proba")

    def first_member(self) -> Any:
        """Return the member whose features stand for all."""
        return self.estimator._first_member()

    def last_layer(self) -> tuple[Any, Any]:
        """With several labels, the first member may answer for only one of them."""
        if self.estimator.label_kind.is_multi_label:
            return None, self.features()
        return super().last_layer()

    def votes(self) -> Any:
        """Return the votes, on the device that they were computed on."""
        if self._is_overridden("vote_proba"):
            return self.estimator.label_kind.ungroup(self.estimator.vote_proba(self.rows))
        return self.estimator._votes(self.rows)

    def mean_vote(self) -> Any:
        """Return ``predict_proba`` for the items."""
        return self.estimator.label_kind.ungroup(self.estimator.predict_proba(self.rows))

    def keys(self) -> Keys:
        """Return a number per row that only its copies share."""
        return self.estimator._keys(self.rows)

    def pooling(self) -> Pooling | None:
        """Return each row's items and cost, where a row is not one item."""
        return self.estimator._pooling(self.rows)

    def _is_overridden(self, method: str) -> bool:
        module = getattr(getattr(self.estimator, method), "__module__", None)
        return module != "modal_bemps.committees.base"


class NeuralOutputs(CommitteeOutputs):
    """The features are the input of the first net's last linear layer."""

    features_need_scaling = False

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """Where the members run."""
        return self.estimator._mode.encoder.device

    def features(self, items: Positions | None = None) -> Any:
        """Return the features of all items, or of some."""
        return self._features(items).cpu().numpy()

    def last_layer(self) -> tuple[Any, Any]:
        """Return the first net's mean vote, and its features."""
        features = self._features(None)
        logits = last_layer_output(self.first_member(), features)
        vote = objective_for(self.estimator.label_kind).probabilities(logits).mean(1)
        return vote.cpu().numpy(), features.cpu().numpy()

    def max_rows_to_encode(self, is_cold: bool) -> int | None:
        """Limit the cold start. The paper's strategies then score the whole pool."""
        on_gpu = resolve_device(self.estimator.device).type == "cuda"
        return max_rows_to_encode(0, on_gpu=on_gpu) if is_cold else None

    def embeddings(self) -> Tensor:
        """Return the pretrained encoder's mean state for each row."""
        return concatenate(self.estimator._new_mode().embeddings(self.rows), len(self.rows))

    def text_encoder(self, name: str | os.PathLike[str] | None) -> TextBackbone:
        """Return the pretrained encoder, or the named one with the same settings."""
        if self.estimator._encoder_type is not TextBackbone:
            raise TypeError(
                "ALPS is for text only, and for whole texts: it can't serve this "
                f"{type(self.estimator).__name__}. Use BEMPS or margin sampling."
            )
        return self.estimator._new_encoder(name)

    def _features(self, items: Positions | None) -> Tensor:
        if items is None:
            items = np.arange(self.estimator.label_kind.spans(self.rows).total)
        return last_layer_input(self.first_member(), self.estimator._mode, self.rows, items)
