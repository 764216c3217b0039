"""The confidence above which predictions are accurate enough to act on.

Thresholds are tested from a high one down, each by the exact binomial on the check rows above it,
until one fails. Testing in a fixed order needs no correction (Learn then Test, Angelopoulos et al.
2021), as long as the check rows' labels have no say in that order.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, pdtr

from modal_bemps.campaign.betting import LEVEL, Floats
from modal_bemps.campaign.checks import MAX_CHECKED, N_SAMPLED, CheckSample
from modal_bemps.campaign.snapshot import Snapshot
from modal_bemps.campaign.store import open_store
from modal_bemps.runtime.arguments import check_accuracy

_SURPRISE_RATE = 0.005
"""How often people are expected to differ from a model that is sure."""
_PRIOR_ROWS = 30
"""The model's own expectation counts for so many check rows, in saying how many are needed."""


class Threshold(NamedTuple):
    """From this confidence on, predictions are right at least ``min_accuracy`` of the time."""

    min_accuracy: float
    confidence: float
    """Infinite if the check rows can't show that of any predictions."""
    share: float
    """Of rows like the campaign's that reach it."""
    n_checks: int
    n_more: int | None = 0
    """About how many more check rows it would take, or None if the file has too few."""


def model_and_threshold(folder: Path, min_accuracy: float, device: str) -> tuple[Any, Threshold]:
    """Return the model, and the threshold that holds for it with 95% confidence."""
    min_accuracy = check_accuracy("min_accuracy", min_accuracy)
    with open_store(folder) as store:
        store.settings().check_has_one_class("A threshold for accurate predictions")
        snapshot = Snapshot.read(store)
        checks = CheckSample(store)
    snapshot.training.check_can_predict()
    model = snapshot.training.fit(device)
    outputs = snapshot.unbiased_outputs(model, device)
    classes = list(snapshot.labelled.classes)

    confidences = []
    is_wrong = []
    for position in checks.uniform_sample():
        if position not in outputs:  # The model learned from it. The rows before are a sample.
            if checks.answers.get(position) and not snapshot.training.engine.can_refit:
                break
            continue
        confidences.append(_confidence(outputs[position]))
        # A row that was skipped, or left blank, counts as wrong.
        is_wrong.append(classes[outputs[position].argmax()] != checks.answers.get(position))

    sampled = [
        _confidence(outputs[at]) for at in snapshot.order[:N_SAMPLED].tolist() if at in outputs
    ]
    found = np.array(confidences), np.array(is_wrong, bool)
    lowest = lowest_safe_confidence(*found, min_accuracy)
    share = float(np.mean(np.array(sampled) >= lowest)) if sampled else 0.0
    n_more = 0 if math.isfinite(lowest) else _n_more(np.array(sampled), *found, min_accuracy)
    if n_more and n_more > checks.is_open.sum():
        n_more = None
    return model, Threshold(min_accuracy, lowest, share, len(is_wrong), n_more)


def lowest_safe_confidence(
    confidences: Floats, is_wrong: NDArray[np.bool_], min_accuracy: float
) -> float:
    """Return the lowest threshold that these check rows vouch for, or infinity."""
    order = np.argsort(-confidences, kind="stable")
    descending = confidences[order]
    n_wrong = is_wrong[order].cumsum()
    # A threshold can't split ties.
    sizes = np.flatnonzero(np.diff(descending, append=-1)) + 1
    allowed = _errors_allowed(sizes, min_accuracy)
    # Of the sizes that allow as many errors, the smallest has the fewest.
    is_tested = (allowed >= 0) & (np.diff(allowed, prepend=-1) > 0)
    if not is_tested.any():
        return math.inf
    is_tested[-1] = True
    sizes = sizes[is_tested]
    allowed = allowed[is_tested]
    # One early failure ends the search, so start where the model itself expects a pass most.
    expected = (1 - descending + _SURPRISE_RATE).cumsum()[sizes - 1]
    start = pdtr(allowed, expected).argmax()

    lowest = math.inf
    for size, most in zip(sizes[start:], allowed[start:], strict=True):
        if n_wrong[size - 1] > most:
            break
        lowest = float(descending[size - 1])
    return lowest


def _confidence(probabilities: Floats) -> float:
    """Return it as a table of predictions shows it, so that the threshold holds for that column."""
    return float(probabilities.max().round(4))


def _errors_allowed(sizes: NDArray[np.intp], min_accuracy: float) -> NDArray[np.intp]:
    """Return the most errors among so many rows that still show the accuracy, or -1."""
    most = int(sizes.max(initial=0) * (1 - min_accuracy)) + 1
    errors = np.arange(most)[:, None]
    passes = bdtr(np.minimum(errors, sizes), sizes, 1 - min_accuracy) <= LEVEL
    return passes.sum(0) - 1


def _n_more(
    sampled: Floats, confidences: Floats, is_wrong: NDArray[np.bool_], min_accuracy: float
) -> int | None:
    """Return about how many more check rows would vouch for some of the surest rows."""
    sizes = np.unique(np.geomspace(1, MAX_CHECKED, 200).astype(np.intp))
    allowed = _errors_allowed(sizes, min_accuracy)
    needed = []
    for share in np.linspace(0.1, 1, 10) if len(sampled) else ():
        lowest = np.quantile(sampled, max(0, 1 - share))
        expected = np.mean(1 - sampled[sampled >= lowest]) + _SURPRISE_RATE
        above = is_wrong[confidences >= lowest]
        rate = (above.sum() + _PRIOR_ROWS * expected) / (len(above) + _PRIOR_ROWS)
        is_enough = (sizes * rate <= allowed + 0.3) & (allowed >= above.sum())
        needed += (sizes[is_enough][:1] / share).tolist()
    if not needed or min(needed) > MAX_CHECKED:
        return None
    return 10 * math.ceil(max(min(needed) - len(is_wrong), len(is_wrong) / 5, 1) / 10)
