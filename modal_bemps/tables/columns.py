"""Finding the columns that hold a table's ids, texts and labels."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from modal_bemps.tables.cells import Guards, folded
from modal_bemps.tables.exports import with_accepted_labels, with_decisions
from modal_bemps.tables.reading import Source, is_guarded, is_our_export, name_of, read_table

logger = logging.getLogger(__name__)

_PAPERS = ("title", "abstract"), ("title", "abstract note")  # The latter is Zotero's.
"""Read together where a table has no column named text."""


class Columns(NamedTuple):
    """The names of the columns that have a role."""

    id: str | None
    text: str
    label: str | None
    more_texts: tuple[str, ...] = ()
    """Columns that are read together with the text."""


def read_columns(
    source: Source, wanted: Mapping[str, Any], like: Sequence[str] = (), **options: Any
) -> tuple[pd.DataFrame, Columns]:
    """Return a table of texts, and its columns by role. The options are ``read_table``'s.

    ``wanted`` has the name that the user gave for each role. None stands for a column named
    after the role, if there is one, and "" for no column. The text may be a list of names.
    ``like`` is the header of an earlier table, which this one continues.
    """
    texts = _listed(wanted["text"]) or ["text"]
    names = [*texts, *(name or role for role, name in wanted.items() if role != "text")]
    table = read_table(source, columns=names, keys=texts[:1], **options)
    name, header = name_of(source), options.get("header", True)
    if is_guarded(source):
        (guards := Guards()).look_at(table)
        if restore := guards.remover(is_our_export(source, table.columns)):
            table = restore(table)
    if like:
        table, header = _continuing(table, name, like, [*texts, wanted["id"]], header), True
    if wanted["label"] is None and not find_column(table, "label"):
        table = with_decisions(table)
    table, columns = with_roles(table, name, wanted, header)
    # Prodigy's choices are in "accept". A user who names another column means it as it stands.
    if wanted["label"] in (None, "accept") and "answer" not in like:
        table = with_accepted_labels(table, columns.label)
    return table, columns


def with_roles(
    table: pd.DataFrame, table_name: str, wanted: Mapping[str, Any], header: bool
) -> tuple[pd.DataFrame, Columns]:
    """Return a table that has been read, and its columns by role."""
    texts = _listed(wanted["text"])
    if not (texts or find_column(table, "text")):
        texts = next((list(p) for p in _PAPERS if all(find_column(table, n) for n in p)), [])
    wanted, more = {**wanted, "text": texts[0] if texts else None}, texts[1:]
    if table.columns.empty or (table.empty and find_column(table, wanted["text"] or "text")):
        raise ValueError(f"{table_name} has no rows.")
    if not header and "text" not in table:
        table = table.rename(columns=_roles_by_number(table, wanted))
        wanted = {role: name and role for role, name in wanted.items()}
        more = [name if name in table else f"column {name}" for name in more]
    found = {role: _column(table, table_name, role, name) for role, name in wanted.items()}
    for role, name in wanted.items():
        if name is None and list(found.values()).count(found[role]) > 1:
            found[role] = None  # As with --text-column label, where "label" holds no labels.
    more = [_column(table, table_name, "text", name) or name for name in more]
    used = [*filter(None, found.values()), *more]
    if found["text"] is None or len(set(used)) < len(used):
        raise ValueError("The text, the id and the label must be in different columns.")
    return table, Columns(found.get("id"), found["text"], found["label"], tuple(more))


def texts_in(table: pd.DataFrame, columns: Columns) -> list[str]:
    """Return each row's text, with an empty line between those of several columns."""
    if not columns.more_texts:
        return list(table[columns.text])
    cells = zip(*(table[name] for name in (columns.text, *columns.more_texts)), strict=True)
    return ["\n\n".join(filter(str.strip, row)) for row in cells]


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


def _continuing(
    table: pd.DataFrame, table_name: str, like: Sequence[str], needed: list[str], header: bool
) -> pd.DataFrame:
    """With no header, the columns are the earlier table's, in its order."""
    if not header:
        table = table.rename(columns={f"column {at}": name for at, name in enumerate(like, 1)})
    missing = [name for name in needed if name and not find_column(table, name)]
    if missing and not table.empty:
        raise ValueError(
            f"{table_name} has no column {missing[0]!r}, as the campaign's rows have: its header "
            f"is {listed_columns(table)}. If that is a row of data, pass --no-header. Otherwise "
            "rename or add the column."
        )
    return table


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) and names else list(names or ())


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
