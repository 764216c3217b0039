"""A committee of fine-tuned Hugging Face text encoders."""

import os
from typing import Any

from modal_bemps.committees.neural import NeuralCommittee
from modal_bemps.labels.weights import ClassWeight
from modal_bemps.networks.backbone import Backbone
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.model_files import DEFAULT_TEXT_MODEL
from modal_bemps.networks.modes import Layers
from modal_bemps.networks.text import TextBackbone
from modal_bemps.rows.containers import Rows, check_texts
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
