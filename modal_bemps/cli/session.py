"""A labelling session in the terminal: what each key does to the campaign."""

from typing import NamedTuple

from modal_bemps.campaign.answers import Report
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.cli import reports
from modal_bemps.cli.keypad import Keypad


class Shown(NamedTuple):
    """The row on the screen."""

    id: str
    text: str


class Session:
    """The state behind the screen. Every answer is committed before the next row is shown."""

    def __init__(self, campaign: Campaign, only: str | None = None) -> None:
        self.campaign = campaign
        self.message = ""
        self.has_quit = False
        self._only = None if only is None else Shown(only, campaign.text(only))
        self._done: list[tuple[Shown, Report]] = []
        self.refresh()

    def refresh(self, row: Shown | None = None) -> None:
        """Show ``row`` or the first pending one, taking in what other commands did meanwhile."""
        pending = self.campaign.pending()
        first = None if pending.empty else Shown(pending.id[0], pending.text[0])
        self.row = row or self._only or first
        self.status = self.campaign.status()
        self.keypad = Keypad(list(self.status.counts))
        self.scroll = self.page = 0

    def press(self, key: str) -> None:
        """Act on a character, or on enter, backspace, escape, tab, up or down."""
        assert self.row is not None
        command = key.lower()
        if key in ("up", "down"):
            self.scroll += 1 if key == "down" else -1
        elif key == "tab":
            self.page += 1
        elif self.keypad.searching or command not in ("q", "s", "u"):
            self.page = 0
            if name := self.keypad.press(key):
                self._answered(self.row, self.campaign.label(self.row.id, name), name)
        elif command == "s":
            self._answered(self.row, self.campaign.skip(self.row.id), "skipped")
        elif command == "u":
            self._undo()
        else:
            self.has_quit = True

    def _answered(self, row: Shown, report: Report, answer: str) -> None:
        self._done.append((row, report))
        self.message = f"Saved id {row.id}: {answer}"
        if report.changed:
            self.message = reports.change(report.changed[0])
        self.has_quit = self._only is not None
        self.refresh()

    def _undo(self) -> None:
        if not self._done:
            self.message = "Nothing to undo. To correct an older label: label DIR --id ID"
            return
        row, report = self._done[-1]
        # If another command had answered this row first, its answer is what comes back.
        if report.changed and (before := report.changed[0].before):
            self.campaign.label(row.id, before)
        elif report.changed:
            self.campaign.skip(row.id)
        elif not report.unchanged:
            self.campaign.clear(row.id)
        self._done.pop()
        self.message = f"Undid id {row.id}."
        self.refresh(row)
