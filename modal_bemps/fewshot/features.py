"""Rows under several views, and the kernel between them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse
from sklearn.utils.extmath import safe_sparse_dot
from torch import Tensor
from torch.nn.functional import normalize

View: TypeAlias = Tensor | sparse.csr_matrix
"""[rows, width]. Rows have unit length, or a mean squared length that sets the kernel's range."""

CONSTANT = 0.1
"""The kernel's constant term, which lets labels move a class's score at all rows alike."""


@dataclass(frozen=True)
class Features:
    """Some rows under every view. Sparse views stay on the CPU."""

    views: list[View]
    device: torch.device

    def __len__(self) -> int:
        """Return the number of rows."""
        return int(self.views[0].shape[0])

    def __getitem__(self, rows: Any) -> "Features":
        """Return the rows at these positions."""
        return Features([view[rows] for view in self.views], self.device)

    @property
    def dtype(self) -> torch.dtype:
        """The precision that kernels are computed in."""
        is_double = any(view.dtype in (torch.float64, "float64") for view in self.views)
        return torch.float64 if is_double else torch.float32

    @cached_property
    def dense(self) -> Tensor:
        """The dense views side by side, with a mean squared length of about 1."""
        views = [view.to(self.dtype) for view in self.views if isinstance(view, Tensor)]
        empty = torch.empty(len(self), 0, dtype=self.dtype, device=self.device)
        return torch.cat([empty, *views], 1).div_(max(1, len(views)) ** 0.5)

    def joined(self, views: list[int]) -> Tensor:
        """Return these dense views side by side, with unit length."""
        parts = [normalize(self.views[at].to(self.dtype)) for at in views]
        return torch.cat(parts, 1) / len(parts) ** 0.5

    def average(self) -> "Features":
        """Return one row, the mean of these."""
        weights = sparse.csr_matrix(np.full((1, len(self)), 1 / len(self), np.float32))
        means = [
            view.mean(0, keepdim=True) if isinstance(view, Tensor) else weights @ view
            for view in self.views
        ]
        return Features(means, self.device)

    def followed_by(self, other: "Features") -> "Features":
        """Return these rows and then the other's."""
        views = [
            torch.cat([x, z]) if isinstance(x, Tensor) else sparse.vstack([x, z], "csr")
            for x, z in zip(self.views, other.views, strict=True)
        ]
        return Features(views, self.device)

    def dense_times(self, matrix: Tensor) -> Tensor:
        """Return ``dense @ matrix``, without copying the views."""
        views = [view.to(self.dtype) for view in self.views if isinstance(view, Tensor)]
        parts = zip(views, matrix.split([view.shape[1] for view in views]), strict=True)
        return torch.stack([view @ part for view, part in parts]).sum(0) / len(views) ** 0.5

    def products(self) -> Tensor:
        """Return the rows' dot products with each other: in the dense views, if there are any."""
        if self.dense.shape[1]:
            return self.dense @ self.dense.T
        return torch.stack([*self.kernels(self)]).mean(0)

    def kernels(self, other: "Features") -> Iterator[Tensor]:
        """Yield each view's kernel: ``exp(-|x - z|^2 / 2)`` if dense, and the cosine if sparse."""
        for x, z in zip(self.views, other.views, strict=True):
            if isinstance(x, Tensor):
                exponent = torch.addmm(z.norm(dim=1).square() / -2, x, z.T)
                kernel = (
                    exponent.sub_(x.norm(dim=1, keepdim=True).square() / 2).clamp_(-30, 0).exp_()
                )
            else:
                kernel = torch.from_numpy(
                    safe_sparse_dot(x, sparse.csr_matrix(z.T), dense_output=True)
                )
            yield kernel.to(self.device, self.dtype)

    def kernel(self, other: "Features", weights: list[float]) -> Tensor:
        """Return the weighted sum of the views' kernels and the constant, [rows, other rows]."""
        total = torch.full((len(self), len(other)), CONSTANT, dtype=self.dtype, device=self.device)
        if not len(other):
            return total
        for weight, kernel in zip(weights, self.kernels(other), strict=True):
            total.add_(kernel, alpha=weight)
        return total

    def diagonal(self, weights: list[float]) -> Tensor:
        """Return each row's kernel with itself. An empty sparse row adds nothing."""
        total = torch.full((len(self),), CONSTANT, dtype=self.dtype, device=self.device)
        for weight, view in zip(weights, self.views, strict=True):
            own = 1 if isinstance(view, Tensor) else view.multiply(view).sum(1).A1
            total += weight * torch.as_tensor(own, dtype=self.dtype, device=self.device)
        return total
