"""Encoding images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from modal_bemps.networks.backbone import CPU, Backbone, pad
from modal_bemps.networks.model_files import IMAGES
from modal_bemps.rows import images


@dataclass(frozen=True)
class ImageBackbone(Backbone):
    """An image is its class token's output, or the mean output of a model without that token."""

    scales_12_bits: bool = True
    """False in a saved model that learned from such images while they were nearly black."""

    modality = IMAGES
    separable_models = "a ViT or DINOv2"
    chunk_size = 128

    def __post_init__(self) -> None:
        """Refuse a model whose features are random."""
        if self.model.config().get("mask_ratio"):
            raise ValueError(
                f"model={self.model.name!r} hides random patches of every image. Save a copy of "
                "it with mask_ratio=0, and pass that folder."
            )

    @property
    def can_train_top_layers(self) -> bool:
        """Whether the model is embeddings, a list of layers and a norm."""
        return self.model.config().get("model_type") in ("vit", "dinov2")

    def inputs(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return each image's pixels, in half precision to save memory."""
        return [pixels.half() for pixels in self._pixels(examples)]

    def states(self, examples: Sequence[Any], n_top: int) -> list[Tensor]:
        """Return each image's patch states below the top layers."""

        def compute(inputs: Tensor, mask: Tensor) -> list[Tensor]:
            model = self._vision_model(self.device)
            with self.autocast():
                states = model.embeddings(inputs)
                for layer in _layers(model)[:-n_top]:
                    states = layer(states)
            return [row.half().clone() for row in states]

        return self._cached_by_content(examples, compute, f"images below {n_top}")

    def vectors(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return each image's output."""

        def compute(inputs: Tensor, mask: Tensor) -> list[Tensor]:
            with self.autocast():
                output = WholeModel(self._vision_model(self.device))(inputs, mask)
            return [row.clone() for row in output.float().split(1)]

        return self._cached_by_content(examples, compute, "images below 0")

    def whole_model(self) -> tuple[nn.Module, int]:
        """Return the model, and its width from a trial: configurations share no name for it."""
        model = WholeModel(self._vision_model(CPU))
        blank = pad(self._pixels([np.zeros((32, 32), dtype=np.uint8)]), CPU)
        return model, model(**blank).shape[1]

    def top_layers(self, n_top: int) -> tuple[nn.Module, int]:
        """Return the class token's output of the top layers."""
        model = self._vision_model(CPU)
        return ClassToken(*_layers(model)[-n_top:], model.layernorm), model.config.hidden_size

    def _cached_by_content(
        self,
        pictures: Sequence[images.Picture],
        compute: Callable[[Tensor, Tensor], list[Tensor]],
        name: str,
    ) -> list[Tensor]:
        """Return ``compute``'s result for each image, computed once per content."""

        def prepare(unseen: list[tuple[images.Picture, bytes]]) -> list[Tensor]:
            pixels = self._pixels([picture for picture, _ in unseen])
            for picture, digest in unseen:
                # Otherwise the new image's features would be cached under the old digest.
                if isinstance(picture, Path) and images.digest(picture) != digest:
                    raise OSError(f"The image {str(picture)!r} changed while it was being read.")
            return pixels

        keyed = [(picture, images.digest(picture)) for picture in pictures]
        return self._cached(
            keyed, lambda pair: pair[1], prepare, compute, name, self.scales_12_bits
        )

    def _pixels(self, pictures: Sequence[images.Picture]) -> list[Tensor]:
        """Return [channels, height, width] for each image, holding one at full size at a time."""
        process = self.model.preprocessor()
        rows = []
        for picture in pictures:
            image = images.load(picture, scales_12_bits=self.scales_12_bits)
            batch = process(image, return_tensors="pt")["pixel_values"]
            rows.append(batch[0].float())
        if len({row.shape for row in rows}) > 1:
            raise ValueError(
                f"model={self.model.name!r} does not bring all images to one size. Use a model "
                "that does, or resize them first."
            )
        return rows

    def _vision_model(self, device: torch.device) -> Any:
        model = self.model.encoder(device)
        return getattr(model, "vision_model", model)  # CLIP also has a text model.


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


class ClassToken(nn.ModuleList):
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
