"""Finding the row that an id means, after a spreadsheet may have changed the id."""

import json
import sqlite3
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from modal_bemps.campaign.store import LISTED
from modal_bemps.data.cells import as_number
from modal_bemps.data.guards import unguarded
from modal_bemps.data.limits import counted

_ROWS = "SELECT position, id, text FROM rows"


class Row(NamedTuple):
    """A stored row."""

    position: int
    id: str
    text: str


def row_with(db: sqlite3.Connection, id: str) -> Row | None:
    """Return the row that has exactly this id."""
    found = db.execute(f"{_ROWS} WHERE id = ?", [id]).fetchone()
    return found and Row(*found)


def gist(text: str) -> str:
    """Return what a text keeps on its way through a spreadsheet."""
    return " ".join((text if unguarded(text) == text else text.lstrip("'")).split())


class RowFinder:
    """Matches the ids of one sheet. It never guesses between two rows."""

    def __init__(self, db: sqlite3.Connection, ids: list[str]) -> None:
        self._db = db
        found = db.execute(f"{_ROWS} WHERE id IN {LISTED}", [json.dumps(ids)])
        self._exact = {row[1]: Row._make(row) for row in counted(found, "Finding", len(ids))}
        self._has_altered_ids = bool(db.execute(f"{_ROWS} WHERE number IS NOT NULL").fetchone())

    def find(self, id: str, text: str) -> Row:
        """Return the row, or raise a ValueError with the cause. ``text`` may be empty."""
        if not id:
            raise ValueError("the id is empty.")
        if row := self._exact.get(id) or row_with(self._db, unguarded(id)):
            if self._has_altered_ids and (rival := self._rival(row, text)):
                raise ValueError(
                    f"the id {id!r} may be {rival.id!r} as a spreadsheet changed it. Restore the "
                    "id, or keep the row's text beside it."
                )
            return row
        number = as_number(id)
        fits = self._rows("id = ?1 OR number = ?1", number) if number else []
        if number and not fits:
            fits = [row for row in self._offered.get(gist(text), []) if _rounds_to(row.id, id)]
        if len(fits) > 1:
            raise ValueError(
                f"the id {id!r} fits both {fits[0].id!r} and {fits[1].id!r}. Restore the id; an "
                "xlsx batch keeps ids as they are."
            )
        if not fits:
            raise ValueError(f"the id {id[:60]!r} is not in this campaign.")
        return fits[0]

    def _rival(self, row: Row, text: str) -> Row | None:
        """Return a row such as 007 that this sheet may mean when it says 7."""
        if text and (text == row.text or gist(text) == gist(row.text)):
            return None
        for other in self._rows("number = ?1", row.id):
            same_text = self._offered.get(gist(other.text), [])
            suspect = other in same_text or (text and gist(text) == gist(other.text))
            if suspect and other.id not in self._exact:
                return other
        return None

    def _rows(self, condition: str, value: str) -> list[Row]:
        return [Row(*row) for row in self._db.execute(f"{_ROWS} WHERE {condition}", [value])]

    @cached_property
    def _offered(self) -> dict[str, list[Row]]:
        by_text: dict[str, list[Row]] = {}
        for row in map(Row._make, self._db.execute(f"{_ROWS} JOIN offers USING (position)")):
            by_text.setdefault(gist(row.text), []).append(row)
        return by_text


def _rounds_to(id: str, cell: str) -> bool:
    """Tell whether Excel, which keeps 15 digits and may show 6, could turn the id into the cell."""
    if not (id.isdecimal() and len(id) > 11):
        return False
    shown = Decimal(cell.replace(",", "."))
    last_digit = int(shown.as_tuple().exponent) if "e" in cell.lower() else shown.adjusted() - 14
    return abs(Decimal(id) - shown) < Decimal(10) ** last_digit
