"""Reporting a table's faulty rows together, so that the user can fix them all at once."""

from collections.abc import Callable

_SHOWN = 10


class Problems:
    """The faults found so far in one table."""

    def __init__(self, table_name: str) -> None:
        self._table_name = table_name
        self._lines: list[str] = []
        self._count = 0

    def add(self, row: int, cause: str | Callable[[], str]) -> None:
        """Note a fault. A cause that is slow to word can be a function, called only if shown."""
        self._count += 1
        if self._count <= _SHOWN:
            self._lines.append(f"row {row}: {cause() if callable(cause) else cause}")

    def raise_any(self) -> None:
        """Raise one ValueError that lists the first faults, if there are any."""
        if self._count:
            more = [f"and {self._count - _SHOWN:,} more."] if self._count > _SHOWN else []
            lines = [f"Nothing was taken from {self._table_name}:", *self._lines, *more]
            raise ValueError("\n  ".join(lines))
