"""The labels that a model most doubts, when it has not seen them."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modal_bemps.campaign import predictions
from modal_bemps.campaign.checks import CheckSample
from modal_bemps.campaign.engines import ModelInputs
from modal_bemps.campaign.store import Row, open_store

_FOLDS, _FOLDS_OF_MANY, _MANY_LABELS = 10, 3, 2000


class Suspect(NamedTuple):
    """A labelled row. A check row has no suggestion, since taking it would raise the accuracy."""

    row: Row
    label: str
    suggestion: str | None
    doubt: float
    is_doubted: bool
    """Whether the model finds the label unlikely, and predicts another."""


def ranked_suspects(folder: Path, device: str) -> list[Suspect]:
    """Return the labelled rows that nobody has reviewed, most doubted first."""
    with open_store(folder) as store:
        sample = CheckSample(store)
        inputs, checked = ModelInputs.read(store, sample.order), set(sample.of_file)
        given = {each.row.position: each for each in store.answered()}
    if len(set(inputs.rows)) < 2:
        return []
    # Only the few-shot model is quick enough to fit for each fold.
    inputs = replace(inputs, settings=replace(inputs.settings, fine_tune=False))
    found: list[tuple[int, str | None, float]] = []
    for fold, model, outputs in predictions.held_out(inputs, _folds(inputs), device):
        doubts = model.label_kind.doubts(model, inputs.only(set(fold)).y, outputs).round(4).tolist()
        found += zip(fold, model.label_kind.predictions(model, outputs)[0], doubts, strict=True)
    least = inputs.settings.label_kind.least_doubt([doubt for *_, doubt in found])
    suspects = []
    for at, suggestion, doubt in sorted(found, key=lambda each: (-each[2], each[0])):
        if not given[at].is_confirmed:
            label = given[at].label or ""
            is_doubted = doubt > least and suggestion != label
            shown = None if at in checked else suggestion
            suspects.append(Suspect(given[at].row, label, shown, doubt, is_doubted))
    return suspects


def _folds(inputs: ModelInputs) -> list[list[int]]:
    """Copies of a text share a fold, or each would vouch for the other's label."""
    _, texts = np.unique(np.array(inputs.rows, dtype=object), return_inverse=True)
    shuffled = np.random.default_rng(0).permutation(texts.max() + 1)[texts]
    numbers = shuffled % (_FOLDS if len(texts) < _MANY_LABELS else _FOLDS_OF_MANY)
    return [np.array(inputs.positions)[numbers == each].tolist() for each in np.unique(numbers)]
