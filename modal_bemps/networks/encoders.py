"""Pretrained models as scikit-learn transformers: rows in, cached embeddings out."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from modal_bemps.networks.backbone import Backbone
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.image import ImageBackbone
from modal_bemps.networks.model_files import DEFAULT_IMAGE_MODEL, DEFAULT_SENTENCE_MODEL
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.networks.sentence import SentenceBackbone, read_head
from modal_bemps.rows.containers import Rows, check_texts
from modal_bemps.rows.images import check_images
from modal_bemps.runtime.arguments import check_count
from modal_bemps.runtime.devices import Device, without_callers_modes


class Encoder(TransformerMixin, BaseEstimator, ABC):
    """A transformer from rows to embeddings. It learns nothing, so it needs no ``fit``."""

    def fit(self, X: Rows, y: Any = None) -> Self:
        """Check the rows and the parameters, and download the model if that is still to do."""
        self.check_rows(X)
        self.backbone()
        return self

    @without_callers_modes()
    def transform(self, X: Rows) -> NDArray[np.float32]:
        """Return an embedding per row. The model reads each distinct row once, ever."""
        rows = self.check_rows(X)
        if not rows:
            return self._embed([self._example()])[:0]
        return self._embed(rows)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the columns' names, such as ``textencoder0``."""
        prefix = type(self).__name__.lower()
        width = self._embed([self._example()]).shape[1]
        return np.array([f"{prefix}{column}" for column in range(width)], dtype=object)

    def __sklearn_tags__(self) -> Tags:
        """Tell scikit-learn that rows are strings, or paths made of them."""
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        tags.transformer_tags.preserves_dtype = []
        return tags

    @abstractmethod
    def check_rows(self, X: Rows, name: str = "X") -> list[Any]:
        """Return the rows as a list, or raise."""

    @abstractmethod
    def backbone(self) -> Backbone:
        """Return the model that the parameters describe. It loads no weights yet."""

    def _embed(self, rows: list[Any]) -> NDArray[np.float32]:
        return self.backbone().matrix(rows).cpu().numpy()

    @abstractmethod
    def _example(self) -> Any:
        """Return any row, to learn the width from."""


class TextEncoder(Encoder):
    """Turn texts into embeddings, as sentence-transformers would.

    The model's own pooling, dense layers, prompt and length are followed. A plain language model
    gives its mean token state. A text longer than the model's length is read in windows.

    Parameters
    ----------
    model : str or path
        A Hugging Face text encoder, by name or as a folder.
    prompt : str, optional
        Put before each text, in place of the model's own default, which for E5 is "query: ".
    layers : list of int
        Append the mean token state after each of these layers, counted from 1. Inner layers
        keep more of a text's form, and the last more of its topic.
    max_length : int
        The most tokens that are read of one text, over all its windows.
    cache_dir : path or False, optional
        The feature cache's folder. False keeps features in memory only.
    device : "auto", "cpu", "cuda" or "cuda:N"

    Examples
    --------
    >>> TextEncoder().transform(["My card has not arrived.", "Where is my card?"]).shape
    (2, 384)
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_SENTENCE_MODEL,
        *,
        prompt: str | None = None,
        layers: Sequence[int] = (),
        max_length: int = 8192,
        cache_dir: CacheDir = None,
        device: Device = "auto",
    ) -> None:
        self.model = model
        self.prompt = prompt
        self.layers = layers
        self.max_length = max_length
        self.cache_dir = cache_dir
        self.device = device

    def check_rows(self, X: Rows, name: str = "X") -> list[str]:
        """Return the texts as a list, or raise."""
        return check_texts(X, name)

    def backbone(self) -> SentenceBackbone:
        """Return the model that the parameters describe. It loads no weights yet."""
        if not isinstance(self.prompt, str | None):
            raise TypeError(f"prompt must be a string or None, got {self.prompt!r:.60}.")
        model = Pretrained.find(self.model)
        head = read_head(model)
        if self.prompt is not None:
            head = replace(head, prompt=self.prompt)
        return SentenceBackbone.load(
            model,
            self.cache_dir,
            self.device,
            max_length=self.max_length,
            head=head,
            layers=self._checked_layers(model.config()),
        )

    def _checked_layers(self, config: dict[str, Any]) -> list[int]:
        if not isinstance(self.layers, list | tuple | range | np.ndarray):
            raise TypeError(f"layers must be a list of numbers, got {self.layers!r:.60}.")
        layers = [check_count("Each of layers", layer) for layer in self.layers]
        depth = config.get("num_hidden_layers") or config.get("n_layers") or config.get("n_layer")
        if depth and max(layers, default=0) > depth:
            raise ValueError(f"layers={layers}, but model={self.model!r} has only {depth} layers.")
        return layers

    def _example(self) -> str:
        return ""


class ImageEncoder(Encoder):
    """Turn images into embeddings: the class token's output, or else the mean output.

    Rows are file paths, PIL images or arrays, as for ``ImageCommittee``. ``model`` is a Hugging
    Face image encoder, and the other parameters are ``TextEncoder``'s.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_IMAGE_MODEL,
        *,
        cache_dir: CacheDir = None,
        device: Device = "auto",
    ) -> None:
        self.model = model
        self.cache_dir = cache_dir
        self.device = device

    def check_rows(self, X: Rows, name: str = "X") -> list[Any]:
        """Return the images as a list, or raise."""
        return check_images(X, name)

    def backbone(self) -> ImageBackbone:
        """Return the model that the parameters describe. It loads no weights yet."""
        return ImageBackbone.load(self.model, self.cache_dir, self.device)

    def _example(self) -> NDArray[np.uint8]:
        return np.zeros((32, 32), dtype=np.uint8)
