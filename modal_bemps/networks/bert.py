"""The BERT family's forward pass, without work on padding or on outputs that nobody reads.

Axes: n rows, t tokens, h heads, d the model's width, k a head's width.

All tokens of a batch lie end to end. Texts of one length are adjacent, so attention reads them as
a view, with no mask. ``Layer`` is the form for training and for GPUs.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from modal_bemps.runtime.devices import autocast

# Where transformers keeps each part of a layer.
_BERT = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_dropout": "attention.self.dropout",
    "mix": "attention.output.dense",
    "mix_dropout": "attention.output.dropout",
    "mix_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "activation": "intermediate.intermediate_act_fn",
    "down": "output.dense",
    "down_dropout": "output.dropout",
    "down_norm": "output.LayerNorm",
}
_DISTILBERT = {
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "attention_dropout": "attention.dropout",
    "mix": "attention.out_lin",
    "mix_norm": "sa_layer_norm",
    "up": "ffn.lin1",
    "activation": "ffn.activation",
    "down": "ffn.lin2",
    "down_dropout": "ffn.dropout",
    "down_norm": "output_layer_norm",
}
_LAYOUTS = {
    "bert": ("encoder.layer", _BERT),
    "roberta": ("encoder.layer", _BERT),
    "xlm-roberta": ("encoder.layer", _BERT),
    "distilbert": ("transformer.layer", _DISTILBERT),
}

_FEED_FORWARD_TOKENS = 1024
"""Larger buffers are mapped anew for each product, and the page faults cost a tenth of the time."""


def is_bert(config: Mapping[str, Any]) -> bool:
    """Tell whether ``Layer`` computes exactly what this model's own layers do."""
    return (
        config.get("model_type") in _LAYOUTS
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
    )


def layers_of(model: Any) -> list["Layer"]:
    """Return a transformers model's layers. They share its weights."""
    path, parts = _LAYOUTS[model.config.model_type]
    heads = model.config.num_attention_heads
    return [Layer(source, parts, heads) for source in model.get_submodule(path)]


def real_tokens(mask: Tensor) -> Tensor:
    """Return the flat positions that are no padding. It waits for a GPU, so layers share it."""
    return mask.flatten().nonzero()[:, 0]


class Layer(nn.Module):
    """One post-norm transformer layer."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    attention_dropout: nn.Dropout
    mix: nn.Linear
    mix_norm: nn.LayerNorm
    up: nn.Linear
    activation: nn.Module
    down: nn.Linear
    down_dropout: nn.Dropout
    down_norm: nn.LayerNorm

    def __init__(self, source: nn.Module, parts: Mapping[str, str], heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.mix_dropout = nn.Identity()  # DistilBERT has none.
        for name, path in parts.items():
            setattr(self, name, source.get_submodule(path))

    def forward(self, states: Tensor, mask: Tensor, real: Tensor) -> Tensor:
        """Return every token's output, [n, t, d]. Only the attention sees padding."""

        def padded(tokens: Tensor) -> Tensor:
            blank = tokens.new_zeros(mask.numel(), tokens.shape[1])
            return blank.index_copy_(0, real, tokens).unflatten(0, mask.shape)

        def by_head(tokens: Tensor) -> Tensor:
            return padded(tokens).unflatten(2, (self.heads, -1)).transpose(1, 2)  # [n, h, t, k]

        tokens = states.flatten(0, 1).index_select(0, real)
        query = by_head(self.query(tokens))
        key = by_head(self.key(tokens))
        value = by_head(self.value(tokens))
        dropout = self.attention_dropout.p if self.training else 0.0
        context = functional.scaled_dot_product_attention(
            query, key, value, mask[:, None, None], dropout
        )
        context = context.transpose(1, 2).reshape(mask.numel(), -1).index_select(0, real)
        return padded(self._finish(tokens, context))

    def first_token(self, states: Tensor, mask: Tensor) -> Tensor:
        """Return ``forward(states, mask)[:, 0]``, [n, d], at about the cost of one token.

        With one query q, ``q . (K x) = (K^T q) . x`` and ``sum_t a_t V x_t = V sum_t a_t x_t``,
        so keys and values are never made per token. The key bias shifts all logits alike.
        """
        first = states[:, 0]
        by_head = (self.heads, -1)
        query = self.query(first).unflatten(1, by_head)  # [n, h, k]
        query = query * query.shape[-1] ** -0.5
        probe = torch.einsum("nhk,hkd->nhd", query, self.key.weight.unflatten(0, by_head))
        logits = (probe @ states.mT).masked_fill(~mask[:, None], -torch.inf)  # [n, h, t]
        attention = functional.dropout(logits.softmax(-1), self.attention_dropout.p, self.training)
        pooled = attention @ states  # [n, h, d]
        context = torch.einsum("nhd,hkd->nhk", pooled, self.value.weight.unflatten(0, by_head))
        # After dropout the attention no longer sums to one.
        context = context + attention.sum(-1, keepdim=True) * self.value.bias.unflatten(0, by_head)
        return self._finish(first, context.flatten(1))

    def _finish(self, tokens: Tensor, context: Tensor) -> Tensor:
        tokens = self.mix_norm(tokens + self.mix_dropout(self.mix(context)))
        update = self.down_dropout(self.down(self.activation(self.up(tokens))))
        return self.down_norm(tokens + update)


class FirstToken(nn.Module):
    """The first token's output of a stack of layers, from token states or from token ids."""

    def __init__(self, layers: Sequence[Layer], embeddings: nn.Module | None = None) -> None:
        super().__init__()
        self.embeddings = embeddings or nn.Identity()
        self.lower = nn.ModuleList(layers[:-1])
        self.last = layers[-1]

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return [n, d]."""
        states = self.embeddings(inputs)
        real = real_tokens(mask)
        for layer in self.lower:
            states = layer(states, mask, real)
        return self.last.first_token(states, mask)


def states_after(
    model: Any, inputs: Tensor, mask: Tensor, depths: Sequence[int], *, bf16: bool
) -> list[Tensor]:
    """Return the padded token states after each of so many layers, in float32."""
    run = _on_cpu if inputs.device.type == "cpu" else _on_gpu
    by_depth = dict(run(model, model.embeddings(inputs), mask, set(depths), bf16))
    return [by_depth[depth].float() for depth in depths]


def _on_gpu(
    model: Any, states: Tensor, mask: Tensor, depths: set[int], bf16: bool
) -> Iterator[tuple[int, Tensor]]:
    yield 0, states
    real = real_tokens(mask)
    for depth, layer in enumerate(layers_of(model)[: max(depths)], 1):
        with autocast(states.device, bf16):
            states = layer.eval()(states, mask, real)
        if depth in depths:
            yield depth, states


def _on_cpu(
    model: Any, states: Tensor, mask: Tensor, depths: set[int], bf16: bool
) -> Iterator[tuple[int, Tensor]]:
    yield 0, states
    dtype = torch.bfloat16 if bf16 else torch.float32
    lengths, counts = mask.sum(1).unique_consecutive(return_counts=True)
    runs = list(zip(counts.tolist(), lengths.tolist(), strict=True))
    tokens = states[mask].to(dtype)
    for depth, layer in enumerate(_frozen_layers(model, dtype)[: max(depths)], 1):
        tokens = layer(tokens, runs)
        if depth in depths:
            yield depth, torch.zeros_like(states).index_put_((mask,), tokens.float())


@lru_cache(maxsize=3)
def _frozen_layers(model: Any, dtype: torch.dtype) -> list["_FrozenLayer"]:
    return [_FrozenLayer(layer, dtype) for layer in layers_of(model)]


class _FrozenLayer:
    """A layer's weights in one precision, with queries, keys and values from one product."""

    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        def weights(*parts: nn.Linear | nn.LayerNorm) -> tuple[Tensor, Tensor]:
            if len(parts) == 1:  # In float32, these are the model's own and take no memory.
                return parts[0].weight.to(dtype), parts[0].bias.to(dtype)
            weight = torch.cat([part.weight for part in parts])
            bias = torch.cat([part.bias for part in parts])
            return weight.to(dtype), bias.to(dtype)

        self._heads = layer.heads
        self._activation = layer.activation
        self._eps = layer.mix_norm.eps
        self._attend = weights(layer.query, layer.key, layer.value)
        self._mix = weights(layer.mix)
        self._mix_norm = weights(layer.mix_norm)
        self._up = weights(layer.up)
        self._down = weights(layer.down)
        self._down_norm = weights(layer.down_norm)

    def __call__(self, tokens: Tensor, runs: list[tuple[int, int]]) -> Tensor:
        """Return the output, [all tokens, d]. A run is a number of texts and their length."""
        context = self._context(tokens, runs)
        tokens = self._add_and_norm(tokens, context, self._mix, self._mix_norm)
        return torch.cat([self._feed_forward(part) for part in tokens.split(_FEED_FORWARD_TOKENS)])

    def _context(self, tokens: Tensor, runs: list[tuple[int, int]]) -> Tensor:
        sizes = [count * length for count, length in runs]
        projected = functional.linear(tokens, *self._attend)
        context = torch.empty_like(tokens)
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
