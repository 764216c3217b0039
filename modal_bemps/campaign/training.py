"""What a campaign's model is fitted on."""

import hashlib
import json
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from modal_bemps.campaign.columns import contents, model_rows
from modal_bemps.campaign.engines import Classes, Engine
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Store
from modal_bemps.labels.base import Outputs
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.rows.containers import Positions, Rows, take
from modal_bemps.rows.sampling import max_rows_to_encode
from modal_bemps.runtime.loops import progress

logger = logging.getLogger(__name__)

_MAX_UNLABELLED = 3000


class HeldOutFold(NamedTuple):
    """Some labelled rows, a model that was fitted without them, and its outputs there."""

    rows: "TrainingSet"
    model: Any
    outputs: Outputs


@dataclass(frozen=True)
class TrainingSet:
    """Everything that the fitted model depends on."""

    settings: Settings
    engine: Engine
    classes: Classes
    positions: list[int]
    """Of the labelled rows, in the file's order, so that the order of labelling doesn't matter."""
    contents: list[str]
    """They tell which rows are copies."""
    rows: Rows
    """As the model takes them."""
    labels: list[str]
    unlabelled: Rows

    @classmethod
    def read(cls, store: Store, order: Positions) -> Self:
        """Read the labelled rows. The first rows of ``order`` stand for the unlabelled ones."""
        settings = store.settings()
        labelled = {each.row: each.label for each in store.answered() if each.label is not None}
        n_drawn = min(_MAX_UNLABELLED, max_rows_to_encode(len(labelled)))
        drawn = store.rows_at(order[:n_drawn])
        lost = {row.text for row in [*drawn, *labelled] if not settings.can_read(row.text)}
        if all(row.text in lost for row in drawn):
            raise FileNotFoundError(
                f"The images are not in {settings.image_folder} any more. Say where they are with "
                "update --image-folder."
            )
        if lost:
            logger.warning(
                "%d of the images, such as %r, can't be read any more. The model leaves them out.",
                len(lost),
                min(lost),
            )
        readable = [row for row in labelled if row.text not in lost]
        return cls(
            settings,
            settings.engine,
            store.descriptions(),
            positions=[row.position for row in readable],
            contents=contents(store, readable),
            rows=model_rows(store, readable),
            labels=[labelled[row] for row in readable],
            unlabelled=model_rows(store, [row for row in drawn if row.text not in lost]),
        )

    @property
    def y(self) -> Any:
        """The labels as a model takes them."""
        return self.settings.label_kind.values(self.labels, len(self.classes))

    @property
    def can_predict(self) -> bool:
        """Whether a model would have anything to go by."""
        return self.engine.can_predict(self.labels, self.classes)

    def without(self, positions: Collection[int]) -> Self:
        """Return the set less these rows' labels."""
        return self.only(set(self.positions).difference(positions))

    def only(self, positions: Collection[int]) -> Self:
        """Return the set with these rows' labels alone."""
        wanted = set(positions)
        kept = [at for at, position in enumerate(self.positions) if position in wanted]
        return replace(
            self,
            positions=[self.positions[at] for at in kept],
            contents=[self.contents[at] for at in kept],
            rows=take(self.rows, np.array(kept, np.intp)),
            labels=[self.labels[at] for at in kept],
        )

    def with_quick_engine(self) -> Self:
        """Return the set with an engine that can be fitted many times."""
        return replace(self, engine=self.engine.quick_engine())

    def fit(self, device: str) -> Any:
        """Return the model, which is not fitted if there is nothing to go by."""
        model = self.engine.new_model(self.classes, self.unlabelled, device)
        return model.fit(self.rows, self.y) if self.can_predict else model

    def check_can_predict(self) -> None:
        """Raise if a model would have nothing to go by."""
        if not self.can_predict:
            kind = self.settings.label_kind
            has_classes = isinstance(kind, ClassLabel)
            needed = "labels of at least 2 classes" if has_classes else kind.needed_to_learn
            raise ValueError(f"Predicting needs {needed}. Label more rows.")

    def outputs(self, model: Any, rows: Rows) -> Outputs:
        """Return a model's outputs, with a column for each of the campaign's classes."""
        return self.in_class_order(model, model.label_kind.outputs(model, rows))

    def in_class_order(self, model: Any, outputs: Outputs) -> Outputs:
        """Return outputs by the campaign's classes. One that the model lacks gets 0."""
        if not self.classes:
            return outputs
        columns = pd.DataFrame(outputs, columns=model.classes_.tolist())
        return columns.reindex(columns=list(self.classes), fill_value=0).to_numpy(np.float64)

    def cross_validate(self, folds: list[list[int]], device: str) -> Iterator[HeldOutFold]:
        """Predict each fold of positions by a model that never saw its labels."""
        with progress("Predicting left-out rows", len(folds), "fold") as bar:
            for fold in folds:
                others = self.without(fold)
                if others.can_predict:
                    model = others.fit(device)
                    own = self.only(fold)
                    yield HeldOutFold(own, model, model.label_kind.outputs(model, own.rows))
                bar.update(1)


def training_digest(store: Store, answers: dict[int, str | None]) -> str:
    """Return what two states of a campaign share if they give the same model."""
    settings = store.settings()
    labels = sorted((position, label) for position, label in answers.items() if label)
    rows = settings.n_rows, settings.n_joins
    content = [settings.engine.identity, rows, store.descriptions(), labels]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
