"""A committee that tags each word of a sentence."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags

from modal_bemps.committees.base import Floats
from modal_bemps.committees.neural import NeuralCommittee
from modal_bemps.committees.splits import Codes, Split
from modal_bemps.inputs.arguments import check_fraction
from modal_bemps.inputs.labels import Labels
from modal_bemps.inputs.rows import Rows
from modal_bemps.inputs.spans import Spans
from modal_bemps.inputs.tags import (
    check_known_tags,
    check_sentences,
    check_tag_counts,
    check_tags,
    flatten,
    strata,
)
from modal_bemps.inputs.weights import ClassWeight, Weights
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.encoders.token import TokenEncoder
from modal_bemps.networks.recipes import Recipe, word_recipe
from modal_bemps.runtime.devices import Device
from modal_bemps.runtime.seeds import Seed


class TokenCommittee(NeuralCommittee):
    """A committee of pretrained text encoders that give each word a tag.

    A row is a list of words, and its label is a list with a tag for each word. Strategies score
    every word and pick whole sentences.

    Parameters
    ----------
    model : str or path
        A Hugging Face encoder, by name or as a folder.
    trainable_layers : "auto", "all" or int
        ``"auto"`` is ``"all"`` on a GPU and 0, linear heads only, on a CPU.
    max_length : int
        Tokens read at once. A longer sentence is tagged in full, in windows that overlap.
    length_penalty : float
        A sentence's score is the sum of its words' scores over ``words ** length_penalty``.
        1 suits labels that are paid by the word, and 0 those paid by the sentence.

    Other parameters and the attributes are ``TextCommittee``'s.
    """

    _encoder_type, _encoder_options = TokenEncoder, ("max_length",)
    _as_rows = staticmethod(check_sentences)

    def __init__(
        self,
        model: str | os.PathLike[str] = "distilbert/distilbert-base-cased",
        *,
        trainable_layers: int | str = "auto",
        n_members: int = 5,
        validation: str = "dynamic",
        validation_data: tuple[Rows, Any] | None = None,
        classes: Any = None,
        class_weight: ClassWeight = None,
        n_dropout: int = 0,
        max_epochs: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        max_length: int = 128,
        length_penalty: float = 1.0,
        cache_dir: CacheDir = None,
        device: Device = "auto",
        random_state: Seed = None,
        n_jobs: int | None = None,
    ) -> None:
        self.model = model
        self.trainable_layers = trainable_layers
        self.n_members = n_members
        self.validation = validation
        self.validation_data = validation_data
        self.classes = classes
        self.class_weight = class_weight
        self.n_dropout = n_dropout
        self.max_epochs = max_epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_length = max_length
        self.length_penalty = length_penalty
        self.cache_dir = cache_dir
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs

    def vote_proba(self, X: Rows) -> list[Floats]:  # type: ignore[override]
        """Return an array of shape (words, members, classes) for each sentence."""
        X = self._check_rows(X)
        return Spans(map(len, X)).split(super().vote_proba(X))

    def predict_proba(self, X: Rows) -> list[NDArray[np.float64]]:  # type: ignore[override]
        """Return the mean vote, of shape (words, classes), for each sentence."""
        return list(map(self._mean, self.vote_proba(X)))

    def predict(self, X: Rows) -> list[list[Any]]:  # type: ignore[override]
        """Return a list of tags for each sentence, one per word."""
        return [self.classes_[mean.argmax(1)].tolist() for mean in self.predict_proba(X)]

    def score(self, X: Rows, y: Any, sample_weight: Any = None) -> float:
        """Return the share of words that get the right tag. Weights are per sentence."""
        X = self._check_rows(X)
        truth, tags = self._check_labels(X, y), [tag for row in self.predict(X) for tag in row]
        weights = None if sample_weight is None else np.repeat(sample_weight, list(map(len, X)))
        return float(accuracy_score(truth, tags, sample_weight=weights))

    def __sklearn_tags__(self) -> Tags:
        """Not a classifier to scikit-learn, whose cross-validation would try to stratify."""
        tags = super().__sklearn_tags__()
        tags.estimator_type = tags.classifier_tags = None
        return tags

    def _check_tags(self, X: list[list[str]], y: Any, name: str = "y") -> Labels:
        tags = check_tags(y, len(X), name)
        check_tag_counts(X, tags, name)
        if self.classes is not None:
            check_known_tags(tags, self.classes, name)
        return tags

    def _check_labels(self, X: Rows, y: Any, name: str = "y") -> Labels:
        if not len(labels := flatten(self._check_tags(X, y, name))):
            raise ValueError(f"{name} has no tag: every sentence is empty.")
        return labels

    def _n_labels(self, X: Rows) -> int:
        return sum(map(len, X))

    def _per_label(self, X: Rows, values: Weights) -> Weights:
        return np.repeat(values, list(map(len, X)))

    def _prepare(self) -> None:
        check_fraction("length_penalty", self.length_penalty)
        super()._prepare()

    def _recipe(self, n_inputs: int, stops_early: bool) -> Recipe:
        return word_recipe(
            self.trainable_layers_, n_inputs, len(self._seen), stops_early=stops_early
        )

    def _splits(self, X: Rows, y: Codes, n_rows: int, rng: np.random.Generator) -> list[Split]:
        """Split whole sentences, stratified by their rarest tag, and return their words."""
        words = Spans(map(len, X))
        tags = np.fromiter((codes.tolist() for codes in words.split(y)), dtype=object)
        return [
            Split(words.items(split.training), words.items(split.validation))
            for split in super()._splits(X, strata(tags), n_rows, rng)
        ]
