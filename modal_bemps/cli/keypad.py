"""Which keys choose which class, from a few classes to hundreds."""

from collections.abc import Sequence

from modal_bemps.data.cells import folded
from modal_bemps.data.labels import plain_label

_SINGLE_KEYS = "123456789abcdefghijklmnoprtvwxyz"  # Without s, u and q.


class Keypad:
    """A key per class while keys last, and beyond that numbers of equal length, with no Enter.

    A class named by a number has that number as its key. "/" searches the names instead.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        digits = 1 if len(classes) <= len(_SINGLE_KEYS) else len(str(len(classes)))
        numbers = [f"{number:0{digits}}" for number in range(1, len(classes) + 1)]
        # Otherwise, among the classes 0, 1 and 2, the key 1 would give the label 0.
        spellings = [(plain_label(name), name) for name in classes] + [(n, n) for n in classes]
        own = {
            key.zfill(digits): name for key, name in spellings if key.isascii() and key.isdigit()
        }
        key_of = {name: key for key, name in own.items() if len(key) == digits}
        free = (key for key in (_SINGLE_KEYS if digits == 1 else numbers) if key not in own)
        self.classes = {key_of.get(name) or next(free): name for name in classes}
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
