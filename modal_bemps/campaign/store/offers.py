"""Queries on the rows that were offered, and on who holds them."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from modal_bemps.campaign.store.queries import LISTED, Queries, Row, listed

Reason: TypeAlias = Literal["pick", "check", "find"]

_OFFERS = "JOIN offers USING (position)"
_UNANSWERED = "position NOT IN (SELECT position FROM answers)"
_NOT_ANOTHERS = "position NOT IN (SELECT position FROM claims WHERE person != ?1 AND until > ?2)"
_IN_SHARE = "(position + 1) * 2654435761 % 4294967296 < ?3 * 4294967296"  # Evenly spread.


class Offer(NamedTuple):
    """A row in a batch."""

    position: int
    prediction: str | None
    reason: Reason | None


class OfferQueries(Queries):
    """An offer with no answer is pending. A claim keeps a row from other people for a while."""

    def offered_rows(self) -> Iterator[Row]:
        """Yield every row that was ever in a batch."""
        return self._rows(_OFFERS)

    def offers(self, positions: list[int] | None = None) -> list[Offer]:
        """Return these rows' offers, or all, in the order offered."""
        clause = "" if positions is None else f"WHERE position IN {LISTED}"
        query = f"SELECT position, prediction, reason FROM offers {clause} ORDER BY turn"
        values = [] if positions is None else [listed(positions)]
        return list(map(Offer._make, self._db.execute(query, values)))

    def pending_rows(self) -> list[Row]:
        """Return the rows that were offered and have no answer, in the order offered."""
        return list(self._rows(f"{_OFFERS} WHERE {_UNANSWERED} ORDER BY turn"))

    def pending_for(self, person: str, now: float) -> list[Row]:
        """Return the pending rows that nobody else holds."""
        clause = f"{_OFFERS} WHERE {_UNANSWERED} AND {_NOT_ANOTHERS} ORDER BY turn"
        return list(self._rows(clause, person, now))

    def due_a_second_answer(self, person: str, now: float, share: float) -> list[Row]:
        """Return that share of the rows that other named people labelled, and nobody holds."""
        clause = (
            f"{_OFFERS} JOIN answers USING (position) WHERE label IS NOT NULL AND person != ?1 "
            "AND position NOT IN (SELECT position FROM second_answers) "
            f"AND {_IN_SHARE} AND {_NOT_ANOTHERS} ORDER BY turn"
        )
        return list(self._rows(clause, person, now, share))

    def add_offers(self, offers: Iterable[Offer]) -> None:
        """Store a batch, except for rows that were answered or offered meanwhile."""
        self._db.executemany(
            "INSERT OR IGNORE INTO offers (position, prediction, reason) SELECT ?1, ?2, ?3 "
            "WHERE ?1 NOT IN (SELECT position FROM answers)",
            offers,
        )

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
