"""Each class's share of the rows, or a number's mean, by prediction-powered inference.

Labelled rows count as they are. For the open rows, the model's mean output is corrected by its
mean error on the check rows (Angelopoulos et al. 2023). A poor model widens the interval, and
doesn't bias it.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from modal_bemps.campaign.checks import CheckSample, Guess
from modal_bemps.campaign.columns import contents, model_rows
from modal_bemps.campaign.new_classes import earlier_labels
from modal_bemps.campaign.rows import original_table
from modal_bemps.campaign.snapshot import Snapshot
from modal_bemps.campaign.store import Store, open_store
from modal_bemps.labels.base import LabelKind, Outputs
from modal_bemps.labels.estimates import MIN_CHECKS, Interval, SampleWeights
from modal_bemps.rows.containers import count
from modal_bemps.tables.columns import find_column, listed_columns
from modal_bemps.tables.groups import groups_of

SKIPPED = "(skipped)"
MEAN = "(mean)"
"""What stands in the column ``class`` for the skipped rows, and for a number's mean."""

_MAX_GROUPS = 500
_MAX_PREDICTED = 5000
_MAX_PREDICTED_IN_GROUPS = 50_000


class Shares(NamedTuple):
    """The shares, and what they rest on."""

    table: pd.DataFrame
    """The ``by`` column if any, and class, share, low and high."""
    by: str | None
    n_checks: int
    n_to_halve: int
    """How many more check rows would make the intervals half as wide."""
    thin_groups: list[str]
    """The groups with too few check rows. Their intervals allow any label on the open rows."""
    is_mean: bool


def estimate_shares(folder: Path, by: str | None, device: str) -> Shares:
    """Fit the model, and estimate the shares in the whole file or in each group of its rows."""
    with open_store(folder) as store:
        settings = store.settings()
        if settings.label_kind.has_offsets:
            raise ValueError("Shares are of whole rows' classes, and these rows have spans.")
        earlier = earlier_labels(store)
        if earlier:
            raise ValueError(f"The shares would be wrong. {earlier.advice}")
        by, groups = _groups(store, by)
        snapshot = Snapshot.read(store)
        checks = CheckSample(store)
        limit = _MAX_PREDICTED_IN_GROUPS if by else _MAX_PREDICTED
        drawn = store.rows_at(snapshot.order[checks.is_open[snapshot.order]][:limit])
        sample = [row for row in drawn if settings.can_read(row.text)]
        inputs = model_rows(store, sample)
        sample_contents = contents(store, sample)
        chosen = _chosen_after_checks(store, checks)
        chosen_inputs = model_rows(store, store.rows_at(chosen))

    snapshot.training.check_can_predict()
    model = snapshot.training.fit(device)
    outputs = snapshot.unbiased_outputs(model, device)
    copies = set(snapshot.copies())
    if count(inputs):
        positions = [row.position for row in sample]
        outputs.update(zip(positions, snapshot.training.outputs(model, inputs), strict=True))
        labelled = set(snapshot.training.contents)
        copies.update(at for at, c in zip(positions, sample_contents, strict=True) if c in labelled)

    others = snapshot.training.without(chosen)
    if chosen and others.can_predict:
        refit = model if others.positions == snapshot.training.positions else others.fit(device)
        outputs.update(zip(chosen, others.outputs(refit, chosen_inputs), strict=True))

    classes = list(snapshot.labelled.classes)
    estimator = _Estimator(settings.label_kind, classes, checks, outputs, copies, chosen)
    return estimator.shares(by, groups, [row.position for row in sample])


def _chosen_after_checks(store: Store, checks: CheckSample) -> dict[int, float]:
    """Return the rows that people chose, each with the share of check rows drawn before that."""
    settings = store.settings()
    drawn_at = np.sort([offer.log_version for offer in store.offers(checks.of_open_rows)])
    if not len(drawn_at):
        return {}
    entries = store.first_entries_of_chosen()
    later = [at for at, number in entries.items() if number > drawn_at[0] and at in checks.answers]
    return {
        row.position: float(np.searchsorted(drawn_at, entries[row.position]) / len(drawn_at))
        for row in store.rows_at(later)
        if settings.can_read(row.text)
    }


def _groups(store: Store, by: str | None) -> tuple[str | None, pd.Series]:
    """Return the campaign's spelling of the column, and each row's group."""
    settings = store.settings()
    if by is None:
        return None, pd.Series("", range(settings.n_rows))
    table = original_table(store, settings)
    column = find_column(table, by)
    if column is None:
        raise ValueError(f"There is no column {by!r} to group by, only {listed_columns(table)}.")
    groups = groups_of(table[column])
    if groups.nunique() > _MAX_GROUPS:
        raise ValueError(
            f"The column {column!r} has {groups.nunique():,} values, and there may be "
            f"{_MAX_GROUPS} groups. Choose a column of categories or dates."
        )
    return column, groups


@dataclass(frozen=True)
class _Estimator:
    """The labels and the model's outputs. With classes, a last output stands for a skip."""

    kind: LabelKind
    classes: list[str]
    checks: CheckSample
    outputs: dict[int, Outputs]
    """By position, each made without that row's label."""
    copies: set[int]
    chosen: dict[int, float]
    """As from ``_chosen_after_checks``."""

    def shares(self, by: str | None, groups: pd.Series, sampled: list[int]) -> Shares:
        has_skips = None in self.checks.answers.values()
        names = [*self.classes, *[SKIPPED] * has_skips] if self.classes else [MEAN]
        checked = [at for at in self.checks.of_open_rows if at in self.outputs and self._counts(at)]
        lines: list[tuple[Any, ...]] = []
        thin_groups = []
        for group, positions in groups.groupby(groups).indices.items():
            is_member = np.zeros(len(groups), bool)
            is_member[positions] = True
            own_checks = [at for at in checked if is_member[at]]
            own_sample = [at for at in sampled if is_member[at]]
            if len(own_checks) < MIN_CHECKS and self.checks.is_open[positions].any():
                thin_groups.append(str(group))
            interval = self._of_group(is_member, own_checks, own_sample)
            lines += [(group, name, *interval[:, at]) for at, name in enumerate(names)]

        table = pd.DataFrame(lines, columns=["group", "class", "share", "low", "high"])
        keys = table.pop("group")
        if by is not None:
            table.insert(0, f"{by}_original" if by in table else by, keys)
        n_open = int(self.checks.is_open.sum())
        return Shares(
            table,
            by,
            len(checked),
            _n_to_halve(len(checked), n_open),
            thin_groups,
            not self.classes,
        )

    def _of_group(
        self, is_member: NDArray[np.bool_], checked: list[int], sampled: list[int]
    ) -> Outputs:
        """Return the estimates, the low ends and the high ends, [3, outputs]."""
        answered = [at for at in self.checks.answers if is_member[at] and self._counts(at)]
        total = self._labels(answered).sum(0)
        n_open = int((is_member & self.checks.is_open).sum())
        of_open = self._of_open_rows(is_member, checked, sampled, n_open) if n_open else 0
        with np.errstate(invalid="ignore"):  # Every row of a group of numbers may be skipped.
            return (np.tile(total, (3, 1)) + n_open * of_open) / np.float64(len(answered) + n_open)

    def _of_open_rows(
        self, is_member: NDArray[np.bool_], checked: list[int], sampled: list[int], n_open: int
    ) -> Outputs:
        predicted = self._outputs(sampled or checked or list(self.outputs))
        if len(checked) < MIN_CHECKS:
            low, high = (0, 1) if self.classes else (np.nan, np.nan)
            return np.stack(np.broadcast_arrays(predicted.mean(0), low, high))

        guesses = {at: self._guess(at) for at in [*sampled, *checked]}
        weights = self.checks.weights(
            checked, guesses, len(is_member), of_open=True, among=is_member
        )
        residuals = self._labels(checked) - self._outputs(checked)
        found = np.array(mean_interval(predicted, residuals, weights, n_open, bool(self.classes)))
        found += self._shift_by_chosen_rows(is_member, weights.values @ residuals) / n_open
        if not self.classes:  # No check row bounds a number on rows that none stands for.
            return found if weights.unknown < 0.01 else found * [[1], [np.nan], [np.nan]]
        estimate, low, high = found.clip(0, 1)
        if not self.kind.is_multi_label:
            estimate = estimate / estimate.sum()
        known = 1 - weights.unknown
        return np.stack([estimate, known * low, known * high + weights.unknown])

    def _shift_by_chosen_rows(self, is_member: NDArray[np.bool_], mean_residual: Outputs) -> Any:
        """Return how the open rows' total residual changed as people took rows of their choice.

        The check rows stood for those rows too, whose labels now count as they are.
        """
        chosen = [at for at in self.chosen if is_member[at] and at in self.outputs]
        chosen = list(filter(self._counts, chosen))
        if not chosen:
            return 0
        residuals = self._labels(chosen) - self._outputs(chosen)
        return np.array([self.chosen[at] for at in chosen]) @ (mean_residual - residuals)

    def _counts(self, position: int) -> bool:
        """Tell whether an answered row counts. A mean is over the rows that have a number."""
        return bool(self.classes) or self.checks.answers[position] is not None

    def _labels(self, positions: list[int]) -> Outputs:
        labels = np.array([self.checks.answers[at] for at in positions], object)
        places, distinct = pd.factorize(labels)  # A skip's place is -1.
        vectors = [[*self.kind.vector(label, self.classes), 0] for label in distinct]
        skip = [0] * (len(self.classes) or 1) + [1]
        return np.array([*vectors, skip], float)[places]

    def _outputs(self, positions: list[int]) -> Outputs:
        return np.pad(np.array([self.outputs[at] for at in positions]), ((0, 0), (0, 1)))

    def _guess(self, position: int) -> Guess:
        confidence = self.outputs[position].max() if self.classes else 0
        return Guess("", float(confidence), position in self.copies)


def mean_interval(
    predicted: Outputs, residuals: Outputs, weights: SampleWeights, n_rows: int, are_shares: bool
) -> Interval:
    """Return the mean label of ``n_rows`` rows with its 95% interval, for each output.

    ``predicted`` are the model's outputs at a sample of those rows. ``residuals`` are the check
    rows' labels less their outputs.
    """
    n = weights.n_effective
    correction = weights.values @ residuals
    variance = weights.values @ (residuals - correction) ** 2
    if are_shares:  # The check rows may have no error at a rare class, by luck.
        variance = variance + 1 / n
    unsampled = max(0, 1 / len(predicted) - 1 / n_rows)
    error = np.sqrt(variance * (1 / n + 1 / n_rows) + predicted.var(0) * unsampled)
    margin = stdtrit(max(n - 1, 1), 0.975) * error
    estimate = predicted.mean(0) + correction
    return Interval(estimate, estimate - margin, estimate + margin)


def _n_to_halve(n_checks: int, n_open: int) -> int:
    """Return how many more check rows halve an interval. Each is also one open row fewer."""
    if n_checks < MIN_CHECKS:
        return min(n_open, MIN_CHECKS - n_checks)
    # With x more, the width goes by (n_open - x) / (n_checks + x), under a square root.
    return math.ceil(3 * n_checks * n_open / (n_open + 4 * n_checks))
