"""Notices for texts that a model can't read, or reads only the start of."""

import logging
from collections.abc import Sequence
from typing import Any

from modal_bemps.networks.model_files import MULTILINGUAL_MODEL

logger = logging.getLogger(__name__)


class TextNotices:
    """Gives each notice once, however many batches of texts would call for it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def check_vocabulary(
        self, rows: Sequence[list[int]], tokenizer: Any, model: str, unit: str = "texts"
    ) -> None:
        """Give a notice if, in a tenth of the rows, a third of the tokens are unknown."""
        unknown = tokenizer.unk_token_id
        added = set(tokenizer.all_special_ids) - {unknown}
        n_unreadable = sum(
            3 * row.count(unknown) >= sum(token not in added for token in row)
            for row in rows
            if unknown in row
        )
        if n_unreadable > len(rows) / 10:
            self._give(
                "In %.0f%% of a batch of %s, much is unknown to the tokenizer of %s, so the model "
                "can't tell them apart. For other languages use a multilingual model, such as "
                "%s.",
                *(100 * n_unreadable / len(rows), unit, model, MULTILINGUAL_MODEL),
            )

    def check_lengths(self, rows: Sequence[list[int]], limit: int, owner: str) -> None:
        """Give a notice if a quarter of the rows reach the limit."""
        if (n_cut := sum(len(row) >= limit for row in rows)) > len(rows) / 4:
            self._give(
                "%.0f%% of a batch of texts are cut off after %d tokens, and the model never sees "
                "the rest. Put what matters first, or raise the %s's max_length.",
                *(100 * n_cut / len(rows), limit, owner),
            )

    def _give(self, message: str, *values: object) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message, *values)
