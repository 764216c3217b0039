"""What the rest of the package needs to know about a kind of label."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from modal_bemps.labels.arrays import Labels
from modal_bemps.rows.containers import Rows, count
from modal_bemps.rows.sentences import Spans


class LabelKind(ABC):
    """A kind of label.

    Checked labels, ``y``, are an array with an entry per row. Models vote on *items*. An item is
    a row, unless a subclass says otherwise, as tags do with words.
    """

    item: ClassVar[str] = "row"
    name: ClassVar[Literal["class", "multi_label", "number"]]
    """What an item has."""
    is_numeric: ClassVar[bool] = False
    is_multi_label: ClassVar[bool] = False
    needed_to_learn: ClassVar[str]
    """What ``is_learnable`` asks for, in words."""

    @abstractmethod
    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return checked labels for so many rows. ``classes`` are the declared ones, if any."""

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

    @abstractmethod
    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Return how good a model's probabilities, or its numbers, are on a test set."""

    def share_changed(self, before: Any, after: Any) -> float:
        """Return the share of rows whose prediction differs."""
        pairs = zip(before, after, strict=True)
        return float(np.mean([_differ(old, new) for old, new in pairs]))

    def check_items(self, X: Rows, y: Labels, name: str = "y") -> None:  # noqa: B027
        """Raise unless each item of the checked rows has a label."""

    def spans(self, X: Rows) -> Spans:
        """Return where each row's items lie."""
        return Spans(np.ones(count(X), dtype=np.intp))

    def flatten(self, y: Labels) -> Labels:
        """Return a label per item."""
        return y

    def group(self, values: NDArray[Any], X: Rows) -> Any:
        """Return the items' values as users get them, row by row."""
        return values

    def map(self, function: Callable[[Any], Any], values: Any) -> Any:
        """Apply a function of the items' values to grouped values."""
        return function(values)

    def ungroup(self, values: Any) -> Any:
        """Undo ``group``."""
        return values


def _differ(old: Any, new: Any) -> bool:
    return bool((old != new).any() if isinstance(old, np.ndarray) else old != new)
