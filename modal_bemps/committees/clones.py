"""Committees of clones of any scikit-learn classifier or regressor."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.parallel import delayed
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import nn

from modal_bemps.adapters.estimators import (
    Floats,
    final_step,
    first_input,
    held_out_mask,
    probabilities,
    stack_votes,
)
from modal_bemps.adapters.libraries import is_regressor, predicted_numbers
from modal_bemps.adapters.model import member_features, member_last_layer
from modal_bemps.adapters.protocol import ModelProtocol, overrides
from modal_bemps.committees.base import BaseCommittee, TrainingSet
from modal_bemps.committees.members import (
    NO_AND_YES,
    PerLabel,
    fit_member,
    fit_multi_label,
    fit_regressor,
    takes_codes,
)
from modal_bemps.committees.splits import Split
from modal_bemps.labels.arrays import Labels, check_aligned
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.labels.weights import ClassWeight, without_zero_weights
from modal_bemps.networks.modes import dropout_layers, fixed_masks
from modal_bemps.rows.containers import Positions, Rows, check_rows, count, not_empty, take
from modal_bemps.runtime.arguments import check_count
from modal_bemps.runtime.devices import streaming, without_callers_modes
from modal_bemps.runtime.seeds import Seed, draw_seed, peek_seed
from modal_bemps.scoring.squared_error import out_of_bag_noise


class ClassifierCommittee(BaseCommittee):
    """Make a committee of any scikit-learn classifier or Pipeline, a skorch net included.

    Parameters
    ----------
    estimator : classifier
        Cloned for each member, with every ``random_state`` in it set anew. One without
        ``predict_proba`` votes with certainty.
    n_members : int
    validation : "dynamic", "constant", "none" or "fixed"
        Each member holds out its own quarter of the labelled rows; all hold out the same
        quarter; none is held out; or ``validation_data`` is. A skorch net stops early on those
        rows. Members that would train alike on the same rows each get a bootstrap sample.
    validation_data : (X, y), optional
    classes : list, optional
        Every class, including those that no label shows yet.
    class_weight : "balanced" or dict, optional
        How much each class's rows count in training, as in scikit-learn.
    n_dropout : int
        For a skorch net, the number of fixed dropout masks that each member votes with.
    random_state : int, optional
    n_jobs : int, optional
        Members trained at once, through joblib.

    Attributes
    ----------
    classes_ : array
        The classes, sorted.
    members_ : list
        The fitted clones.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> X, y = load_iris(return_X_y=True)
    >>> ClassifierCommittee(GaussianNB(), random_state=0).fit(X, y).vote_proba(X).shape
    (150, 5, 3)
    """

    def __init__(
        self,
        estimator: Any,
        *,
        n_members: int = 5,
        validation: str = "dynamic",
        validation_data: tuple[Rows, Any] | None = None,
        classes: Any = None,
        class_weight: ClassWeight = None,
        n_dropout: int = 0,
        random_state: Seed = None,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.n_members = n_members
        self.validation = validation
        self.validation_data = validation_data
        self.classes = classes
        self.class_weight = class_weight
        self.n_dropout = n_dropout
        self.random_state = random_state
        self.n_jobs = n_jobs

    @property
    def n_features_in_(self) -> int:
        """The number of features that the members were fitted on."""
        return int(self._first_member().n_features_in_)

    @property
    def feature_names_in_(self) -> Any:
        """The names of those features, where the rows had names."""
        return self._first_member().feature_names_in_

    def __sklearn_tags__(self) -> Tags:
        """Accept the rows that the estimator accepts."""
        tags = super().__sklearn_tags__()
        if isinstance(self.estimator, BaseEstimator):
            tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def check_rows(self, X: Rows, name: str = "X") -> Rows:
        """Return the rows as the estimator takes them, or raise."""
        return first_input(self.estimator, check_rows(X, name), name)

    def features(self, rows: Rows, items: Positions | None = None) -> Any:
        """Return the first member's features, which stand for all members'."""
        return member_features(self._first_member(), rows)

    def last_layer(self, rows: Rows) -> tuple[Any, Any]:
        """Return the first member's last layer."""
        if self.label_kind.is_multi_label:  # That member may answer for only one of the labels.
            return None, self.features(rows)
        return member_last_layer(self._first_member(), rows)

    def _first_member(self) -> Any:
        if not getattr(self, "members_", None):
            raise AttributeError("The committee has no fitted member.")
        return _first_estimator(self.members_)

    def _prepare(self) -> None:
        estimator = self.estimator
        if not _is_classifier_instance(estimator):
            raise TypeError(
                "estimator must be an instance of a scikit-learn classifier, such as "
                f"LogisticRegression(), got {estimator!r}."
            )
        if isinstance(estimator, FrozenEstimator):
            raise TypeError("estimator is frozen, so its clones could never learn or disagree.")
        if self.n_dropout and not isinstance(final_step(estimator), NeuralNet):
            raise ValueError(
                f"n_dropout={self.n_dropout} needs a skorch net, but the estimator is a "
                f"{type(final_step(estimator)).__name__}."
            )

    def _is_stochastic(self) -> bool:
        # Clones of a module instance all start from its weights.
        net = final_step(self.estimator)
        return isinstance(net, NeuralNet) and not isinstance(net.module, nn.Module)

    def _fit_members(self, data: TrainingSet) -> list[Any]:
        # Under its own name, which a cluster's dashboard shows.
        fit: Callable[..., Any] = wraps(fit_member)(partial(fit_member, classes=self.classes_))
        if self.label_kind.is_multi_label:
            fit = fit_multi_label
        shares = zip(data.splits, data.seeds, strict=True)
        members = self._in_parallel(fit, [(self.estimator, data, *share) for share in shares])
        if self.n_dropout and not dropout_layers(final_step(_first_estimator(members)).module_):
            raise ValueError(
                f"n_dropout={self.n_dropout} needs a torch.nn.Dropout layer with p above 0 in "
                "the skorch module. Calls to torch.nn.functional.dropout can't be masked."
            )
        if not self.label_kind.is_multi_label and not _predicts_undrawn_rows(members[0], data):
            # A bad row that no member drew would fail a later fit, once it is stored. A fit on
            # every row raises now, unless the row only has a category that is new to the member.
            every_row = Split(np.arange(len(data.codes)), np.arange(0))
            fit(self.estimator, replace(data, weights=None), every_row, data.seeds[0])
        return members

    def _trained_votes(self, X: Rows) -> Floats:
        voters = []
        for member, mask_seeds in zip(self.members_, self._mask_seeds, strict=True):
            voters += [(member, seed) for seed in mask_seeds]
        if self.label_kind.is_multi_label:
            return np.stack([_label_vote(member, X, seed) for member, seed in voters], 1)
        seen = self.classes_[self._seen]
        votes = (_vote(member, X, seed, self.classes_, seen) for member, seed in voters)
        return stack_votes(votes, (count(X), self._n_votes), self.classes_, np.float64)


class RegressorCommittee(RegressorMixin, BaseEstimator, ModelProtocol):
    """Make a committee of any scikit-learn regressor or Pipeline, each on a bootstrap sample.

    Parameters
    ----------
    estimator : regressor
        Cloned for each member, with every ``random_state`` in it set anew.
    n_members : int
    random_state : int, optional
    n_jobs : int, optional
        Members trained at once, through joblib.

    Attributes
    ----------
    members_ : list
        The fitted clones.
    noise_ : float
        The labels' variance: the out-of-bag squared error, less the members' variance.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> RegressorCommittee(Ridge(), random_state=0).fit(X, y).vote(X).shape
    (442, 10)
    """

    def __init__(
        self,
        estimator: Any,
        *,
        n_members: int = 10,
        random_state: Seed = None,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.n_members = n_members
        self.random_state = random_state
        self.n_jobs = n_jobs

    @without_callers_modes()
    def fit(self, X: Rows, y: Any, sample_weight: Any = None) -> Self:
        """Train every member from scratch. If that fails, the committee stays as it was."""
        if isinstance(self.estimator, type) or not is_regressor(self.estimator):
            raise TypeError(
                "estimator must be an instance of a scikit-learn regressor, such as Ridge(), "
                f"got {self.estimator!r}."
            )
        check_aligned(X, y)
        check_aligned(X, sample_weight, "sample_weight")
        X = not_empty(self.check_rows(X), "X")
        y = self.label_kind.check(y, count(X))
        X, y, weights = without_zero_weights(X, y, sample_weight)
        rng = np.random.default_rng(peek_seed(self.random_state))
        seeds = [draw_seed(rng) for _ in range(check_count("n_members", self.n_members))]
        jobs = [delayed(fit_regressor)(self.estimator, X, y, weights, seed) for seed in seeds]
        run = streaming(self.n_jobs, "generator")
        members, samples = zip(*run(jobs), strict=True)
        is_held = held_out_mask(len(y), samples)
        self.noise_ = out_of_bag_noise(predicted_numbers(members, X), is_held, y)
        self.members_ = list(members)
        return self

    @without_callers_modes()
    def vote(self, X: Rows) -> NDArray[np.float64]:
        """Return each member's predictions, of shape (rows, members)."""
        check_is_fitted(self, "members_")
        return predicted_numbers(self.members_, not_empty(self.check_rows(X), "X"))

    def predict(self, X: Rows, return_std: bool = False) -> Any:
        """Return the mean, and if asked the standard deviation of a label there, noise included."""
        votes = self.vote(X)
        if not return_std:
            return votes.mean(1)
        variance = votes.var(1, ddof=min(1, votes.shape[1] - 1))
        return votes.mean(1), np.sqrt(variance + self.noise_)

    @property
    def n_features_in_(self) -> int:
        """The number of features that the members were fitted on."""
        return int(self.members_[0].n_features_in_)

    @property
    def feature_names_in_(self) -> Any:
        """The names of those features, where the rows had names."""
        return self.members_[0].feature_names_in_

    def __sklearn_tags__(self) -> Tags:
        """Accept the rows that the estimator accepts."""
        tags = super().__sklearn_tags__()
        if isinstance(self.estimator, BaseEstimator):
            tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    # The model protocol.

    @property
    def label_kind(self) -> NumericLabel:
        """A number per row."""
        return NumericLabel()

    @property
    def is_trained(self) -> bool:
        """Whether it has been fitted."""
        return hasattr(self, "members_")

    def check_rows(self, X: Rows, name: str = "X") -> Rows:
        """Return the rows as the estimator takes them, or raise."""
        return first_input(self.estimator, check_rows(X, name), name)

    def member_votes(self, rows: Rows) -> NDArray[np.float64]:
        """Return each member's predictions."""
        if overrides(self, RegressorCommittee.vote):
            return self.vote(rows)
        return predicted_numbers(self.members_, rows)

    def label_noise(self, rows: Rows, y: Labels | None) -> float:
        """Return ``noise_``."""
        return self.noise_


def _is_classifier_instance(estimator: Any) -> bool:
    if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
        return False
    if hasattr(estimator, "predict_proba"):
        return True
    return isinstance(estimator, BaseEstimator) and is_classifier(estimator)


def _first_estimator(members: list[Any]) -> Any:
    """Return the first classifier in the members, or None if every label's answer is constant."""
    for member in members:
        estimators = member.classifiers if isinstance(member, PerLabel) else [member]
        if estimators:
            return estimators[0]
    return None


def _predicts_undrawn_rows(member: Any, data: TrainingSet) -> bool:
    """Tell whether a member gives finite probabilities where no member may have trained."""
    X = data.X
    if data.weights is None:  # With weights, a member may train on only a sample of its split.
        is_held = held_out_mask(len(data.codes), [split.training for split in data.splits])
        undrawn = np.flatnonzero(is_held.all(1))
        if not len(undrawn):
            return True
        X = take(X, undrawn)
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(np.isfinite(probabilities(member, X)).all())
    except Exception:  # Estimators refuse a row with errors of any type.
        return False


def _vote(
    member: Any, X: Rows, mask_seed: int | None, classes: Labels, seen: Labels
) -> tuple[Floats, Labels]:
    """Return a member's probabilities, and the classes of their columns."""
    net = final_step(member)
    if not isinstance(net, NeuralNet):
        columns = seen if takes_codes(member) else member.classes_
        return probabilities(member, X), columns
    with fixed_masks(net.module_, mask_seed):
        outputs = probabilities(member, X)
    if outputs.min() < 0 or not np.allclose(outputs.sum(1), 1, atol=1e-2):
        raise ValueError(
            "The skorch net's predict_proba does not give probabilities. If its module "
            "returns logits, pass criterion=torch.nn.CrossEntropyLoss."
        )
    # A module may have more outputs than there are classes so far.
    vote = outputs[:, : len(classes)].astype(np.float64)
    return vote / vote.sum(1, keepdims=True), classes[: vote.shape[1]]


def _label_vote(member: Any, X: Rows, mask_seed: int | None) -> Floats:
    """Return a member's probability of each label."""
    if not isinstance(member, PerLabel):
        return probabilities(member, X)
    columns = []
    for part in member.parts:
        if isinstance(part, int):
            columns.append(np.full(count(X), float(part)))
        else:
            no_and_yes, _ = _vote(part, X, mask_seed, NO_AND_YES, NO_AND_YES)
            columns.append(no_and_yes[:, 1])
    return np.stack(columns, 1)
