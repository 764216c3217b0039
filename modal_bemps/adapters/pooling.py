"""From the items that a model votes on to the rows that a strategy picks."""

import numpy as np
import torch
from torch import Tensor

from modal_bemps.rows.containers import Positions
from modal_bemps.rows.sentences import Spans
from modal_bemps.runtime.blocks import blocks
from modal_bemps.scoring.selection import Scores, Vectors

_WORDS_AT_ONCE = 8192


class Pooling:
    """Each row is one item, and all cost the same to label."""

    def __init__(self, n_items: int) -> None:
        self.n_items = n_items

    def items(self, rows: Positions) -> tuple[Positions, Positions]:
        """Return these rows' items, and for each its row's position in ``rows``."""
        return rows, np.arange(len(rows))

    def costs(self, rows: Positions) -> Scores:
        """Return what these rows cost to label."""
        return np.ones(len(rows))

    def scores(self, of_items: Scores) -> Scores:
        """Return each row's score per cost."""
        return of_items

    def vectors(self, of_items: Vectors) -> Vectors:
        """Return the rows' gain vectors."""
        return of_items


class Sentences(Pooling):
    """Words are scored and sentences are picked. This is ours, not the paper's."""

    def __init__(self, words: Spans, length_penalty: float) -> None:
        if not words.total:
            raise ValueError("There is no word to score: every sentence is empty.")
        super().__init__(words.total)
        self._words = words
        self._costs = words.sizes.clip(min=1) ** float(length_penalty)

    def items(self, rows: Positions) -> tuple[Positions, Positions]:
        """Return these sentences' words, and for each its sentence's position in ``rows``."""
        owners = Spans(self._words.sizes[rows]).owners()
        return self._words.items(rows), owners

    def costs(self, rows: Positions) -> Scores:
        """Return ``words ** length_penalty``."""
        return self._costs[rows]

    def scores(self, of_items: Scores) -> Scores:
        """Return each sentence's sum over its cost, and 0 for an empty one."""
        return np.bincount(self._words.owners(), of_items, len(self._costs)) / self._costs

    def vectors(self, of_items: Vectors) -> Vectors:
        """Sum the words' vectors. Only their direction counts, so length needs no penalty."""
        sample = of_items(np.arange(1))

        def summed(rows: Positions) -> Tensor:
            words, owners = self.items(rows)
            # On the CPU, which adds in a fixed order.
            sums = torch.zeros(len(rows), sample.shape[1], dtype=sample.dtype)
            for part in blocks(len(words), 1, _WORDS_AT_ONCE):
                sums.index_add_(0, torch.from_numpy(owners[part]), of_items(words[part]).cpu())
            return sums.to(sample.device)

        return summed
