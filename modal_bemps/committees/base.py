"""What all our committees share: labels, splits, and a fit that is all or nothing."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.parallel import delayed
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from modal_bemps.adapters.estimators import Floats, held_out_mask
from modal_bemps.adapters.protocol import ModelProtocol, overrides
from modal_bemps.committees import VALIDATIONS, splits
from modal_bemps.labels.arrays import (
    Labels,
    are_numbered,
    check_aligned,
    check_labels,
    check_not_blank,
    encode,
    numbers_match,
)
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.kinds import label_kind_for
from modal_bemps.labels.multi_label import MultiLabel, with_named_columns
from modal_bemps.labels.weights import ClassWeight, Weights, class_weights, without_zero_weights
from modal_bemps.networks.recipes import objective_for
from modal_bemps.rows.containers import Positions, Rows, count, join, not_empty
from modal_bemps.runtime.arguments import check_choice, check_count
from modal_bemps.runtime.devices import streaming, without_callers_modes
from modal_bemps.runtime.loops import progress
from modal_bemps.runtime.seeds import Seed, draw_seed, peek_seed
from modal_bemps.scoring.squared_error import out_of_bag_mean


@dataclass(frozen=True)
class TrainingSet:
    """The labelled rows, followed by any fixed validation rows, and each member's share."""

    X: Rows
    codes: NDArray[Any]
    """Each item's position among the classes, or its row of the 0/1 matrix."""
    weights: Weights | None
    """A weight per item, or None if all are 1."""
    splits: list[splits.Split]
    """Positions in ``codes``."""
    seeds: list[int]


class BaseCommittee(ClassifierMixin, BaseEstimator, ModelProtocol):
    """A classifier whose members vote. Subclasses say how members are trained and how they vote."""

    n_members: int
    validation: str
    validation_data: tuple[Rows, Any] | None
    classes: Any
    class_weight: ClassWeight
    n_dropout: int
    random_state: Seed
    n_jobs: int | None

    _label_kind: ClassLabel = ClassLabel()
    _seen: Positions
    """The positions in ``classes_`` of the classes that had an example."""
    _mask_seeds: list[list[int | None]]
    """A seed for each member's each vote, or None for one without dropout."""

    @without_callers_modes()
    def fit(self, X: Rows, y: Any, sample_weight: Any = None) -> Self:
        """Train every member from scratch. If that fails, the committee stays as it was.

        Labels of one class are accepted, and give a committee that always predicts that class.
        ``sample_weight`` has a weight per row, which ``class_weight`` multiplies.
        """
        check_aligned(X, y)
        check_aligned(X, sample_weight, "sample_weight")
        draft = copy.copy(self)
        y, draft.classes = with_named_columns(y, self.classes)
        draft._label_kind = label_kind_for(y, self._label_kind)
        if are_numbered(y, self.classes):
            draft.classes = np.arange(y.max() + 1) if numbers_match(y, self.classes) else None
        X, y = draft._check_labelled(X, y)
        draft._train(X, y, sample_weight)
        self.__dict__ = draft.__dict__ | {"classes": self.classes}
        return self

    @without_callers_modes()
    def vote_proba(self, X: Rows) -> Any:
        """Return each member's probabilities, of shape (rows, members, classes)."""
        check_is_fitted(self, "members_")
        X = not_empty(self.check_rows(X), "X")
        votes = self._votes(X)
        if isinstance(votes, Tensor):
            votes = votes.cpu().numpy()
        return self.label_kind.group(votes, X)

    def predict_proba(self, X: Rows) -> Any:
        """Return the mean vote, with a column for each of ``classes_``."""
        return self.label_kind.map(self.label_kind.mean_vote, self.vote_proba(X))

    def predict(self, X: Rows) -> Any:
        """Return the likeliest class, or each row's labels in the form that they were given in."""
        probabilities = self.predict_proba(X)
        decode = partial(self.label_kind.decode, classes=self.classes_)
        return self.label_kind.map(decode, probabilities)

    def score(self, X: Rows, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows that are predicted exactly."""
        return self.label_kind.accuracy(y, self.predict(X), sample_weight)

    def __sklearn_tags__(self) -> Tags:
        """A row may have several labels."""
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.label_kind.item == "row"
        return tags

    # The model protocol.

    @property
    def label_kind(self) -> ClassLabel:
        """The kind of label."""
        return self._label_kind

    @property
    def is_trained(self) -> bool:
        """Whether it has been fitted on labels of two classes."""
        return bool(getattr(self, "members_", None))

    @property
    def declared_classes(self) -> Any:
        """``classes``."""
        return self.classes

    def member_votes(self, rows: Rows) -> Any:
        """Return the votes, on the device that they were computed on."""
        if overrides(self, BaseCommittee.vote_proba):
            return self.label_kind.ungroup(self.vote_proba(rows))
        return self._votes(rows)

    def mean_vote(self, rows: Rows) -> Any:
        """Return a subclass's own ``predict_proba``. Ours is the votes' mean."""
        if overrides(self, BaseCommittee.predict_proba):
            return self.label_kind.ungroup(self.predict_proba(rows))
        return None

    # What a subclass provides.

    @abstractmethod
    def _prepare(self) -> None:
        """Check the subclass's parameters, and set what it derives from them."""

    @abstractmethod
    def _is_stochastic(self) -> bool:
        """Tell whether members that train on the same rows still differ, by their seeds."""

    @abstractmethod
    def _fit_members(self, data: TrainingSet) -> list[Any]:
        """Return the trained members. There are at least two classes."""

    @abstractmethod
    def _trained_votes(self, X: Rows) -> Floats | Tensor:
        """Return the trained members' votes on checked rows, [items, votes, classes]."""

    # Voting and fitting.

    @property
    def _n_votes(self) -> int:
        return sum(map(len, self._mask_seeds))

    def _votes(self, X: Rows) -> Floats | Tensor:
        """Return the votes on checked rows. With no members, they are for the labels seen."""
        if self.members_:
            return self._trained_votes(X)
        votes = np.zeros((self.label_kind.spans(X).total, self._n_votes, len(self.classes_)))
        votes[..., self._seen] = 1
        return votes

    def _check_labelled(self, X: Rows, y: Any, prefix: str = "") -> tuple[Rows, Labels]:
        X = not_empty(self.check_rows(X, f"{prefix}X"), f"{prefix}X")
        y = self.label_kind.check(y, count(X), f"{prefix}y", self.classes)
        self.label_kind.check_items(X, y, f"{prefix}y")
        if not self.label_kind.spans(X).total:
            raise ValueError(f"{prefix}y has no tag: every sentence is empty.")
        return X, y

    def _train(self, X: Rows, y: Labels, sample_weight: Any) -> None:
        """Fit on checked rows and labels, in place."""
        n_members = check_count("n_members", self.n_members)
        n_dropout = check_count("n_dropout", self.n_dropout, minimum=0)
        check_choice("validation", self.validation, VALIDATIONS)
        rng = np.random.default_rng(peek_seed(self.random_state))
        label_kind = self.label_kind
        check_not_blank(label_kind.flatten(y), self.classes)

        X_training, y_training, weights = without_zero_weights(X, y, sample_weight)
        X_all, y_all = self._with_validation_data(X_training, y_training)
        y_validation = y_all[len(y_training) :]
        # A class counts even if all its rows have weight 0.
        self.classes_ = label_kind.classes(label_kind.join(y, y_validation), self.classes)
        self._seen = label_kind.seen(label_kind.codes(y_all[: len(y_training)], self.classes_))
        self._mask_seeds = [_draw_mask_seeds(n_dropout, rng) for _ in range(n_members)]
        self._prepare()

        data = self._training_set(X_all, y_all, weights, rng)
        self.members_ = self._fit_members(data) if label_kind.is_learnable(y_training) else []
        if self.members_ and isinstance(label_kind, MultiLabel):
            self._label_kind = label_kind.tuned(*self._held_out_votes(data))

    def _training_set(
        self, X: Rows, y: Labels, weights: Weights, rng: np.random.Generator
    ) -> TrainingSet:
        """Go from rows to items. ``weights`` end where the fixed validation rows begin."""
        label_kind = self.label_kind
        spans = label_kind.spans(X)
        codes = label_kind.codes(y, self.classes_)
        is_seen = objective_for(label_kind).targets(codes, self._seen).any(1).numpy()
        item_splits = []
        for split in self._split_rows(X, label_kind.strata(y), len(weights), rng):
            held = spans.items(split.validation)
            item_splits.append(splits.Split(spans.items(split.training), held[is_seen[held]]))
        row_weights = np.pad(weights, (0, len(y) - len(weights)), constant_values=1)
        item_weights = self._with_class_weight(np.repeat(row_weights, spans.sizes), codes)
        seeds = [draw_seed(rng) for _ in item_splits]
        return TrainingSet(X, codes, item_weights, item_splits, seeds)

    def _held_out_votes(self, data: TrainingSet) -> tuple[Floats, NDArray[Any]]:
        """Return the mean vote of the members that didn't train on a row, and those rows' codes."""
        is_held = held_out_mask(len(data.codes), [split.training for split in data.splits])
        votes = torch.as_tensor(self._trained_votes(data.X)).cpu().numpy()
        if self.n_dropout:
            is_held = self._held_by_vote(is_held)
        mean = out_of_bag_mean(votes, is_held)
        has_mean = is_held.any(1)
        return mean.data[has_mean], data.codes[has_mean]

    def _held_by_vote(self, is_held: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Repeat each member's column for each of its dropout masks, in the order of the votes."""
        return is_held.repeat(self.n_dropout, 1)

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
        rows, labels = self._check_labelled(*data, "validation_data's ")
        return join(X, rows), self.label_kind.join(y, labels)

    def _with_class_weight(self, weights: Weights, codes: NDArray[Any]) -> Weights | None:
        """Return the items' weights times their classes', or None if all are 1."""
        if self.class_weight is not None and self.label_kind.is_multi_label:
            raise ValueError(
                "class_weight needs one class per row. With several labels, the threshold is tuned "
                "for rare ones instead, and sample_weight weighs rows."
            )
        if self.classes is not None and isinstance(self.class_weight, Mapping):
            encode(check_labels(list(self.class_weight)), self.classes_, "class_weight")  # Checks.
        if self.class_weight is not None:
            weights = weights * class_weights(self.class_weight, self.classes_[codes])
        return None if (weights == 1).all() else weights

    def _split_rows(
        self, X: Rows, strata: Labels, n_rows: int, rng: np.random.Generator
    ) -> list[splits.Split]:
        """Return each member's rows. Those from ``n_rows`` on are the fixed validation rows."""
        members = range(self.n_members)
        if self.validation == "dynamic":
            return [splits.dynamic_split(strata, rng) for _ in members]
        if self.validation == "constant":
            # Even with no seed, a held-out row must stay held out in later fits.
            seed = peek_seed(0 if self.random_state is None else self.random_state)
            shared = splits.constant_split(strata, self.row_keys(X), seed)
        else:
            shared = splits.Split(np.arange(n_rows), np.arange(n_rows, len(strata)))
        if self.n_members == 1 or self._is_stochastic():
            return [shared for _ in members]
        return [splits.resampled(shared, strata, rng) for _ in members]

    def _in_parallel(self, train: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> list[Any]:
        run = streaming(self.n_jobs, "generator")
        members = []
        with progress("Training", len(jobs), "member") as bar:
            for member in run(delayed(train)(*job) for job in jobs):
                members.append(member)
                bar.update()
        return members


def _draw_mask_seeds(n_dropout: int, rng: np.random.Generator) -> list[int | None]:
    if not n_dropout:
        return [None]
    return [draw_seed(rng) for _ in range(n_dropout)]
