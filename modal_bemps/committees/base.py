"""What all our committees share: labels, splits, and a fit that is all or nothing."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.parallel import delayed
from sklearn.utils.validation import check_is_fitted

from modal_bemps.committees import VALIDATIONS, splits
from modal_bemps.inputs.arguments import check_choice, check_count
from modal_bemps.inputs.keys import Keys, content_keys
from modal_bemps.inputs.labels import (
    Labels,
    check_labels,
    encode,
    join_labels,
    warn_if_blank,
    warn_if_misaligned,
)
from modal_bemps.inputs.rows import Rows, check_rows, count, join, take
from modal_bemps.inputs.weights import ClassWeight, Weights, check_sample_weight, class_weights
from modal_bemps.runtime.parallel import streaming
from modal_bemps.runtime.progress import progress
from modal_bemps.runtime.seeds import Seed, draw_seed, peek_seed

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Lesson:
    """The labelled rows, followed by any fixed validation rows, and each member's share."""

    X: Rows
    y: splits.Codes
    """Positions in ``classes_``: one per row, or one per word."""
    weights: Weights | None
    """One for each of ``y``, or None if all are equal."""
    splits: list[splits.Split]
    """Positions in ``y``."""
    seeds: list[int]


class BaseCommittee(ClassifierMixin, BaseEstimator, ABC):
    """A classifier whose members vote. Subclasses say how members are trained and asked."""

    n_members: int
    validation: str
    validation_data: tuple[Rows, Any] | None
    classes: Any
    class_weight: ClassWeight
    n_dropout: int
    random_state: Seed
    n_jobs: int | None
    _replaces_members = True

    def fit(self, X: Rows, y: Any, sample_weight: Any = None) -> Self:
        """Train every member from scratch. If that fails, the committee stays as it was.

        Labels of one class are accepted, and give a committee that always predicts that class.
        ``sample_weight`` has a weight per row, which ``class_weight`` multiplies.
        """
        warn_if_misaligned(X, y)
        draft = copy.copy(self)
        draft._fit(X, y, sample_weight)
        self.__dict__ = draft.__dict__
        return self

    def vote_proba(self, X: Rows) -> Floats:
        """Return each member's probabilities, of shape (rows, members, classes)."""
        check_is_fitted(self, "members_")
        X = self._check_rows(X)
        if self.members_:
            return self._vote(X)
        votes = np.zeros((self._n_labels(X), self._n_votes, len(self.classes_)))
        votes[..., self._seen] = 1
        return votes

    def predict_proba(self, X: Rows) -> NDArray[np.float64]:
        """Return the mean vote, with a column for each of ``classes_``."""
        return self._mean(self.vote_proba(X))

    def predict(self, X: Rows) -> Labels:
        """Return the class with the largest mean vote."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    @abstractmethod
    def _fit_members(self, lesson: Lesson) -> list[Any]:
        """Return the trained members. There are at least two classes."""

    @abstractmethod
    def _vote(self, X: Rows) -> Floats:
        """Return the members' votes on checked rows."""

    @abstractmethod
    def _is_stochastic(self) -> bool:
        """Tell whether members that train on the same rows still differ, by their seeds."""

    def _prepare(self) -> None:
        """Check the subclass's parameters, and set what it derives from them."""

    def _check_rows(self, X: Rows, name: str = "X") -> Rows:
        X = check_rows(X, name)
        if not count(X):
            raise ValueError(f"{name} is empty: it has 0 samples, and at least 1 is required.")
        return X

    def _check_labels(self, X: Rows, y: Any, name: str = "y") -> Labels:
        """Return all labels of checked rows, end to end."""
        return check_labels(y, count(X), name)

    def _n_labels(self, X: Rows) -> int:
        return count(X)

    def _per_label(self, X: Rows, values: Weights) -> Weights:
        """Repeat each row's value for each of its labels."""
        return values

    def _keys(self, X: Rows) -> Keys:
        """Return a number per row that only its copies share."""
        return content_keys(X)

    @staticmethod
    def _mean(votes: Floats) -> NDArray[np.float64]:
        mean = votes.mean(1, dtype=np.float64)
        return mean / mean.sum(1, keepdims=True)

    def _fit(self, X: Rows, y: Any, sample_weight: Any) -> None:
        n_members = check_count("n_members", self.n_members)
        n_dropout = check_count("n_dropout", self.n_dropout, minimum=0)
        check_choice("validation", self.validation, VALIDATIONS)
        rng = np.random.default_rng(peek_seed(self.random_state))
        X = self._check_rows(X)
        y = self._check_labels(X, y)
        warn_if_blank(y, self.classes)
        shown = y
        X, y, weights = self._weighted(X, y, sample_weight)
        n_rows, n_labels = count(X), len(y)
        X, y = self._with_validation_data(X, y)
        declared = self.classes if self.classes is not None else np.concatenate([shown, y])
        self.classes_ = np.unique(check_labels(declared, name="classes"))
        codes = encode(y, self.classes_)
        if self.classes is not None and isinstance(self.class_weight, Mapping):
            encode(check_labels(list(self.class_weight)), self.classes_, "class_weight")
        self._seen = np.unique(codes[:n_labels])
        self._n_votes = n_members * max(1, n_dropout)
        self._mask_seeds = [
            [draw_seed(rng) if n_dropout else None for _ in range(max(1, n_dropout))]
            for _ in range(n_members)
        ]
        self._prepare()
        shares = [
            splits.Split(training, held[np.isin(codes[held], self._seen)])
            for training, held in self._splits(X, codes, n_rows, rng)
        ]
        seeds = [draw_seed(rng) for _ in shares]
        lesson = Lesson(X, codes, self._with_class_weight(weights, y, n_labels), shares, seeds)
        self.members_ = self._fit_members(lesson) if len(self._seen) > 1 else []

    def _weighted(self, X: Rows, y: Labels, sample_weight: Any) -> tuple[Rows, Labels, Weights]:
        """Return the rows whose weight is above 0, their labels, and a weight per label."""
        if sample_weight is None:
            return X, y, np.ones(len(y))
        of_rows = check_sample_weight(sample_weight, count(X))
        weights = self._per_label(X, of_rows)
        if not weights.any():
            raise ValueError("Every sample weight is zero, so there is nothing to learn from.")
        return take(X, np.flatnonzero(of_rows)), y[weights > 0], weights[weights > 0]

    def _with_class_weight(self, weights: Weights, y: Labels, n_labels: int) -> Weights | None:
        """Return a weight for each of ``y``, which may go on with validation labels."""
        weights = np.pad(weights, (0, len(y) - n_labels), constant_values=1)
        if self.class_weight is not None:
            weights = weights * class_weights(self.class_weight, y)
        return None if (weights == 1).all() else weights

    def _with_validation_data(self, X: Rows, y: Labels) -> tuple[Rows, Labels]:
        data = self.validation_data
        if self.validation != "fixed":
            if data is not None:
                raise ValueError(
                    "validation_data is read only when validation='fixed', "
                    f"but validation={self.validation!r}."
                )
            return X, y
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise ValueError("validation='fixed' needs validation_data=(X, y).")
        rows = self._check_rows(data[0], "validation_data's X")
        labels = self._check_labels(rows, data[1], "validation_data's y")
        return join(X, rows), join_labels(y, labels)

    def _splits(
        self, X: Rows, y: splits.Codes, n_rows: int, rng: np.random.Generator
    ) -> list[splits.Split]:
        members = range(self.n_members)
        if self.validation == "dynamic":
            return [splits.dynamic_split(y, rng) for _ in members]
        if self.validation == "constant":
            # Even unseeded, a row must keep its side from one fit to the next.
            seed = peek_seed(0 if self.random_state is None else self.random_state)
            shared = splits.constant_split(y, self._keys(X), seed)
        else:
            shared = splits.Split(np.arange(n_rows), np.arange(n_rows, len(y)))
        if self.n_members == 1 or self._is_stochastic():
            return [shared for _ in members]
        return [splits.resampled(shared, y, rng) for _ in members]

    def _in_parallel(self, train: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> list[Any]:
        run = streaming(self.n_jobs, "generator")
        members = []
        with progress("Training", len(jobs), "member") as bar:
            for member in run(delayed(train)(*job) for job in jobs):
                members.append(member)
                bar.update()
        return members
