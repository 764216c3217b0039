"""Check rows: a random sample, and the rows that it stands for.

All rows have one fixed random order, and a share of every batch is the next open rows in it. Those
stand for the open rows. With the rows that had a label when their turn came, they stand for the
whole file. Neither says anything of rows that were appended after they were drawn.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Offer, Store
from modal_bemps.labels.estimates import SampleWeights
from modal_bemps.rows.containers import Positions

N_SAMPLED = 1000
"""So many of the first rows in the random order are predicted in every round."""
MAX_CHECKED = 5000
"""The most check rows that are predicted."""
ENOUGH = 50
"""Check rows for an interval of 10 to 15 points either way."""

_ROWS_PER_LEVEL = 6
_MAX_LEVELS = 6
"""Check rows are grouped into levels of confidence."""
_SURE = 0.97
"""Above this, confidences differ by the fold's model and not by the row."""
_NEARLY_NONE = 0.05
"""With so small a share open, all labelled rows together stand for the file."""
_MOST_HELD_BACK = 0.25
_MOST_CHOSEN = 0.1
"""Once people have chosen and labelled this share of the open rows, the rest are unlike before."""


class Guess(NamedTuple):
    """A prediction that was made without the row's own label."""

    label: str
    confidence: float
    has_copy: bool
    """Whether the model knew the label of another row with this text."""


class CheckSample:
    """A campaign's check rows at one moment."""

    def __init__(self, store: Store) -> None:
        self._settings = store.settings()
        self.answers = store.answers()
        self._keys = _random_keys(self._settings)
        self.is_open = np.ones(self._settings.n_rows, bool)
        self.is_open[list(self.answers)] = False
        drawn = store.offers_for("check")
        answered = [offer for offer in drawn if offer.position in self.answers]
        self._ends, reaches = self._cohorts(answered)
        self._is_reached = self._keys <= np.repeat(reaches, np.diff([0, *self._ends]))
        self.of_open_rows = self._still_standing(store, answered)
        """The answered rows that stand for the open ones."""
        # Check rows that were left blank, or lost their class, are no random loss.
        reopened = store.reopened()
        lost = {offer.position for offer in drawn}.intersection(reopened)
        lost.update(store.checks_left_blank())
        self._n_lost = len(lost)
        self._passed = [*lost, *reopened]
        # Draws passed over rows that had a label then. Once open, they are drawn first.
        self._n_behind = int(self._is_reached[list(set(reopened) - lost)].sum())
        self._n_reopened = len(reopened) if self._n_behind else 0
        self._is_census = self.is_open.mean() <= _NEARLY_NONE

    @property
    def order(self) -> Positions:
        """All positions, in the random order."""
        return np.argsort(self._keys)

    @property
    def of_file(self) -> list[int]:
        """The answered rows that stand for the whole file, in the random order."""
        reached = np.flatnonzero((self._is_reached | self._is_census) & ~self.is_open)
        return reached[np.argsort(self._keys[reached])[:MAX_CHECKED]].tolist()

    def uniform_sample(self) -> list[int]:
        """Return rows that are a uniform sample of today's whole file, in the random order.

        All are answered, but for any that were drawn and then left blank or opened again.
        """
        order = self.order
        if self._is_census:
            return order[:MAX_CHECKED].tolist()
        is_in = self._is_reached[order] & (~self.is_open[order] | np.isin(order, self._passed))
        is_reached_everywhere = np.logical_and.accumulate(self._is_reached[order])
        return order[is_in & is_reached_everywhere][:MAX_CHECKED].tolist()

    @property
    def n_needed(self) -> int:
        """How many more check rows it takes to judge the open rows."""
        n_open = int(self.is_open.sum())
        if not n_open:
            return 0
        cohorts = _cohort_of(self.of_open_rows, self._ends)
        n_checked = np.bincount(cohorts, minlength=len(self._ends))
        shares = _cohort_sizes(self.is_open, self._ends) / n_open
        n_effective = 1 / (shares**2 / n_checked.clip(min=0.5)).sum()
        n_lacking = ENOUGH - math.floor(n_effective + 1e-6)
        return min(n_open, max(n_lacking, self._n_behind + self._n_lost))

    def to_hold_out(self, n_more: int) -> list[int]:
        """Return the labelled rows that are check rows, or will be once so many more are drawn."""
        order = self.order
        n_open_before = np.cumsum(self.is_open[order])
        soon = order[n_open_before < n_more][:N_SAMPLED].tolist()
        return [at for at in dict.fromkeys([*self.of_file, *soon]) if self.answers.get(at)]

    def to_hold_back(self, n_labels: int) -> list[int]:
        """Return the rows that a model which is fitted only once goes without."""
        drawn = [at for at in self.of_open_rows if self.answers[at]]
        already_held = set(drawn)
        others = [at for at in self.to_hold_out(0) if at not in already_held]
        n_others = max(0, int(_MOST_HELD_BACK * n_labels) - len(drawn))
        return drawn + others[:n_others]

    def weights(
        self,
        checked: list[int],
        guesses: Mapping[int, Guess],
        n_rows: int,
        *,
        of_open: bool,
        among: NDArray[np.bool_] | bool = True,
    ) -> SampleWeights:
        """Weigh check rows to stand for the open rows or the file, given a round's ``guesses``.

        A cohort is a stretch of the file that the draws have reached equally far. A check row
        stands for rows of its own cohort that, like it, have a labelled copy or none.
        Picks take the hard rows away, so among open rows it also takes a like confidence.
        ``among`` marks a group of rows, if only that is to be described.
        """
        is_described = among & (self.is_open if of_open else np.ones_like(self.is_open))
        is_census = self._is_census and not of_open
        # The round knew no row after its own last.
        cohort_ends = self._ends[-1:] if is_census else self._ends
        ends = np.unique([*cohort_ends, n_rows])
        shares = _cohort_sizes(is_described, ends) / is_described.sum()
        sampled = [at for at in guesses if is_described[at]][:N_SAMPLED]
        checks = _Rows.of(checked, guesses, ends)
        others = _Rows.of(sampled, guesses, ends)
        weights = np.zeros(len(checked))
        for cohort, share in enumerate(shares):
            # So few rows may be left that none was sampled.
            described = others if (others.cohorts == cohort).any() else checks
            n_described = (described.cohorts == cohort).sum()
            for has_copy in (False, True):
                own = checks.where(cohort, has_copy)
                if own.any():
                    alike = described.confidences[described.where(cohort, has_copy)]
                    counts = _matched(checks.confidences[own], alike, by_level=of_open)
                    weights[own] = share * counts / n_described
        if is_census:
            known = weights.sum() * (1 - self.is_open[:n_rows].mean())
        else:
            known = weights.sum() * len(checked) / (len(checked) + self._n_lost)
            known *= max(0, 1 - self._n_reopened / is_described.sum())
        values = weights / weights.sum() if weights.any() else weights + 1 / len(checked)
        return SampleWeights(values, max(0.0, round(1 - float(known), 9)))

    def _still_standing(self, store: Store, drawn: list[Offer]) -> list[int]:
        """Drop the rows that were drawn before people chose and labelled many others."""
        if not drawn:
            return []
        chosen = store.chosen_since(min(offer.log_version for offer in drawn))
        numbers, positions = np.array(chosen, int).reshape(-1, 2).T
        file_sizes = {offer.n_rows for offer in drawn}
        among = {n_rows: numbers[positions < n_rows] for n_rows in file_sizes}
        n_were_open = self.is_open.sum() + len(drawn) / (self._settings.check_share or 1)

        def stands(offer: Offer) -> bool:
            known = among[offer.n_rows]
            n_chosen = len(known) - np.searchsorted(known, offer.log_version, side="right")
            return bool(n_chosen <= _MOST_CHOSEN * (n_were_open + n_chosen))

        return [offer.position for offer in drawn if stands(offer)]

    def _cohorts(self, drawn: list[Offer]) -> tuple[list[int], list[float]]:
        """Split the file where the draws reach less far: return each part's end, and its reach."""
        reaches = {self._settings.n_rows: -1.0}
        for offer in drawn:
            reaches[offer.n_rows] = max(reaches.get(offer.n_rows, -1.0), self._keys[offer.position])
        ends: list[int] = []
        for end in sorted(reaches, reverse=True):
            if not ends or reaches[end] > reaches[ends[0]]:
                ends.insert(0, end)
        return ends, [reaches[end] for end in ends]


def random_order(settings: Settings) -> Positions:
    """Return all positions. Appended rows fall anywhere, and the others keep their order."""
    return np.argsort(_random_keys(settings))


def check_turns(settings: Settings, first: int, size: int) -> list[bool]:
    """Tell which of ``size`` offers are check rows, when ``first`` offers have gone before.

    With a share of one in five, each five offers have one, at a random place among them.
    """
    share = settings.check_share
    if not settings.mixes_in_checks:
        return [False] * size
    numbers = range(int(first * share), int((first + size) * share) + 1)
    draws = (np.random.default_rng([settings.random_state, number]).random() for number in numbers)
    turns = {int((number + draw) / share) for number, draw in zip(numbers, draws, strict=True)}
    return [turn in turns for turn in range(first, first + size)]


class _Rows(NamedTuple):
    cohorts: Positions
    has_copy: NDArray[np.bool_]
    confidences: NDArray[np.float64]

    @classmethod
    def of(cls, positions: list[int], guesses: Mapping[int, Guess], ends: Positions) -> "_Rows":
        has_copy = np.array([guesses[at].has_copy for at in positions], bool)
        confidences = np.array([guesses[at].confidence for at in positions])
        return cls(_cohort_of(positions, ends), has_copy, confidences)

    def where(self, cohort: int, has_copy: bool) -> NDArray[np.bool_]:
        return (self.cohorts == cohort) & (self.has_copy == has_copy)


def _matched(
    checks: NDArray[np.float64], others: NDArray[np.float64], *, by_level: bool
) -> NDArray[np.float64]:
    """Return how many of the others each check row stands for, given both sets of confidences."""
    checks = checks.clip(max=_SURE)
    n_levels = min(_MAX_LEVELS, len(checks) // _ROWS_PER_LEVEL) if by_level else 1
    ascending = np.sort(checks)
    tops = ascending[[len(checks) * level // n_levels - 1 for level in range(1, n_levels)]]
    # Ties must not leave the highest level with too few rows.
    highest_level = ascending[-_ROWS_PER_LEVEL:]
    tops = np.unique(tops[tops < highest_level[0]])
    levels = np.searchsorted(tops, checks)
    n_others = np.bincount(np.searchsorted(tops, others), minlength=len(tops) + 1)
    return (n_others / np.bincount(levels))[levels]


def _random_keys(settings: Settings) -> NDArray[np.float64]:
    """Return a number from 0 to 1 for each row, by which the random order sorts them."""
    rng = np.random.default_rng(settings.random_state)
    n_first = settings.n_first_rows
    keys = np.empty(settings.n_rows)
    keys[rng.permutation(n_first)] = (np.arange(n_first) + 0.5) / n_first
    keys[n_first:] = rng.random(settings.n_rows - n_first)
    return keys


def _cohort_of(positions: list[int], ends: list[int] | Positions) -> Positions:
    return np.searchsorted(ends, positions, side="right")


def _cohort_sizes(is_counted: NDArray[np.bool_], ends: list[int] | Positions) -> Positions:
    return np.array([part.sum() for part in np.split(is_counted, ends[:-1])])
