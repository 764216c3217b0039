"""A table that comes back to a campaign, and which of its columns is which."""

from typing import Any, NamedTuple

import pandas as pd

from modal_bemps.campaign import rows
from modal_bemps.campaign.settings import Settings
from modal_bemps.data.cells import folded
from modal_bemps.data.columns import find_column
from modal_bemps.data.exports import with_accepted_labels
from modal_bemps.data.guards import unguarded
from modal_bemps.data.label_columns import EmptyLists, label_cells
from modal_bemps.data.problems import Problems
from modal_bemps.data.tables import Source, name_of, path_of, read_table


class Sheet(NamedTuple):
    """A returned table, and its cells by role. A missing column is None."""

    name: str
    table: pd.DataFrame
    numbers: list[int]
    ids: list[str] | None
    texts: list[str] | None
    labels: list[str] | None
    first_labels: pd.Series | None
    """The column that the campaign's first labels came from, if it stands beside ``label``."""
    others: pd.DataFrame
    predicted: list[str]
    """The other columns that ``export --predict`` added."""
    path: str | None

    @property
    def people(self) -> dict[int, str]:
        """Who each row's label is credited to, by the row's number, where an export says so."""
        spellings = rows.PERSON, rows.PERSON.replace("_", " ")
        column = next(filter(None, (find_column(self.others, name) for name in spellings)), None)
        return self.others[column].map(unguarded).str.strip().to_dict() if column else {}

    @property
    def is_for_review(self) -> bool:
        """Whether it is what ``suspects`` returns, whose labels come filled in."""
        return {"suggestion", "doubt"} <= {*self.others.columns}

    @classmethod
    def read(
        cls,
        source: Source,
        settings: Settings,
        classes: list[str],
        empty_lists: EmptyLists = "none",
        **options: Any,
    ) -> "Sheet":
        """Read a batch, an export or the original table, with the options of ``read_table``."""
        roles = [
            (settings.id_column or "id", "id"),
            (settings.text_column or "text", "text"),
            ("label", settings.label_column or "label"),
        ]
        table = read_table(source, columns=[n for r in roles for n in r], keys=roles[0], **options)
        table = table.rename(columns=unguarded)
        if not options.get("header", True) and "id" not in table:
            table = _with_batch_header(table, name_of(source))
        if "label" in map(folded, settings.columns) and not find_column(table, "label_original"):
            roles[2] = roles[2][::-1]  # Not an export, so a column "label" may have another role.
        found = [find_column(table, first) or find_column(table, other) for first, other in roles]
        if found[1] == found[2]:  # The user's texts were in a column named "label".
            found[1] = find_column(table, "text")
        if settings.joined_columns and all(name in table for name in settings.joined_columns):
            found[1] = None  # An export, in which a column named text is only part of it.
        ids, texts = (table[name].tolist() if name else None for name in found[:2])
        labels = None
        if column := found[2]:
            # Where the campaign has such a column, a sheet of ours may show it.
            is_prodigys = "answer" not in settings.columns
            accepted = with_accepted_labels(table, column) if is_prodigys else table
            problems = Problems(name_of(source))
            labels = label_cells(
                accepted, column, settings.kind, classes, problems, empty_lists
            ).tolist()
            problems.raise_any()
        predicted = _predicted_columns(table, settings)
        first = rows.exported_names(settings, predicted).get(settings.label_column or "")
        path = path_of(source)
        return cls(
            name=name_of(source),
            table=table,
            numbers=table.index.tolist(),
            ids=ids and [id.strip() for id in ids],
            texts=texts,
            labels=labels,
            first_labels=table[first] if first in table and first not in found else None,
            others=table.drop(columns=[name for name in {*found, first} if name in table]),
            predicted=predicted,
            path=str(path.resolve()) if path else None,
        )


def _predicted_columns(table: pd.DataFrame, settings: Settings) -> list[str]:
    """The user's own columns of these names would have been renamed to make room."""
    added = settings.predicted_columns
    names = rows.exported_names(settings, added)
    renamed = [new_name for name, new_name in names.items() if folded(name) in added]
    return added if {*added, *renamed} <= set(table.columns) else []


def _with_batch_header(table: pd.DataFrame, name: str) -> pd.DataFrame:
    if table.shape[1] not in (2, 3):
        raise ValueError(f"With no header, {name} must have the columns id, text and label.")
    names = ["id", "text", "label"] if table.shape[1] == 3 else ["id", "label"]
    return table.set_axis(names, axis="columns")
