"""A model's predictions, spelled as the campaign spells labels."""

from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from modal_bemps.campaign.engines import ModelInputs
from modal_bemps.campaign.settings import Settings
from modal_bemps.labels.base import Outputs
from modal_bemps.runtime.progress import progress
from modal_bemps.tables.cells import folded


def held_out(
    inputs: ModelInputs, folds: list[list[int]], device: str
) -> Iterator[tuple[list[int], Any, Outputs]]:
    """Yield each fold in the file's order, a model that never saw its labels, and its outputs."""
    with progress("Predicting left-out rows", len(folds), "fold") as bar:
        for fold in map(set, folds):
            if (others := inputs.without(fold)).can_predict:
                model, own = others.fit(device), inputs.only(fold)
                yield own.positions, model, model.label_kind.outputs(model, own.rows)
            bar.update(1)


def predictions_for(model: Any, texts: list[str], settings: Settings) -> pd.DataFrame:
    """Return the columns that an export gets. They are empty for an image that is lost."""
    readable = [at for at, text in enumerate(texts) if settings.can_read(text)]
    table = pd.DataFrame(index=range(len(texts)), columns=settings.predicted_columns)
    if readable:
        rows = [settings.model_input(texts[at]) for at in readable]
        table = pd.DataFrame(
            model.label_kind.prediction_columns(model, rows, with_second=False), readable
        )
    return table.reindex(range(len(texts)))


def with_predictions(
    model: Any, parts: Iterable[tuple[pd.DataFrame, list[str]]]
) -> Iterator[pd.DataFrame]:
    """Add the predictions to each part of a table, which comes with its rows for the model."""
    for table, rows in parts:
        columns, names = model.label_kind.prediction_columns(model, rows, with_second=True), {}
        for name in (name for name in table.columns if folded(name) in columns):
            names[name] = f"{name}_original"
            while names[name] in table.columns:
                names[name] += "_original"
        yield table.rename(columns=names).assign(**columns)
