"""Encoding each word of a sentence.

A sentence becomes windows that the model can read. A window is [tokens, 2]: the token ids, and a
mark on the first token of each word that it tags. States keep the marks as their last column.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from modal_bemps.networks import bert
from modal_bemps.networks.batches import unpad
from modal_bemps.networks.encoders.base import CPU, Layers
from modal_bemps.networks.encoders.text import TextEncoder, last_states, legible

Window = NDArray[np.int64]

_CHUNK_TOKENS = 1 << 14


@dataclass(frozen=True)
class TokenEncoder(TextEncoder):
    """A word is the state of its first token."""

    @classmethod
    def auto_layers(cls, config: dict[str, Any], device: torch.device) -> Layers:
        """Return all layers on a GPU. On a CPU even one, run on every token, takes minutes."""
        return "all" if device.type == "cuda" else 0

    def features(self, rows: Sequence[Any]) -> list[Tensor]:
        """Return the members' input for each window of each sentence."""
        return self._encode(list(chain.from_iterable(self.windows(rows))))

    def feature_chunks(self, rows: Sequence[Any], activity: str) -> Iterator[list[Tensor]]:
        """Yield the inputs of a bounded number of tokens at a time, however long a sentence is."""
        for chunk in self.chunks(rows, activity):
            group: list[Window] = []
            n_tokens = 0
            for window in chain.from_iterable(self.windows(chunk)):
                group.append(window)
                if (n_tokens := n_tokens + len(window)) >= self._per_device(_CHUNK_TOKENS):
                    yield self._encode(group)
                    group, n_tokens = [], 0
            if group:
                yield self._encode(group)

    def n_labels(self, features: Tensor) -> int:
        """Return how many words a window tags."""
        return len(features) if self.trainable_layers == 0 else int(features[:, -1].count_nonzero())

    def body(self) -> tuple[nn.Module, int]:
        """Return a fresh copy of the trainable layers, and the width of their output."""
        model = self.model.encoder(CPU)
        body: nn.Module
        if self.trainable_layers == "all":
            body = WordsFromIds(model)
        else:
            body = WordsFromStates(bert.layers_of(model)[-self.trainable_layers :])
        return copy.deepcopy(body).requires_grad_(), model.config.hidden_size

    def windows(self, sentences: Sequence[Sequence[str]]) -> Iterator[list[Window]]:
        """Yield each sentence's windows, which tag each of its words once, in order."""
        tokenizer = self.model.preprocessor()
        words = list(dict.fromkeys(chain(["a"], *sentences)))
        # After a space, as in running text: byte-level vocabularies spell that differently.
        spelled = [f" {legible(word)}" for word in words]
        spellings = tokenizer(spelled, add_special_tokens=False, verbose=False)["input_ids"]
        self.notices.check_vocabulary(spellings[1:], tokenizer, self.model.name, "words")
        sample = tokenizer(spelled[0], return_special_tokens_mask=True)
        first = sample["special_tokens_mask"].index(0)
        opening, closing = (
            np.array([(token, 0) for token in tokens], dtype=np.int64).reshape(-1, 2)
            for tokens in (
                sample["input_ids"][:first],
                sample["input_ids"][first + len(spellings[0]) :],
            )
        )
        room = max(1, self._limit() - len(opening) - len(closing))
        # Tokenizers drop blanks and control characters, but such a word still has a tag.
        unknown = [tokenizer.unk_token_id or 0]
        spelling = {w: ids[:room] or unknown for w, ids in zip(words, spellings, strict=True)}
        for sentence in sentences:
            parts = _cut([spelling[word] for word in sentence], room)
            yield [np.concatenate([opening, part, closing]) for part in parts]

    def _gists(self, rows: Sequence[Any]) -> list[Tensor]:
        return self._encode([each[0] for each in self.windows([row or [""] for row in rows])])

    def _encode(self, windows: list[Window]) -> list[Tensor]:
        def as_tensors(unseen: list[Window]) -> list[Tensor]:
            return list(map(torch.from_numpy, unseen))

        if self.trainable_layers == "all":
            return as_tensors(windows)
        name = f"words below {self.trainable_layers}"
        return self._cached(windows, np.ndarray.tobytes, as_tensors, self._word_states, name)

    def _word_states(self, inputs: Tensor, mask: Tensor) -> list[Tensor]:
        states, marks = self._states(inputs[..., 0], mask).half(), inputs[..., 1:]
        if self.trainable_layers == 0:
            return [row[marked] for row, marked in zip(states, marks[..., 0] > 0, strict=True)]
        return unpad(torch.cat([states, marks.to(states)], -1), mask)


def _cut(words: list[list[int]], room: int) -> Iterator[Window]:
    """Yield windows of at most ``room`` tokens. Where several are needed, half is context."""
    tokens = np.zeros((sum(map(len, words)), 2), dtype=np.int64)
    tokens[:, 0] = list(chain.from_iterable(words))
    starts = np.cumsum([0, *map(len, words)])[:-1]
    done = 0
    while done < len(starts):
        left = max(0, min(starts[done] - room // 4, len(tokens) - room))
        end = left + room if left + room >= len(tokens) else left + room - room // 4
        stop = np.searchsorted(starts, end)
        window = tokens[left : left + room].copy()
        window[starts[done:stop] - left, 1] = 1
        yield window
        done = int(stop)


class WordsFromIds(nn.Module):
    """The marked tokens' outputs of a whole model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return [words, width]."""
        return last_states(self.model, inputs[..., 0], mask)[inputs[..., 1] > 0]


class WordsFromStates(nn.Module):
    """The marked tokens' outputs of the top layers."""

    def __init__(self, layers: Sequence[bert.Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return [words, width]."""
        states = inputs[..., :-1]
        for layer in self.layers:
            states = layer(states, mask)
        return states[inputs[..., -1] > 0]
