"""Long documents: cutting them into the passages that people label, and joining those again.

Only a campaign of spans has any. Each passage is a row, whose label counts from its own start.
A document's passages add up to its text, so their offsets are never stored, and can't be wrong.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from modal_bemps.campaign.store import Passage, Row, Store
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.spans import (
    UNLABELLED,
    Span,
    SpanLabel,
    check_imported,
    n_off_words,
    shifted,
)
from modal_bemps.rows.words import Offsets, passage_offsets
from modal_bemps.tables.cells import Problems, as_text, guarded

logger = logging.getLogger(__name__)

_SPANS = SpanLabel()
_MANY_OFF_WORDS = 0.2


class NewRows(NamedTuple):
    """The rows to store for a table's documents. A label of "" is none."""

    ids: list[str]
    texts: list[str]
    labels: list[str]
    passages: dict[int, Passage]
    """By place in these lists."""


class Document(NamedTuple):
    """A long document, and its passages in order."""

    id: str
    passages: list[Row]

    @property
    def row(self) -> Row:
        """The whole as one row, at its first passage's position."""
        text = "".join(passage.text for passage in self.passages)
        return Row(self.passages[0].position, self.id, text)

    @property
    def offsets(self) -> list[Offsets]:
        """Where each passage lies in the whole."""
        return list(pairwise(accumulate((len(row.text) for row in self.passages), initial=0)))

    def spans(self, labels: Sequence[str | None]) -> list[Span]:
        """Return the passages' spans in the whole. A passage with no label is ``UNLABELLED``."""
        spans: list[Span] = []
        for (start, end), label in zip(self.offsets, labels, strict=True):
            spans += shifted(_SPANS.value(label), start) if label else [(start, end, UNLABELLED)]
        return spans


def documents(store: Store) -> dict[str, Document]:
    """Return the documents that are in passages, by id."""
    passages = store.passages()
    found: dict[str, Document] = {}
    for row in store.rows_at(passages):
        id = passages[row.position].document
        found.setdefault(id, Document(id, [])).passages.append(row)
    return found


def check_offsets(
    kind: LabelKind, rows: Iterable[tuple[int, str, str]], problems: Problems
) -> None:
    """Note each imported label that doesn't fit its text. A row is a number, a text and a label."""
    n_spans = 0
    off_words = []
    for number, text, label in rows if kind.has_offsets else ():
        spans = _SPANS.value(label) if label else []
        try:
            check_imported(spans, text)
        except ValueError as error:
            problems.add(number, str(error))
            continue
        n_spans += len(spans)
        off_words += [number] * n_off_words(spans, text)
    if len(off_words) > _MANY_OFF_WORDS * n_spans:
        logger.warning(
            "%d of the %d spans start or end within a word, first in row %s. They are kept. Check "
            "that the texts were not changed after they were labelled.",
            len(off_words),
            n_spans,
            off_words[0],
        )


def new_rows(
    kind: LabelKind, ids: list[str], texts: list[str], labels: list[str], used: Iterable[str] = ()
) -> NewRows:
    """Cut the long texts. Passages get ids such as 7#2, which are not among the ``used`` ones."""
    if not kind.has_offsets:
        return NewRows(ids, texts, labels, {})
    taken = {*ids, *used}
    rows = NewRows([], [], [], {})
    for id, text, label in zip(ids, texts, labels, strict=True):
        spans = _SPANS.value(label) if label else [(0, len(text), UNLABELLED)]
        offsets = list(_cut(text, spans))
        if len(offsets) > 1:
            for at in range(len(offsets)):
                rows.passages[len(rows.ids) + at] = Passage(id, at + 1, len(offsets))
        rows.ids.extend(_passage_ids(id, len(offsets), taken))
        rows.texts.extend(text[start:end] for start, end in offsets)
        rows.labels.extend(_labels_at(offsets, spans) if label else [""] * len(offsets))
    return rows


def spread(
    store: Store, kind: LabelKind, row: Row, label: str | None, given_text: str = ""
) -> list[tuple[Row, str | None]]:
    """Return the rows that a file's label or skip is for, each with its part, or raise ValueError.

    ``row`` may be a whole document. ``given_text`` is what stands beside the label, if anything.
    """
    if not kind.has_offsets:
        return [(row, label)]
    document = Document(row.id, store.passages_of(row.id) or [row])
    if label is None:
        return [(passage, None) for passage in document.passages]
    spans = _SPANS.value(label)
    if given_text == guarded(row.text) != row.text:
        spans = [(max(start - 1, 0), end - 1, name) for start, end, name in spans]
    elif given_text and any(given_text[a:b] != row.text[a:b] for a, b, _ in spans):
        raise ValueError(
            f"the text is not exactly that of the id {row.id!r}, so its spans would mark other "
            "words. If they count in the campaign's text, delete the column of texts."
        )
    check_imported(spans, row.text)
    labels = _labels_at(document.offsets, spans)
    return [(passage, own) for passage, own in zip(document.passages, labels, strict=True) if own]


def _cut(text: str, spans: list[Span]) -> Iterator[Offsets]:
    """Yield the passages. Each is wholly labelled, or not at all."""
    edges = {offset for *ends, name in spans if name == UNLABELLED for offset in ends}
    entities = [span for span in spans if span[2] != UNLABELLED]
    for start, end in pairwise([0, *sorted(edges - {0, len(text)}), len(text)]):
        whole = [(a - start, b - start) for a, b, _ in entities if start <= a < end]
        yield from ((start + a, start + b) for a, b in passage_offsets(text[start:end], whole))


def _labels_at(offsets: list[Offsets], spans: list[Span]) -> list[str]:
    """Return each passage's label, or "" if any of it is unlabelled."""
    labels = []
    for start, end in offsets:
        own = [span for span in spans if span[0] < end and span[1] > start]
        entities = [span for span in own if span[2] != UNLABELLED]
        is_open = len(entities) < len(own)
        for span in entities:
            if is_open or span[0] < start or span[1] > end:
                raise ValueError(
                    f"the span {as_text(span)} is in no passage that is labelled as a whole: this "
                    f"campaign has one from {start} to {end}. Leave the span out, or start a "
                    "campaign from this file, which cuts passages around its spans."
                )
        labels.append("" if is_open else _SPANS.format(shifted(entities, -start)))
    return labels


def _passage_ids(document: str, n_passages: int, taken: set[str]) -> list[str]:
    """Return ids that are not yet ``taken``, and take them. A short text keeps its own."""
    if n_passages == 1:
        return [document]
    ids = [document]
    prefix = document
    while not taken.isdisjoint(ids):
        prefix += "#"
        ids = [f"{prefix}{number}" for number in range(1, n_passages + 1)]
    taken.update(ids)
    return ids
