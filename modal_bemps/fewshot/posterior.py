"""The fitted posterior: outputs at any rows, the covariance between them, and draws from it."""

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
    KERNEL_CONSTANT,
    FeatureExtractor,
    Features,
    NeighbourSmoother,
    NGramExtractor,
    View,
    extract_features,
)
from modal_bemps.fewshot.tables import TableLayout
from modal_bemps.fewshot.views import RowKind
from modal_bemps.fewshot.weak_labels import Evidence, WeakLabelModel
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
    """The Gaussian process, which all outputs share, and the readout that turns it into them."""

    extractors: list[FeatureExtractor]
    inducing: Features
    view_weights: list[float]
    noise: float
    explained: Tensor
    """[m, m]: the covariance is ``k(x, z) - k(x, m) explained k(m, z)``."""
    temperature: float
    """The factor from the process's values to the outputs."""
    readout: Readout
    weak_labels: WeakLabelModel | None = None

    def at(self, rows: Rows) -> "Points":
        """Return the posterior at a few thousand rows at most."""
        return Points(self, rows, extract_features(self.extractors, rows, self.inducing.device))

    def without_kernel(self) -> "Posterior":
        """Return a model of far cheaper, rougher logits, if they have a linear part to go by."""
        if not self.readout.works_without_kernel:
            return self
        extractors = [_without_kernel(extractor) for extractor in self.extractors]
        weak_labels = self.weak_labels.without_kernel() if self.weak_labels else None
        inducing = self.inducing[:0]
        return replace(self, extractors=extractors, inducing=inducing, weak_labels=weak_labels)

    def in_blocks(self, rows: Rows, activity: str) -> Iterator["Points"]:
        """Yield the posterior at any number of rows, in bounded memory."""
        width = max(1000, len(self.inducing), len(self.readout.bias))
        max_values = 2 * block_size(self.inducing.device)
        with progress(activity, count(rows), "row") as bar:
            for part in blocks(count(rows), width, max_values):
                yield self.at(take(rows, np.arange(part.start, part.stop)))
                bar.update(part.stop - part.start)


@dataclass(frozen=True)
class Points:
    """The posterior at some rows. Each part is computed when it is first needed."""

    posterior: Posterior
    rows: Rows
    features: Features

    @cached_property
    def kernel(self) -> Tensor:
        """The kernel with the inducing rows, [n, m]."""
        return self.features.kernel(self.posterior.inducing, self.posterior.view_weights)

    @cached_property
    def outputs(self) -> Tensor:
        """The calibrated logits, [n, c], or the predicted number, [n, 1]."""
        weak_labels = self.posterior.weak_labels
        if weak_labels is None:
            return self._readout
        return weak_labels.weights.outputs(self._evidence).to(self._readout.dtype)

    @cached_property
    def spread(self) -> Tensor:
        """The standard deviation of a numeric label, noise included, [n]."""
        posterior = self.posterior
        spread = posterior.temperature * (self.variance.double() + posterior.noise).sqrt()
        if posterior.weak_labels is None:
            return spread
        return spread * posterior.weak_labels.weights.error_ratios(self._evidence)

    @cached_property
    def variance(self) -> Tensor:
        """The process's variance, [n], which all classes share."""
        explained = (self._explained * self.kernel).sum(1)
        prior = self.features.kernel_diagonal(self.posterior.view_weights)
        return (prior - explained).clamp_(min=0)

    def covariance(self, other: "Points") -> Tensor:
        """Return the process's covariance with other rows, [n, other rows]."""
        prior = self.features.kernel(other.features, self.posterior.view_weights)
        return prior.addmm_(self._explained, other.kernel.T, alpha=-1)

    @cached_property
    def _readout(self) -> Tensor:
        return self.posterior.readout(self.features, self.kernel)

    @cached_property
    def _evidence(self) -> Evidence:
        assert self.posterior.weak_labels is not None
        return self.posterior.weak_labels.evidence(self._readout, self.features, self.rows)

    @cached_property
    def _explained(self) -> Tensor:
        return self.kernel @ self.posterior.explained  # [n, m]


def _without_kernel(extractor: FeatureExtractor) -> FeatureExtractor:
    """Return the extractor without the slow work that the kernel needs. Views keep their places."""
    if isinstance(extractor, NGramExtractor):
        return _EmptyNGrams(extractor.unit, extractor.idf_weights)
    if isinstance(extractor, NeighbourSmoother):
        return extractor.without_neighbours()
    return extractor


class _EmptyNGrams(NGramExtractor):
    def __call__(self, texts: list[str], device: torch.device) -> list[View]:
        return [sparse.csr_matrix((len(texts), len(self.idf_weights)), dtype=np.float32)]


_N_RANDOM_FEATURES = 256
"""Per view."""


class Draws:
    """Functions sampled from the posterior, one per member and output. ``seed`` fixes them.

    A draw g from the prior is a random sum of features whose products average to the kernel. Then
    ``g(x) - k(x, m) (M g(m) + e)`` has the posterior's covariance, if M is ``Posterior.explained``
    and e is normal with covariance ``M - M K M`` (Wilson et al. 2020).
    """

    def __init__(self, posterior: Posterior, n_members: int, seed: int) -> None:
        self._posterior = posterior
        self._rng = np.random.default_rng(seed)
        self._shape = n_members, len(posterior.readout.bias)
        n_draws = math.prod(self._shape)
        inducing = posterior.inducing

        self._projections = [self._random_projection(view) for view in inducing.views]
        n_features = 1 + _N_RANDOM_FEATURES * len(inducing.views)  # The first is the constant.
        self._feature_weights = self._normal(n_features, n_draws)

        M = posterior.explained.double()  # [m, m]
        K = inducing.kernel(inducing, posterior.view_weights).double()  # [m, m]
        eigenvalues, eigenvectors = torch.linalg.eigh(M - M @ K @ M)
        root = (eigenvectors * eigenvalues.clamp(min=0).sqrt()).to(inducing.dtype)
        e = root @ self._normal(len(inducing), n_draws)  # [m, draws]
        self._update = posterior.explained @ self._prior_draws(inducing) + e  # [m, draws]

    def deviations(self, points: Points) -> Tensor:
        """Return each draw less the posterior mean, [n, members, c]."""
        deviations = self._prior_draws(points.features) - points.kernel @ self._update
        return deviations.unflatten(1, self._shape)

    def votes(self, points: Points) -> Tensor:
        """Return each member's predictions, with members on axis 1, as the readout makes them."""
        deviations = self.deviations(points)
        posterior = self._posterior
        return posterior.readout.votes(points.outputs, deviations, posterior.temperature)

    def _normal(self, *shape: int) -> Tensor:
        return self._posterior.explained.new_tensor(self._rng.standard_normal(shape))

    def _random_projection(self, view: View) -> View:
        """Return Fourier frequencies for a dense view, or a count sketch for a sparse one."""
        width = view.shape[1]
        if isinstance(view, Tensor):
            return self._normal(width, _N_RANDOM_FEATURES // 2)
        signs = self._rng.choice([-1.0, 1.0], width)
        buckets = self._rng.integers(_N_RANDOM_FEATURES, size=width)
        row_starts = np.arange(width + 1)
        return sparse.csr_matrix((signs, buckets, row_starts), (width, _N_RANDOM_FEATURES))

    def _prior_draws(self, rows: Features) -> Tensor:
        """Return g at these rows, [n, draws]."""
        features = [self._feature_weights.new_full((len(rows), 1), math.sqrt(KERNEL_CONSTANT))]
        views = zip(rows.views, self._projections, self._posterior.view_weights, strict=True)
        for view, projection, weight in views:
            if isinstance(view, Tensor):
                angles = view.to(rows.dtype) @ projection
                block = torch.cat([angles.cos(), angles.sin()], 1) / math.sqrt(angles.shape[1])
            else:
                block = self._feature_weights.new_tensor((view @ projection).toarray())
            features.append(math.sqrt(weight) * block)
        return torch.cat(features, 1) @ self._feature_weights


@dataclass(frozen=True)
class FewShotState:
    """All that a few-shot model has learned. It never changes: a new fit replaces it whole."""

    row_kind: RowKind
    label_kind: LabelKind
    classes: Labels
    n_labels: int
    is_trained: bool
    posterior: Posterior
    n_members: int
    seed: int
    layout: TableLayout | None
    """The roles of the columns, if the rows are a table with more than texts or numbers."""

    @cached_property
    def draws(self) -> Draws:
        """The members. Most strategies never ask for them."""
        return Draws(self.posterior, self.n_members, self.seed)
