"""A model's predictions as the columns of a table."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pandas as pd

from modal_bemps.campaign.settings import Settings
from modal_bemps.tables.cells import folded


def predictions_for(model: Any, texts: list[str], settings: Settings) -> pd.DataFrame:
    """Return the columns that an export gets. They are empty for an image that is lost."""
    index = range(len(texts))
    readable = [at for at in index if settings.can_read(texts[at])]
    if not readable:
        return pd.DataFrame(index=index, columns=settings.predicted_columns)
    rows = [settings.model_input(texts[at]) for at in readable]
    columns = model.label_kind.prediction_columns(model, rows, with_second=False)
    return pd.DataFrame(columns, index=readable).reindex(index)


def with_predictions(
    model: Any, parts: Iterable[tuple[pd.DataFrame, list[str]]]
) -> Iterator[pd.DataFrame]:
    """Add the predictions to each part of a table, which comes with its rows for the model."""
    for table, rows in parts:
        columns = model.label_kind.prediction_columns(model, rows, with_second=True)
        clashing = [name for name in table.columns if folded(name) in columns]
        new_names = {name: _name_of_original(name, table.columns) for name in clashing}
        yield table.rename(columns=new_names).assign(**columns)


def _name_of_original(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_original"
    return name
