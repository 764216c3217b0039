"""The user's table going into a campaign, and coming out again with its labels."""

import json
import logging
import sqlite3
from collections.abc import Sequence
from functools import partial
from itertools import repeat

import pandas as pd

from modal_bemps.campaign.classes import ClassFinder
from modal_bemps.campaign.problems import Problems
from modal_bemps.campaign.store import Settings
from modal_bemps.data.cells import as_number, folded
from modal_bemps.data.limits import counted
from modal_bemps.data.tables import find_column

logger = logging.getLogger(__name__)


def choose_columns(
    table: pd.DataFrame, wanted: dict[str, str | None], table_name: str
) -> tuple[str | None, str, str | None]:
    """Return the id, text and label columns, given the name that the user gave each, if any."""
    if table.empty:
        raise ValueError(f"{table_name} has no rows to label.")
    found = {role: _column(table, role, name) for role, name in wanted.items()}
    for role, name in wanted.items():
        if name is None and list(found.values()).count(found[role]) > 1:
            found[role] = None  # As with --text-column label, where "label" holds no labels.
    used = list(filter(None, found.values()))
    if found["text"] is None or len(set(used)) < len(used):
        raise ValueError("The text, the id and the label must be in different columns.")
    return found["id"], found["text"], found["label"]


def _column(table: pd.DataFrame, role: str, name: str | None) -> str | None:
    """Return the column that the user named, or the one called ``role``. "" asks for none."""
    if name in table.columns:
        return name
    column = None if name == "" else find_column(table, name or role)
    if column is None and (name or role == "text"):
        fix = f"Name the {role} column with --{role}-column"
        for number, *cells in table.head(10).itertuples():
            if folded(name or role) in map(folded, cells):
                fix += f", or if row {number} is the header, delete the rows above it"
                break
        raise ValueError(
            f"There is no column {name or role!r}: the columns are "
            f"{', '.join(f'{column!r:.40}' for column in table.columns[:20])}. {fix}."
        )
    return column


def checked_ids(table: pd.DataFrame, column: str | None, problems: Problems) -> list[str]:
    """Return each row's id: its own, or its number from 1."""
    if column is None:
        return list(map(str, range(1, len(table) + 1)))
    ids = [cell.strip() for cell in table[column].tolist()]
    distinct = set(ids)
    if len(distinct) < len(ids) or "" in distinct:
        first: dict[str, int] = {}
        for row, id in zip(table.index, ids, strict=True):
            if not id:
                problems.add(row, 'the id is empty. Fill it in, or pass --id-column "".')
            elif first.setdefault(id, row) != row:
                problems.add(row, f"the id {id[:60]!r} is repeated from row {first[id]}.")
    return ids


def checked_labels(
    table: pd.DataFrame, column: str | None, classes: Sequence[str], problems: Problems
) -> list[tuple[int, str]]:
    """Return the position and class of each row that has a label."""
    finder, labels = ClassFinder(classes), []
    for position, label in enumerate(table[column].tolist() if column else []):
        if name := finder.find(label):
            labels.append((position, name))
        elif label and folded(label):
            problems.add(table.index[position], partial(finder.why_not, label))
    return labels


def notice_empty_texts(table: pd.DataFrame, column: str) -> None:
    """Point out rows with no text, which are often a total or a note below the table."""
    if empty := [at for at, text in enumerate(table[column].tolist()) if not text.strip()]:
        logger.warning(
            "The text is empty in %d of the rows, first in row %d. They are kept.",
            len(empty),
            table.index[empty[0]],
        )


def store_rows(
    db: sqlite3.Connection, table: pd.DataFrame, ids: list[str], settings: Settings
) -> None:
    """Store every cell of the table."""
    numbers = (None if (number := as_number(id)) == id else number for id in ids)
    columns = [table[name].tolist() for name in settings.other_columns]
    encode = json.JSONEncoder(ensure_ascii=False).encode
    cells = zip(*(map(encode, column) for column in columns), strict=True)
    others = (f"[{','.join(row)}]" for row in cells) if columns else repeat("[]", len(ids))
    texts = table[settings.text_column].tolist()
    rows = zip(range(len(ids)), ids, numbers, texts, others, strict=True)
    db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", counted(rows, "Storing", len(ids)))


def labelled_table(
    db: sqlite3.Connection, settings: Settings, added: list[str]
) -> tuple[pd.DataFrame, list[str]]:
    """Return the table with ids and labels, and its texts. The names ``added`` are left free."""
    found = db.execute(
        "SELECT id, text, label, others FROM rows LEFT JOIN answers USING (position) "
        "ORDER BY position"
    )
    rows = [(*row[:3], *json.loads(row[3])) for row in counted(found, "Reading", settings.n_rows)]
    stored = pd.DataFrame(rows, dtype=object)
    places = {settings.id_column: 0, settings.text_column: 1}
    places |= {name: at for at, name in enumerate(settings.other_columns, 3)}
    columns = {} if settings.id_column else {"id": 0}
    taken = {"label", *added, *columns}
    for name in settings.columns:
        if name == settings.label_column and folded(name) == "label":
            columns["label"] = 2
            continue
        new_name = name
        while folded(new_name) in taken or (new_name != name and new_name in places):
            new_name += "_original"
        columns[new_name] = places[name]
    columns.setdefault("label", 2)
    table = stored[list(columns.values())].set_axis(list(columns), axis="columns")
    return table, stored[1].tolist()
