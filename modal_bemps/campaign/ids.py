"""Finding the row that an id means, after a spreadsheet may have changed the id."""

from decimal import Decimal
from functools import cached_property

from modal_bemps.campaign.store import Row, Store
from modal_bemps.data.cells import as_number
from modal_bemps.data.guards import unguarded


def normalised_text(text: str) -> str:
    """Return the text without what a spreadsheet may change: spacing and guard apostrophes."""
    return " ".join((text if unguarded(text) == text else text.lstrip("'")).split())


class RowFinder:
    """Matches the ids of one sheet. It never guesses between two rows."""

    def __init__(self, store: Store, ids: list[str]) -> None:
        self._store = store
        self._exact = {row.id: row for row in store.rows_with_ids(ids)}
        self._has_altered_ids = store.has_ids_that_spreadsheets_change()

    def find(self, id: str, text: str) -> Row:
        """Return the row, or raise a ValueError with the cause. ``text`` may be empty."""
        if not id:
            raise ValueError("the id is empty.")
        if row := self._exact.get(id) or self._store.row(unguarded(id)):
            if self._has_altered_ids and (other := self._confusable_with(row, text)):
                raise ValueError(
                    f"the id {id!r} may be {other.id!r} as a spreadsheet changed it. Restore the "
                    "id, or keep the row's text beside it."
                )
            return row
        number = as_number(id)
        fits = self._store.rows_numbered(number) if number else []
        if number and not fits:
            fits = [
                row
                for row in self._offered.get(normalised_text(text), [])
                if _rounds_to(row.id, id)
            ]
        if len(fits) > 1:
            raise ValueError(
                f"the id {id!r} fits both {fits[0].id!r} and {fits[1].id!r}. Restore the id; an "
                "xlsx batch keeps ids as they are."
            )
        if not fits:
            raise ValueError(f"the id {id[:60]!r} is not in this campaign.")
        return fits[0]

    def _confusable_with(self, row: Row, text: str) -> Row | None:
        """Return a row such as 007 that this sheet may mean when it says 7."""
        if text and (text == row.text or normalised_text(text) == normalised_text(row.text)):
            return None
        for other in self._store.rows_numbered(row.id):
            same_text = self._offered.get(normalised_text(other.text), [])
            suspect = other in same_text or (
                text and normalised_text(text) == normalised_text(other.text)
            )
            if suspect and other != row and other.id not in self._exact:
                return other
        return None

    @cached_property
    def _offered(self) -> dict[str, list[Row]]:
        by_text: dict[str, list[Row]] = {}
        for row in self._store.offered_rows():
            by_text.setdefault(normalised_text(row.text), []).append(row)
        return by_text


def _rounds_to(id: str, cell: str) -> bool:
    """Tell whether Excel, which keeps 15 digits and may show 6, could turn the id into the cell."""
    if not (id.isdecimal() and len(id) > 11):
        return False
    shown = Decimal(cell.replace(",", "."))
    last_digit = int(shown.as_tuple().exponent) if "e" in cell.lower() else shown.adjusted() - 14
    return abs(Decimal(id) - shown) < Decimal(10) ** last_digit
