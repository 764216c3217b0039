"""How good predictions are, judged on the check rows."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

MIN_CHECKS = 10
"""A class with fewer check rows is too rare to judge."""

_Z = 1.959964
_CONFIDENCE_ROWS = 60
"""The model's mean confidence counts as much as this many check rows."""
_RESAMPLES = 400


@dataclass(frozen=True)
class Accuracy:
    """A figure for the whole file, with its 95% interval, from ``n_rows`` rows."""

    estimate: float
    low: float
    high: float
    n_rows: int
    method: str
    """How the estimate was made, in words to show beside it."""
    metric: str = "accuracy"
    """Or "micro F1" for several labels, and "RMSE" for numbers."""


@dataclass(frozen=True)
class ClassScore:
    """Of the check rows: how many have a class, are predicted to have it, and both."""

    n_true: int
    n_predicted: int
    n_hits: int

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


def wilson(n_hits: int, n_rows: int) -> tuple[float, float]:
    """Return the 95% interval of a share."""
    centre, total = n_hits + _Z**2 / 2, n_rows + _Z**2
    half = _Z * math.sqrt(n_hits * (n_rows - n_hits) / n_rows + _Z**2 / 4)
    return max(0.0, (centre - half) / total), min(1.0, (centre + half) / total)


def accuracy(
    hits: Sequence[bool], confidences: Sequence[float], mean_confidence: float
) -> Accuracy:
    """Correct the mean confidence on a large sample by its error on the check rows.

    That is prediction-powered inference (Angelopoulos et al. 2023), with the correction shrunk
    while there are few check rows. The interval doesn't trust the model at all.
    """
    n = len(hits)
    low, high = wilson(sum(hits), n)
    estimate = mean_confidence + n / (n + _CONFIDENCE_ROWS) * (fmean(hits) - fmean(confidences))
    method = (
        f"The interval comes from {_checked(n)}. The estimate also uses the model's confidence on "
        "other rows."
    )
    return Accuracy(min(max(estimate, low), high), low, high, n, method)


def micro_f1(truth: Sequence[list[str]], predicted: Sequence[list[str]]) -> Accuracy:
    """Return the F1 over all rows' labels."""
    pairs = zip(truth, predicted, strict=True)
    counts = np.array([(len({*a} & {*b}), len(a) + len(b)) for a, b in pairs])
    found = _bootstrapped(counts, lambda sums: 2 * sums[..., 0] / sums[..., 1].clip(min=1))
    # Resampling can't show an error that no check row has, and Wilson's interval can.
    n_labels = max(1, round(counts[:, 1].sum() / 2))
    low, high = wilson(min(counts[:, 0].sum(), n_labels), n_labels)
    method = f"It comes from {_checked(len(truth))}."
    return Accuracy(
        found[0], min(low, found[1]), max(high, found[2]), len(truth), method, "micro F1"
    )


def rmse(truth: Sequence[float], predicted: Sequence[float]) -> Accuracy:
    """Return the root of the mean squared error."""
    errors = np.square(np.subtract(truth, predicted))[:, None]
    estimate, low, high = _bootstrapped(errors, lambda sums: np.sqrt(sums[..., 0] / len(errors)))
    # From few rows, resampling gives less than the interval that normal errors would have.
    factor = math.exp(_Z / math.sqrt(2 * len(errors)))
    method = f"It comes from {_checked(len(errors))}, whose labels have a standard deviation of "
    method += f"{np.std(truth):.3g}."
    low, high = min(low, estimate / factor), max(high, estimate * factor)
    return Accuracy(estimate, low, high, len(errors), method, "RMSE")


def class_scores(
    classes: Sequence[str], truth: Sequence[list[str]], predicted: Sequence[list[str]]
) -> dict[str, ClassScore]:
    """Return each class's counts."""
    both = [{*a} & {*b} for a, b in zip(truth, predicted, strict=True)]
    counts = [Counter(name for row in rows for name in row) for rows in (truth, predicted, both)]
    return {name: ClassScore(*(count[name] for count in counts)) for name in classes}


def kappa(first: Sequence[object], second: Sequence[object]) -> float | None:
    """Return Cohen's kappa, or None where everybody always gave one and the same label."""
    counts, other_counts = Counter(first), Counter(second)
    by_chance = sum(n * other_counts[label] for label, n in counts.items()) / len(first) ** 2
    observed = fmean(a == b for a, b in zip(first, second, strict=True))
    return (observed - by_chance) / (1 - by_chance) if by_chance < 1 else None


def _checked(n_rows: int) -> str:
    if n_rows == 1:
        return "1 check row, chosen at random and predicted without its own label"
    return f"{n_rows:,} check rows, chosen at random and predicted without their own labels"


def _bootstrapped(
    values: NDArray[np.number], of_sums: Callable[[NDArray], NDArray]
) -> tuple[float, float, float]:
    shares = np.full(len(values), 1 / len(values))
    counts = np.random.default_rng(0).multinomial(len(values), shares, _RESAMPLES)
    low, high = np.quantile(of_sums(counts @ values), [0.025, 0.975])
    return float(of_sums(values.sum(0))), float(low), float(high)
