"""Any number of labels per row. Each label is a yes-or-no question of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, Self, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse

from modal_bemps.labels.arrays import (
    Labels,
    check_classes,
    check_labels,
    check_length,
    encode,
    join_labels,
)
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.classes import SingleLabel, rarest_class
from modal_bemps.rows.containers import Positions
from modal_bemps.rows.sentences import Spans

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


T = TypeVar("T", bound=LabelKind)


def label_kind_for(y: Any, otherwise: T) -> T | SingleLabel:
    """Return the kind of label that ``y`` holds, for a model that takes ``otherwise``."""
    if otherwise.name == "number" or otherwise.item != "row":
        return otherwise
    return MultiLabel(form) if (form := form_of(y)) else SingleLabel()


@dataclass(frozen=True)
class MultiLabel(SingleLabel):
    """Checked labels are a 0/1 matrix, or an array of lists or of sets. A vote is a chance."""

    form: Form = "matrix"
    threshold: float = 0.5
    """A label is predicted from this probability on."""

    name = "multi_label"
    is_multi_label = True
    needed_to_learn = "differing labels"

    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return the labels in this kind's form."""
        if self.form == "matrix":
            return check_matrix(y, n_rows, name, classes)
        return check_lists(y, n_rows, name, classes, set if self.form == "sets" else list)

    def join(self, known: Labels, new: Labels) -> Labels:
        """Refuse to mix 1 with "1", or matrices of different widths."""
        if known.shape[1:] != new.shape[1:]:
            raise ValueError(
                f"These labels have shape {new.shape}, but the earlier ones {known.shape}. Give "
                "every row a column for each label."
            )
        join_labels(self.flatten(known), self.flatten(new))
        return np.concatenate([known, new])

    def flatten(self, y: Labels) -> Labels:
        """Return every label that was given, end to end. A matrix's are its columns' numbers."""
        return y.nonzero()[1] if y.ndim == 2 else check_labels(list(chain.from_iterable(y)))

    def classes(self, y: Labels, declared: Any = None) -> Labels:
        """Return the labels, sorted, or for a matrix in the order of its columns."""
        if y.ndim == 1:
            return super().classes(y, declared)
        return np.arange(y.shape[1]) if declared is None else check_labels(list(declared))

    def codes(self, y: Labels, classes: Labels) -> NDArray[Any]:
        """Return the 0/1 matrix."""
        if y.ndim == 2:
            return y
        matrix = np.zeros((len(y), len(classes)), dtype=np.int64)
        matrix[Spans(map(len, y)).owners(), encode(self.flatten(y), classes)] = 1
        return matrix

    def strata(self, y: Labels) -> Labels:
        """Return a number for each row's rarest label."""
        return rarest_class(self.codes(y, self.classes(y)) > 0)

    def is_learnable(self, y: Labels) -> bool:
        """Tell whether two rows differ in their labels."""
        matrix = self.codes(y, self.classes(y))
        return bool((matrix != matrix[:1]).any())

    def seen(self, codes: NDArray[Any]) -> Positions:
        """Return the positions of the labels that have an example."""
        return np.flatnonzero(codes.any(0))

    def mean_vote(self, votes: NDArray[Any]) -> NDArray[np.float64]:
        """Return each label's probability."""
        return votes.mean(1, dtype=np.float64)

    def decode(self, probabilities: NDArray[np.float64], classes: Labels) -> Any:
        """Return the labels that reach the threshold, in the form that labels were given in."""
        is_given = probabilities >= self.threshold
        if self.form == "matrix":
            return is_given.astype(np.int64)
        container = set if self.form == "sets" else list
        return [container(classes[row].tolist()) for row in is_given]

    def tuned(self, probabilities: NDArray[Any], matrix: NDArray[Any]) -> Self:
        """Return this kind with the threshold that gives these rows the best micro F1.

        The probabilities must be made without the rows' own labels. At 0.5, rare labels would
        never be predicted.
        """
        if not matrix.any():
            return self
        order = np.argsort(-probabilities, axis=None, kind="stable")
        ranked = np.append(probabilities.ravel()[order], 0)
        f1 = matrix.ravel()[order].cumsum() / (np.arange(1, matrix.size + 1) + matrix.sum())
        best = np.where(ranked[:-1] > ranked[1:], f1, 0).argmax()  # A threshold can't split ties.
        return replace(self, threshold=float(ranked[best : best + 2].mean().clip(0.05, 0.5)))

    def accuracy(self, y: Any, predicted: Any, sample_weight: Any = None) -> float:
        """Return the share of rows that get exactly their labels. scikit-learn takes no lists."""
        if self.form == "matrix":
            return super().accuracy(y, predicted, sample_weight)
        pairs = zip(self.check(y, len(predicted)), predicted, strict=True)
        is_exact = [set(truth) == set(guess) for truth, guess in pairs]
        return float(np.average(is_exact, weights=sample_weight))

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Macro F1 is over the labels that the test set has or that are predicted."""
        every = classes if y.ndim == 2 else np.array([*{*classes.tolist(), *chain(*y)}])
        truth = self.codes(y, every := np.sort(every))
        P = np.zeros(truth.shape)
        P[:, slice(None) if y.ndim == 2 else encode(classes, every)] = outputs
        predicted = self.threshold <= P
        hits, sizes = (truth * predicted).sum(0), truth.sum(0) + predicted.sum(0)
        return {
            "f1_micro": float(2 * hits.sum() / max(1, sizes.sum())),
            "f1_macro": float((2 * hits / sizes.clip(min=1)).sum() / max(1, (sizes > 0).sum())),
            "brier": float(np.square(P - truth).sum(1).mean()),
        }
