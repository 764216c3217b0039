"""Finding the columns that hold a table's ids, texts and labels."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from modal_bemps.data.cells import folded
from modal_bemps.data.guards import without_guards
from modal_bemps.data.tables import Source, name_of, read_table
from modal_bemps.data.writing import could_be_ours

logger = logging.getLogger(__name__)


class Columns(NamedTuple):
    """The names of the columns that have a role."""

    id: str | None
    text: str
    label: str | None


def read_columns(
    source: Source, wanted: Mapping[str, str | None], **options: Any
) -> tuple[pd.DataFrame, Columns]:
    """Return a table of texts, and its columns by role. The options are ``read_table``'s.

    ``wanted`` has the name that the user gave for each role. None stands for a column named
    after the role, if there is one, and "" for no column.
    """
    names = {role: name or role for role, name in wanted.items()}
    table = read_table(source, columns=list(names.values()), keys=[names["text"]], **options)
    if not isinstance(source, pd.DataFrame):
        file = Path(source).expanduser()
        if file.suffix.lower() in (".csv", ".tsv"):
            table = without_guards(table, "label" in table and could_be_ours(file))
    if table.columns.empty or (table.empty and find_column(table, names["text"])):
        raise ValueError(f"{name_of(source)} has no rows.")
    if not options.get("header", True) and "text" not in table:
        table = table.rename(columns=_roles_by_number(table, wanted))
        wanted = {role: name and role for role, name in wanted.items()}
    found = {role: _column(table, name_of(source), role, name) for role, name in wanted.items()}
    for role, name in wanted.items():
        if name is None and list(found.values()).count(found[role]) > 1:
            found[role] = None  # As with --text-column label, where "label" holds no labels.
    used = list(filter(None, found.values()))
    if found["text"] is None or len(set(used)) < len(used):
        raise ValueError("The text, the id and the label must be in different columns.")
    return table, Columns(found.get("id"), found["text"], found["label"])


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """Return the column called ``name``, whatever its letter case and stray spaces."""
    found = [column for column in table.columns if folded(column) == folded(name)]
    if len(found) > 1:
        raise ValueError(
            f"The columns {found[0]!r} and {found[1]!r} could both be {name!r}. Rename one."
        )
    return found[0] if found else None


def no_such_column(table: pd.DataFrame, table_name: str, role: str, name: str) -> ValueError:
    """Return the error for a column that the table lacks."""
    fix = f"name the {role} column with --{role}-column"
    for number, *cells in table.head(10).itertuples():
        if folded(name) in map(folded, cells):
            fix += f", or if row {number} is the header, delete the rows above it"
            break
    return ValueError(
        f"{table_name} has no column {name!r}: its header is {listed_columns(table)}. If that is "
        f"a row of data, pass --no-header. Otherwise {fix}."
    )


def listed_columns(table: pd.DataFrame) -> str:
    """Return the names of the columns, for a message."""
    return ", ".join(f"{column!r:.40}" for column in table.columns[:20])


def _column(table: pd.DataFrame, table_name: str, role: str, name: str | None) -> str | None:
    if name in table.columns:
        return name
    column = None if name == "" else find_column(table, name or role)
    if column is None and (name or role == "text"):
        raise no_such_column(table, table_name, role, name or role)
    return column


def _roles_by_number(table: pd.DataFrame, wanted: Mapping[str, str | None]) -> dict[str, str]:
    """Return the role of each column that has one, in a file with no header."""
    roles: dict[str, str] = {}
    for role, number in wanted.items():
        if number:
            column = find_column(table, f"column {number}") or find_column(table, str(number))
            if column is None or column in roles:
                raise ValueError(
                    f"With --no-header, --{role}-column takes the number of a column with no "
                    f"other role, got {number!r}. The file has {listed_columns(table)}."
                )
            roles[column] = role
    free = [column for column in table.columns if column not in roles]
    guessed = {}
    if not wanted["text"] and free:
        guessed[max(free, key=lambda column: table[column].str.len().sum())] = "text"
    free = [column for column in free if column not in guessed]
    # Labels repeat, and ids don't.
    if wanted["label"] is None and len(free) == 1 and not table[free[0]].is_unique:
        guessed[free[0]] = "label"
    if guessed and table.shape[1] > 1:
        logger.warning(
            "Reading %s. To choose, give a column's number to --text-column or --label-column.",
            " and ".join(f"{column} as the {role}" for column, role in guessed.items()),
        )
    return roles | guessed
