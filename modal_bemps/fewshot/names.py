"""What the classes' names say before any label: about a row, and about each class's share."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from modal_bemps.fewshot.features import Features, neighbours_mean
from modal_bemps.labels.arrays import Labels

_STEPS = 30
_SMOOTHING, _TRUST_IN_LEVELS = 0.05, 0.1
_UNEQUAL = (0.22, 0.34)
"""Names misplace so many rows of equal classes that only a larger difference is believed."""
_AGREEMENT = (0.0, 0.2)
_LABELS_PER_CLASS = (0.3, 2.0, 32.0)
"""What a guess at the shares may be worth."""
_OWN_WEIGHT = 0.15
_CLOSE_FIT = 0.33
"""The cosine of a name with its best rows: about 0.2 for a broad topic, and 0.6 for an intent."""
_POOR_FIT, _FAIR_FIT = 0.35, 0.6
"""As shares of a good fit. Rows with a fair one are never counted as others."""
_POOR_AMONG_NAMED, _POOR_AMONG_OTHERS = 0.06, 0.68
"""How often rows of the named classes fit poorly, and how often the others do."""


def named_shares(rows: Tensor, names: Tensor) -> Tensor:
    """Return each name's share of the rows, [c]. Both are centred on the unlabelled rows.

    Some names are close to every text, so a high mean cosine is weak evidence of a common class.
    The cosines' shape is better: a rare class's have a tail above, and a common one's below. So
    this fits a mixture, in which a row is a centre, a multiple of its class's name, and noise.
    """
    n_classes, centre = len(names), names.mean(0)
    shares = equal = names.new_full((n_classes,), 1 / n_classes)
    directions = normalize(names - centre)
    overlaps = directions @ directions.T
    cosines = (rows - centre) @ directions.T
    cosines /= cosines.var(0).mean().sqrt().clamp(min=1e-6)
    levels = cosines.mean(0)
    belongs = (2 * cosines).softmax(1)
    cosines -= levels
    for _ in range(_STEPS):
        shares = belongs.mean(0)
        expected = shares @ overlaps
        signal = (belongs * cosines).sum(1).mean() / (1 - shares @ expected).clamp(min=1e-6)
        noise = 1 - signal**2 * (shares @ (overlaps - expected).square()).mean()
        offsets = torch.lerp(signal * expected, levels, _TRUST_IN_LEVELS)
        evidence = signal / noise.clamp(min=0.1) * (cosines + offsets)
        belongs = (evidence + (shares + _SMOOTHING * equal).log()).softmax(1)
    belief = ramp((shares - equal).abs().sum() / 2, *_UNEQUAL)
    # Names that are nearly the same, as of grades, give shapes that the mean cosines contradict.
    belief *= ramp(torch.cosine_similarity(expected, levels, 0), *_AGREEMENT)
    return torch.lerp(equal, shares, belief.clamp(max=0.97))


def shares_after(expected: Tensor, counts: Tensor, clarity: float) -> Tensor:
    """Return the posterior mean of the shares, given ``counts`` of random labels.

    The prior is a mixture of Dirichlet distributions about the ``expected`` shares. Clear names
    favour the firm ones, and counts that contradict them the loose ones.
    """
    firmness = counts.new_tensor(_LABELS_PER_CLASS)
    prior = firmness[:, None] * len(counts) * expected.clamp(min=1e-6)
    posterior = prior + counts

    def log_beta(x: Tensor) -> Tensor:
        return x.double().lgamma().sum(1) - x.double().sum(1).lgamma()

    evidence = log_beta(posterior) - log_beta(prior) + clarity**4 * firmness.log()
    return evidence.softmax(0).to(counts.dtype) @ normalize(posterior, p=1)


def names_fit_closely(rows: Tensor, names: Tensor) -> bool:
    """Tell whether names fit their own rows so well that a poor fit means none of them."""
    return bool(_best_rows(rows, names).values.mean() > _CLOSE_FIT)


def rows_that_fit_no_name(rows: Tensor, names: Tensor) -> Tensor:
    """Return which rows to count as the catch-all class, [u]. Rows and names have unit length."""
    vectors = normalize(names + normalize(rows[_best_rows(rows, names).indices].mean(0)))
    smoothed = normalize(_OWN_WEIGHT * rows + neighbours_mean(rows, rows))
    fits = (smoothed @ vectors.T).amax(1)
    good_fit = fits.quantile(1 - min(0.03, 0.005 * len(names)))
    poor, not_fair = ((fits < part * good_fit).float().mean() for part in (_POOR_FIT, _FAIR_FIT))
    share = ramp(poor, _POOR_AMONG_NAMED, _POOR_AMONG_OTHERS).minimum(not_fair).clamp(0.01, 0.9)
    ranks = fits.argsort().argsort()
    return ranks < share * len(rows)


def bias_for(shares: Tensor, logits: Tensor) -> Tensor:
    """Return the bias under which each class gets about its share of the rows, by Sinkhorn."""
    odds = logits.double().softmax(1) + 1e-200
    factors = odds.new_ones(len(shares))
    for _ in range(20):
        factors = shares / (odds.T @ (1 / (odds @ factors)))
        factors /= factors.mean()
    return factors.log().to(logits.dtype)


def _best_rows(rows: Tensor, names: Tensor) -> torch.return_types.topk:
    n_best = max(3, len(rows) // (8 * max(20, len(names))))
    return (rows @ names.T).topk(n_best, dim=0)


def ramp(value: Tensor, low: float, high: float) -> Tensor:
    """Return 0 up to ``low``, 1 from ``high``, and a straight line between."""
    return ((value - low) / (high - low)).clamp(0, 1)


ROWS_PER_CLASS = 5
"""With fewer unlabelled rows than this per class, the names' vectors stay as they are."""

_NAME_STEPS, _NAME_SHARE = 5, 0.5
_SPREAD, _COSINE_SPREAD = 2.0, 0.12
"""The standard deviation that the logits get, and the cosines' where there are few rows."""
_TELLING_SPREAD = (0.015, 0.055)
"""Of the pool along the differences between names: 0.025 for yes and no, 0.06 for topics."""
_NEGATION = "not, other"
_LEAST_CLARITY, _CLEAR_ENOUGH_FOR_SHARES = 0.2, (0.2, 0.5)


def describe_classes(declared: Any, classes: Labels) -> list[str]:
    """Return each class's description or else its name in words, or nothing if none has a word."""
    described = declared if isinstance(declared, Mapping) else {}
    texts = []
    for name in classes.tolist():
        if not isinstance(text := described.get(name), str | None):
            raise TypeError(f"The description of {name!r} must be a string, got {text!r:.60}.")
        words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name) if isinstance(name, str) else ""
        texts.append(text or words)
    if len(texts) == 2:  # An encoder reads "not sports" as mostly about sports.
        pairs = zip(texts, texts[::-1], strict=True)
        texts = [_NEGATION if _negates(text, other) else text for text, other in pairs]
    has_words = declared is not None and any(re.search(r"[^\W\d]", text) for text in texts)
    return texts if has_words else []


def _negates(text: str, other: str) -> bool:
    return bool(re.fullmatch(f"no[nt]?[ -]{re.escape(other)}", text, re.IGNORECASE))


def position_of_other(other_class: Any, classes: Labels) -> int | None:
    """Return where the catch-all class is, if there is one. An exact match comes first."""
    if other_class is None:
        return None
    for spelling in (str, lambda name: str(name).strip().casefold()):
        names = [spelling(name) for name in classes.tolist()]
        if spelling(other_class) in names:
            return names.index(spelling(other_class))
    return None


@dataclass(frozen=True)
class Names:
    """The classes' names, read as rows."""

    features: Features
    views: list[int]
    """The views that compare meaning."""
    positions: Tensor
    """[c, width]: as ``features.joined(views)``, but at their true distances from the rows."""
    other: int | None = None
    """The catch-all class, whose name says nothing about its rows."""

    def with_catch_all(self, other: int, pool: Features) -> Self:
        """Mark the catch-all. Beside names that fit loosely, it does better as any other class."""
        marked = replace(self, other=other)
        named = self.features.joined(self.views)[marked.is_named]
        return marked if names_fit_closely(pool.joined(self.views), named) else self

    @property
    def is_named(self) -> Tensor:
        """Which classes are not the catch-all, [c]."""
        classes = torch.arange(len(self.positions), device=self.positions.device)
        return classes != (-1 if self.other is None else self.other)

    def directions(self, names: Tensor) -> Tensor:
        """Return what sets each of these vectors apart from the rest, and 0 for the catch-all."""
        named = names[self.is_named]
        centre = named.mean(0) if len(named) > 1 else 0
        return normalize(names - centre) * self.is_named[:, None]

    def clarity(self, pool: Features) -> Tensor:
        """Return how much the rows differ in the way that the names do, up to 1."""
        differences = self.positions - self.positions.mean(0)
        spread = (pool.joined(self.views) @ differences.T).std(0).mean()
        return ramp(spread, *_TELLING_SPREAD).clamp(min=_LEAST_CLARITY)

    def shares(self, pool: Features) -> Tensor:
        """Return each class's share of the unlabelled rows, [c]."""
        rows, is_named = pool.joined(self.views), self.is_named
        if self.other is None:
            shares = named_shares(rows, self.positions)
            belief = ramp(self.clarity(pool), *_CLEAR_ENOUGH_FOR_SHARES)
            return torch.lerp(torch.full_like(shares, 1 / len(shares)), shares, belief)
        is_other = rows_that_fit_no_name(rows, self.features.joined(self.views)[is_named])
        shares = is_other.to(rows.dtype).mean().repeat(len(is_named))
        shares[is_named] = (1 - shares[0]) * named_shares(rows[~is_other], self.positions[is_named])
        return shares


@dataclass(frozen=True)
class NamePrior:
    """A softmax over a row's cosines with a vector per class."""

    views: list[int]
    vectors: Tensor
    bias: Tensor

    @classmethod
    def of_names_alone(cls, names: Names) -> Self:
        """Measure from the names' centre, which no choice of rows can move."""
        vectors = names.directions(names.positions) * _SPREAD / _COSINE_SPREAD
        return cls(names.views, vectors, -vectors @ names.positions.mean(0))

    @classmethod
    def fit(cls, names: Names, pool: Features, shares: Tensor) -> Self:
        """Start at the names, and move each class's vector to its share of the unlabelled rows."""
        rows, is_named = pool.joined(names.views), names.is_named
        start = vectors = names.directions(names.features.joined(names.views))
        for _ in range(_NAME_STEPS + 1):
            cosines = rows @ vectors.T  # [u, c]
            sharpness = _SPREAD / cosines[:, is_named].std().clamp(min=1e-3)
            prior = cls(names.views, sharpness * vectors, bias_for(shares, sharpness * cosines))
            belongs = (sharpness * cosines + prior.bias).softmax(1)
            centroids = normalize(belongs.T @ rows)
            vectors = normalize(centroids + _NAME_SHARE * start) * is_named[:, None]
        return prior

    def with_shares(self, shares: Tensor, guesses: Tensor) -> Self:
        """Move the bias, so that the pool's ``guesses`` have these shares."""
        return replace(self, bias=self.bias + bias_for(shares, guesses.log()))

    def __call__(self, rows: Features) -> Tensor:
        """Return the probabilities, [n, c]."""
        views = [rows.views[at].to(rows.dtype) for at in self.views]
        parts = zip(views, self.vectors.split([view.shape[1] for view in views], 1), strict=True)
        cosines = sum(
            x @ part.T / x.norm(dim=1, keepdim=True).clamp(min=1e-12) for x, part in parts
        )
        return (self.bias + cosines / math.sqrt(len(views))).softmax(1)
