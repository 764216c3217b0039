"""The few-shot model, for a number per row."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from torch import Tensor

from modal_bemps.committees.few_shot.base import FewShotModel
from modal_bemps.committees.few_shot.fit import Fit
from modal_bemps.inputs.rows import Rows
from modal_bemps.networks.cache import CacheDir
from modal_bemps.posterior.model import Points
from modal_bemps.runtime.devices import Device
from modal_bemps.runtime.seeds import Seed
from modal_bemps.targets.numbers import NumberTarget


class FewShotRegressor(RegressorMixin, FewShotModel):
    """A regressor for texts, images or numbers: a Gaussian process on frozen features.

    The parameters are ``FewShotCommittee``'s, without ``classes``.

    Examples
    --------
    >>> model = FewShotRegressor().fit([[0], [1], [2], [3]], [10.0, 12.0, 14.0, 16.0])
    >>> model.predict([[1.5]]).round().tolist()
    [13.0]
    """

    _first_target = NumberTarget()

    def __init__(
        self,
        encoders: Any = "auto",
        *,
        unlabelled: Rows | None = None,
        n_members: int = 10,
        cache_dir: CacheDir = None,
        device: Device = "auto",
        random_state: Seed = None,
    ) -> None:
        self.encoders = encoders
        self.unlabelled = unlabelled
        self.n_members = n_members
        self.cache_dir = cache_dir
        self.device = device
        self.random_state = random_state

    def predict(self, X: Rows, return_std: bool = False) -> Any:
        """Return the mean, and if asked the standard deviation of a label there, noise included."""
        if return_std:
            return tuple(self._gather(X, "Predicting", _mean_and_spread).T.copy())
        return self._gather(X, "Predicting", lambda _, points: points.outputs[:, 0])

    def vote(self, X: Rows) -> NDArray[np.float64]:
        """Return each draw's predictions, of shape (rows, members)."""
        return self._gather(X, "Voting", lambda fit, points: fit.draws.numbers(points))


def _mean_and_spread(fit: Fit, points: Points) -> Tensor:
    spread = fit.posterior.temperature * (points.variance.double() + fit.posterior.noise).sqrt()
    return torch.column_stack([points.outputs, spread])
