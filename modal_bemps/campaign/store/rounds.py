"""Queries on what each round's model predicted."""

import json
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from modal_bemps.campaign.store.classes import ClassQueries, successor
from modal_bemps.data.finders import joined


class RoundHeader(NamedTuple):
    """Which model a round had. It is small, so that all rounds' can be read at once."""

    digest: str
    """Of all that the model was trained on."""
    model: str
    """Empty in a round that an earlier format stored, which didn't record it."""
    meanings: str | None
    """A digest of the classes and their descriptions, without their names, if it is known."""
    n_labels: int | None
    """None in a round of version 1, which predicted rows that it may have trained on."""
    n_rows: int
    log_version: int
    changed: float | None = None
    """The share of predictions that differ from those of the round before."""
    number: int = 0


class Round(NamedTuple):
    """A model's predictions on a random sample."""

    positions: list[int]
    predictions: list[str | None]
    """At a labelled row, with its label left out of the regression but not of the tuning."""
    confidences: list[float | None]
    held_out: list[tuple[int, str | None, float | None]]
    """The same three for labelled check rows, from a model that was fitted without them."""
    copies: list[int]
    """The rows that were predicted with the label of a copy."""
    n_texts: int
    """How many distinct texts the open rows in the sample have."""
    missed: dict[str, float]
    """By class, the share of the open rows that are expected to have it and not to get it."""


class RoundQueries(ClassQueries):
    """A round keeps the classes' names of its day, and is read in today's."""

    def round_headers(self) -> list[RoundHeader]:
        """Return all of them, oldest first."""
        query = f"SELECT {', '.join(RoundHeader._fields)} FROM rounds ORDER BY number"
        return list(map(RoundHeader._make, self._db.execute(query)))

    def round(self, number: int) -> Round:
        """Return one round's predictions."""
        query = "SELECT classes, content FROM rounds WHERE number = ?"
        classes, content = map(json.loads, self._db.execute(query, [number]).fetchone())
        found, renamed = Round(**content), self._renamer(classes)
        return found._replace(
            predictions=[label and renamed(label) for label in found.predictions],
            held_out=[(at, label and renamed(label), sure) for at, label, sure in found.held_out],
            missed={renamed(name): share for name, share in found.missed.items()},
        )

    def add_round(self, header: RoundHeader, classes: dict[str, int], round: Round) -> None:
        """Store a round, with the numbers of the classes that it names."""
        columns = [*RoundHeader._fields[:-1], "classes", "content"]
        self._db.execute(
            f"INSERT INTO rounds ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
            [*header[:-1], json.dumps(classes), json.dumps(round._asdict())],
        )

    def remove_round(self, number: int) -> None:
        """Forget a round."""
        self._db.execute("DELETE FROM rounds WHERE number = ?", [number])

    def _renamer(self, numbers: dict[str, int]) -> Callable[[str], str]:
        """A prediction of a removed class stays, and counts as wrong."""
        classes, is_multi_label = self.classes_ever(), self.settings().kind == "labels"
        names = {name: successor(classes, number).name for name, number in numbers.items()}

        def renamed(label: str) -> str:
            if is_multi_label and label != joined([]):
                return joined(names.get(name, name) for name in label.split(";"))
            return names.get(label, label)

        return cache(renamed)
