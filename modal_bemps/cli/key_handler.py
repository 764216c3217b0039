"""Labelling in the terminal: what each key does."""

from collections.abc import Iterable, Mapping

from modal_bemps.campaign import batches, browsing
from modal_bemps.campaign.batches import Task
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.session import Session
from modal_bemps.cli import reports
from modal_bemps.cli.keypad import Keypad

NONE_KEY = "-"


class KeyHandler:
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
    ) -> None:
        self._session = Session(campaign.folder, name)
        self.message = ""
        self.has_quit = False
        self._chosen, self._suggest, self._show = chosen, suggest, show
        self._ids_left = list(chosen or ())
        self.refresh()

    def refresh(self, id: str | None = None) -> None:
        """Show the row with that id or the next one, taking in what others did meanwhile."""
        if self._chosen is None:
            self._ids_left = [row.id for row in self._session.take(batches.HOUR)]
        settings, classes, finder, self.status = browsing.outline(self._session.folder)
        self.n_left, self.kind = len(self._ids_left), settings.kind
        self.descriptions = {each.name: each.description for each in classes}
        self.keypad = Keypad({each.name: each.key or "" for each in classes})
        self.task: Task | None = None
        self.current: str | None = None
        self.ticked: list[str] = []
        self.number = ""
        self.scroll = self.page = 0
        if id is None and not self._ids_left:
            return
        may_review = id is not None or self._chosen is not None
        view = self._session.view(id or self._ids_left[0], self._show, may_review=may_review)
        self.current, self._sight = view.state.label, view.sight
        if (
            self.kind == "multi_label" and self.current
        ):  # Or adding a class would take the others away.
            self.ticked = finder.classes_in(self.current)
        if self._chosen is not None:
            self.task = view.task._replace(suggestion=self._chosen.get(view.task.row.id))
        else:
            self.task = view.task if self._suggest else view.task._replace(suggestion=None)

    def release(self) -> None:
        """Give the rest of the batch back, but not the rows of a sheet that is out."""
        self._session.release(within=batches.HOUR)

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
        elif self.kind == "multi_label" and command == NONE_KEY:
            self._answer([])
        elif self.kind == "multi_label" and command == "enter" and self.ticked:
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
        id, session = self.task.row.id, self._session
        try:
            if label is None:
                report = session.skip(id, sight=self._sight)
            else:
                report = session.answer(id, label, sight=self._sight)
        except ValueError as error:  # A mistyped number, a removed class, or a row out of date.
            self.message = str(error)
            self.refresh(id)
            return
        step = session.last_step()
        if report.changed:
            self.message = reports.changed_label(report.changed[0])
        elif step and step.row.id == id:
            self.message = f"Saved id {id}: {step.entry.label or 'skipped'}"
        else:
            self.message = f"Left id {id} as it is."
        self._ids_left = [other for other in self._ids_left if other != id]
        self.refresh()

    def _undo(self) -> None:
        step = self._session.undo()
        if step is None:
            self.message = "Nothing to undo. To correct an older label: label DIR --id ID"
            return
        self.message = f"Undid id {step.row.id}: {step.entry.label or 'skipped'}"
        self._ids_left.insert(0, step.row.id)
        self.refresh(step.row.id)
