"""A pretrained model as a source of features, and running a model on rows of unequal length.

A mode decides how much of the model is trained.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from modal_bemps.networks.cache import CacheDir, cached
from modal_bemps.networks.model_files import Modality
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.runtime.devices import (
    Device,
    autocast,
    batch_tokens,
    resolve_device,
    retry_on_oom,
    uses_bf16,
)
from modal_bemps.runtime.loops import blocks, progress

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
        if not isinstance(model, Pretrained):
            model = Pretrained.find(model, cls.modality)
        return cls(model, cache_dir, where, allows_cpu_bf16=uses_bf16(where), **options)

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
        """Return a chunk's size on this device, given its size on a CPU."""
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


def map_batches(
    function: Callable[..., list[Tensor]], rows: Sequence[Tensor], device: torch.device
) -> list[Tensor]:
    """Return the tensor that ``function(inputs, mask)`` gives for each row, in the rows' order."""
    outputs, order = _run(function, rows, device)
    results = [result for output in outputs for result in output]
    return [results[place] for place in order.argsort().tolist()]


def stack_batches(
    function: Callable[..., Tensor],
    rows: Sequence[Tensor],
    device: torch.device,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """Return ``function(inputs, mask)`` as if all rows were one batch.

    ``sizes`` are the rows' numbers of outputs, by default one each.
    """
    outputs, order = _run(function, rows, device)
    if sizes is not None:
        order = order.repeat_interleave(torch.tensor(sizes)[order])
    return torch.cat(outputs)[order.argsort(stable=True)]


def _run(
    function: Callable[..., T], rows: Sequence[Tensor], device: torch.device
) -> tuple[list[T], Tensor]:
    """Return the outputs of length-sorted batches, and the rows' positions in that order."""
    lengths = list(map(_n_tokens, rows))

    def run_batch(positions: list[int]) -> T:
        padded = pad([rows[at] for at in positions], device)
        return function(**padded)

    @torch.no_grad()
    def attempt(max_tokens: int) -> tuple[list[T], Tensor]:
        batches = list(by_length(lengths, max_tokens))
        outputs = [run_batch(batch) for batch in batches]
        return outputs, torch.tensor([at for batch in batches for at in batch])

    return retry_on_oom(attempt, batch_tokens(device))


def _n_tokens(row: Tensor) -> int:
    """Return a row's length. An image counts as its patches of 16 x 16 pixels."""
    if row.ndim < 3:
        return row.shape[0]
    return 1 + row[0].numel() // 256


def by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Group positions, longest rows first, into batches of at most ``max_tokens`` once padded."""
    order = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    start = 0
    while start < len(order):
        size = max(1, max_tokens // lengths[order[start]])
        yield order[start : start + size]
        start += size


def pad(rows: Sequence[Tensor], device: torch.device) -> dict[str, Tensor]:
    """Pad rows on the right to the longest of them.

    The result is a plain dict because skorch moves nothing else to its device.
    """
    if len({row.device for row in rows}) > 1:
        rows = [row.to(device) for row in rows]
    sizes = [row.shape[0] for row in rows]
    if min(sizes) == max(sizes):
        inputs = torch.stack(list(rows))
    else:
        inputs = pad_sequence(list(rows), batch_first=True)
    inputs = inputs.to(device)
    if inputs.is_floating_point():
        inputs = inputs.float()
    lengths = torch.tensor(sizes, device=device)
    mask = torch.arange(inputs.shape[1], device=device) < lengths[:, None]
    return {"inputs": inputs, "mask": mask}


def unpad(padded: Tensor, mask: Tensor) -> list[Tensor]:
    """Return each row without its padding, as a copy, so that it keeps no batch alive."""
    return [row[:n].clone() for row, n in zip(padded, mask.sum(1).tolist(), strict=True)]


def concatenate(parts: Iterable[Tensor], length: int) -> Tensor:
    """Return ``torch.cat(parts)``, which has ``length`` rows, without holding the parts twice."""
    result = torch.empty(0)
    start = 0
    for part in parts:
        if not start:
            result = part.new_empty(length, *part.shape[1:])
        result[start : start + len(part)] = part
        start += len(part)
    return result
