"""A model's predictions, spelled as the campaign spells labels."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from modal_bemps.campaign.model import ModelInputs
from modal_bemps.data.cells import as_number, folded
from modal_bemps.data.finders import joined

Outputs = NDArray[np.float64]
"""[rows, classes] of probabilities, or [rows, 1] of numbers."""


def outputs_at(model: Any, rows: list[str]) -> Outputs:
    """Return the model's outputs."""
    return model.predict(rows)[:, None] if _is_regressor(model) else model.predict_proba(rows)


def left_out_outputs(model: Any, inputs: ModelInputs, device: str) -> Outputs:
    """Return a few-shot model's outputs at its labelled rows, each made without its own label."""
    values = model._left_out.double()
    outputs = (values if _is_regressor(model) else model.target.probabilities(values)).numpy()
    # The fit leaves out a few thousand rows at most. The others are predicted from those.
    if (missing := np.flatnonzero(np.isnan(outputs[:, 0]))).size:
        other = inputs.without({inputs.positions[at] for at in missing}).fit(device)
        outputs[missing] = outputs_at(other, [inputs.rows[at] for at in missing])
    return outputs


def as_labels(model: Any, outputs: Outputs) -> tuple[list[str | None], list[float | None]]:
    """Return the predictions and their confidence: of several labels, the least sure yes or no."""
    if _is_regressor(model):
        digits = max(0, 2 - int(np.floor(np.log10(model._fit.posterior.temperature))))
        labels: list[str | None] = [
            as_number(f"{value:.{digits}f}") or str(value) for value in outputs[:, 0]
        ]
        return labels, [None] * len(labels)
    if model.target.kind == "class":
        return model.classes_[outputs.argmax(1)].tolist(), outputs.max(1).round(4).tolist()
    is_given = outputs >= model.target.threshold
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
    if with_second and model.target.kind == "class":
        second = np.argsort(-outputs, axis=1, kind="stable")[:, 1]
        columns["second_prediction"] = model.classes_[second].tolist()
        columns["second_confidence"] = outputs[np.arange(len(rows)), second].round(4)
    return columns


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
    return bool(model.target.kind == "number")
