"""Asking trained nets about many rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from skorch import NeuralNet
from torch import Tensor

from modal_bemps.inputs.rows import Positions
from modal_bemps.networks.batches import joined, stack_batches
from modal_bemps.networks.dropout import fixed_masks
from modal_bemps.networks.encoders.base import Encoder
from modal_bemps.runtime.devices import park


def ask(
    nets: Sequence[NeuralNet],
    mask_seeds: Sequence[Sequence[int | None]],
    encoder: Encoder,
    rows: Sequence[Any],
) -> Iterator[Tensor]:
    """Yield [labels, votes, classes] in parts: each net's members, under each of its masks."""
    for inputs in encoder.feature_chunks(rows, "Voting"):
        sizes, logits = list(map(encoder.n_labels, inputs)), []
        for net, seeds in zip(nets, mask_seeds, strict=True):
            with _on_device(net, encoder.device) as module:
                for seed in seeds:
                    with fixed_masks(module, seed):
                        logits.append(stack_batches(module, inputs, encoder.device, sizes))
        yield torch.cat(logits, 1).softmax(-1)


def last_layer(
    net: NeuralNet, encoder: Encoder, rows: Sequence[Any], labels: Positions
) -> tuple[Tensor, Tensor]:
    """Return a net's mean vote and its last linear layer's input at sorted labels, on the CPU."""

    def parts(module: Any) -> Iterator[Tensor]:
        start = 0
        for inputs in encoder.feature_chunks(rows, "Voting"):
            sizes = list(map(encoder.n_labels, inputs))
            first, last = labels.searchsorted([start, start + sum(sizes)])
            part = stack_batches(module.features, inputs, encoder.device, sizes)
            yield part[labels[first:last] - start]
            start += len(part)

    with _on_device(net, encoder.device) as module, torch.no_grad():
        features = joined(parts(module), len(labels))
        return module.logits(features).softmax(-1).mean(1).cpu(), features.cpu()


@contextmanager
def _on_device(net: NeuralNet, device: torch.device) -> Iterator[Any]:
    try:
        yield net.module_.to(device).eval()
    finally:
        park(net.module_, device)
