"""Running trained nets on many rows, with fixed masks for MC dropout.

A gain compares a member's votes at two rows, so the member must be one function at both. A mask
therefore covers features, or channels, and is shared by all rows, positions and batches.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor, nn

from modal_bemps.networks.batches import concatenate, stack_batches
from modal_bemps.networks.modes import Mode
from modal_bemps.rows.containers import Positions
from modal_bemps.runtime.devices import offload_to_cpu

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def dropout_layers(module: nn.Module) -> list[nn.Module]:
    """Return the layers that a mask can act on."""
    return [layer for layer in module.modules() if isinstance(layer, _DROPOUTS) and 0 < layer.p < 1]


@contextmanager
def fixed_masks(module: nn.Module, seed: int | None) -> Iterator[None]:
    """Apply the masks that ``seed`` names to a module in eval mode; none for ``None``."""
    with ExitStack() as hooks:
        if seed is not None:
            for index, layer in enumerate(dropout_layers(module)):
                hooks.enter_context(layer.register_forward_hook(partial(_mask, (seed, index))))
        yield


def _mask(seed: tuple[int, int], layer: nn.Dropout, _: object, output: Tensor) -> Tensor:
    axis = output.ndim - 1 if isinstance(layer, nn.Dropout) else 1
    # The same seed gives the same first values, even if padding makes this axis longer.
    kept = np.random.default_rng(seed).random(output.shape[axis]) >= layer.p
    mask = torch.from_numpy(kept / (1 - layer.p)).to(output)
    return output * mask.view(-1, *[1] * (output.ndim - 1 - axis))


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
