"""Running trained nets on many rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from skorch import NeuralNet
from torch import Tensor

from modal_bemps.inputs.rows import Positions
from modal_bemps.networks.batches import concatenate, stack_batches
from modal_bemps.networks.dropout import fixed_masks
from modal_bemps.networks.modes import Mode
from modal_bemps.runtime.devices import offload_to_cpu


def member_logits(
    nets: Sequence[NeuralNet],
    mask_seeds: Sequence[Sequence[int | None]],
    mode: Mode,
    rows: Sequence[Any],
) -> Iterator[Tensor]:
    """Yield [items, votes, outputs] in parts: each net's members, under each of its masks."""
    device = mode.encoder.device
    for inputs, sizes in mode.input_chunks(rows, "Voting"):
        logits = []
        for net, seeds in zip(nets, mask_seeds, strict=True):
            with _on_device(net, device) as module:
                for seed in seeds:
                    with fixed_masks(module, seed):
                        logits.append(stack_batches(module, inputs, device, sizes))
        yield torch.cat(logits, 1)


def last_layer_input(net: NeuralNet, mode: Mode, rows: Sequence[Any], items: Positions) -> Tensor:
    """Return the input of a net's last linear layer at the sorted positions ``items``."""
    device = mode.encoder.device

    def parts(module: Any) -> Iterator[Tensor]:
        start = 0
        for inputs, sizes in mode.input_chunks(rows, "Voting"):
            first, last = items.searchsorted([start, start + sum(sizes)])
            yield stack_batches(module.features, inputs, device, sizes)[items[first:last] - start]
            start += sum(sizes)

    with _on_device(net, device) as module:
        return concatenate(parts(module), len(items))


@torch.no_grad()
def last_layer_output(net: NeuralNet, features: Tensor) -> Tensor:
    """Return the logits for that input, [items, members, outputs]."""
    with _on_device(net, features.device) as module:
        return module.logits(features)


@contextmanager
def _on_device(net: NeuralNet, device: torch.device) -> Iterator[Any]:
    try:
        yield net.module_.to(device).eval()
    finally:
        offload_to_cpu(net.module_, device)
