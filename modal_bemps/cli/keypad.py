"""Choosing a class by keyboard, from a few classes to hundreds."""

from collections.abc import Mapping

from modal_bemps.tables.cells import folded


class Keypad:
    """The state of typing a class's key, or after "/" a part of its name."""

    def __init__(self, keys: Mapping[str, str]) -> None:
        self._keys = keys  # By class.
        self.typed = ""

    @property
    def searching(self) -> bool:
        """Whether letters now spell a name, and are not commands."""
        return self.typed.startswith("/")

    def matches(self) -> dict[str, str]:
        """Return the classes, with their keys, that fit what is typed. The best fit comes first."""
        if not self.searching:
            return {name: key for name, key in self._keys.items() if key.startswith(self.typed)}
        query = _words(self.typed[1:])
        fits = [
            (name, key)
            for name, key in self._keys.items()
            if all(word in _words(name) for word in query.split())
        ]
        return dict(sorted(fits, key=lambda item: _distance(_words(item[0]), query)))

    def press(self, key: str) -> str | None:
        """Take one key, and return the class if that completes a choice."""
        chosen = None
        if key == "backspace":
            self.typed = self.typed[:-1]
        elif key == "escape":
            self.typed = ""
        elif self.searching:
            if key == "enter" and self.typed[1:].strip():
                chosen = next(iter(self.matches()), None)
            elif len(key) == 1:
                self.typed += key
        elif key == "/":
            self.typed = key
        elif len(key) == 1:
            self.typed += key.lower()
            chosen = next((name for name, own in self._keys.items() if own == self.typed), None)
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
