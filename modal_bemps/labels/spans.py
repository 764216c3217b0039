"""Entities in a raw text: a label is a list of (start, end, class), in code points of the text.

It is stored as compact JSON, sorted: ``[[0,3,"person"]]``. ``[]`` says that there is no entity.

A campaign's row may be one passage of a long document. Its offsets then count from the passage's
start, and ``Task.passage`` has the ``document``'s id, the passage's ``number`` from 1, and
``n_passages``. For any other row, that is None.
"""

import ast
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from modal_bemps.labels import estimates
from modal_bemps.labels.arrays import Labels, check_classes, check_length
from modal_bemps.labels.base import LabelColumn, LabelKind, Outputs, Predictions
from modal_bemps.labels.cells import respelled
from modal_bemps.labels.estimates import ClassScore, Interval, SampleWeights
from modal_bemps.labels.multi_label import NONE, check_empty_lists
from modal_bemps.labels.names import ClassNames, names_among
from modal_bemps.labels.tags import OUTSIDE, entities
from modal_bemps.rows.containers import Rows
from modal_bemps.rows.words import Offsets, word_offsets
from modal_bemps.tables.cells import Problems, as_text, guarded

Span: TypeAlias = tuple[int, int, str]

NO_ENTITIES = "[]"
UNLABELLED = "(unlabelled)"
"""In place of a class, it marks a stretch of a document that nobody has labelled yet."""

_LIKELY_ENOUGH = 0.02
"""A label that the model finds this likely is not doubted. It is a choice for every word."""
_OTHER_COUNTS: dict[str, Callable[[str, str], int]] = {
    "UTF-16 units, as JavaScript and Java do, so that an emoji is two": (
        lambda _, character: 1 + (character > "\uffff")
    ),
    "bytes of UTF-8": lambda _, character: len(character.encode(errors="replace")),
    "an accent as part of its letter (NFC), where this text has them apart": (
        lambda before, character: len(unicodedata.normalize("NFC", before + character)) > 1
    ),
    "an accent apart from its letter (NFD), where this text has them as one": (
        lambda _, character: len(unicodedata.normalize("NFD", character))
    ),
    "a line end as one character, where this text has CR and LF": (
        lambda before, character: before + character != "\r\n"
    ),
    "a line end as two characters, where this text has LF alone": (
        lambda before, character: 1 + (character == "\n" and before != "\r")
    ),
}
"""How other programs may count a character, given the one before it."""


class Tagging(NamedTuple):
    """What a model says of one text. These stand in the one column of its outputs."""

    text: str
    spans: list[Span]
    confidence: float


class SpanLabel(LabelKind):
    """In ``y``, each text has a sorted list of spans that don't overlap."""

    name = "spans"
    has_offsets = True
    min_classes = 1
    needed_to_learn = "an entity"
    metric = "entity F1"
    no_guess = NO_ENTITIES
    certainty_column = "confidence"

    # Cells and labels

    def normalise(self, column: LabelColumn, problems: Problems) -> pd.Series:
        """Spell empty lists as the user says they are meant."""
        cells = column.cells
        if column.empty_lists is None:
            check_empty_lists(cells, problems, "there is no entity")
        empty = [cell for cell in cells.unique() if "".join(cell.split()) == NO_ENTITIES]
        return respelled(cells, dict.fromkeys(empty, "" if column.empty_lists == "open" else NONE))

    def classes_among(self, cells: pd.Series) -> list[str]:
        """Return the classes that any span has."""
        names: list[str] = []
        for cell in cells.tolist():
            with suppress(ValueError):  # ``parse`` reports it.
                names += [name for _, _, name in spans_in(cell) if name != UNLABELLED]
        return names_among(names)

    def check_class_names(self, classes: Sequence[str]) -> None:
        """Refuse the marks of words that are in no entity, or have no label."""
        for name in (OUTSIDE, UNLABELLED):
            if name in classes:
                raise ValueError(f"{name} stands for no entity, so no class can be called that.")

    def parse(self, cell: str, classes: ClassNames) -> str | None:
        """Return the label for a list of spans, in any tool's spelling."""
        try:
            return self.format(_with_known_classes(spans_in(cell), classes))
        except ValueError:
            return None

    def why_not(self, cell: str, classes: ClassNames) -> str:
        """Say which span is wrong."""
        try:
            _with_known_classes(spans_in(cell), classes)
        except ValueError as error:
            return str(error)
        return ""

    def check_fits(self, label: str, text: str) -> None:
        """Refuse a span that lies outside the text, or that holds nothing but blanks."""
        spans = self.value(label)
        if any(name == UNLABELLED for _, _, name in spans):
            raise ValueError("every span needs a class.")
        check_within(spans, text)

    def format(self, spans: Iterable[Span]) -> str:
        """Return the label that has these spans."""
        return json.dumps(sorted(spans), ensure_ascii=False, separators=(",", ":"))

    def describe(self, label: str, text: str) -> str:
        """Return each span's words with its class."""
        named = [f"{text[start:end]} ({name})" for start, end, name in self.value(label)]
        return ", ".join(named) or "no entities"

    def classes_in(self, label: str) -> list[str]:
        """Return each span's class."""
        return [name for _, _, name in self.value(label or NO_ENTITIES) if name != UNLABELLED]

    def renamed(self, label: str, new_name: Callable[[str], str | None]) -> str:
        """Return the label that has the spans of the remaining classes."""
        spans = [(start, end, new_name(name)) for start, end, name in self.value(label)]
        return self.format((start, end, name) for start, end, name in spans if name)

    def value(self, label: str) -> list[Span]:
        """Return the list of spans."""
        return [(start, end, name) for start, end, name in json.loads(label)]

    def exported(self, labels: pd.Series) -> pd.Series:
        """Return a column of lists."""
        values = [self.value(label) if label else None for label in labels.tolist()]
        return pd.Series(values, labels.index, dtype=object)

    # y

    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return a list of spans per text."""
        if isinstance(y, str) or not np.iterable(y):
            raise ValueError(f"{name} must hold a list of spans for each text, got {y!r:.60}.")
        rows = list(y)
        check_length(len(rows), n_rows, name)
        known = None if classes is None else set(map(as_text, classes))
        for position, row in enumerate(rows):
            try:
                rows[position] = spans_in(as_text(row))
                names = [span[2] for span in rows[position]]
                self.check_class_names(names)
                for found in names:
                    if known is not None and found not in known:
                        raise ValueError(f"{found!r} is not among the classes.")
            except ValueError as error:
                raise ValueError(f"In {name}, at position {position}, {error}") from None
        return np.fromiter(rows, object, len(rows))

    def check_items(self, X: Rows, y: Labels, name: str = "y") -> None:
        """Raise unless every span lies within its text."""
        for position, (text, spans) in enumerate(zip(X, y, strict=True)):
            try:
                check_within(spans, text)
            except ValueError as error:
                raise ValueError(f"In {name}, at position {position}, {error}") from None

    def join(self, known: Labels, new: Labels) -> Labels:
        """Return ``known`` followed by ``new``."""
        return np.concatenate([known, new])

    def strata(self, y: Labels) -> Labels:
        """Return whether each text has an entity."""
        return np.array([bool(spans) for spans in y])

    def is_learnable(self, y: Labels) -> bool:
        """Tell whether there is an entity."""
        return any(map(len, y))

    def flatten(self, y: Labels) -> Labels:
        """Return every span's class, end to end."""
        return np.array([name for _, _, name in chain.from_iterable(y)], dtype=str)

    def classes(self, y: Labels, declared: Any = None) -> Labels:
        """Return the classes, sorted."""
        return np.unique(self.flatten(y)) if declared is None else check_classes(declared)

    def codes(self, y: Labels, classes: Labels) -> NDArray[Any]:
        """Return each span's position among the classes."""
        return np.searchsorted(classes, self.flatten(y))

    # A fitted model's outputs

    def outputs(self, model: Any, rows: Rows) -> Outputs:
        """Return a ``Tagging`` for each text."""
        return np.fromiter(model.taggings(rows), object)[:, None]

    def predictions(self, model: Any, outputs: Outputs) -> Predictions:
        """Return the likeliest spans, and the probability that all of them are right."""
        taggings = outputs[:, 0].tolist()
        labels: list[str | None] = [self.format(each.spans) for each in taggings]
        return Predictions(labels, [round(each.confidence, 4) for each in taggings])

    def prediction_columns(self, model: Any, rows: Rows, *, with_second: bool) -> dict[str, Any]:
        """Return the spans and their confidence. There is no second best."""
        taggings = model.taggings(rows)
        return {
            "prediction": np.fromiter((each.spans for each in taggings), object),
            self.certainty_column: [round(each.confidence, 4) for each in taggings],
        }

    def doubts(self, model: Any, y: Any, outputs: Outputs) -> NDArray[np.float64]:
        """Return minus the log of each label's likelihood, against that of the prediction."""
        taggings = outputs[:, 0].tolist()
        likelihoods = model.label_probability([each.text for each in taggings], y)
        # Any one label of a long passage is unlikely, so length alone would make it suspect.
        best = np.array([each.confidence for each in taggings])
        return (np.log(best.clip(min=1e-300)) - np.log(likelihoods.clip(min=1e-300))).clip(min=0)

    def least_doubt(self, doubts: Sequence[float]) -> float:
        """Return the doubt of a label that is just likely enough."""
        return -math.log(_LIKELY_ENOUGH)

    # Scores

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Return the entity F1."""
        return {"entity_f1": span_f1(y, [each.spans for each in outputs[:, 0]])}

    def estimate(
        self, labels: Sequence[str], predicted: Sequence[str], weights: SampleWeights
    ) -> Interval:
        """Return the F1 over all entities. One is right if its start, end and class all are."""
        truth = list(map(self.value, labels))
        return estimates.micro_f1(truth, list(map(self.value, predicted)), weights)

    def class_scores(
        self, classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str]
    ) -> dict[str, ClassScore]:
        """Count each class's entities."""
        truth, found = (_numbered(map(self.value, each)) for each in (labels, predicted))
        counts = [Counter(span[-1] for span in each) for each in (truth, found, truth & found)]
        return {
            name: ClassScore(counts[0][name], counts[1][name], counts[2][name], "entities")
            for name in classes
        }

    def share_changed(self, before: Any, after: Any) -> float:
        """Return the share of the predicted entities that only one of the two has."""
        old, new = (_numbered(map(self.value, each)) for each in (before, after))
        return len(old ^ new) / max(1, len(old) + len(new))


def span_f1(truth: Iterable[Iterable[Span]], predicted: Iterable[Iterable[Span]]) -> float:
    """Return the F1 over all texts' spans. It is 0 where there is none."""
    real, found = _numbered(truth), _numbered(predicted)
    return 2 * len(real & found) / max(1, len(real) + len(found))


def shifted(spans: Iterable[Span], by: int) -> list[Span]:
    """Return the spans with so much added to their offsets."""
    return [(start + by, end + by, name) for start, end, name in spans]


def to_tags(words: Sequence[Offsets], spans: Iterable[Span]) -> list[str]:
    """Return each word's BIO tag. A word belongs to the first span that holds any of it.

    >>> to_tags([(0, 3), (4, 7), (8, 12)], [(0, 6, "person")])
    ['B-person', 'I-person', 'O']
    """
    tags = [OUTSIDE] * len(words)
    at = 0
    for start, end, name in spans:
        prefix = "B"
        while at < len(words) and words[at][0] < end:
            if words[at][1] > start:
                tags[at] = f"{prefix}-{name}"
                prefix = "I"
            at += 1
    return tags


def from_tags(words: Sequence[Offsets], tags: Sequence[str]) -> list[Span]:
    """Return the spans that the words' tags mark."""
    return [(words[first][0], words[stop - 1][1], name) for name, first, stop in entities(tags)]


def decoded(cell: str) -> Any:
    """Return what a cell holds as JSON, or as pandas writes a list, or else None."""
    if cell.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(cell.strip())
    return None


def spans_in(cell: str) -> list[Span]:
    """Return a cell's spans, sorted, or raise a ValueError with the cause.

    >>> spans_in('[{"start": 4, "end": 9, "label": "place"}, [0, 3, "person"]]')
    [(0, 3, 'person'), (4, 9, 'place')]
    """
    items = [] if cell.strip() == NONE else decoded(cell)
    if not isinstance(items, list):
        raise ValueError(
            f'the label {cell[:60]!r} is not a list of spans, such as [[0, 3, "person"]], or [] '
            "for no entities."
        )
    kept = [item for item in items if not _is_rejected(item)]
    spans = sorted(set(map(_span, kept)))
    for first, second in pairwise(spans):
        if second[0] < first[1]:
            raise ValueError(
                f"the spans {_shown(first)} and {_shown(second)} overlap. A character can be part "
                "of one entity only."
            )
    return spans


def check_within(spans: Sequence[Span], text: str) -> None:
    """Refuse a span that lies outside the text, or that holds nothing but blanks."""
    for span in spans:
        start, end, name = span
        if end > len(text):
            raise ValueError(
                f"the span {_shown(span)} ends outside the text, which has {len(text):,} "
                f"characters. {_miscounted(spans, text)}".strip()
            )
        if name != UNLABELLED and not word_offsets(text[start:end]):
            raise ValueError(
                f"the span {_shown(span)} is empty: it holds nothing but blanks. "
                f"{_miscounted(spans, text)}".strip()
            )


def check_imported(spans: Sequence[Span], text: str) -> None:
    """Also refuse offsets that miss the words, and would fit them if counted another way."""
    check_within(spans, text)
    cause = _miscounted(spans, text)
    if cause:
        raise ValueError(f"the spans don't fit the words of the text. {cause}")


def n_off_words(spans: Sequence[Span], text: str) -> int:
    """Count the spans that are not whole words. Blanks around them don't matter."""
    words = word_offsets(text) if spans else []
    starts = {start for start, _ in words}
    ends = {end for _, end in words}
    n_off = 0
    for start, end, name in spans:
        marked = text[start:end]
        first = start + len(marked) - len(marked.lstrip())
        last = start + len(marked.rstrip())
        n_off += name != UNLABELLED and not (end <= len(text) and first in starts and last in ends)
    return n_off


def _miscounted(spans: Sequence[Span], text: str) -> str:
    """Say how offsets that miss the words were evidently counted, or return ""."""
    ranges = [(start, end) for start, end, name in spans if name != UNLABELLED]
    is_plain = text.isascii() and "\n" not in text and guarded(text.lstrip()) == text
    if is_plain or not n_off_words(spans, text):
        return ""
    words = word_offsets(text)
    starts = {start for start, _ in words}
    ends = {end for _, end in words}
    for way, counted in _other_offsets(text):
        other_starts = {counted[start] for start in starts}
        other_ends = {counted[end] for end in ends}
        if all(start in other_starts and end in other_ends for start, end in ranges):
            return f"The offsets seem to count {way}. Count characters, as Python's len does."
    return ""


def _other_offsets(text: str) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield each other way to count, with what it makes of every offset in the text."""
    for way, width in _OTHER_COUNTS.items():
        yield way, list(accumulate(map(width, f" {text}", text), initial=0))
    n_blanks = len(text) - len(text.lstrip())
    yield "from the first word, without the blanks before it", range(-n_blanks, len(text) + 1)
    if guarded(text) != text:
        yield "the apostrophe that a CSV file has before this text", range(1, len(text) + 2)


def _is_rejected(item: object) -> bool:
    """Tell whether Prodigy lists a span as one that is no entity."""
    return isinstance(item, dict) and item.get("answer") in ("reject", "ignore")


def _span(item: object) -> Span:
    match item:
        case (
            [start, end, name]
            | {"start": start, "end": end, "label": name}  # Prodigy's.
            | {"start_offset": start, "end_offset": end, "label": name}  # doccano's.
            | {"start": start, "end": end, "type": name}
            | {"start": start, "end": end, "labels": [name]}  # Label Studio's.
        ) if _is_offset(start) and _is_offset(end) and isinstance(name, str | int):
            span = int(as_text(start)), int(as_text(end)), as_text(name).strip()
        case _:
            raise ValueError(
                f'{as_text(item)[:60] or None} is not a span such as [0, 3, "person"]: a start, '
                "an end and a class."
            )
    if span[0] < 0:
        raise ValueError(f"the span {_shown(span)} starts outside the text.")
    if span[1] <= span[0]:
        raise ValueError(f"the span {_shown(span)} is empty: it must end after its start.")
    return span


def _is_offset(value: object) -> bool:
    return bool(re.fullmatch("-?[0-9]{1,12}", as_text(value)))


def _with_known_classes(spans: list[Span], classes: ClassNames) -> list[Span]:
    """Return the spans with their classes as the campaign spells them."""
    known = []
    for start, end, given in spans:
        name = UNLABELLED if given == UNLABELLED else classes.find(given)
        if name is None:
            raise ValueError(classes.why_not(given))
        known.append((start, end, name))
    return known


def _numbered(rows: Iterable[Iterable[Span]]) -> set[tuple[int, int, int, str]]:
    return {(position, *span) for position, spans in enumerate(rows) for span in spans}


def _shown(span: Span) -> str:
    return as_text(span)[:60]
