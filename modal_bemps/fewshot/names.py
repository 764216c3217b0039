"""The zero-shot prior: what the classes' names say about a row, and about each class's share.

The catch-all class, ``other``, holds the rows that fit no name. Its own name says nothing of them.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from modal_bemps.fewshot.features import Features, neighbours_mean
from modal_bemps.labels.arrays import Labels, densified

_NEGATED_CLASS_TEXT = "not, other"


def describe_classes(declared: Any, classes: Labels) -> list[str]:
    """Return each class's description or else its name in words, or nothing if none has a word."""
    if declared is None:
        return []
    descriptions = declared if isinstance(declared, Mapping) else {}
    texts = []
    for name in classes.tolist():
        description = descriptions.get(name)
        if not isinstance(description, str | None):
            raise TypeError(
                f"The description of {name!r} must be a string, got {description!r:.60}."
            )
        texts.append(description or _name_in_words(name))
    if len(texts) == 2:  # An encoder reads "not sports" as mostly about sports.
        pairs = zip(texts, reversed(texts), strict=True)
        texts = [_NEGATED_CLASS_TEXT if _negates(text, other) else text for text, other in pairs]
    has_letters = any(re.search(r"[^\W\d]", text) for text in texts)
    return texts if has_letters else []


def class_vectors(declared: Any, classes: Labels) -> list[list[float]]:
    """Return each class's embedding, or nothing if the classes have descriptions or names."""
    given = declared if isinstance(declared, Mapping) else {}
    if not len(classes) or not any(np.ndim(value) for value in given.values()):
        return []
    vectors = [np.asarray(densified(given[name])) for name in classes.tolist()]
    for name, vector in zip(classes.tolist(), vectors, strict=True):
        is_vector = vector.ndim == 1 and vector.dtype.kind in "iuf" and np.isfinite(vector).all()
        if not is_vector or vector.shape != vectors[0].shape:
            raise ValueError(
                "If one class has a vector, each needs one, with as many finite numbers, but "
                f"{name!r} has {given[name]!r:.60}."
            )
    return np.stack(vectors).astype(float).tolist()


def _name_in_words(name: Any) -> str:
    """Split snake_case and camelCase into words. A name that is no string has none."""
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name) if isinstance(name, str) else ""


def _negates(text: str, other: str) -> bool:
    return bool(re.fullmatch(f"no[nt]?[ -]{re.escape(other)}", text, re.IGNORECASE))


def position_of_other(other_class: Any, classes: Labels) -> int | None:
    """Return where the catch-all class is, if there is one. An exact match comes first."""
    if other_class is None:
        return None
    wanted = str(other_class)
    names = [str(name) for name in classes.tolist()]
    if wanted not in names:
        wanted = wanted.strip().casefold()
        names = [name.strip().casefold() for name in names]
    return names.index(wanted) if wanted in names else None


_CLOSE_FIT = 0.33
"""The cosine of a name with its best rows: about 0.2 for a broad topic, and 0.6 for an intent."""
_INFORMATIVE_STD = (0.015, 0.055)
"""Of the pool along the differences between names: 0.025 for yes and no, 0.06 for topics."""
_MIN_CONFIDENCE = 0.2
_CONFIDENCE_FOR_SHARES = (0.2, 0.5)


@dataclass(frozen=True)
class ClassNames:
    """The classes' names, encoded as rows are."""

    features: Features
    semantic_views: list[int]
    """The positions of the views in which a row is compared with a name."""
    embeddings: Tensor
    """[c, d]: as ``semantic_features(features)``, but at their true distances from the rows."""
    other: int | None = None
    """The position of the catch-all class."""

    def semantic_features(self, rows: Features) -> Tensor:
        """Return rows as they are compared with the names, with unit length, [n, d]."""
        return rows.unit_vectors(self.semantic_views)

    @property
    def unit_vectors(self) -> Tensor:
        """The names' own semantic features, [c, d]."""
        return self.semantic_features(self.features)

    @property
    def is_named(self) -> Tensor:
        """Which classes are not the catch-all, [c]."""
        classes = torch.arange(len(self.embeddings), device=self.embeddings.device)
        return classes != (-1 if self.other is None else self.other)

    def with_catch_all(self, other: int, pool: Features) -> Self:
        """Mark the catch-all, if the names fit their rows so closely that a poor fit shows it.

        Beside names that fit loosely, it does better as any other class.
        """
        marked = replace(self, other=other)
        best = _nearest_rows(self.semantic_features(pool), self.unit_vectors[marked.is_named])
        return marked if best.values.mean() > _CLOSE_FIT else self

    def directions(self, vectors: Tensor) -> Tensor:
        """Return what sets each class's vector apart from the rest, [c, d]: 0 for the catch-all."""
        named = vectors[self.is_named]
        centre = named.mean(0) if len(named) > 1 else 0
        return normalize(vectors - centre) * self.is_named[:, None]

    def confidence(self, pool: Features) -> Tensor:
        """Return how much the rows differ in the way that the names do, up to 1."""
        differences = self.embeddings - self.embeddings.mean(0)  # [c, d]
        projections = self.semantic_features(pool) @ differences.T  # [u, c]
        return ramp(projections.std(0).mean(), *_INFORMATIVE_STD).clamp(min=_MIN_CONFIDENCE)

    def shares(self, pool: Features) -> Tensor:
        """Return each class's share of the unlabelled rows, [c]."""
        rows = self.semantic_features(pool)  # [u, d]
        if self.other is None:
            shares = estimate_shares(rows, self.embeddings)
            equal = torch.full_like(shares, 1 / len(shares))
            belief = ramp(self.confidence(pool), *_CONFIDENCE_FOR_SHARES)
            return torch.lerp(equal, shares, belief)
        is_named = self.is_named
        is_other = _rows_that_fit_no_name(rows, self.unit_vectors[is_named])  # [u]
        other_share = is_other.to(rows.dtype).mean()
        named_shares = estimate_shares(rows[~is_other], self.embeddings[is_named])
        shares = other_share.repeat(len(is_named))
        shares[is_named] = (1 - other_share) * named_shares
        return shares


_N_CENTROID_STEPS = 5
_NAME_WEIGHT = 0.5
"""A name's weight in its class's vector, where the centroid of the class's rows has 1."""
_LOGIT_STD = 2.0
_ASSUMED_COSINE_STD = 0.12
"""Where there are too few rows to measure it."""


@dataclass(frozen=True)
class NamePrior:
    """A softmax over a row's cosines with a vector per class."""

    semantic_views: list[int]
    vectors: Tensor
    """[c, d]"""
    bias: Tensor
    """[c]"""

    @classmethod
    def without_pool(cls, names: ClassNames) -> Self:
        """Measure from the names' centre, which no choice of rows can move."""
        vectors = names.directions(names.embeddings) * _LOGIT_STD / _ASSUMED_COSINE_STD
        return cls(names.semantic_views, vectors, -vectors @ names.embeddings.mean(0))

    @classmethod
    def fit(cls, names: ClassNames, pool: Features, shares: Tensor) -> Self:
        """Start at the names, and move each class's vector to its share of the unlabelled rows."""
        rows = names.semantic_features(pool)  # [u, d]
        is_named = names.is_named

        def scale_and_bias(cosines: Tensor) -> tuple[Tensor, Tensor]:
            scale = _LOGIT_STD / cosines[:, is_named].std().clamp(min=1e-3)
            return scale, sinkhorn_bias(shares, scale * cosines)

        name_vectors = names.directions(names.unit_vectors)  # [c, d]
        vectors = name_vectors
        for _ in range(_N_CENTROID_STEPS):
            cosines = rows @ vectors.T  # [u, c]
            scale, bias = scale_and_bias(cosines)
            responsibilities = (scale * cosines + bias).softmax(1)  # [u, c]
            centroids = normalize(responsibilities.T @ rows)  # [c, d]
            vectors = normalize(centroids + _NAME_WEIGHT * name_vectors) * is_named[:, None]
        scale, bias = scale_and_bias(rows @ vectors.T)
        return cls(names.semantic_views, scale * vectors, bias)

    def __call__(self, rows: Features) -> Tensor:
        """Return the probabilities, [n, c]."""
        return self.probabilities(self.similarities(rows))

    def similarities(self, rows: Features) -> Tensor:
        """Return the logits without the bias, [n, c]. View by view, to save a copy of the rows."""
        views = [rows.views[at].to(rows.dtype) for at in self.semantic_views]
        blocks = self.vectors.split([view.shape[1] for view in views], 1)
        total = sum(
            view @ block.T / view.norm(dim=1, keepdim=True).clamp(min=1e-12)
            for view, block in zip(views, blocks, strict=True)
        )
        return torch.div(total, math.sqrt(len(views)))

    def probabilities(self, similarities: Tensor) -> Tensor:
        """Return the probabilities of rows with these similarities, [n, c]."""
        return (self.bias + similarities).softmax(1)

    def with_shares(self, shares: Tensor, pool_similarities: Tensor) -> Self:
        """Move the bias, so that the classes have these shares of the pool."""
        logits = self.probabilities(pool_similarities).log()
        return replace(self, bias=self.bias + sinkhorn_bias(shares, logits))


_N_EM_STEPS = 30
_SHARE_SMOOTHING = 0.05
_MEAN_COSINE_WEIGHT = 0.1
_BELIEVABLE_IMBALANCE = (0.22, 0.34)
"""Names misplace so many rows of equal classes that only a larger difference is believed."""
_BELIEVABLE_AGREEMENT = (0.0, 0.2)


def estimate_shares(rows: Tensor, names: Tensor) -> Tensor:
    """Return each name's share of the rows, [c]. Both are centred on the unlabelled rows.

    Some names are close to every text, so a high mean cosine is weak evidence of a common class.
    The cosines' shape is better: a rare class's have a tail above, and a common one's below. So EM
    fits a mixture, in which a row is a centre, a multiple of its class's name, and noise.
    """
    equal = names.new_full((len(names),), 1 / len(names))
    centre = names.mean(0)
    directions = normalize(names - centre)  # [c, d]
    name_cosines = directions @ directions.T  # [c, c]
    cosines = (rows - centre) @ directions.T  # [u, c]
    cosines /= cosines.var(0).mean().sqrt().clamp(min=1e-6)
    mean_cosines = cosines.mean(0)  # [c]
    responsibilities = (2 * cosines).softmax(1)  # [u, c]
    cosines -= mean_cosines

    for _ in range(_N_EM_STEPS):
        # The M step. The signal is the multiple of its name that a row has.
        shares = responsibilities.mean(0)  # [c]
        expected_cosines = shares @ name_cosines  # [c], at a signal of 1
        own_cosine = (responsibilities * cosines).sum(1).mean()
        signal = own_cosine / (1 - shares @ expected_cosines).clamp(min=1e-6)
        between_classes = (shares @ (name_cosines - expected_cosines).square()).mean()
        noise_variance = 1 - signal**2 * between_classes
        # The E step.
        offsets = torch.lerp(signal * expected_cosines, mean_cosines, _MEAN_COSINE_WEIGHT)
        log_likelihoods = signal / noise_variance.clamp(min=0.1) * (cosines + offsets)  # [u, c]
        log_shares = (shares + _SHARE_SMOOTHING * equal).log()
        responsibilities = (log_likelihoods + log_shares).softmax(1)

    imbalance = (shares - equal).abs().sum() / 2
    # Names that are nearly the same, as of grades, give shapes that the mean cosines contradict.
    agreement = torch.cosine_similarity(expected_cosines, mean_cosines, 0)
    belief = ramp(imbalance, *_BELIEVABLE_IMBALANCE) * ramp(agreement, *_BELIEVABLE_AGREEMENT)
    return torch.lerp(equal, shares, belief.clamp(max=0.97))


_OWN_WEIGHT = 0.15
# As fractions of a good fit. Rows with a fair one are never counted as others.
_POOR_FIT = 0.35
_FAIR_FIT = 0.6
_POOR_FIT_RATES = (0.06, 0.68)
"""How often rows of the named classes fit poorly, and how often the others do."""


def _rows_that_fit_no_name(rows: Tensor, names: Tensor) -> Tensor:
    """Return which rows to count as the catch-all class, [u]. Rows and names have unit length."""
    centroids = normalize(rows[_nearest_rows(rows, names).indices].mean(0))  # [c, d]
    vectors = normalize(names + centroids)
    smoothed = normalize(_OWN_WEIGHT * rows + neighbours_mean(rows, rows))  # [u, d]
    fits = (smoothed @ vectors.T).amax(1)  # [u]: the cosine with the nearest class
    good_fit = fits.quantile(1 - min(0.03, 0.005 * len(names)))
    poor_share = (fits < _POOR_FIT * good_fit).float().mean()
    max_share = (fits < _FAIR_FIT * good_fit).float().mean()
    other_share = ramp(poor_share, *_POOR_FIT_RATES).minimum(max_share).clamp(0.01, 0.9)
    ranks = fits.argsort().argsort()
    return ranks < other_share * len(rows)


def _nearest_rows(rows: Tensor, names: Tensor) -> torch.return_types.topk:
    """Return the cosines and the positions of the few rows nearest to each name, [few, c]."""
    n_nearest = max(3, len(rows) // (8 * max(20, len(names))))
    return (rows @ names.T).topk(n_nearest, dim=0)


_CONCENTRATIONS = (0.3, 2.0, 32.0)
"""How many labels per class the expected shares may be worth."""


def update_shares(expected: Tensor, counts: Tensor, name_confidence: float) -> Tensor:
    """Return the posterior mean of the shares, [c], given ``counts`` of random labels.

    The prior is a mixture of Dirichlet distributions about the ``expected`` shares. Informative
    names favour the concentrated ones, and counts that contradict them the diffuse ones.
    """
    concentrations = counts.new_tensor(_CONCENTRATIONS)  # [3]
    prior = concentrations[:, None] * len(counts) * expected.clamp(min=1e-6)  # [3, c]
    posterior = prior + counts
    log_evidence = _log_beta(posterior) - _log_beta(prior)  # [3]
    log_prior_weights = name_confidence**4 * concentrations.log()
    weights = (log_evidence + log_prior_weights).softmax(0).to(counts.dtype)
    return weights @ normalize(posterior, p=1)


def _log_beta(x: Tensor) -> Tensor:
    """Return the log of the multivariate beta function of each row."""
    return x.double().lgamma().sum(1) - x.double().sum(1).lgamma()


def sinkhorn_bias(shares: Tensor, logits: Tensor) -> Tensor:
    """Return the bias, [c], under which each class gets about its share of the rows, [n, c]."""
    probabilities = logits.double().softmax(1) + 1e-200
    class_factors = probabilities.new_ones(len(shares))
    for _ in range(20):
        row_factors = 1 / (probabilities @ class_factors)  # [n]
        class_factors = shares / (probabilities.T @ row_factors)  # [c]
        class_factors /= class_factors.mean()
    return class_factors.log().to(logits.dtype)


def ramp(value: Tensor, low: float, high: float) -> Tensor:
    """Return 0 up to ``low``, 1 from ``high``, and a straight line between."""
    return ((value - low) / (high - low)).clamp(0, 1)
