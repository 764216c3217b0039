"""Queries on the classes. A class keeps its number for ever, and the log knows it by that."""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from modal_bemps.campaign.keys import new_keys
from modal_bemps.campaign.store.queries import Queries
from modal_bemps.data.classes import ClassFinder
from modal_bemps.data.finders import finder_for, joined


class StoredClass(NamedTuple):
    """A class, which may have been removed or merged into another."""

    number: int
    name: str
    description: str | None
    key: str | None
    removed_after: int | None
    """The number of the log's last entry when it was removed or merged."""
    merged_into: int | None

    @property
    def is_removed(self) -> bool:
        """Whether it is gone."""
        return self.removed_after is not None


class ClassQueries(Queries):
    """The classes, in the order that they were named."""

    def classes_ever(self) -> dict[int, StoredClass]:
        """Return them by number, with those that are gone."""
        query = f"SELECT {', '.join(StoredClass._fields)} FROM classes ORDER BY number"
        return {values[0]: StoredClass(*values) for values in self._db.execute(query)}

    def stored_classes(self) -> list[StoredClass]:
        """Return today's classes."""
        return [each for each in self.classes_ever().values() if not each.is_removed]

    def classes(self) -> list[str]:
        """Return their names."""
        return [each.name for each in self.stored_classes()]

    def descriptions(self) -> dict[str, str | None]:
        """Return their names, each with its description."""
        return {each.name: each.description for each in self.stored_classes()}

    def meanings(self) -> str:
        """Return a word that changes with the classes and their descriptions, but not names."""
        content = json.dumps([(each.number, each.description) for each in self.stored_classes()])
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def class_identity(self, name: str) -> str:
        """Return what stays the same when this class is renamed, and changes when it is merged."""
        classes = self.classes_ever()
        now = {number: successor(classes, number) for number in classes}
        return json.dumps(
            [n for n, each in now.items() if each.name == name and not each.is_removed]
        )

    def finder(self) -> ClassFinder:
        """Return what reads this campaign's labels."""
        return finder_for(self.settings().kind, self.classes())

    def add_classes(self, descriptions: Mapping[str, str | None]) -> None:
        """Store new classes. The others keep their keys."""
        taken = [each.key for each in self.stored_classes() if each.key]
        keys = new_keys(list(descriptions), taken)
        self._db.executemany(
            "INSERT INTO classes (name, description, key) VALUES (?, ?, ?)",
            [(name, text, keys.get(name)) for name, text in descriptions.items()],
        )

    def update_class(self, changed: StoredClass) -> None:
        """Replace the class that has this number."""
        self._db.execute("REPLACE INTO classes VALUES (?, ?, ?, ?, ?, ?)", changed)

    def _label_writer(self) -> Callable[[str | None], str | None]:
        """Return what spells a label for the log: a number as it is, and classes by number."""
        finder, numbers = self.finder(), {each.name: each.number for each in self.stored_classes()}

        def write(label: str | None) -> str | None:
            if label is None or not numbers:
                return label
            return json.dumps(sorted(numbers[name] for name in finder.classes_in(label)))

        return cache(write)

    def _label_reader(self) -> Callable[[str | None], tuple[str | None, int | None]]:
        """Return what gives a logged label in today's names, and when its last class went."""
        classes, kind = self.classes_ever(), self.settings().kind

        def read(logged: str | None) -> tuple[str | None, int | None]:
            if logged is None or kind == "number":
                return logged, None
            given = [successor(classes, number) for number in json.loads(logged)]
            kept = [each for each in given if not each.is_removed]
            names = [each.name for each in kept or given]
            gone = None if kept else max((each.removed_after or 0 for each in given), default=None)
            return joined(names) if kind == "labels" else names[0], gone

        return cache(read)


def successor(classes: Mapping[int, StoredClass], number: int) -> StoredClass:
    """Return the class that this one has been merged into, or else itself."""
    found = classes[number]
    return found if found.merged_into is None else successor(classes, found.merged_into)
