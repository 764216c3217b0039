"""Turning what a person says about rows into entries of the log."""

from typing import NamedTuple

from modal_bemps.campaign.log import Action, Entry, RowState
from modal_bemps.campaign.store import Row, Store
from modal_bemps.tables.cells import as_text

MAX_NAME_LENGTH = 60
MAX_NOTE_LENGTH = 2000


class Answer(NamedTuple):
    """A label for a row, or None to skip it."""

    row: Row
    state: RowState
    """Where the row stands before this answer."""
    label: str | None
    has_seen: bool = False
    """Whether the person had the row's label in view, and so means to correct it."""
    note: str | None = None
    """None keeps the note on the person's own earlier answer."""
    is_review: bool = False
    """Whether the same label again counts as a confirmation."""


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
    row = store.row(as_text(id).strip())
    passages = [] if row else store.passages_of(as_text(id).strip())
    if passages:
        raise ValueError(
            f"The id {id!r} is a long document's. Name one of its passages, {passages[0].id!r} to "
            f"{passages[-1].id!r}."
        )
    if row is None:
        raise ValueError(f"The id {id!r} is not in this campaign.")
    return row


def checked_label(store: Store, row: Row, label: object) -> str:
    """Return the campaign's spelling of a class, a list of classes or spans, or a number."""
    parser = store.parser()
    cell = as_text(list(label) if isinstance(label, set) else label)
    parsed = parser.parse(cell)
    if parsed is None:
        raise ValueError(f"For id {row.id!r}, {parser.why_not(cell)}")
    try:
        parser.kind.check_fits(parsed, row.text)
    except ValueError as error:
        raise ValueError(f"For id {row.id!r}, {error}") from None
    return parsed


def record(
    store: Store, answers: list[Answer], person: str, *, source: str | None = None
) -> Report:
    """Log answers for distinct rows, except those that say nothing new."""
    entries = []
    changed = []
    n_labelled = 0
    n_skipped = 0
    for answer in answers:
        before = answer.state.answer_to_replace(person, has_seen=answer.has_seen)
        entry = _entry_for(answer, before, person, source)
        if entry is None:
            continue
        entries.append(entry)
        if before is None and answer.label is None:
            n_skipped += 1
        elif before is None:
            n_labelled += 1
        elif before.label != answer.label:
            changed.append(Change(answer.row.id, before.label, answer.label))
    store.append(entries)
    store.remove_claims([answer.row.position for answer in answers], person)
    n_unchanged = len(answers) - n_labelled - n_skipped - len(changed)
    return Report(n_labelled, n_skipped, n_unchanged, blank=0, changed=changed)


def _entry_for(
    answer: Answer, before: Entry | None, person: str, source: str | None
) -> Entry | None:
    """Return the entry for an answer that replaces ``before``, or None if it says nothing new."""
    row, state, label, has_seen, note, is_review = answer
    own = before if before and before.person == person else None
    own_note = own.note if own else None
    if note is None:
        note = own_note
    note = note or None

    is_same_label = before is not None and before.label == label
    overrules = has_seen and (state.label is not None or state.ruling is not None)
    if is_same_label and note == own_note and not (is_review and overrules):
        return None

    edits_own_note = own is not None and note != own_note
    action: Action
    if not overrules:
        action = "skip" if label is None else "answer"
    elif state.dispute == "disputed":
        action = "decision"
    elif is_same_label and not edits_own_note:
        action = "confirmation"
    else:
        action = "correction"
    reviews_a_label = is_review and state.label is not None
    return Entry(row.position, person, action, label, note, reviews_a_label, source)
