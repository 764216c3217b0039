"""When nearly all rows of a class have been found (Callaghan and Mueller-Hansen 2020).

The test takes the latest offers as a sample of the open rows. So only offers that were ranked for
today's class count, and an unread row that they could not have been counts as one that is missed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from modal_bemps.campaign.store import Store

RECALL = 0.95
LEVEL = 0.05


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
    settings = store.settings()
    answers = store.answers()
    offers = store.offers()
    kind = settings.label_kind
    is_hit = {at: name in kind.classes_in(label) for at, label in answers.items() if label}
    n_found = sum(is_hit.values())
    n_skipped = len(answers) - len(is_hit)

    identity = store.class_identity(name)
    sample = [each for each in offers if each.ranked_for == identity and each.position in is_hit]
    earlier = offers[: offers.index(sample[-1])] if sample else []
    passed_over = [each.position for each in earlier if each.position not in answers]
    holders = store.holders(passed_over)
    reopened = sorted(set(store.reopened()).difference(passed_over))
    is_open = np.ones(settings.n_rows, bool)
    is_open[[*answers, *passed_over, *reopened]] = False

    def finding_before(end: int) -> Finding:
        """Test on the rows before ``end``, by the offers that were ranked among all of those."""
        ranked = [is_hit[each.position] for each in sample if each.position < end <= each.n_rows]
        n_open = int(is_open[:end].sum())
        appended = (end + np.flatnonzero(is_open[end:])).tolist()
        n_unseen = n_skipped + len(passed_over) + len(appended) + len(reopened)
        p = 0.0 if len(is_hit) == settings.n_rows else p_value(n_open, n_found, ranked, n_unseen)
        p_without_unseen = p_value(n_open, n_found, ranked) if n_unseen else p
        # With more appended rows than that, a new sample is quicker than reading them.
        are_few_appended = len(appended) <= len(ranked) / 2
        return Finding(
            name,
            n_found,
            n_read=len(is_hit),
            p_value=p,
            n_ranked=len(ranked),
            n_skipped=n_skipped,
            n_passed_over=len(passed_over),
            holders=holders,
            unranked=appended + reopened,
            is_nearly_complete=p_without_unseen < LEVEL and are_few_appended,
        )

    ends = sorted({settings.n_rows, *(each.n_rows for each in sample)}, reverse=True)
    findings = map(finding_before, ends)
    return max(findings, key=lambda each: (each.is_complete, each.is_nearly_complete))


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
