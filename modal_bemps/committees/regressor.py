"""A committee of clones of any scikit-learn regressor."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils.parallel import delayed
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from modal_bemps.adapters.protocol import ModelProtocol, overrides
from modal_bemps.adapters.regressors import as_fit_takes, is_regressor, predicted_numbers
from modal_bemps.adapters.votes import held_out_mask
from modal_bemps.adapters.wrappers import final_step, first_input, weight_argument
from modal_bemps.committees.members import limit_neighbours, seeded_clone
from modal_bemps.labels.arrays import Labels, check_aligned
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.labels.weights import Weights, without_zero_weights
from modal_bemps.networks.training import interruptible
from modal_bemps.rows.containers import Positions, Rows, check_rows, count, not_empty, take
from modal_bemps.runtime.arguments import check_count
from modal_bemps.runtime.blocks import streaming
from modal_bemps.runtime.devices import without_callers_modes
from modal_bemps.runtime.seeds import Seed, draw_seed, peek_seed, torch_seed
from modal_bemps.scoring.squared_error import out_of_bag_noise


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
        jobs = [delayed(_fit_member)(self.estimator, X, y, weights, seed) for seed in seeds]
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


def _fit_member(
    estimator: Any, X: Rows, y: Labels, weights: Weights, seed: int
) -> tuple[Any, Positions]:
    """Return the member and its rows. One that takes no weights gets rows drawn by them."""
    rng = np.random.default_rng(seed)
    member = seeded_clone(estimator, rng)
    takes_weights = np.ptp(weights) > 0 and has_fit_parameter(final_step(member), "sample_weight")
    rows = rng.choice(len(y), len(y), p=None if takes_weights else weights / weights.sum())
    options = {weight_argument(member): weights[rows]} if takes_weights else {}
    limit_neighbours(member, len(y))
    with torch_seed(seed), interruptible(final_step(member)):
        member.fit(take(X, rows), as_fit_takes(member, y[rows]), **options)
    return member, rows
