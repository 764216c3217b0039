"""Turning what a person says about rows into entries of the log."""

from typing import NamedTuple

from modal_bemps.campaign.log import Action, Entry, RowState
from modal_bemps.campaign.store import Row, Store
from modal_bemps.tables.cells import as_text

MAX_NAME_LENGTH, MAX_NOTE_LENGTH = 60, 2000


class Answer(NamedTuple):
    """A label for a row, or None to skip it."""

    row: Row
    label: str | None
    has_seen: bool = False
    """Whether the person had the row's label in view, and so means to correct it."""
    note: str | None = None
    """None keeps the note on the person's own earlier answer."""


class Change(NamedTuple):
    """An answer that replaced another. None stands for a skip."""

    id: str
    before: str | None
    after: str | None


class Report(NamedTuple):
    """What a set of answers did: how many rows were newly labelled, newly skipped, and so on."""

    labelled: int
    skipped: int
    unchanged: int
    blank: int
    changed: list[Change]


def checked_name(name: str | None) -> str:
    """Return a person's name as it is stored, or "" for none."""
    stored = " ".join(as_text(name).split())
    if name is not None and not 0 < len(stored) <= MAX_NAME_LENGTH:
        raise ValueError(f"A name needs 1 to {MAX_NAME_LENGTH} characters, got {name!r:.80}.")
    return stored


def find_row(store: Store, id: str | int) -> Row:
    """Return the row that has this id."""
    if row := store.row(as_text(id).strip()):
        return row
    raise ValueError(f"The id {id!r} is not in this campaign.")


def checked_label(store: Store, row: Row, label: object) -> str:
    """Return the campaign's spelling of a class, a list of classes or a number."""
    finder, cell = store.parser(), as_text(list(label) if isinstance(label, set) else label)
    if (found := finder.parse(cell)) is None:
        raise ValueError(f"For id {row.id!r}, {finder.why_not(cell)}")
    return found


def record(
    store: Store,
    answers: list[Answer],
    person: str,
    *,
    is_review: bool = False,
    source: str | None = None,
) -> Report:
    """Log answers for distinct rows, except those that say nothing new."""
    positions = [answer.row.position for answer in answers]
    states, entries, changed, n_new, n_skipped = dict(store.states(positions)), [], [], 0, 0
    untouched = RowState()
    for row, label, has_seen, note in answers:
        state = states.get(row.position, untouched)
        own = state.standing.get(person)
        before = state.current if has_seen else own
        own_note = before.note if before and before.person == person else None
        note = own_note if note is None else note or None
        is_same = before is not None and before.label == label
        overrules = has_seen and (state.label is not None or state.ruling is not None)
        if is_same and note == own_note and not (is_review and overrules):
            continue
        action: Action = "skip" if label is None else "answer"
        if overrules and state.dispute == "disputed":
            action = "decision"
        elif overrules:
            is_own_note = before is not None and before.person == person and note != own_note
            action = "confirmation" if is_same and not is_own_note else "correction"
        is_second_look = is_review and state.label is not None
        entries.append(Entry(row.position, person, action, label, note, is_second_look, source))
        if before is None:
            n_new, n_skipped = n_new + 1, n_skipped + (label is None)
        elif before.label != label:
            changed.append(Change(row.id, before.label, label))
    store.append(entries)
    store.remove_claims(positions, person)
    return Report(n_new - n_skipped, n_skipped, len(answers) - n_new - len(changed), 0, changed)
