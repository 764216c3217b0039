"""Frozen features of words for the few-shot tagger, and a trained tagger's guesses at them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modal_bemps.networks import bert
from modal_bemps.networks.token import TokenBackbone

_DEPTHS = (1 / 2, 5 / 6)
"""The first and the last layer that are read, as shares of all. Later ones serve pretraining."""


@dataclass(frozen=True)
class WordBackbone(TokenBackbone):
    """A word is its tokens' mean state, over the upper middle layers."""

    @cached_property
    def tags(self) -> list[str]:
        """The tags of a token-classification model. Other models have none."""
        return self.model.tags()

    def matrix(self, rows: Sequence[Any]) -> Tensor:
        """Return the states of all words of a few sentences, [words, width]."""
        outputs = self._outputs(rows)
        return outputs[:, : outputs.shape[1] - len(self.tags)].float()

    def guesses(self, rows: Sequence[Any]) -> Tensor:
        """Return each word's probabilities of ``tags``, [words, tags]."""
        return self._outputs(rows)[:, -len(self.tags) :].float()

    def _outputs(self, rows: Sequence[Any]) -> Tensor:
        """Return each word's states and then its guesses, which one pass gives, in float16."""
        windows = list(chain.from_iterable(self.windows(rows)))
        parts = self._cached(
            windows, np.ndarray.tobytes, self.inputs, self._run, "mean words", _DEPTHS
        )
        return torch.cat([part.to(self.device) for part in parts])

    def _run(self, inputs: Tensor, mask: Tensor) -> list[Tensor]:
        token_ids, marks = inputs.unbind(-1)
        states, logits = self._states_and_logits(token_ids, mask)
        is_first, is_in_word = marks > 0, marks != 0
        words = is_first[is_in_word].cumsum(0) - 1  # Each token's word, through the whole batch.
        means = torch.segment_reduce(states[is_in_word], "mean", lengths=words.bincount())
        # Taggers are trained on a word's first token.
        outputs = torch.cat([means, logits[is_first].softmax(1)], 1).half()
        return [part.clone() for part in outputs.split(is_first.sum(1).tolist())]

    def _states_and_logits(self, token_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens' mean states over the layers, and their logits for ``tags``."""
        load = self.model.token_classifier if self.tags else self.model.encoder
        model = load(self.device)
        first, last = (round(share * model.config.num_hidden_layers) for share in _DEPTHS)
        depths = range(first, last + 1)
        if self.can_train_top_layers and not self.tags:
            layers = bert.states_after(model, token_ids, mask, depths, bf16=self.bf16)
            return torch.stack(layers).mean(0), layers[0][..., :0]
        with self.autocast():
            output = model(token_ids, attention_mask=mask.long(), output_hidden_states=True)
        states = torch.stack(output.hidden_states[first : last + 1]).float().mean(0)
        return states, output.logits.float() if self.tags else states[..., :0]
