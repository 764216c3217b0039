"""The fitted posterior: probabilities at any rows, and the covariance between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from modal_bemps.inputs.rows import Rows, count, take
from modal_bemps.posterior.features import Features, View
from modal_bemps.posterior.neighbours import Neighbourhood
from modal_bemps.posterior.readers import NGrams, Reader
from modal_bemps.posterior.unlabelled import read
from modal_bemps.runtime.blocks import blocks
from modal_bemps.runtime.devices import block_size
from modal_bemps.runtime.progress import progress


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


@dataclass(frozen=True)
class Posterior:
    """The process, which all outputs share, and what turns it into them."""

    readers: list[Reader]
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
        return Points(self, read(self.readers, rows, self.inducing.device))

    def without_kernel(self) -> "Posterior":
        """Return a model of far cheaper, rougher logits, if they have a linear part to go by."""
        if not self.readout.works_without_kernel:
            return self
        readers = [_roughly(reader) for reader in self.readers]
        return replace(self, readers=readers, inducing=self.inducing[:0])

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


def _roughly(reader: Reader) -> Reader:
    """Only the kernel reads n-grams, but their view keeps its place, which later ones count on."""
    if isinstance(reader, NGrams):
        return _NoNGrams(reader.unit, reader.weights)
    return reader.without_rows() if isinstance(reader, Neighbourhood) else reader


class _NoNGrams(NGrams):
    def __call__(self, texts: list[str], device: torch.device) -> list[View]:
        return [sparse.csr_matrix((len(texts), len(self.weights)), dtype=np.float32)]
