"""How good predictions are, judged on weighted check rows."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv

MIN_CHECKS = 10
"""A class with fewer check rows is too rare to judge."""

_Z = 1.959964


class SampleWeights(NamedTuple):
    """How check rows stand for the rows that a figure describes."""

    values: NDArray[np.float64]
    """One per check row. They sum to 1."""
    unknown: float = 0.0
    """The share of those rows that no check row stands for."""
    n_described: float = math.inf
    """Few rows have luck of their own, which widens the interval."""

    @property
    def n_effective(self) -> float:
        """As many equal rows would say as much (Kish's formula)."""
        return 1 / float(self.values @ self.values + 1 / self.n_described)


class Interval(NamedTuple):
    """An estimate, with its 95% interval."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class ClassScore:
    """Of the check rows: how many have a class, are predicted to have it, and both."""

    n_true: int
    n_predicted: int
    n_hits: int
    unit: str = "check rows"
    """What is counted, which for spans is "entities"."""

    @property
    def is_too_rare(self) -> bool:
        """Whether the check rows say too little about it."""
        return self.n_true < MIN_CHECKS

    @property
    def precision(self) -> float | None:
        """The share of its predictions that are right, unless it is too rare to judge."""
        return None if self.is_too_rare or not self.n_predicted else self.n_hits / self.n_predicted

    @property
    def recall(self) -> float | None:
        """The share of its rows that are found, unless it is too rare to judge."""
        return None if self.is_too_rare else self.n_hits / self.n_true


def accuracy(hits: ArrayLike, weights: SampleWeights) -> Interval:
    """Return the weighted share of hits."""
    return _share(float(weights.values @ np.asarray(hits)), weights.n_effective, weights.unknown)


def micro_f1(
    truth: Sequence[Sequence[Hashable]],
    predicted: Sequence[Sequence[Hashable]],
    weights: SampleWeights,
) -> Interval:
    """Return the F1 over all rows' labels, as a share of so many labels as its variance implies."""
    pairs = zip(truth, predicted, strict=True)
    hits, sizes = np.array([(len({*a} & {*b}), (len(a) + len(b)) / 2) for a, b in pairs]).T
    mean_size = max(float(weights.values @ sizes), 1e-9)
    f1 = float(weights.values @ hits) / mean_size
    variance = float(weights.values @ (hits - f1 * sizes) ** 2) / mean_size**2
    labels_per_row = min(mean_size, f1 * (1 - f1) / variance) if variance > 1e-12 else mean_size
    return _share(f1, weights.n_effective * labels_per_row, weights.unknown)


def rmse(truth: Sequence[float], predicted: Sequence[float], weights: SampleWeights) -> Interval:
    """Return the root of the mean squared error. Unknown rows may be off by the labels' range."""
    errors = np.square(np.subtract(truth, predicted))
    mean = float(weights.values @ errors)
    # Few rows seldom show the largest errors, so allow for heavier tails than a normal's 2.
    variance = max(4.0, float(weights.values @ (errors / (mean or 1) - 1) ** 2))
    factor = math.exp(_Z * math.sqrt(variance / weights.n_effective))
    known, worst = 1 - weights.unknown, weights.unknown * float(np.ptp([*truth, *predicted])) ** 2
    squares = mean, known * mean / factor, max(mean * factor, known * mean * factor + worst)
    return Interval(*map(math.sqrt, squares))


def class_scores(
    classes: Sequence[str], truth: Sequence[list[str]], predicted: Sequence[list[str]]
) -> dict[str, ClassScore]:
    """Return each class's counts."""
    both = [{*a} & {*b} for a, b in zip(truth, predicted, strict=True)]
    real, found, hits = (Counter(chain.from_iterable(rows)) for rows in (truth, predicted, both))
    return {name: ClassScore(real[name], found[name], hits[name]) for name in classes}


def kappa(first: Sequence[str], second: Sequence[str]) -> float | None:
    """Return Cohen's kappa, or None where everybody always gave one and the same label."""
    if len({*first, *second}) < 2:
        return None
    from sklearn.metrics import cohen_kappa_score  # Slow to import.

    return float(cohen_kappa_score(first, second))


def _share(share: float, n: float, unknown: float) -> Interval:
    """Return Clopper and Pearson's interval, in which unknown rows are all wrong or all right."""
    share = min(share, 1.0)  # The weights' sum may be off by a rounding.
    hits, misses = share * n, (1 - share) * n
    low = float(betaincinv(hits, misses + 1, 0.025)) if hits > 1e-6 else 0.0
    high = float(betaincinv(hits + 1, misses, 0.975)) if misses > 1e-6 else 1.0
    margin = 0.5 / (n + 1)  # No sample shows that every row is right, or every row wrong.
    estimate, known = min(max(share, margin), 1 - margin), 1 - unknown
    return Interval(known * estimate + unknown / 2, known * low, known * high + unknown)
