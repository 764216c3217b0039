"""What every tagger does alike, whatever its model: a row is a list of words, with a tag each."""

from typing import Any, ClassVar

import numpy as np
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags

from modal_bemps.adapters.protocol import Sentences
from modal_bemps.labels.arrays import Labels, check_aligned
from modal_bemps.labels.tags import WordTags
from modal_bemps.rows.containers import Rows, not_empty
from modal_bemps.rows.texts import Spans, check_sentences
from modal_bemps.runtime.arguments import check_fraction

_WORD_TAGS = WordTags()


class TaggerMixin:
    """For an estimator that has ``predict``, and the parameter ``length_penalty``."""

    length_penalty: float
    predict: Any
    _sentence_overhead: ClassVar[int] = 0
    """What a sentence costs to label beside its words, in words."""

    def score(self, X: Rows, y: Any, sample_weight: Any = None) -> float:
        """Return the share of words that get the right tag. Weights are per sentence.

        Most words are outside every entity, so judge entities by ``entity_f1``.
        """
        check_aligned(X, y)
        sentences = not_empty(self.check_rows(X), "X")
        tags = _WORD_TAGS.check(y, len(sentences))
        _WORD_TAGS.check_items(sentences, tags)
        truth = _WORD_TAGS.flatten(self._as_predicted(tags))
        predicted = _WORD_TAGS.flatten(self.predict(sentences))
        if sample_weight is not None:
            sample_weight = np.repeat(sample_weight, list(map(len, sentences)))
        return float(accuracy_score(truth, predicted, sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Tags:
        """Not a classifier to scikit-learn, whose cross-validation would try to stratify."""
        tags: Tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.estimator_type = tags.classifier_tags = None
        return tags

    def check_rows(self, X: Rows, name: str = "X") -> list[Any]:
        """Return the sentences as a list, or raise."""
        return check_sentences(X, name)

    def pooling(self, rows: Rows) -> Sentences:
        """Return each sentence's words, and what it costs to label."""
        penalty = check_fraction("length_penalty", self.length_penalty)
        return Sentences(Spans(map(len, rows)), penalty, self._sentence_overhead)

    def _as_predicted(self, y: Labels) -> Any:
        """Return the tags in the scheme that ``predict`` uses."""
        return y
