"""A model's predictions as the columns of a table."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pandas as pd

from modal_bemps.campaign.columns import with_columns
from modal_bemps.campaign.settings import Settings
from modal_bemps.tables.cells import folded


def predictions_for(
    model: Any, table: pd.DataFrame, texts: list[str], settings: Settings
) -> pd.DataFrame:
    """Return the columns that an export gets. They are empty for an image that is lost.

    ``table`` has the rows' other cells, as they are stored.
    """
    index = range(len(texts))
    readable = [at for at in index if settings.can_read(texts[at])]
    if not readable:
        return pd.DataFrame(index=index, columns=settings.predicted_columns)
    inputs = [settings.model_input(texts[at]) for at in readable]
    rows = with_columns(inputs, table.iloc[readable], settings, _classes_of(model))
    columns = model.label_kind.prediction_columns(model, rows, with_second=False)
    return pd.DataFrame(columns, index=readable).reindex(index)


def with_predictions(
    model: Any, settings: Settings, parts: Iterable[tuple[pd.DataFrame, list[str]]]
) -> Iterator[pd.DataFrame]:
    """Add the predictions to each part of a table, which comes with its texts or images."""
    for table, inputs in parts:
        rows = with_columns(inputs, table, settings, _classes_of(model))
        columns = model.label_kind.prediction_columns(model, rows, with_second=True)
        clashing = [name for name in table.columns if folded(name) in columns]
        new_names = {name: _name_of_original(name, table.columns) for name in clashing}
        yield table.rename(columns=new_names).assign(**columns)


def _classes_of(model: Any) -> list[str]:
    return [] if model.label_kind.is_numeric else model.classes_.tolist()


def _name_of_original(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_original"
    return name
