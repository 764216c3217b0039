"""A committee that tags each word of a sentence."""

import os
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags

from modal_bemps.adapters.pooling import Sentences
from modal_bemps.committees.neural import NeuralCommittee
from modal_bemps.labels.tags import WordTags
from modal_bemps.labels.weights import ClassWeight
from modal_bemps.networks.backbone import Backbone
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.modes import Layers
from modal_bemps.networks.recipes import WordRecipes
from modal_bemps.networks.token import TokenBackbone
from modal_bemps.rows.containers import Rows
from modal_bemps.rows.sentences import check_sentences
from modal_bemps.runtime.arguments import check_fraction
from modal_bemps.runtime.devices import Device
from modal_bemps.runtime.seeds import Seed


class TokenCommittee(NeuralCommittee):
    """A committee of pretrained text encoders that give each word a tag.

    A row is a list of words, and its label is a list with a tag for each word. Strategies score
    every word and pick whole sentences. ``predict`` gives a list of tags for each sentence,
    ``predict_proba`` an array (words, classes), and ``vote_proba`` (words, members, classes).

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

    saved_as = "TokenCommittee"
    _label_kind = WordTags()
    _encoder_type = TokenBackbone
    _encoder_options = ("max_length",)
    _encoder_keys = ("max_length", "allows_cpu_bf16")
    _recipes = WordRecipes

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

    def score(self, X: Rows, y: Any, sample_weight: Any = None) -> float:
        """Return the share of words that get the right tag. Weights are per sentence."""
        X, y = self._check_labelled(X, y)
        truth = self.label_kind.flatten(y)
        tags = self.label_kind.flatten(self.predict(X))
        weights = None if sample_weight is None else np.repeat(sample_weight, list(map(len, X)))
        return float(accuracy_score(truth, tags, sample_weight=weights))

    def __sklearn_tags__(self) -> Tags:
        """Not a classifier to scikit-learn, whose cross-validation would try to stratify."""
        tags = super().__sklearn_tags__()
        tags.estimator_type = tags.classifier_tags = None
        return tags

    def check_rows(self, X: Rows, name: str = "X") -> list[Any]:
        """Return the sentences as a list, or raise."""
        return check_sentences(X, name)

    def pooling(self, rows: Rows) -> Sentences:
        """Return each sentence's words, and what it costs to label."""
        penalty = check_fraction("length_penalty", self.length_penalty)
        return Sentences(self.label_kind.spans(rows), penalty)

    def _prepare(self) -> None:
        check_fraction("length_penalty", self.length_penalty)
        super()._prepare()

    def _auto_layers(self, encoder: Backbone) -> Layers:
        # On a CPU even one layer, run on every token, takes minutes.
        return "all" if encoder.device.type == "cuda" else 0
