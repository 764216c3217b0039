"""Checks on labels as estimators take them: all of one type, and given back as they came."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from modal_bemps.rows.containers import is_tensor

Labels: TypeAlias = NDArray[Any]


def check_labels(y: Any, n_rows: int | None = None, name: str = "y") -> Labels:
    """Return a new 1-D array of strings, booleans or whole numbers."""
    values = one_per_row(y, name)
    if n_rows is not None:
        check_length(len(values), n_rows, name)
    missing = np.flatnonzero(pd.isna(values))
    if missing.size:
        raise ValueError(f"{name} has a missing label (None or NaN) at position {missing[0]}.")
    if values.dtype == object and len(values):
        types = [_type_of(label, name) for label in values]
        if len(set(types)) > 1:
            other = next(position for position, type_ in enumerate(types) if type_ != types[0])
            raise ValueError(
                f"{name} has mixed label types: {values[0]!r} at position 0 and "
                f"{values[other]!r} at position {other}. Use one type for all labels."
            )
        values = np.array(values.tolist())
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must hold classes.")
    if values.dtype.kind == "f" and not _are_whole(values):
        raise ValueError(
            f"Unknown label type: continuous. {name} must hold classes, and has fractions or "
            "infinity. For numbers, use a regressor such as FewShotRegressor."
        )
    return values


def check_length(n_labels: int, n_rows: int, name: str) -> None:
    """Raise unless there are as many labels as rows."""
    if n_labels != n_rows:
        raise ValueError(
            f"X and {name} have inconsistent numbers of samples: {n_rows} rows and "
            f"{n_labels} labels."
        )


def check_classes(classes: Any) -> Labels:
    """Return the distinct classes, sorted. They may be the keys of a dict of descriptions."""
    names = list(classes) if isinstance(classes, Mapping) else classes
    return np.unique(check_labels(names, name="classes"))


def are_numbered(y: Any, declared: Any) -> bool:
    """Tell whether ``y`` has numbers from 0 in place of the declared classes.

    scikit-learn's ``cross_val_predict``, voting and stacking fit on such numbers.
    """
    is_numbers = isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.kind in "iu" and len(y) > 0
    if declared is None or not is_numbers:
        return False
    classes = check_classes(declared).tolist()
    numbers = set(y.tolist())
    if numbers <= set(classes) or not numbers <= set(range(len(classes))):
        return False
    # Among classes that are numbers themselves, a lone 0 is likelier to be a slip.
    return isinstance(classes[0], str) or {0, 1} <= numbers


def numbers_match(y: Labels, declared: Any) -> bool:
    """Tell whether numbered labels reach the last declared class, and warn if they don't."""
    n_classes = len(check_classes(declared))
    if y.max() < n_classes - 1:
        warnings.warn(
            f"The labels are numbers up to {y.max()}, and {n_classes} classes are declared. "
            "Which is which can't be told, so classes= is not used. Pass the classes as labels.",
            stacklevel=3,
        )
    return bool(y.max() == n_classes - 1)


def check_aligned(X: Any, y: Any, name: str = "y") -> None:
    """Raise when pandas would pair these rows and labels otherwise than their positions do."""
    if not (isinstance(X, pd.Series | pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)):
        return
    if len(X) == len(y) and X.index.tolist() != y.index.tolist() and set(X.index) == set(y.index):
        raise ValueError(
            f"{name} has the same index as the rows, but in another order. To pair them by index, "
            f"pass {name}.loc[X.index], and to pair them by position, {name}.to_numpy()."
        )


def check_not_blank(y: Labels, classes: Any) -> None:
    """Refuse a label that is probably a missing value turned into text, unless it is declared."""
    if y.dtype.kind not in "UT":
        return
    is_blank = np.isin(np.strings.lower(np.strings.strip(y)), ["", "nan", "<na>"])
    if classes is None and is_blank.any():
        position = is_blank.argmax()
        raise ValueError(
            f"The label {str(y[position])!r} at position {position} looks like a missing value. "
            "Drop the rows that have no label, or if it is a class, name it in classes=."
        )


def join_labels(known: Labels, new: Labels) -> Labels:
    """Return ``known`` followed by ``new``. NumPy alone would turn 1 into "1" without a word."""
    _check_same_type(new, known, "the earlier labels")
    return np.concatenate([known, new])


def encode(y: Labels, classes: Labels, name: str = "y") -> NDArray[np.int64]:
    """Return each label's position among ``classes``."""
    _check_same_type(y, classes, "the classes")
    codes = np.asarray(pd.Index(classes).get_indexer(y), dtype=np.int64)
    unknown = np.flatnonzero(codes < 0)
    if unknown.size:
        raise ValueError(
            f"{name} has the label {y.tolist()[unknown[0]]!r} at position {unknown[0]}, which is "
            f"not among the classes {classes.tolist()}. Correct it, or add it to classes=."
        )
    return codes


def one_per_row(y: Any, name: str) -> Labels:
    """Return a new 1-D array of whatever ``y`` holds."""
    if y is None:
        raise ValueError(f"Fitting requires {name} to be passed, but the target {name} is None.")
    y = densified(y)
    # As objects, so that a list's types are still there to be checked.
    values = np.array(y, dtype=object) if isinstance(y, list | tuple) else np.asarray(y).copy()
    if values.ndim == 0 or isinstance(y, Mapping):
        raise TypeError(f"{name} must be a list or array of labels, got {y!r:.60}.")
    if values.ndim == 2 and values.shape[1] == 1:
        from sklearn.exceptions import DataConversionWarning  # Slow to import.

        message = f"A column-vector {name} was passed when a 1d array was expected."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
        return values[:, 0]
    if values.ndim > 1:
        raise ValueError(
            f"{name} has shape {values.shape}, which is multi-label or multi-output, but this "
            "model, or its earlier labels, has one label per row."
        )
    return values


def densified(y: Any) -> Any:
    """Return a sparse matrix or a tensor as a NumPy array, and anything else as it is."""
    if sparse.issparse(y):
        return y.toarray()
    return y.detach().cpu().numpy() if is_tensor(y) else y


def _are_whole(values: Labels) -> bool:
    return bool(np.all(np.isfinite(values) & (values == np.floor(values))))


def _type_of(label: object, name: str) -> str:
    if isinstance(label, str):
        return "strings"
    if isinstance(label, bool | np.bool_):
        return "booleans"
    if isinstance(label, Real):
        return "numbers"
    if isinstance(label, list | tuple | set | np.ndarray):
        raise ValueError(
            f"{name} holds {label!r:.60}, which is multi-label, where one label is expected. For "
            "several labels per row, give every row a list from the start."
        )
    raise ValueError(
        f"Unknown label type {type(label).__name__} in {name}. Use strings, integers or booleans."
    )


def _check_same_type(y: Labels, reference: Labels, what: str) -> None:
    if len(y) and len(reference) and _type_of(y[0], "y") != _type_of(reference[0], "y"):
        raise ValueError(
            f"Mixed label types: these labels are {_type_of(y[0], 'y')}, such as "
            f"{y.tolist()[0]!r}, but {what} are {_type_of(reference[0], 'y')}."
        )
