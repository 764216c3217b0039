"""Labelling in the terminal: what each key does. ``labelling`` reads the keys and draws.

All that depends on the kind of label is in that kind's ``Prompt``.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from modal_bemps.campaign import browsing
from modal_bemps.campaign.browsing import Outline
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.session import HOUR, Session, Task
from modal_bemps.cli import reports
from modal_bemps.tables.cells import folded

SHORT_MENU = 9
"""A menu of up to this many classes has one per line, with its description."""

_COMMON_KEYS = "s skip   u undo   q quit"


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
        self._chosen = chosen
        self._suggest = suggest
        self._show = show
        self._ids_left = list(chosen or ())
        self.message = ""
        self.has_quit = False
        self.refresh()

    @property
    def n_left(self) -> int:
        """How many rows are left in the batch, or among the chosen ones."""
        return len(self._ids_left)

    def refresh(self, id: str | None = None) -> None:
        """Show the row with that id or the next one, taking in what others did meanwhile."""
        if self._chosen is None:
            self._ids_left = [row.id for row in self._session.take(HOUR)]
        outline = browsing.outline(self._session.folder)
        self.status = outline.status
        self.task: Task | None = None
        self.current: str | None = None  # The row's label, if it is under review.
        self.text_page = 0
        self.menu_page = 0
        if id is not None:
            self._view(id, may_review=True)
        elif self._ids_left:
            self._view(self._ids_left[0], may_review=self._chosen is not None)
        self.prompt = _PROMPTS[outline.settings.kind](outline, self.current)

    def release(self) -> None:
        """Give the rest of the batch back, but not the rows of a sheet that is out."""
        self._session.release(within=HOUR)

    def press(self, key: str) -> None:
        """Act on a character, or on enter, backspace, escape, tab, up or down."""
        command = None if self.prompt.is_searching else key.lower()
        if key == "up":
            self.text_page -= 1
        elif key == "down":
            self.text_page += 1
        elif key == "tab":
            self.menu_page += 1
        elif command == "q":
            self.has_quit = True
        elif command == "s":
            self._answer(None)
        elif command == "u":
            self._undo()
        elif command == " " and self.current:
            self._answer(self.current)
        else:
            self.menu_page = 0
            label = self.prompt.press(key)
            if label is not None:
                self._answer(label)

    def _view(self, id: str, *, may_review: bool) -> None:
        view = self._session.view(id, self._show, may_review=may_review)
        suggestion = view.task.suggestion if self._suggest else None
        if self._chosen is not None:
            suggestion = self._chosen.get(view.task.row.id)
        self.task = view.task._replace(suggestion=suggestion)
        self.current = view.state.label
        self._sight = view.sight

    def _answer(self, label: str | list[str] | None) -> None:
        """Store the label, or with None skip the row, and go on to the next."""
        assert self.task is not None
        id = self.task.row.id
        try:
            if label is None:
                report = self._session.skip(id, sight=self._sight)
            else:
                report = self._session.answer(id, label, sight=self._sight)
        except ValueError as error:  # A mistyped number, a removed class, or a row out of date.
            self.message = str(error)
            self.refresh(id)
            return
        last = self._session.last_answer()
        if report.changed:
            self.message = reports.changed_label(report.changed[0])
        elif last and last.row.id == id:
            self.message = f"Saved id {id}: {last.entry.label or 'skipped'}"
        else:
            self.message = f"Left id {id} as it is."
        self._ids_left = [other for other in self._ids_left if other != id]
        self.refresh()

    def _undo(self) -> None:
        undone = self._session.undo()
        if undone is None:
            self.message = "Nothing to undo. To correct an older label: label DIR --id ID"
            return
        self.message = f"Undid id {undone.row.id}: {undone.entry.label or 'skipped'}"
        self._ids_left.insert(0, undone.row.id)
        self.refresh(undone.row.id)


class Prompt(ABC):
    """How one row's label is entered. Each kind of label has a subclass, named in ``_PROMPTS``."""

    key_help: str
    """The line that lists the keys."""

    @abstractmethod
    def __init__(self, outline: Outline, current: str | None) -> None:
        """Start with nothing typed, for a row that has the label ``current``."""

    @abstractmethod
    def press(self, key: str) -> str | list[str] | None:
        """Take one key, and return the label if that completes it."""

    @abstractmethod
    def menu(self) -> list[str]:
        """Return the entries to show below the text."""

    @abstractmethod
    def typed(self) -> str:
        """Return what has been entered so far."""

    @property
    def is_searching(self) -> bool:
        """Whether a name is being spelled, so that s, u, q and Space are no commands."""
        return False


class _ClassPrompt(Prompt):
    """A class's key chooses it."""

    key_help = f"{_COMMON_KEYS}   / search"

    def __init__(self, outline: Outline, current: str | None) -> None:
        self._descriptions = {stored.name: stored.description for stored in outline.classes}
        self._keypad = Keypad({stored.name: stored.key or "" for stored in outline.classes})

    def press(self, key: str) -> str | list[str] | None:
        return self._keypad.press(key)

    def menu(self) -> list[str]:
        matches = self._keypad.matches()
        entries = []
        for name, key in matches.items():
            entry = f"{key} {self._menu_name(name)}"
            if self._descriptions[name] and len(matches) <= SHORT_MENU:
                entry += f": {self._descriptions[name]}"
            entries.append(entry)
        return entries

    def typed(self) -> str:
        return self._keypad.typed

    @property
    def is_searching(self) -> bool:
        return self._keypad.is_searching

    def _menu_name(self, name: str) -> str:
        return name


class _MultiLabelPrompt(_ClassPrompt):
    """A class's key ticks or unticks it, and Enter saves the ticked ones."""

    key_help = f"Enter saves   - none apply   {_ClassPrompt.key_help}"

    def __init__(self, outline: Outline, current: str | None) -> None:
        super().__init__(outline, current)
        # The row's classes start ticked, or adding one would take the others away.
        self._ticked = outline.settings.label_kind.classes_in(current) if current else []

    def press(self, key: str) -> list[str] | None:
        if not self.is_searching:
            if key == "-":
                return []
            if key == "enter" and self._ticked:
                return self._ticked
        name = self._keypad.press(key)
        if name:
            self._ticked = sorted(set(self._ticked) ^ {name})
        return None

    def typed(self) -> str:
        return self._keypad.typed or ", ".join(self._ticked)

    def _menu_name(self, name: str) -> str:
        return f"[x] {name}" if name in self._ticked else f"[ ] {name}"


class _NumberPrompt(Prompt):
    """A number is typed, and Enter saves it."""

    key_help = f"Enter saves   {_COMMON_KEYS}"

    def __init__(self, outline: Outline, current: str | None) -> None:
        self._number = ""

    def press(self, key: str) -> str | None:
        if key == "enter":
            return self._number or None
        if key == "backspace":
            self._number = self._number[:-1]
        elif key == "escape":
            self._number = ""
        elif len(key) == 1 and key in "0123456789.,+-eE":
            self._number += key
        return None

    def menu(self) -> list[str]:
        return ["Type a number."]

    def typed(self) -> str:
        return self._number


_PROMPTS: dict[str, type[Prompt]] = {
    "class": _ClassPrompt,
    "multi_label": _MultiLabelPrompt,
    "number": _NumberPrompt,
}


class Keypad:
    """Choosing among a few classes or hundreds: by a class's key, or after "/" by its name."""

    def __init__(self, keys_by_class: Mapping[str, str]) -> None:
        self._keys = keys_by_class
        self.typed = ""

    @property
    def is_searching(self) -> bool:
        """Whether what is typed is part of a name, and not a key."""
        return self.typed.startswith("/")

    def matches(self) -> dict[str, str]:
        """Return the classes, with their keys, that fit what is typed. The best fit comes first."""
        if not self.is_searching:
            return {name: key for name, key in self._keys.items() if key.startswith(self.typed)}
        query = _searchable(self.typed[1:])
        names = [name for name in self._keys if _has_words(_searchable(name), query)]
        names.sort(key=lambda name: _distance(_searchable(name), query))
        return {name: self._keys[name] for name in names}

    def press(self, key: str) -> str | None:
        """Take one key, and return the class if that completes a choice."""
        if key == "backspace":
            self.typed = self.typed[:-1]
        elif key == "escape":
            self.typed = ""
        elif self.is_searching:
            return self._press_in_search(key)
        elif key == "/":
            self.typed = key
        elif len(key) == 1:
            return self._press_in_key(key.lower())
        return None

    def _press_in_search(self, key: str) -> str | None:
        if len(key) == 1:
            self.typed += key
        elif key == "enter" and self.typed[1:].strip():
            names = list(self.matches())
            if names:
                self.typed = ""
                return names[0]
        return None

    def _press_in_key(self, character: str) -> str | None:
        self.typed += character
        matches = self.matches()
        for name, key in matches.items():
            if key == self.typed:
                self.typed = ""
                return name
        if not matches:
            self.typed = ""
        return None


def _searchable(name: str) -> str:
    return folded(name.replace("_", " "))


def _has_words(name: str, query: str) -> bool:
    return all(word in name for word in query.split())


def _distance(name: str, query: str) -> tuple[bool, ...]:
    """Sort first the query itself, then a name that starts with it, holds it, or its words."""
    starts_words = all(f" {word}" in f" {name}" for word in query.split())
    return name != query, not name.startswith(query), query not in name, not starts_words
