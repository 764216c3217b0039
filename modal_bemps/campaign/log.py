"""The log of what people said about rows, and the one rule by which it gives a row's label.

Entries are only ever added. Labels, second answers, disagreements and counts all come from
``replay``, so they can't drift apart.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Action: TypeAlias = Literal[
    "answer", "skip", "correction", "decision", "confirmation", "clear", "undo", "replaced"
]
"""An answer or a skip is made without seeing the row's label, and the next three with it in view.

"replaced" is an answer that an older format kept only as history.
"""
Dispute: TypeAlias = Literal["disputed", "decided"]


class Entry(NamedTuple):
    """One thing that a person did to a row. People who give no name are ""."""

    position: int
    person: str
    action: Action
    label: str | None = None
    """In today's class names. None is a skip."""
    note: str | None = None
    is_review: bool = False
    source: str | None = None
    """The file that it came from."""
    undoes: int | None = None
    time: float | None = None
    number: int = 0
    void_after: int | None = None
    """If all its classes have been removed, the number of the log's last entry at that time."""

    def is_void_at(self, number: float) -> bool:
        """Tell whether its classes were gone when the entry with that number was made."""
        return self.void_after is not None and self.void_after < number


@dataclass
class RowState:
    """Where a row stands after its entries."""

    entries: Sequence[Entry] = ()
    answers: dict[str, Entry] = field(default_factory=dict)
    """Each person's own answer, in the order in which they first answered."""
    ruling: Entry | None = None
    """The latest decision, or correction of another's label. It counts in place of the answers."""
    confirmations: dict[str, Entry] = field(default_factory=dict)
    """By those who have seen today's label and kept it."""
    is_confirmed: bool = False
    """Whether somebody has looked at today's label again."""

    @property
    def current(self) -> Entry | None:
        """The entry that counts: the ruling, the first label, or a skip. None for an open row."""
        if self.ruling:
            return self.ruling
        for answer in self.answers.values():
            if answer.label is not None:
                return answer
        return next(iter(self.answers.values()), None)

    @property
    def label(self) -> str | None:
        """The row's label, if it has one."""
        current = self.current
        return current.label if current else None

    @property
    def labelled(self) -> list[Entry]:
        """The answers that are not skips."""
        return [answer for answer in self.answers.values() if answer.label is not None]

    @property
    def standing(self) -> dict[str, Entry]:
        """What each person says. A decision leaves its maker's own answer as it was."""
        standing = dict(self.answers)
        if self.ruling:
            own = standing.get(self.ruling.person)
            if self.ruling.action != "decision" or own not in self.labelled:
                standing[self.ruling.person] = self.ruling
        for person, confirmation in self.confirmations.items():
            standing.setdefault(person, confirmation)
        return standing

    @property
    def dispute(self) -> Dispute | None:
        """Whether people's answers differ, and whether somebody has ruled since."""
        labelled = self.labelled
        differ = len({answer.label for answer in labelled}) > 1
        if self.ruling is None:
            return "disputed" if differ else None
        for answer in labelled:
            if answer.number > self.ruling.number and answer.label != self.ruling.label:
                return "disputed"
        return "decided" if differ else None

    @property
    def ever_said(self) -> list[Entry]:
        """The entries that gave a label or a skip, whether they still stand or not."""
        return [entry for entry in self.entries if entry.action not in ("undo", "clear")]

    @property
    def version(self) -> int:
        """A number that changes with every entry."""
        return self.entries[-1].number if self.entries else 0

    def answer_to_replace(self, person: str, *, has_seen: bool) -> Entry | None:
        """Return the entry that counts, if the person has seen it, or else their own answer."""
        return self.current if has_seen else self.standing.get(person)


def replay(entries: Sequence[Entry]) -> RowState:
    """Return the state after one row's entries, oldest first. Undone ones count for nothing."""
    if len(entries) == 1 and entries[0].action == "answer" and entries[0].void_after is None:
        (only,) = entries  # As for nearly every row of a large file.
        return RowState(entries, {only.person: only}, is_confirmed=bool(only.is_review))
    state = RowState(entries)
    undone = {entry.undoes for entry in entries}
    for entry in entries:
        if entry.number in undone or entry.action in ("undo", "replaced"):
            continue
        _drop_removed_classes(state, entry.number)
        _apply(entry, state)
    _drop_removed_classes(state, math.inf)
    return state


def _apply(entry: Entry, state: RowState) -> None:
    label_before = state.label
    own = state.answers.get(entry.person)
    corrects_own = entry.action == "correction" and own is not None and own is state.current
    if entry.action == "confirmation" and entry.label == label_before:
        state.confirmations[entry.person] = entry
    elif entry.action in ("answer", "skip") or corrects_own:
        if own and own.label is None:  # A skip holds no place ahead of others' labels.
            del state.answers[entry.person]
        state.answers[entry.person] = entry
    elif entry.action == "clear":
        state.answers = {}
        state.ruling = None
    else:
        state.ruling = entry
    _forget_confirmations(state, label_before)
    if entry.is_review:
        state.is_confirmed = True


def _drop_removed_classes(state: RowState, number: float) -> None:
    """Take out the answers whose classes were gone when the entry with that number was made."""
    label_before = state.label
    if state.ruling and state.ruling.is_void_at(number):  # What it overruled doesn't come back.
        state.answers = {}
        state.ruling = None
    for person, answer in list(state.answers.items()):
        if answer.is_void_at(number):
            del state.answers[person]
    _forget_confirmations(state, label_before)


def _forget_confirmations(state: RowState, label_before: str | None) -> None:
    """Drop the confirmations if the label has changed."""
    if state.label != label_before:
        state.confirmations = {}
        state.is_confirmed = False
