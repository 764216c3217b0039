"""The expected fall in squared error, under a committee of regressors.

The votes are P[n, e] and R[j, e]. With cov the members' sample covariance,

    gain[n, j] = cov[n, j]^2 / (cov[n, n] + noise)
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_LEAST_NOISE = 0.1
"""As a share of the out-of-bag error. Deep trees can vary by more than their mean errs."""


def number_scores(P: Tensor, R: Tensor, noise: float) -> Tensor:
    """Return ``mean_j gain[n, j]``, with no n x j array."""
    U = _scaled(P, noise)
    V = _deviations(R)
    mean_outer = V.T @ V / len(R)  # [e, e]
    return (U @ mean_outer).mul_(U).sum(1).clamp_(min=0)


def number_vectors(P: Tensor, R: Tensor, noise: float) -> Tensor:
    """Return ``gain[n, j]``."""
    return (_scaled(P, noise) @ _deviations(R).T).square_()


def out_of_bag_mean(votes: NDArray[np.float64], is_held: NDArray[np.bool_]) -> np.ma.MaskedArray:
    """Return each row's mean over the members that didn't train on it, masked if there is none.

    ``is_held`` is [rows, members], and the votes may have a further axis.
    """
    is_used = np.broadcast_to((~is_held).T, votes.T.shape).T
    return np.ma.masked_array(votes, is_used).mean(1)


def out_of_bag_noise(votes: NDArray[np.float64], is_held: NDArray[np.bool_], y: NDArray) -> float:
    """Return the labels' noise: the out-of-bag squared error, less the members' variance."""
    errors = np.square(out_of_bag_mean(votes, is_held) - y).compressed()
    if not errors.size:
        return float(y.var())
    error = errors.mean()
    if votes.shape[1] < 2:
        return float(error)
    variance = votes.var(1, ddof=1).mean()
    return float(max(error - variance, _LEAST_NOISE * error))


def _deviations(P: Tensor) -> Tensor:
    offsets = P - P[:, :1]  # So that equal votes deviate by exactly zero.
    return (offsets - offsets.mean(1, keepdim=True)) / (P.shape[1] - 1) ** 0.5


def _scaled(P: Tensor, noise: float) -> Tensor:
    D = _deviations(P)
    label_variance = D.square().sum(1, keepdim=True) + noise
    return D / label_variance.sqrt_().clamp_(min=1e-300)
