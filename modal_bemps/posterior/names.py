"""What the classes' names say about a row, before any label."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from modal_bemps.inputs.labels import Labels
from modal_bemps.posterior.features import Features

ROWS_PER_CLASS = 5
"""With fewer unlabelled rows than this per class, the names' vectors stay as they are."""

_SMOOTHINGS = (1e6, 30, 10, 3, 1, 0.5)
_STEPS, _NAME_SHARE = 5, 0.5
_SPREAD, _COSINE_SPREAD = 2.0, 0.12
"""The standard deviation that the logits get, and the cosines' where there are few rows."""


def describe_classes(declared: Any, classes: Labels) -> list[str]:
    """Return each class's description or else its name in words, or nothing if none has a word."""
    described = declared if isinstance(declared, Mapping) else {}
    texts = []
    for name in classes.tolist():
        if not isinstance(text := described.get(name), str | None):
            raise TypeError(f"The description of {name!r} must be a string, got {text!r:.60}.")
        words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name) if isinstance(name, str) else ""
        texts.append(text or words)
    has_words = declared is not None and any(re.search(r"[^\W\d]", text) for text in texts)
    return texts if has_words else []


@dataclass(frozen=True)
class NamePrior:
    """A softmax over a row's cosines with a vector per class."""

    views: list[int]
    """The views that compare meaning."""
    vectors: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, names: Features, rows: Features, views: list[int], shares: Tensor) -> Self:
        """Start at the names, and move each class's vector to its share of the rows."""
        named, X = meaning(names, views), meaning(rows, views)
        named = vectors = normalize(named - named.mean(0))
        if len(X) < ROWS_PER_CLASS * len(named):
            return cls(views, vectors * _SPREAD / _COSINE_SPREAD, shares.log())
        for _ in range(_STEPS + 1):
            cosines = X @ vectors.T  # [u, c]
            sharpness = _SPREAD / cosines.std().clamp(min=1e-3)
            prior = cls(views, sharpness * vectors, _bias_for(shares, sharpness * cosines))
            belongs = (sharpness * cosines + prior.bias).softmax(1)
            vectors = normalize(normalize(belongs.T @ X) + _NAME_SHARE * named)
        return prior

    def __call__(self, rows: Features) -> Tensor:
        """Return the probabilities, [n, c]."""
        views = [rows.views[at].to(rows.dtype) for at in self.views]
        parts = zip(views, self.vectors.split([view.shape[1] for view in views], 1), strict=True)
        cosines = sum(
            x @ part.T / x.norm(dim=1, keepdim=True).clamp(min=1e-12) for x, part in parts
        )
        return (self.bias + cosines / math.sqrt(len(views))).softmax(1)


def estimate_shares(counts: Tensor) -> Tensor:
    """Return the classes' shares of the rows: equal, unless the labels' counts speak against that.

    The counts are smoothed by the symmetric Dirichlet prior that makes them likeliest.
    """
    counts, n_classes = counts.double(), len(counts)
    a = counts.new_tensor(_SMOOTHINGS)[:, None]
    evidence = (counts + a).lgamma().sum(1) - n_classes * a[:, 0].lgamma()
    evidence += (n_classes * a[:, 0]).lgamma() - (n_classes * a[:, 0] + counts.sum()).lgamma()
    evidence[0] += 1  # Equal shares win unless another is clearly likelier.
    smoothed = counts * (evidence.argmax() > 0) + _SMOOTHINGS[evidence.argmax()]
    return smoothed / smoothed.sum()


def meaning(rows: Features, views: list[int]) -> Tensor:
    """Return these views side by side, with unit length."""
    parts = [normalize(rows.views[at].to(rows.dtype)) for at in views]
    return torch.cat(parts, 1) / math.sqrt(len(parts))


def _bias_for(shares: Tensor, logits: Tensor) -> Tensor:
    """Return the bias under which each class gets about its share of the rows."""
    odds, factors = logits.softmax(1) + 1e-20, logits.new_ones(logits.shape[1])
    for _ in range(20):
        factors = shares / (odds.T @ (1 / (odds @ factors)))
        factors /= factors.mean()
    return factors.log()
