"""Rows under several views, and the kernel between them."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn import preprocessing
from sklearn.preprocessing import QuantileTransformer
from sklearn.utils import check_array
from sklearn.utils.extmath import safe_sparse_dot
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from modal_bemps.networks.backbone import Backbone
from modal_bemps.networks.sentence import SentenceBackbone
from modal_bemps.rows.containers import Rows

View: TypeAlias = Tensor | sparse.csr_matrix
"""[rows, width]. Rows have unit length, or a mean squared length that sets the kernel's range."""

CONSTANT = 0.1
"""The kernel's constant term, which lets labels move a class's score at all rows alike."""


@dataclass(frozen=True)
class Features:
    """Some rows under every view. Sparse views stay on the CPU."""

    views: list[View]
    device: torch.device

    def __len__(self) -> int:
        """Return the number of rows."""
        return int(self.views[0].shape[0])

    def __getitem__(self, rows: Any) -> "Features":
        """Return the rows at these positions."""
        return Features([view[rows] for view in self.views], self.device)

    @property
    def dtype(self) -> torch.dtype:
        """The precision that kernels are computed in."""
        is_double = any(view.dtype in (torch.float64, "float64") for view in self.views)
        return torch.float64 if is_double else torch.float32

    @cached_property
    def dense(self) -> Tensor:
        """The dense views side by side, with a mean squared length of about 1."""
        views = [view.to(self.dtype) for view in self.views if isinstance(view, Tensor)]
        empty = torch.empty(len(self), 0, dtype=self.dtype, device=self.device)
        return torch.cat([empty, *views], 1).div_(max(1, len(views)) ** 0.5)

    def joined(self, views: list[int]) -> Tensor:
        """Return these dense views side by side, with unit length."""
        parts = [normalize(self.views[at].to(self.dtype)) for at in views]
        return torch.cat(parts, 1) / len(parts) ** 0.5

    def average(self) -> "Features":
        """Return one row, the mean of these."""
        weights = sparse.csr_matrix(np.full((1, len(self)), 1 / len(self), np.float32))
        means = [
            view.mean(0, keepdim=True) if isinstance(view, Tensor) else weights @ view
            for view in self.views
        ]
        return Features(means, self.device)

    def followed_by(self, other: "Features") -> "Features":
        """Return these rows and then the other's."""
        views = [
            torch.cat([x, z]) if isinstance(x, Tensor) else sparse.vstack([x, z], "csr")
            for x, z in zip(self.views, other.views, strict=True)
        ]
        return Features(views, self.device)

    def dense_times(self, matrix: Tensor) -> Tensor:
        """Return ``dense @ matrix``, without copying the views."""
        views = [view.to(self.dtype) for view in self.views if isinstance(view, Tensor)]
        parts = zip(views, matrix.split([view.shape[1] for view in views]), strict=True)
        return torch.stack([view @ part for view, part in parts]).sum(0) / len(views) ** 0.5

    def products(self) -> Tensor:
        """Return the rows' dot products with each other: in the dense views, if there are any."""
        if self.dense.shape[1]:
            return self.dense @ self.dense.T
        return torch.stack([*self.kernels(self)]).mean(0)

    def kernels(self, other: "Features") -> Iterator[Tensor]:
        """Yield each view's kernel: ``exp(-|x - z|^2 / 2)`` if dense, and the cosine if sparse."""
        for x, z in zip(self.views, other.views, strict=True):
            if isinstance(x, Tensor):
                exponent = torch.addmm(z.norm(dim=1).square() / -2, x, z.T)
                kernel = (
                    exponent.sub_(x.norm(dim=1, keepdim=True).square() / 2).clamp_(-30, 0).exp_()
                )
            else:
                kernel = torch.from_numpy(
                    safe_sparse_dot(x, sparse.csr_matrix(z.T), dense_output=True)
                )
            yield kernel.to(self.device, self.dtype)

    def kernel(self, other: "Features", weights: list[float]) -> Tensor:
        """Return the weighted sum of the views' kernels and the constant, [rows, other rows]."""
        total = torch.full((len(self), len(other)), CONSTANT, dtype=self.dtype, device=self.device)
        if not len(other):
            return total
        for weight, kernel in zip(weights, self.kernels(other), strict=True):
            total.add_(kernel, alpha=weight)
        return total

    def diagonal(self, weights: list[float]) -> Tensor:
        """Return each row's kernel with itself. An empty sparse row adds nothing."""
        total = torch.full((len(self),), CONSTANT, dtype=self.dtype, device=self.device)
        for weight, view in zip(weights, self.views, strict=True):
            own = 1 if isinstance(view, Tensor) else view.multiply(view).sum(1).A1
            total += weight * torch.as_tensor(own, dtype=self.dtype, device=self.device)
        return total


NGRAM_UNITS = ("words", "characters")
WIDTH = 1 << 18
MAX_CHARACTERS = 50_000

_TOKEN = re.compile(r"\w+|[^\w\s]")


def ngram_counts(texts: list[str], unit: str) -> sparse.csr_matrix:
    """Return ``1 + log(count)`` for the n-grams in each text, [texts, WIDTH]."""
    columns, values = zip(*(_counts(text[:MAX_CHARACTERS], unit) for text in texts), strict=True)
    content = np.concatenate(values), np.concatenate(columns), np.cumsum([0, *map(len, columns)])
    return sparse.csr_matrix(content, (len(texts), WIDTH))


@lru_cache(maxsize=1 << 15)
def _counts(text: str, unit: str) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Saved committees depend on these hashes, so they must not change."""
    tokens = _TOKEN.findall(text.lower())
    if unit == "words":  # The first word is paired with the start, since it says much of a text.
        ngrams = [*tokens, *map(" ".join, pairwise(["", *tokens]))]
    else:
        line = f" {' '.join(tokens)} "
        ngrams = [line[at : at + n] for n in (2, 3, 4) for at in range(len(line) - n + 1)]
    counts = Counter(zlib.crc32(ngram.encode(errors="replace")) % WIDTH for ngram in ngrams)
    return np.array([*counts], np.int32), 1 + np.log(np.array([*counts.values()], np.float32))


MIN_ROWS, MIN_CLASSES = 200, 10
"""Among fewer unlabelled rows the nearest are not near, and fewer classes are seldom patches."""

_WIDTH, _NEIGHBOURS, _OWN_WEIGHT = 128, 7, 0.3
_COPY = 0.995
"""A row this similar is the row itself. It doesn't count, so new rows fare as the pool's do."""


@dataclass(frozen=True)
class Neighbourhood:
    """It reads earlier views, where other extractors read rows."""

    views: list[int]
    axes: Tensor
    """[those views' width, 128]: the unlabelled rows' principal axes, which make searches quick."""
    rows: Tensor
    """[u, 128]"""

    @classmethod
    def fit(cls, rows: Features, views: list[int]) -> Self:
        """Keep the unlabelled rows, as these views see them."""
        X = Features([rows.views[at] for at in views], rows.device).dense
        axes = torch.linalg.eigh(X.T @ X).eigenvectors[:, -_WIDTH:].contiguous()
        return cls(views, axes, normalize(X @ axes))

    def without_rows(self) -> Self:
        """Return a far cheaper reader, which leaves every row where it is."""
        return replace(self, rows=self.rows[:0])

    def __call__(self, features: Features) -> list[View]:
        """Return one view."""
        views = Features([features.views[at] for at in self.views], features.device)
        own = normalize(views.dense_times(self.axes))
        if not len(self.rows):
            return [own]
        return [normalize(_OWN_WEIGHT * own + neighbours_mean(own, self.rows))]


def neighbours_mean(rows: Tensor, among: Tensor) -> Tensor:
    """Return a weighted mean of each row's nearest others. All rows have unit length."""
    similarities = rows @ among.T
    similarities.masked_fill_(similarities > _COPY, -1)
    nearest = similarities.topk(_NEIGHBOURS + 1)
    # Weights fall to 0 at the last one, so that it doesn't matter which wins a tie there.
    weights = normalize(nearest.values - nearest.values[:, -1:], p=1)
    return embedding_bag(nearest.indices, among, per_sample_weights=weights, mode="sum")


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
        return [normalize(part, out=part) for part in self.centred(rows, device)]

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
        return [preprocessing.normalize(counts, copy=False)]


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
    limits: np.ndarray | None
    """[2, columns]: outliers are moved in to these."""
    ranks: Ranks | None

    embeds_sentences = False

    @classmethod
    def fit(cls, transformer: Any, rows: Rows) -> Self:
        """``transformer`` is fitted, or None."""
        values = _transformed(transformer, rows)
        if sparse.issparse(values):
            if values.shape[1] > _TABLE_WIDTH:
                return cls(transformer, mean=None, scale=None, limits=None, ranks=None)
            values = values.toarray()
        limits = _outlier_limits(values)
        ranks = Ranks.fit(values) if values.shape[1] <= _TABLE_WIDTH else None
        return cls(transformer, *_standardisation(values.clip(*limits)), limits, ranks)

    def __call__(self, rows: Rows, device: torch.device) -> list[View]:
        """Return the numbers, with few columns at each range of the kernel, and a table's ranks."""
        values = _transformed(self.transformer, rows)
        if self.mean is None:
            return [preprocessing.normalize(sparse.csr_matrix(values))]
        values = values.toarray() if sparse.issparse(values) else values
        limited = values if self.limits is None else values.clip(*self.limits)
        view = (limited - self.mean) * self.scale
        views = [view / size for size in _RANGES] if view.shape[1] <= _FEW_COLUMNS else [view]
        if self.ranks is not None:
            views.append(self.ranks(values))
        return [torch.from_numpy(view).to(device) for view in views]


FeatureExtractor: TypeAlias = Embeddings | NGrams | Numbers | Neighbourhood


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


def extract_features(
    extractors: list[FeatureExtractor], rows: Rows, device: torch.device
) -> Features:
    """Return the rows under every reader's views."""
    views: list[View] = []
    for reader in extractors:
        if isinstance(reader, Neighbourhood):
            views += reader(Features(views, device))
        else:
            views += reader(rows, device)
    return Features(views, device)
