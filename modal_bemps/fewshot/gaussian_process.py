"""Gaussian-process regression through inducing rows, and the tuning of its hyperparameters.

With ``K_mm = L L^T``, a row's coordinates are ``phi = L^-1 k(m, row)``, and the process is ridge
regression on them. So time is linear in the labelled rows.

With ``A = (K + noise)^-1`` and targets R, row i's leave-one-out residual is ``(A R)_i / A_ii``.
Only differences between the labelled rows are scored, since their mean shows how they were chosen.
A few dozen labels say little, so each choice is shrunk toward a default.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import optimize
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn.functional import pad

from modal_bemps.fewshot.features import CONSTANT, FeatureExtractor, Features
from modal_bemps.fewshot.posterior import Posterior, Readout

_THREADS = ThreadpoolController()


def minimise(loss: Callable[[Tensor], Tensor], start: Tensor, max_steps: int) -> Tensor:
    """Return the best point that L-BFGS finds from ``start``, with gradients from torch."""

    def value_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = start.new_tensor(values).requires_grad_()
        with torch.enable_grad():
            value = loss(point)
            (gradient,) = torch.autograd.grad(value, point)
        return value.item(), gradient.cpu().double().numpy()

    options = {"maxfun": max_steps, "ftol": 1e-4}
    first = start.cpu().double().numpy()
    with _THREADS.limit(limits=1, user_api="blas"):  # SciPy's idle threads spin on torch's cores.
        found = optimize.minimize(
            value_and_gradient, first, jac=True, method="L-BFGS-B", options=options
        )
    return start.new_tensor(found.x)


_JITTER = 1e-4
"""Keeps K_mm positive definite when rows nearly repeat and their kernel is in float32."""


class Regression:
    """The fit to ``targets``, [l, c], whose noise has variance ``1 / precision``, [l].

    The inducing rows are the first labelled ones.
    """

    def __init__(self, K_mm: Tensor, K_lm: Tensor, targets: Tensor, precision: Tensor) -> None:
        self._dtype, self._root = K_mm.dtype, precision.double().sqrt()[:, None]
        self._identity = torch.eye(len(K_mm), dtype=torch.float64, device=K_mm.device)
        factor = torch.linalg.cholesky(K_mm.double() + _JITTER * self._identity)
        self._whitening = torch.linalg.solve_triangular(factor, self._identity, upper=False).T
        self._phi = (K_lm.double() @ self._whitening).mul_(self._root)  # [l, m]
        self._targets = self._root * targets
        self._gram = self._phi.T @ self._phi + self._identity
        self._covariance = torch.cholesky_inverse(torch.linalg.cholesky(self._gram))
        self._solution = self._covariance @ (self._phi.T @ self._targets)

    def coefficients(self) -> Tensor:
        """Return a, [m, c], for the mean ``k(x, m) a``."""
        return (self._whitening @ self._solution).to(self._dtype)

    def explained(self) -> Tensor:
        """Return M, [m, m], for the covariance ``k(x, z) - k(x, m) M k(m, z)``."""
        M = self._whitening @ (self._identity - self._covariance) @ self._whitening.T
        return M.to(self._dtype)

    def leave_one_out(self, rows: Tensor) -> Tensor:
        """Return the mean at each of these labelled rows, had it alone been left out."""
        errors, _ = self._left_out(rows)
        return ((self._targets[rows] - errors) / self._root[rows]).to(self._dtype)

    def standard_errors(self, rows: Tensor) -> Tensor:
        """Return those means' errors, in units of the spread that the process expects of them."""
        errors, leverage = self._left_out(rows)
        return errors * (1 - leverage).sqrt()

    def coefficients_without(self, rows: Tensor) -> Tensor:
        """Return the coefficients had these labelled rows been left out together."""
        phi = self._phi[rows]
        directions = self._covariance @ phi.T  # [m, rows]
        remaining = torch.eye(len(phi), dtype=phi.dtype, device=phi.device) - phi @ directions
        residuals = torch.linalg.solve(remaining, self._targets[rows] - phi @ self._solution)
        return (self._whitening @ (self._solution - directions @ residuals)).to(self._dtype)

    def _left_out(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows' leave-one-out errors, and their leverages."""
        phi, n_inducing = self._phi[rows], len(self._solution)
        directions = phi @ self._covariance
        leverage = (directions * phi).sum(1, keepdim=True)
        errors = (self._targets[rows] - phi @ self._solution) / (1 - leverage)
        if len(self._phi) == n_inducing:
            return errors, leverage
        # Other rows can still use a left-out row's inducing column, which a new row lacks. So
        # condition on that column's coefficient being 0.
        own = rows < n_inducing
        columns, remaining = self._whitening[rows[own]], 1 - leverage[own]
        shared = (directions[own] * columns).sum(1, keepdim=True)
        coefficient = columns @ self._solution - shared * errors[own]
        variance = (columns @ self._covariance * columns).sum(1, keepdim=True)
        errors[own] += shared / remaining * coefficient / (variance + shared.square() / remaining)
        return errors, leverage


NOISE, MIN_NOISE, TRUST = 0.1, 0.003, 0.7

_LEAST_TRUST = 0.2
"""Names that earn less than this do more harm than good, and get none."""
_LABELS_PRECISION, _TRUST_PRECISION = 1.0, 4.0
_SHRINKAGE = 1.0
"""The precision of the normal prior on the log of each weight and of the noise."""


class Hyperparameters(NamedTuple):
    """What the Gaussian process takes as given."""

    weights: list[float]
    """One per view. They sum to 1."""
    noise: float
    trust: Tensor
    """For each class, the share of the names' prior in the mean, from 0 to 1."""


def tune(
    rows: Features,
    targets: Tensor,
    prior: Tensor,
    row_weights: Tensor,
    contrast: Tensor,
    *,
    clarity: float = 1,
) -> Hyperparameters:
    """Return the settings that best predict each of ``targets``, [l, c], from the others.

    ``row_weights`` divide the noise, and each error counts by its row's weight times ``contrast``.
    ``clarity`` scales the trust that the ``prior`` starts with.
    """
    n_views, default = len(rows.views), clarity * TRUST
    if len(rows) < 2 or contrast.sum() < 1e-3:
        trust = targets.new_full(targets.shape[1:], default)
        return Hyperparameters([1 / n_views] * n_views, NOISE, trust)
    kernels = torch.stack([*rows.kernels(rows)], -1)  # [l, l, v]
    counts, importance = (targets > 0).sum(0), row_weights * contrast

    # A class's only label can't show how labels carry over to other rows.
    is_alone = ((targets > 0) & (counts == 1)).any(1)
    n_telling = contrast[~is_alone].sum()

    def centred(values: Tensor) -> Tensor:
        return values - importance @ values / importance.sum()

    def weighed(values: Tensor) -> Tensor:
        return (importance.sqrt()[:, None] * centred(values)).flatten()

    targets, prior = centred(targets), centred(prior)
    wanted = weighed(targets)

    def evaluate(logs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        weights, noise = logs[:-1].softmax(0), MIN_NOISE + NOISE * logs[-1].exp()
        K = kernels @ weights + CONSTANT + torch.diag(noise / row_weights)
        A = torch.linalg.inv(K)
        # The mean is the labels' part plus the trust times the prior's part.
        of_labels = targets - A @ targets / A.diagonal()[:, None]
        of_prior = A @ prior / A.diagonal()[:, None]
        return weights, noise, *_trust(weighed(of_labels), weighed(of_prior), wanted, default)

    def loss(logs: Tensor) -> Tensor:
        *_, error = evaluate(logs)
        return n_telling * (error + 1e-3).log() + _SHRINKAGE / 2 * logs.square().sum()

    weights, noise, trust, _ = evaluate(minimise(loss, kernels.new_zeros(n_views + 1), 12))
    # Names may add nothing to labels, and still be all that a class without labels has.
    alone, _ = _trust(torch.zeros_like(wanted), weighed(prior), wanted, default)
    trust = trust + (alone - trust).clamp(min=0) / (1 + counts)
    return Hyperparameters(weights.tolist(), noise.item(), trust)


def _trust(
    of_labels: Tensor, of_prior: Tensor, targets: Tensor, default: float
) -> tuple[Tensor, Tensor]:
    """Return the trust that least squares gives the prior, shrunk to the default, and the error.

    The labels' part gets a weight too. Regression shrinks it, which calibration will undo, and
    beside a shrunken part weak names would look more useful than they are.
    """
    X = torch.stack([of_labels, of_prior], 1)
    precision = X.new_tensor([_LABELS_PRECISION, _TRUST_PRECISION])
    pull = precision * X.new_tensor([1, default])
    mix = torch.linalg.solve(X.T @ X + precision.diag(), X.T @ targets + pull)
    trust = (mix[1] / mix[0].clamp(min=0.5) - _LEAST_TRUST) / (1 - _LEAST_TRUST)
    return trust.clamp(0, 1), (targets - X @ mix).square().sum()


MAX_TUNED, MAX_INDUCING, MAX_CALIBRATED = 800, 2500, 3000
"""The most labelled rows that each step uses, so that time stays linear in the labels."""

_MAX_WEIGHT, _AVERAGE_ROW_WEIGHT = 10, 30


@dataclass(frozen=True)
class LabelledData:
    """Labelled rows in random order, so that any first few are a sample."""

    features: Features
    codes: Tensor
    weights: Tensor
    n_classes: int

    @property
    def held(self) -> Tensor:
        """The rows that calibration leaves out, one at a time."""
        return torch.arange(min(len(self.codes), MAX_CALIBRATED), device=self.codes.device)

    @property
    def held_features(self) -> Features:
        """Their features."""
        return self.features[:MAX_CALIBRATED]

    @property
    def held_weights(self) -> Tensor:
        """Their weights, in full."""
        return self.weights[self.held] / self.weights.mean()


class PriorMean(NamedTuple):
    """What is known of the targets without labels. Its mean over the pool is 0."""

    at_labelled: Tensor
    """[l, c]"""
    average_row: Features | None
    """The pool's, if there is one. The process there is close to its mean over the pool."""
    unknown: float
    """From 0 to 1: how much of the pool may be unlike every labelled row."""
    clarity: float = 1
    """From 0 to 1: how much to expect of it before any label."""


@dataclass(frozen=True)
class Process:
    """The regression under the settings that suit its targets."""

    inducing: Features
    settings: Hyperparameters
    regression: Regression

    @classmethod
    def fit(
        cls,
        data: LabelledData,
        targets: Tensor,
        prior: PriorMean | None = None,
        contrast: Tensor | None = None,
    ) -> Self:
        """Regress centred ``targets``, [l, c], less the trusted share of a ``prior`` mean.

        ``contrast`` is how much each row counts in tuning.
        """
        rows = data.features
        expected = torch.zeros_like(targets) if prior is None else prior.at_labelled
        # Beside far heavier rows the others would look like noise.
        weights = (data.weights / data.weights.median()).clamp(max=_MAX_WEIGHT)
        contrast = torch.ones_like(weights) if contrast is None else contrast
        parts = (part[:MAX_TUNED] for part in (targets, expected, weights, contrast))
        settings = tune(rows[:MAX_TUNED], *parts, clarity=prior.clarity if prior else 1)
        residuals = targets - settings.trust * expected
        # Labels of one class must not lift it everywhere.
        if prior and prior.average_row is None:
            residuals -= prior.unknown * residuals.mean(0)
        if prior and prior.average_row is not None:
            rows = rows.followed_by(prior.average_row)
            residuals = pad(residuals, (0, 0, 0, 1))
            weights = pad(weights, (0, 1), value=_AVERAGE_ROW_WEIGHT)
        kernel = rows.kernel(inducing := rows[:MAX_INDUCING], settings.weights)
        regression = Regression(kernel[:MAX_INDUCING], kernel, residuals, weights / settings.noise)
        return cls(inducing, settings, regression)

    def posterior(
        self, extractors: list[FeatureExtractor], temperature: float, readout: Readout
    ) -> Posterior:
        """Return the finished model."""
        weights, noise, _ = self.settings
        explained = self.regression.explained()
        return Posterior(extractors, self.inducing, weights, noise, explained, temperature, readout)
