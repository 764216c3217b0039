"""Whether a file is predicted faster by a cascade, and how well that agrees with the full model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from modal_bemps.campaign.settings import Settings
from modal_bemps.labels.estimates import Interval, SampleWeights, accuracy
from modal_bemps.rows.containers import Rows, count, join, take

AGREEMENT = 0.99
MIN_TAUGHT = 2000
MAX_TAUGHT = 4000
"""The students learn from a fifteenth of the rows, within these limits."""
N_CHECKED = 1000
_MAX_COST = 0.85
"""Of the full model's time per row. Above it the saving isn't worth any disagreement."""


class FastModel(NamedTuple):
    """What predicts the file, and a sentence about it."""

    model: Any
    agreement: Interval | None
    """With the full model, on held-out rows. None where the full model predicts every row."""
    note: str


def fast_model(model: Any, settings: Settings, parts: Iterable[Rows]) -> FastModel:
    """Return a cascade for the rows in these parts, or the model itself if that is as fast."""
    from modal_bemps.fewshot.cascade import Cascade  # torch is slow to import.

    if settings.has_images or not settings.has_one_class:
        return _full(model, "cheaper ones are only for texts with one class each")
    sample, n_rows = _random_rows(parts, MAX_TAUGHT + N_CHECKED)
    n_taught = int(np.clip(n_rows // 15, MIN_TAUGHT, MAX_TAUGHT))
    if n_rows < 1.5 * (n_taught + N_CHECKED):
        return _full(model, "there are too few for cheaper ones to save time")

    cascade = Cascade.fit(model, take(sample, np.arange(n_taught)))
    if cascade.cost > _MAX_COST:
        return _full(cascade.without_students(), "cheaper ones can't answer enough of them")
    cascade, agrees = cascade.checked_on(take(sample, np.arange(N_CHECKED) + n_taught))
    agreement = accuracy(agrees, SampleWeights(np.full(N_CHECKED, 1 / N_CHECKED)))
    measured = (
        f"agreed with it on {agrees.mean():.1%} of {N_CHECKED:,} held-out rows "
        f"(95% interval {agreement.low:.1%} to {agreement.high:.1%})"
    )
    if agreement.high < AGREEMENT:
        return _full(cascade.without_students(), f"cheaper ones only {measured}")
    note = f"The full model left the easy rows to cheaper ones. The result {measured}."
    return FastModel(cascade, agreement, note)


def _full(model: Any, reason: str) -> FastModel:
    return FastModel(model, None, f"The full model predicted every row, since {reason}.")


def _random_rows(parts: Iterable[Rows], size: int) -> tuple[Rows, int]:
    """Return a uniform sample of all parts in random order, and how many rows there were."""
    rng = np.random.default_rng(0)
    sample = None
    ranks = np.zeros(0)
    n_rows = 0
    for part in parts:
        n_rows += count(part)
        ranks = np.concatenate([ranks, rng.random(count(part))])
        kept = np.argsort(ranks)[:size]
        sample = take(part if sample is None else join(sample, part), kept)
        ranks = ranks[kept]
    return sample, n_rows
