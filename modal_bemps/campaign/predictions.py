"""A model's predictions, spelled as the campaign spells labels."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from modal_bemps.campaign.engines import ModelInputs
from modal_bemps.campaign.settings import Settings
from modal_bemps.labels.finders import joined
from modal_bemps.runtime.progress import progress
from modal_bemps.tables.cells import as_number, folded

Outputs = NDArray[np.float64]
"""[rows, classes] of probabilities, or [rows, 1] of numbers."""


def outputs_at(model: Any, rows: list[str]) -> Outputs:
    """Return the model's outputs."""
    return model.predict(rows)[:, None] if _is_regressor(model) else model.predict_proba(rows)


def held_out(
    inputs: ModelInputs, folds: list[list[int]], device: str
) -> Iterator[tuple[list[int], Any, Outputs]]:
    """Yield each fold in the file's order, a model that never saw its labels, and its outputs."""
    with progress("Predicting left-out rows", len(folds), "fold") as bar:
        for fold in map(set, folds):
            if (others := inputs.without(fold)).can_predict:
                model, own = others.fit(device), inputs.only(fold)
                yield own.positions, model, outputs_at(model, own.rows)
            bar.update(1)


def roughly_left_out(model: Any) -> Outputs:
    """Return a few-shot model's own left-out outputs at its labelled rows, or NaN past a limit.

    They cost nothing, but were calibrated on those rows' labels, so they flatter the model.
    """
    from modal_bemps.networks.objectives import objective_for

    values = model._left_out.double()
    return (
        values if _is_regressor(model) else objective_for(model.label_kind).probabilities(values)
    ).numpy()


def is_predicted(model: Any, outputs: Outputs) -> NDArray[np.bool_]:
    """Return which classes each row gets, [rows, classes]."""
    if model.label_kind.is_multi_label:
        return outputs >= model.label_kind.threshold
    return outputs.argmax(1)[:, None] == np.arange(outputs.shape[1])


def as_indicators(model: Any, y: Any) -> NDArray[np.bool_]:
    """Return which of the model's classes each label has, [rows, classes]."""
    sets = y if model.label_kind.is_multi_label else [[label] for label in y]
    has = [[name in own for name in model.classes_.tolist()] for own in sets]
    return np.array(has, bool).reshape(len(y), len(model.classes_))


def as_labels(model: Any, outputs: Outputs) -> tuple[list[str | None], list[float | None]]:
    """Return the predictions and their confidence: of several labels, the least sure yes or no."""
    if _is_regressor(model):
        digits = max(0, 2 - int(np.floor(np.log10(model.state_.posterior.temperature))))
        labels: list[str | None] = [
            as_number(f"{value:.{digits}f}") or str(value) for value in outputs[:, 0]
        ]
        return labels, [None] * len(labels)
    if model.label_kind.name == "class":
        return model.classes_[outputs.argmax(1)].tolist(), outputs.max(1).round(4).tolist()
    is_given = is_predicted(model, outputs)
    confidence = np.where(is_given, outputs, 1 - outputs).min(1)
    return [joined(model.classes_[row].tolist()) for row in is_given], confidence.round(4).tolist()


def prediction_columns(model: Any, rows: list[str], *, with_second: bool) -> dict[str, Any]:
    """Return the columns that a table of predictions gets."""
    if _is_regressor(model):
        return dict(zip(("prediction", "spread"), model.predict(rows, True), strict=True))
    outputs = model.predict_proba(rows)
    columns: dict[str, Any] = dict(
        zip(("prediction", "confidence"), as_labels(model, outputs), strict=True)
    )
    if with_second and model.label_kind.name == "class":
        second = np.argsort(-outputs, axis=1, kind="stable")[:, 1]
        columns["second_prediction"] = model.classes_[second].tolist()
        columns["second_confidence"] = outputs[np.arange(len(rows)), second].round(4)
    return columns


def predictions_for(model: Any, texts: list[str], settings: Settings) -> pd.DataFrame:
    """Return the columns that an export gets. They are empty for an image that is lost."""
    readable = [at for at, text in enumerate(texts) if settings.can_read(text)]
    table = pd.DataFrame(index=range(len(texts)), columns=settings.predicted_columns)
    if readable:
        rows = [settings.model_input(texts[at]) for at in readable]
        table = pd.DataFrame(prediction_columns(model, rows, with_second=False), readable)
    return table.reindex(range(len(texts)))


def with_predictions(
    model: Any, parts: Iterable[tuple[pd.DataFrame, list[str]]]
) -> Iterator[pd.DataFrame]:
    """Add the predictions to each part of a table, which comes with its rows for the model."""
    for table, rows in parts:
        columns, names = prediction_columns(model, rows, with_second=True), {}
        for name in (name for name in table.columns if folded(name) in columns):
            names[name] = f"{name}_original"
            while names[name] in table.columns:
                names[name] += "_original"
        yield table.rename(columns=names).assign(**columns)


def _is_regressor(model: Any) -> bool:
    return bool(model.label_kind.is_numeric)
