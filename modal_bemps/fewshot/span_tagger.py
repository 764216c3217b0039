"""The few-shot tagger over raw texts, with entities as ranges of characters."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from modal_bemps.fewshot.tagger import FewShotTagger
from modal_bemps.labels.arrays import Labels, check_aligned
from modal_bemps.labels.spans import Span, SpanLabel, Tagging, from_tags, span_f1, to_tags
from modal_bemps.labels.tags import entity_types
from modal_bemps.networks.cache import CacheDir
from modal_bemps.rows.containers import Rows, check_texts
from modal_bemps.rows.words import Offsets, passage_offsets, word_offsets
from modal_bemps.runtime.devices import Device
from modal_bemps.runtime.seeds import Seed

_PASSAGES_AT_ONCE = 256


class _Passage(NamedTuple):
    """Some words of the text at a position, with their offsets in that text."""

    position: int
    offsets: list[Offsets]
    words: list[str]
    tags: list[str]


class SpanTagger(BaseEstimator):
    """Finds entities in texts of any length. A label is a list of ``(start, end, class)``.

    It splits texts into passages and words for a ``FewShotTagger``, whose parameters it takes,
    with texts as ``unlabelled``. A span that cuts through a word teaches it the whole word.

    Attributes
    ----------
    tagger_ : FewShotTagger
    classes_ : array
        The classes of entity, sorted.
    """

    label_kind = SpanLabel()

    def __init__(
        self,
        encoders: Any = "auto",
        *,
        classes: Any = None,
        unlabelled: Rows | None = None,
        cache_dir: CacheDir = None,
        device: Device = "auto",
        random_state: Seed = None,
    ) -> None:
        self.encoders = encoders
        self.classes = classes
        self.unlabelled = unlabelled
        self.cache_dir = cache_dir
        self.device = device
        self.random_state = random_state

    def fit(self, X: Rows, y: Any) -> Self:
        """Learn each text's spans, and forget earlier ones. ``[]`` says that a text has none."""
        passages = list(self._labelled_passages(X, y))
        words = [passage.words for passage in passages]
        self.tagger_ = self._new_tagger().fit(words, [passage.tags for passage in passages])
        return self

    def predict(self, X: Rows) -> list[list[Span]]:
        """Return each text's spans."""
        return [tagging.spans for tagging in self.taggings(X)]

    def score(self, X: Rows, y: Any) -> float:
        """Return the entity F1. An entity is right if its start, end and class all are."""
        predicted = self.predict(X)
        return span_f1(self.label_kind.check(y, len(predicted)), predicted)

    def taggings(self, X: Rows) -> list[Tagging]:
        """Return each text's spans, and the probability that its least sure passage is right."""
        check_is_fitted(self)
        texts = check_texts(X)
        spans: list[list[Span]] = [[] for _ in texts]
        confidences = [1.0] * len(texts)
        for passages in _in_batches(_passages(texts)):
            words = [passage.words for passage in passages]
            predicted = self.tagger_.predict(words)
            chances = self.tagger_.tag_probability(words, predicted).tolist()
            for (at, offsets, *_), tags, chance in zip(passages, predicted, chances, strict=True):
                spans[at] += from_tags(offsets, tags)
                confidences[at] = min(confidences[at], chance)
        return list(map(Tagging, texts, spans, confidences))

    def label_probability(self, X: Rows, y: Any) -> NDArray[np.float64]:
        """Return the probability that each text has these spans, in its least likely passage."""
        check_is_fitted(self)
        texts = check_texts(X)
        lowest = np.ones(len(texts))
        for passages in _in_batches(self._labelled_passages(texts, y)):
            positions, _, words, tags = map(list, zip(*passages, strict=True))
            np.minimum.at(lowest, positions, self.tagger_.tag_probability(words, tags))
        return lowest

    def predict_proba(self, X: Rows) -> NDArray[np.float64]:
        """Return, for each text and class, the probability of the word most likely to have it."""
        texts = check_texts(X)
        classes = self.classes_
        has_class = np.array([tag[2:] == classes for tag in self.tagger_.classes_])
        highest = np.zeros((len(texts), len(classes)))
        for passages in _in_batches(_passages(texts)):
            probabilities = self.tagger_.predict_proba([passage.words for passage in passages])
            for passage, of_words in zip(passages, probabilities, strict=True):
                at = passage.position
                highest[at] = np.maximum(highest[at], (of_words @ has_class).max(0))
        return highest

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the tagger, as ``FewShotTagger.save`` does. Either class loads what both save."""
        check_is_fitted(self)
        self.tagger_.save(folder)

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: Device = "auto", cache_dir: CacheDir = None
    ) -> Self:
        """Read a saved tagger onto ``device``. It needs no network and runs no stored code."""
        tagger = FewShotTagger.load(folder, device=device, cache_dir=cache_dir)
        loaded = cls(tagger.encoders, cache_dir=cache_dir, device=device)
        loaded.tagger_ = tagger
        return loaded.set_params(classes=loaded.classes_.tolist(), random_state=tagger.random_state)

    @property
    def classes_(self) -> Labels:
        """What the columns of ``predict_proba`` stand for."""
        check_is_fitted(self)
        return np.array(sorted(entity_types(self.tagger_.classes_.tolist())), dtype=str)

    def unwrap(self, rows: Rows) -> tuple[FewShotTagger, list[list[str]]]:
        """Return the tagger and each text's words, which is what a strategy takes."""
        tagger = self.tagger_ if hasattr(self, "tagger_") else self._new_tagger()
        texts = check_texts(rows)
        # A blank text can be picked too, and a strategy needs a word to score.
        return tagger, [[text[a:b] for a, b in word_offsets(text)] or ["."] for text in texts]

    def _new_tagger(self) -> FewShotTagger:
        options = self.get_params(deep=False)
        if self.unlabelled is not None:
            texts = check_texts(self.unlabelled, "unlabelled")
            options["unlabelled"] = [passage.words for passage in _passages(texts)]
        if self.classes is not None:  # As tags, since a class's name may look like one.
            tags = [f"{prefix}-{name}" for name in self.classes for prefix in "BI"]
            options["classes"] = ["O", *tags]
        return FewShotTagger(**options)

    def _labelled_passages(self, X: Rows, y: Any) -> Iterator[_Passage]:
        check_aligned(X, y)
        texts = check_texts(X)
        labels = self.label_kind.check(y, len(texts), "y", self.classes)
        self.label_kind.check_items(texts, labels)
        return _passages(texts, labels.tolist())


def _passages(texts: list[str], labels: Sequence[list[Span]] = ()) -> Iterator[_Passage]:
    """Yield the passages that have words. Without labels, every tag is O."""
    for position, text in enumerate(texts):
        spans = labels[position] if labels else []
        for start, end in passage_offsets(text, [span[:2] for span in spans]):
            offsets = [(start + a, start + b) for a, b in word_offsets(text[start:end])]
            if offsets:
                words = [text[a:b] for a, b in offsets]
                yield _Passage(position, offsets, words, to_tags(offsets, spans))


def _in_batches(passages: Iterable[_Passage]) -> Iterator[list[_Passage]]:
    """Yield a few passages at a time, so that memory doesn't grow with the texts."""
    remaining = iter(passages)
    return iter(lambda: list(islice(remaining, _PASSAGES_AT_ONCE)), [])
