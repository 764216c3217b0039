"""Gaussian-process regression through inducing rows. Where they are all rows, it is exact.

With ``K_mm = L L^T``, a row's coordinates are ``phi = L^-1 k(m, row)``, and the process is ridge
regression on them. So time is linear in the labelled rows.
"""

import torch
from torch import Tensor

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
