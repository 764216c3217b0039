"""The columns that a campaign's model reads beside the text: weak labels and features."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import pandas as pd

from modal_bemps.campaign.rows import REMARKS, original_table, store_other_cells
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.sheets import RowFinder, normalised_text
from modal_bemps.campaign.store import Row, Store
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.guesses import GuessParser
from modal_bemps.rows.containers import Rows
from modal_bemps.tables.cells import Problems, folded
from modal_bemps.tables.columns import find_column, listed_columns
from modal_bemps.tables.reading import Source, name_of, path_of, read_table, without_guards

logger = logging.getLogger(__name__)

Names: TypeAlias = str | Sequence[str] | None
"""One column or several. None leaves the columns as they are, and "" or [] takes none."""


def listed_names(names: Names) -> list[str]:
    """Return the columns that an option names."""
    given = [names] if isinstance(names, str) else list(names or ())
    return [name for name in map(str, given) if name.strip()]


def check_reads_columns(
    kind: LabelKind, weak_labels: Names, features: Names, file: Source | None
) -> None:
    """Refuse columns beside the text, if the labels are spans."""
    if kind.has_offsets and (
        listed_names(weak_labels) or listed_names(features) or file is not None
    ):
        raise ValueError(
            "Spans take neither weak labels nor feature columns. To start from a model's guesses, "
            "name a token-classification model with --model, such as dslim/bert-base-NER."
        )


def set_columns(
    store: Store, weak_labels: Names, features: Names, file: Source | None, **reading: Any
) -> None:
    """Choose the weak-label and feature columns. Those of a second ``file`` are added."""
    check_reads_columns(store.settings().label_kind, weak_labels, features, file)
    if file is not None:
        named = _join(store, file, listed_names(weak_labels), reading)
        weak_labels = [*store.settings().weak_label_columns, *named]
    settings = store.settings()
    weak = settings.weak_label_columns
    if weak_labels is not None:
        weak = _own_columns(settings, weak_labels, "weak labels")
    feature_columns = settings.feature_columns
    if features is not None:
        feature_columns = _own_columns(settings, features, "a feature")
    for name in feature_columns:
        if name in weak or folded(name) in ("label", "labels"):
            raise ValueError(f"The column {name!r} holds labels or guesses, so it is no feature.")

    hidden = [name for name in weak if name not in settings.guess_columns]
    settings = replace(
        settings,
        weak_label_columns=weak,
        feature_columns=feature_columns,
        guess_columns=settings.guess_columns + hidden,
    )
    store.set_settings(settings)
    if weak_labels is not None and weak:
        _check_guesses(store, original_table(store, settings)[weak])


def model_rows(store: Store, rows: list[Row]) -> Rows:
    """Return stored rows as the model takes them: a list, or a DataFrame if it reads columns."""
    settings = store.settings()
    inputs = [settings.model_input(row.text) for row in rows]
    if not settings.engine.columns.beside_text:
        return inputs
    table = original_table(store, settings, [row.position for row in rows])
    return with_columns(inputs, table, settings, store.classes())


def contents(store: Store, rows: list[Row]) -> list[str]:
    """Return what only copies of a row share: its text, and its cells in any feature columns."""
    settings = store.settings()
    texts = [row.text for row in rows]
    if not settings.feature_columns:
        return texts
    table = original_table(store, settings, [row.position for row in rows])
    cells = table[settings.feature_columns].to_numpy().tolist()
    return [repr(content) for content in zip(texts, cells, strict=True)]


def with_columns(
    inputs: list[str], table: pd.DataFrame, settings: Settings, classes: list[str]
) -> Rows:
    """Return texts or images, with the model's other columns from their table if it reads any."""
    columns = settings.engine.columns
    if not columns.beside_text:
        return inputs
    parser = guess_parser(settings, classes)
    cells: dict[str, list[Any]] = {columns.text: inputs}
    for name in columns.features:
        cells[name] = table[find_column(table, name)].tolist()
    for name in columns.weak_labels:
        found = _guesses_in(table, name, settings)
        cells[name] = parser.parse_column(table[found]) if found else [None] * len(inputs)
    return pd.DataFrame(cells, dtype=object)


def _guesses_in(table: pd.DataFrame, name: str, settings: Settings) -> str | None:
    """Return a table's column for these weak labels: as in an export, or as in their own file."""
    spellings = [f"{name}_original", name]
    origins = [settings.joined_from.get(other, other) for other in settings.weak_label_columns]
    origin = settings.joined_from.get(name, name)
    if origins.count(origin) == 1 and origin not in settings.columns:
        spellings.append(origin)
    return next(filter(None, (find_column(table, each) for each in spellings)), None)


def notice_missing_guesses(table: pd.DataFrame, table_name: str, settings: Settings) -> None:
    """Point out rows to predict that lack a weak-label column, whose name may be mistyped."""
    for name in settings.weak_label_columns:
        if not _guesses_in(table, name, settings):
            logger.warning(
                "%s has no column %r, so those guesses count as blank.", table_name, name
            )


def guess_parser(settings: Settings, classes: list[str]) -> GuessParser:
    """Return what reads this campaign's weak labels, in today's class names."""
    return GuessParser(settings.label_kind, classes, settings.former_class_names)


def check_has_features(table: pd.DataFrame, table_name: str, settings: Settings) -> None:
    """Refuse further rows that lack a feature column. They may lack weak labels."""
    for name in settings.feature_columns:
        if not find_column(table, name):
            raise ValueError(
                f"{table_name} has no column {name!r}, which the model reads as a feature: its "
                f"header is {listed_columns(table)}. Rename or add the column."
            )


def notice_unmatched(store: Store, table: pd.DataFrame) -> None:
    """Say how many of these rows' weak labels count as blank."""
    settings = store.settings()
    parser = guess_parser(settings, store.classes())
    for name in settings.weak_label_columns:
        if name in table:
            parser.notice_unmatched(table[name])


def _own_columns(settings: Settings, names: Names, role: str) -> list[str]:
    """Return the campaign's spelling of columns that have no other role."""
    header = pd.DataFrame(columns=settings.columns)
    roles = {settings.id_column: "ids", settings.label_column: "people's labels"}
    roles.update((column, "texts") for column in [settings.text_column, *settings.joined_columns])
    found = []
    for name in listed_names(names):
        column = name if name in settings.columns else find_column(header, name)
        column = column or find_column(header, f"column {name}")  # In a file with no header.
        if column is None:
            raise ValueError(
                f"There is no column {name!r} to read as {role}. The campaign's file has "
                f"{listed_columns(header)}."
            )
        if column in roles:
            raise ValueError(f"The column {column!r} holds {roles[column]}, and not {role}.")
        found.append(column)
    return list(dict.fromkeys(found))


def _check_guesses(store: Store, guesses: pd.DataFrame) -> None:
    """Refuse a column with cells of which none is a guess, since it is surely the wrong one."""
    classes = store.classes()
    parser = guess_parser(store.settings(), classes)
    for name, cells in guesses.items():
        filled = cells[cells.str.strip() != ""]
        if len(filled) and not any(parser.parse_column(filled)):
            expected = f"one of the classes {classes!r:.200}" if classes else "a number"
            raise ValueError(
                f"No cell of the column {name!r} is {expected}. The first is "
                f"{filled.iloc[0]!r:.60}."
            )
    notice_unmatched(store, guesses)


def _join(store: Store, source: Source, names: list[str], reading: dict[str, Any]) -> list[str]:
    """Store another table's columns of weak labels by id, and return ``names`` as they are here.

    A name that the table lacks may be one of the campaign's own columns.
    """
    settings = store.settings()
    table_name = name_of(source)
    id_names = settings.id_column or "id", "id"
    table = read_table(source, columns=[*id_names, *names], keys=id_names, **reading)
    table = without_guards(table, source)
    if not reading.get("header", True):
        table = table.rename(columns={"column 1": "id"})
    id_column = find_column(table, id_names[0]) or find_column(table, "id")
    if id_column is None or table.empty:
        raise ValueError(
            f"{table_name} needs rows with the column {id_names[0]!r}, to be joined by: its header "
            f"is {listed_columns(table)}. An export has each row's id."
        )
    text_column = find_column(table, settings.text_column or "text")
    header = pd.DataFrame(columns=settings.columns)
    own = [name for name in names if find_column(header, name) and not find_column(table, name)]
    theirs = [name for name in names if name not in own]
    given = _guess_columns(table, table_name, theirs, {id_column, text_column})
    positions = _positions_of(store, table, table_name, id_column, text_column)
    table = table[given].set_axis(positions)[pd.notna(positions)]

    stored = original_table(store, settings)
    path = path_of(source)
    joined = {}
    for name, column in table.items():
        cells = column.reindex(stored.index, fill_value="")
        names_to_try = [str(name), f"{path.stem if path else 'joined'}_{name}"]
        new_name = _name_for(cells, names_to_try, stored, settings)
        known = stored.get(new_name, cells)
        stored[new_name] = known.where(known.str.strip() != "", cells)
        joined[new_name] = str(name)
    settings = replace(
        settings,
        columns=list(stored.columns),
        joined_from=settings.joined_from | joined,
        n_joins=settings.n_joins + 1,
        appended=list(
            dict.fromkeys([*settings.appended, *([str(path.resolve())] if path else [])])
        ),
    )
    store_other_cells(store, stored, settings)
    store.set_settings(settings)
    return [*own, *joined]


def _guess_columns(
    table: pd.DataFrame, table_name: str, names: list[str], taken: set[str | None]
) -> list[str]:
    """Return the named columns of a second table, or else its only one that can hold guesses."""
    free = [column for column in table.columns if column not in taken]
    if not names and len(free) == 1:
        return free
    found = [find_column(table, name) or find_column(table, f"column {name}") for name in names]
    if not found or not set(found) <= set(free):
        raise ValueError(
            f"Name the weak labels among the columns of {table_name} with --weak-label-column. It "
            f"has {listed_columns(table[free])}."
        )
    return list(dict.fromkeys(filter(None, found)))


def _positions_of(
    store: Store, table: pd.DataFrame, table_name: str, id_column: str, text_column: str | None
) -> pd.Index:
    """Return the position of the row that each line is about, or None for a line with no id."""
    ids = [id.strip() for id in table[id_column].tolist()]
    texts = table[text_column].tolist() if text_column else [""] * len(ids)
    finder = RowFinder(store, ids)
    problems = Problems(table_name)
    first: dict[int, int] = {}
    positions: list[int | None] = []
    n_other_texts = 0
    for number, id, text in zip(table.index, ids, texts, strict=True):
        try:
            row = finder.find(id, text) if id else None
        except ValueError as error:
            problems.add(number, str(error))
            continue
        positions.append(row.position if row else None)
        if row and first.setdefault(row.position, number) != number:
            problems.add(number, f"the id {id[:60]!r} is repeated from row {first[row.position]}.")
        if row and text and normalised_text(text) != normalised_text(row.text):
            n_other_texts += 1
    problems.raise_any()
    if n_other_texts > len(ids) / 2:
        raise ValueError(
            f"Most ids in {table_name} have another text than in the campaign, so they seem to be "
            "another file's ids."
        )
    return pd.Index(positions, dtype=object)


def _name_for(cells: pd.Series, names: list[str], stored: pd.DataFrame, settings: Settings) -> str:
    """Return the first name that is free, or a weak-label column's that these cells only fill."""
    reserved = {"id", "text", "label", *REMARKS, *settings.predicted_columns}
    for name in names:
        known = find_column(stored, name)
        if known is None and folded(name) not in reserved:
            return name
        if known in settings.guess_columns:
            old = stored[known].str.strip()
            new = cells.str.strip()
            if ((old == new) | (old == "") | (new == "")).all():
                return known
    raise ValueError(
        f"The campaign has other cells under the name {names[-1]!r} already. Rename the column or "
        "the file, and both will be kept."
    )
