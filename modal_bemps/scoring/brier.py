"""CoreMSE in closed form, in time linear in both pools.

With ``U[n] = D[n] / sqrt(m[n])``, ``A[n] = U[n] U[n]^T`` and ``B[j] = V[j] V[j]^T``, both E x E,

    gain[n, j] = <A[n], B[j]> / E^2

so the mean over j, and the inner products between gain vectors, need only sums over B.

To second order CoreLog has the same form, with ``V[j] / sqrt(2 r[j])`` in place of ``V[j]``.
``deviations`` maps the votes at j to either.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from modal_bemps.runtime.blocks import blocks
from modal_bemps.runtime.devices import block_size
from modal_bemps.scoring.votes import centred, normalised, reciprocal

Deviations: TypeAlias = Callable[[Tensor], Tensor]


def brier_deviations(R: Tensor) -> Tensor:
    """Return V."""
    return centred(R)[1]


def log_deviations(R: Tensor) -> Tensor:
    """Return ``V / sqrt(2 r)``."""
    r, V = centred(R)
    return V.mul_(reciprocal(2 * r).sqrt_())


def quadratic_scores(deviations: Deviations, P: Tensor, R: Tensor, device: torch.device) -> Tensor:
    """Return ``<A[n], mean_j B[j]> / E^2`` without building any A[n] or B[j]."""
    _, members, classes = P.shape
    mean_B = torch.zeros(members, members, dtype=torch.float64, device=device)
    for block in _blocks(R, members * classes, device):
        V = deviations(block).mT.flatten(0, 1)  # [j c, e]
        mean_B += V.T @ V / len(R)
    scores = []
    for block in _blocks(P, members * classes, device):
        U = _scaled(block).mT.flatten(0, 1)  # [n y, e]
        scores.append((U @ mean_B).mul_(U).view(len(block), -1).sum(1))
    return torch.cat(scores).clamp_(min=0)


def short_length(members: int) -> int:
    """Return the most dimensions that the gain vectors of so many members can span."""
    return members * (members - 1) // 2


def short_vector_map(
    deviations: Deviations, R: Tensor, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Return a map from votes to short vectors with the gain vectors' lengths and distances.

    With a and b the flattened A and B, and ``L L^T = sum_j b[j] b[j]^T``, these are
    ``L^T a[n] / E^2``. k-means on them is the same k-means.
    """
    _, members, classes = R.shape
    row_size = members * max(members, classes)
    upper, lower = torch.triu_indices(members, members, device=device)
    # Half of a symmetric matrix suffices, if what is off the diagonal counts twice.
    weights = (1 + (upper != lower).double()).sqrt()

    def flat_outer(x: Tensor) -> Tensor:
        return (x @ x.mT).flatten(1).index_select(1, upper * members + lower) * weights

    gram = weights.new_zeros(len(weights), len(weights))
    for block in _blocks(R, row_size, device):
        b = flat_outer(deviations(block))
        gram += b.T @ b
    values, directions = torch.linalg.eigh(gram)  # Singular, so no Cholesky factor.
    kept = values >= 1e-12 * values[-1]
    L = directions[:, kept] * values[kept].sqrt()
    return lambda P: torch.cat([flat_outer(_scaled(x)) @ L for x in _blocks(P, row_size, device)])


def _scaled(P: Tensor) -> Tensor:
    """Return U / E."""
    m, D = centred(P)
    return D.mul_(reciprocal(m).sqrt_() / P.shape[1])


def _blocks(P: Tensor, row_size: int, device: torch.device) -> Iterator[Tensor]:
    for rows in blocks(len(P), row_size, block_size(device) // 2):
        yield normalised(P[rows], device)
