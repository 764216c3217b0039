"""From rows to views. A reader is scaled once, on the unlabelled rows, and never changes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import QuantileTransformer, normalize
from sklearn.utils import check_array
from torch import Tensor
from torch.nn import functional

from modal_bemps.inputs.rows import Rows
from modal_bemps.networks.backbones.base import Backbone
from modal_bemps.networks.backbones.sentence import SentenceBackbone
from modal_bemps.posterior.features import View
from modal_bemps.posterior.neighbours import Neighbourhood
from modal_bemps.posterior.ngrams import ngram_counts

_TABLE_WIDTH = 256
"""A matrix this narrow is a table, whose columns have units: no embedding or bag of words."""
_FEW_COLUMNS = 64
_RANGES = (1.0, 2.5, 0.4)
"""A few columns can be nearly linear or hold fine detail, so they get kernels of three ranges."""
_QUANTILES, _RANKS_RANGE = 50, 1.5


@dataclass(frozen=True)
class Embeddings:
    """A pretrained model's output, and each inner layer, centred and of unit length."""

    backbone: Backbone
    widths: list[int]
    mean: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, backbone: Backbone, rows: list[Any]) -> Self:
        """Standardise all but a trained embedding, whose columns already weigh as they should."""
        values = backbone.matrix(rows)
        widths, variance = [values.shape[1]], values.var(0, correction=0)
        is_trained = True
        if isinstance(backbone, SentenceBackbone):
            widths, is_trained = backbone.widths(values.shape[1]), backbone.head.is_trained
        # Shrunk toward their mean, since a few rows say little about each column.
        scales = [(v + 10 / len(rows) * v.mean() + 1e-12).rsqrt() for v in variance.split(widths)]
        if is_trained:
            scales[0] = torch.ones_like(scales[0])
        return cls(backbone, widths, values.mean(0), torch.cat(scales))

    @property
    def embeds_sentences(self) -> bool:
        """Whether texts of like meaning were trained to lie close under the first view."""
        return isinstance(self.backbone, SentenceBackbone) and self.backbone.head.is_trained

    def __call__(self, rows: list[Any], device: torch.device) -> list[View]:
        """Return a view per part."""
        return [functional.normalize(part, out=part) for part in self.centred(rows, device)]

    def centred(self, rows: list[Any], device: torch.device) -> tuple[Tensor, ...]:
        """Return the views before they are scaled to unit length."""
        values = self.backbone.matrix(rows).sub_(self.mean).mul_(self.scale).to(device)
        return values.split(self.widths, 1)


@dataclass(frozen=True)
class NGrams:
    """Word or character n-grams, rare ones weighing more."""

    unit: str
    weights: np.ndarray

    embeds_sentences = False

    @classmethod
    def fit(cls, unit: str, texts: list[str]) -> Self:
        """Weigh by the root of the inverse document frequency: short texts need common words."""
        counts = ngram_counts(texts, unit)
        frequency = np.bincount(counts.indices, minlength=counts.shape[1])
        inverse = 1 + np.log((1 + len(texts)) / (1 + frequency))
        return cls(unit, np.sqrt(inverse, dtype=np.float32))

    def __call__(self, texts: list[str], device: torch.device) -> list[View]:
        """Return one sparse view."""
        counts = ngram_counts(texts, self.unit)
        counts.data *= self.weights[counts.indices]
        return [normalize(counts, copy=False)]


@dataclass(frozen=True)
class Ranks:
    """A table's numbers as ranks within their columns, which no skew or outlier distorts."""

    quantiles: np.ndarray
    """[at most 50, columns]"""
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        """Standardise the ranks."""
        quantiles = np.quantile(values, np.linspace(0, 1, _QUANTILES), axis=0)
        mean, scale = _standardisation(_ranker(quantiles).transform(values))
        return cls(quantiles, mean, scale / _RANKS_RANGE)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return the standardised ranks."""
        return (self._transformer.transform(values) - self.mean) * self.scale

    @cached_property
    def _transformer(self) -> QuantileTransformer:
        return _ranker(self.quantiles)


@dataclass(frozen=True)
class Numbers:
    """Rows of numbers, as they come or from a user's transformer. Dense ones are standardised."""

    transformer: Any
    mean: np.ndarray | None
    scale: np.ndarray | None
    limits: np.ndarray | None = None
    """[2, columns]: outliers are moved in to these."""
    ranks: Ranks | None = None

    embeds_sentences = False

    @classmethod
    def fit(cls, transformer: Any, rows: Rows) -> Self:
        """``transformer`` is fitted, or None."""
        values = _transformed(transformer, rows)
        if sparse.issparse(values):
            if values.shape[1] > _TABLE_WIDTH:
                return cls(transformer, None, None)
            values = values.toarray()
        limits = _outlier_limits(values)
        ranks = Ranks.fit(values) if values.shape[1] <= _TABLE_WIDTH else None
        return cls(transformer, *_standardisation(values.clip(*limits)), limits, ranks)

    def __call__(self, rows: Rows, device: torch.device) -> list[View]:
        """Return the numbers, with few columns at each range of the kernel, and a table's ranks."""
        values = _transformed(self.transformer, rows)
        if self.mean is None:
            return [normalize(sparse.csr_matrix(values))]
        values = values.toarray() if sparse.issparse(values) else values
        limited = values if self.limits is None else values.clip(*self.limits)
        view = (limited - self.mean) * self.scale
        views = [view / size for size in _RANGES] if view.shape[1] <= _FEW_COLUMNS else [view]
        if self.ranks is not None:
            views.append(self.ranks(values))
        return [torch.from_numpy(view).to(device) for view in views]


Reader: TypeAlias = Embeddings | NGrams | Numbers | Neighbourhood


def _transformed(transformer: Any, rows: Rows) -> Any:
    if transformer is None:
        return rows.astype(np.float64, copy=False)
    name = f"{type(transformer).__name__}'s output"
    return check_array(transformer.transform(rows), "csr", dtype=np.float64, input_name=name)


def _ranker(quantiles: np.ndarray) -> QuantileTransformer:
    """A table of quantiles has itself as its quantiles, so it is all that needs saving."""
    ranker = QuantileTransformer(n_quantiles=len(quantiles), subsample=None)
    return ranker.set_output(transform="default").fit(quantiles)


def _outlier_limits(values: np.ndarray) -> np.ndarray:
    """Return limits well outside most of each column's values."""
    low, quarter, three_quarters, high = np.percentile(values, [2, 25, 75, 98], 0, method="nearest")
    for at in np.flatnonzero(quarter == three_quarters):  # Mostly zeros, say: judge the rest.
        low[at], high[at] = np.percentile(np.unique(values[:, at]), [2, 98], method="nearest")
    margin = (high - low) / 4
    return np.stack([low - margin, high + margin])


def _standardisation(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the scale that give rows a mean squared length of 1."""
    # A column that is nearly constant must not blow up at the few rows where it isn't.
    spread = np.maximum(values.std(0), np.ptp(values, axis=0) / 4)
    spread[np.ptp(values, axis=0) == 0] = np.inf
    length = np.linalg.norm(values.std(0) / spread) or 1
    return values.mean(0), 1 / (spread * length)
