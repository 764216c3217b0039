"""A sequential test that few of some frozen predictions are wrong, and how to pass it soonest.

Rows are drawn one by one, each with a known chance q. If m of the rows that are left are wrong,
``wrong / q`` has mean m, so a wealth that is multiplied by ``1 + stake (m - wrong / q)`` is a
martingale. It reaches 20 with a probability of at most 5% (Ville's inequality), however often one
looks. It grows with m, so where it does reach 20, every larger m is ruled out too.

The model's *doubts*, its probabilities that it is wrong, choose the chances and the stakes. Poor
doubts make the test take longer, and never make it invalid. After Shekhar et al. 2023.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from modal_bemps.rows.containers import Positions

Floats: TypeAlias = NDArray[np.float64]

LEVEL = 0.05
LOG_WEALTH_TO_WIN = -math.log(LEVEL)

_MIN_DOUBT = 0.004
"""Added to every doubt: people differ even from a model that is sure."""
_MAX_DOUBT = 0.9
_PRIOR_ERRORS = 10
"""The model's own expectation counts for so many errors, against those that are found."""

# The choices that ``plan`` tries.
_OUTRIGHT_SHARES = np.array([0, 0.005, 0.01, 0.02, 0.035, 0.05, 0.08, 0.12, 0.2, 0.3, 0.5, 0.75])
_UNIFORM_SHARES = np.array([0.3, 0.45, 0.6, 0.75, 0.9])
_BOLDNESSES = np.array([0.4, 0.6, 0.75, 0.9])
_N_SIZES = 24
_N_BINS = 24


class Steps(NamedTuple):
    """The rows that have left the population, in order. One that was not drawn has no stake."""

    is_wrong: Floats
    """1 or 0 or, in a plan, the probability."""
    chances: Floats
    stakes: Floats

    def log_wealth(self, n_errors: float) -> Floats:
        """Return the log of the wealth at the start and after each step, against so many errors."""
        found_before = np.cumsum(self.is_wrong) - self.is_wrong
        factors = 1 + self.stakes * (n_errors - found_before - self.is_wrong / self.chances)
        return np.concatenate([[0], np.log(factors).cumsum()])

    def rule_out(self, n_errors: int) -> bool:
        """Tell whether the whole population has fewer errors than this, with 95% confidence."""
        return bool(self.log_wealth(n_errors).max() >= LOG_WEALTH_TO_WIN)


class Plan(NamedTuple):
    """The quickest way to pass the test, if the doubts are right."""

    n_outright: int
    """First so many of the most doubted rows are labelled, with no bet on them."""
    n_draws: int
    uniform_share: float = 1.0
    """This much of a draw's chances is spread evenly, and the rest by doubt."""
    boldness: float = 0.0
    """The stake, as a share of the largest one that can never lose all."""

    @property
    def n_labels(self) -> int:
        """How many labels it takes."""
        return self.n_outright + self.n_draws


class Draw(NamedTuple):
    """One drawn row, by its place among the doubts."""

    place: int
    chance: float
    stake: float


def corrected(doubts: Floats, seen_doubts: Floats, n_found: float) -> Floats:
    """Return the doubts, scaled by how many errors were found in rows with ``seen_doubts``."""
    n_expected = (seen_doubts + _MIN_DOUBT).sum()
    scale = (n_found + _PRIOR_ERRORS) / (n_expected + _PRIOR_ERRORS)
    return np.minimum(scale * (doubts + _MIN_DOUBT), _MAX_DOUBT)


def plan(
    doubts: Floats, budget: int, log_wealth: float = 0, total_stake: float = 0, n_rows: int = 0
) -> Plan:
    """Return how to show soonest that at most ``budget`` errors are left among these rows.

    ``log_wealth`` and ``total_stake`` are those of earlier draws. With ``n_rows``, the doubts are a
    sample of so many rows.
    """
    n_rows = n_rows or len(doubts)
    best = Plan(max(0, min(n_rows, n_rows - budget)), 0)  # So few are left that all may be wrong.
    if budget < 0 or not best.n_outright or not len(doubts):
        return best
    descending = np.sort(doubts)[::-1]
    rows_per_doubt = n_rows / len(doubts)
    for n_cut in np.unique((_OUTRIGHT_SHARES * len(doubts)).astype(int)):
        n_outright = round(n_cut * rows_per_doubt)
        if n_outright >= best.n_labels:
            break
        counts, means = _binned(descending[n_cut:])
        n_removed = descending[:n_cut].sum() * rows_per_doubt
        won = log_wealth + total_stake * n_removed
        found = _quickest_draws(counts * rows_per_doubt, means, budget, won, total_stake)
        if found and n_outright + found.n_draws < best.n_labels:
            best = found._replace(n_outright=n_outright)
    return best


def draw(doubts: Floats, plan: Plan, size: int, rng: np.random.Generator) -> list[Draw]:
    """Draw rows without replacement, each with its chance and the stake on it."""
    left: Positions = np.arange(len(doubts))
    draws = []
    for _ in range(min(size, len(doubts))):
        by_doubt = doubts[left] / doubts[left].sum()
        chances = plan.uniform_share / len(left) + (1 - plan.uniform_share) * by_doubt
        at = rng.choice(len(left), p=chances)
        draws.append(Draw(int(left[at]), float(chances[at]), plan.boldness * float(chances.min())))
        left = np.delete(left, at)
    return draws


def _binned(descending: Floats) -> tuple[Floats, Floats]:
    """Return the sizes and the means of groups of like doubts, with smaller groups at the top."""
    starts = np.unique(
        (np.linspace(0, 1, _N_BINS, endpoint=False) ** 2 * len(descending)).astype(int)
    )
    counts = np.diff([*starts, len(descending)]).astype(float)
    return counts, np.add.reduceat(descending, starts) / counts


def _quickest_draws(
    counts: Floats, doubts: Floats, budget: int, log_wealth: float, total_stake: float
) -> Plan | None:
    """Return the fewest draws that are expected to win, from groups of rows, if any number does.

    Axes: sizes, uniform shares, boldnesses and groups. Every draw is taken to be like the middle
    one. Drawn errors are corrected, which helps both these draws and the earlier ones.
    """
    n_rows = counts.sum()
    sizes = np.geomspace(1, 0.9 * n_rows + 1, _N_SIZES)[:, None, None, None]
    uniform = _UNIFORM_SHARES[:, None, None]
    boldness = _BOLDNESSES[:, None]

    def errors_in(left: Floats) -> Floats:
        return (left * doubts).sum(-1, keepdims=True)

    def chances_among(left: Floats) -> Floats:
        by_doubt = doubts / errors_in(left)
        return uniform / left.sum(-1, keepdims=True) + (1 - uniform) * by_doubt

    halfway = counts * np.exp(-sizes / 2 * chances_among(counts))
    chances = chances_among(halfway)
    at_end = counts * np.exp(-sizes * chances)
    # The hypothesis: one error more than the budget will be left at the end.
    hypothesis = budget + 1 + errors_in(halfway) - errors_in(at_end)
    stakes = boldness * chances.min(-1, keepdims=True)
    if_right = np.log1p(stakes * hypothesis)
    if_wrong = np.log1p(stakes * (hypothesis - 1 / chances))
    growth = (halfway * chances * (if_right + doubts * (if_wrong - if_right))).sum(-1)
    n_removed = (errors_in(counts) - errors_in(at_end))[..., 0]
    final = log_wealth + total_stake * n_removed + sizes[..., 0] * growth

    most = np.maximum.accumulate(final.max((1, 2)))  # [sizes]
    if most[-1] < LOG_WEALTH_TO_WIN:
        return None
    n_draws = np.interp(LOG_WEALTH_TO_WIN, most, sizes.ravel())
    by_choice = final[np.argmax(most >= LOG_WEALTH_TO_WIN)]
    share, bold = np.unravel_index(by_choice.argmax(), by_choice.shape)
    return Plan(0, math.ceil(n_draws), float(_UNIFORM_SHARES[share]), float(_BOLDNESSES[bold]))
