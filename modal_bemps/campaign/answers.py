"""Recording what people say about rows: a class, or a skip."""

from typing import NamedTuple

from modal_bemps.campaign.store import Row, Store


class Answer(NamedTuple):
    """A class for a row, or None to skip it."""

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


def record(store: Store, answers: list[Answer]) -> Report:
    """Store answers for distinct rows, keeping those that they replace."""
    earlier = store.answers([row.position for row, _label in answers])
    new, changed, replaced, n_skipped = {}, [], [], 0
    for (position, id, _text), label in answers:
        if position not in earlier:
            new[position] = label
            n_skipped += label is None
        elif earlier[position] != label:
            new[position] = label
            replaced.append(position)
            changed.append(Change(id, earlier[position], label))
    store.withdraw_answers(replaced)
    store.add_answers(sorted(new.items()))
    n_labelled = len(new) - len(changed) - n_skipped
    return Report(n_labelled, n_skipped, len(answers) - len(new), 0, changed)


def count_unknown(store: Store, answers: list[Answer]) -> int:
    """Count the answers that the campaign doesn't have and never had."""
    known = store.answers_ever_given([row.position for row, _label in answers])
    return sum((row.position, label) not in known for row, label in answers)
