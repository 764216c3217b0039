"""Labels that are classes: one per row, unless a subclass says otherwise."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from modal_bemps.labels import estimates
from modal_bemps.labels.arrays import Labels, check_classes, check_labels, encode, join_labels
from modal_bemps.labels.base import LabelColumn, LabelKind, Outputs, Predictions
from modal_bemps.labels.cells import plain_label, respelled, split_labels
from modal_bemps.labels.estimates import Interval, SampleWeights
from modal_bemps.labels.metrics import measure
from modal_bemps.labels.names import ClassNames, names_among, without_joined
from modal_bemps.rows.containers import Positions, Rows
from modal_bemps.tables.cells import EXCLUDE, INCLUDE, Problems, folded

_LIKELY_ENOUGH = 0.2
"""A label that the model finds this likely is not doubted."""
_MARK = r"""["']?(?:[01](?:\.0*)?|true|false)["']?"""
_VECTOR = re.compile(
    rf"[\[(] *{_MARK}(?:(?:, *| +){_MARK})+ *[\])]|{_MARK}(?:[,;| ] *{_MARK}){{2,}}", re.IGNORECASE
)


class ClassLabel(LabelKind):
    """One class per row. In ``y``, classes are strings, booleans or whole numbers."""

    name = "class"
    min_classes = 2
    needed_to_learn = "two classes"
    metric = "accuracy"
    skip_is_wrong = True
    no_guess = ""
    certainty_column = "confidence"

    # Cells and labels

    def normalise(self, column: LabelColumn, problems: Problems) -> pd.Series:
        """Spell out numbered classes, other tools' words for them, and vectors of 0 and 1."""
        return _without_vectors(named_cells(column), column.declared, problems)

    def classes_among(self, cells: pd.Series) -> list[str]:
        """Return the classes that the cells show, without those that are several joined."""
        return without_joined(names_among(cells.tolist()))

    def parse(self, cell: str, classes: ClassNames) -> str | None:
        """Return the class that a cell means."""
        return classes.find(cell)

    def parse_guess(self, cell: str, names: ClassNames, classes: Sequence[str]) -> str | None:
        """Also read a 0 or 1 for each class."""
        marks = _marks(cell) if _VECTOR.fullmatch(cell.strip()) else []
        if len(marks) == len(classes) and not _list_classes_0_and_1([marks], classes, False):
            cell = json.dumps(list(compress(classes, marks)))
        return self.parse(cell, names)

    def why_not(self, cell: str, classes: ClassNames) -> str:
        """Say that the cell is no class, and which may be meant."""
        return classes.why_not(cell)

    def format(self, classes: Iterable[str]) -> str:
        """Return the label that has these classes."""
        (name,) = classes
        return name

    def classes_in(self, label: str) -> list[str]:
        """Return the one class."""
        return [label]

    def renamed(self, label: str, new_name: Callable[[str], str | None]) -> str | None:
        """Return the class's new name."""
        return new_name(label)

    def value(self, label: str) -> Any:
        """Return the class."""
        return label

    # y

    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return a label per row."""
        labels = check_labels(y, n_rows, name)
        if classes is not None:
            encode(labels, check_classes(classes), name)
        return labels

    def join(self, known: Labels, new: Labels) -> Labels:
        """Refuse to mix 1 with "1"."""
        return join_labels(known, new)

    def strata(self, y: Labels) -> Labels:
        """Return the classes themselves."""
        return y

    def is_learnable(self, y: Labels) -> bool:
        """Tell whether there are two classes."""
        return len(np.unique(self.flatten(y))) > 1

    def classes(self, y: Labels, declared: Any = None) -> Labels:
        """Return the classes, sorted."""
        return check_classes(self.flatten(y) if declared is None else declared)

    def codes(self, y: Labels, classes: Labels) -> NDArray[Any]:
        """Return each item's position among the classes."""
        return encode(self.flatten(y), classes)

    def seen(self, codes: NDArray[Any]) -> Positions:
        """Return the positions of the classes that have an example."""
        return np.unique(codes)

    # A fitted model's outputs

    def outputs(self, model: Any, rows: Rows) -> Outputs:
        """Return the model's probabilities."""
        return model.predict_proba(rows)

    def mean_vote(self, votes: NDArray[Any]) -> NDArray[np.float64]:
        """Return the probabilities for votes, [items, members, classes]."""
        mean = votes.mean(1, dtype=np.float64)
        return mean / mean.sum(1, keepdims=True)

    def decode(self, probabilities: NDArray[np.float64], classes: Labels) -> Labels:
        """Return the likeliest class."""
        return classes[probabilities.argmax(1)]

    def is_predicted(self, outputs: Outputs) -> NDArray[np.bool_]:
        """Return which classes each row gets, [rows, classes]."""
        return outputs.argmax(1)[:, None] == np.arange(outputs.shape[1])

    def is_labelled(self, y: Any, classes: Labels) -> NDArray[np.bool_]:
        """Return which classes each row has, [rows, classes]. Any others are left out."""
        return np.array(y, dtype=object)[:, None] == classes

    def predictions(self, model: Any, outputs: Outputs) -> Predictions:
        """Return the likeliest class, and its probability."""
        labels = self.decode(outputs, model.classes_)
        return Predictions(labels.tolist(), outputs.max(1).round(4).tolist())

    def prediction_columns(self, model: Any, rows: Rows, *, with_second: bool) -> dict[str, Any]:
        """Return the likeliest class and its probability, and if asked those of the next."""
        outputs = self.outputs(model, rows)
        labels, confidences = self.predictions(model, outputs)
        columns: dict[str, Any] = {"prediction": labels, self.certainty_column: confidences}
        if with_second:
            second = np.argsort(-outputs, axis=1, kind="stable")[:, 1]
            columns["second_prediction"] = model.classes_[second].tolist()
            columns["second_confidence"] = outputs[np.arange(len(outputs)), second].round(4)
        return columns

    def likelihoods(self, has_class: NDArray[np.bool_], outputs: Outputs) -> NDArray[np.float64]:
        """Return the probability of each row's class, or 0 for one that the model lacks."""
        return (outputs * has_class).sum(1)

    def doubts(self, model: Any, y: Any, outputs: Outputs) -> NDArray[np.float64]:
        """Return minus the log of each label's likelihood."""
        likelihoods = self.likelihoods(self.is_labelled(y, model.classes_), outputs)
        return -np.log(likelihoods.clip(min=1e-30))

    def least_doubt(self, doubts: Sequence[float]) -> float:
        """Return the doubt of a label that is just likely enough."""
        return -math.log(_LIKELY_ENOUGH)

    # Scores

    def accuracy(self, y: Any, predicted: Any, sample_weight: Any = None) -> float:
        """Return the share of rows that are predicted exactly."""
        from sklearn.metrics import accuracy_score

        return float(accuracy_score(y, predicted, sample_weight=sample_weight))

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Count a class that the model has never seen as one that it gives probability 0."""
        truth = self.flatten(y)
        all_classes = np.union1d(classes, truth)
        P = np.zeros((len(truth), len(all_classes)))
        P[:, encode(classes, all_classes)] = self.ungroup(outputs)
        return measure(P, encode(truth, all_classes))

    def estimate(
        self, labels: Sequence[str], predicted: Sequence[str], weights: SampleWeights
    ) -> Interval:
        """Return the accuracy."""
        pairs = zip(labels, predicted, strict=True)
        hits = [bool(label) and label == guess for label, guess in pairs]
        return estimates.accuracy(hits, weights)


def rarest_class(has_class: NDArray[np.bool_]) -> Labels:
    """Return each row's rarest class, from [rows, classes]. Rows with none share a number."""
    has_class = np.column_stack([has_class, ~has_class.any(1)])
    return np.where(has_class, has_class.sum(0), np.inf).argmin(1)


def named_cells(column: LabelColumn) -> pd.Series:
    """Return the cells with the file's numbers and other tools' words as the classes' names."""
    cells, declared, listed, _ = column
    wants_numbers = declared and _are_numbers(declared) and not _are_numbers(listed)
    if listed and not wants_numbers:
        cells = respelled(cells, {cell: _listed_name(cell, listed) for cell in cells.unique()})
    if declared:
        cells = respelled(cells, {cell: _declared_name(cell, declared) for cell in cells.unique()})
    return cells


def _are_numbers(classes: Sequence[str]) -> bool:
    return all(map(str.isdecimal, classes))


def _listed_name(cell: str, listed: list[str]) -> str:
    """Name a numbered class. Hugging Face counts from 0, and gives a row with no label -1."""
    names = {str(number): name for number, name in enumerate(listed)} | {"-1": ""}
    if cell.startswith("["):
        return json.dumps([names.get(number, number) for number in split_labels(cell)])
    return names.get(cell, cell)


def _declared_name(cell: str, declared: Sequence[str]) -> str:
    """Return the class that stands for a screening tool's decision, or else the cell."""
    if plain_label(cell) == "-1" and _are_numbers(declared):  # scikit-learn's mark for no label.
        return ""
    for synonyms in (INCLUDE, EXCLUDE):
        matches = [name for name in declared if folded(name) in synonyms]
        if cell == synonyms[0] and len(matches) == 1:
            return matches[0]
    return cell


def _without_vectors(
    cells: pd.Series, declared: Sequence[str] | None, problems: Problems
) -> pd.Series:
    """Return the cells with each vector of 0 and 1 as a list of the declared classes."""
    distinct = cells.unique()
    vectors = {cell: _marks(cell) for cell in distinct if _VECTOR.fullmatch(cell.strip())}
    has_other_labels = any(plain_label(cell) for cell in distinct if cell not in vectors)
    if _list_classes_0_and_1(list(vectors.values()), declared, has_other_labels):
        return cells
    classes = declared or ()
    for cell, marks in vectors.items():
        if len(marks) != len(classes):
            problems.add(
                (cells == cell).idxmax(),
                f"{cell[:60]} is a 0 or 1 for each of {len(marks)} classes. Name that many, in "
                "their order, with --classes.",
            )
    problems.raise_any()
    lists = {cell: json.dumps(list(compress(classes, marks))) for cell, marks in vectors.items()}
    return respelled(cells, lists)


def _marks(vector: str) -> list[bool]:
    return [mark[0] in "1tT" for mark in re.findall(r"\w[\w.]*", vector)]


def _list_classes_0_and_1(
    vectors: list[list[bool]], declared: Sequence[str] | None, has_other_labels: bool
) -> bool:
    """Tell whether cells such as [0, 1] are no vectors, but name two classes."""
    if not all(sorted(marks) == [False, True] for marks in vectors):
        return False
    if not declared:
        return has_other_labels
    are_ascending = all(marks[1] for marks in vectors)
    return {"0", "1"} <= set(declared) and (has_other_labels or are_ascending)
