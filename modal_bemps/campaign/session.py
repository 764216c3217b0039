"""One person at work on a campaign: the rows that they get, what they see, and their answers.

The page, the terminal, sheets and Python all go through ``Session``.
"""

import logging
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from modal_bemps.campaign import rounds
from modal_bemps.campaign.answers import (
    MAX_NOTE_LENGTH,
    Answer,
    Report,
    checked_label,
    checked_name,
    find_row,
    record,
)
from modal_bemps.campaign.audit import audit_of
from modal_bemps.campaign.checks import CheckSample
from modal_bemps.campaign.log import Entry, RowState
from modal_bemps.campaign.new_classes import earlier_labels
from modal_bemps.campaign.outputs import remember_added
from modal_bemps.campaign.rows import exported_names, original_table
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.sheets import SUGGESTION, Sheet, answers_in, new_answers, notice_unread
from modal_bemps.campaign.store import Passage, Row, Store, open_store
from modal_bemps.tables.cells import folded

logger = logging.getLogger(__name__)

HOUR = 3600.0
WEEK = 7 * 24 * HOUR

_UNDO_SECONDS = 600
"""How long a row whose answer was undone is kept from other people."""
_UNSUGGESTED_EVERY = 8
"""One in so many other rows has no suggestion either, so that its absence marks no check row."""
_SKIP = object()


class OutOfDateError(ValueError):
    """The row has changed since the person saw it, so their answer was not stored."""


class Task(NamedTuple):
    """A row to label, with the other columns that are shown and the model's suggestion."""

    row: Row
    others: dict[str, str]
    suggestion: str | None
    passage: Passage | None = None
    """Which part of a long document the row is, if it is one."""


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


class UndoEntry(NamedTuple):
    """An answer that this session can take back, in today's class names."""

    row: Row
    entry: Entry
    is_second: bool
    """Whether it stands beside another person's label."""


class Session:
    """Every call is one transaction. The object holds only what this person can undo."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder = folder
        self._name = checked_name(name)
        self._undoable: list[tuple[Row, int]] = []  # Each entry's row and number, oldest first.
        self.undone: UndoEntry | None = None
        """The answer that was just taken back, until the next one is given."""

    # Getting rows

    def take(self, seconds: float) -> list[Row]:
        """Return the rows that this person holds, or else claim pending ones for so long."""
        with open_store(self.folder, writes=True) as store:
            return _hand_out(store, store.add_person(self._name), seconds)

    def take_batch(self, seconds: float, device: str) -> list[Row]:
        """Take rows, after a round of the model if none is pending. With none, all is done."""
        while True:
            with open_store(self.folder, writes=True) as store:
                person = store.add_person(self._name)
                rows = _hand_out(store, person, seconds)
                if rows or not _has_rows_to_offer(store):
                    return rows
                audit = audit_of(store)
                if audit and not audit.needs_model:
                    rounds.offer_at_once(store, store.settings().batch_size)
                    return _hand_out(store, person, seconds)
            rounds.offer_batch(self.folder, device, person)

    def take_one(self, seconds: float) -> Row | None:
        """Take a row at once: the audit's next, or a random one, if the model has none ready."""
        with open_store(self.folder) as store:
            rows = _held_by(store, store.person(self._name))
        if rows:
            return rows[0]
        with open_store(self.folder, writes=True) as store:
            person = store.add_person(self._name)
            rows = _hand_out(store, person, seconds, size=1)
            if not rows:
                rounds.offer_at_once(store, size=1)
                rows = _hand_out(store, person, seconds, size=1)
        return rows[0] if rows else None

    def take_checks(
        self, seconds: float, size: int | None = None, most: float = math.inf
    ) -> list[Row]:
        """Take check rows alone: ``size``, or else as many as it takes to judge the model."""
        with open_store(self.folder, writes=True) as store:
            person = store.add_person(self._name)
            size = int(min(most, CheckSample(store).n_needed if size is None else size))
            n_pending = len(_pending_checks(store, person)[:size])
            rounds.offer_at_random(store, size - n_pending, as_checks=True)
            rows = _pending_checks(store, person)[:size]
            _claim(store, rows, person, seconds)
        return rows

    def release(self, within: float = math.inf) -> int:
        """Free the rows that this person holds for no more than so many seconds, and count them."""
        with open_store(self.folder, writes=True) as store:
            person = store.person(self._name)
            n_held = len(_held_by(store, person))
            store.end_claims(person, time.time() + within)
            return n_held - len(_held_by(store, person))

    # Seeing them

    def sheet(self, rows: list[Row], show: Iterable[str], *, suggest: bool) -> pd.DataFrame:
        """Return the rows as a sheet to fill in."""
        with open_store(self.folder) as store:
            return as_sheet(store, rows, show, suggest=suggest)

    def view(self, id: str, show: Iterable[str] | None, *, may_review: bool) -> RowView:
        """Return a row to answer. Somebody who is to give a second answer never sees the first."""
        with open_store(self.folder) as store:
            row = find_row(store, id)
            person = store.person(self._name)
            state = store.state(row.position)
            (task,) = _tasks(store, [row], show)
            shows_label = (
                may_review
                and state.current is not None
                and row.position not in store.hidden_from(person)
            )
        sight = Sight(state.version, shows_label)
        if shows_label:  # The offer's suggestion came from a model that is long gone.
            return RowView(task._replace(suggestion=None), state, sight, person)
        return RowView(task, RowState(), sight, person)

    # Answering

    def answer(
        self, id: str | int, label: Any, note: str | None = None, sight: Sight | None = None
    ) -> Report:
        """Label a row. With the ``sight`` of a view, raise ``OutOfDateError`` if that is stale."""
        if note and len(note) > MAX_NOTE_LENGTH:
            raise ValueError(f"A note can have {MAX_NOTE_LENGTH:,} characters.")
        with open_store(self.folder, writes=True) as store:
            row = find_row(store, id)
            person = store.add_person(self._name)
            state = store.state(row.position)
            label = None if label is _SKIP else checked_label(store, row, label)
            has_seen = sight.shows_label if sight else _means_to_correct(store, row, state, person)
            answer = Answer(row, state, label, has_seen, note)
            if sight and not _should_record(store, answer, person, sight):
                return Report(labelled=0, skipped=0, unchanged=1, blank=0, changed=[])
            earlier = earlier_labels(store)
            is_waiting = earlier is not None and row.position in earlier.positions
            needs_review = is_waiting or state.dispute == "disputed"
            is_review = has_seen and (sight is not None or needs_review)
            number_before = store.log_version()
            report = record(store, [answer._replace(is_review=is_review)], person)
            number = store.log_version()
        self.undone = None
        if number != number_before:
            self._undoable.append((row, number))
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
        n_blank = len(sheet.numbers) - len({answer.number for answer in given})
        return report._replace(unchanged=report.unchanged + len(outdated), blank=n_blank)

    def clear(self, id: str | int) -> None:
        """Leave a row open again."""
        with open_store(self.folder, writes=True) as store:
            position = find_row(store, id).position
            if store.answers([position]):
                store.append([Entry(position, store.add_person(self._name), "clear")])

    def last_answer(self) -> UndoEntry | None:
        """Return what ``undo`` would take back."""
        if not self._undoable:
            return None
        row, number = self._undoable[-1]
        with open_store(self.folder) as store:
            return _undo_entry(row, store.state(row.position), number)

    def undo(self, number: int | None = None) -> UndoEntry | None:
        """Take back the latest answer, if it is the entry with that ``number``, and return it."""
        with open_store(self.folder, writes=True) as store:
            if not self._undoable:
                return None
            row, latest = self._undoable[-1]
            if number is not None and number != latest:
                return None
            state = store.state(row.position)
            if any(entry.undoes == latest for entry in state.entries):
                return None  # The same request, from another thread.
            undone = _undo_entry(row, state, latest)
            person = undone.entry.person
            store.append([Entry(row.position, person, "undo", undoes=latest)])
            was_own_answer = undone.entry.action in ("answer", "skip")
            if was_own_answer and person not in store.state(row.position).standing:
                _claim(store, [row], person, _UNDO_SECONDS)
        self._undoable.remove((row, latest))
        self.undone = undone
        return undone


def as_sheet(
    store: Store, rows: list[Row], show: Iterable[str] = (), *, suggest: bool = False
) -> pd.DataFrame:
    """Return the columns id, text and an empty label, and after them what else is shown."""
    tasks = _tasks(store, rows, show)
    cells = [(row.id, row.text, "") for row in rows]
    sheet = pd.DataFrame(cells, columns=["id", "text", "label"], dtype=object)
    if suggest:
        sheet[SUGGESTION] = pd.Series([task.suggestion for task in tasks], dtype=object)
    if not tasks:
        return sheet
    names = exported_names(store.settings(), [SUGGESTION] if suggest else [])
    for column in tasks[0].others:
        if folded(names[column]) not in sheet:
            sheet[names[column]] = pd.Series([task.others[column] for task in tasks], dtype=object)
    return sheet


def _hand_out(store: Store, person: str, seconds: float, size: int | None = None) -> list[Row]:
    """Return the rows that a person holds, or else claim new ones, for so many seconds."""
    rows = _held_by(store, person)[:size]
    if not rows:
        rows = _available(store, person)[: size or store.settings().batch_size]
    _claim(store, rows, person, seconds)
    return rows


def _claim(store: Store, rows: list[Row], person: str, seconds: float) -> None:
    store.claim([row.position for row in rows], person, time.time() + seconds)


def _held_by(store: Store, person: str) -> list[Row]:
    """Return the rows that a person has been given, and is still to answer."""
    claimed = store.claimed(person, time.time())
    if not claimed:
        return []
    return [row for row in _available(store, person) if row.position in claimed]


def _available(store: Store, person: str) -> list[Row]:
    now = time.time()
    audit = audit_of(store)
    pending = [] if audit and audit.is_met else store.pending_for(person, now)
    return store.due_a_second_answer(person, now) + pending


def _pending_checks(store: Store, person: str) -> list[Row]:
    checks = {offer.position for offer in store.offers_for("check")}
    return [row for row in store.pending_for(person, time.time()) if row.position in checks]


def _has_rows_to_offer(store: Store) -> bool:
    """Tell whether any row is neither answered nor pending."""
    n_used = sum(store.answer_counts().values()) + len(store.pending_rows())
    return n_used < store.settings().n_rows


def _tasks(store: Store, rows: list[Row], show: Iterable[str] | None) -> list[Task]:
    """Return the rows with their other columns and suggestions. Checks and audits show no guess."""
    settings = store.settings()
    positions = [row.position for row in rows]
    columns = _columns_to_show(settings, show)
    table = original_table(store, settings, positions)[columns].set_axis(positions)
    guess_columns = [column for column in columns if settings.gives_a_guess_away(column)]

    suggestions = {}
    for offer in store.offers(positions):
        is_decoy = settings.check_share and (offer.position + 1) % _UNSUGGESTED_EVERY == 0
        if offer.reason not in ("check", "audit") and not is_decoy:
            suggestions[offer.position] = offer.prediction
        elif guess_columns:
            table.loc[offer.position, guess_columns] = ""

    passages = store.passages(positions)
    return [
        Task(
            row,
            dict(zip(columns, cells, strict=True)),
            suggestions.get(row.position),
            passages.get(row.position),
        )
        for row, cells in zip(rows, table.to_numpy().tolist(), strict=True)
    ]


def _columns_to_show(settings: Settings, show: Iterable[str] | None) -> list[str]:
    """Return the columns that ``show`` names, or with None all that give no label away."""
    if show is None:
        hidden = [settings.label_column, *settings.joined_columns]
        columns = [column for column in settings.other_columns if column not in hidden]
        return [column for column in columns if not settings.gives_a_guess_away(column)]
    names = [show] if isinstance(show, str) else show
    columns = [_column_named(settings.columns, name) for name in names]
    return list(dict.fromkeys(columns))


def _column_named(columns: list[str], name: str) -> str:
    for column in columns:
        if folded(column) == folded(name):
            return column
    raise ValueError(f"There is no column {name!r} to show. The file has {columns!r:.300}.")


def _means_to_correct(store: Store, row: Row, state: RowState, person: str) -> bool:
    """Tell whether a call with no view corrects the label, or is the person's own answer."""
    has_answered = state.answers.get(person) in state.labelled
    if has_answered:
        return state.ruling is not None
    return not (state.label and row.position in store.hidden_from(person))


def _should_record(store: Store, answer: Answer, person: str, sight: Sight) -> bool:
    """Tell whether an answer to a view says anything, and raise if it can't be taken."""
    state = answer.state
    current = state.current
    if sight.shows_label and answer.label is None and current and current.label is not None:
        if answer.note and answer.note != current.note:
            raise ValueError("A note is saved with an answer. Choose a label, or delete it.")
        return False  # Skipping a label under review means: move on.
    if sight.version == state.version:
        return True
    if _is_repeat(answer, person):
        return False
    if sight.shows_label or not _is_still_wanted(store, answer, person):
        raise OutOfDateError(f"Id {answer.row.id} was answered meanwhile, so nothing was saved.")
    return True


def _is_repeat(answer: Answer, person: str) -> bool:
    """Tell whether the row's latest entry is this very answer, as when a request is sent twice."""
    said = answer.state.ever_said
    if not said or said[-1].number != answer.state.version:
        return False
    return said[-1].person == person and said[-1].label == answer.label


def _is_still_wanted(store: Store, answer: Answer, person: str) -> bool:
    """Tell whether a row takes this person's answer, beside any that came meanwhile."""
    if person in answer.state.standing:
        return False
    return answer.state.label is None or answer.row.position in store.given_to(person)


def _undo_entry(row: Row, state: RowState, number: int) -> UndoEntry:
    entry = next(entry for entry in state.entries if entry.number == number)
    is_second = entry in state.labelled and entry is not state.current
    return UndoEntry(row, entry, is_second)
