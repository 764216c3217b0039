"""When nearly all rows of a class have been found (Callaghan and Mueller-Hansen 2020).

The test takes the latest offers as a sample of the open rows. So only offers that were ranked for
today's class count, and an unread row that they could not have been counts as one that is missed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from modal_bemps.campaign.store import Store

RECALL, LEVEL = 0.95, 0.05


@dataclass(frozen=True)
class Finding:
    """How far the search for a class is."""

    name: str
    n_found: int
    n_read: int
    p_value: float
    """Of the hypothesis that recall is still under 95%."""
    n_ranked: int = 0
    """The offers that the test rests on."""
    n_skipped: int = 0
    n_passed_over: int = 0
    """Rows that were offered before the latest that were read, and still have no answer."""
    holders: list[str] = field(default_factory=list)
    """The people who hold those."""
    unranked: list[int] = field(default_factory=list, repr=False)
    """Open rows that were appended or opened again, which those offers could not have been."""
    is_nearly_complete: bool = False
    """Whether the test would pass, if none of those three kinds of row had the class."""

    @property
    def is_complete(self) -> bool:
        """Whether 95% recall is reached with 95% confidence."""
        return self.p_value < LEVEL


def finding_in(store: Store, name: str) -> Finding:
    """Return how far the search for this class is."""
    answers, offers, finder = store.answers(), store.offers(), store.parser()
    n_rows, target = store.settings().n_rows, store.class_identity(name)
    read = {at: name in finder.classes_in(label) for at, label in answers.items() if label}
    n_found, n_skipped = sum(read.values()), len(answers) - len(read)
    turns = [at for at, o in enumerate(offers) if o.ranked_for == target and o.position in read]
    passed_over = [o.position for o in offers[: max(turns, default=0)] if o.position not in answers]
    is_open = np.ones(n_rows, bool)
    reopened = sorted(set(store.reopened()).difference(passed_over))
    is_open[[*answers, *passed_over, *reopened]] = False
    holders = store.holders(passed_over)

    def finding(end: int) -> Finding:
        """Test on the rows before ``end``, by the offers that were ranked among all of those."""
        sample = (offers[turn] for turn in turns)
        ranked = [read[o.position] for o in sample if o.position < end <= o.n_rows]
        n_open, appended = int(is_open[:end].sum()), (end + np.flatnonzero(is_open[end:])).tolist()
        unranked = appended + reopened
        n_unseen = n_skipped + len(passed_over) + len(unranked)
        p = p_value(n_open, n_found, ranked, n_unseen) if len(read) < n_rows else 0.0
        is_near = p_value(n_open, n_found, ranked) < LEVEL if n_unseen else p < LEVEL
        is_near &= (
            len(appended) <= len(ranked) / 2
        )  # Or a new sample is quicker than reading those.
        others = len(ranked), n_skipped, len(passed_over), holders, unranked, is_near
        return Finding(name, n_found, len(read), p, *others)

    ends = sorted({n_rows, *(offers[turn].n_rows for turn in turns)}, reverse=True)
    return min(map(finding, ends), key=lambda f: (not f.is_complete, not f.is_nearly_complete))


def p_value(n_open: int, n_found: int, ranked: Sequence[bool], n_unseen: int = 0) -> float:
    """Test whether recall is under 95%. ``ranked`` says, in order, which offers were found.

    The last n offers count as a random sample of themselves and the ``n_open`` rows, which is
    cautious, since the model offers the likeliest. ``n_unseen`` more rows all count as missed.
    """
    n_missed = int(n_found / RECALL + 1e-9) + 1 - n_found - n_unseen
    if n_missed > n_open:
        return 0.0
    if n_missed <= 0 or not ranked or not n_found:
        return 1.0
    from scipy.stats import hypergeom  # Slow to import.

    # Of samples with k found rows, the longest is the strongest.
    n = np.flatnonzero([*ranked[::-1], True])
    k = np.arange(len(n))
    return float(np.nanmin([1, *hypergeom.cdf(k, n_open + n, n_missed + k, n)]))
