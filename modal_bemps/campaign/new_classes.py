"""The rows that were labelled before a class was added, where a label rules out all others.

They keep their labels, and wait until somebody has looked at each again or confirms them all.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from modal_bemps.campaign.phrases import first_few, rows
from modal_bemps.campaign.store import Store

logger = logging.getLogger(__name__)


class EarlierLabels(NamedTuple):
    """The rows that may lack new classes, and those classes."""

    positions: list[int]
    classes: list[str]
    has_spans: bool

    @property
    def cause(self) -> str:
        """What is wrong, in a sentence."""
        noun, pronoun = ("class", "it") if len(self.classes) == 1 else ("classes", "them")
        return (
            f"The {noun} {first_few(self.classes)} came after the labels of "
            f"{rows(len(self.positions))}, which the model and its figures count as not having "
            f"{pronoun}."
        )

    @property
    def advice(self) -> str:
        """What is wrong, and the two ways to settle it."""
        where = "in the browser" if self.has_spans else "in the browser or with review"
        return (
            f"{self.cause} Go through those rows {where}. If their labels are complete, run "
            "update --confirm-labels."
        )


def earlier_labels(store: Store) -> EarlierLabels | None:
    """Return the rows that nobody has looked at since a class was added, if there are any."""
    settings = store.settings()
    if not settings.classes_added_after:
        return None
    positions: set[int] = set()
    classes = []
    for name, number in store.class_numbers().items():
        log_version = settings.classes_added_after.get(str(number))
        earlier = store.labelled_before(log_version) if log_version else []
        if earlier:
            positions.update(earlier)
            classes.append(name)
    if not classes:
        return None
    return EarlierLabels(sorted(positions), classes, settings.label_kind.has_offsets)


def note_new_classes(store: Store, names: Iterable[str]) -> None:
    """Remember that today's labels were given without these classes."""
    settings = store.settings()
    if settings.has_one_class:
        return
    numbers = store.class_numbers()
    added = {str(numbers[name]): store.log_version() for name in names}
    store.set_settings(replace(settings, classes_added_after=settings.classes_added_after | added))


def confirm_labels(store: Store) -> None:
    """Take all earlier labels to be complete."""
    store.set_settings(replace(store.settings(), classes_added_after={}))


def notice_earlier_labels(store: Store) -> None:
    """Say so if any rows are waiting."""
    earlier = earlier_labels(store)
    if earlier:
        logger.warning("%s", earlier.advice)
