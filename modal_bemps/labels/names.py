"""Class names: checking them, finding them in a column, and looking up what people type."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from modal_bemps.labels.cells import has_several, is_missing, is_object, plain_label, split_labels
from modal_bemps.tables.cells import as_number, as_text, folded, unguarded

_MOST_LISTED = 8


def check_class_names(classes: Iterable[str], argument: str = "classes") -> list[str]:
    """Return the names without stray spaces, if people can tell them apart."""
    if isinstance(classes, str):
        raise TypeError(f"{argument} must be a list of names, got the one string {classes!r}.")
    names: dict[str, str] = {}
    for value in classes:
        name = as_text(value).strip()
        key = folded(name)
        if not key:
            raise ValueError(f"{argument} has an empty name.")
        if key in names:
            raise ValueError(
                f"{argument} has both {names[key]!r} and {name!r}. Names must differ in more "
                "than letter case and spaces."
            )
        names[key] = name
    return list(names.values())


def check_descriptions(classes: Iterable[str], argument: str = "classes") -> dict[str, str | None]:
    """Return each class's description, from a list of names or a dict of name to description."""
    names = check_class_names(classes, argument)
    if not isinstance(classes, Mapping):
        return dict.fromkeys(names)
    descriptions = [as_text(text).strip() or None for text in classes.values()]
    return dict(zip(names, descriptions, strict=True))


def names_among(cells: Iterable[str]) -> list[str]:
    """Return the classes in cells of one class, sorted, each in its most frequent spelling."""
    spellings: Counter[str] = Counter()
    for cell, count in Counter(cells).items():
        if not (has_several(cell) or is_object(cell)):
            spellings[plain_label(unguarded(cell.strip()))] += count
    names: dict[str, str] = {}
    for spelling, _count in spellings.most_common():
        names.setdefault(folded(spelling), " ".join(spelling.split()))
    return [names[key] for key in sorted(names) if key]


def without_joined(names: list[str]) -> list[str]:
    """Drop a name such as a;b, if a or b is also seen alone or in another such name."""
    known = set(map(folded, names))
    parts = {name: split_labels(name) for name in names}
    counts = Counter(folded(part) for name in names for part in set(parts[name]))

    def is_joined(name: str) -> bool:
        keys = list(map(folded, parts[name]))
        is_shared = "," not in name and any(counts[key] > 1 for key in keys)
        return len(keys) > 1 and (set(keys) <= known or is_shared)

    return [name for name in names if not is_joined(name)]


class ClassNames:
    """Finds the class that a cell means, whatever its case, its spaces or a spreadsheet did."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._by_name = {folded(name): name for name in classes}
        self._by_value: dict[str, list[str]] = {}
        for name in classes:
            self._by_value.setdefault(_value(name), []).append(name)
        self._found: dict[str, str | None] = {}

    def find(self, cell: str) -> str | None:
        """Return the class, or None if there is not exactly one."""
        if cell not in self._found:
            self._found[cell] = self._search(cell)
        return self._found[cell]

    def why_not(self, cell: str) -> str:
        """Say what is wrong with a cell that means no class."""
        if is_object(cell):
            return (
                f"{cell[:60]} is an object, such as scores, and not a class. If it is spans, start "
                "a campaign with --spans."
            )
        if self._holds_several(cell):
            return f"{cell[:60]} is several labels, and a row takes one without --multi-label."
        return f"the label {cell[:60]!r} is not a class. {self._hint(cell)}"

    def _search(self, cell: str) -> str | None:
        key = folded(cell)
        if is_missing(cell):  # NA is not the class Na.
            return cell.strip() if self._by_name.get(key) == cell.strip() else None
        name = self._by_name.get(key) or self._by_name.get(unguarded(key))
        if name:
            return name
        plain = plain_label(cell)
        if plain in self._by_name.values():
            return plain
        matches = self._by_value.get(_value(unguarded(cell.strip())), [])
        return matches[0] if len(matches) == 1 else None

    def _holds_several(self, cell: str) -> bool:
        parts = split_labels(cell)
        is_surely_split = any(map(self.find, parts)) or ";" in cell or "|" in cell
        return has_several(cell) or (len(parts) > 1 and is_surely_split)

    def _hint(self, cell: str) -> str:
        close = difflib.get_close_matches(folded(cell)[:100], self._by_name, 1)
        if close:
            return f"Did you mean {self._by_name[close[0]]!r}?"
        names = list(self._by_name.values())
        ending = ", ..." if len(names) > _MOST_LISTED else "."
        return f"The classes are {', '.join(names[:_MOST_LISTED])}{ending}"


def _value(cell: str) -> str:
    """Return what the spellings of a label share: 7, 7.0, 007 and [7]."""
    plain = plain_label(cell) or cell
    return as_number(plain) or folded(plain)
