"""Asking trained nets about many rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from skorch import NeuralNet
from torch import Tensor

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
    net: NeuralNet, encoder: Encoder, rows: Sequence[Any], n_labels: int
) -> tuple[Tensor, Tensor]:
    """Return the mean vote of a net's members and its last linear layer's input, on the CPU."""
    with _on_device(net, encoder.device) as module, torch.no_grad():
        chunks, device = encoder.feature_chunks(rows, "Voting"), encoder.device
        parts = (
            stack_batches(module.features, inputs, device, list(map(encoder.n_labels, inputs)))
            for inputs in chunks
        )
        features = joined(parts, n_labels)
        return module.logits(features).softmax(-1).mean(1).cpu(), features.cpu()


@contextmanager
def _on_device(net: NeuralNet, device: torch.device) -> Iterator[Any]:
    try:
        yield net.module_.to(device).eval()
    finally:
        park(net.module_, device)
