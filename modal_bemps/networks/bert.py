"""The BERT family's layers, run without work on padding or on outputs that nobody reads.

Axes: n rows, t tokens, h heads, d the model's width, k a head's width.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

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

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """Return every token's output, [n, t, d]. Only the attention sees padding."""
        real = mask.flatten().nonzero()[:, 0]

        def padded(tokens: Tensor) -> Tensor:
            blank = tokens.new_zeros(mask.numel(), tokens.shape[1])
            return blank.index_copy_(0, real, tokens).unflatten(0, mask.shape)

        tokens = states.flatten(0, 1).index_select(0, real)
        query, key, value = (
            padded(project(tokens)).unflatten(2, (self.heads, -1)).transpose(1, 2)  # [n, h, t, k]
            for project in (self.query, self.key, self.value)
        )
        dropout = self.attention_dropout.p if self.training else 0.0
        context = nn.functional.scaled_dot_product_attention(
            query, key, value, mask[:, None, None], dropout
        )
        context = context.transpose(1, 2).reshape(mask.numel(), -1).index_select(0, real)
        return padded(self._finish(tokens, context))

    def first_token(self, states: Tensor, mask: Tensor) -> Tensor:
        """Return ``forward(states, mask)[:, 0]``, [n, d], at about the cost of one token.

        With one query q, ``q . (K x) = (K^T q) . x`` and ``sum_t a_t V x_t = V sum_t a_t x_t``,
        so keys and values are never made per token. The key bias shifts all logits alike.
        """
        first, by_head = states[:, 0], (self.heads, -1)
        query = self.query(first).unflatten(1, by_head)  # [n, h, k]
        query = query * query.shape[-1] ** -0.5
        probe = torch.einsum("nhk,hkd->nhd", query, self.key.weight.unflatten(0, by_head))
        logits = (probe @ states.mT).masked_fill(~mask[:, None], -torch.inf)  # [n, h, t]
        attention = nn.functional.dropout(
            logits.softmax(-1), self.attention_dropout.p, self.training
        )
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
        for layer in self.lower:
            states = layer(states, mask)
        return self.last.first_token(states, mask)
