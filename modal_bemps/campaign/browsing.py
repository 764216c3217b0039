"""Reading a campaign for a screen: its outline, and lists of rows as one person may see them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from modal_bemps.campaign.search import with_words
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.status import Status, counts_in
from modal_bemps.campaign.store import Row as Row
from modal_bemps.campaign.store import RowLabel, Store, open_store, successor
from modal_bemps.campaign.store import StoredClass as StoredClass
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.kinds import LabelParser
from modal_bemps.labels.spans import spans_in
from modal_bemps.tables.cells import as_text

_QUOTES_AND_SPACE = ' "\u201c\u201d'


class Outline(NamedTuple):
    """What every screen needs. It is quick enough to read after each answer."""

    settings: Settings
    classes: list[StoredClass]
    parser: LabelParser
    status: Status
    """The counts alone."""


class ListedRow(NamedTuple):
    """A row in a list, with its label if it has one that the reader may see."""

    row: Row
    answer: RowLabel | None
    remark: str = ""
    suggestion: str | None = None


class Filters(NamedTuple):
    """Which rows to list. An empty value lets all through."""

    q: str = ""
    """The words to search for."""
    state: str = ""
    label: str = ""
    person: str = ""


def outline(folder: Path) -> Outline:
    """Return the settings, the classes and the counts."""
    with open_store(folder) as store:
        return Outline(store.settings(), store.stored_classes(), store.parser(), counts_in(store))


def version(folder: Path) -> str:
    """Return a word that changes with the labels, the rows, the classes and the settings."""
    with open_store(folder) as store:
        content = store.log_version(), store.settings(), store.classes_ever()
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def row_at(folder: Path, position: int) -> Row | None:
    """Return the row at a position, if there is one."""
    with open_store(folder) as store:
        if not 0 <= position < store.settings().n_rows:
            return None
        return store.rows_at([position])[0]


def class_and_successor(folder: Path, number: int) -> tuple[StoredClass, StoredClass] | None:
    """Return a class, and the one that it has been merged into or else itself again."""
    with open_store(folder) as store:
        classes = store.classes_ever()
    if number not in classes:
        return None
    return classes[number], successor(classes, number)


def n_checked(folder: Path) -> int:
    """Count the check rows that were drawn and answered."""
    with open_store(folder) as store:
        return len(store.answers([offer.position for offer in store.offers_for("check")]))


def people(folder: Path) -> list[str]:
    """Return the names of those who have answered."""
    with open_store(folder) as store:
        return list(store.person_counts())


def matching(folder: Path, reader: str, filters: Filters) -> list[ListedRow]:
    """Return the rows that fit the words and the filters."""
    with open_store(folder) as store:
        kind = store.settings().label_kind
        answers = _visible_answers(store, reader)
        rows: Iterable[Row]
        if filters.state in ("labelled", "skipped") or filters.label or filters.person:
            rows = (answer.row for answer in answers.values() if _fits(answer, filters, kind))
        elif filters.state == "open":
            rows = (row for row in store.all_rows() if row.position not in answers)
        else:
            rows = store.all_rows()
        if filters.q.strip(_QUOTES_AND_SPACE):
            rows = with_words(rows, filters.q)
        return [ListedRow(row, answers.get(row.position)) for row in rows]


def with_ids(folder: Path, reader: str, ids: list[str]) -> list[ListedRow]:
    """Return these rows, in this order."""
    with open_store(folder) as store:
        rows = {row.id: row for row in store.rows_with_ids(ids)}
        answers = _visible_answers(store, reader, [row.position for row in rows.values()])
    return [ListedRow(rows[id], answers.get(rows[id].position)) for id in ids]


def with_current_names(folder: Path, cell: str, shown: dict[str, int]) -> str:
    """Return spans with their classes as they are called now. ``shown`` numbers a page's names."""
    with open_store(folder) as store:
        classes = store.classes_ever()
    names = {name: successor(classes, at).name for name, at in shown.items() if at in classes}
    return as_text([(start, end, names.get(name, name)) for start, end, name in spans_in(cell)])


def disagreements(folder: Path, reader: str) -> list[ListedRow]:
    """Return the rows that people labelled differently, until somebody has decided."""
    with open_store(folder) as store:
        answers = _visible_answers(store, reader, store.disputed())
        states = dict(store.states(answers))
        kind = store.settings().label_kind
    listed = []
    for position, answer in answers.items():
        others = [other for other in states[position].labelled if other.label != answer.label]
        said = [(each.person, kind.describe(each.label or "", answer.row.text)) for each in others]
        remark = ", ".join(f"{person or 'Somebody'} said {label}" for person, label in said)
        listed.append(ListedRow(answer.row, answer, remark))
    return listed


def _visible_answers(
    store: Store, reader: str, positions: list[int] | None = None
) -> dict[int, RowLabel]:
    """Return the answers by position, except where the reader is to give a second one."""
    hidden = store.hidden_from(store.person(reader))
    answers = store.answered(positions)
    return {answer.row.position: answer for answer in answers if answer.row.position not in hidden}


def _fits(answer: RowLabel, filters: Filters, kind: LabelKind) -> bool:
    state = "labelled" if answer.label else "skipped"
    if filters.state not in ("", state) or filters.person not in ("", answer.person):
        return False
    return not filters.label or filters.label in kind.classes_in(answer.label or "")
