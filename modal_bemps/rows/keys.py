"""A number for each row's content, the same in every container and process."""

import hashlib
import pickle
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from modal_bemps.rows.containers import Rows, count, is_tensor
from modal_bemps.runtime.loops import blocks

Keys = NDArray[np.uint64]


def content_keys(X: Rows) -> Keys:
    """Return a 64-bit hash per row. Copies of a row, and in practice only they, share one."""
    n_rows = count(X)
    if sparse.issparse(X):
        weights = _column_weights(X.shape[1])
        parts = [_sparse_keys(X[rows], weights) for rows in blocks(n_rows, X.nnz // n_rows)]
    else:
        sliceable = X.iloc if isinstance(X, pd.Series | pd.DataFrame) else X
        width = int(np.prod(X.shape[1:])) if hasattr(X, "shape") else _size(X[0])
        parts = [_dense_keys(sliceable[rows]) for rows in blocks(n_rows, 8 * width)]
    return np.concatenate(parts)


def hash_keys(keys: Keys) -> Keys:
    """Return a hash of each key, 0 for 0."""
    hashes = pd.util.hash_array(keys.ravel(), categorize=False)
    return np.asarray(hashes).reshape(keys.shape)


def _size(row: object) -> int:
    return len(row) if isinstance(row, list | tuple) else int(np.size(np.asarray(row, object)))


def _column_weights(width: int) -> Keys:
    return hash_keys(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)


def _value_keys(values: NDArray[np.generic]) -> Keys:
    # Adding zero turns -0.0 into 0.0. Zeros add nothing to a key, so sparse and dense rows agree.
    return hash_keys(np.add(values, 0.0, dtype=np.float64, order="C").view(np.uint64))


def _sparse_keys(X: sparse.csr_matrix, weights: Keys) -> Keys:
    terms = np.concatenate([np.zeros(1, np.uint64), _value_keys(X.data) * weights[X.indices]])
    return np.diff(np.cumsum(terms)[X.indptr])


def _dense_keys(X: Rows) -> Keys:
    if is_tensor(X):
        X = X.detach().cpu().double()
    if not isinstance(X, list):
        X = np.asarray(X)
    elif _is_numeric_table(X):
        X = np.array(X)
    if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        table = X.reshape(len(X), -1)
        return _value_keys(table) @ _column_weights(table.shape[1])
    digests = b"".join(hashlib.blake2b(_content(row), digest_size=8).digest() for row in X)
    return np.frombuffer(digests, dtype="<u8")


def _is_numeric_table(rows: list[object]) -> bool:
    shapes = set(map(_numeric_shape, rows))
    return len(shapes) == 1 and None not in shapes


def _numeric_shape(row: object) -> tuple[int, ...] | None:
    """Return a row's shape, or None unless it holds only numbers."""
    if isinstance(row, np.ndarray):
        return row.shape if row.dtype.kind in "biuf" else None
    if isinstance(row, list | tuple):
        return (len(row),) if all(isinstance(cell, Number) for cell in row) else None
    return () if isinstance(row, Number) else None


def _content(value: Any) -> bytes:
    """Return the bytes that identify a value, whatever container it came in."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, np.ndarray) and value.ndim > 1 and value.dtype.kind in "biuf":
        return repr(value.shape).encode() + value.astype("<f8").tobytes()  # Faster than a list.
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        value = value.tolist()
        if isinstance(value, str):
            return _content(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # One missing value turns a whole column of integers into floats.
    if isinstance(value, dict):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        return b"".join(b"%d:%b" % (len(part), part) for part in map(_content, value))
    try:
        return pickle.dumps(value)  # Hashed, never loaded.
    except (pickle.PicklingError, TypeError, AttributeError):
        return repr(value).encode()
