"""The fitted posterior: probabilities at any rows, and the covariance between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from modal_bemps.inputs.rows import Rows, count, take
from modal_bemps.posterior.features import Features
from modal_bemps.posterior.names import NamePrior
from modal_bemps.posterior.readers import Reader
from modal_bemps.posterior.unlabelled import read
from modal_bemps.runtime.blocks import blocks
from modal_bemps.runtime.devices import block_size
from modal_bemps.runtime.progress import progress


@dataclass(frozen=True)
class Posterior:
    """Logits are linear in a row's kernel with the inducing rows, its features and its prior."""

    readers: list[Reader]
    prior: NamePrior | None
    inducing: Features
    view_weights: list[float]
    noise: float
    temperature: float
    """What a unit of the process is worth in logits."""
    explained: Tensor
    """[m, m]: the covariance is ``k(x, z) - k(x, m) explained k(m, z)``."""
    kernel_weights: Tensor
    """[m, c]"""
    feature_weights: Tensor | None
    """[dense width, c], from self-training."""
    prior_weights: Tensor | None
    """[c, c]"""
    bias: Tensor

    def at(self, rows: Rows) -> "Points":
        """Return the posterior at a few thousand rows at most."""
        return Points(self, read(self.readers, rows, self.inducing.device))

    def without_kernel(self) -> "Posterior":
        """Return a model of far cheaper, rougher logits, if they have a linear part to go by."""
        if self.feature_weights is None:
            return self
        return replace(self, inducing=self.inducing[:0], kernel_weights=self.kernel_weights[:0])

    def in_blocks(self, rows: Rows, activity: str) -> Iterator["Points"]:
        """Yield the posterior at any number of rows, in bounded memory."""
        width = max(1000, *self.kernel_weights.shape)
        with progress(activity, count(rows), "row") as bar:
            for part in blocks(count(rows), width, 2 * block_size(self.inducing.device)):
                yield self.at(take(rows, np.arange(part.start, part.stop)))
                bar.update(part.stop - part.start)


@dataclass(frozen=True)
class Points:
    """The posterior at some rows. Each part is computed when it is first needed."""

    posterior: Posterior
    features: Features

    @cached_property
    def kernel(self) -> Tensor:
        """The kernel with the inducing rows, [n, m]."""
        return self.features.kernel(self.posterior.inducing, self.posterior.view_weights)

    @cached_property
    def logits(self) -> Tensor:
        """The calibrated logits, [n, c]."""
        model = self.posterior
        logits = torch.addmm(model.bias, self.kernel, model.kernel_weights)
        if model.feature_weights is not None:
            logits += self.features.dense_times(model.feature_weights)
        if model.prior is not None and model.prior_weights is not None:
            logits += model.prior(self.features) @ model.prior_weights
        return logits

    @cached_property
    def variance(self) -> Tensor:
        """The process's variance, [n], which all classes share."""
        explained = (self._explained * self.kernel).sum(1)
        return (self.features.diagonal(self.posterior.view_weights) - explained).clamp_(min=0)

    def covariance(self, other: "Points") -> Tensor:
        """Return the process's covariance with other rows, [n, other rows]."""
        prior = self.features.kernel(other.features, self.posterior.view_weights)
        return prior.addmm_(self._explained, other.kernel.T, alpha=-1)

    @cached_property
    def _explained(self) -> Tensor:
        return self.kernel @ self.posterior.explained
