"""A committee of Hugging Face image encoders."""

import os
from typing import Any

from modal_bemps.committees.neural import NeuralCommittee
from modal_bemps.labels.weights import ClassWeight
from modal_bemps.networks.backbone import Backbone
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.image import ImageBackbone
from modal_bemps.networks.model_files import DEFAULT_IMAGE_MODEL
from modal_bemps.networks.modes import Layers
from modal_bemps.rows.containers import Rows
from modal_bemps.rows.images import check_images, image_keys
from modal_bemps.rows.keys import Keys
from modal_bemps.runtime.devices import Device
from modal_bemps.runtime.seeds import Seed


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
