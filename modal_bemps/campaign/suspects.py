"""The labels that a model most doubts, when it has not seen them."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modal_bemps.campaign import checks, predictions
from modal_bemps.campaign.model import ModelInputs
from modal_bemps.campaign.store import Row, open_store


class Suspect(NamedTuple):
    """A labelled row. A check row has no suggestion, since taking it would raise the accuracy."""

    row: Row
    label: str
    suggestion: str | None
    doubt: float


def ranked_suspects(folder: Path, device: str) -> list[Suspect]:
    """Return the labelled rows that nobody has reviewed, most doubted first."""
    with open_store(folder) as store:
        order = checks.random_order(store.settings())
        inputs, checked = ModelInputs.read(store, order), checks.check_labels(store, order)
        given = [each for each in store.answered() if each.label is not None]
    if len(given) < 2:
        return []
    if inputs.settings.fine_tune:  # Only the few-shot model can leave out each row in turn.
        inputs = replace(inputs, settings=replace(inputs.settings, fine_tune=False))
    model = inputs.fit(device)
    outputs = predictions.left_out_outputs(model, inputs, device)
    suggestions, _ = predictions.as_labels(model, outputs)
    doubts = _doubts(model, inputs, outputs).round(4).tolist()
    suspects = [
        Suspect(each.row, label, None if each.row.position in checked else suggestion, doubt)
        for each, label, suggestion, doubt in zip(
            given, inputs.labels, suggestions, doubts, strict=True
        )
        if not each.is_confirmed
    ]
    return sorted(suspects, key=lambda suspect: -suspect.doubt)


def _doubts(model: Any, inputs: ModelInputs, outputs: predictions.Outputs) -> NDArray[np.float64]:
    """Return a number's error, or minus the log of the least likely thing that a label says."""
    y = np.asarray(inputs.y)
    if inputs.settings.kind == "number":
        return np.abs(outputs[:, 0] - y)
    codes = model.target.codes(y, model.classes_)
    if inputs.settings.kind == "labels":
        likelihood = np.where(codes, outputs, 1 - outputs).min(1)
    else:
        likelihood = outputs[np.arange(len(y)), codes]
    return -np.log(likelihood.clip(min=1e-30))
