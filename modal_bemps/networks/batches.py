"""Turning rows of unequal length into padded batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from modal_bemps.runtime.blocks import blocks
from modal_bemps.runtime.devices import halving_on_oom
from modal_bemps.runtime.progress import progress

T = TypeVar("T")


def in_chunks(rows: Sequence[T], activity: str, device: torch.device) -> Iterator[Sequence[T]]:
    """Yield few enough rows at a time that their features fit in memory, showing progress."""
    with progress(activity, len(rows), "row") as bar:
        for part in blocks(len(rows), 1, 512 if device.type == "cpu" else 8192):
            yield rows[part]
            bar.update(part.stop - part.start)


def map_chunks(
    function: Callable[[Sequence[T]], Tensor],
    rows: Sequence[T],
    activity: str,
    device: torch.device,
) -> Tensor:
    """Return ``function(rows)``, computed chunk by chunk."""
    result, start = torch.empty(0), 0
    for chunk in in_chunks(rows, activity, device):
        block = function(chunk)
        if not start:  # Filled in place: joining the chunks would hold them twice.
            result = block.new_empty(len(rows), *block.shape[1:])
        result[start : start + len(chunk)] = block
        start += len(chunk)
    return result


def pad(rows: Sequence[Tensor], device: torch.device) -> dict[str, Tensor]:
    """Pad rows on the right to the longest of them.

    The result is a plain dict because skorch moves nothing else to its device.
    """
    if len({row.device for row in rows}) > 1:
        rows = [row.to(device) for row in rows]
    inputs = pad_sequence(list(rows), batch_first=True).to(device)
    lengths = torch.tensor([row.shape[0] for row in rows], device=device)
    mask = torch.arange(inputs.shape[1], device=device) < lengths[:, None]
    return {"inputs": inputs.float() if inputs.is_floating_point() else inputs, "mask": mask}


def unpad(padded: Tensor, mask: Tensor) -> list[Tensor]:
    """Return each row without its padding, as a copy, so that it keeps no batch alive."""
    return [row[:n].clone() for row, n in zip(padded, mask.sum(1).tolist(), strict=True)]


def by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Group positions, longest rows first, into batches of at most ``max_tokens`` once padded."""
    order = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    start = 0
    while start < len(order):
        size = max(1, max_tokens // lengths[order[start]])
        yield order[start : start + size]
        start += size


def map_batches(
    function: Callable[..., list[Tensor]], rows: Sequence[Tensor], device: torch.device
) -> list[Tensor]:
    """Return the tensor that ``function(inputs, mask)`` gives for each row, in the rows' order."""
    outputs, places = _run(function, rows, device)
    results = [result for output in outputs for result in output]
    return [results[place] for place in places.tolist()]


def stack_batches(
    function: Callable[..., Tensor], rows: Sequence[Tensor], device: torch.device
) -> Tensor:
    """Return ``function(inputs, mask)`` as if all rows were one batch."""
    outputs, places = _run(function, rows, device)
    return torch.cat(outputs)[places]


def _run(
    function: Callable[..., T], rows: Sequence[Tensor], device: torch.device
) -> tuple[list[T], Tensor]:
    """Return the outputs of length-sorted batches, and each row's place among them."""

    @torch.no_grad()
    def attempt(max_tokens: int) -> tuple[list[T], Tensor]:
        batches = list(by_length([row.shape[0] for row in rows], max_tokens))
        outputs = [function(**pad([rows[at] for at in batch], device)) for batch in batches]
        return outputs, torch.tensor([at for batch in batches for at in batch]).argsort()

    return halving_on_oom(attempt, 4096 if device.type == "cpu" else 65_536)
