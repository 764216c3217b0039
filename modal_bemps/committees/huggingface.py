"""Committees of Hugging Face encoders: for texts, for the words of sentences, and for images."""

import os
from typing import Any

from modal_bemps.adapters.tagger import TaggerMixin
from modal_bemps.committees.neural import NeuralCommittee
from modal_bemps.labels.tags import WordTags
from modal_bemps.labels.weights import ClassWeight
from modal_bemps.networks.backbone import Backbone
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.image import ImageBackbone
from modal_bemps.networks.model_files import (
    CASED_TEXT_MODEL,
    DEFAULT_IMAGE_MODEL,
    DEFAULT_TEXT_MODEL,
)
from modal_bemps.networks.modes import Layers
from modal_bemps.networks.recipes import WordRecipes
from modal_bemps.networks.text import TextBackbone
from modal_bemps.networks.token import TokenBackbone
from modal_bemps.rows.containers import Rows, check_texts
from modal_bemps.rows.images import check_images, image_keys
from modal_bemps.rows.keys import Keys
from modal_bemps.runtime.arguments import check_fraction
from modal_bemps.runtime.devices import Device
from modal_bemps.runtime.seeds import Seed


class TextCommittee(NeuralCommittee):
    """A committee of pretrained text encoders, restarted from those weights at every fit.

    Parameters
    ----------
    model : str or path
        A Hugging Face encoder, by name or as a folder.
    trainable_layers : "auto", "all" or int
        ``"all"`` is the paper's recipe. With k, each member trains its own top k layers over
        one frozen trunk; with 0, only a linear head. What is frozen sees each text once.
        ``"auto"`` is ``"all"`` on a GPU and 1 on a CPU, or 0 outside the BERT family.
    n_members : int
    validation : "dynamic", "constant", "none" or "fixed"
        The rows that members stop early on: each member's own quarter of the labelled rows,
        one quarter for all, none, or ``validation_data``.
    validation_data : (texts, labels), optional
    classes : list, optional
        Every class, including those that no label shows yet.
    class_weight : "balanced" or dict, optional
        How much each class's rows count in training, as in scikit-learn.
    n_dropout : int
        The number of fixed dropout masks that each member votes with; 0 is off.
    max_epochs, learning_rate, batch_size : optional
        By default they follow from ``trainable_layers`` and the number of labels.
    max_length : int
        Tokens read per text.
    cache_dir : path or False, optional
        The feature cache's folder, by default in the user's cache. False keeps it in memory.
    device : "auto", "cpu", "cuda" or "cuda:N"
    random_state : int, optional
    n_jobs : int, optional
        Members trained at once, through joblib.

    Attributes
    ----------
    classes_ : array
        The classes, sorted.
    trainable_layers_ : "all" or int
        The mode that was trained.
    members_ : list of skorch.NeuralNet
        One net per member, or one for all the heads when ``trainable_layers_`` is 0.
    """

    saved_as = "TextCommittee"
    _encoder_type = TextBackbone
    _encoder_options = ("max_length",)
    _encoder_keys = ("max_length", "allows_cpu_bf16")

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_TEXT_MODEL,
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
        self.cache_dir = cache_dir
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs

    def check_rows(self, X: Rows, name: str = "X") -> list[Any]:
        """Return the texts as a list, or raise."""
        return check_texts(X, name)

    def _auto_layers(self, encoder: Backbone) -> Layers:
        if encoder.device.type == "cuda":
            return "all"
        return 1 if encoder.can_train_top_layers else 0


class TokenCommittee(TaggerMixin, NeuralCommittee):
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
        model: str | os.PathLike[str] = CASED_TEXT_MODEL,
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

    def _prepare(self) -> None:
        check_fraction("length_penalty", self.length_penalty)
        super()._prepare()

    def _auto_layers(self, encoder: Backbone) -> Layers:
        # On a CPU even one layer, run on every token, takes minutes.
        return "all" if encoder.device.type == "cuda" else 0


class ImageCommittee(NeuralCommittee):
    """A committee of pretrained image encoders, over file paths, PIL images or arrays.

    An array is (height, width) or has 1, 3 or 4 channels first or last. Its floats run from 0 to
    1, and its integers from 0 to 255, or to 65,535 for uint16.

    Parameters
    ----------
    model : str or path
        A Hugging Face image encoder, by name or as a folder.
    trainable_layers : "auto", "all" or int
        0, which ``"auto"`` means, trains only linear heads, and the encoder sees each image once.
        ``"all"`` fine-tunes any model. A ViT or DINOv2 can also train just its top k layers.

    Other parameters and the attributes are ``TextCommittee``'s.
    """

    saved_as = "ImageCommittee"
    _encoder_type = ImageBackbone
    _encoder_keys = ("allows_cpu_bf16", "scales_12_bits")

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_IMAGE_MODEL,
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
        self.cache_dir = cache_dir
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs

    def check_rows(self, X: Rows, name: str = "X") -> list[Any]:
        """Return the images as a list, or raise."""
        return check_images(X, name)

    def row_keys(self, rows: Rows) -> Keys:
        """Return a number for each image's content: two files with the same bytes are copies."""
        return image_keys(rows)

    def _auto_layers(self, encoder: Backbone) -> Layers:
        return 0  # An image encoder's frozen features already separate most classes.
