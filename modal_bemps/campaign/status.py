"""Where a campaign stands. It is read from the stored state, and needs no model."""

import json
import math
import sqlite3
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from modal_bemps.campaign.rounds import pending_in
from modal_bemps.campaign.store import Settings, classes_in

_RECENT = 100


@dataclass(frozen=True)
class Accuracy:
    """The share of ``n_rows`` predictions that were right, with its 95% Wilson interval."""

    estimate: float
    low: float
    high: float
    n_rows: int
    method: str
    """How the estimate was made and how it is biased, in words to show beside it."""


@dataclass(frozen=True)
class Status:
    """A campaign's counts, and two hints of how good its model is."""

    n_rows: int
    n_labelled: int
    n_skipped: int
    n_pending: int
    counts: dict[str, int]
    """Labelled rows per class."""
    accuracy: Accuracy | None
    """None until a batch that a trained model chose has labels."""
    changes: list[float]
    """For each round of training but the first, the share of predictions that it changed."""
    model: str | None
    strategy: str
    batch_size: int


def status_in(db: sqlite3.Connection) -> Status:
    """Return the campaign's status."""
    settings = Settings.read(db)
    found = dict(db.execute("SELECT label, count(*) FROM answers GROUP BY label"))
    counts = {name: found.get(name, 0) for name in classes_in(db)}
    rounds = (
        json.loads(p) for (p,) in db.execute("SELECT predictions FROM rounds ORDER BY number")
    )
    return Status(
        n_rows=settings.n_rows,
        n_labelled=sum(counts.values()),
        n_skipped=found.get(None, 0),
        n_pending=len(pending_in(db)),
        counts=counts,
        accuracy=_accuracy(db),
        changes=[fmean(map(str.__ne__, before, after)) for before, after in pairwise(rounds)],
        model=settings.model,
        strategy=settings.strategy,
        batch_size=settings.batch_size,
    )


def _accuracy(db: sqlite3.Connection) -> Accuracy | None:
    hits = db.execute(
        "SELECT prediction = label FROM offers JOIN answers USING (position) "
        "WHERE prediction IS NOT NULL AND label IS NOT NULL ORDER BY turn DESC LIMIT ?",
        [_RECENT],
    ).fetchall()
    if not (n := len(hits)):
        return None
    share, z = fmean(hit for (hit,) in hits), 1.96
    centre = (share + z**2 / (2 * n)) / (1 + z**2 / n)
    reach = z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    method = (
        f"The model predicted each batch before it was labelled, and this compares the latest "
        f"{n} of those predictions with the labels given. Actively chosen rows bias it: they are "
        "usually harder than the rest, so accuracy on the whole file is usually higher."
    )
    return Accuracy(share, max(0, centre - reach), min(1, centre + reach), n, method)
