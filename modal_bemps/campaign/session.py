"""One person at work on a campaign. The page, the terminal, sheets and Python all go through it."""

import logging
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from modal_bemps.campaign import batches, rounds
from modal_bemps.campaign.answers import (
    MAX_NOTE_LENGTH,
    Answer,
    Report,
    checked_label,
    checked_name,
    find_row,
    record,
)
from modal_bemps.campaign.batches import Task
from modal_bemps.campaign.checks import CheckSample
from modal_bemps.campaign.log import Entry, RowState
from modal_bemps.campaign.outputs import remember_added
from modal_bemps.campaign.sheets import Sheet, answers_in, new_answers, notice_unread
from modal_bemps.campaign.store import Row, Store, open_store

logger = logging.getLogger(__name__)

_UNDO_SECONDS = 600
"""How long a row whose answer was undone is kept from other people."""
_SKIP = object()


class OutOfDateError(ValueError):
    """The row has changed since the person saw it, so their answer was not stored."""


class Sight(NamedTuple):
    """What a person had before them as they answered."""

    version: int
    """Of the row's state."""
    shows_label: bool


class RowView(NamedTuple):
    """A row as this person may see it."""

    task: Task
    state: RowState
    """Empty, unless the person is reviewing the row."""
    sight: Sight
    person: str


class Step(NamedTuple):
    """An answer of this session, in today's class names."""

    row: Row
    entry: Entry
    is_second: bool
    """Whether it stands beside another person's label."""


class Session:
    """Every call is one transaction. The object holds only what this person can undo."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder, self._name = folder, checked_name(name)
        self._undoable: list[tuple[int, int]] = []  # Each entry's row and number, oldest first.
        self.undone: Step | None = None
        """The answer that was just taken back, until the next one is given."""

    def take(self, seconds: float) -> list[Row]:
        """Return the rows that this person holds, or else claim pending ones for so long."""
        with open_store(self.folder, writes=True) as store:
            return batches.hand_out(store, store.add_person(self._name), seconds)

    def take_batch(self, seconds: float, device: str) -> list[Row]:
        """Take rows, after a round of the model if none is pending. With none, all is done."""
        while True:
            with open_store(self.folder, writes=True) as store:
                person = store.add_person(self._name)
                rows = batches.hand_out(store, person, seconds)
                if rows or not batches.has_rows_to_offer(store):
                    return rows
            rounds.offer_batch(self.folder, device, person)

    def take_one(self, seconds: float) -> Row | None:
        """Take a row at once: a random one, if the model has none ready."""
        with open_store(self.folder) as store:
            held = batches.held_by(store, store.person(self._name))
        if held:
            return held[0]
        with open_store(self.folder, writes=True) as store:
            person = store.add_person(self._name)
            if not batches.hand_out(store, person, seconds, size=1):
                rounds.offer_at_random(store)
            return next(iter(batches.hand_out(store, person, seconds, size=1)), None)

    def take_checks(self, seconds: float, most: float = math.inf) -> list[Row]:
        """Take check rows alone, as many as it takes to judge the model. With none, it can be."""
        with open_store(self.folder, writes=True) as store:
            person, size = store.add_person(self._name), int(min(most, CheckSample(store).n_needed))
            n_pending = len(batches.hand_out_checks(store, person, seconds, size))
            rounds.offer_at_random(store, size - n_pending, as_checks=True)
            return batches.hand_out_checks(store, person, seconds, size)

    def release(self, within: float = math.inf) -> int:
        """Free the rows that this person holds for no more than so many seconds, and count them."""
        with open_store(self.folder, writes=True) as store:
            person, now = store.person(self._name), time.time()
            n_held = len(batches.held_by(store, person))
            store.end_claims(person, now + within)
            return n_held - len(batches.held_by(store, person))

    def sheet(self, rows: list[Row], show: Iterable[str], *, suggest: bool) -> pd.DataFrame:
        """Return the rows as a sheet to fill in."""
        with open_store(self.folder) as store:
            return batches.as_sheet(store, batches.tasks_for(store, rows, show), suggest=suggest)

    def view(self, id: str, show: Iterable[str] | None, *, may_review: bool) -> RowView:
        """Return a row to answer. Somebody who is to give a second answer never sees the first."""
        with open_store(self.folder) as store:
            row, person = find_row(store, id), store.person(self._name)
            state, (task,) = store.state(row.position), batches.tasks_for(store, [row], show)
            shows_label = may_review and state.current is not None
            shows_label = shows_label and row.position not in store.hidden_from(person)
        sight = Sight(state.version, shows_label)
        if shows_label:  # The offer's suggestion came from a model that is long gone.
            return RowView(task._replace(suggestion=None), state, sight, person)
        return RowView(task, RowState(), sight, person)

    def answer(
        self, id: str | int, label: Any, note: str | None = None, sight: Sight | None = None
    ) -> Report:
        """Label a row. With the ``sight`` of a view, raise ``OutOfDateError`` if that is stale."""
        if note and len(note) > MAX_NOTE_LENGTH:
            raise ValueError(f"A note can have {MAX_NOTE_LENGTH:,} characters.")
        with open_store(self.folder, writes=True) as store:
            row, person = find_row(store, id), store.add_person(self._name)
            state = store.state(row.position)
            label = None if label is _SKIP else checked_label(store, row, label)
            if sight and sight.shows_label and label is None and state.label is not None:
                if note and note != (state.current and state.current.note):
                    raise ValueError(
                        "A note is saved with an answer. Choose a label, or delete it."
                    )
                return Report(0, 0, 1, 0, [])  # Skipping a label under review means: move on.
            has_seen = _has_seen(store, row, state, person, sight)
            if sight and sight.version != state.version:
                if _repeats(state, person, label):
                    return Report(0, 0, 1, 0, [])
                if sight.shows_label or not _is_still_wanted(store, row, state, person):
                    raise OutOfDateError(
                        f"Id {row.id} was answered meanwhile, so nothing was saved."
                    )
            is_review = has_seen and (sight is not None or state.dispute == "disputed")
            report = record(
                store, [Answer(row, label, has_seen, note)], person, is_review=is_review
            )
            number = store.state(row.position).version
        self.undone = None
        if number != state.version:
            self._undoable.append((row.position, number))
        return report

    def skip(self, id: str | int, note: str | None = None, sight: Sight | None = None) -> Report:
        """Pass over a row for good."""
        return self.answer(id, _SKIP, note, sight)

    def add(self, sheet: Sheet) -> Report:
        """Take all of a sheet's labels, or none."""
        with open_store(self.folder, writes=True) as store:
            person = store.add_person(self._name)
            given, edited = answers_in(store, sheet)
            answers, outdated = new_answers(store, sheet, given, person)
            report = record(store, answers, person, source=sheet.path)
            notice_unread(store, sheet, edited)
            remember_added(store, sheet, took_all_labels=not outdated)
        if outdated:
            logger.warning(
                "%d of the labels in %s were given before and don't count now, first that of id "
                "%s. Those rows stay as they are now. To change one, use label --id.",
                len(outdated),
                sheet.name,
                outdated[0].id,
            )
        n_blank = len(sheet.numbers) - len(given)
        return report._replace(unchanged=report.unchanged + len(outdated), blank=n_blank)

    def clear(self, id: str | int) -> None:
        """Leave a row open again."""
        with open_store(self.folder, writes=True) as store:
            position = find_row(store, id).position
            if store.state(position).current:
                store.append([Entry(position, store.add_person(self._name), "clear")])

    def last_step(self) -> Step | None:
        """Return what ``undo`` would take back."""
        if not self._undoable:
            return None
        with open_store(self.folder) as store:
            return _step(store, *self._undoable[-1])

    def undo(self, number: int | None = None) -> Step | None:
        """Take back the latest answer, if it is the entry with that ``number``, and return it."""
        with open_store(self.folder, writes=True) as store:
            if not self._undoable or number not in (None, self._undoable[-1][1]):
                return None
            position, latest = self._undoable[-1]
            step = _step(store, position, latest)
            if any(each.undoes == latest for each in store.state(position).entries):
                return None  # The same request, from another thread.
            person = step.entry.person
            store.append([Entry(position, person, "undo", undoes=latest)])
            is_own_answer = step.entry.action in ("answer", "skip")
            if is_own_answer and person not in store.state(position).standing:
                store.claim([position], person, time.time() + _UNDO_SECONDS)
        self._undoable.remove((position, latest))
        self.undone = step
        return step


def _has_seen(store: Store, row: Row, state: RowState, person: str, sight: Sight | None) -> bool:
    """A call with no view corrects the label, unless it gives or changes the person's answer."""
    if sight:
        return sight.shows_label
    has_answered = state.answers.get(person) in state.labelled
    if has_answered:
        return state.ruling is not None
    return not (state.label and row.position in store.hidden_from(person))


def _repeats(state: RowState, person: str, label: str | None) -> bool:
    """Tell whether the row's latest entry is this very answer, as when a request is sent twice."""
    return any(
        each.number == state.version and (each.person, each.label) == (person, label)
        for each in state.ever_said
    )


def _is_still_wanted(store: Store, row: Row, state: RowState, person: str) -> bool:
    """A row that was given to this person takes their answer, beside any that came meanwhile."""
    if person in state.standing:
        return False
    return state.label is None or row.position in store.given_to(person)


def _step(store: Store, position: int, number: int) -> Step:
    (row,), state = store.rows_at([position]), store.state(position)
    entry = next(each for each in state.entries if each.number == number)
    return Step(row, entry, entry in state.labelled and entry is not state.current)
