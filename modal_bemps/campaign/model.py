"""The campaign's committee: trained on the labels, and kept in a folder that may be deleted."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from modal_bemps.committees.text import TextCommittee

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lesson:
    """Everything that the trained committee depends on."""

    model: str | None
    random_state: int
    texts: list[str]
    labels: list[str]

    @property
    def has_two_classes(self) -> bool:
        """Whether there is anything to learn."""
        return len(set(self.labels)) > 1

    def digest(self) -> str:
        """Return a name for this lesson."""
        return hashlib.sha256(json.dumps(vars(self)).encode()).hexdigest()


def committee_for(lesson: Lesson, folder: Path) -> "TextCommittee":
    """Return the trained committee, or an untrained one before there are two classes."""
    # Imported here, because torch takes seconds and most commands need no model.
    from modal_bemps.committees.text import TextCommittee

    committee = TextCommittee(random_state=lesson.random_state)
    if lesson.model is not None:
        committee.set_params(model=lesson.model)
    if not lesson.has_two_classes:
        return committee
    stamp = folder / f"trained-on-{lesson.digest()}"
    if stamp.exists():
        try:
            return TextCommittee.load(folder)
        except (OSError, ValueError) as error:
            logger.warning("The saved model is being rebuilt. %s", error)
    committee.fit(lesson.texts, lesson.labels)
    try:
        # In this order, a stamp never stands beside another lesson's weights.
        for old in folder.glob("trained-on-*"):
            old.unlink()
        committee.save(folder)
        stamp.touch()
    except OSError as error:
        logger.warning("The model was not saved, and will be trained again when needed: %s", error)
    return committee
