"""A tag for each word of a sentence, and the entities that tags mark."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modal_bemps.labels.arrays import Labels, check_classes, check_labels, encode, join_labels
from modal_bemps.labels.classes import ClassLabel, rarest_class
from modal_bemps.rows.containers import Rows
from modal_bemps.rows.texts import Spans, as_lists

OUTSIDE = "O"

_PREFIXED = re.compile(r"([BIMELSU])(?:$|[-_])(.*)", re.DOTALL)
_OPENS, _CLOSES = "BSU", "ELSU"


def entity_f1(truth: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]) -> float:
    """Return the F1 over all sentences' entities. It is 0 where there is none."""
    real, found = (
        {(position, *entity) for position, tags in enumerate(rows) for entity in entities(tags)}
        for rows in (truth, predicted)
    )
    return 2 * len(real & found) / max(1, len(real) + len(found))


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield (type, start, stop) from tags in IO, IOB1, IOB2, BIOES, BMES or BILOU, or bare types.

    >>> list(entities(["I-PER", "I-PER", "B-PER", "O", "LOC"]))
    [('PER', 0, 2), ('PER', 2, 3), ('LOC', 4, 5)]
    """
    start, parts = 0, [_parts(tag) for tag in [*tags, OUTSIDE]]
    for stop, ((prefix, kind), (next_prefix, next_kind)) in enumerate(pairwise(parts), 1):
        if kind != next_kind or prefix in _CLOSES or next_prefix in _OPENS:
            if kind != OUTSIDE:
                yield kind, start, stop
            start = stop


def _parts(tag: str) -> tuple[str, str]:
    match = _PREFIXED.fullmatch(tag)
    return (match[1], match[2]) if match else ("I", tag)


class WordTags(ClassLabel):
    """Checked tags are an array of lists, and each word is an item with a class."""

    item = "word"

    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return a list of tags per sentence, all of one type."""
        rows = as_lists(y, name, "tags")
        if len(rows) != n_rows:
            raise ValueError(
                f"There are {n_rows} sentences, but {name} has {len(rows)} lists of tags."
            )
        tags = np.fromiter(rows, dtype=object, count=len(rows))
        try:
            self.flatten(tags)
        except ValueError:
            _raise_with_position(rows, name)
            raise
        if classes is not None:
            _check_declared(rows, check_classes(classes), name)
        return tags

    def check_items(self, X: Rows, y: Labels, name: str = "y") -> None:
        """Raise unless every word has one tag."""
        for position, (words, row) in enumerate(zip(X, y, strict=True)):
            if len(words) != len(row):
                raise ValueError(
                    f"The sentence at position {position} has {len(words)} words, but {name} "
                    f"gives it {len(row)} tags. Give one tag per word: {words!r:.200}"
                )

    def join(self, known: Labels, new: Labels) -> Labels:
        """Refuse to mix 1 with "1"."""
        join_labels(self.flatten(known), self.flatten(new))
        return np.concatenate([known, new])

    def strata(self, y: Labels) -> Labels:
        """Return a number for each sentence's rarest tag."""
        classes, codes = np.unique(self.flatten(y), return_inverse=True)
        has_tag = np.zeros((len(y), len(classes)), dtype=bool)
        has_tag[self.spans(y).owners(), codes] = True
        return rarest_class(has_tag)

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Add entity F1 where the tags mark entities."""
        metrics = super().metrics(y, outputs, classes)
        if OUTSIDE in self.flatten(y).tolist():
            predicted = self.map(lambda P: self.decode(P, classes), outputs)
            metrics["entity_f1"] = entity_f1(y, predicted)
        return metrics

    def spans(self, X: Rows) -> Spans:
        """Return where each sentence's words lie."""
        return Spans(map(len, X))

    def flatten(self, y: Labels) -> Labels:
        """Return all tags end to end."""
        return check_labels(list(chain.from_iterable(y)))

    def group(self, values: NDArray[Any], X: Rows) -> list[Any]:
        """Return a list of tags, or an array of probabilities, for each sentence."""
        return [part.tolist() if part.ndim == 1 else part for part in self.spans(X).split(values)]

    def map(self, function: Callable[[Any], Any], values: Any) -> list[Any]:
        """Apply a function of the words' values to each sentence's."""
        return self.group(function(self.ungroup(values)), values)

    def ungroup(self, values: Any) -> Any:
        """Return the words' values end to end."""
        return np.concatenate(values)


def _raise_with_position(rows: list[list[Any]], name: str) -> None:
    first = next(row for row in rows if row)[:1]
    for position, row in filter(itemgetter(1), enumerate(rows)):
        try:
            join_labels(check_labels(first, name="it"), check_labels(row, name="it"))
        except ValueError as error:
            raise ValueError(
                f"{name} has a bad tag in the sentence at position {position}: {error}"
            ) from None


def _check_declared(rows: list[list[Any]], classes: Labels, name: str) -> None:
    known = set(classes.tolist())
    for position, row in enumerate(rows):
        if not known.issuperset(row):
            encode(np.array(row), classes, f"{name}[{position}]")  # Raises.
