"""Queries on the rows."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from modal_bemps.campaign.store.queries import LISTED, Queries, Row, listed
from modal_bemps.data.limits import with_progress


class RowQueries(Queries):
    """Rows are only ever added."""

    def add_rows(self, rows: Iterable[tuple[int, str, str | None, str, str]], total: int) -> None:
        """Store each row's position, id, id as a number, text, and other cells as JSON."""
        rows = with_progress(rows, "Storing", total)
        self._db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", rows)

    def row(self, id: str) -> Row | None:
        """Return the row that has exactly this id."""
        return next(self._rows("WHERE id = ?", id), None)

    def rows_at(self, positions: Iterable[int]) -> list[Row]:
        """Return these rows, in this order."""
        return list(
            self._rows("JOIN json_each(?) ON position = value ORDER BY key", listed(positions))
        )

    def all_rows(self) -> Iterator[Row]:
        """Yield every row, in the file's order."""
        return self._rows("ORDER BY position")

    def open_rows(self) -> Iterator[Row]:
        """Yield the rows that have no answer."""
        return self._rows("WHERE position NOT IN (SELECT position FROM labels)")

    def rows_with_ids(self, ids: list[str]) -> Iterator[Row]:
        """Yield the rows that have exactly these ids."""
        return with_progress(
            self._rows(f"WHERE id IN {LISTED}", json.dumps(ids)), "Finding", len(ids)
        )

    def rows_numbered(self, number: str) -> list[Row]:
        """Return the rows whose id is this number, or becomes it in a spreadsheet."""
        return list(self._rows("WHERE id = ?1 OR number = ?1", number))

    def has_ids_that_spreadsheets_change(self) -> bool:
        """Tell whether any id is like 007."""
        return any(self._rows("WHERE number IS NOT NULL LIMIT 1"))

    def cells(self, positions: list[int] | None, total: int) -> list[tuple[Any, ...]]:
        """Return the id, text, label, person, note, dispute and other cells of these rows."""
        columns = "rows.id, text, label, person, note, dispute, others"
        query = f"SELECT {columns} FROM {{}} LEFT JOIN labels USING (position) "
        if positions is None:
            found = self._db.execute(query.format("rows") + "ORDER BY position")
        else:
            chosen = query.format("json_each(?) JOIN rows ON rows.position = value")
            found = self._db.execute(chosen + "ORDER BY key", [listed(positions)])
        return [(*row[:6], *json.loads(row[6])) for row in with_progress(found, "Reading", total)]
