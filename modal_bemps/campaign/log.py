"""The log of what people said about rows, and the one rule by which it gives a row's label.

Entries are only ever added. Labels, second answers, disagreements and counts all come from
``replay``, so they can't drift apart.
"""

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
    is_void: bool = False
    """Whether all its classes have been removed since."""


@dataclass
class RowState:
    """Where a row stands after its entries."""

    entries: Sequence[Entry] = ()
    answers: dict[str, Entry] = field(default_factory=dict)
    """Each person's own answer, in the order in which they first answered."""
    ruling: Entry | None = None
    """The latest decision, or correction of another's label. It counts in place of the answers."""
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
        if self.ruling and self.ruling.person not in self.answers:
            return self.answers | {self.ruling.person: self.ruling}
        return self.answers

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
    state, undone = RowState(entries), {entry.undoes for entry in entries}
    for entry in entries:
        if entry.number not in undone and entry.action not in ("undo", "replaced"):
            before = state.label
            _apply(entry, state)
            state.is_confirmed = entry.is_review or (state.is_confirmed and state.label == before)
    return state


def _apply(entry: Entry, state: RowState) -> None:
    current = state.current
    if entry.action == "confirmation" and not entry.is_void and entry.label == state.label:
        return
    is_first_answerer = current and not state.ruling and current.person == entry.person
    is_own_answer = entry.action in ("answer", "skip") or (
        entry.action == "correction" and is_first_answerer
    )
    if is_own_answer and entry.is_void:
        state.answers.pop(entry.person, None)
    elif is_own_answer:
        state.answers[entry.person] = entry
    elif entry.action == "clear" or entry.is_void:  # What a ruling overruled doesn't come back.
        state.answers, state.ruling = {}, None
    else:
        state.ruling = entry
