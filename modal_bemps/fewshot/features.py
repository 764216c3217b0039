"""Features of rows, the kernel between them, and the extractors that compute them.

An extractor turns rows into one or more views. It is fitted once, on the unlabelled rows, and
never changes.
"""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn import preprocessing
from sklearn.preprocessing import QuantileTransformer
from sklearn.utils import check_array
from sklearn.utils.extmath import safe_sparse_dot
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from modal_bemps.fewshot.tables import ColumnEncoder, main_part
from modal_bemps.networks.backbone import Backbone
from modal_bemps.networks.sentence import SentenceBackbone
from modal_bemps.networks.text import TokenEmbeddings
from modal_bemps.networks.words import WordBackbone
from modal_bemps.rows.containers import Rows

View: TypeAlias = Tensor | sparse.csr_matrix
"""[n, d]. Rows have unit length, or a mean squared length that sets the kernel's length scale."""

KERNEL_CONSTANT = 0.1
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
        """The dense views side by side, [n, d], with a mean squared length of about 1."""
        views = self._dense_views()
        if not views:
            return torch.empty(len(self), 0, dtype=self.dtype, device=self.device)
        return torch.cat(views, 1).div_(len(views) ** 0.5)

    def dense_matmul(self, matrix: Tensor) -> Tensor:
        """Return ``dense @ matrix``, without copying the views."""
        views = self._dense_views()
        blocks = matrix.split([view.shape[1] for view in views])
        products = [view @ block for view, block in zip(views, blocks, strict=True)]
        return torch.stack(products).sum(0) / len(views) ** 0.5

    def select_views(self, positions: list[int]) -> "Features":
        """Return the same rows under only the views at these positions."""
        return Features([self.views[at] for at in positions], self.device)

    def unit_vectors(self, positions: list[int]) -> Tensor:
        """Return the dense views at these positions side by side, with unit length, [n, d]."""
        views = [normalize(self.views[at].to(self.dtype)) for at in positions]
        return torch.cat(views, 1) / len(views) ** 0.5

    def mean(self) -> "Features":
        """Return one row, the mean of these."""
        weights = sparse.csr_matrix(np.full((1, len(self)), 1 / len(self), np.float32))
        means = [
            view.mean(0, keepdim=True) if isinstance(view, Tensor) else weights @ view
            for view in self.views
        ]
        return Features(means, self.device)

    def concatenate(self, other: "Features") -> "Features":
        """Return these rows and then the other's."""
        views = [
            torch.cat([x, z]) if isinstance(x, Tensor) else sparse.vstack([x, z], "csr")
            for x, z in zip(self.views, other.views, strict=True)
        ]
        return Features(views, self.device)

    def gram_matrix(self) -> Tensor:
        """Return the rows' dot products, [n, n]: in the dense views, if there are any."""
        if self.dense.shape[1]:
            return self.dense @ self.dense.T
        return torch.stack(list(self.view_kernels(self))).mean(0)

    def view_kernels(self, other: "Features") -> Iterator[Tensor]:
        """Yield each view's kernel with other rows: the RBF if dense, and the cosine if sparse."""
        for x, z in zip(self.views, other.views, strict=True):
            kernel = _rbf_kernel(x, z) if isinstance(x, Tensor) else _cosine_kernel(x, z)
            yield kernel.to(self.device, self.dtype)

    def kernel(self, other: "Features", view_weights: list[float]) -> Tensor:
        """Return the weighted sum of the views' kernels and the constant, [n, other rows]."""
        shape = len(self), len(other)
        total = torch.full(shape, KERNEL_CONSTANT, dtype=self.dtype, device=self.device)
        if not len(other):
            return total
        for weight, kernel in zip(view_weights, self.view_kernels(other), strict=True):
            total.add_(kernel, alpha=weight)
        return total

    def kernel_diagonal(self, view_weights: list[float]) -> Tensor:
        """Return each row's kernel with itself, [n]. An empty sparse row adds nothing."""
        total = torch.full((len(self),), KERNEL_CONSTANT, dtype=self.dtype, device=self.device)
        for weight, view in zip(view_weights, self.views, strict=True):
            diagonal = 1 if isinstance(view, Tensor) else view.multiply(view).sum(1).A1
            total += weight * torch.as_tensor(diagonal, dtype=self.dtype, device=self.device)
        return total

    def _dense_views(self) -> list[Tensor]:
        return [view.to(self.dtype) for view in self.views if isinstance(view, Tensor)]


def _rbf_kernel(x: Tensor, z: Tensor) -> Tensor:
    """Return ``exp(-|x - z|^2 / 2)`` for every pair of rows, in place to save memory."""
    exponent = torch.addmm(z.norm(dim=1).square() / -2, x, z.T)  # x.z - |z|^2 / 2
    exponent -= x.norm(dim=1, keepdim=True).square() / 2
    return exponent.clamp_(-30, 0).exp_()


def _cosine_kernel(x: sparse.csr_matrix, z: sparse.csr_matrix) -> Tensor:
    """Return the dot product of every pair of rows, which have unit length."""
    return torch.from_numpy(safe_sparse_dot(x, sparse.csr_matrix(z.T), dense_output=True))


@dataclass(frozen=True)
class GivenEmbeddings:
    """Stands in for a pretrained model, where the rows are embeddings already."""

    def matrix(self, rows: Rows) -> Tensor:
        """Return a copy of the rows, [n, d]."""
        return torch.from_numpy(check_array(rows, dtype=np.float32, order="C", copy=True))


@dataclass(frozen=True)
class EmbeddingExtractor:
    """A pretrained model's output and each inner layer, centred and of unit length."""

    backbone: Backbone | GivenEmbeddings | TokenEmbeddings
    widths: list[int]
    """Each view's number of columns."""
    mean: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, backbone: Backbone | GivenEmbeddings | TokenEmbeddings, rows: list[Any]) -> Self:
        """Standardise all but a trained embedding, whose columns already weigh as they should."""
        values = backbone.matrix(rows)  # [u, d]
        widths = [values.shape[1]]
        is_trained = not isinstance(backbone, WordBackbone | TokenEmbeddings)
        if isinstance(backbone, SentenceBackbone):
            widths = backbone.widths(values.shape[1])
            is_trained = backbone.head.is_trained
        scales = []
        for variances in values.var(0, correction=0).split(widths):
            # A few rows say little about each column, so shrink toward the columns' mean.
            shrunk = variances + 10 / len(values) * variances.mean()
            scales.append((shrunk + 1e-12).rsqrt())
        if is_trained:
            scales[0] = torch.ones_like(scales[0])
        return cls(backbone, widths, values.mean(0), torch.cat(scales))

    @property
    def embeds_sentences(self) -> bool:
        """Whether texts of like meaning were trained to lie close under the first view."""
        return isinstance(self.backbone, SentenceBackbone) and self.backbone.head.is_trained

    def __call__(self, rows: list[Any], device: torch.device) -> list[View]:
        """Return a view for the output and for each inner layer."""
        return [normalize(view, out=view) for view in self.centred(rows, device)]

    def centred(self, rows: list[Any], device: torch.device) -> tuple[Tensor, ...]:
        """Return the views before they are scaled to unit length."""
        values = self.backbone.matrix(rows)
        values = values.to(self.mean.device)
        values -= self.mean
        values *= self.scale
        return values.to(device).split(self.widths, 1)


NGRAM_UNITS = ("words", "characters")
_N_HASH_BUCKETS = 1 << 18
_MAX_CHARACTERS = 50_000
_TOKEN = re.compile(r"\w+|[^\w\s]")


@dataclass(frozen=True)
class NGramExtractor:
    """TF-IDF of hashed word or character n-grams."""

    unit: str
    idf_weights: np.ndarray

    embeds_sentences = False

    @classmethod
    def fit(cls, unit: str, texts: list[str]) -> Self:
        """Weigh by the root of the inverse document frequency: short texts need common words."""
        counts = _term_frequencies(texts, unit)
        document_frequency = np.bincount(counts.indices, minlength=counts.shape[1])
        idf = 1 + np.log((1 + len(texts)) / (1 + document_frequency))
        return cls(unit, np.sqrt(idf, dtype=np.float32))

    def __call__(self, texts: list[str], device: torch.device) -> list[View]:
        """Return one sparse view."""
        counts = _term_frequencies(texts, self.unit)
        counts.data *= self.idf_weights[counts.indices]
        return [preprocessing.normalize(counts, copy=False)]


def _term_frequencies(texts: list[str], unit: str) -> sparse.csr_matrix:
    """Return ``1 + log(count)`` for the n-grams in each text, [n, hash buckets]."""
    hashed = [_hashed_ngrams(text[:_MAX_CHARACTERS], unit) for text in texts]
    columns, values = zip(*hashed, strict=True)
    row_starts = np.cumsum([0, *map(len, columns)])
    content = np.concatenate(values), np.concatenate(columns), row_starts
    return sparse.csr_matrix(content, (len(texts), _N_HASH_BUCKETS))


@lru_cache(maxsize=1 << 15)
def _hashed_ngrams(text: str, unit: str) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Return a text's hash buckets and their values. Saved models depend on these hashes."""
    tokens = _TOKEN.findall(text.lower())
    if unit == "words":
        # The first word is paired with the start, since it says much of a text.
        bigrams = map(" ".join, pairwise(["", *tokens]))
        ngrams = [*tokens, *bigrams]
    else:
        line = f" {' '.join(tokens)} "
        ngrams = [line[at : at + n] for n in (2, 3, 4) for at in range(len(line) - n + 1)]
    hashes = (zlib.crc32(ngram.encode(errors="replace")) % _N_HASH_BUCKETS for ngram in ngrams)
    counter = Counter(hashes)
    buckets = np.array(list(counter), np.int32)
    counts = np.array(list(counter.values()), np.float32)
    return buckets, 1 + np.log(counts)


_MAX_TABLE_COLUMNS = 256
"""A matrix this narrow is a table, whose columns have units: no embedding or bag of words."""
_FEW_COLUMNS = 64
_LENGTH_SCALES = (1.0, 2.5, 0.4)
"""A few columns can be nearly linear or hold fine detail, so they get a kernel at each scale."""
_N_QUANTILES = 50
_RANK_LENGTH_SCALE = 1.5


@dataclass(frozen=True)
class RankScaler:
    """A table's numbers as ranks within their columns, which no skew or outlier distorts."""

    quantiles: np.ndarray
    """[quantiles, d]"""
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        """Find each column's quantiles, and standardise the ranks."""
        quantiles = np.quantile(values, np.linspace(0, 1, _N_QUANTILES), axis=0)
        ranks = _quantile_transformer(quantiles).transform(values)
        mean, scale = _mean_and_scale(ranks)
        return cls(quantiles, mean, scale / _RANK_LENGTH_SCALE)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return the standardised ranks."""
        return (self._transformer.transform(values) - self.mean) * self.scale

    @cached_property
    def _transformer(self) -> QuantileTransformer:
        return _quantile_transformer(self.quantiles)


@dataclass(frozen=True)
class NumberExtractor:
    """Rows of numbers, as they come or from a user's transformer. Dense ones are standardised."""

    transformer: Any
    """A fitted transformer, or None."""
    mean: np.ndarray | None
    """None for a wide sparse matrix, which stays sparse."""
    scale: np.ndarray | None
    limits: np.ndarray | None
    """[2, d]: outliers are clipped to these."""
    ranks: RankScaler | None

    embeds_sentences = False

    @classmethod
    def fit(cls, transformer: Any, rows: Rows) -> Self:
        """Find the limits and the scale of each column."""
        values = _numbers_of(transformer, rows)
        is_table = values.shape[1] <= _MAX_TABLE_COLUMNS
        if sparse.issparse(values):
            if not is_table:
                return cls(transformer, mean=None, scale=None, limits=None, ranks=None)
            values = values.toarray()
        limits = _outlier_limits(values)
        mean, scale = _mean_and_scale(values.clip(*limits))
        ranks = RankScaler.fit(values) if is_table else None
        return cls(transformer, mean, scale, limits, ranks)

    def __call__(self, rows: Rows, device: torch.device) -> list[View]:
        """Return the numbers, at each length scale if the columns are few, and a table's ranks."""
        values = _numbers_of(self.transformer, rows)
        if self.mean is None:
            return [preprocessing.normalize(sparse.csr_matrix(values))]
        if sparse.issparse(values):
            values = values.toarray()
        clipped = values if self.limits is None else values.clip(*self.limits)
        standardised = (clipped - self.mean) * self.scale
        views = [standardised]
        if values.shape[1] <= _FEW_COLUMNS:
            views = [standardised / length_scale for length_scale in _LENGTH_SCALES]
        if self.ranks is not None:
            views.append(self.ranks(values))
        return [torch.from_numpy(view).to(device) for view in views]


_COLUMN_LENGTH_SCALE = 1.5


@dataclass(frozen=True)
class ColumnExtractor:
    """A table's feature columns beside its texts. They are one view, so noise costs little."""

    encoder: ColumnEncoder
    limits: np.ndarray
    """[2, d]: outliers are clipped to these."""
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, frame: pd.DataFrame) -> Self:
        """Find each column's type, limits and scale."""
        encoder = ColumnEncoder.fit(frame)
        values = encoder.transform(frame)
        limits = _outlier_limits(values)
        mean, scale = _mean_and_scale(values.clip(*limits))
        return cls(encoder, limits, mean, scale / _COLUMN_LENGTH_SCALE)

    def __call__(self, frame: pd.DataFrame, device: torch.device) -> Tensor:
        """Return the view of the standardised columns."""
        values = self.encoder.transform(frame).clip(*self.limits)
        standardised = (values - self.mean) * self.scale
        return torch.from_numpy(standardised).to(device, torch.float32)


def _numbers_of(transformer: Any, rows: Rows) -> Any:
    """Return the rows, or the transformer's output, as a dense or sparse float64 matrix."""
    if transformer is None:
        return rows.astype(np.float64, copy=False)
    name = f"{type(transformer).__name__}'s output"
    return check_array(transformer.transform(rows), "csr", dtype=np.float64, input_name=name)


def _quantile_transformer(quantiles: np.ndarray) -> QuantileTransformer:
    """Return the transformer with these quantiles. A table of quantiles is its own quantiles."""
    transformer = QuantileTransformer(n_quantiles=len(quantiles), subsample=None)
    return transformer.set_output(transform="default").fit(quantiles)


def _outlier_limits(values: np.ndarray) -> np.ndarray:
    """Return limits well outside most of each column's values, [2, d]."""
    low, quarter, three_quarters, high = np.percentile(values, [2, 25, 75, 98], 0, method="nearest")
    for at in np.flatnonzero(quarter == three_quarters):  # Mostly zeros, say: judge the rest.
        low[at], high[at] = np.percentile(np.unique(values[:, at]), [2, 98], method="nearest")
    margin = (high - low) / 4
    return np.stack([low - margin, high + margin])


def _mean_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns' mean, and the scale that gives rows a mean squared length of 1."""
    std = values.std(0)
    ranges = np.ptp(values, axis=0)
    # A column that is nearly constant must not blow up at the few rows where it isn't.
    spread = np.maximum(std, ranges / 4)
    spread[ranges == 0] = np.inf
    length = np.linalg.norm(std / spread) or 1
    return values.mean(0), 1 / (spread * length)


_N_COMPONENTS = 128
_N_NEIGHBOURS = 7
_OWN_WEIGHT = 0.3
_DUPLICATE_COSINE = 0.995
"""A row this similar is the row itself. It doesn't count, so new rows fare as the pool's do."""


@dataclass(frozen=True)
class NeighbourSmoother:
    """Moves each row toward its nearest unlabelled rows. It reads earlier views, and not rows.

    Rows of one class tend to form a cluster. Moving them together lets a label reach its whole
    cluster, and less of the next one, which matters most where the classes are many and close.
    """

    views: list[int]
    """The positions of the views that it reads."""
    components: Tensor
    """[d, 128]: the unlabelled rows' principal components, which make searches quick."""
    pool: Tensor
    """[u, 128]"""

    @classmethod
    def fit(cls, pool: Features, views: list[int]) -> Self:
        """Keep the unlabelled rows, projected on their principal components."""
        X = pool.select_views(views).dense  # [u, d]
        eigenvectors = torch.linalg.eigh(X.T @ X).eigenvectors  # The largest come last.
        components = eigenvectors[:, -_N_COMPONENTS:].contiguous()
        return cls(views, components, normalize(X @ components))

    def without_neighbours(self) -> Self:
        """Return a far cheaper extractor, which only projects the rows."""
        return replace(self, pool=self.pool[:0])

    def __call__(self, features: Features) -> list[View]:
        """Return one view, [n, 128]."""
        projected = normalize(features.select_views(self.views).dense_matmul(self.components))
        if not len(self.pool):
            return [projected]
        return [normalize(_OWN_WEIGHT * projected + neighbours_mean(projected, self.pool))]


def neighbours_mean(rows: Tensor, pool: Tensor) -> Tensor:
    """Return a weighted mean of each row's nearest others in the pool. All have unit length."""
    cosines = rows @ pool.T  # [n, u]
    cosines.masked_fill_(cosines > _DUPLICATE_COSINE, -1)
    nearest = cosines.topk(_N_NEIGHBOURS + 1)
    # Weights fall to 0 at the last one, so that it doesn't matter which wins a tie there.
    weights = normalize(nearest.values - nearest.values[:, -1:], p=1)
    return embedding_bag(nearest.indices, pool, per_sample_weights=weights, mode="sum")


FeatureExtractor: TypeAlias = (
    EmbeddingExtractor | NGramExtractor | NumberExtractor | ColumnExtractor | NeighbourSmoother
)


def extract_features(
    extractors: list[FeatureExtractor], rows: Rows, device: torch.device
) -> Features:
    """Return the rows under every extractor's views."""
    views: list[View] = []
    for extractor in extractors:
        if isinstance(extractor, NeighbourSmoother):
            views += extractor(Features(views, device))
        elif isinstance(extractor, ColumnExtractor):
            views.append(extractor(rows.features, device))
        else:
            views += extractor(main_part(rows), device)
    return Features(views, device)
