"""Reading a campaign for a screen: its outline, and lists of rows as one person may see them."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from modal_bemps.campaign.search import with_words
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.status import Status, counts_in
from modal_bemps.campaign.store import Row as Row
from modal_bemps.campaign.store import RowLabel, Store, open_store, successor
from modal_bemps.campaign.store import StoredClass as StoredClass
from modal_bemps.labels.kinds import (
    LabelParser,
)


class Outline(NamedTuple):
    """What every screen needs. It is quick enough to read after each answer."""

    settings: Settings
    classes: list[StoredClass]
    finder: LabelParser
    status: Status
    """The counts alone."""


class ListedRow(NamedTuple):
    """A row in a list, with its label if it has one that the reader may see."""

    row: Row
    given: RowLabel | None
    remark: str = ""
    suggestion: str | None = None


class Filters(NamedTuple):
    """Which rows to list. An empty value lets all through."""

    q: str = ""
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
        return store.rows_at([position])[0] if 0 <= position < store.settings().n_rows else None


def fate_of(folder: Path, number: int) -> tuple[StoredClass, StoredClass] | None:
    """Return a class, and the one that it has been merged into or else itself again."""
    with open_store(folder) as store:
        classes = store.classes_ever()
    return (classes[number], successor(classes, number)) if number in classes else None


def people(folder: Path) -> list[str]:
    """Return the names of those who have answered."""
    with open_store(folder) as store:
        return list(store.person_counts())


def matching(folder: Path, reader: str, filters: Filters) -> list[ListedRow]:
    """Return the rows that fit the words and the filters."""
    words, state, label, person = filters
    with open_store(folder) as store:
        labels, finder = _visible_labels(store, reader), store.parser()

        def fits(row: Row) -> bool:
            given = labels.get(row.position)
            if given is None:
                return state in ("", "open") and not (label or person)
            has_class = not label or label in finder.classes_in(given.label or "")
            is_in_state = state in ("", "labelled" if given.label else "skipped")
            return is_in_state and has_class and person in ("", given.person)

        only_answered = state in ("labelled", "skipped") or label or person
        source = (each.row for each in labels.values()) if only_answered else store.all_rows()
        rows = filter(fits, source)
        found = with_words(rows, words) if words.strip(' "\u201c\u201d') else rows
        return [ListedRow(row, labels.get(row.position)) for row in found]


def with_ids(folder: Path, reader: str, ids: list[str]) -> list[ListedRow]:
    """Return these rows, in this order."""
    with open_store(folder) as store:
        rows = {row.id: row for row in store.rows_with_ids(ids)}
        labels = _visible_labels(store, reader, [row.position for row in rows.values()])
    return [ListedRow(rows[id], labels.get(rows[id].position)) for id in ids]


def disagreements(folder: Path, reader: str) -> list[ListedRow]:
    """Return the rows that people labelled differently, until somebody has decided."""
    with open_store(folder) as store:
        labels = _visible_labels(store, reader, store.disputed())
        states = dict(store.states(labels))
    lines = []
    for position, given in labels.items():
        others = (each for each in states[position].labelled if each.label != given.label)
        remark = ", ".join(f"{each.person or 'Somebody'} said {each.label}" for each in others)
        lines.append(ListedRow(given.row, given, remark))
    return lines


def _visible_labels(
    store: Store, reader: str, positions: list[int] | None = None
) -> dict[int, RowLabel]:
    hidden = store.hidden_from(store.person(reader))
    labels = store.answered(positions)
    return {each.row.position: each for each in labels if each.row.position not in hidden}
