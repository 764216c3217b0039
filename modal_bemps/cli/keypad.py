"""Choosing a class by keyboard, from a few classes to hundreds."""

from collections.abc import Sequence

from modal_bemps.campaign.keys import keys_for
from modal_bemps.data.cells import folded


class Keypad:
    """The state of typing a class's key, or after "/" a part of its name."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = keys_for(classes)
        self.typed = ""

    @property
    def searching(self) -> bool:
        """Whether letters now spell a name, and are not commands."""
        return self.typed.startswith("/")

    def matches(self) -> dict[str, str]:
        """Return the classes, by key, that fit what is typed. The best fit comes first."""
        if not self.searching:
            return {key: name for key, name in self.classes.items() if key.startswith(self.typed)}
        query = _words(self.typed[1:])
        fits = [
            (key, name)
            for key, name in self.classes.items()
            if all(word in _words(name) for word in query.split())
        ]
        return dict(sorted(fits, key=lambda item: _distance(_words(item[1]), query)))

    def press(self, key: str) -> str | None:
        """Take one key, and return the class if that completes a choice."""
        chosen = None
        if key == "backspace":
            self.typed = self.typed[:-1]
        elif key == "escape":
            self.typed = ""
        elif self.searching:
            if key == "enter" and self.typed[1:].strip():
                chosen = next(iter(self.matches().values()), None)
            elif len(key) == 1:
                self.typed += key
        elif key == "/":
            self.typed = key
        elif len(key) == 1:
            self.typed += key.lower()
            chosen = self.classes.get(self.typed)
            if not self.matches():
                self.typed = ""
        if chosen:
            self.typed = ""
        return chosen


def _words(name: str) -> str:
    return folded(name.replace("_", " "))


def _distance(name: str, query: str) -> tuple[bool, ...]:
    starts_words = all(f" {word}" in f" {name}" for word in query.split())
    return name != query, not name.startswith(query), query not in name, not starts_words
