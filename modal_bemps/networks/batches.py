"""Turning rows of unequal length into padded batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from modal_bemps.runtime.devices import batch_tokens, retry_on_oom

T = TypeVar("T")


def concatenate(parts: Iterable[Tensor], length: int) -> Tensor:
    """Return ``torch.cat(parts)``, which has ``length`` rows, without holding the parts twice."""
    result, start = torch.empty(0), 0
    for part in parts:
        if not start:
            result = part.new_empty(length, *part.shape[1:])
        result[start : start + len(part)] = part
        start += len(part)
    return result


def pad(rows: Sequence[Tensor], device: torch.device) -> dict[str, Tensor]:
    """Pad rows on the right to the longest of them.

    The result is a plain dict because skorch moves nothing else to its device.
    """
    if len({row.device for row in rows}) > 1:
        rows = [row.to(device) for row in rows]
    sizes = [row.shape[0] for row in rows]
    is_even = min(sizes) == max(sizes)
    inputs = (torch.stack(list(rows)) if is_even else pad_sequence(list(rows), True)).to(device)
    lengths = torch.tensor(sizes, device=device)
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
    # An image counts as its patches of 16 x 16 pixels.
    lengths = [row.shape[0] if row.ndim < 3 else 1 + row[0].numel() // 256 for row in rows]

    @torch.no_grad()
    def attempt(max_tokens: int) -> tuple[list[T], Tensor]:
        batches = list(by_length(lengths, max_tokens))
        outputs = [function(**pad([rows[at] for at in batch], device)) for batch in batches]
        return outputs, torch.tensor([at for batch in batches for at in batch])

    return retry_on_oom(attempt, batch_tokens(device))
