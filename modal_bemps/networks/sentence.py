"""Embedding texts of any length as sentence-transformers embeds short ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from modal_bemps.networks.batches import stack_batches
from modal_bemps.networks.bert import states_after
from modal_bemps.networks.sentence_head import POOLINGS, SentenceHead
from modal_bemps.networks.text import TextBackbone, text_bytes, without_surrogates

_CHARACTERS_PER_TOKEN = 50
"""More than any real text has. The tokenizer is spared what lies far beyond the limit."""


@dataclass(frozen=True)
class SentenceBackbone(TextBackbone):
    """A text's embedding, followed by its mean token state after each of ``layers``.

    ``max_length`` bounds the whole text. It is read in windows, which are pooled one by one and
    averaged by their lengths.
    """

    head: SentenceHead
    layers: list[int]

    def vectors(self, examples: Sequence[str]) -> list[Tensor]:
        """Return each text's embedding and inner states, [1, width]."""
        return self._computed_once(self._embed, examples, text_bytes, "sentence", *self._reading)

    def widths(self, total: int) -> list[int]:
        """Return the widths of the embedding and of each inner state, given their sum."""
        config = self.model.config()
        names = ("hidden_size", "dim", "n_embd", "d_model")
        inner = [next(config[name] for name in names if name in config) for _ in self.layers]
        return [total - sum(inner), *inner]

    def identity(self) -> tuple[object, ...]:
        """Return what two backbones share if either can stand in for the other."""
        return *super().identity(), *self._reading

    @property
    def _reading(self) -> tuple[object, ...]:
        return self.head.digest, self.layers, int(self.max_length)

    def _embed(self, texts: list[str]) -> list[Tensor]:
        tokenizer = self.model.preprocessor()
        n_before, n_after = self._frame()
        limit = _CHARACTERS_PER_TOKEN * self.max_length
        rows = self._tokenize([self.head.prompt + text[:limit] for text in texts])
        self.notices.check_vocabulary(rows, tokenizer, self.model.name)
        self.notices.check_lengths(rows, self.max_length, "encoder")
        windows = [self._windows(row or [0], n_before, n_after) for row in rows]
        inputs = [torch.tensor(window) for own in windows for window in own]
        n_skipped = n_before if self.head.prompt and not self.head.pools_prompt else 0
        pooled = stack_batches(partial(self._pool, n_skipped), inputs, self.device)
        if len(inputs) > len(texts):
            lengths = [max(1, len(window) - n_before - n_after) for window in inputs]
            pooled = _means(pooled, lengths, [len(own) for own in windows])
        embeddings, *inner = pooled.split(self.widths(pooled.shape[1]), 1)
        for step in self.head.steps:
            embeddings = step(embeddings)
        return [row.clone() for row in torch.cat([embeddings, *inner], 1).split(1)]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        texts = [
            without_surrogates(text.lower() if self.head.lower_case else text) for text in texts
        ]
        encoded = self.model.preprocessor()(texts, truncation=True, max_length=self.max_length)
        return list(encoded["input_ids"])

    def _frame(self) -> tuple[int, int]:
        """Return how many tokens come before a text, the prompt's included, and how many after."""
        added = self.model.preprocessor()("a", return_special_tokens_mask=True)
        n_after = added["special_tokens_mask"][::-1].index(0)
        return len(self._tokenize([self.head.prompt])[0]) - n_after, n_after

    def _windows(self, row: list[int], n_before: int, n_after: int) -> list[list[int]]:
        if len(row) <= (window := self._window):
            return [row]
        if (size := window - n_before - n_after) < 1:
            raise ValueError(f"The prompt fills all {window} tokens that the model reads at once.")
        end = len(row) - n_after
        starts = range(n_before, end, size)
        return [row[:n_before] + row[at : min(at + size, end)] + row[end:] for at in starts]

    @cached_property
    def _window(self) -> int:
        return min(self.head.window, self._max_tokens())

    def _pool(self, n_skipped: int, inputs: Tensor, mask: Tensor) -> Tensor:
        counted = mask.clone()
        counted[:, :n_skipped] = False
        *inner, last = self._states(inputs, mask)
        parts = [POOLINGS[name](last.float(), counted) for name in self.head.poolings]
        return torch.cat(parts + [POOLINGS["mean"](x.float(), counted) for x in inner], 1)

    def _states(self, inputs: Tensor, mask: Tensor) -> list[Tensor]:
        """Return the token states after each of ``layers``, and the model's output."""
        model = self.model.encoder(self.device)
        if self.can_train_top_layers:
            depths = [*self.layers, model.config.num_hidden_layers]
            return states_after(model, inputs, mask, depths, bf16=self.bf16)
        with self.autocast():
            output = model(
                input_ids=inputs, attention_mask=mask.long(), output_hidden_states=bool(self.layers)
            )
        return [*(output.hidden_states[at] for at in self.layers), output.last_hidden_state]


def _means(values: Tensor, weights: list[int], sizes: list[int]) -> Tensor:
    """Return the weighted mean of each run of ``sizes`` rows."""
    runs = zip(values.split(sizes), values.new_tensor(weights).split(sizes), strict=True)
    return torch.stack([share / share.sum() @ rows for rows, share in runs])
