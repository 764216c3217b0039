"""The campaign's committee: trained on the labels, and kept in a folder that may be deleted.

Functions import what needs torch as they run: it takes seconds, and most commands need no model.
"""

import hashlib
import json
import logging
import os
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


def checked_model(model: str | os.PathLike[str]) -> str:
    """Return the name to store. A folder's is absolute, since later commands run from anywhere."""
    if not os.fspath(model).strip():
        raise ValueError("model must be a Hugging Face name or a folder, and it is empty.")
    from modal_bemps.networks.model_files import check_model

    folder = Path(model).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else os.fspath(model)
    check_model(name)
    return name


def check_device(device: str) -> None:
    """Refuse a device that this machine lacks, without importing torch for one that all have."""
    if device not in ("auto", "cpu"):
        from modal_bemps.runtime.devices import resolve_device

        resolve_device(device)


def committee_for(lesson: Lesson, folder: Path, device: str) -> "TextCommittee":
    """Return the trained committee, or an untrained one before there are two classes."""
    from modal_bemps.committees.text import TextCommittee

    committee = TextCommittee(random_state=lesson.random_state, device=device)
    if lesson.model is not None:
        committee.set_params(model=lesson.model)
    if not lesson.has_two_classes:
        return committee
    stamp = folder / f"trained-on-{lesson.digest()}"
    if stamp.exists():
        try:
            return TextCommittee.load(folder, device=device)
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
