"""Asking trained nets about many texts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from skorch import NeuralNet
from torch import Tensor

from modal_bemps.networks.batches import map_chunks, stack_batches
from modal_bemps.networks.dropout import fixed_masks
from modal_bemps.networks.encoder import TextEncoder
from modal_bemps.runtime.devices import park


def ask(
    nets: Sequence[NeuralNet],
    mask_seeds: Sequence[Sequence[int | None]],
    encoder: TextEncoder,
    texts: Sequence[str],
) -> Tensor:
    """Return [texts, votes, classes] on the device: each net's members, under each of its masks."""

    def vote(chunk: Sequence[str]) -> Tensor:
        rows, logits = encoder.features(chunk), []
        for net, seeds in zip(nets, mask_seeds, strict=True):
            with _on_device(net, encoder.device) as module:
                for seed in seeds:
                    with fixed_masks(module, seed):
                        logits.append(stack_batches(module, rows, encoder.device))
        return torch.cat(logits, 1).softmax(-1)

    return map_chunks(vote, texts, "Voting", encoder.device)


def last_layer(net: NeuralNet, encoder: TextEncoder, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Return the mean vote of a net's members and its last linear layer's input, on the CPU."""
    with _on_device(net, encoder.device) as module, torch.no_grad():
        features = map_chunks(
            lambda chunk: stack_batches(module.features, encoder.features(chunk), encoder.device),
            texts,
            "Voting",
            encoder.device,
        )
        return module.logits(features).softmax(-1).mean(1).cpu(), features.cpu()


@contextmanager
def _on_device(net: NeuralNet, device: torch.device) -> Iterator[Any]:
    try:
        yield net.module_.to(device).eval()
    finally:
        park(net.module_, device)
