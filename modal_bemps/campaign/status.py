"""Where a campaign stands. It is read from the stored state, and needs no model."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from modal_bemps.campaign.store import Store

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


def status_in(store: Store) -> Status:
    """Return the campaign's status."""
    settings = store.settings()
    found = store.answer_counts()
    counts = {name: found.get(name, 0) for name in store.classes()}
    rounds = store.round_predictions()
    return Status(
        n_rows=settings.n_rows,
        n_labelled=sum(counts.values()),
        n_skipped=found.get(None, 0),
        n_pending=len(store.pending_rows()),
        counts=counts,
        accuracy=_accuracy(store),
        changes=[fmean(map(str.__ne__, before, after)) for before, after in pairwise(rounds)],
        model=settings.model,
        strategy=settings.strategy,
        batch_size=settings.batch_size,
    )


def _accuracy(store: Store) -> Accuracy | None:
    hits = store.recent_matches(_RECENT)
    if not (n := len(hits)):
        return None
    from scipy.stats import binomtest  # Slow to import, and not needed before this.

    interval = binomtest(sum(hits), n).proportion_ci(method="wilson")
    method = (
        f"The model predicted each batch before it was labelled, and this compares the latest "
        f"{n} of those predictions with the labels given. Actively chosen rows bias it: they are "
        "usually harder than the rest, so accuracy on the whole file is usually higher."
    )
    return Accuracy(fmean(hits), float(interval.low), float(interval.high), n, method)
