"""A few-shot model's posterior and features, as strategies get them."""

from functools import cached_property
from typing import Any

import torch
from scipy import sparse
from torch import Tensor

from modal_bemps.adapters.outputs import Outputs
from modal_bemps.committees.few_shot.views import keys_of
from modal_bemps.inputs.keys import Keys
from modal_bemps.inputs.rows import Positions, Rows, count
from modal_bemps.networks.batches import concatenate
from modal_bemps.posterior.features import Features
from modal_bemps.posterior.model import Posterior
from modal_bemps.targets.numbers import NumberTarget


class FewShotOutputs(Outputs):
    """Its features are the dense views, weighed as in the kernel, or else the sparse ones."""

    features_need_scaling = False

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """Where the posterior is computed."""
        return self._posterior[0].inducing.device

    def posterior(self) -> tuple[Posterior, Rows]:
        """Return the posterior, and the rows as it reads them."""
        return self._posterior

    def features(self, items: Positions | None = None) -> Any:
        """Return the features of all rows."""
        return _features(*self._posterior)

    def max_rows_to_encode(self, is_cold: bool) -> int | None:
        """Limit the rows that go through a pretrained model."""
        fit, kind = self.estimator._fit, self.estimator._kind(self.rows)
        return self.estimator._max_rows_to_encode(kind, fit.n_labels if fit else 0)

    def embeddings(self) -> Tensor | None:
        """Return the dense features before any label. They don't depend on the classes."""
        fit, rows = self.estimator._fit_on_no_labels(self.rows, NumberTarget())
        features = _features(fit.posterior, rows)
        return None if sparse.issparse(features) else torch.from_numpy(features)

    def keys(self) -> Keys:
        """Return a number per row that only its copies share."""
        return keys_of(self.estimator._kind(self.rows), self.rows)

    @cached_property
    def _posterior(self) -> tuple[Posterior, Rows]:
        fit, rows = self.estimator._fit_for(self.rows)
        return fit.posterior, rows


def _features(posterior: Posterior, rows: Rows) -> Any:
    blocks = (points.features for points in posterior.in_blocks(rows, "Encoding"))
    if not posterior.inducing.dense.shape[1]:
        return sparse.vstack([sparse.hstack(block.views) for block in blocks], "csr")
    parts = (_weighed(block, posterior.view_weights).cpu() for block in blocks)
    return concatenate(parts, count(rows)).numpy()


def _weighed(rows: Features, weights: list[float]) -> Tensor:
    views = zip(rows.views, weights, strict=True)
    return torch.cat([view * weight**0.5 for view, weight in views if isinstance(view, Tensor)], 1)
