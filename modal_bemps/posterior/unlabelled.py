"""All that a fit can know without labels. It is the same in every round, so it is kept."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from modal_bemps.inputs.keys import Keys
from modal_bemps.inputs.rows import Rows
from modal_bemps.networks.backbones.base import Backbone
from modal_bemps.posterior.features import Features
from modal_bemps.posterior.names import ROWS_PER_CLASS, NamePrior, estimate_shares
from modal_bemps.posterior.readers import Embeddings, NGrams, Numbers, Reader

MIN_SAMPLE, MAX_SAMPLE = 3000, 10_000

_ROWS_PER_RIDGE = 2500


def sample_size(n_classes: int) -> int:
    """Return how many unlabelled rows to learn from."""
    return min(max(MIN_SAMPLE, ROWS_PER_CLASS * n_classes), MAX_SAMPLE)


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

    @property
    def words_view(self) -> int | None:
        """The first sparse view, if there is one."""
        views = enumerate(self.features.views)
        return next((at for at, view in views if not isinstance(view, Tensor)), None)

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

    A source is a backbone, a unit of n-grams, a fitted transformer, or None for rows of numbers.
    """
    work = partial(_prepare, sources, rows, names, device)
    if not all(isinstance(source, Backbone | str | None) for source in sources):
        return work()  # There is no telling whether a user's transformer has changed.
    identities = [s.identity() if isinstance(s, Backbone) else s for s in sources]
    layout = type(rows), getattr(rows, "shape", None)  # Equal keys don't imply an equal width.
    return _remembered(_Call((repr((identities, layout, names, device)), keys.tobytes()), work))


@dataclass(frozen=True)
class _Call:
    key: tuple[str, bytes]
    work: Callable[[], Unlabelled] = field(compare=False)


@lru_cache(maxsize=2)
def _remembered(call: _Call) -> Unlabelled:
    return call.work()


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
