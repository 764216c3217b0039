"""The campaign's committee: trained on the labels, and kept in a folder that may be deleted.

Functions import what needs torch as they run: it takes seconds, and most commands need no model.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from filelock import FileLock, Timeout

from modal_bemps.campaign.store import Store

if TYPE_CHECKING:
    from modal_bemps.committees.text import TextCommittee

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelInputs:
    """Everything that the trained committee depends on."""

    model: str | None
    random_state: int
    texts: list[str]
    labels: list[str]

    @classmethod
    def read(cls, store: Store) -> Self:
        """Take the labelled rows in the file's order, so the order of labelling doesn't matter."""
        settings = store.settings()
        rows = [(text, label) for _, text, label in store.answered_texts() if label is not None]
        texts, labels = [text for text, _ in rows], [label for _, label in rows]
        return cls(settings.model, settings.random_state, texts, labels)

    @property
    def is_learnable(self) -> bool:
        """Whether there is anything to learn."""
        from modal_bemps.targets.classes import ClassTarget

        return ClassTarget().is_learnable(np.array(self.labels))

    def digest(self) -> str:
        """Return a digest of all fields. Campaigns store it, so their names must not change."""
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


@contextmanager
def locked_model_folder(folder: Path) -> Iterator[Path]:
    """Yield the model's folder to one command at a time. Labels can be given meanwhile."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.warning("Waiting for another command that is using this campaign's model.")
        lock.acquire()
    try:
        yield folder / "model"
    finally:
        lock.release()


def committee_for(inputs: ModelInputs, folder: Path, device: str) -> "TextCommittee":
    """Return the trained committee, or an untrained one before there are two classes."""
    from modal_bemps.committees.text import TextCommittee

    committee = TextCommittee(random_state=inputs.random_state, device=device)
    if inputs.model is not None:
        committee.set_params(model=inputs.model)
    if not inputs.is_learnable:
        return committee
    marker = folder / f"trained-on-{inputs.digest()}"
    if marker.exists():
        try:
            return TextCommittee.load(folder, device=device)
        except (OSError, ValueError) as error:
            logger.warning("The saved model is being rebuilt. %s", error)
    committee.fit(inputs.texts, inputs.labels)
    try:
        # The old marker goes first, so that a crash can't leave it beside new weights.
        for old in folder.glob("trained-on-*"):
            old.unlink()
        committee.save(folder)
        marker.touch()
    except OSError as error:
        logger.warning("The model was not saved, and will be trained again when needed: %s", error)
    return committee
