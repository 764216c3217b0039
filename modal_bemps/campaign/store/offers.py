"""Queries on the rows that were offered, and on who holds them."""

import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Literal, NamedTuple, TypeAlias

from modal_bemps.campaign.store.queries import LISTED, Queries, Row, listed

Reason: TypeAlias = Literal["pick", "check", "find"]

_OFFERS = "JOIN offers USING (position)"
_UNANSWERED = "position NOT IN (SELECT position FROM labels)"
_CHOSEN = "position NOT IN (SELECT position FROM offers WHERE reason IS NOT 'find')"
_NOT_ANOTHERS = "position NOT IN (SELECT position FROM claims WHERE person != ?1 AND until > ?2)"
_NOT_THEIRS = (
    "label IS NOT NULL AND coalesce(person, '') != ?1 "
    "AND position NOT IN (SELECT position FROM other_answers WHERE person = ?1)"
)
_IN_SHARE = "(position + 1) * 2654435761 % 4294967296 < ?3 * 4294967296"  # Evenly spread.
_DUE = (
    f"?3 > 0 AND ?1 != '' AND person != ?1 AND label IS NOT NULL AND {_IN_SHARE} "
    "AND position NOT IN (SELECT position FROM other_answers)"
)


class Offer(NamedTuple):
    """A row in a batch."""

    position: int
    prediction: str | None
    reason: Reason | None
    n_rows: int
    """Of the file that it was chosen from."""
    ranked_for: str | None = None
    """The identity of a class, if it was among the likeliest of all free rows to have it."""
    log_version: int = 0
    """The log's last entry when it was stored."""


_FIELDS = ", ".join(Offer._fields)


class Hold(NamedTuple):
    """How many pending rows are kept for a person, and until when. No name is ""."""

    person: str
    n_rows: int
    until: datetime


class OfferQueries(Queries):
    """An offer with no answer is pending. A claim keeps a row from other people for a while."""

    def offered_rows(self) -> Iterator[Row]:
        """Yield every row that was ever in a batch."""
        return self._rows(_OFFERS)

    def offers(self, positions: list[int] | None = None) -> list[Offer]:
        """Return these rows' offers, or all, in the order offered."""
        clause = "" if positions is None else f"WHERE position IN {LISTED}"
        query = f"SELECT {_FIELDS} FROM offers {clause} ORDER BY turn"
        values = [] if positions is None else [listed(positions)]
        return list(map(Offer._make, self._db.execute(query, values)))

    def offers_for(self, reason: Reason) -> list[Offer]:
        """Return the offers of one kind."""
        found = self._db.execute(f"SELECT {_FIELDS} FROM offers WHERE reason = ?", [reason])
        return list(map(Offer._make, found))

    def chosen_since(self, log_version: int) -> list[tuple[int, int]]:
        """Return the later entries for rows that were neither picked nor drawn, oldest first.

        Each is the number of a row's first such entry, and its position.
        """
        return self._db.execute(
            "SELECT min(number), position FROM log NOT INDEXED WHERE number > ? "
            f"AND {_CHOSEN} GROUP BY position ORDER BY 1",
            [log_version],
        ).fetchall()

    def n_changed_since(self, log_version: int) -> int:
        """Count the rows with a later entry, except for first answers to picks and check rows."""
        query = (
            "SELECT count(DISTINCT position) FROM log AS late NOT INDEXED WHERE number > ?1 AND "
            f"({_CHOSEN} OR "
            "EXISTS (SELECT 1 FROM log WHERE position = late.position AND number <= ?1))"
        )
        return int(self._column(query, log_version)[0])

    def reopened(self) -> list[int]:
        """Return the rows that had an answer, and are open again."""
        return self._column("SELECT position FROM log EXCEPT SELECT position FROM labels")

    def checks_left_blank(self) -> list[int]:
        """Return the open check rows whose holder went on to answer a later one."""
        return self._column(
            "WITH latest AS (SELECT coalesce(person, '') AS person, max(turn) AS turn FROM offers "
            "JOIN labels USING (position) WHERE reason = 'check' GROUP BY 1) "
            f"SELECT DISTINCT position FROM claims {_OFFERS} JOIN latest USING (person) "
            f"WHERE reason = 'check' AND offers.turn < latest.turn AND {_UNANSWERED}"
        )

    def pending_rows(self) -> list[Row]:
        """Return the rows that were offered and have no answer, in the order offered."""
        return list(self._rows(f"{_OFFERS} WHERE {_UNANSWERED} ORDER BY turn"))

    def pending_for(self, person: str, now: float) -> list[Row]:
        """Return the pending rows that nobody else holds."""
        clause = f"{_OFFERS} WHERE {_UNANSWERED} AND {_NOT_ANOTHERS} ORDER BY turn"
        return list(self._rows(clause, person, now))

    def due_a_second_answer(self, person: str, now: float) -> list[Row]:
        """Return the rows of the double share that others labelled, and that nobody else holds."""
        share = self.settings().double_share
        clause = f"{_OFFERS} JOIN labels USING (position) WHERE {_DUE} AND {_NOT_ANOTHERS}"
        return list(self._rows(f"{clause} ORDER BY turn", person, now, share)) if share else []

    def hidden_from(self, person: str) -> set[int]:
        """Return the rows whose label this person must not see, since they are to answer too."""
        given = "position IN (SELECT position FROM claims WHERE person = ?1 AND until > ?2)"
        query = (
            f"SELECT position FROM labels WHERE {given} AND {_NOT_THEIRS} "
            f"UNION SELECT position FROM labels {_OFFERS} WHERE {_DUE}"
        )
        return set(self._column(query, person, time.time(), self.settings().double_share))

    def add_offers(self, offers: Iterable[Offer]) -> None:
        """Store a batch, except for rows that were answered or offered meanwhile."""
        self._db.executemany(
            f"INSERT OR IGNORE INTO offers ({_FIELDS}) "
            "SELECT ?1, ?2, ?3, ?4, ?5, (SELECT coalesce(max(number), 0) FROM log) "
            "WHERE ?1 NOT IN (SELECT position FROM labels)",
            (offer[:-1] for offer in offers),
        )

    def rename_predictions(self, renamed: Callable[[str], str | None]) -> None:
        """Change the offers' predictions, as after a class is renamed."""
        found = self._db.execute("SELECT prediction, turn FROM offers WHERE prediction IS NOT NULL")
        values = [(renamed(prediction), turn) for prediction, turn in found]
        self._db.executemany("UPDATE offers SET prediction = ? WHERE turn = ?", values)

    def unclaimed_offers(self) -> list[int]:
        """Return the pending rows that nobody was ever given. Version 1 didn't record that."""
        unseen = "reason IS NOT NULL AND position NOT IN (SELECT position FROM claims)"
        return self._column(f"SELECT position FROM offers WHERE {_UNANSWERED} AND {unseen}")

    def remove_offers(self, positions: list[int]) -> None:
        """Take these rows out of their batches."""
        self._db.execute(f"DELETE FROM offers WHERE position IN {LISTED}", [listed(positions)])

    def claimed(self, person: str, now: float) -> set[int]:
        """Return the rows that this person holds."""
        query = "SELECT position FROM claims WHERE person = ? AND until > ?"
        return set(self._column(query, person, now))

    def given_to(self, person: str) -> set[int]:
        """Return the rows that this person was given and has not answered, however long ago."""
        return set(self._column("SELECT position FROM claims WHERE person = ?", person))

    def holds(self, now: float) -> list[Hold]:
        """Return who holds rows that have no answer."""
        found = self._db.execute(
            f"SELECT person, count(*), max(until) FROM claims WHERE until > ? AND {_UNANSWERED} "
            "GROUP BY person",
            [now],
        )
        return [Hold(name, n, datetime.fromtimestamp(until, UTC)) for name, n, until in found]

    def holders(self, positions: list[int]) -> list[str]:
        """Return the named people who hold any of these rows."""
        query = f"SELECT DISTINCT person FROM claims WHERE position IN {LISTED} AND until > ?"
        return sorted(filter(None, self._column(query, listed(positions), time.time())))

    def claim(self, positions: list[int], person: str, until: float) -> None:
        """Keep these rows for a person, at least until then."""
        self._db.executemany(
            "INSERT INTO claims VALUES (?, ?, ?) "
            "ON CONFLICT (position, person) DO UPDATE SET until = max(until, excluded.until)",
            [(position, person, until) for position in positions],
        )

    def end_claims(self, person: str, before: float) -> None:
        """Free the rows that this person would hold until some time before that."""
        query = "UPDATE claims SET until = 0 WHERE person = ? AND until <= ?"
        self._db.execute(query, [person, before])

    def remove_claims(self, positions: list[int], person: str) -> None:
        """Forget that this person was given these rows."""
        query = f"DELETE FROM claims WHERE person = ? AND position IN {LISTED}"
        self._db.execute(query, [person, listed(positions)])
