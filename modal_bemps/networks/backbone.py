"""A pretrained model as a source of features. A mode decides how much of it is trained."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn

from modal_bemps.networks.batches import concatenate, map_batches
from modal_bemps.networks.cache import CacheDir, cached
from modal_bemps.networks.model_files import Modality
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.runtime.blocks import blocks
from modal_bemps.runtime.devices import Device, autocast, resolve_device, uses_bf16
from modal_bemps.runtime.progress import progress

T = TypeVar("T")

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Backbone(ABC):
    """Gives a model's input, its states at any depth or its output, and the layers after each.

    It works on *examples*, each of which the model reads at once. A text or an image is one
    example with one item. A sentence has an item per word, and is several examples if it is long.
    """

    model: Pretrained
    cache_dir: CacheDir
    device: torch.device
    allows_cpu_bf16: bool = field(kw_only=True)
    """False where a committee was fitted in float32, so that it goes on voting as it did."""

    modality: ClassVar[Modality]
    separable_models: ClassVar[str]
    """The models whose top layers can be trained alone, as an error names them."""
    chunk_size: ClassVar[int] = 512

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | Pretrained,
        cache_dir: CacheDir = None,
        device: Device = "auto",
        **options: Any,
    ) -> Self:
        """Find or download the model. Its weights are loaded when they are first needed."""
        where = resolve_device(device)
        found = model if isinstance(model, Pretrained) else Pretrained.find(model, cls.modality)
        return cls(found, cache_dir, where, allows_cpu_bf16=uses_bf16(where), **options)

    @property
    @abstractmethod
    def can_train_top_layers(self) -> bool:
        """Whether this model's top layers can be trained alone."""

    @abstractmethod
    def inputs(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return token ids or pixels, for ``whole_model``."""

    @abstractmethod
    def states(self, examples: Sequence[Any], n_top: int) -> list[Tensor]:
        """Return the cached states below the top layers, [tokens, width], for ``top_layers``."""

    @abstractmethod
    def vectors(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return the model's cached output, [items, width]."""

    @abstractmethod
    def whole_model(self) -> tuple[nn.Module, int]:
        """Return the module from ``inputs`` to a vector per item, and their width. Copy it."""

    @abstractmethod
    def top_layers(self, n_top: int) -> tuple[nn.Module, int]:
        """Return the module from ``states`` to a vector per item, and their width. Copy it."""

    @property
    def bf16(self) -> bool:
        """Whether the frozen layers run in bf16."""
        return uses_bf16(self.device) and (self.allows_cpu_bf16 or self.device.type == "cuda")

    def autocast(self) -> torch.autocast:
        """Return the context that the frozen layers run in."""
        return autocast(self.device, self.bf16)

    def matrix(self, rows: Sequence[Any]) -> Tensor:
        """Return the ``vectors`` of one or more rows of one item each, [rows, width]."""
        chunks = (self.vectors(chunk) for chunk in self.row_chunks(rows, "Encoding"))
        if self.device.type != "cpu":  # The cache may hold some vectors on the CPU.
            chunks = ([vector.to(self.device) for vector in chunk] for chunk in chunks)
        return concatenate(map(torch.cat, chunks), len(rows))

    def identity(self) -> tuple[object, ...]:
        """Return what two backbones share if either can stand in for the other."""
        return self.model, self.cache_dir, str(self.device), self.bf16

    def n_items(self, example: Any) -> int:
        """Return how many items an example has."""
        return 1

    def first_examples(self, rows: Sequence[Any]) -> Sequence[Any]:
        """Return one example for each row."""
        return rows

    def example_chunks(self, rows: Sequence[Any], activity: str) -> Iterator[Sequence[Any]]:
        """Yield the rows' examples, few enough at a time for their features to fit in memory."""
        return self.row_chunks(rows, activity)

    def row_chunks(self, rows: Sequence[T], activity: str) -> Iterator[Sequence[T]]:
        """Yield the rows in parts, showing progress."""
        with progress(activity, len(rows), "row") as bar:
            for part in blocks(len(rows), 1, self._scaled_to_device(self.chunk_size)):
                yield rows[part]
                bar.update(part.stop - part.start)

    def _scaled_to_device(self, size: int) -> int:
        return size if self.device.type == "cpu" else 16 * size

    def _cached(
        self,
        examples: Sequence[T],
        content: Callable[[T], bytes],
        prepare: Callable[[list[T]], list[Tensor]],
        function: Callable[[Tensor, Tensor], list[Tensor]],
        *name: object,
    ) -> list[Tensor]:
        """Return ``function(inputs, mask)``'s result for each example, computed once."""

        def compute(unseen: list[T]) -> list[Tensor]:
            return map_batches(function, prepare(unseen), self.device)

        return self._computed_once(compute, examples, content, *name)

    def _computed_once(
        self,
        compute: Callable[[list[T]], list[Tensor]],
        examples: Sequence[T],
        content: Callable[[T], bytes],
        *name: object,
    ) -> list[Tensor]:
        """Return ``compute``'s result for each example, cached under the model and ``name``."""
        key = (self.model.revision, *name)
        can_use_float32 = self.bf16 and self.device.type == "cpu"
        return cached(
            compute,
            examples,
            content,
            key=(*key, self.bf16),
            fallback_key=(*key, False) if can_use_float32 else None,
            cache_dir=self.cache_dir,
            device=self.device,
        )
