"""Class names, and the labels that people type for them."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence

from modal_bemps.data.cells import as_number, as_text, folded, unguarded


def check_classes(classes: Iterable[str], name: str = "classes") -> list[str]:
    """Return the names without stray spaces, if people can tell them apart."""
    if isinstance(classes, str):
        raise TypeError(f"{name} must be a list of names, got the one string {classes!r}.")
    names: dict[str, str] = {}
    for class_name in (as_text(value).strip() for value in classes):
        if not (key := folded(class_name)):
            raise ValueError(f"{name} has an empty name.")
        if key in names:
            raise ValueError(
                f"{name} has both {names[key]!r} and {class_name!r}. Names must differ in more "
                "than letter case and spaces."
            )
        names[key] = class_name
    return list(names.values())


def classes_among(labels: Iterable[str]) -> list[str]:
    """Return the classes that a column shows, sorted, each in its most frequent spelling."""
    names: dict[str, str] = {}
    for label, _count in Counter(unguarded(label.strip()) for label in labels).most_common():
        names.setdefault(folded(label), " ".join(label.split()))
    return [names[key] for key in sorted(names) if key]


class ClassFinder:
    """Finds the class that a label means, whatever its case, its spaces or a spreadsheet did."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._by_name = {folded(name): name for name in classes}
        self._found: dict[str, str | None] = {}

    def find(self, label: str) -> str | None:
        """Return the class, or None if there is not exactly one."""
        if label not in self._found:
            self._found[label] = self._search(folded(label))
        return self._found[label]

    def why_not(self, label: str) -> str:
        """Say what is wrong with a label that means no class."""
        names = list(self._by_name.values())
        if close := difflib.get_close_matches(folded(label)[:100], self._by_name, 1):
            hint = f"Did you mean {self._by_name[close[0]]!r}?"
        else:
            hint = f"The classes are {', '.join(names[:8])}{', ...' if len(names) > 8 else '.'}"
        return f"the label {label[:60]!r} is not a class. {hint}"

    def _search(self, key: str) -> str | None:
        if name := self._by_name.get(key) or self._by_name.get(unguarded(key)):
            return name
        number = as_number(key)
        fits = [name for name in self._by_name.values() if number and as_number(name) == number]
        return fits[0] if len(fits) == 1 else None
