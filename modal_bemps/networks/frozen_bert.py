"""The BERT family's forward pass for encoding on a CPU, with no padding anywhere.

All tokens of a batch lie end to end. Texts of one length are adjacent, so attention reads them as
a view, with no mask. ``bert.Layer`` is the form for training and for GPUs.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from modal_bemps.networks import bert

_FEED_FORWARD_TOKENS = 1024
"""Larger buffers are mapped anew for each product, and the page faults cost a tenth of the time."""


def states_after(
    model: Any, inputs: Tensor, mask: Tensor, depths: Sequence[int], *, bf16: bool
) -> list[Tensor]:
    """Return the padded token states after each of so many layers, in float32."""
    run = _on_cpu if inputs.device.type == "cpu" else _on_gpu
    states = run(model, model.embeddings(inputs), mask, set(depths), bf16)
    found = dict(states)
    return [found[depth].float() for depth in depths]


def _on_gpu(
    model: Any, states: Tensor, mask: Tensor, depths: set[int], bf16: bool
) -> Iterator[tuple[int, Tensor]]:
    yield 0, states
    for depth, layer in enumerate(bert.layers_of(model)[: max(depths)], 1):
        with torch.autocast(states.device.type, torch.bfloat16, enabled=bf16):
            states = layer.eval()(states, mask)
        if depth in depths:
            yield depth, states


def _on_cpu(
    model: Any, states: Tensor, mask: Tensor, depths: set[int], bf16: bool
) -> Iterator[tuple[int, Tensor]]:
    yield 0, states
    dtype = torch.bfloat16 if bf16 else torch.float32
    lengths, counts = (x.tolist() for x in mask.sum(1).unique_consecutive(return_counts=True))
    tokens, runs = states[mask].to(dtype), list(zip(counts, lengths, strict=True))
    for depth, layer in enumerate(_frozen_layers(model, dtype)[: max(depths)], 1):
        tokens = layer(tokens, runs)
        if depth in depths:
            yield depth, torch.zeros_like(states).index_put_((mask,), tokens.float())


@lru_cache(maxsize=3)
def _frozen_layers(model: Any, dtype: torch.dtype) -> list["_FrozenLayer"]:
    return [_FrozenLayer(layer, dtype) for layer in bert.layers_of(model)]


class _FrozenLayer:
    """A layer's weights in one precision, with queries, keys and values from one product."""

    def __init__(self, layer: bert.Layer, dtype: torch.dtype) -> None:
        def weights(*parts: nn.Linear | nn.LayerNorm) -> tuple[Tensor, Tensor]:
            if len(parts) == 1:  # In float32, these are the model's own and take no memory.
                return parts[0].weight.to(dtype), parts[0].bias.to(dtype)
            weight, bias = torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts])
            return weight.to(dtype), bias.to(dtype)

        self._heads, self._activation, self._eps = layer.heads, layer.activation, layer.mix_norm.eps
        self._attend = weights(layer.query, layer.key, layer.value)
        self._mix, self._up, self._down = map(weights, (layer.mix, layer.up, layer.down))
        self._mix_norm, self._down_norm = weights(layer.mix_norm), weights(layer.down_norm)

    def __call__(self, tokens: Tensor, runs: list[tuple[int, int]]) -> Tensor:
        """``tokens`` is [all tokens, width], and each run is a number of texts and their length."""
        tokens = self._add_and_norm(tokens, self._context(tokens, runs), self._mix, self._mix_norm)
        return torch.cat([self._feed_forward(part) for part in tokens.split(_FEED_FORWARD_TOKENS)])

    def _context(self, tokens: Tensor, runs: list[tuple[int, int]]) -> Tensor:
        sizes = [count * length for count, length in runs]
        projected, context = functional.linear(tokens, *self._attend), torch.empty_like(tokens)
        for run, source, target in zip(
            runs, projected.split(sizes), context.split(sizes), strict=True
        ):
            query, key, value = source.view(*run, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value)
            target.view(*run, self._heads, -1).copy_(attended.transpose(1, 2))
        return context

    def _feed_forward(self, tokens: Tensor) -> Tensor:
        hidden = self._activation(functional.linear(tokens, *self._up))
        return self._add_and_norm(tokens, hidden, self._down, self._down_norm)

    def _add_and_norm(
        self, tokens: Tensor, x: Tensor, linear: tuple[Tensor, Tensor], norm: tuple[Tensor, Tensor]
    ) -> Tensor:
        weight, bias = linear
        summed = (tokens + bias).addmm_(x, weight.T)
        return functional.layer_norm(summed, bias.shape, *norm, self._eps)
