"""The few-shot tagger as a scikit-learn estimator."""

import os
from collections import Counter
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from modal_bemps.adapters.protocol import ModelProtocol
from modal_bemps.adapters.tagger import TaggerMixin
from modal_bemps.fewshot import saving
from modal_bemps.fewshot.base import FewShotModel
from modal_bemps.fewshot.features import EmbeddingExtractor, FeatureExtractor
from modal_bemps.fewshot.tags import (
    Guesser,
    Sentence,
    TaggedSentences,
    TaggerState,
    fit_tags,
    in_blocks,
    matching_types,
)
from modal_bemps.labels.arrays import Labels, check_aligned, check_labels, check_not_blank, encode
from modal_bemps.labels.tags import TagSequences, TagSet, entity_types
from modal_bemps.labels.weights import Weights, without_zero_weights
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.model_files import CASED_TEXT_MODEL, DEFAULT_TEXT_MODEL
from modal_bemps.networks.words import WordBackbone
from modal_bemps.rows.containers import Positions, Rows, not_empty
from modal_bemps.rows.keys import content_keys
from modal_bemps.rows.sampling import max_rows_to_encode, stable_sample
from modal_bemps.runtime.arguments import check_count, check_fraction
from modal_bemps.runtime.devices import Device, resolve_device, without_callers_modes
from modal_bemps.runtime.seeds import Seed, peek_seed

_DEFAULT_ENCODERS = (CASED_TEXT_MODEL, DEFAULT_TEXT_MODEL)
_WINDOW_TOKENS = 128
_SENTENCES_TO_STANDARDISE = 300
_WORDS_TO_EMBED = 64
_MAX_SENTENCE_WEIGHT = 10
_NO_TAGS = np.empty(0, dtype=object)


class FewShotTagger(TaggerMixin, BaseEstimator, ModelProtocol):
    """A tagger of named entities that learns from a few dozen sentences, and refits in seconds.

    It is a Gaussian process on the words' frozen features, so BEMPS's gain has a closed form. A
    row is a list of words, and its label a list with a tag for each. Entities may be given in any
    scheme, such as IO, and are predicted as valid BIO. Other tags come back as they were given.

    Parameters
    ----------
    encoders : "auto" or list
        Names or folders of Hugging Face encoders. ``"auto"`` is a cased and an uncased English
        DistilBERT. The tags of a token-classification model are weak labels, so the tagger then
        predicts before any label.
    classes : list, optional
        Every type of entity, such as ``["person", "place"]``, or every tag.
    unlabelled : sentences, optional
        The pool. A sample sets the features' scale, so that it is the same in every round.
    length_penalty : float
        A sentence's score is the sum of its words' scores over ``(words + 2) ** length_penalty``.
        1 suits labels that are paid by the word, and 0 those paid by the sentence.
    n_members, cache_dir, device, random_state
        As for ``FewShotCommittee``.

    Attributes
    ----------
    classes_ : array
        The tags, sorted.
    """

    saved_as = "FewShotTagger"
    traits = FewShotModel.traits
    label_kind = TagSequences()
    state_: TaggerState | None = None
    _sentence_overhead = 2

    def __init__(
        self,
        encoders: Any = "auto",
        *,
        classes: Any = None,
        unlabelled: Rows | None = None,
        length_penalty: float = 1.0,
        n_members: int = 10,
        cache_dir: CacheDir = None,
        device: Device = "auto",
        random_state: Seed = None,
    ) -> None:
        self.encoders = encoders
        self.classes = classes
        self.unlabelled = unlabelled
        self.length_penalty = length_penalty
        self.n_members = n_members
        self.cache_dir = cache_dir
        self.device = device
        self.random_state = random_state

    @without_callers_modes()
    def fit(self, X: Rows, y: Any, sample_weight: Any = None) -> Self:
        """Learn these tags, and forget earlier ones. Weights are per sentence.

        With ``classes`` or a token-classification model, there may be none: ``fit([], [])``.
        """
        check_aligned(X, y)
        check_aligned(X, sample_weight, "sample_weight")
        check_fraction("length_penalty", self.length_penalty)
        sentences = self.check_rows(X)
        tags = self.label_kind.check(y, len(sentences), "y", self.classes)
        self.label_kind.check_items(sentences, tags)
        check_not_blank(self.label_kind.flatten(tags), self.classes)
        if any(sentences):
            self.state_ = self._train(*without_zero_weights(sentences, tags, sample_weight))
        elif self._predicts_without_labels:
            self.state_ = None
        else:
            raise ValueError("X has no word to learn from.")
        return self

    def predict(self, X: Rows) -> list[list[Any]]:
        """Return a list of tags for each sentence."""
        return list(map(self._tags.decode, self.predict_proba(X)))

    def predict_proba(self, X: Rows) -> list[NDArray[np.float64]]:
        """Return an array (words, classes) of calibrated probabilities for each sentence."""
        sentences = self._rows_to_predict(X)
        return self.label_kind.group(self.mean_vote(sentences), sentences)

    def vote_proba(self, X: Rows) -> list[NDArray[np.floating[Any]]]:
        """Return an array (words, members, classes) for each sentence: draws of the posterior."""
        sentences = self._rows_to_predict(X)
        return self.label_kind.group(self.member_votes(sentences), sentences)

    @without_callers_modes()
    def tag_probability(self, X: Rows, y: Any) -> NDArray[np.float64]:
        """Return each sentence's probability of having exactly these tags."""
        sentences = self._rows_to_predict(X)
        tags = self.label_kind.check(y, len(sentences))
        self.label_kind.check_items(sentences, tags)
        lattice = self._state_for(sentences).lattice(sentences)
        return lattice.log_likelihoods(_codes(tags, self._tags)).exp().numpy()

    @without_callers_modes()
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the tagger, with its pretrained models, as safetensors and JSON."""
        check_is_fitted(self)
        saving.save(self, self._state_for([]), folder)

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: Device = "auto", cache_dir: CacheDir = None
    ) -> Self:
        """Read a saved tagger onto ``device``. It needs no network and runs no stored code."""
        return saving.restore(cls(device=device, cache_dir=cache_dir), folder)

    @property
    def classes_(self) -> Labels:
        """What the columns of ``predict_proba`` stand for."""
        check_is_fitted(self)
        return self._tags.names

    def __sklearn_is_fitted__(self) -> bool:
        """Declared classes or a token-classification model are enough to predict."""
        return self.state_ is not None or self._predicts_without_labels

    # The model protocol.

    @property
    def is_trained(self) -> bool:
        """Whether it has been fitted on labels that it could learn from."""
        return self.state_ is not None and self.state_.is_trained

    @property
    def needs_labels(self) -> bool:
        """Whether it must be fitted before it can vote."""
        if self.state_ is not None:
            return not self.state_.guessers
        return not any(matching_types(backbone, self._tags) for backbone in self._backbones())

    @property
    def declared_classes(self) -> Any:
        """``classes``."""
        return self.classes

    @property
    def compute_device(self) -> torch.device:
        """Where the posterior is computed."""
        return self.state_.device if self.state_ else resolve_device(self.device)

    def encoding_limit(self, rows: Rows, *, is_cold: bool) -> int | None:
        """Limit the sentences that go through a pretrained model."""
        n_labels = self.state_.n_labels if self.state_ else 0
        return max_rows_to_encode(n_labels, on_gpu=self.compute_device.type == "cuda")

    @without_callers_modes()
    def mean_vote(self, rows: Rows) -> NDArray[np.float64]:
        """Return the words' probabilities."""
        return self._state_for(rows).lattice(rows).marginals().numpy()

    @without_callers_modes()
    def member_votes(self, rows: Rows) -> NDArray[np.floating[Any]]:
        """Return each draw's probabilities at the words."""
        return self._state_for(rows).votes(rows).numpy()

    def posterior(self, rows: Rows) -> tuple[TaggerState, Rows]:
        """Return the posterior over words, and the sentences."""
        return self._state_for(rows), rows

    def features(self, rows: Rows, items: Positions | None = None) -> Any:
        """Return the words' features."""
        words = np.arange(sum(map(len, rows))) if items is None else items
        return self._state_for(rows).at(rows, words).features.dense.cpu().numpy()

    def embeddings(self, rows: Rows) -> Tensor:
        """Return the mean features of each sentence's first words."""
        posterior = self._state_for(rows).posterior
        means = []
        for block in in_blocks([row[:_WORDS_TO_EMBED] or [""] for row in rows], "Encoding"):
            features = posterior.at(block).features.dense.cpu()
            means += [words.mean(0) for words in features.split(list(map(len, block)))]
        return torch.stack(means)

    # Fitting and predicting.

    @property
    def _predicts_without_labels(self) -> bool:
        return self.classes is not None or any(each.tags for each in self._backbones())

    @property
    def _tags(self) -> TagSet:
        return self.state_.tags if self.state_ else self._tags_for(_NO_TAGS)

    def _tags_for(self, y: Labels) -> TagSet:
        """Return the declared tags, or else the labels', or else the pretrained taggers'."""
        tags = self.label_kind.tag_set(y, self.classes)
        if self.classes is None and tags.marks_entities and len(tags.names) == 1:
            theirs = chain.from_iterable(backbone.tags for backbone in self._backbones())
            return TagSet.of_types(entity_types(theirs))
        return tags

    def _as_predicted(self, y: Labels) -> Any:
        check_is_fitted(self)
        return list(map(self._tags.spelled, y))

    def _backbones(self) -> list[WordBackbone]:
        names = self.encoders
        if isinstance(names, str | os.PathLike):
            names = _DEFAULT_ENCODERS if names == "auto" else [names]
        if (
            not isinstance(names, list | tuple)
            or not names
            or {"words", "characters"} & {*map(str, names)}
        ):
            raise ValueError(
                'A tagger\'s encoders must be "auto" or a list of Hugging Face names or folders, '
                f"got {self.encoders!r:.100}."
            )
        placement = self.cache_dir, self.device
        return [WordBackbone.load(name, *placement, max_length=_WINDOW_TOKENS) for name in names]

    def _rows_to_predict(self, X: Rows) -> list[Sentence]:
        check_is_fitted(self)
        return not_empty(self.check_rows(X), "X")

    def _state_for(self, rows: list[Sentence]) -> TaggerState:
        """Return the state or, before any label, one for rows like these."""
        return self.state_ or self._train([], _NO_TAGS, np.ones(0), like=rows)

    def _train(
        self, X: list[Sentence], y: Labels, weights: Weights, like: list[Sentence] | None = None
    ) -> TaggerState:
        n_members = check_count("n_members", self.n_members)
        tags = self._tags_for(y)
        backbones = self._backbones()
        pool = [] if self.unlabelled is None else self.check_rows(self.unlabelled, "unlabelled")
        typical = _typical_sentences(next(filter(any, [pool, X, like or []]), [["."]]))
        extractors: list[FeatureExtractor] = [
            EmbeddingExtractor.fit(backbone, typical) for backbone in backbones
        ]
        taggers = [backbone for backbone in backbones if matching_types(backbone, tags)]
        guessers = [Guesser.of(backbone, tags, 1 / len(taggers)) for backbone in taggers]
        data = _distinct(X, y, weights, tags)
        posterior, chain = fit_tags(data, tags, extractors, guessers, resolve_device(self.device))
        return TaggerState(
            tags=tags,
            n_labels=len(X),
            is_trained=len(data.codes.unique()) > 1,
            posterior=posterior,
            guessers=guessers,
            chain=chain,
            n_members=n_members,
            seed=peek_seed(0 if self.random_state is None else self.random_state),
        )


def _typical_sentences(sentences: list[Sentence]) -> list[Sentence]:
    """Return a few thousand words' worth, the same ones in whatever order the sentences come."""
    sample = [sentences[at] for at in stable_sample(sentences, _SENTENCES_TO_STANDARDISE)]
    shuffled = [sample[at] for at in content_keys(sample).argsort()]
    return next(in_blocks(shuffled, "Encoding"), [["."]])


def _distinct(X: list[Sentence], y: Labels, weights: Weights, tags: TagSet) -> TaggedSentences:
    """Merge copies, which would give each other's tags away, and order the rest by a hash."""
    totals: Counter[tuple[tuple[str, ...], tuple[Any, ...]]] = Counter()
    for words, row, weight in zip(X, y, weights, strict=True):
        if words:
            totals[tuple(words), tuple(tags.spelled(row))] += weight
    pairs = list(totals)
    if not pairs:
        return TaggedSentences([], torch.zeros(0, dtype=torch.long), torch.zeros(0))
    pairs = [pairs[at] for at in content_keys(pairs).argsort()]
    summed = torch.tensor([totals[pair] for pair in pairs])
    relative = (summed / summed.median()).clamp(max=_MAX_SENTENCE_WEIGHT)
    codes = _codes([row for _, row in pairs], tags)
    return TaggedSentences([words for words, _ in pairs], codes, relative)


def _codes(y: Any, tags: TagSet) -> Tensor:
    """Return each word's position among the tags."""
    flat = check_labels(list(chain.from_iterable(map(tags.spelled, y))))
    return torch.from_numpy(encode(flat, tags.names))
