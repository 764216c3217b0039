"""From words' scores and gain vectors to their sentences'. This is ours, not the paper's."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from modal_bemps.inputs.rows import Positions
from modal_bemps.inputs.spans import Spans
from modal_bemps.runtime.blocks import blocks
from modal_bemps.selection import Scores, Vectors

_WORDS_AT_ONCE = 8192


@dataclass(frozen=True)
class Sentences:
    """A pool whose words are scored and whose sentences are picked."""

    words: Spans
    length_penalty: float

    @property
    def costs(self) -> Scores:
        """What each sentence costs to label."""
        return self.words.sizes.clip(min=1) ** float(self.length_penalty)

    def scores(self, of_words: Scores) -> Scores:
        """Return each sentence's sum over ``words ** length_penalty``, and 0 for an empty one."""
        sums = np.bincount(self.words.owners(), of_words, len(self.words.sizes))
        return sums / self.costs

    def vectors(self, of_words: Vectors) -> Vectors:
        """Sum the words' vectors. Only their direction counts, so length needs no penalty."""
        blank = of_words(np.arange(1))

        def summed(rows: Positions) -> Tensor:
            words = self.words.items(rows)
            owners = torch.from_numpy(Spans(self.words.sizes[rows]).owners())
            # On the CPU, which adds in a fixed order.
            sums = torch.zeros(len(rows), blank.shape[1], dtype=blank.dtype)
            for part in blocks(len(words), 1, _WORDS_AT_ONCE):
                sums.index_add_(0, owners[part], of_words(words[part]).cpu())
            return sums.to(blank.device)

        return summed
