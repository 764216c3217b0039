"""Gaussian-process regression on the labels, and the tuning of its hyperparameters.

Every kind of label turns its labels into targets, and calls ``GaussianProcess.fit``.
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

from modal_bemps.fewshot.features import KERNEL_CONSTANT, FeatureExtractor, Features
from modal_bemps.fewshot.posterior import Posterior, Readout

# The most labelled rows that each step uses, so that time stays linear in the labels.
MAX_TUNED = 800
MAX_INDUCING = 2500
MAX_CALIBRATED = 3000


@dataclass(frozen=True)
class LabelledData:
    """Labelled rows in random order, so that any first few are a sample."""

    features: Features
    codes: Tensor
    """Class positions, [l]; a 0/1 matrix, [l, c]; or numbers, [l]."""
    weights: Tensor
    """[l]"""
    n_classes: int

    def first(self, n_rows: int) -> "LabelledData":
        """Return only so many of the rows."""
        rows = slice(n_rows)
        return LabelledData(
            self.features[rows], self.codes[rows], self.weights[rows], self.n_classes
        )

    @property
    def held_out(self) -> Tensor:
        """The positions of the rows that calibration leaves out one at a time, [h]."""
        return torch.arange(min(len(self.codes), MAX_CALIBRATED), device=self.codes.device)

    @property
    def held_out_features(self) -> Features:
        """The features of the held-out rows."""
        return self.features[:MAX_CALIBRATED]

    @property
    def held_out_weights(self) -> Tensor:
        """The weights of the held-out rows, [h], as multiples of the mean weight."""
        return self.weights[self.held_out] / self.weights.mean()


class Fit(NamedTuple):
    """What fitting any kind of label gives."""

    posterior: Posterior
    left_out: Tensor
    """[h, c]: the outputs at each held-out row, had it been left out."""
    weights: Tensor
    """[h]: how much each of those says about the pool. Rows that were searched for say less."""


class PriorMean(NamedTuple):
    """What is known of the targets without labels. Its mean over the pool is 0."""

    at_labelled: Tensor
    """[l, c]"""
    pool_mean: Features | None
    """The pool's mean row, if there is a pool. The process there is close to its mean over it."""
    uncovered_share: float
    """From 0 to 1: how much of the pool may be unlike every labelled row."""
    confidence: float = 1
    """From 0 to 1: how much to expect of this prior before any label."""


class Hyperparameters(NamedTuple):
    """What ``tune`` chooses, and the regression takes as given."""

    view_weights: list[float]
    """Each view's weight in the kernel. They sum to 1."""
    noise: float
    """The variance of a label about the process."""
    prior_trust: Tensor
    """[c], from 0 to 1: the factor on the prior mean."""


_JITTER = 1e-4
"""Keeps K_mm positive definite when rows nearly repeat and their kernel is in float32."""


class Regression:
    """The fit to ``targets``, [l, c], whose noise has variance ``1 / precision``, [l].

    The inducing rows are the first m labelled ones. With ``K_mm = L L^T``, a row's coordinates are
    ``phi = L^-1 k(m, row)``, and the process is ridge regression on them. So time is linear in l.
    """

    def __init__(self, K_mm: Tensor, K_lm: Tensor, targets: Tensor, precision: Tensor) -> None:
        self._dtype = K_mm.dtype  # Of the results. The work is in float64.
        self._identity = torch.eye(len(K_mm), dtype=torch.float64, device=K_mm.device)
        L = torch.linalg.cholesky(K_mm.double() + _JITTER * self._identity)
        self._whitening = torch.linalg.solve_triangular(L, self._identity, upper=False).T  # [m, m]

        # Rows are scaled so that their noise has variance 1.
        self._row_scale = precision.double().sqrt()[:, None]  # [l, 1]
        self._phi = (K_lm.double() @ self._whitening).mul_(self._row_scale)  # [l, m]
        self._targets = self._row_scale * targets  # [l, c]

        # The posterior of the ridge regression's weights.
        gram = self._phi.T @ self._phi + self._identity
        self._covariance = torch.cholesky_inverse(torch.linalg.cholesky(gram))  # [m, m]
        self._weights = self._covariance @ (self._phi.T @ self._targets)  # [m, c]

    def coefficients(self) -> Tensor:
        """Return a, [m, c], for the mean ``k(x, m) a``."""
        return (self._whitening @ self._weights).to(self._dtype)

    def explained(self) -> Tensor:
        """Return M, [m, m], for the covariance ``k(x, z) - k(x, m) M k(m, z)``."""
        M = self._whitening @ (self._identity - self._covariance) @ self._whitening.T
        return M.to(self._dtype)

    def leave_one_out(self, rows: Tensor) -> Tensor:
        """Return the mean at each of these labelled rows had it alone been left out, [h, c]."""
        residuals, _ = self._residuals_and_leverages(rows)
        means = (self._targets[rows] - residuals) / self._row_scale[rows]
        return means.to(self._dtype)

    def standardised_residuals(self, rows: Tensor) -> Tensor:
        """Return the leave-one-out residuals over their expected standard deviation, [h, c]."""
        residuals, leverages = self._residuals_and_leverages(rows)
        return residuals * (1 - leverages).sqrt()

    def coefficients_without(self, fold: Tensor) -> Tensor:
        """Return the coefficients had these labelled rows been left out together, [m, c]."""
        phi = self._phi[fold]  # [fold, m]
        influence = self._covariance @ phi.T  # [m, fold]
        hat_matrix = phi @ influence  # [fold, fold]
        identity = torch.eye(len(phi), dtype=phi.dtype, device=phi.device)
        fitted_residuals = self._targets[fold] - phi @ self._weights  # [fold, c]
        residuals = torch.linalg.solve(identity - hat_matrix, fitted_residuals)
        weights = self._weights - influence @ residuals  # [m, c]
        return (self._whitening @ weights).to(self._dtype)

    def _residuals_and_leverages(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return these rows' leave-one-out residuals, [h, c], and their leverages, [h, 1]."""
        phi = self._phi[rows]  # [h, m]
        influence = phi @ self._covariance  # [h, m]
        leverages = (influence * phi).sum(1, keepdim=True)
        residuals = (self._targets[rows] - phi @ self._weights) / (1 - leverages)
        n_labelled, n_inducing = self._phi.shape
        if n_labelled == n_inducing:
            return residuals, leverages

        # Other rows can still use a left-out row's inducing column, which a new row lacks. So
        # condition on that column's coefficient being 0.
        is_inducing = rows < n_inducing
        columns = self._whitening[rows[is_inducing]]  # They map the weights to those coefficients.
        remaining = 1 - leverages[is_inducing]
        covariance = (influence[is_inducing] * columns).sum(1, keepdim=True)  # With the row's mean.
        coefficient = columns @ self._weights - covariance * residuals[is_inducing]
        variance = (columns @ self._covariance * columns).sum(1, keepdim=True)
        left_out_variance = variance + covariance.square() / remaining
        residuals[is_inducing] += covariance / remaining * coefficient / left_out_variance
        return residuals, leverages


_MAX_ROW_WEIGHT = 10
"""Times the median. Beside far heavier rows the others would look like noise."""
_POOL_MEAN_WEIGHT = 30


@dataclass(frozen=True)
class GaussianProcess:
    """The regression under the hyperparameters that suit its targets."""

    inducing: Features
    hyperparameters: Hyperparameters
    regression: Regression

    @classmethod
    def fit(
        cls,
        data: LabelledData,
        targets: Tensor,
        prior: PriorMean | None = None,
        tuning_weights: Tensor | None = None,
        max_inducing: int | None = None,
    ) -> Self:
        """Regress centred ``targets``, [l, c], less the trusted part of a ``prior`` mean.

        ``tuning_weights``, [l], are how much each row's error counts in tuning.
        """
        rows = data.features
        row_weights = (data.weights / data.weights.median()).clamp(max=_MAX_ROW_WEIGHT)
        prior_means = torch.zeros_like(targets) if prior is None else prior.at_labelled
        if tuning_weights is None:
            tuning_weights = torch.ones_like(row_weights)
        hyperparameters = tune(
            rows[:MAX_TUNED],
            targets[:MAX_TUNED],
            prior_means[:MAX_TUNED],
            row_weights[:MAX_TUNED],
            tuning_weights[:MAX_TUNED],
            prior_confidence=prior.confidence if prior else 1,
        )

        residuals = targets - hyperparameters.prior_trust * prior_means  # [l, c]
        # Labels of one class must not lift it everywhere. So the pool's mean row counts as
        # labelled, with a residual of 0, or else the residuals are centred.
        if prior is not None and prior.pool_mean is not None:
            rows = rows.concatenate(prior.pool_mean)
            residuals = pad(residuals, (0, 0, 0, 1))
            row_weights = pad(row_weights, (0, 1), value=_POOL_MEAN_WEIGHT)
        elif prior is not None:
            residuals -= prior.uncovered_share * residuals.mean(0)

        inducing = rows[: max_inducing or MAX_INDUCING]
        K_lm = rows.kernel(inducing, hyperparameters.view_weights)
        precision = row_weights / hyperparameters.noise
        regression = Regression(K_lm[: len(inducing)], K_lm, residuals, precision)
        return cls(inducing, hyperparameters, regression)

    def kernel(self, rows: Features) -> Tensor:
        """Return the kernel between these rows and the inducing rows, [n, m]."""
        return rows.kernel(self.inducing, self.hyperparameters.view_weights)

    def posterior(
        self, extractors: list[FeatureExtractor], temperature: float, readout: Readout
    ) -> Posterior:
        """Return the finished model."""
        return Posterior(
            extractors=extractors,
            inducing=self.inducing,
            view_weights=self.hyperparameters.view_weights,
            noise=self.hyperparameters.noise,
            explained=self.regression.explained(),
            temperature=temperature,
            readout=readout,
        )


_DEFAULT_NOISE = 0.1
_MIN_NOISE = 0.003
_DEFAULT_TRUST = 0.7
_MIN_TRUST = 0.2
"""A prior that earns less than this does more harm than good, and gets none."""

# The precisions of normal priors around the defaults.
_LOG_PRECISION = 1.0  # On the log of each view's weight, and of the noise.
_LABELS_PRECISION = 1.0
_TRUST_PRECISION = 4.0


def tune(
    rows: Features,
    targets: Tensor,
    prior_means: Tensor,
    row_weights: Tensor,
    tuning_weights: Tensor,
    *,
    prior_confidence: float = 1,
) -> Hyperparameters:
    """Return the hyperparameters with the least leave-one-out error on ``targets``, [l, c].

    With ``A = (K + noise)^-1`` and targets R, row i's leave-one-out residual is ``(A R)_i / A_ii``.
    Only differences between the labelled rows are scored, since their mean shows how they were
    chosen. A few dozen labels say little, so each choice is shrunk toward a default.

    ``row_weights`` divide the noise, and a row's error counts by the product of its two weights.
    """
    n_views = len(rows.views)
    default_trust = prior_confidence * _DEFAULT_TRUST
    if len(rows) < 2 or tuning_weights.sum() < 1e-3:
        trust = targets.new_full(targets.shape[1:], default_trust)
        return Hyperparameters([1 / n_views] * n_views, _DEFAULT_NOISE, trust)

    kernels = torch.stack(list(rows.view_kernels(rows)), -1)  # [l, l, v]
    error_weights = row_weights * tuning_weights  # [l]
    class_counts = (targets > 0).sum(0)  # [c]
    # A class's only label can't show how labels carry over to other rows.
    is_only_label = ((targets > 0) & (class_counts == 1)).any(1)  # [l]
    n_informative = tuning_weights[~is_only_label].sum()

    def centred(values: Tensor) -> Tensor:
        return values - error_weights @ values / error_weights.sum()

    def weighted(values: Tensor) -> Tensor:
        """Return [l, c] values as a vector, [l c], whose squared length is their weighted error."""
        return (error_weights.sqrt()[:, None] * centred(values)).flatten()

    targets = centred(targets)
    prior_means = centred(prior_means)
    weighted_targets = weighted(targets)

    def evaluate(logs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the views' weights, the noise, the trust and the error at ``logs``, [v + 1]."""
        view_weights = logs[:-1].softmax(0)
        noise = _MIN_NOISE + _DEFAULT_NOISE * logs[-1].exp()
        K = kernels @ view_weights + KERNEL_CONSTANT + torch.diag(noise / row_weights)  # [l, l]
        A = torch.linalg.inv(K)
        # The leave-one-out mean is the labels' part plus the trust times the prior's part.
        labels_part = targets - A @ targets / A.diagonal()[:, None]  # [l, c]
        prior_part = A @ prior_means / A.diagonal()[:, None]  # [l, c]
        trust, error = _fit_trust(
            weighted(labels_part), weighted(prior_part), weighted_targets, default_trust
        )
        return view_weights, noise, trust, error

    def loss(logs: Tensor) -> Tensor:
        _, _, _, error = evaluate(logs)
        return n_informative * (error + 1e-3).log() + _LOG_PRECISION / 2 * logs.square().sum()

    best_logs = minimise(loss, kernels.new_zeros(n_views + 1), max_steps=12)
    view_weights, noise, trust, _ = evaluate(best_logs)

    # Names may add nothing to labels, and still be all that a class without labels has.
    no_labels = torch.zeros_like(weighted_targets)
    trust_alone, _ = _fit_trust(no_labels, weighted(prior_means), weighted_targets, default_trust)
    trust = trust + (trust_alone - trust).clamp(min=0) / (1 + class_counts)  # [c]
    return Hyperparameters(view_weights.tolist(), noise.item(), trust)


def _fit_trust(
    labels_part: Tensor, prior_part: Tensor, targets: Tensor, default: float
) -> tuple[Tensor, Tensor]:
    """Return the trust that least squares gives the prior, shrunk to the default, and the error.

    The labels' part gets a weight too. Regression shrinks it, which calibration will undo, and
    beside a shrunken part weak names would look more useful than they are.
    """
    X = torch.stack([labels_part, prior_part], 1)  # [l c, 2]
    precision = X.new_tensor([_LABELS_PRECISION, _TRUST_PRECISION])
    defaults = X.new_tensor([1, default])
    weights = torch.linalg.solve(X.T @ X + precision.diag(), X.T @ targets + precision * defaults)
    ratio = weights[1] / weights[0].clamp(min=0.5)
    trust = (ratio - _MIN_TRUST) / (1 - _MIN_TRUST)
    error = (targets - X @ weights).square().sum()
    return trust.clamp(0, 1), error


_THREADS = ThreadpoolController()


def minimise(loss: Callable[[Tensor], Tensor], start: Tensor, max_steps: int) -> Tensor:
    """Return the best point that L-BFGS finds from ``start``, with gradients from torch."""

    def value_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = start.new_tensor(values).requires_grad_()
        with torch.enable_grad():
            value = loss(point)
            (gradient,) = torch.autograd.grad(value, point)
        return value.item(), gradient.cpu().double().numpy()

    with _THREADS.limit(limits=1, user_api="blas"):  # SciPy's idle threads spin on torch's cores.
        result = optimize.minimize(
            value_and_gradient,
            start.cpu().double().numpy(),
            jac=True,
            method="L-BFGS-B",
            options={"maxfun": max_steps, "ftol": 1e-4},
        )
    return start.new_tensor(result.x)
