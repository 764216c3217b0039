"""The Brier gain when a label informs the rows that are similar to its own. Not the paper's.

Let rho in [0, 1] be the similarity of rows n and j. The label at n moves the prediction r at j that
share of the way to j's own label y, to ``q = r + rho (onehot(y) - r)``. With G the Brier score,

    gain[n, j] = sum_y r[y] G(q) - G(r) = rho[n, j]^2 u[j]        u[j] = 1 - sum_c r[c]^2

where u is the row's Brier uncertainty.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils.extmath import row_norms, safe_sparse_dot
from torch import Tensor

from modal_bemps.runtime.loops import blocks

SHARPNESS = 4
"""r is the mean vote to this power, renormalised, so that only near-ties count as uncertain."""


def brier_uncertainty(P: Tensor) -> Tensor:
    """Return u, the gain at each row from its own label: P [n, e, c] to [n]."""
    r = P.mean(1) ** SHARPNESS
    r /= r.sum(-1, keepdim=True)
    return (r * (1 - r)).sum(-1)


def cosine_similarity(vectors: Any, rows: NDArray[np.intp]) -> NDArray[np.floating[Any]]:
    """Return ``rho[rows, :]``: the cosines between the centred vectors, or 0 if negative."""
    # Sparse vectors must stay sparse: (u - m) . (v - m) = u . v - shift[u] - shift[v].
    mean = vectors.mean(0)
    shift = vectors @ mean - mean @ mean / 2
    rho = safe_sparse_dot(vectors[rows], vectors.T, dense_output=True) - shift[rows, None] - shift
    norms = np.sqrt((row_norms(vectors, squared=True) - 2 * shift).clip(min=0))
    norms[norms == 0] = np.inf
    rho /= norms[rows, None]
    rho /= norms
    rho[np.arange(len(rows)), rows] = 1  # Also where the vector is zero.
    return rho.clip(0, 1, out=rho)


def scale_by_range(features: Any) -> Any:
    """Divide each column by its range. What is not finite becomes the column's mean."""
    if sparse.issparse(features):
        return _scale_sparse(features)
    return _scale_dense(features)


def _scale_dense(features: NDArray[Any]) -> NDArray[np.float32]:
    result = np.empty(features.shape, dtype=np.float32)
    for columns in blocks(features.shape[1], len(features)):
        values = np.ma.masked_invalid(features[:, columns])
        values -= values.min(0)
        values /= values.max(0)  # This masks the constant columns.
        result[:, columns] = (values - values.mean(0)).filled(0)
    return result


def _scale_sparse(features: Any) -> Any:
    """Scale the columns whose range includes 0 without centring them, so that they stay sparse."""
    X = sparse.csc_array(features, dtype=np.float64)
    low = X.min(0).toarray().ravel()
    high = X.max(0).toarray().ravel()
    around_zero = np.isfinite(low) & np.isfinite(high) & (low <= 0) & (high >= 0)
    used = around_zero & (low < high)
    scaled = X[:, used].multiply(1 / (high[used] - low[used]))
    others = sparse.csr_array(_scale_dense(X[:, ~around_zero].toarray()))
    return sparse.hstack([scaled, others], format="csr")
