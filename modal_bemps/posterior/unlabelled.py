"""All that a fit can know without labels. It is the same in every round, so it is kept."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor

from modal_bemps.inputs.keys import Keys
from modal_bemps.inputs.rows import Rows, count, take
from modal_bemps.networks.backbones.base import Backbone
from modal_bemps.posterior.features import Features
from modal_bemps.posterior.names import NamePrior, estimate_shares
from modal_bemps.posterior.readers import Embeddings, NGrams, Numbers, Reader

MIN_SAMPLE, MAX_SAMPLE, SAMPLE_PER_CLASS = 3000, 10_000, 5

_ROWS_PER_RIDGE = 2500


def sample_of(rows: Rows, n_classes: int) -> Rows:
    """Return the rows to learn from without labels, the same ones in every round."""
    size = min(max(MIN_SAMPLE, SAMPLE_PER_CLASS * n_classes), MAX_SAMPLE)
    if count(rows) <= size:
        return rows
    return take(rows, np.sort(np.random.default_rng(0).choice(count(rows), size, replace=False)))


def read(readers: list[Reader], rows: Rows, device: torch.device) -> Features:
    """Return the rows under every reader's views."""
    return Features([view for reader in readers for view in reader(rows, device)], device)


@dataclass(frozen=True)
class Unlabelled:
    """Readers that are fitted on a sample of rows, and the features of those and of the names."""

    readers: list[Reader]
    features: Features
    names: Features | None
    meaning: list[int]
    """The views under which names and rows can be compared."""

    def prior(self, counts: Tensor) -> NamePrior | None:
        """Return the names' prior, given how many labels each class has."""
        if self.names is None:
            return None
        shares = estimate_shares(counts).to(self.features.dtype)
        return NamePrior.fit(self.names, self.features, self.meaning, shares)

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
    sources: list[Any], rows: Rows, keys: Keys, names: list[str], device: torch.device
) -> Unlabelled:
    """Fit the readers, or return those of an equal, recent call.

    A source is a backbone, a unit of n-grams, a transformer, or None for rows of numbers.
    """
    work = partial(_prepare, sources, rows, names, device)
    try:
        digest = joblib.hash([[*map(_identity, sources)], keys, type(rows), names, str(device)])
    except (pickle.PicklingError, TypeError, AttributeError):  # Such as a transformer's lambda.
        return work()
    return _remembered(_Call(digest, work))


@dataclass(frozen=True)
class _Call:
    digest: str
    work: Callable[[], Unlabelled] = field(compare=False)


@lru_cache(maxsize=2)
def _remembered(call: _Call) -> Unlabelled:
    return call.work()


def _identity(source: Any) -> Any:
    return source.identity() if isinstance(source, Backbone) else source


def _prepare(sources: list[Any], rows: Rows, names: list[str], device: torch.device) -> Unlabelled:
    readers = [_reader(source, rows) for source in sources]
    views = [reader(rows, device) for reader in readers]
    features = Features([view for own in views for view in own], device)
    firsts = [sum(map(len, views[:at])) for at in range(len(readers))]
    meaning = [at for at, reader in zip(firsts, readers, strict=True) if reader.embeds_sentences]
    meaning = meaning or [at for at in firsts if isinstance(features.views[at], Tensor)]
    named = read(readers, names, device) if names and meaning else None
    return Unlabelled(readers, features, named, meaning)


def _reader(source: Any, rows: Rows) -> Reader:
    if isinstance(source, Backbone):
        return Embeddings.fit(source, rows)
    return NGrams.fit(source, rows) if isinstance(source, str) else Numbers.fit(source, rows)
