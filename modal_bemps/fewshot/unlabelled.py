"""All that a fit can compute without labels. It is the same in every round, so it is cached."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from modal_bemps.fewshot.features import (
    ColumnExtractor,
    EmbeddingExtractor,
    FeatureExtractor,
    Features,
    GivenEmbeddings,
    NeighbourSmoother,
    NGramExtractor,
    NumberExtractor,
    View,
    extract_features,
)
from modal_bemps.fewshot.names import ClassNames, NamePrior
from modal_bemps.fewshot.tables import ColumnEncoder
from modal_bemps.networks.backbone import Backbone
from modal_bemps.rows.containers import Rows, count
from modal_bemps.rows.keys import Keys

MIN_SAMPLE = 3000
MAX_SAMPLE = 10_000

# A smaller pool says nothing of the classes.
_MIN_POOL = 10
_MIN_ROWS_PER_CLASS = 5

# Among fewer unlabelled rows the nearest are not near, and fewer classes are seldom clusters.
_MIN_ROWS_TO_SMOOTH = 200
_MIN_CLASSES_TO_SMOOTH = 10

_ROWS_PER_RIDGE_PENALTY = 2500

T = TypeVar("T")


def sample_size(n_classes: int) -> int:
    """Return how many unlabelled rows to learn from."""
    return min(max(MIN_SAMPLE, _MIN_ROWS_PER_CLASS * n_classes), MAX_SAMPLE)


class Task(NamedTuple):
    """The classes to tell apart, and whether the rows at hand are a sample of those to come."""

    n_classes: int
    names: list[Any]
    """A text for each class, or a vector, to compare rows with. There may be none."""
    other: int | None
    """The position of the catch-all class."""
    has_pool: bool


@dataclass(frozen=True)
class UnlabelledData:
    """Extractors that are fitted on some rows, and the features of those and of the names."""

    extractors: list[FeatureExtractor]
    features: Features
    names: ClassNames | None
    task: Task
    _derived: dict[object, Any] = field(default_factory=dict, init=False, compare=False)

    def derived(self, key: object, compute: Callable[[], T]) -> T:
        """Return something that depends only on these rows and on ``key``. The last one is kept."""
        derived = self._derived.get(key)
        if derived is None:
            derived = compute()
            self._derived.clear()
            self._derived[key] = derived
        return derived

    def with_columns(self, frame: pd.DataFrame) -> "UnlabelledData":
        """Add a view of feature columns: the pool's own, or else those of any rows at hand."""
        extractor = ColumnExtractor.fit(frame)
        device = self.features.device
        view = extractor(frame, device)
        if not self.task.has_pool:  # These rows are then names, which have no such columns.
            view = view.new_zeros(len(self.features), view.shape[1])
        features = Features([*self.features.views, view], device)
        return replace(self, extractors=[*self.extractors, extractor], features=features)

    @property
    def ngram_view(self) -> int | None:
        """The position of the first sparse view, if there is one."""
        for at, view in enumerate(self.features.views):
            if not isinstance(view, Tensor):
                return at
        return None

    @property
    def has_enough_rows(self) -> bool:
        """Whether the rows are a pool that is large enough to learn the classes from."""
        n_needed = max(_MIN_POOL, _MIN_ROWS_PER_CLASS * self.task.n_classes)
        return self.task.has_pool and len(self.features) >= n_needed

    @property
    def other(self) -> int | None:
        """The catch-all class, if there are other classes, and a pool to judge its share by."""
        return self.task.other if self.has_enough_rows and self.task.n_classes > 1 else None

    @cached_property
    def shares(self) -> Tensor:
        """Each class's share of the rows, [c]: equal, unless the names and the pool show others."""
        if self.names is not None and self.has_enough_rows:
            return self.names.shares(self.features)
        return self.features.dense.new_full((self.task.n_classes,), 1 / self.task.n_classes)

    @cached_property
    def name_confidence(self) -> float:
        """How much to expect of the names, from 0 to 1. It takes a pool to doubt them."""
        if self.names is None:
            return 0
        return self.names.confidence(self.features).item() if self.has_enough_rows else 1

    @cached_property
    def name_prior(self) -> NamePrior | None:
        """What the names say about a row."""
        if self.names is None:
            return None
        if not self.has_enough_rows:
            return NamePrior.without_pool(self.names)
        return NamePrior.fit(self.names, self.features, self.shares)

    @cached_property
    def name_similarities(self) -> Tensor:
        """The name prior's logits at these rows, [u, c], without the bias, which labels move."""
        assert self.name_prior is not None
        return self.name_prior.similarities(self.features)

    @cached_property
    def ridge_solver(self) -> Tensor:
        """[d, u]: it maps targets at these rows to their ridge regression on the dense features."""
        X = self.features.dense  # [u, d]
        is_tall = len(X) > X.shape[1]  # Solve the smaller of the primal and the dual system.
        gram = X.T @ X if is_tall else X @ X.T
        gram.diagonal().add_(len(X) / _ROWS_PER_RIDGE_PENALTY)
        factor = torch.linalg.cholesky(gram)
        if is_tall:
            return torch.cholesky_solve(X.T, factor)
        return torch.cholesky_solve(X, factor).T


def prepare(
    sources: list[Any], rows: Rows, keys: Keys, task: Task, device: torch.device
) -> UnlabelledData:
    """Fit the extractors and encode the rows and the names, or reuse an equal, recent call.

    A source is a backbone, a unit of n-grams, a fitted transformer, or None for rows of numbers.
    """
    compute = partial(_prepare, sources, rows, task, device)
    if not all(
        isinstance(source, Backbone | GivenEmbeddings | ColumnEncoder | str | None)
        for source in sources
    ):
        return compute()  # There is no telling whether a user's transformer has changed.
    identities = [each.identity() if isinstance(each, Backbone) else each for each in sources]
    layout = type(rows), getattr(rows, "shape", None)  # Equal keys don't imply an equal width.
    arguments = repr((identities, layout, task, device))
    return _cached(_KeyedCall(arguments, keys.tobytes(), compute))


@dataclass(frozen=True)
class _KeyedCall:
    """A call that ``lru_cache`` can hash, though its real arguments can't be."""

    arguments: str
    row_keys: bytes
    compute: Callable[[], UnlabelledData] = field(compare=False)


@lru_cache(maxsize=2)
def _cached(call: _KeyedCall) -> UnlabelledData:
    return call.compute()


def _prepare(sources: list[Any], rows: Rows, task: Task, device: torch.device) -> UnlabelledData:
    extractors: list[FeatureExtractor] = []
    views: list[View] = []
    dense: dict[int, EmbeddingExtractor | NumberExtractor] = {}  # By each one's first view.
    for source in sources:
        extractor = _fit_extractor(source, rows)
        new_views = extractor(rows, device)
        if not isinstance(extractor, NGramExtractor) and isinstance(new_views[0], Tensor):
            dense[len(views)] = extractor
        extractors.append(extractor)
        views += new_views

    # Sentence embeddings compare meaning best. Without one, every dense extractor stands in.
    semantic = {at: each for at, each in dense.items() if each.embeds_sentences} or dense
    embedding_views = [at for at, each in semantic.items() if isinstance(each, EmbeddingExtractor)]
    has_clusters = count(rows) >= _MIN_ROWS_TO_SMOOTH and task.n_classes >= _MIN_CLASSES_TO_SMOOTH
    if embedding_views and task.has_pool and has_clusters:
        smoother = NeighbourSmoother.fit(Features(views, device), embedding_views)
        extractors.append(smoother)
        views += smoother(Features(views, device))

    pool = UnlabelledData(extractors, Features(views, device), None, task)
    if not task.names or not semantic:
        return pool
    names = _encode_names(pool, semantic, rows)
    if pool.other is not None:
        names = names.with_catch_all(pool.other, pool.features)
    return replace(pool, names=names)


def _fit_extractor(
    source: Any, rows: Rows
) -> EmbeddingExtractor | NGramExtractor | NumberExtractor:
    if isinstance(source, Backbone | GivenEmbeddings):
        return EmbeddingExtractor.fit(source, rows)
    if isinstance(source, str):
        return NGramExtractor.fit(source, rows)
    return NumberExtractor.fit(source, rows)


def _encode_names(
    pool: UnlabelledData, semantic: dict[int, EmbeddingExtractor | NumberExtractor], rows: Rows
) -> ClassNames:
    """Return the names' features, and their embeddings in units of a typical row's length."""
    names: Rows = pool.task.names
    if not isinstance(names[0], str):
        names = np.array(names)
    device = pool.features.device
    features = extract_features(pool.extractors, names, device)
    blocks = []
    for at, extractor in semantic.items():
        if isinstance(extractor, EmbeddingExtractor):
            row_length = extractor.centred(rows, device)[0].norm(dim=1).mean()
            blocks.append(extractor.centred(names, device)[0] / row_length.clamp(min=1e-6))
        else:
            blocks.append(features.unit_vectors([at]))
    embeddings = torch.cat(blocks, 1).to(features.dtype) / len(blocks) ** 0.5  # [c, d]
    return ClassNames(features, list(semantic), embeddings)
