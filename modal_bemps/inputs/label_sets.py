"""Several labels per row, as a 0/1 matrix or as a list or set of labels for each row."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from modal_bemps.inputs.labels import Labels, check_classes, check_labels, check_length

Form: TypeAlias = Literal["matrix", "lists", "sets"]

_SETS = (set, frozenset)
_CONTAINERS = (list, tuple, np.ndarray, *_SETS)


def form_of(y: Any) -> Form | None:
    """Return how ``y`` holds several labels per row, or None if it holds one.

    >>> form_of([[0, 1], [1, 1]]), form_of([[0, 1], [2]]), form_of([{"a"}]), form_of([["a"]])
    ('matrix', 'lists', 'sets', None)
    """
    if len(getattr(y, "shape", ())) > 1:
        return "matrix" if y.shape[1] != 1 else None
    if not isinstance(y, list | tuple) and getattr(y, "dtype", None) != np.dtype(object):
        return None
    if not any(isinstance(row, _CONTAINERS) for row in y) or is_column_of_lists(y):
        return None
    if any(isinstance(row, _SETS) for row in y):
        return "sets"
    return "matrix" if _are_indicators(list(y), in_array=isinstance(y, np.ndarray)) else "lists"


def is_column_of_lists(y: Any) -> bool:
    """Tell whether ``y`` is like [["a"], ["b"]], which scikit-learn reads as a label per row."""
    if not isinstance(y, list | tuple) or not y:
        return False
    return all(isinstance(row, list | tuple | np.ndarray) and np.size(row) == 1 for row in y)


def with_named_columns(y: Any, classes: Any) -> tuple[Any, Any]:
    """Return labels and classes. A table's column names are its classes, in the declared order."""
    if not isinstance(y, pd.DataFrame) or y.shape[1] < 2 or y.columns.inferred_type != "string":
        return y, classes
    if classes is None:
        return y, y.columns.tolist()
    return y[list(classes)] if set(classes) == set(y.columns) else y, classes


def check_matrix(y: Any, n_rows: int, name: str, classes: Any) -> Labels:
    """Return a new integer array, [rows, labels]."""
    if isinstance(y, torch.Tensor):
        y = y.detach().cpu().numpy()
    y = y.toarray() if sparse.issparse(y) else y
    y = list(y) if getattr(y, "ndim", 0) == 1 and y.dtype == object else y
    matrix = np.array(y, dtype=None if hasattr(y, "shape") else object)
    if not len(matrix) and not n_rows and matrix.ndim < 2:
        return np.zeros((0, 0), dtype=np.int64)
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ValueError(
            f"{name} must be a 0/1 matrix with a column per label, as earlier labels were, but "
            f"has shape {matrix.shape}."
        )
    check_length(len(matrix), n_rows, name)
    if (bad := np.argwhere(~pd.DataFrame(matrix).isin([0, 1]).to_numpy())).size:
        raise ValueError(
            f"{name} is read as a multi-label matrix, which holds 0 and 1, but row {bad[0, 0]}, "
            f"column {bad[0, 1]} holds {matrix.item(*bad[0])!r}. Multi-output is not supported."
        )
    if classes is not None and not len(check_classes(classes)) == len(classes) == matrix.shape[1]:
        raise ValueError(
            f"{name} has {matrix.shape[1]} columns, so classes must be as many distinct names, in "
            f"their order, got {classes!r:.200}."
        )
    return matrix.astype(np.int64)


def check_lists(
    y: Any, n_rows: int, name: str, classes: Any, container: Callable[[Any], Any]
) -> Labels:
    """Return an array with each row's distinct labels, sorted, in a new ``container``."""
    if isinstance(y, str | Mapping) or not np.iterable(y) or getattr(y, "ndim", 1) != 1:
        raise ValueError(f"{name} must hold a list of labels for each row, got {y!r:.60}.")
    check_length(len(rows := list(y)), n_rows, name)
    known = None if classes is None else set(check_classes(classes).tolist())
    for position, row in enumerate(rows):
        if not isinstance(row, _CONTAINERS):
            raise ValueError(
                f"{name} is multi-label, but position {position} holds {row!r:.60}. Give each row "
                "a list of labels, and [] where none applies."
            )
        rows[position] = labels = check_labels(list(row), name=f"{name}[{position}]").tolist()
        if unknown := [label for label in labels if known is not None and label not in known]:
            raise ValueError(
                f"{name} has the label {unknown[0]!r} at position {position}, which is not among "
                "the classes. Correct it, or add it to classes=."
            )
    check_labels(list(chain.from_iterable(rows)), name=f"{name}, read end to end,")
    return np.fromiter((container(sorted(set(row))) for row in rows), object, len(rows))


def _are_indicators(rows: list[Any], *, in_array: bool) -> bool:
    if not all(isinstance(row, _CONTAINERS) and len(row) == len(rows[0]) > 1 for row in rows):
        return False
    if not pd.Series(list(chain.from_iterable(rows)), dtype=object).isin([0, 1]).all():
        return False
    # Checked lists come back sorted in an array, and there [0, 1] is two labels.
    return not in_array or any(list(row) != [0, 1] for row in rows)
