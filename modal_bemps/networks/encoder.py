"""A text encoder, cut into a frozen trunk that members share and a body that each one trains."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from modal_bemps.networks import bert
from modal_bemps.networks.batches import map_batches, unpad
from modal_bemps.networks.cache import CacheDir, cached
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.runtime.devices import autocast, uses_bf16

Layers: TypeAlias = int | Literal["all"]

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TextEncoder:
    """What the members' inputs are, and the pretrained part of a member that reads them.

    ========================  ===================================  ===========================
    ``trainable_layers``      ``features`` of one text             ``body``
    ========================  ===================================  ===========================
    0                         the mean token state, [1, width]     none
    k                         the states below them, [t, width]    the top k layers
    ``"all"``                 token ids, [t]                       the whole model
    ========================  ===================================  ===========================
    """

    model: Pretrained
    trainable_layers: Layers
    max_length: int
    cache_dir: CacheDir
    device: torch.device

    def features(self, texts: Sequence[str]) -> list[Tensor]:
        """Return the members' input for each text."""
        if self.trainable_layers == "all":
            return self.token_ids(texts)
        if self.trainable_layers == 0:
            return self.cached(texts, self._mean_states, "mean")
        return self.cached(texts, self._trunk_states, f"below {self.trainable_layers}")

    def embeddings(self, texts: Sequence[str]) -> Tensor:
        """Return a vector per text that needs no labels, from features that later rounds reuse."""
        encoder = replace(self, trainable_layers=0) if self.trainable_layers == "all" else self
        return torch.stack([rows.float().mean(0).cpu() for rows in encoder.features(texts)])

    def body(self) -> tuple[nn.Module, int]:
        """Return a fresh copy of the trainable layers, and the width of their output."""
        model = self.model.encoder(_CPU)
        body: nn.Module
        if self.trainable_layers != "all":
            body = bert.FirstToken(bert.layers_of(model)[-self.trainable_layers :])
        elif bert.is_bert(model.config.to_dict()):
            body = bert.FirstToken(bert.layers_of(model), model.embeddings)
        else:
            body = MeanToken(model)
        return copy.deepcopy(body).requires_grad_(), model.config.hidden_size

    def token_ids(self, texts: Sequence[str]) -> list[Tensor]:
        """Tokenize, truncating to ``max_length`` or to the most that the model can read."""
        tokenizer = self.model.tokenizer()
        limit = min(self.max_length, tokenizer.model_max_length, _positions(self.model.config()))
        # Tokenizers reject the lone surrogates that broken encodings leave behind.
        clean = [text.encode(errors="replace").decode() for text in texts]
        rows = tokenizer(clean, truncation=True, max_length=limit)["input_ids"]
        return [torch.tensor(row or [tokenizer.unk_token_id or 0]) for row in rows]

    def cached(
        self, texts: Sequence[str], function: Callable[[Tensor, Tensor], list[Tensor]], name: str
    ) -> list[Tensor]:
        """Return ``function(token ids, mask)``'s result for each text, computed once."""
        return cached(
            lambda unseen: map_batches(function, self.token_ids(unseen), self.device),
            texts,
            settings=(self.model.revision, name, self.max_length, uses_bf16(self.device)),
            cache_dir=self.cache_dir,
            device=self.device,
        )

    def _mean_states(self, inputs: Tensor, mask: Tensor) -> list[Tensor]:
        return [row.clone() for row in _mean(self._states(inputs, mask), mask).split(1)]

    def _trunk_states(self, inputs: Tensor, mask: Tensor) -> list[Tensor]:
        # Layer norm keeps states far inside float16's range; bfloat16 would round 8 times worse.
        return unpad(self._states(inputs, mask).half(), mask)

    def _states(self, inputs: Tensor, mask: Tensor) -> Tensor:
        model = self.model.encoder(self.device)
        with autocast(self.device):
            if not bert.is_bert(model.config.to_dict()):
                return _last_states(model, inputs, mask)
            states, layers = model.embeddings(inputs), bert.layers_of(model)
            for layer in layers[: len(layers) - int(self.trainable_layers)]:
                states = layer.eval()(states, mask)
        return states.float()


def resolve_layers(requested: object, model: Pretrained, device: torch.device) -> Layers:
    """Return the mode that ``trainable_layers=requested`` means for this model and device."""
    config = model.config()
    if config.get("is_encoder_decoder"):
        raise ValueError(
            f"model={model.name!r} is an encoder-decoder ({config.get('model_type')}). "
            "Pass a text encoder, such as one of the BERT family."
        )
    if requested == "all" or (requested == "auto" and device.type == "cuda"):
        return "all"
    if requested == "auto":
        return 1 if bert.is_bert(config) else 0
    if isinstance(requested, bool) or not isinstance(requested, Integral) or int(requested) < 0:
        raise ValueError(
            f"trainable_layers must be 'auto', 'all' or a number of layers, got {requested!r}."
        )
    if requested and not bert.is_bert(config):
        raise ValueError(
            f"trainable_layers={requested} needs a BERT, DistilBERT, MiniLM or RoBERTa, but "
            f"model={model.name!r} is of type {config.get('model_type')}. Use 0 or 'all' with it."
        )
    depth = config.get("num_hidden_layers") or config.get("n_layers")
    if depth and int(requested) > depth:
        raise ValueError(
            f"trainable_layers={requested}, but model={model.name!r} has only {depth} layers."
        )
    return int(requested)


class MeanToken(nn.Module):
    """The mean output of any encoder, through its own forward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return [rows, width]."""
        return _mean(_last_states(self.model, inputs, mask), mask)


def _last_states(model: nn.Module, inputs: Tensor, mask: Tensor) -> Tensor:
    return model(input_ids=inputs, attention_mask=mask.long()).last_hidden_state.float()


def _mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _positions(config: dict[str, Any]) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 2**30
    # These number their tokens from 2.
    offset = config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet")
    return int(positions) - 2 * offset
