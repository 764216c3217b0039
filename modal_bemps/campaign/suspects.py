"""The labels that a model most doubts, when it has not seen them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from modal_bemps.campaign.checks import CheckSample
from modal_bemps.campaign.new_classes import earlier_labels
from modal_bemps.campaign.store import Row, open_store
from modal_bemps.campaign.training import TrainingSet

_N_FOLDS = 10
_N_FOLDS_OF_MANY_LABELS = 3
_MANY_LABELS = 2000


class Suspect(NamedTuple):
    """A labelled row. A check row has no suggestion, since taking it would raise the accuracy."""

    row: Row
    label: str
    suggestion: str | None
    doubt: float
    is_doubted: bool
    """Whether the model finds the label unlikely, and predicts another."""


def lacking_new_classes(folder: Path) -> list[Suspect]:
    """Return the rows that were labelled before a class was added. No model can rank those."""
    with open_store(folder) as store:
        earlier = earlier_labels(store)
        answered = store.answered(earlier.positions) if earlier else []
    return [Suspect(each.row, each.label or "", None, np.nan, is_doubted=True) for each in answered]


def ranked_suspects(folder: Path, device: str) -> list[Suspect]:
    """Return the labelled rows that nobody has reviewed, most doubted first."""
    with open_store(folder) as store:
        checks = CheckSample(store)
        labelled = TrainingSet.read(store, checks.order).with_quick_engine()
        answered = {each.row.position: each for each in store.answered()}
    if len(set(labelled.contents)) < 2:
        return []

    doubts: dict[int, float] = {}
    predictions: dict[int, str | None] = {}
    for fold, model, outputs in labelled.cross_validate(_folds(labelled), device):
        fold_doubts = model.label_kind.doubts(model, fold.y, outputs).round(4).tolist()
        fold_predictions = model.label_kind.predictions(model, outputs).labels
        doubts.update(zip(fold.positions, fold_doubts, strict=True))
        predictions.update(zip(fold.positions, fold_predictions, strict=True))

    least_doubt = labelled.settings.label_kind.least_doubt(list(doubts.values()))
    check_rows = set(checks.of_file)
    suspects = []
    for at in sorted(doubts, key=lambda at: (-doubts[at], at)):
        if answered[at].is_confirmed:
            continue
        label = answered[at].label or ""
        is_doubted = doubts[at] > least_doubt and predictions[at] != label
        suggestion = None if at in check_rows else predictions[at]
        suspects.append(Suspect(answered[at].row, label, suggestion, doubts[at], is_doubted))
    return suspects


def _folds(labelled: TrainingSet) -> list[list[int]]:
    """Split the positions. Copies of a text share a fold, or each would vouch for the other."""
    n_folds = _N_FOLDS if len(labelled.contents) < _MANY_LABELS else _N_FOLDS_OF_MANY_LABELS
    texts, text_numbers = np.unique(np.array(labelled.contents, dtype=object), return_inverse=True)
    fold_of_text = np.random.default_rng(0).permutation(len(texts)) % n_folds
    fold_of_row = fold_of_text[text_numbers]
    positions = np.array(labelled.positions)
    return [positions[fold_of_row == fold].tolist() for fold in np.unique(fold_of_row)]
