"""All that the rest of the package needs to know about a kind of label.

A label takes four forms:

    cell      whatever a file or a person spelled, such as " Billing| 2.0"
    label     its one spelling as text, which a campaign stores: "2;billing"
    y         labels as estimators take them, an array with an entry per row: [["2", "billing"]]
    outputs   what a model says: [rows, classes] of probabilities, or [rows, 1] of anything else

Models vote on *items*. An item is a row, unless a kind says otherwise, as tags do with words.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.estimates import ClassScore, Interval, SampleWeights, class_scores
from modal_bemps.labels.names import ClassNames
from modal_bemps.rows.containers import Rows, count
from modal_bemps.rows.texts import Spans
from modal_bemps.tables.cells import Problems

Outputs: TypeAlias = NDArray[np.float64]
EmptyLists: TypeAlias = Literal["none", "open"] | None
"""Whether [] means that no class applies or that the row is open, if the user has said."""


class LabelColumn(NamedTuple):
    """A table's cells of labels, and what is known of them."""

    cells: pd.Series
    declared: Sequence[str] | None
    """The classes that the user named."""
    listed: list[str]
    """The classes in the file's own metadata."""
    empty_lists: EmptyLists


class Predictions(NamedTuple):
    """A label for each row, and the model's confidence in it where the kind has one."""

    labels: list[str | None]
    confidences: list[float | None]


class LabelKind(ABC):
    """A kind of label, such as one class per row or a number."""

    name: ClassVar[str]
    """What a campaign stores it as."""
    item: ClassVar[str] = "row"
    is_numeric: ClassVar[bool] = False
    is_multi_label: ClassVar[bool] = False
    has_offsets: ClassVar[bool] = False
    """Whether a label points into its row's text, and means nothing without it."""
    min_classes: ClassVar[int]
    needed_to_learn: ClassVar[str]
    """What ``is_learnable`` asks for, in words."""
    metric: ClassVar[str]
    """What ``estimate`` measures, in words."""
    skip_is_wrong: ClassVar[bool] = False
    """Whether every prediction for a skipped row counts as an error."""
    no_guess: ClassVar[str | None] = None
    """What ``estimate`` takes for a row with no prediction, or None if it can't score one."""
    certainty_column: ClassVar[str]
    """The column that stands beside a prediction in an export."""

    # Cells and labels

    @abstractmethod
    def normalise(self, column: LabelColumn, problems: Problems) -> pd.Series:
        """Return the cells, spelled so that ``parse`` can read each without the others."""

    @abstractmethod
    def classes_among(self, cells: pd.Series) -> list[str]:
        """Return the classes that normalised cells show."""

    def check_class_names(self, classes: Sequence[str]) -> None:  # noqa: B027
        """Raise for a name that this kind's labels could not spell."""

    @abstractmethod
    def parse(self, cell: str, classes: ClassNames) -> str | None:
        """Return the label that a cell means, or None if there is not exactly one."""

    def parse_guess(self, cell: str, names: ClassNames, classes: Sequence[str]) -> str | None:
        """Return the label that a weak label means, or as much of it as is plain."""
        return self.parse(cell, names)

    @abstractmethod
    def why_not(self, cell: str, classes: ClassNames) -> str:
        """Say what is wrong with a cell that means no label."""

    def check_fits(self, label: str, text: str) -> None:  # noqa: B027
        """Raise a ValueError, worded as ``why_not`` does, unless a text can have this label."""

    def describe(self, label: str, text: str) -> str:
        """Return a text's label as people read it."""
        return label

    @abstractmethod
    def classes_in(self, label: str) -> list[str]:
        """Return the classes in a label."""

    @abstractmethod
    def renamed(self, label: str, new_name: Callable[[str], str | None]) -> str | None:
        """Return a label with its classes renamed. A new name of None drops the class."""

    @abstractmethod
    def value(self, label: str) -> Any:
        """Return a label as an entry of ``y``."""

    def vector(self, label: str, classes: Sequence[str]) -> NDArray[np.float64]:
        """Return a label as a model's outputs would be if it were sure of it."""
        return np.isin(classes, self.classes_in(label)).astype(np.float64)

    def values(self, labels: Sequence[str], n_classes: int) -> Any:
        """Return labels as ``y``."""
        return [self.value(label) for label in labels]

    def exported(self, labels: pd.Series) -> pd.Series:
        """Return a column of labels with the type that it has in a user's DataFrame."""
        return labels

    def choices(self, classes: Sequence[str]) -> list[str]:
        """Return the labels that a drop-down list offers."""
        return list(classes)

    # y

    @abstractmethod
    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return checked labels for so many rows. ``classes`` are the declared ones, if any."""

    def check_items(self, X: Rows, y: Labels, name: str = "y") -> None:  # noqa: B027
        """Raise unless each item of the checked rows has a label."""

    @abstractmethod
    def join(self, known: Labels, new: Labels) -> Labels:
        """Return ``known`` followed by ``new``, if they are of one type."""

    @abstractmethod
    def strata(self, y: Labels) -> Labels:
        """Return a value per row to stratify samples by."""

    @abstractmethod
    def is_learnable(self, y: Labels) -> bool:
        """Tell whether these labels give a model anything to learn."""

    @abstractmethod
    def classes(self, y: Labels, declared: Any = None) -> Labels:
        """Return what a model's outputs stand for."""

    @abstractmethod
    def codes(self, y: Labels, classes: Labels) -> NDArray[Any]:
        """Return the items' labels as numbers."""

    # Items

    def spans(self, X: Rows) -> Spans:
        """Return where each row's items lie."""
        return Spans(np.ones(count(X), dtype=np.intp))

    def flatten(self, y: Labels) -> Labels:
        """Return a label per item."""
        return y

    def group(self, values: NDArray[Any], X: Rows) -> Any:
        """Return the items' values as users get them, row by row."""
        return values

    def ungroup(self, values: Any) -> Any:
        """Undo ``group``."""
        return values

    def map(self, function: Callable[[Any], Any], values: Any) -> Any:
        """Apply a function of the items' values to grouped values."""
        return function(values)

    # A fitted model's outputs

    @abstractmethod
    def outputs(self, model: Any, rows: Rows) -> Outputs:
        """Return the model's outputs at these rows."""

    @abstractmethod
    def predictions(self, model: Any, outputs: Outputs) -> Predictions:
        """Return the labels that the model's outputs mean."""

    @abstractmethod
    def prediction_columns(self, model: Any, rows: Rows, *, with_second: bool) -> dict[str, Any]:
        """Return the columns that a table gets, with the second best where there is one."""

    @abstractmethod
    def doubts(self, model: Any, y: Any, outputs: Outputs) -> NDArray[np.float64]:
        """Return how much the outputs speak against each row's label."""

    @abstractmethod
    def least_doubt(self, doubts: Sequence[float]) -> float:
        """Return the doubt above which a label is likely wrong, given all rows' doubts."""

    # Scores

    @abstractmethod
    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Return how good a model's probabilities, or its numbers, are on a test set."""

    @abstractmethod
    def estimate(
        self, labels: Sequence[str], predicted: Sequence[str], weights: SampleWeights
    ) -> Interval:
        """Return the ``metric`` with its interval, from a weighted sample of rows."""

    def class_scores(
        self, classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str]
    ) -> dict[str, ClassScore]:
        """Count each class's rows. A skipped row's label is empty."""
        truth = [self.classes_in(label) if label else [] for label in labels]
        return class_scores(classes, truth, list(map(self.classes_in, predicted)))

    def share_changed(self, before: Any, after: Any) -> float:
        """Return the share of rows whose prediction differs."""
        pairs = zip(before, after, strict=True)
        return float(np.mean([_differ(old, new) for old, new in pairs]))


def _differ(old: Any, new: Any) -> bool:
    return bool((old != new).any() if isinstance(old, np.ndarray) else old != new)
