"""Encoding each word of a sentence.

A sentence becomes windows that the model can read. A window is [tokens, 2]: the token ids, and for
each word that it tags a mark: 1 on its first token, and -1 on the others. States keep the marks as
their last column.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from modal_bemps.networks import bert
from modal_bemps.networks.backbone import CPU, unpad
from modal_bemps.networks.text import TextBackbone, last_states, without_surrogates

Window = NDArray[np.int64]

_CHUNK_TOKENS = 1 << 14


@dataclass(frozen=True)
class TokenBackbone(TextBackbone):
    """A word is the state of its first token."""

    def inputs(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return the windows as tensors."""
        return list(map(torch.from_numpy, examples))

    def states(self, examples: Sequence[Any], n_top: int) -> list[Tensor]:
        """Return each window's token states below the top layers, with the marks."""

        def compute(inputs: Tensor, mask: Tensor) -> list[Tensor]:
            states = self._token_states(inputs[..., 0], mask, n_top).half()
            return unpad(torch.cat([states, inputs[..., 1:].to(states)], -1), mask)

        name = f"words below {n_top}"
        return self._cached(examples, np.ndarray.tobytes, self.inputs, compute, name)

    def vectors(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return the states of the words that each window tags."""

        def compute(inputs: Tensor, mask: Tensor) -> list[Tensor]:
            states = self._token_states(inputs[..., 0], mask).half()
            return [row[marked] for row, marked in zip(states, inputs[..., 1] > 0, strict=True)]

        return self._cached(examples, np.ndarray.tobytes, self.inputs, compute, "words below 0")

    def whole_model(self) -> tuple[nn.Module, int]:
        """Return the marked tokens' outputs of the whole model."""
        model = self.model.encoder(CPU)
        return WordsFromIds(model), model.config.hidden_size

    def top_layers(self, n_top: int) -> tuple[nn.Module, int]:
        """Return the marked tokens' outputs of the top layers."""
        model = self.model.encoder(CPU)
        return WordsFromStates(bert.layers_of(model)[-n_top:]), model.config.hidden_size

    def n_items(self, example: Any) -> int:
        """Return how many words a window tags."""
        return int((example[:, 1] > 0).sum())

    def first_examples(self, rows: Sequence[Any]) -> list[Window]:
        """Return each sentence's first window."""
        return [windows[0] for windows in self.windows([row or [""] for row in rows])]

    def example_chunks(self, rows: Sequence[Any], activity: str) -> Iterator[list[Window]]:
        """Yield the windows of a bounded number of tokens at a time, however long a sentence is."""
        max_tokens = self._scaled_to_device(_CHUNK_TOKENS)
        for chunk in self.row_chunks(rows, activity):
            group: list[Window] = []
            n_tokens = 0
            for window in chain.from_iterable(self.windows(chunk)):
                group.append(window)
                n_tokens += len(window)
                if n_tokens >= max_tokens:
                    yield group
                    group = []
                    n_tokens = 0
            if group:
                yield group

    def windows(self, sentences: Sequence[Sequence[str]]) -> Iterator[list[Window]]:
        """Yield each sentence's windows, which tag each of its words once, in order."""
        tokenizer = self.model.preprocessor()
        # "a" is there to show which tokens the tokenizer adds around a text.
        words = list(dict.fromkeys(chain(["a"], *sentences)))
        # After a space, as in running text: byte-level vocabularies spell that differently.
        spelled = [f" {without_surrogates(word)}" for word in words]
        spellings = tokenizer(spelled, add_special_tokens=False, verbose=False)["input_ids"]
        self.notices.check_vocabulary(spellings[1:], tokenizer, self.model.name, "words")
        sample = tokenizer(spelled[0], return_special_tokens_mask=True)
        first = sample["special_tokens_mask"].index(0)
        opening = _unmarked(sample["input_ids"][:first])
        closing = _unmarked(sample["input_ids"][first + len(spellings[0]) :])
        room = max(1, self._max_tokens() - len(opening) - len(closing))
        # Tokenizers drop blanks and control characters, but such a word still has a tag.
        unknown = [tokenizer.unk_token_id or 0]
        spelling = {w: ids[:room] or unknown for w, ids in zip(words, spellings, strict=True)}
        for sentence in sentences:
            parts = _into_windows([spelling[word] for word in sentence], room)
            yield [np.concatenate([opening, part, closing]) for part in parts]


def _unmarked(token_ids: list[int]) -> Window:
    """Return the tokens as a window that tags no word."""
    window = np.zeros((len(token_ids), 2), dtype=np.int64)
    window[:, 0] = token_ids
    return window


def _into_windows(words: list[list[int]], room: int) -> Iterator[Window]:
    """Yield windows of at most ``room`` tokens. Where several are needed, half is context."""
    tokens = _unmarked(list(chain.from_iterable(words)))
    borders = np.cumsum([0, *map(len, words)])
    starts = borders[:-1]
    context = room // 4  # On each side.
    done = 0
    while done < len(starts):
        left = max(0, min(starts[done] - context, len(tokens) - room))
        end = left + room
        if end < len(tokens):
            end -= context
        stop = np.searchsorted(starts, end)
        window = tokens[left : left + room].copy()
        window[borders[done] - left : borders[stop] - left, 1] = -1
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
        real = bert.real_tokens(mask)
        for layer in self.layers:
            states = layer(states, mask, real)
        return states[inputs[..., -1] > 0]
