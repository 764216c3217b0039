"""The user's table going into a campaign, and coming out again with its labels."""

import json
import logging
import re
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import pandas as pd

from modal_bemps.campaign.passages import NewRows, check_offsets, documents, new_rows
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.span_files import OPEN, PARTIAL
from modal_bemps.campaign.store import Store
from modal_bemps.labels.base import EmptyLists, LabelKind
from modal_bemps.labels.cells import notice_unlikely_classes
from modal_bemps.labels.kinds import LabelParser, label_cells, listed_classes
from modal_bemps.labels.spans import UNLABELLED, SpanLabel, shifted
from modal_bemps.tables.cells import Problems, as_number, folded
from modal_bemps.tables.columns import Columns, find_column, texts_in

logger = logging.getLogger(__name__)

PERSON = "labelled_by"
REMARKS = (PERSON, "label_note", "label_status")
"""The columns that an export has beside the label, where any row needs them."""
FINAL_COLUMNS = ("final_label", "final_label_source")
ANSWER_COLUMNS = ("id", "person", "label", "note", "time")

_ID, _TEXT, _LABEL, _PERSON, _NOTE, _DISPUTE = range(6)
_LIKE_LABEL = re.compile(
    r"(.*[ _-])?(labels?|class(es)?|categor(y|ies)|targets?|annotations?|accept|included)"
)


def checked_rows(
    table: pd.DataFrame,
    columns: Columns,
    classes: list[str] | None,
    kind: LabelKind,
    table_name: str,
    empty_lists: EmptyLists,
) -> tuple[NewRows, list[str]]:
    """Return the rows to store, and the classes."""
    problems = Problems(table_name)
    ids = checked_ids(table, columns.id, problems)
    if not classes and not kind.is_numeric:
        classes = listed_classes(table, columns.label) or classes
    cells = pd.Series(dtype=object)
    if columns.label:
        cells = label_cells(table, columns.label, kind, classes, problems, empty_lists)
    names = kind.classes_among(cells) if classes is None else classes
    found = LabelParser(kind, names).parse_column(cells, problems)
    found = found or [""] * len(table)
    labels = list(filter(None, found))
    texts = texts_in(table, columns)
    check_offsets(kind, zip(table.index, texts, found, strict=True), problems)
    problems.raise_any()
    if len(names) < kind.min_classes:
        needed = "1 class" if kind.min_classes == 1 else f"{kind.min_classes} classes"
        other_fix = "" if labels else ", or the column of labels with --label-column"
        raise ValueError(
            f"A campaign needs at least {needed}, and has {names}. "
            f"Name them with --classes{other_fix}."
        )
    if classes is None:
        n_labels = sum(len(kind.classes_in(label)) for label in labels)
        notice_unlikely_classes(names, n_labels)
    _notice_empty_texts(table, texts)
    _notice_duplicates(table, texts)
    return new_rows(kind, ids, texts, found), names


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
                cause = f"the id {id[:60]!r} is repeated from row {first[id]}."
                problems.add(row, f'{cause} To number the rows instead, pass --id-column "".')
    return ids


def notice_unread_labels(table: pd.DataFrame, columns: Columns, named: list[str]) -> None:
    """Point out a column such as "labels" that has no role, in a table with no labels.

    ``named`` are the weak-label and feature columns.
    """
    if columns.label and any(map(str.strip, table[columns.label].tolist())):
        return
    taken = {*columns, *(find_column(table, name) for name in named)}
    for name in (name for name in table.columns if name not in taken):
        if _LIKE_LABEL.fullmatch(folded(name)) and any(map(str.strip, table[name].tolist())):
            logger.warning(
                "The column %r is not read as labels. If it should be, pass --label-column, or for "
                "a model's guesses --weak-label-column.",
                name,
            )
            return


def _notice_empty_texts(table: pd.DataFrame, texts: list[str]) -> None:
    """Point out rows with no text, which are often a total or a note below the table."""
    empty = [at for at, text in enumerate(texts) if not text.strip()]
    if empty:
        logger.warning(
            "The text is empty in %d of the rows, first in row %s. They are kept.",
            len(empty),
            table.index[empty[0]],
        )


def dois_in(table: pd.DataFrame) -> list[str]:
    """Return each row's DOI in one spelling, or "" for none."""
    column = find_column(table, "doi")
    if column is None:
        return [""] * len(table)
    found = (re.search(r"10\.\S+", cell.lower()) for cell in table[column].tolist())
    return [doi[0] if doi else "" for doi in found]


def _notice_duplicates(table: pd.DataFrame, texts: list[str]) -> None:
    keys = pd.DataFrame({"text": texts, "doi": dois_in(table)}, table.index, dtype=object)
    is_repeat = pd.concat([keys[name].duplicated() & (keys[name] != "") for name in keys], axis=1)
    repeats = keys.index[is_repeat.any(axis=1)]
    if repeats.size:
        what = "text or the DOI" if keys["doi"].any() else "text"
        notice = "%d of the rows repeat the %s of an earlier one, first row %s. They are kept."
        logger.warning(notice, len(repeats), what, repeats[0])


def store_rows(
    store: Store,
    table: pd.DataFrame,
    new: NewRows,
    settings: Settings,
    start: int = 0,
) -> None:
    """Store every cell of the table and its labels, at the positions from ``start`` on."""
    positions = range(start, start + len(new.ids))
    numbers = map(_number_if_different, new.ids)
    cells = _other_cells(table, settings)
    later = {at for at, passage in new.passages.items() if passage.number > 1}
    others = ("[]" if at in later else next(cells) for at in range(len(positions)))
    store.add_rows(zip(positions, new.ids, numbers, new.texts, others, strict=True), len(positions))
    store.add_passages({start + at: passage for at, passage in new.passages.items()})
    store.add_first_labels((at, label) for at, label in enumerate(new.labels, start) if label)


def store_other_cells(store: Store, table: pd.DataFrame, settings: Settings) -> None:
    """Store the campaign's whole table again, after it has gained columns or cells."""
    store.set_other_cells(_other_cells(table, settings), len(table))


def _other_cells(table: pd.DataFrame, settings: Settings) -> Iterator[str]:
    """Return each row's cells other than its id and its text, as a JSON list."""
    columns = [table[name].tolist() for name in settings.other_columns]
    encode = json.JSONEncoder(ensure_ascii=False).encode
    cells = zip(*(map(encode, column) for column in columns), strict=True)
    return (f"[{','.join(row)}]" for row in cells) if columns else repeat("[]", len(table))


def _number_if_different(id: str) -> str | None:
    """Return what a spreadsheet makes of an id, if it changes it."""
    number = as_number(id)
    return None if number == id else number


def original_table(
    store: Store, settings: Settings, positions: list[int] | None = None
) -> pd.DataFrame:
    """Return the table as it was stored, or only its rows at ``positions``."""
    positions_of = _column_positions(settings)
    stored = _stored(store, settings, positions)[[positions_of[name] for name in settings.columns]]
    return stored.set_axis(settings.columns, axis="columns")


def labelled_table(
    store: Store, settings: Settings, added: list[str], positions: list[int] | None = None
) -> tuple[pd.DataFrame, list[str]]:
    """Return the table with ids and labels, and its texts. The names ``added`` are left free.

    A document that is in passages is whole at the position of its first.
    """
    stored = _stored(store, settings, positions)
    partial = _join_passages(store, stored)
    added = [*added, *partial]
    positions_of = _column_positions(settings)
    columns = {} if settings.id_column else {"id": _ID}
    every_remark = zip(REMARKS, (_PERSON, _NOTE, _DISPUTE), store.remarks_in_use(), strict=True)
    remarks = {name: at for name, at, is_used in every_remark if is_used}
    for name, new_name in exported_names(settings, [*added, *remarks]).items():
        columns[new_name] = _LABEL if new_name == "label" else positions_of[name]
    columns.setdefault("label", _LABEL)
    columns |= remarks
    table = stored[list(columns.values())].set_axis(list(columns), axis="columns")
    return table.assign(**partial), stored[_TEXT].tolist()


def _join_passages(store: Store, stored: pd.DataFrame) -> dict[str, pd.Series]:
    """Put documents in the place of their first passages. Return the columns for partial labels."""
    by_first_id = {each.passages[0].id: each for each in documents(store).values()}
    if not by_first_id:
        return {}
    answers = {answer.row.position: answer for answer in store.answered()}
    found: list[Any] = [None] * len(stored)
    ranges: list[Any] = [None] * len(stored)
    for at in stored.index[stored[_ID].isin(by_first_id)]:
        document = by_first_id[stored.at[at, _ID]]
        own = [answers.get(row.position) for row in document.passages]
        labels = [answer.label if answer else None for answer in own]
        spans = document.spans(labels)
        if any(labels) and not all(labels):
            found[at] = [span for span in spans if span[2] != UNLABELLED]
            ranges[at] = [span[:2] for span in spans if span[2] == UNLABELLED]
        given = list(filter(None, own))
        stored.loc[at, [_ID, _TEXT, _LABEL, _PERSON, _NOTE, _DISPUTE]] = [
            document.id,
            document.row.text,
            SpanLabel().format(spans) if all(labels) else None,
            "; ".join(dict.fromkeys(answer.person for answer in given if answer.person)) or None,
            "\n".join(answer.note for answer in given if answer.note) or None,
            max((answer.dispute for answer in given if answer.dispute), default=None),
        ]
    if not any(ranges):
        return {}
    logger.warning(
        "%d of the documents are only partly labelled. Their label is empty, and what they have so "
        "far is in the columns %s and %s. CoNLL has their labelled passages.",
        sum(map(bool, ranges)),
        PARTIAL,
        OPEN,
    )
    return {PARTIAL: pd.Series(found, dtype=object), OPEN: pd.Series(ranges, dtype=object)}


def answers_table(store: Store, *, history: bool) -> pd.DataFrame:
    """Return what each person says of each row, or with ``history`` every entry of the log."""
    states = dict(store.states())
    cells = []
    for row in store.rows_at(states):
        state = states[row.position]
        standing = [*state.standing.values(), state.current]
        for entry in state.entries if history else state.standing.values():
            said = row.id, entry.person or None, entry.label, entry.note, entry.time
            cells.append((*said, entry.action, entry in standing))
    table = pd.DataFrame(cells, columns=[*ANSWER_COLUMNS, "action", "stands"], dtype=object)
    times = pd.to_datetime(table["time"].astype(float).round(), unit="s", utc=True)
    table = table.assign(time=times, stands=table["stands"].astype(bool))
    table["label"] = store.settings().label_kind.exported(table["label"])
    return _by_document(store, table if history else table[list(ANSWER_COLUMNS)])


def _by_document(store: Store, answers: pd.DataFrame) -> pd.DataFrame:
    """Give answers to passages their document's id and offsets, and say which passage each is."""
    places = {
        row.id: (document.id, offsets)
        for document in documents(store).values()
        for row, offsets in zip(document.passages, document.offsets, strict=True)
    }
    if not places:
        return answers
    cells = []
    for id, spans in zip(answers["id"], answers["label"], strict=True):
        document, offsets = places.get(id, (id, None))
        if offsets and spans:
            spans = shifted(spans, offsets[0])
        cells.append((document, spans, offsets and list(offsets)))
    return answers.assign(**pd.DataFrame(cells, columns=["id", "label", "passage"], dtype=object))


def answers_for_file(answers: pd.DataFrame) -> pd.DataFrame:
    """Return the answers with their times and truth values as text, which every format takes."""
    times = answers["time"].dt.strftime("%Y-%m-%dT%H:%M:%SZ").astype(object)
    answers = answers.assign(time=times.where(times.notna(), None))
    return answers.astype({"stands": str}) if "stands" in answers else answers


def exported_names(settings: Settings, added: list[str]) -> dict[str, str]:
    """Return the name that each original column has in an export."""
    taken = {"label", *added, *([] if settings.id_column else ["id"])}
    names = {}
    for name in settings.columns:
        new_name = name
        while folded(new_name) in taken or (new_name != name and new_name in settings.columns):
            new_name += "_original"
        is_label = name == settings.label_column and folded(name) == "label"
        names[name] = "label" if is_label else new_name
    return names


def _column_positions(settings: Settings) -> dict[str | None, int]:
    positions_of = {settings.id_column: _ID, settings.text_column: _TEXT}
    return positions_of | {name: at for at, name in enumerate(settings.other_columns, _DISPUTE + 1)}


def _stored(store: Store, settings: Settings, positions: list[int] | None) -> pd.DataFrame:
    """Return what ``Store.cells`` gives. Rows lack the columns that later ones brought."""
    rows = store.cells(positions, settings.n_rows)
    width = _DISPUTE + 1 + len(settings.other_columns)
    if settings.appended or settings.n_rows > settings.n_first_rows:
        rows = [row + ("",) * (width - len(row)) for row in rows]
    return pd.DataFrame(rows, columns=range(width), dtype=object)
