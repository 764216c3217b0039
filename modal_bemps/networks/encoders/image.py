"""Encoding images."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from modal_bemps.inputs import images
from modal_bemps.networks.batches import pad
from modal_bemps.networks.encoders.base import CPU, Encoder, Layers
from modal_bemps.networks.model_files import IMAGES
from modal_bemps.runtime.devices import autocast


@dataclass(frozen=True)
class ImageEncoder(Encoder):
    """An image is its class token's output, or the mean output of a model without that token."""

    modality = IMAGES
    separable = "a ViT or DINOv2"
    chunk_size = 128

    def __post_init__(self) -> None:
        """Refuse a model whose features are random."""
        if self.model.config().get("mask_ratio"):
            raise ValueError(
                f"model={self.model.name!r} hides random patches of every image. Save a copy of "
                "it with mask_ratio=0, and pass that folder."
            )

    @staticmethod
    def is_separable(config: dict[str, Any]) -> bool:
        """Tell whether the model is embeddings, a list of layers and a norm."""
        return config.get("model_type") in ("vit", "dinov2")

    @classmethod
    def auto_layers(cls, config: dict[str, Any], device: torch.device) -> Layers:
        """Return 0: an image encoder's frozen features already separate most classes."""
        return 0

    def features(self, rows: Sequence[Any]) -> list[Tensor]:
        """Return the members' input for each image."""
        if self.trainable_layers == "all":
            return [pixels.half() for pixels in self.pixels(rows)]

        def prepare(unseen: list[tuple[images.Picture, bytes]]) -> list[Tensor]:
            pixels = self.pixels([picture for picture, _ in unseen])
            for picture, digest in unseen:
                # Or the old content's entry would hold the new content's features for good.
                if isinstance(picture, Path) and images.digest(picture) != digest:
                    raise OSError(f"The image {str(picture)!r} changed while it was being read.")
            return pixels

        keyed = [(picture, images.digest(picture)) for picture in rows]
        name = f"images below {self.trainable_layers}"
        return self._cached(keyed, lambda pair: pair[1], prepare, self._frozen, name)

    def pixels(self, pictures: Sequence[images.Picture]) -> list[Tensor]:
        """Return [channels, height, width] for each image, holding one at full size at a time."""
        process = self.model.preprocessor()
        rows = [
            process(images.load(picture), return_tensors="pt")["pixel_values"][0].float()
            for picture in pictures
        ]
        if len({row.shape for row in rows}) > 1:
            raise ValueError(
                f"model={self.model.name!r} does not bring all images to one size. Use a model "
                "that does, or resize them first."
            )
        return rows

    def body(self) -> tuple[nn.Module, int]:
        """Return a fresh copy of the trainable layers, and the width of their output."""
        model = self._tower(CPU)
        body: nn.Module
        if self.trainable_layers == "all":
            body = WholeModel(model)
            # Configurations have no common name for it.
            blank = pad(self.pixels([np.zeros((32, 32), dtype=np.uint8)]), CPU)
            width = body(**blank).shape[1]
        else:
            body = TopLayers(*_layers(model)[-self.trainable_layers :], model.layernorm)
            width = model.config.hidden_size
        return copy.deepcopy(body).requires_grad_(), width

    def _tower(self, device: torch.device) -> Any:
        model = self.model.encoder(device)
        return getattr(model, "vision_model", model)  # CLIP has one for text too.

    def _frozen(self, inputs: Tensor, mask: Tensor) -> list[Tensor]:
        model = self._tower(self.device)
        with autocast(self.device):
            if self.trainable_layers == 0:
                return [row.clone() for row in WholeModel(model)(inputs, mask).float().split(1)]
            states = model.embeddings(inputs)
            for layer in _layers(model)[: -int(self.trainable_layers)]:
                states = layer(states)
        return [row.half().clone() for row in states]


class WholeModel(nn.Module):
    """Any image encoder, through its own forward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        names = [name.rpartition(".")[2] for name, _ in model.named_parameters()]
        self.has_class_token = "cls_token" in names or "class_embedding" in names

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return [rows, width]. Not the pooler's output: its weights may be untrained."""
        states = self.model(pixel_values=inputs).last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)

    def train(self, mode: bool = True) -> Self:
        """Keep batch norm's pretrained statistics, which a few small batches would only spoil."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self


class TopLayers(nn.ModuleList):
    """The class token's output of a vision transformer's last layers."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(layers)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return [rows, width]."""
        for layer in self:
            inputs = layer(inputs)
        return inputs[:, 0]


def _layers(model: Any) -> list[nn.Module]:
    return list(model.layers if hasattr(model, "layers") else model.encoder.layer)
