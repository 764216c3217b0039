"""Any number of labels per row. Each label is a yes-or-no question of its own."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from modal_bemps.labels import estimates
from modal_bemps.labels.arrays import (
    Labels,
    check_classes,
    check_labels,
    check_length,
    densified,
    encode,
    join_labels,
)
from modal_bemps.labels.base import LabelColumn, Outputs, Predictions
from modal_bemps.labels.cells import SEPARATORS, is_empty_list, respelled, split_labels
from modal_bemps.labels.classes import ClassLabel, named_cells, rarest_class
from modal_bemps.labels.estimates import Interval, SampleWeights
from modal_bemps.labels.names import ClassNames, names_among
from modal_bemps.rows.containers import Positions, Rows
from modal_bemps.rows.texts import Spans
from modal_bemps.tables.cells import Problems, folded, unguarded

Form: TypeAlias = Literal["matrix", "lists", "sets"]

NONE = "(none)"
"""The label of a row to which no class applies."""
_NONE_SPELLINGS = (NONE, "none", "none apply")
_MOST_PARTS = 8
"""The most parts, with separators between them, that are tried as one class's name."""
_SETS = (set, frozenset)
_CONTAINERS = (list, tuple, np.ndarray, *_SETS)


@dataclass(frozen=True)
class MultiLabel(ClassLabel):
    """Checked labels are a 0/1 matrix, or an array of lists or of sets. A vote is a chance."""

    form: Form = "matrix"
    threshold: float = 0.5
    """A label is predicted from this probability on."""

    name = "multi_label"
    is_multi_label = True
    min_classes = 1
    needed_to_learn = "differing labels"
    metric = "micro F1"
    skip_is_wrong = False
    no_guess = NONE

    # Cells and labels

    def normalise(self, column: LabelColumn, problems: Problems) -> pd.Series:
        """Spell the cells as for one class, and empty lists as the user says they are meant."""
        cells = super().normalise(column, problems)
        if column.empty_lists is None:
            check_empty_lists(named_cells(column), problems, "no class applies")
        meaning = "" if column.empty_lists == "open" else NONE
        return respelled(cells, dict.fromkeys(filter(is_empty_list, cells.unique()), meaning))

    def classes_among(self, cells: pd.Series) -> list[str]:
        """Return the classes that any cell holds."""
        parts: list[str] = []
        for cell, n_rows in Counter(cells).items():
            parts += split_labels(unguarded(cell)) * n_rows
        return [name for name in names_among(parts) if folded(name) not in _NONE_SPELLINGS]

    def check_class_names(self, classes: Sequence[str]) -> None:
        """Refuse a name that holds the separator, or that is the word for no class."""
        for name in classes:
            if ";" in name or folded(name) == NONE:
                raise ValueError(
                    f"With several labels per row, no class can be called {NONE} or hold a "
                    f"semicolon, as {name!r} does. Rename it."
                )

    def parse(self, cell: str, classes: ClassNames) -> str | None:
        """Return the label for a list of classes, or for classes with any separator between."""
        whole = classes.find(cell)
        if whole:
            return whole
        if folded(cell) in _NONE_SPELLINGS or is_empty_list(cell):
            return NONE
        cell = unguarded(cell)
        if cell.lstrip().startswith(("[", "{")):
            names = [classes.find(part) for part in split_labels(cell)]
            if names and all(names):
                return self.format(filter(None, names))
        for separator in SEPARATORS:  # A class's own name may hold one, so each is tried.
            found = _longest_names(re.split(f"({separator})", cell), classes)
            if found:
                return self.format(found)
        return None

    def parse_guess(self, cell: str, names: ClassNames, classes: Sequence[str]) -> str | None:
        """Keep the classes in a list that also has something else."""
        label = super().parse_guess(cell, names, classes)
        if label is not None:
            return label
        known = [name for name in map(names.find, split_labels(cell)) if name]
        return self.format(known) if known else None

    def why_not(self, cell: str, classes: ClassNames) -> str:
        """Say what is wrong with the first part that is no class."""
        unknown = [part for part in split_labels(cell) if not classes.find(part)]
        return classes.why_not(unknown[0] if unknown else cell)

    def format(self, classes: Iterable[str]) -> str:
        """Return the classes, sorted, with semicolons between."""
        return ";".join(sorted(set(classes))) or NONE

    def classes_in(self, label: str) -> list[str]:
        """Undo ``format``."""
        return [] if label == NONE else label.split(";")

    def renamed(self, label: str, new_name: Callable[[str], str | None]) -> str:
        """Return the label that has the remaining classes."""
        return self.format(filter(None, map(new_name, self.classes_in(label))))

    def value(self, label: str) -> list[str]:
        """Return the list of classes."""
        return self.classes_in(label)

    def values(self, labels: Sequence[str], n_classes: int) -> Any:
        """Return an array of lists. With no label, only an empty matrix shows a model the kind."""
        if not labels:
            return np.zeros((0, n_classes))
        return np.fromiter(map(self.value, labels), object)

    def choices(self, classes: Sequence[str]) -> list[str]:
        """Return each class, and the word for none."""
        return [*classes, NONE]

    # y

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

    # A fitted model's outputs

    def mean_vote(self, votes: NDArray[Any]) -> NDArray[np.float64]:
        """Return each label's probability."""
        return votes.mean(1, dtype=np.float64)

    def decode(self, probabilities: NDArray[np.float64], classes: Labels) -> Any:
        """Return the labels that reach the threshold, in the form that labels were given in."""
        is_given = self.is_predicted(probabilities)
        if self.form == "matrix":
            return is_given.astype(np.int64)
        container = set if self.form == "sets" else list
        return [container(classes[row].tolist()) for row in is_given]

    def is_predicted(self, outputs: Outputs) -> NDArray[np.bool_]:
        """Return which labels reach the threshold, [rows, classes]."""
        return outputs >= self.threshold

    def is_labelled(self, y: Any, classes: Labels) -> NDArray[np.bool_]:
        """Return which classes are in each row's list, [rows, classes]."""
        names = classes.tolist()
        has_class = [[name in labels for name in names] for labels in y]
        return np.array(has_class, bool).reshape(len(y), len(names))

    def predictions(self, model: Any, outputs: Outputs) -> Predictions:
        """Return the labels that reach the threshold, and how sure the least sure answer is."""
        is_given = self.is_predicted(outputs)
        confidences = self.likelihoods(is_given, outputs).round(4).tolist()
        return Predictions(
            [self.format(model.classes_[row].tolist()) for row in is_given], confidences
        )

    def prediction_columns(self, model: Any, rows: Rows, *, with_second: bool) -> dict[str, Any]:
        """Return the prediction and its confidence. There is no second best."""
        return super().prediction_columns(model, rows, with_second=False)

    def likelihoods(self, has_class: NDArray[np.bool_], outputs: Outputs) -> NDArray[np.float64]:
        """Return the probability of each row's least likely yes or no."""
        return np.where(has_class, outputs, 1 - outputs).min(1)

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

    # Scores

    def accuracy(self, y: Any, predicted: Any, sample_weight: Any = None) -> float:
        """Return the share of rows that get exactly their labels. scikit-learn takes no lists."""
        if self.form == "matrix":
            return super().accuracy(y, predicted, sample_weight)
        pairs = zip(self.check(y, len(predicted)), predicted, strict=True)
        is_exact = [set(truth) == set(guess) for truth, guess in pairs]
        return float(np.average(is_exact, weights=sample_weight))

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Return F1 and Brier scores. Macro F1 is over the labels that are true or predicted."""
        if y.ndim == 2:
            truth, columns = y, np.arange(y.shape[1])
        else:
            all_classes = np.array(sorted({*classes.tolist(), *chain(*y)}))
            truth, columns = self.codes(y, all_classes), encode(classes, all_classes)
        P = np.zeros(truth.shape)
        P[:, columns] = outputs
        predicted = self.is_predicted(P)
        hits = (truth * predicted).sum(0)
        sizes = truth.sum(0) + predicted.sum(0)
        return {
            "f1_micro": float(2 * hits.sum() / max(1, sizes.sum())),
            "f1_macro": float((2 * hits / sizes.clip(min=1)).sum() / max(1, (sizes > 0).sum())),
            "brier": float(np.square(P - truth).sum(1).mean()),
        }

    def estimate(
        self, labels: Sequence[str], predicted: Sequence[str], weights: SampleWeights
    ) -> Interval:
        """Return the micro F1."""
        truth = list(map(self.classes_in, labels))
        return estimates.micro_f1(truth, list(map(self.classes_in, predicted)), weights)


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
    y = densified(y)
    if getattr(y, "ndim", 0) == 1 and y.dtype == object:
        y = list(y)
    matrix = np.array(y, dtype=None if hasattr(y, "shape") else object)
    if not len(matrix) and not n_rows and matrix.ndim < 2:
        return np.zeros((0, 0), dtype=np.int64)
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ValueError(
            f"{name} must be a 0/1 matrix with a column per label, as earlier labels were, but "
            f"has shape {matrix.shape}."
        )
    check_length(len(matrix), n_rows, name)
    bad = np.argwhere(~pd.DataFrame(matrix).isin([0, 1]).to_numpy())
    if bad.size:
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
    rows = list(y)
    check_length(len(rows), n_rows, name)
    known = None if classes is None else set(check_classes(classes).tolist())
    for position, row in enumerate(rows):
        if not isinstance(row, _CONTAINERS):
            raise ValueError(
                f"{name} is multi-label, but position {position} holds {row!r:.60}. Give each row "
                "a list of labels, and [] where none applies."
            )
        rows[position] = labels = check_labels(list(row), name=f"{name}[{position}]").tolist()
        unknown = [label for label in labels if known is not None and label not in known]
        if unknown:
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


def _longest_names(pieces: list[str], classes: ClassNames) -> list[str] | None:
    """Return the classes that pieces add up to, if any. Every second piece is a separator."""
    end_of_cell = len(pieces) + 1
    names_from: dict[int, list[str]] = {end_of_cell: []}
    for start in range(len(pieces) - 1, -1, -2):
        furthest = min(start + 2 * _MOST_PARTS, end_of_cell)
        for end in range(start + 2, furthest + 1, 2):
            if end not in names_from:
                continue
            text = "".join(pieces[start : end - 1])
            name = classes.find(text)
            if name:
                names_from[start] = [name, *names_from[end]]
            elif not text.strip():
                names_from[start] = names_from[end]
    return names_from.get(0)


def check_empty_lists(cells: pd.Series, problems: Problems, meaning: str) -> None:
    """Refuse [], which many tools write for an unseen row, unless those are blank here."""
    empty = [cell for cell in cells.unique() if "[]" in cell and is_empty_list(cell)]
    if empty and all(map(str.strip, cells.unique())):
        is_empty = cells.isin(empty)
        problems.add(
            is_empty.idxmax(),
            f"an empty list, as {is_empty.sum():,} of the rows have, could mean that {meaning} "
            "or that the row is not labelled yet. Pass --empty-lists none, or open.",
        )
