"""The campaign's model, fitted anew from the labels whenever it is needed.

Functions import what needs torch as they run: it takes seconds, and most commands need no model.
"""

import hashlib
import json
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Store
from modal_bemps.rows.sampling import max_rows_to_encode

logger = logging.getLogger(__name__)

_MAX_UNLABELLED = 3000


@dataclass(frozen=True)
class ModelInputs:
    """Everything that the fitted model depends on."""

    settings: Settings
    classes: dict[str, str | None]
    positions: list[int]
    """Of the labelled rows, in the file's order, so that the order of labelling doesn't matter."""
    rows: list[str]
    labels: list[str]
    unlabelled: list[str]

    @classmethod
    def read(cls, store: Store, order: NDArray[np.intp]) -> Self:
        """The first rows of ``order`` stand for the unlabelled ones."""
        settings = store.settings()
        given = [(each.row, each.label) for each in store.answered() if each.label is not None]
        drawn = store.rows_at(order[: min(_MAX_UNLABELLED, max_rows_to_encode(len(given)))])
        sample = [row for row in drawn if settings.can_read(row.text)]
        if not sample:
            raise FileNotFoundError(
                f"The images are not in {settings.image_folder} any more. Say where they are with "
                "update --image-folder."
            )
        if lost := {row.text for row in [*drawn, *dict(given)] if not settings.can_read(row.text)}:
            notice = (
                "%d of the images, such as %r, can't be read any more. The model leaves them out."
            )
            logger.warning(notice, len(lost), min(lost))
            given = [(row, label) for row, label in given if row.text not in lost]
        return cls(
            settings,
            store.descriptions(),
            [row.position for row, _ in given],
            [settings.model_input(row.text) for row, _ in given],
            [label for _, label in given],
            [settings.model_input(row.text) for row in sample],
        )

    @property
    def y(self) -> Any:
        """The labels as a model takes them."""
        return self.settings.label_kind.values(self.labels, len(self.classes))

    @property
    def can_predict(self) -> bool:
        """Whether there is anything to go by. The few-shot classifier has the classes' names."""
        if self.settings.fine_tune:
            return len(set(self.labels)) > 1
        return bool(self.labels or self.classes)

    def without(self, positions: Collection[int]) -> Self:
        """Return the inputs less these rows' labels."""
        return self.only(set(self.positions).difference(positions))

    def only(self, positions: Collection[int]) -> Self:
        """Return the inputs with these rows' labels alone."""
        kept = [at for at, position in enumerate(self.positions) if position in positions]
        return replace(
            self,
            positions=[self.positions[at] for at in kept],
            rows=[self.rows[at] for at in kept],
            labels=[self.labels[at] for at in kept],
        )

    def fit(self, device: str) -> Any:
        """Return the model, which is not fitted if there is nothing to go by."""
        model = self._fine_tuned(device) if self.settings.fine_tune else self._few_shot(device)
        return model.fit(self.rows, self.y) if self.can_predict else model

    def _fine_tuned(self, device: str) -> Any:
        from modal_bemps.committees.image import ImageCommittee
        from modal_bemps.committees.text import TextCommittee

        settings = self.settings
        kind = TextCommittee if settings.image_folder is None else ImageCommittee
        committee = kind(random_state=settings.random_state, device=device)
        return committee.set_params(model=settings.model) if settings.model else committee

    def _few_shot(self, device: str) -> Any:
        from modal_bemps.fewshot.estimators import FewShotCommittee, FewShotRegressor

        settings, encoders = self.settings, list[Any]()
        if settings.image_folder is not None:
            encoders = [encoder_for(settings, device)]
        elif settings.model:
            encoders = [settings.model, "words"]
        model = FewShotCommittee(classes=self.classes) if self.classes else FewShotRegressor()
        return model.set_params(
            encoders=encoders or "auto",
            unlabelled=self.unlabelled,
            device=device,
            random_state=settings.random_state,
        )


def digest_of(store: Store, answers: dict[int, str | None]) -> str:
    """Return what two states of a campaign share if they give the same model."""
    settings, labels = store.settings(), sorted(each for each in answers.items() if each[1])
    content = json.dumps([settings.model_name, settings.n_rows, store.descriptions(), labels])
    return hashlib.sha256(content.encode()).hexdigest()


def encoder_for(settings: Settings, device: str) -> Any:
    """Return the one encoder that says which rows are alike."""
    from modal_bemps.networks.encoders import ImageEncoder, TextEncoder

    encoder = (TextEncoder if settings.image_folder is None else ImageEncoder)(device=device)
    return encoder.set_params(model=settings.model) if settings.model else encoder


def check_device(device: str) -> None:
    """Refuse a device that this machine lacks, without importing torch for one that all have."""
    if device not in ("auto", "cpu"):
        from modal_bemps.runtime.devices import resolve_device

        resolve_device(device)


@contextmanager
def one_round_at_a_time(folder: Path) -> Iterator[None]:
    """Let one command choose a batch. Labels can be given meanwhile."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.warning("Waiting for another command that is using this campaign's model.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
