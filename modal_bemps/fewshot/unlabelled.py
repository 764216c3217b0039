"""All that a fit can know without labels. It is the same in every round, so it is kept."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modal_bemps.fewshot.features import (
    MIN_CLASSES,
    MIN_ROWS,
    Embeddings,
    FeatureExtractor,
    Features,
    Neighbourhood,
    NGrams,
    Numbers,
    View,
    extract_features,
)
from modal_bemps.fewshot.names import ROWS_PER_CLASS, NamePrior, Names
from modal_bemps.networks.backbone import Backbone
from modal_bemps.rows.containers import Rows, count
from modal_bemps.rows.keys import Keys

MIN_SAMPLE, MAX_SAMPLE = 3000, 10_000

_MIN_POOL, _ROWS_PER_RIDGE = 10, 2500


def sample_size(n_classes: int) -> int:
    """Return how many unlabelled rows to learn from."""
    return min(max(MIN_SAMPLE, ROWS_PER_CLASS * n_classes), MAX_SAMPLE)


class Task(NamedTuple):
    """What is to be told apart, and whether the rows at hand are a sample of those to come."""

    n_classes: int
    names: list[str]
    other: int | None
    """The position of the catch-all class."""
    has_pool: bool


@dataclass(frozen=True)
class UnlabelledData:
    """Readers that are fitted on some rows, and the features of those and of the names."""

    extractors: list[FeatureExtractor]
    features: Features
    names: Names | None
    task: Task

    @property
    def words_view(self) -> int | None:
        """The first sparse view, if there is one."""
        views = enumerate(self.features.views)
        return next((at for at, view in views if not isinstance(view, Tensor)), None)

    @property
    def is_enough(self) -> bool:
        """Whether the rows are a pool that is large enough to learn the classes from."""
        n_needed = max(_MIN_POOL, ROWS_PER_CLASS * self.task.n_classes)
        return self.task.has_pool and len(self.features) >= n_needed

    @property
    def other(self) -> int | None:
        """The catch-all class, if there are other classes, and a pool to judge its share by."""
        return self.task.other if self.is_enough and self.task.n_classes > 1 else None

    @cached_property
    def shares(self) -> Tensor:
        """Each class's share of the rows, [c]: equal, unless the names and the pool show others."""
        if self.names is not None and self.is_enough:
            return self.names.shares(self.features)
        return self.features.dense.new_full((self.task.n_classes,), 1 / self.task.n_classes)

    @cached_property
    def clarity(self) -> float:
        """How much to expect of the names, from 0 to 1. It takes a pool to doubt them."""
        if self.names is None:
            return 0
        return self.names.clarity(self.features).item() if self.is_enough else 1

    @cached_property
    def prior(self) -> NamePrior | None:
        """What the names say about a row."""
        if self.names is None:
            return None
        if not self.is_enough:
            return NamePrior.of_names_alone(self.names)
        return NamePrior.fit(self.names, self.features, self.shares)

    @cached_property
    def regression(self) -> Tensor:
        """The map from values at these rows to their ridge regression on the dense features."""
        X = self.features.dense
        is_tall = len(X) > X.shape[1]
        gram = X.T @ X if is_tall else X @ X.T
        gram.diagonal().add_(len(X) / _ROWS_PER_RIDGE)
        factor = torch.linalg.cholesky(gram)
        return torch.cholesky_solve(X.T, factor) if is_tall else torch.cholesky_solve(X, factor).T


def prepare(
    sources: list[Any], rows: Rows, keys: Keys, task: Task, device: torch.device
) -> UnlabelledData:
    """Fit the extractors, or return those of an equal, recent call.

    A source is a backbone, a unit of n-grams, a fitted transformer, or None for rows of numbers.
    """
    work = partial(_prepare, sources, rows, task, device)
    if not all(isinstance(source, Backbone | str | None) for source in sources):
        return work()  # There is no telling whether a user's transformer has changed.
    identities = [s.identity() if isinstance(s, Backbone) else s for s in sources]
    layout = type(rows), getattr(rows, "shape", None)  # Equal keys don't imply an equal width.
    return _remembered(_Call((repr((identities, layout, task, device)), keys.tobytes()), work))


@dataclass(frozen=True)
class _Call:
    key: tuple[str, bytes]
    work: Callable[[], UnlabelledData] = field(compare=False)


@lru_cache(maxsize=2)
def _remembered(call: _Call) -> UnlabelledData:
    return call.work()


def _prepare(sources: list[Any], rows: Rows, task: Task, device: torch.device) -> UnlabelledData:
    extractors: list[FeatureExtractor] = []
    views: list[View] = []
    dense: dict[int, Embeddings | Numbers] = {}  # By the position of each one's first view.
    for source in sources:
        reader = _reader(source, rows)
        own = reader(rows, device)
        if not isinstance(reader, NGrams) and isinstance(own[0], Tensor):
            dense[len(views)] = reader
        extractors.append(reader)
        views += own
    meaning = {at: reader for at, reader in dense.items() if reader.embeds_sentences} or dense
    embedded = [at for at, reader in meaning.items() if isinstance(reader, Embeddings)]
    if embedded and task.has_pool and count(rows) >= MIN_ROWS and task.n_classes >= MIN_CLASSES:
        neighbourhood = Neighbourhood.fit(Features(views, device), embedded)
        extractors.append(neighbourhood)
        views += neighbourhood(Features(views, device))
    if not (task.names and meaning):
        return UnlabelledData(extractors, Features(views, device), None, task)
    named = extract_features(extractors, task.names, device)
    parts = [
        _positions(reader, task.names, rows, device)
        if isinstance(reader, Embeddings)
        else named.joined([at])
        for at, reader in meaning.items()
    ]
    positions = torch.cat(parts, 1).to(named.dtype) / len(parts) ** 0.5
    names = Names(named, list(meaning), positions)
    pool = UnlabelledData(extractors, Features(views, device), names, task)
    if pool.other is None:
        return pool
    return replace(pool, names=names.with_catch_all(pool.other, pool.features))


def _positions(reader: Embeddings, names: list[str], rows: Rows, device: torch.device) -> Tensor:
    """Return the names under the reader's first view, in units of a typical row's length."""
    length = reader.centred(rows, device)[0].norm(dim=1).mean()
    return reader.centred(names, device)[0] / length.clamp(min=1e-6)


def _reader(source: Any, rows: Rows) -> Embeddings | NGrams | Numbers:
    if isinstance(source, Backbone):
        return Embeddings.fit(source, rows)
    return NGrams.fit(source, rows) if isinstance(source, str) else Numbers.fit(source, rows)
