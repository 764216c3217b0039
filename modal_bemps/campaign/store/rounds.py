"""Queries on what each round's model predicted."""

import json
from typing import NamedTuple

from modal_bemps.campaign.store.queries import Queries

_MIN_STEP = 10
"""Of models that are fewer labels apart, only the latest is kept."""


class Round(NamedTuple):
    """A model's predictions on a random sample, each made without the row's own label."""

    n_labels: int | None
    """None in a round of version 1, which has only predictions, on rows it may have trained on."""
    positions: list[int] | None
    predictions: list[str | None]
    confidences: list[float | None] | None


class RoundQueries(Queries):
    """The rounds, oldest first."""

    def rounds(self) -> list[Round]:
        """Return all of them."""
        query = "SELECT n_labels, positions, predictions, confidences FROM rounds ORDER BY number"
        found = self._db.execute(query)
        return [Round(n, *(json.loads(each or "null") for each in lists)) for n, *lists in found]

    def is_latest_round(self, digest: str) -> bool:
        """Tell whether the last round's model had these inputs."""
        return self._column("SELECT lesson FROM rounds ORDER BY number DESC LIMIT 1") == [digest]

    def add_round(self, digest: str, round: Round, batch_size: int) -> None:
        """Store a round, unless the last had the same model: no change would be a false signal."""
        if self.is_latest_round(digest):
            return
        sizes = self._column("SELECT n_labels FROM rounds ORDER BY number DESC LIMIT 2")
        if (
            len(sizes) == 2
            and None not in sizes
            and 0 <= sizes[0] - sizes[1] < min(_MIN_STEP, batch_size)
        ):
            self._db.execute("DELETE FROM rounds WHERE number = (SELECT max(number) FROM rounds)")
        self._db.execute(
            "INSERT INTO rounds (lesson, n_labels, positions, predictions, confidences) "
            "VALUES (?, ?, ?, ?, ?)",
            [digest, round.n_labels, *map(json.dumps, round[1:])],
        )

    def set_round_predictions(self, predictions: list[list[str | None]]) -> None:
        """Replace every round's predictions, as after a class is renamed."""
        numbers = self._column("SELECT number FROM rounds ORDER BY number")
        values = zip(map(json.dumps, predictions), numbers, strict=True)
        self._db.executemany("UPDATE rounds SET predictions = ? WHERE number = ?", values)
