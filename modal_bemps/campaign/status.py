"""Where a campaign stands. It is read from the stored state, and needs no model."""

import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from modal_bemps.campaign.advice import advice, on_finding
from modal_bemps.campaign.figures import Figures
from modal_bemps.campaign.recall import Finding, finding_in
from modal_bemps.campaign.store import Hold, Store
from modal_bemps.labels import estimates
from modal_bemps.labels.metrics import WINDOW
from modal_bemps.tables.cells import folded

_MANY_SKIPS, _MANY_SKIPPED, _MUCH_UNKNOWN = 10, 0.15, 0.1


class Agreement(NamedTuple):
    """Of the rows that two people labelled: how many, how many alike, and Cohen's kappa."""

    n_rows: int
    n_agreed: int
    kappa: float | None


@dataclass(frozen=True, kw_only=True)
class Status(Figures):
    """A campaign's counts, how good its model is, and whether to go on."""

    n_rows: int
    n_labelled: int
    n_skipped: int
    n_pending: int
    counts: dict[str, int]
    """Labelled rows per class."""
    model: str | None
    strategy: str
    batch_size: int
    fine_tune: bool = False
    has_images: bool = False
    advice: str = ""
    """Whether more labels are still paying."""
    finding: Finding | None = None
    people: dict[str, int] = field(default_factory=dict)
    agreement: Agreement | None = None
    n_disputed: int = 0
    """Rows that people labelled differently, and that nobody has decided."""
    holds: list[Hold] = field(default_factory=list)
    """Who holds pending rows, how many, and until when."""
    check_share: float = 0.0

    @property
    def n_open(self) -> int:
        """Rows that are neither labelled nor skipped."""
        return self.n_rows - self.n_labelled - self.n_skipped

    @property
    def lacks_a_class(self) -> bool:
        """Whether so many rows are skipped that they need a class of their own."""
        if self.finding or not self.counts or "other" in map(folded, self.counts):
            return False
        return self.n_skipped >= max(_MANY_SKIPS, _MANY_SKIPPED * (self.n_rows - self.n_open))

    @property
    def lacks_check_rows(self) -> bool:
        """Whether the check rows lag far behind the labels, as after an import or an append."""
        if self.finding or not 0 < self.n_checks_needed < self.n_open:
            return False
        if self.accuracy is None:
            return self.n_labelled >= WINDOW / 2
        n_due = self.n_labelled * self.check_share
        return self.accuracy.unknown > _MUCH_UNKNOWN or self.accuracy.n_rows < n_due / 2 - 1


def counts_in(store: Store) -> Status:
    """Return all but the model's figures and the people's, quickly enough for every label."""
    settings, found, finder = store.settings(), store.answer_counts(), store.parser()
    n_skipped, counts = found.pop(None, 0), dict.fromkeys(store.classes(), 0)
    for label, n in found.items() if counts else ():
        for name in finder.classes_in(label or ""):
            counts[name] += n
    finding = finding_in(store, settings.find) if settings.find else None
    return Status(
        n_rows=settings.n_rows,
        n_labelled=sum(found.values()),
        n_skipped=n_skipped,
        n_pending=len(store.pending_rows()),
        counts=counts,
        model=settings.model,
        strategy=settings.strategy,
        batch_size=settings.batch_size,
        fine_tune=settings.fine_tune,
        has_images=settings.image_folder is not None,
        holds=store.holds(time.time()),
        check_share=settings.check_share,
        finding=finding,
        advice=on_finding(finding) if finding else "",
    )


def status_in(store: Store) -> Status:
    """Return the campaign's whole status."""
    status = replace(
        counts_in(store),
        **vars(Figures.read(store)),
        people=store.person_counts(),
        agreement=_agreement(store),
        n_disputed=len(store.disputed()),
    )
    return replace(status, advice=advice(status))


def _agreement(store: Store) -> Agreement | None:
    if not (pairs := store.label_pairs()):
        return None
    first, second = zip(*pairs, strict=True)
    kappa = None if store.settings().label_kind.is_numeric else estimates.kappa(first, second)
    return Agreement(len(pairs), sum(map(str.__eq__, first, second)), kappa)
