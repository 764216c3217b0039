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
        return self.ruling or next(iter(self.labelled or self.answers.values()), None)

    @property
    def label(self) -> str | None:
        """The row's label, if it has one."""
        return self.current.label if self.current else None

    @property
    def labelled(self) -> list[Entry]:
        """The answers that are not skips."""
        return [each for each in self.answers.values() if each.label is not None]

    @property
    def standing(self) -> dict[str, Entry]:
        """What each person says. A decision leaves its maker's own answer as it was."""
        said = dict(self.answers)
        if ruling := self.ruling:
            own = said.get(ruling.person)
            if ruling.action != "decision" or own not in self.labelled:
                said[ruling.person] = ruling
        return said | {name: each for name, each in self.confirmations.items() if name not in said}

    @property
    def dispute(self) -> Dispute | None:
        """Whether people's answers differ, and whether somebody has ruled since."""
        differs = len({each.label for each in self.labelled}) > 1
        if self.ruling is None:
            return "disputed" if differs else None
        later = (each for each in self.labelled if each.number > self.ruling.number)
        if any(each.label != self.ruling.label for each in later):
            return "disputed"
        return "decided" if differs else None

    @property
    def ever_said(self) -> list[Entry]:
        """The entries that gave a label or a skip, whether they still stand or not."""
        return [each for each in self.entries if each.action not in ("undo", "clear")]

    @property
    def version(self) -> int:
        """A number that changes with every entry."""
        return self.entries[-1].number if self.entries else 0


def replay(entries: Sequence[Entry]) -> RowState:
    """Return the state after one row's entries, oldest first. Undone ones count for nothing."""
    if len(entries) == 1 and entries[0].action == "answer" and entries[0].void_after is None:
        (only,) = entries  # As for nearly every row of a large file.
        return RowState(entries, {only.person: only}, is_confirmed=bool(only.is_review))
    state, undone = RowState(entries), {entry.undoes for entry in entries}
    for entry in entries:
        if entry.number not in undone and entry.action not in ("undo", "replaced"):
            _drop_removed_classes(state, entry.number)
            before = state.label
            _apply(entry, state)
            _forget_confirmations(state, before)
            state.is_confirmed |= bool(entry.is_review)
    _drop_removed_classes(state, math.inf)
    return state


def _apply(entry: Entry, state: RowState) -> None:
    current, own = state.current, state.answers.get(entry.person)
    corrects_own = entry.action == "correction" and own is not None and own is current
    if entry.action == "confirmation" and entry.label == state.label:
        state.confirmations[entry.person] = entry
    elif entry.action in ("answer", "skip") or corrects_own:
        if own and own.label is None:  # A skip holds no place ahead of others' labels.
            del state.answers[entry.person]
        state.answers[entry.person] = entry
    elif entry.action == "clear":
        state.answers, state.ruling = {}, None
    else:
        state.ruling = entry


def _drop_removed_classes(state: RowState, now: float) -> None:
    if not state.answers and not state.ruling:
        return
    before = state.label
    if state.ruling and state.ruling.is_void_at(now):  # What it overruled doesn't come back.
        state.answers, state.ruling = {}, None
    state.answers = {name: each for name, each in state.answers.items() if not each.is_void_at(now)}
    _forget_confirmations(state, before)


def _forget_confirmations(state: RowState, label_before: str | None) -> None:
    if state.label != label_before:
        state.confirmations, state.is_confirmed = {}, False
