"""The few-shot models: a Gaussian process on frozen features, as scikit-learn estimators."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from modal_bemps.fewshot.base import FewShotModel
from modal_bemps.fewshot.names import class_vectors, describe_classes, position_of_other
from modal_bemps.fewshot.posterior import FewShotState, Points
from modal_bemps.labels.arrays import Labels, are_numbered, check_classes, numbers_match
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.multi_label import with_named_columns
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.recipes import objective_for
from modal_bemps.rows.containers import Rows
from modal_bemps.runtime.devices import Device
from modal_bemps.runtime.seeds import Seed


class FewShotCommittee(ClassifierMixin, FewShotModel):
    """A classifier for texts, images or numbers that learns from class names and unlabelled rows.

    It is a Gaussian process on frozen features, so a fit has no training loop, and BEMPS's gain
    has a closed form. Its members are functions drawn from the posterior. ``y`` has a class
    per row, or several: a 0/1 matrix, or a list or set for each row.

    Parameters
    ----------
    encoders : "auto" or list
        The ways to turn a row into features, which the labels then weigh: names or folders of
        Hugging Face models, ``"words"`` or ``"characters"`` for n-grams, and any scikit-learn
        transformers. ``"auto"`` suits the rows: English texts, images or numbers.
    classes : list, or dict of class to description, optional
        Every class. Then the committee predicts before any label, texts by what the names or
        descriptions mean. For rows that are embeddings, give each class's embedding.
    other_class : str or None
        If a class has this name, in any letter case, it means "none of the others": it gets the
        rows that fit no name.
    unlabelled : rows, optional
        The pool, or any rows like those to be predicted. A sample of 3,000 is used.
    text_column : str, optional
        Where the rows are a DataFrame: its column of texts or images, by default ``text``. Its
        other columns are features: numbers, dates or categories.
    weak_label_columns : list of str
        Columns of guesses, from an LLM, a rule or an older model. The committee follows them at
        first, and learns from the labels how far to trust each. A row may lack a guess.
    n_members : int
        The draws that ``vote_proba`` gives.
    cache_dir, device
        As for ``TextEncoder``. Encoders that are passed as objects keep their own.
    random_state : int, optional
        Seeds the draws and the strategies. Predictions don't depend on it.

    Attributes
    ----------
    classes_ : array
        The classes, sorted, or for a 0/1 matrix in the order of its columns.

    Examples
    --------
    >>> committee = FewShotCommittee(classes=["billing", "delivery"])
    >>> committee.predict(["I was charged twice.", "Where is my parcel?"]).tolist()
    ['billing', 'delivery']
    """

    saved_as = "FewShotCommittee"
    _first_label_kind = ClassLabel()
    label_kind: ClassLabel

    def __init__(
        self,
        encoders: Any = "auto",
        *,
        classes: Any = None,
        other_class: Any = "other",
        unlabelled: Rows | None = None,
        text_column: Hashable | None = None,
        weak_label_columns: Sequence[Hashable] = (),
        n_members: int = 10,
        cache_dir: CacheDir = None,
        device: Device = "auto",
        random_state: Seed = None,
    ) -> None:
        self.encoders = encoders
        self.classes = classes
        self.other_class = other_class
        self.unlabelled = unlabelled
        self.text_column = text_column
        self.weak_label_columns = weak_label_columns
        self.n_members = n_members
        self.cache_dir = cache_dir
        self.device = device
        self.random_state = random_state

    def fit(self, X: Rows, y: Any, sample_weight: Any = None) -> Self:
        """Learn these labels, and forget earlier ones. If that fails, nothing changes.

        With ``classes``, there may be none: ``fit([], [])``.
        """
        y, classes = with_named_columns(y, self.classes)
        draft = copy.copy(self)
        draft._names_of_numbered = None
        if are_numbered(y, classes):
            draft._number_the_classes(X, y)
        else:
            draft.classes = classes
        FewShotModel.fit(draft, X, y, sample_weight)
        self.__dict__ = draft.__dict__ | {"classes": self.classes, "other_class": self.other_class}
        return self

    def predict_proba(self, X: Rows) -> NDArray[np.float64]:
        """Return calibrated probabilities, with a column for each of ``classes_``."""
        return self._gather(X, "Predicting", lambda _, points: self._predictions(points.outputs))

    def predict(self, X: Rows) -> Any:
        """Return the likeliest class, or each row's labels in the form that they were given in."""
        probabilities = self.predict_proba(X)
        return self.label_kind.decode(probabilities, self.classes_)

    def vote_proba(self, X: Rows) -> NDArray[np.floating[Any]]:
        """Return each draw's probabilities, of shape (rows, members, classes)."""
        return self._gather(X, "Voting", _votes)

    def score(self, X: Rows, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows that are predicted exactly."""
        return self.label_kind.accuracy(y, self.predict(X), sample_weight)

    @property
    def classes_(self) -> Labels:
        """What the columns of ``predict_proba`` stand for."""
        check_is_fitted(self)
        return self.state_.classes if self.state_ else check_classes(self.classes)

    def member_votes(self, rows: Rows) -> NDArray[np.floating[Any]]:
        """Return ``vote_proba``."""
        return self.vote_proba(rows)

    def mean_vote(self, rows: Rows) -> NDArray[np.float64]:
        """Return ``predict_proba``, which is exact where the mean of the draws is not."""
        return self.predict_proba(rows)

    def __sklearn_tags__(self) -> Tags:
        """A row may have several labels."""
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _predictions(self, outputs: Tensor) -> Tensor:
        return objective_for(self.label_kind).probabilities(outputs.double())

    def _number_the_classes(self, X: Rows, y: Labels) -> None:
        """Set the parameters for labels that are numbers in place of the declared classes."""
        if not numbers_match(y, self.classes):
            self.set_params(classes=None, other_class=None)
            return
        # scikit-learn numbers the sorted classes, and people those that they listed.
        classes = check_classes(self.classes)
        as_listed = np.array(list(dict.fromkeys(self.classes)))
        if classes.tolist() != as_listed.tolist():
            zero_shot = copy.copy(self).fit([], []).predict(X)
            if (as_listed[y] == zero_shot).sum() > (classes[y] == zero_shot).sum():
                classes = as_listed
        vectors = class_vectors(self.classes, classes)
        descriptions = vectors or describe_classes(self.classes, classes)
        numbered = dict(enumerate(descriptions)) if descriptions else np.arange(len(classes))
        self.set_params(classes=numbered, other_class=position_of_other(self.other_class, classes))
        self._names_of_numbered = classes


class FewShotRegressor(RegressorMixin, FewShotModel):
    """A regressor for texts, images or numbers: a Gaussian process on frozen features.

    The parameters are ``FewShotCommittee``'s, without ``classes``.

    Examples
    --------
    >>> model = FewShotRegressor().fit([[0], [1], [2], [3]], [10.0, 12.0, 14.0, 16.0])
    >>> model.predict([[1.5]]).round().tolist()
    [13.0]
    """

    saved_as = "FewShotRegressor"
    _first_label_kind = NumericLabel()

    def __init__(
        self,
        encoders: Any = "auto",
        *,
        unlabelled: Rows | None = None,
        text_column: Hashable | None = None,
        weak_label_columns: Sequence[Hashable] = (),
        n_members: int = 10,
        cache_dir: CacheDir = None,
        device: Device = "auto",
        random_state: Seed = None,
    ) -> None:
        self.encoders = encoders
        self.unlabelled = unlabelled
        self.text_column = text_column
        self.weak_label_columns = weak_label_columns
        self.n_members = n_members
        self.cache_dir = cache_dir
        self.device = device
        self.random_state = random_state

    def predict(self, X: Rows, return_std: bool = False) -> Any:
        """Return the mean, and if asked the standard deviation of a label there, noise included."""
        if return_std:
            mean, spread = self._gather(X, "Predicting", _mean_and_spread).T.copy()
            return mean, spread
        return self._gather(X, "Predicting", lambda _, points: points.outputs[:, 0])

    def vote(self, X: Rows) -> NDArray[np.float64]:
        """Return each draw's predictions, of shape (rows, members)."""
        return self._gather(X, "Voting", _votes)

    def member_votes(self, rows: Rows) -> NDArray[np.float64]:
        """Return ``vote``."""
        return self.vote(rows)

    @property
    def label_scale_(self) -> float:
        """The spread of the labels, by which the process's unit outputs are scaled."""
        if self.state_ is None:
            raise NotFittedError("The labels' scale is known only after fit.")
        return self.state_.posterior.temperature


def _votes(state: FewShotState, points: Points) -> Tensor:
    return state.draws.votes(points)


def _mean_and_spread(state: FewShotState, points: Points) -> Tensor:
    return torch.column_stack([points.outputs, points.spread])
