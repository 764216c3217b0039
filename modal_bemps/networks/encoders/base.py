"""An encoder, cut into a frozen trunk that members share and a body that each one trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from modal_bemps.networks.batches import map_batches
from modal_bemps.networks.cache import CacheDir, cached
from modal_bemps.networks.model_files import Modality
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.runtime.blocks import blocks
from modal_bemps.runtime.devices import uses_bf16
from modal_bemps.runtime.progress import progress

Layers: TypeAlias = int | Literal["all"]
T = TypeVar("T")

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Encoder(ABC):
    """What the members' inputs are, and the pretrained part of a member that reads them.

    ====================  ==================================  ====================
    ``trainable_layers``  one input                           ``body``
    ====================  ==================================  ====================
    0                     a vector per label, [l, width]      none
    k                     the states below them, [t, width]   the top k layers
    ``"all"``             token ids or pixels                 the whole model
    ====================  ==================================  ====================

    A text or an image is one input with one label. A sentence has a label per word, and is
    several inputs if it is long.
    """

    model: Pretrained
    trainable_layers: Layers
    cache_dir: CacheDir
    device: torch.device

    modality: ClassVar[Modality]
    separable: ClassVar[str]
    """The models whose top layers can be trained alone, as an error names them."""
    chunk_size: ClassVar[int] = 512

    @abstractmethod
    def features(self, rows: Sequence[Any]) -> list[Tensor]:
        """Return the members' inputs for these rows."""

    @abstractmethod
    def body(self) -> tuple[nn.Module, int]:
        """Return a copy of the trainable layers, which give a vector per label, and its width."""

    @staticmethod
    @abstractmethod
    def is_separable(config: dict[str, Any]) -> bool:
        """Tell whether this model's top layers can be trained alone."""

    @classmethod
    @abstractmethod
    def auto_layers(cls, config: dict[str, Any], device: torch.device) -> Layers:
        """Return what ``trainable_layers="auto"`` means."""

    def n_labels(self, features: Tensor) -> int:
        """Return how many labels one input stands for."""
        return 1

    def feature_chunks(self, rows: Sequence[Any], activity: str) -> Iterator[list[Tensor]]:
        """Yield the rows' inputs, few enough at a time to fit in memory."""
        return map(self.features, self.chunks(rows, activity))

    def chunks(self, rows: Sequence[T], activity: str) -> Iterator[Sequence[T]]:
        """Yield the rows in parts, showing progress."""
        with progress(activity, len(rows), "row") as bar:
            for part in blocks(len(rows), 1, self._per_device(self.chunk_size)):
                yield rows[part]
                bar.update(part.stop - part.start)

    def embeddings(self, rows: Sequence[Any]) -> Iterator[Tensor]:
        """Yield a vector per row that needs no labels, from features that later rounds reuse."""
        encoder = replace(self, trainable_layers=0) if self.trainable_layers == "all" else self
        for chunk in encoder.chunks(rows, "Encoding"):
            yield torch.stack([each.float().mean(0).cpu() for each in encoder._gists(chunk)])

    @classmethod
    def resolve_layers(cls, requested: object, model: Pretrained, device: torch.device) -> Layers:
        """Return the mode that ``trainable_layers=requested`` means for this model and device."""
        config = model.config()
        if requested == "all":
            return "all"
        if requested == "auto":
            return cls.auto_layers(config, device)
        if isinstance(requested, bool) or not isinstance(requested, Integral) or int(requested) < 0:
            raise ValueError(
                f"trainable_layers must be 'auto', 'all' or a number of layers, got {requested!r}."
            )
        if requested and not cls.is_separable(config):
            raise ValueError(
                f"trainable_layers={requested} needs {cls.separable}, but model={model.name!r} "
                f"is of type {config.get('model_type')}. Use 0 or 'all' with it."
            )
        depth = config.get("num_hidden_layers") or config.get("n_layers")
        if depth and int(requested) > depth:
            raise ValueError(
                f"trainable_layers={requested}, but model={model.name!r} has only {depth} layers."
            )
        return int(requested)

    def _gists(self, rows: Sequence[Any]) -> list[Tensor]:
        """Return one input per row."""
        return self.features(rows)

    def _per_device(self, size: int) -> int:
        return size if self.device.type == "cpu" else 16 * size

    def _cached(
        self,
        rows: Sequence[T],
        content: Callable[[T], bytes],
        prepare: Callable[[list[T]], list[Tensor]],
        function: Callable[[Tensor, Tensor], list[Tensor]],
        *name: object,
    ) -> list[Tensor]:
        """Return ``function(inputs, mask)``'s result for each prepared row, computed once."""
        return cached(
            lambda unseen: map_batches(function, prepare(unseen), self.device),
            rows,
            content,
            settings=(self.model.revision, *name, uses_bf16(self.device)),
            cache_dir=self.cache_dir,
            device=self.device,
        )
