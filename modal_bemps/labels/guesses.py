"""Weak labels as an LLM or a rule gives them. What is plain is matched, and the rest is blank."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import permutations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.cells import plain_label
from modal_bemps.labels.names import ClassNames
from modal_bemps.tables.cells import as_text, folded

logger = logging.getLogger(__name__)

_MAX_LENGTH = 2000
"""A longer answer is no plain label."""
_QUOTES = " \t\r\n\"'`*\u201c\u201d\u2018\u2019\u00ab\u00bb"
_END_MARKS = ".!?,;\u3002"
_HEADING = re.compile(
    r"\A[\s*#]*(?:label|class|category|answer|output|prediction|intent|sentiment|stance|topic"
    r"|score|rating)s?[\s*]*[:=]",
    re.IGNORECASE,
)
_WORD_JOINER = re.compile(r"_|(?<=[^\W\d])-(?=[^\W\d])")


class GuessParser:
    """Reads cells as guesses at labels of one kind.

    ``aliases`` are other names for classes, such as those that they had before a renaming.

    >>> from modal_bemps.labels.classes import ClassLabel
    >>> parser = GuessParser(ClassLabel(), ["lost_card", "refund"])
    >>> [parser.parse(cell) for cell in ("Lost card.", "Label: **REFUND**", "Not a refund", None)]
    ['lost_card', 'refund', None, None]
    """

    def __init__(
        self, kind: LabelKind, classes: Sequence[str], aliases: Mapping[str, str] | None = None
    ) -> None:
        self._kind = kind
        self._classes = list(classes)
        self._names = _LooseNames(classes, aliases or {})

    def parse(self, cell: object) -> str | None:
        """Return the label that a cell plainly means, or None."""
        text = _cell_text(cell)
        if not text.strip() or len(text) > _MAX_LENGTH:
            return None
        for reading in _readings(text):
            label = self._kind.parse_guess(reading, self._names, self._classes)
            if label is not None:
                return label
        return None

    def parse_column(self, cells: pd.Series) -> list[str | None]:
        """Return each cell's label, or None."""
        texts = [_cell_text(cell) for cell in cells.tolist()]
        labels = {text: self.parse(text) for text in set(texts)}
        return [labels[text] for text in texts]

    def matrix(self, cells: pd.Series) -> NDArray[np.float64]:
        """Return 0 or 1 for each class, [rows, classes], or numbers, [rows, 1]. Blanks are NaN."""
        positions, labels = pd.factorize(np.array(self.parse_column(cells), dtype=object))
        vectors = [self._kind.vector(label, self._classes) for label in labels]
        blank = np.full(len(self._classes) or 1, np.nan)
        return np.stack([*vectors, blank])[positions]  # A blank's position is -1.

    def notice_unmatched(self, cells: pd.Series) -> None:
        """Say how many of a column's cells hold something that is no label."""
        texts = map(_cell_text, cells.tolist())
        pairs = zip(texts, self.parse_column(cells), strict=True)
        unmatched = [text for text, label in pairs if label is None and plain_label(text)]
        if unmatched:
            logger.warning(
                "Of %d cells in the column %r, %d are no %s and count as blank, such as %r.",
                len(cells),
                cells.name,
                len(unmatched),
                "class" if self._classes else "number",
                unmatched[0][:60],
            )


class _LooseNames(ClassNames):
    """Also finds a class in quotes, before a full stop, or with spaces for its underscores."""

    def __init__(self, classes: Sequence[str], aliases: Mapping[str, str]) -> None:
        super().__init__(classes)
        meanings: dict[str, set[str]] = {}
        for name in classes:
            meanings.setdefault(_words(name), set()).add(name)
        # A rule gives True and False, whichever pair the classes are.
        for pair, synonyms in permutations([("0", "1"), ("false", "true")]):
            if meanings.keys() == set(pair):
                meanings |= {new: meanings[old] for old, new in zip(pair, synonyms, strict=True)}
        self._by_alias = {_words(alias): name for alias, name in aliases.items() if name in classes}
        self._by_words = {key: min(names) for key, names in meanings.items() if len(names) == 1}

    def find(self, cell: str) -> str | None:
        words = _words(plain_label(cell))
        if not words:
            return super().find(cell)
        # An alias comes first, since two classes may have swapped their names.
        return self._by_alias.get(words) or super().find(cell) or self._by_words.get(words)


def _cell_text(cell: object) -> str:
    return as_text(sorted(cell, key=str) if isinstance(cell, set | frozenset) else cell)


def _readings(text: str) -> Iterator[str]:
    """Yield what a cell may mean, the most literal first."""
    yield text
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"label": label}:  # As Hugging Face's pipelines and many prompts give it.
                yield as_text(label)
    yield _unwrapped(_HEADING.sub("", text))


def _unwrapped(text: str) -> str:
    return text.lstrip(_QUOTES).rstrip(_QUOTES + _END_MARKS)


def _words(name: str) -> str:
    return folded(_WORD_JOINER.sub(" ", _unwrapped(name)))
