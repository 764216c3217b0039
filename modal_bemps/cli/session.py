"""A labelling session in the terminal: what each key does to the campaign."""

import time
from collections.abc import Iterable, Mapping

from modal_bemps.campaign import batches
from modal_bemps.campaign.answers import (
    Answer,
    Report,
    checked_answer,
    checked_name,
    find_row,
    record,
    undo,
)
from modal_bemps.campaign.batches import Task
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.status import counts_in
from modal_bemps.campaign.store import Row, open_store
from modal_bemps.cli import reports
from modal_bemps.cli.keypad import Keypad

NONE_KEY = "-"


class Session:
    """The state behind the screen. Every answer is committed before the next row is shown.

    It goes through the batch, or through ``chosen``: ids, each with a suggestion or None.
    """

    def __init__(
        self,
        campaign: Campaign,
        chosen: Mapping[str, str | None] | None = None,
        *,
        name: str | None = None,
        suggest: bool = False,
        show: Iterable[str] = (),
        is_review: bool = False,
    ) -> None:
        self.folder, self._person = campaign.folder, checked_name(name)
        self.message = ""
        self.has_quit = False
        self._chosen, self._suggest, self._show, self._is_review = chosen, suggest, show, is_review
        self._done: list[tuple[Answer, Report]] = []
        self.refresh()

    def refresh(self, row: Row | None = None) -> None:
        """Show ``row`` or the next one, taking in what other commands did meanwhile."""
        with open_store(self.folder, writes=self._chosen is None) as store:
            if self._chosen is None:
                rows = batches.hand_out(store, self._person, batches.HOUR)
            else:
                rows = [find_row(store, id) for id in list(self._chosen)[len(self._done) :]]
            self.n_left, rows = len(rows), [row] if row else rows[:1]
            self.task: Task | None = next(iter(batches.tasks_for(store, rows, self._show)), None)
            self.status, self.descriptions = counts_in(store), store.descriptions()
            self.kind = store.settings().kind
            answers = store.answers([row.position for row in rows] if self._is_review else [])
            self.current = next(iter(answers.values()), None)
            # Ticked from the start, or adding one class would take the others away.
            has_ticks = self.kind == "labels" and self.current
            self.ticked = store.finder().classes_in(self.current or "") if has_ticks else []
        if self.task and self._chosen is not None:
            self.task = self.task._replace(suggestion=self._chosen.get(self.task.row.id))
        elif self.task and not self._suggest:
            self.task = self.task._replace(suggestion=None)
        self.keypad = Keypad(list(self.descriptions))
        self.number = ""
        self.scroll = self.page = 0

    def release(self) -> None:
        """Give the rest of the batch back, but not the rows of a sheet that is out."""
        with open_store(self.folder, writes=True) as store:
            store.end_claims(self._person, time.time() + batches.HOUR)

    def press(self, key: str) -> None:
        """Act on a character, or on enter, backspace, escape, tab, up or down."""
        command = "" if self.keypad.searching else key.lower()
        if key in ("up", "down"):
            self.scroll += 1 if key == "down" else -1
        elif key == "tab":
            self.page += 1
        elif command == "q":
            self.has_quit = True
        elif command == "s":
            self._answer(None)
        elif command == "u":
            self._undo()
        elif command == " " and self.current:
            self._answer(self.current)
        elif self.kind == "number":
            self._type(key)
        elif self.kind == "labels" and command == NONE_KEY:
            self._answer([])
        elif self.kind == "labels" and command == "enter" and self.ticked:
            self._answer(self.ticked)
        else:
            self.page = 0
            if name := self.keypad.press(key):
                self._choose(name)

    def _choose(self, name: str) -> None:
        if self.kind == "class":
            self._answer(name)
        else:
            self.ticked = sorted({*self.ticked} ^ {name})

    def _type(self, key: str) -> None:
        if key == "enter" and self.number:
            self._answer(self.number)
        elif key in ("backspace", "escape"):
            self.number = self.number[:-1] if key == "backspace" else ""
        elif len(key) == 1 and key in "0123456789.,+-eE":
            self.number += key

    def _answer(self, label: str | list[str] | None) -> None:
        assert self.task is not None
        row = self.task.row
        try:
            with open_store(self.folder, writes=True) as store:
                answer = (
                    Answer(row, None) if label is None else checked_answer(store, row.id, label)
                )
                report = record(store, [answer], self._person, is_review=self._is_review)
        except ValueError as error:  # A mistyped number, or a class that has been removed.
            self.message = str(error)
            self.refresh(row)
            return
        self._done.append((answer, report))
        self.message = f"Saved id {row.id}: {answer.label or 'skipped'}"
        if report.changed:
            self.message = reports.change(report.changed[0])
        self.refresh()

    def _undo(self) -> None:
        if not self._done:
            self.message = "Nothing to undo. To correct an older label: label DIR --id ID"
            return
        answer, report = self._done[-1]
        with open_store(self.folder, writes=True) as store:
            is_undone = undo(store, answer, report, self._person, is_review=self._is_review)
        self._done.pop()
        id = answer.row.id
        self.message = f"Undid id {id}." if is_undone else f"Id {id} has been corrected since."
        self.refresh(answer.row if is_undone else None)
