"""Finding the columns that hold a table's ids, texts and labels, also in other tools' exports."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from modal_bemps.tables.cells import folded
from modal_bemps.tables.reading import Source, name_of, read_table, without_guards
from modal_bemps.tables.references import decisions_in

logger = logging.getLogger(__name__)

_PAPERS = ("title", "abstract"), ("title", "abstract note")  # The latter is Zotero's.
"""Read together where a table has no column named text."""
PRODIGY_ANSWERS = {"accept", "reject", "ignore"}


class Columns(NamedTuple):
    """The names of the columns that have a role."""

    id: str | None
    text: str
    label: str | None
    more_texts: tuple[str, ...] = ()
    """Columns that are read together with the text."""


def _read_unguarded(source: Source, **options: Any) -> pd.DataFrame:
    return without_guards(read_table(source, **options), source)


def read_columns(
    source: Source,
    wanted: Mapping[str, Any],
    campaign_columns: Sequence[str] = (),
    campaign_label: str | None = None,
    read: Callable[..., pd.DataFrame] = _read_unguarded,
    **options: Any,
) -> tuple[pd.DataFrame, Columns]:
    """Return a table of texts, and its columns by role. The options are ``read_table``'s.

    ``wanted`` has the name that the user gave for each role. None stands for a column named
    after the role, if there is one, and "" for no column. The text may be a list of names.
    A table that continues a campaign's has its labels in ``campaign_label``, if that is there.
    """
    texts = _listed(wanted["text"]) or ["text"]
    others = [name or role for role, name in wanted.items() if role != "text"]
    table = read(source, columns=[*texts, *others], keys=texts[:1], **options)
    table_name = name_of(source)
    header = options.get("header", True)
    if campaign_columns:
        table = _continuing(table, table_name, campaign_columns, [*texts, wanted["id"]], header)
        header = True
    if campaign_label and folded(campaign_label) != "label" and find_column(table, campaign_label):
        wanted = {**wanted, "label": campaign_label}
    if wanted["label"] is None and not find_column(table, "label"):
        table = _with_screening_decisions(table)
    table, columns = with_roles(table, table_name, wanted, header)
    return with_accepted_labels(table, columns.label, campaign_columns, wanted["label"]), columns


def with_roles(
    table: pd.DataFrame, table_name: str, wanted: Mapping[str, Any], header: bool
) -> tuple[pd.DataFrame, Columns]:
    """Return a table that has been read, and its columns by role."""
    texts = _listed(wanted["text"]) or _paper_columns(table)
    wanted = {**wanted, "text": texts[0] if texts else None}
    more = texts[1:]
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
    table: pd.DataFrame, table_name: str, columns: Sequence[str], needed: list[str], header: bool
) -> pd.DataFrame:
    """Check that the table has the needed columns. With no header it has the campaign's."""
    if not header:
        table = table.rename(columns={f"column {at}": name for at, name in enumerate(columns, 1)})
    missing = [name for name in needed if name and not find_column(table, name)]
    if missing and not table.empty:
        raise ValueError(
            f"{table_name} has no column {missing[0]!r}, as the campaign's rows have: its header "
            f"is {listed_columns(table)}. If that is a row of data, pass --no-header. Otherwise "
            "rename or add the column."
        )
    return table


def _paper_columns(table: pd.DataFrame) -> list[str]:
    """Return the title and abstract columns of a table that has no column named text."""
    if find_column(table, "text"):
        return []
    for names in _PAPERS:
        if all(find_column(table, name) for name in names):
            return list(names)
    return []


def _listed(names: Any) -> list[str]:
    if not names:
        return []
    return [names] if isinstance(names, str) else list(names)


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


def with_accepted_labels(
    table: pd.DataFrame,
    label: str | None,
    campaign_columns: Sequence[str],
    named_label: str | None = None,
) -> pd.DataFrame:
    """In an export of Prodigy, empty each label that the column ``answer`` doesn't accept.

    Both columns are kept with the suffix ``_original``, so that they don't rule on the labels in
    our exports. ``named_label`` is the label column that the user asked for, if any.
    """
    # Prodigy's choices are in "accept". A user who names another column means it as it stands.
    if named_label not in (None, "accept"):
        return table
    if "answer" in campaign_columns:  # The user's own column, which a sheet of ours may show.
        return table
    if "answer" not in table or label == "answer" or "answer_original" in table:
        return table
    answers = table["answer"].map(folded)
    given = set(answers) - {""}
    if not given or not given <= PRODIGY_ANSWERS:
        return table
    table = table.rename(columns={"answer": "answer_original"})
    if label is None:
        return table
    n_left_out = ((answers != "accept") & (table[label] != "")).sum()
    if n_left_out:
        logger.warning(
            "%d of the labels are left out, since their answer is not accept. If this is no export "
            "of Prodigy, pass --label-column label.",
            n_left_out,
        )
    accepted = table[label].where(answers == "accept", "")
    return table.assign(**{f"{label}_original": table[label], label: accepted})


def _with_screening_decisions(table: pd.DataFrame) -> pd.DataFrame:
    """Add the column ``label``, if screening tools left their decisions in the notes."""
    notes = [name for name in table if folded(name) == "notes"]
    if not notes:
        return table
    decisions = table[notes[0]].map(decisions_in)
    differ = decisions.map(len) > 1
    if differ.any():
        logger.warning(
            "The notes of %d of the rows hold different decisions, first in row %d. They are open.",
            differ.sum(),
            differ.idxmax(),
        )
    labels = decisions.map(_agreed_label).astype(object)
    return table.assign(label=labels) if (labels != "").any() else table


def _agreed_label(decisions: set[str]) -> str:
    if len(decisions) != 1 or "Maybe" in decisions:
        return ""
    return next(iter(decisions))
