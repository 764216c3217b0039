"""Recording what people say about rows: a label, or a skip."""

import time
from typing import NamedTuple

from modal_bemps.campaign.store import Row, Store
from modal_bemps.data.cells import as_text

MAX_NAME_LENGTH = 60

_UNDO_SECONDS = 600
"""How long a row whose answer was undone is kept from other people."""


class Answer(NamedTuple):
    """A label for a row, or None to skip it."""

    row: Row
    label: str | None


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


def checked_answer(store: Store, id: str | int, label: object) -> Answer:
    """Return the answer that gives this row a class, a list of classes or a number."""
    finder, cell = store.finder(), as_text(list(label) if isinstance(label, set) else label)
    if (found := finder.find(cell)) is None:
        raise ValueError(f"For id {id!r}, {finder.why_not(cell)}")
    return Answer(find_row(store, id), found)


def record(
    store: Store, answers: list[Answer], person: str = "", *, is_review: bool = False
) -> Report:
    """Store answers for distinct rows, keeping those that they replace.

    Where a row was given to this person and another has labelled it, theirs is a second answer.
    A review always replaces the label, and confirms it unless it is the row's first.
    """
    positions = [row.position for row, _label in answers]
    seconds = {} if is_review else store.second_turns(person)
    earlier = store.answers([position for position in positions if position not in seconds])
    earlier |= {position: label for position, (is_given, label) in seconds.items() if is_given}
    new, changed, replaced, n_skipped = {}, [], [], 0
    for (position, id, _text), label in answers:
        if position not in earlier:
            new[position] = label
            n_skipped += label is None
        elif earlier[position] != label:
            new[position] = label
            replaced.append(position)
            changed.append(Change(id, earlier[position], label))
    report = Report(
        len(new) - len(changed) - n_skipped, n_skipped, len(answers) - len(new), 0, changed
    )
    for position in seconds.keys() & new.keys():
        store.set_second_answer(position, person, new.pop(position))
    store.withdraw_answers([position for position in replaced if position in new])
    store.add_answers(sorted(new.items()), person)
    store.remove_claims(positions, person)
    if is_review:
        store.confirm(list(earlier))
    return report


def conflicts(store: Store, given: Answer, person: str) -> bool:
    """Tell whether the row has another label by now, which this person's answer would replace."""
    position = given.row.position
    if turn := store.second_turns(person).get(position):
        is_answered, label = turn
        return is_answered and label != given.label
    return (store.answers([position]).get(position) or given.label) != given.label


def undo(store: Store, given: Answer, report: Report, person: str, *, is_review: bool) -> bool:
    """Take back the one answer that gave this report. What it replaced comes back.

    Returns False, and changes nothing, if somebody has corrected the answer since.
    """
    if not report.unchanged and conflicts(store, given, person):
        return False
    row = given.row
    before = report.changed[0].before if report.changed else None
    if report.changed and (before is None or store.finder().find(before)):
        record(store, [Answer(row, before)], person, is_review=is_review)
    elif not report.unchanged:
        if not store.withdraw_second_answer(row.position, person):
            store.withdraw_answers([row.position])
        store.claim([row.position], person, time.time() + _UNDO_SECONDS)
    if is_review:
        store.confirm([row.position], False)
    return True


def count_unknown(store: Store, answers: list[Answer]) -> int:
    """Count the answers that the campaign doesn't have and never had."""
    known = store.answers_ever_given([row.position for row, _label in answers])
    return sum((row.position, label) not in known for row, label in answers)
