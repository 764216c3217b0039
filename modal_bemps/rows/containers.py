"""Rows by position, in whatever container holds them."""

import copy
import sys
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

Rows: TypeAlias = Any
"""A list, tuple, NumPy or pandas array, Series, DataFrame, sparse matrix or tensor."""

Positions: TypeAlias = NDArray[np.intp]


def as_rows(X: Rows, name: str = "X") -> Rows:
    """Return ``X`` in a form that ``take`` and estimators accept, without copying the rows."""
    if isinstance(X, str | bytes):
        raise TypeError(f"{name} is one string, not a list of rows. Put it in a list.")
    if sparse.issparse(X):
        return X.tocsr()
    if isinstance(X, Sequence):
        return X if isinstance(X, list) else list(X)
    if not hasattr(X, "shape") and hasattr(X, "__array__"):
        X = np.asarray(X)
    if isinstance(X, Mapping) or len(getattr(X, "shape", ())) == 0:
        raise TypeError(
            f"{name} must hold rows in order, as a list, array, Series, DataFrame, sparse matrix "
            f"or tensor does; got {type(X).__name__}."
        )
    return X


def check_rows(X: Rows, name: str = "X") -> Rows:
    """Return ``as_rows(X)``, unless it has a missing value or a number among its texts."""
    X = as_rows(X, name)
    if holds_text(X):
        for position, row in enumerate(X):
            if not isinstance(row, str) and (row is None or row is pd.NA or _is_number(row)):
                raise _not_text(name, position, row)
    return X


def check_texts(X: Rows, name: str = "X") -> list[str]:
    """Return the texts in ``X``, which may be a table of one column."""
    X = as_rows(X, name)
    shape = tuple(getattr(X, "shape", ()))
    if shape[1:] == (1,) and not sparse.issparse(X):
        X = np.asarray(X, dtype=object)[:, 0]
    elif len(shape) > 1:
        raise ValueError(
            f"{name} must be texts, one per row, but has shape {shape}. From a table, "
            "pass the text column alone."
        )
    texts = list(X)
    for position, text in enumerate(texts):
        if not isinstance(text, str):
            raise _not_text(name, position, text)
    return texts


def not_empty(X: Rows, name: str) -> Rows:
    """Return ``X``, unless it has no rows."""
    if not count(X):
        raise ValueError(f"{name} is empty: it has 0 samples, and at least 1 is required.")
    return X


def holds_text(X: Rows) -> bool:
    """Tell whether any row is a string."""
    if not isinstance(X, list) and (len(X.shape) != 1 or is_tensor(X)):
        return False
    return any(isinstance(row, str) for row in X)


def is_tensor(value: object) -> bool:
    """Tell whether a value is a torch tensor, without importing torch, which takes seconds."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def count(X: Rows) -> int:
    """Return the number of rows."""
    return int(X.shape[0]) if hasattr(X, "shape") else len(X)


def take(X: Rows, positions: Positions) -> Rows:
    """Return the rows at ``positions`` in the same kind of container, whatever its index says."""
    if isinstance(X, pd.Series | pd.DataFrame):
        return X.iloc[positions]
    if isinstance(X, list):
        return [X[position] for position in positions.tolist()]
    return X[positions]


def copied(X: Rows) -> Rows:
    """Return rows that stay as they are when the caller changes ``X`` or a row of it."""
    if not isinstance(X, list):
        return take(X, np.arange(count(X)))
    return [row.clone() if is_tensor(row) else copy.copy(row) for row in X]


def join(known: Rows, new: Rows) -> Rows:
    """Return a copy of ``known`` followed by ``new``, in ``known``'s kind of container."""
    if sparse.issparse(known) or sparse.issparse(new):
        _check_same_width(known, new)
        return sparse.vstack([sparse.csr_matrix(known), sparse.csr_matrix(new)], format="csr")
    if isinstance(known, pd.DataFrame):
        return _join_frames(known, new)
    if isinstance(known, pd.Series) and isinstance(new, pd.Series):
        return pd.concat([known, new])
    if holds_text(known):
        new = check_texts(new, "The new rows")  # Iterating over a table gives its column names.
    if isinstance(known, list):
        if _is_table(known):
            _check_same_width(known, new)
        if isinstance(new, pd.DataFrame):
            new = new.to_numpy()
        return [*known, *new]
    if len(known.shape) == 1 and np.asarray(known[:0]).dtype.kind in "OUT":
        # An array of objects, since one of strings pads every text to the longest.
        return np.fromiter([*known, *new], dtype=object)
    _check_same_width(known, new)
    if is_tensor(known):
        return _join_tensors(known, new)
    return _keeping_precision(np.concatenate([known, new]), known.dtype)


def _join_frames(known: pd.DataFrame, new: Rows) -> pd.DataFrame:
    _check_same_width(known, new)
    if not isinstance(new, pd.DataFrame):
        new = pd.DataFrame(new, columns=known.columns)
    if set(new.columns) != set(known.columns):
        raise ValueError(
            f"The new rows have columns {list(new.columns)}, but the labelled rows have "
            f"{list(known.columns)}."
        )
    return _with_types_of(known, pd.concat([known, new]))


def _join_tensors(known: Any, new: Rows) -> Any:
    import torch

    if not is_tensor(new):
        new = torch.tensor(np.asarray(new))
    dtype = known.dtype if known.is_floating_point() else new.dtype
    return torch.cat([known, new.to(known.device, dtype)])


def _keeping_precision(joined: Any, dtype: Any) -> Any:
    """Return floats in ``dtype``, so that new Python floats don't widen a model's float32."""
    both_floats = dtype.kind == "f" and joined.dtype.kind == "f"
    return joined.astype(dtype) if both_floats and joined.dtype != dtype else joined


def _with_types_of(known: pd.DataFrame, joined: pd.DataFrame) -> pd.DataFrame:
    for at, dtype in enumerate(known.dtypes):
        column = joined.iloc[:, at]
        if isinstance(dtype, pd.CategoricalDtype) and column.dtype != dtype:
            categories = dtype.categories.union(column.dropna().unique(), sort=False)
            column = column.astype(pd.CategoricalDtype(categories, dtype.ordered))
        joined.isetitem(at, _keeping_precision(column, dtype))
    return joined


def _is_table(rows: list[Any]) -> bool:
    """Tell rows of numbers, all of one length, from texts and from ragged rows."""
    if not all(isinstance(row, list | tuple | np.ndarray) for row in rows):
        return False
    return len(rows) > 1 and len(set(map(len, rows))) == 1 and all(map(_is_number, rows[0]))


def _check_same_width(known: Rows, new: Rows) -> None:
    old_shape, new_shape = _row_shape(known), _row_shape(new)
    if old_shape != new_shape:
        raise ValueError(
            f"Each new row has shape {new_shape}, but each labelled row has shape {old_shape}. "
            "A single row still needs its own list: teach([row], [label])."
        )


def _row_shape(X: Rows) -> tuple[int, ...]:
    return tuple(np.shape(take(X, np.arange(1)))[1:])


def _is_number(value: object) -> bool:
    return isinstance(value, Number | np.bool_)


def _not_text(name: str, position: int, value: object) -> ValueError:
    return ValueError(
        f"{name} must be texts, but position {position} holds {value!r:.60} "
        f"({type(value).__name__}). Drop that row or replace it with a string."
    )
