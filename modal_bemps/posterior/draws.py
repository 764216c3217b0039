"""Functions drawn from the posterior, as a committee's members.

A draw g from the prior is a random sum of features whose products average to the kernel. Then
``g(x) - k(x, m) (M g(m) + e)`` has the posterior's covariance, if M is ``Posterior.explained`` and
e is normal with covariance ``M - M K M`` (Wilson et al. 2020).
"""

import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from modal_bemps.posterior.features import CONSTANT, Features, View
from modal_bemps.posterior.model import Points, Posterior

_WIDTH = 256
"""Random features per view."""
_LABEL_SPREAD = 0.2
"""The standard deviation of a 0/1 label that few rows have, since the kernel's is 1."""


class Draws:
    """So many functions, which ``seed`` fixes at every row."""

    def __init__(self, posterior: Posterior, n_members: int, seed: int) -> None:
        self._posterior, self._rng = posterior, np.random.default_rng(seed)
        inducing, M = posterior.inducing, posterior.explained.double()
        self._shape = n_members, len(posterior.readout.bias)
        self._projections = [self._projection(view) for view in inducing.views]
        self._mixture = self._normal(1 + _WIDTH * len(inducing.views), math.prod(self._shape))
        K = inducing.kernel(inducing, posterior.view_weights).double()
        variances, directions = torch.linalg.eigh(M - M @ K @ M)
        root = (directions * variances.clamp(min=0).sqrt()).to(inducing.dtype)
        noise = root @ self._normal(len(inducing), math.prod(self._shape))
        self._update = posterior.explained @ self._prior(inducing) + noise

    def deviations(self, points: Points) -> Tensor:
        """Return each draw less the posterior mean, [n, members, c]."""
        return (self._prior(points.features) - points.kernel @ self._update).unflatten(
            1, self._shape
        )

    def votes(self, points: Points) -> Tensor:
        """Return the members' probabilities, whose mean is close to the calibrated ones."""
        # The kernel has unit scale, and a one-hot label's entries a variance of about 1 / classes.
        scale = self._posterior.temperature / math.sqrt(self._shape[1])
        wanted = points.outputs.log_softmax(1)[:, None].clamp(min=-40)
        votes = (wanted + scale * self.deviations(points)).softmax(-1).clamp(min=1e-30)
        for _ in range(20):  # A mean of softmaxes is flatter than the softmax of their mean.
            votes *= wanted.exp() / votes.mean(1, keepdim=True)
            votes /= votes.sum(-1, keepdim=True)
        return votes

    def label_votes(self, points: Points) -> Tensor:
        """Return the members' chances of each label, with a mean close to the calibrated one."""
        wanted = points.outputs[:, None].clamp(-15, 15)
        logits = wanted + _LABEL_SPREAD * self._posterior.temperature * self.deviations(points)
        for _ in range(10):
            logits += wanted - logits.sigmoid().mean(1, keepdim=True).logit(1e-7)
        return logits.sigmoid()

    def numbers(self, points: Points) -> Tensor:
        """Return the members' predictions, [n, members], whose mean is the posterior's."""
        deviations = self._posterior.temperature * self.deviations(points)[..., 0].double()
        return points.outputs + deviations - deviations.mean(1, keepdim=True)

    def _normal(self, *shape: int) -> Tensor:
        return self._posterior.explained.new_tensor(self._rng.standard_normal(shape))

    def _projection(self, view: View) -> View:
        """Return frequencies for a dense view, and signed buckets for a sparse one's columns."""
        width = view.shape[1]
        if isinstance(view, Tensor):
            return self._normal(width, _WIDTH // 2)
        signs, buckets = (
            self._rng.choice([-1.0, 1.0], width),
            self._rng.integers(_WIDTH, size=width),
        )
        return sparse.csr_matrix((signs, buckets, np.arange(width + 1)), (width, _WIDTH))

    def _prior(self, rows: Features) -> Tensor:
        parts = [self._mixture.new_full((len(rows), 1), math.sqrt(CONSTANT))]
        views = zip(rows.views, self._projections, self._posterior.view_weights, strict=True)
        for view, projection, weight in views:
            if isinstance(view, Tensor):
                angles = view.to(rows.dtype) @ projection
                part = torch.cat([angles.cos(), angles.sin()], 1) / math.sqrt(_WIDTH // 2)
            else:
                part = self._mixture.new_tensor((view @ projection).toarray())
            parts.append(math.sqrt(weight) * part)
        return torch.cat(parts, 1) @ self._mixture
