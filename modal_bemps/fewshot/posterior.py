"""The fitted posterior: outputs at any rows, the covariance between them, and draws from it.

A draw g from the prior is a random sum of features whose products average to the kernel. Then
``g(x) - k(x, m) (M g(m) + e)`` has the posterior's covariance, if M is ``Posterior.explained`` and
e is normal with covariance ``M - M K M`` (Wilson et al. 2020).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from modal_bemps.fewshot.features import (
    CONSTANT,
    FeatureExtractor,
    Features,
    Neighbourhood,
    NGrams,
    View,
    extract_features,
)
from modal_bemps.fewshot.views import RowKind
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.rows.containers import Rows, count, take
from modal_bemps.runtime.devices import block_size
from modal_bemps.runtime.loops import blocks, progress


class Readout(Protocol):
    """From a row's features and its kernel with the inducing rows to logits, or to a number."""

    @property
    def bias(self) -> Tensor:
        """[c]"""

    @property
    def works_without_kernel(self) -> bool:
        """Whether the features alone give rough outputs."""

    def __call__(self, features: Features, kernel: Tensor) -> Tensor:
        """Return [n, c]. The kernel may have no columns."""

    def votes(self, outputs: Tensor, deviations: Tensor, temperature: float) -> Tensor:
        """Return the members' predictions, given the draws less their mean, [n, members, c]."""


@dataclass(frozen=True)
class Posterior:
    """The process, which all outputs share, and what turns it into them."""

    extractors: list[FeatureExtractor]
    inducing: Features
    view_weights: list[float]
    noise: float
    explained: Tensor
    """[m, m]: the covariance is ``k(x, z) - k(x, m) explained k(m, z)``."""
    temperature: float
    """What a unit of the process is worth in the outputs."""
    readout: Readout

    def at(self, rows: Rows) -> "Points":
        """Return the posterior at a few thousand rows at most."""
        return Points(self, extract_features(self.extractors, rows, self.inducing.device))

    def without_kernel(self) -> "Posterior":
        """Return a model of far cheaper, rougher logits, if they have a linear part to go by."""
        if not self.readout.works_without_kernel:
            return self
        extractors = [_roughly(reader) for reader in self.extractors]
        return replace(self, extractors=extractors, inducing=self.inducing[:0])

    def in_blocks(self, rows: Rows, activity: str) -> Iterator["Points"]:
        """Yield the posterior at any number of rows, in bounded memory."""
        width = max(1000, len(self.inducing), len(self.readout.bias))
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
    def outputs(self) -> Tensor:
        """The calibrated logits, [n, c], or the predicted number, [n, 1]."""
        return self.posterior.readout(self.features, self.kernel)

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


def _roughly(reader: FeatureExtractor) -> FeatureExtractor:
    """Only the kernel reads n-grams, but their view keeps its place, which later ones count on."""
    if isinstance(reader, NGrams):
        return _NoNGrams(reader.unit, reader.weights)
    return reader.without_rows() if isinstance(reader, Neighbourhood) else reader


class _NoNGrams(NGrams):
    def __call__(self, texts: list[str], device: torch.device) -> list[View]:
        return [sparse.csr_matrix((len(texts), len(self.weights)), dtype=np.float32)]


_WIDTH = 256
"""Random features per view."""


class Draws:
    """So many functions, which ``seed`` fixes at every row."""

    def __init__(self, posterior: Posterior, n_members: int, seed: int) -> None:
        self._posterior, self._rng = posterior, np.random.default_rng(seed)
        inducing, M = posterior.inducing, posterior.explained.double()
        self._shape = n_members, len(posterior.readout.bias)
        self._projections = [self._projection(view) for view in inducing.views]
        self._mixture = self._normal(1 + _WIDTH * len(inducing.views), math.prod(self._shape))
        K = inducing.kernel(inducing, posterior.view_weights).double()
        variances, directions = torch.linalg.eigh(M - M @ K @ M)
        root = (directions * variances.clamp(min=0).sqrt()).to(inducing.dtype)
        noise = root @ self._normal(len(inducing), math.prod(self._shape))
        self._update = posterior.explained @ self._prior(inducing) + noise

    def deviations(self, points: Points) -> Tensor:
        """Return each draw less the posterior mean, [n, members, c]."""
        return (self._prior(points.features) - points.kernel @ self._update).unflatten(
            1, self._shape
        )

    def votes(self, points: Points) -> Tensor:
        """Return each member's predictions, with members on axis 1, as the readout makes them."""
        posterior = self._posterior
        return posterior.readout.votes(
            points.outputs, self.deviations(points), posterior.temperature
        )

    def _normal(self, *shape: int) -> Tensor:
        return self._posterior.explained.new_tensor(self._rng.standard_normal(shape))

    def _projection(self, view: View) -> View:
        """Return frequencies for a dense view, and signed buckets for a sparse one's columns."""
        width = view.shape[1]
        if isinstance(view, Tensor):
            return self._normal(width, _WIDTH // 2)
        signs, buckets = (
            self._rng.choice([-1.0, 1.0], width),
            self._rng.integers(_WIDTH, size=width),
        )
        return sparse.csr_matrix((signs, buckets, np.arange(width + 1)), (width, _WIDTH))

    def _prior(self, rows: Features) -> Tensor:
        parts = [self._mixture.new_full((len(rows), 1), math.sqrt(CONSTANT))]
        views = zip(rows.views, self._projections, self._posterior.view_weights, strict=True)
        for view, projection, weight in views:
            if isinstance(view, Tensor):
                angles = view.to(rows.dtype) @ projection
                part = torch.cat([angles.cos(), angles.sin()], 1) / math.sqrt(_WIDTH // 2)
            else:
                part = self._mixture.new_tensor((view @ projection).toarray())
            parts.append(math.sqrt(weight) * part)
        return torch.cat(parts, 1) @ self._mixture


@dataclass(frozen=True)
class FewShotState:
    """It never changes: a new fit replaces it whole."""

    row_kind: RowKind
    label_kind: LabelKind
    classes: Labels
    n_labels: int
    is_trained: bool
    posterior: Posterior
    n_members: int
    seed: int

    @cached_property
    def draws(self) -> Draws:
        """The members. Most strategies never ask for them."""
        return Draws(self.posterior, self.n_members, self.seed)
