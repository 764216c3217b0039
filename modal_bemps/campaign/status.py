"""Where a campaign stands, and whether to go on. It is read from the store, and needs no model."""

import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from modal_bemps.campaign.audit import Guarantee, audit_of
from modal_bemps.campaign.engines import Engine, engine_for
from modal_bemps.campaign.figures import Accuracy, Figures, weak_label_accuracies
from modal_bemps.campaign.new_classes import EarlierLabels, earlier_labels
from modal_bemps.campaign.phrases import first_few, percent, rows
from modal_bemps.campaign.recall import Finding, finding_in
from modal_bemps.campaign.store import Hold, Store
from modal_bemps.labels import estimates
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.kinds import KINDS
from modal_bemps.labels.metrics import TOLERANCE, WINDOW
from modal_bemps.labels.spans import span_f1
from modal_bemps.tables.cells import folded

_MANY_SKIPS = 10
_MANY_SKIPS_SHARE = 0.15
_MUCH_UNKNOWN = 0.1
_MIN_LABELS = 5
"""With fewer labels than this, a class is not learned, however stable the predictions are."""
_MIN_CHECKS_FOR_A_TREND = 40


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
    """Labelled rows per class, or with spans its entities."""
    model: str | None
    strategy: str
    batch_size: int
    fine_tune: bool = False
    has_images: bool = False
    finding: Finding | None = None
    people: dict[str, int] = field(default_factory=dict)
    agreement: Agreement | None = None
    n_disputed: int = 0
    """Rows that people labelled differently, and that nobody has decided."""
    holds: list[Hold] = field(default_factory=list)
    """Who holds pending rows, how many, and until when."""
    check_share: float = 0.0
    weak_labels: dict[str, Accuracy | None] = field(default_factory=dict)
    """Each weak-label column's figure on the rows of ``new_row_accuracy``, once there are any."""
    feature_columns: list[str] = field(default_factory=list)
    guarantee: Guarantee | None = None
    """With a target accuracy."""
    kind: str = "class"
    """The name of the kind of label."""
    n_documents: int | None = None
    """How many texts were given, if long ones were cut into passages. Each of those is a row."""
    agreement_f1: float | None = None
    """With spans, the entity F1 of one person's labels against another's."""
    earlier_labels: EarlierLabels | None = None
    """The rows that wait for a review, since a class was added after their labels."""

    @property
    def label_kind(self) -> LabelKind:
        """The kind of label."""
        return KINDS[self.kind]

    @property
    def engine(self) -> Engine:
        """The kind of model that the campaign has."""
        return engine_for(self.label_kind, self.fine_tune, self.model, self.has_images)

    @property
    def n_open(self) -> int:
        """Rows that are neither labelled nor skipped."""
        return self.n_rows - self.n_labelled - self.n_skipped

    @property
    def lacks_a_class(self) -> bool:
        """Whether so many rows are skipped that they need a class of their own."""
        if self.finding or not self.counts or "other" in map(folded, self.counts):
            return False
        if self.label_kind.has_offsets:
            return False
        n_answered = self.n_labelled + self.n_skipped
        return self.n_skipped >= max(_MANY_SKIPS, _MANY_SKIPS_SHARE * n_answered)

    @property
    def should_reopen_skipped(self) -> bool:
        """Whether skipped rows keep a search or a target accuracy from its end."""
        if self.guarantee:
            return self.n_skipped > self.guarantee.n_allowed
        return bool(self.finding and self.n_skipped and not self.finding.is_complete)

    @property
    def lacks_check_rows(self) -> bool:
        """Whether the check rows lag far behind the labels, as after an import or an append."""
        if self.finding or self.guarantee or not 0 < self.n_checks_needed < self.n_open:
            return False
        if self.accuracy is None:
            return self.n_labelled >= WINDOW / 2
        n_due = self.n_labelled * self.check_share
        return self.accuracy.unknown > _MUCH_UNKNOWN or self.accuracy.n_rows < n_due / 2 - 1

    @property
    def advice(self) -> str:
        """Whether more labels are still paying, in a sentence or two."""
        if self.earlier_labels:
            return self.earlier_labels.advice
        if self.finding:
            return _advice_on_finding(self.finding)
        advice = (
            _advice_on_target(self, self.guarantee) if self.guarantee else _advice_on_labels(self)
        )
        if self.lacks_a_class:
            return (
                f"{rows(self.n_skipped)} were skipped, and the model will give rows like them a "
                f'wrong class. If they fit no class, label them all as "other". {advice}'
            )
        return advice


def counts_in(store: Store) -> Status:
    """Return all but the model's figures and the people's, quickly enough for every label."""
    settings = store.settings()
    label_counts = store.answer_counts()
    n_skipped = label_counts.pop(None, 0)
    audit = audit_of(store)
    n_documents = store.n_documents()
    return Status(
        kind=settings.kind,
        earlier_labels=earlier_labels(store),
        n_documents=n_documents if n_documents < settings.n_rows else None,
        n_rows=settings.n_rows,
        n_labelled=sum(label_counts.values()),
        n_skipped=n_skipped,
        n_pending=len(store.pending_rows()),
        counts=_class_counts(label_counts, store.classes(), settings.label_kind),
        model=settings.model,
        strategy=settings.strategy,
        batch_size=settings.batch_size,
        fine_tune=settings.fine_tune,
        has_images=settings.has_images,
        holds=store.holds(time.time()),
        check_share=settings.check_share,
        guarantee=audit.guarantee() if audit else None,
        weak_labels=dict.fromkeys(settings.weak_label_columns),
        feature_columns=settings.feature_columns,
        finding=finding_in(store, settings.find) if settings.find else None,
    )


def status_in(store: Store) -> Status:
    """Return the campaign's whole status."""
    return replace(
        counts_in(store),
        **vars(Figures.read(store)),
        weak_labels=weak_label_accuracies(store),
        people=store.person_counts(),
        agreement=_agreement(store),
        agreement_f1=agreement_f1(store),
        n_disputed=len(store.disputed()),
    )


def _class_counts(
    label_counts: dict[str | None, int], classes: list[str], kind: LabelKind
) -> dict[str, int]:
    if not classes:  # Numbers may all differ, and take long to go through.
        return {}
    counts = dict.fromkeys(classes, 0)
    for label, count in label_counts.items():
        for name in kind.classes_in(label or ""):
            counts[name] += count
    return counts


def _agreement(store: Store) -> Agreement | None:
    pairs = store.label_pairs()
    if not pairs:
        return None
    n_agreed = sum(first == second for first, second in pairs)
    if not isinstance(store.settings().label_kind, ClassLabel):
        return Agreement(len(pairs), n_agreed, kappa=None)
    firsts, seconds = zip(*pairs, strict=True)
    return Agreement(len(pairs), n_agreed, estimates.kappa(firsts, seconds))


def agreement_f1(store: Store) -> float | None:
    """Return the entity F1 of second answers against first ones, if any of them has an entity."""
    kind = store.settings().label_kind
    pairs = store.label_pairs() if kind.has_offsets else []
    firsts = [kind.value(first) for first, _ in pairs]
    seconds = [kind.value(second) for _, second in pairs]
    return span_f1(firsts, seconds) if any(firsts + seconds) else None


def _advice_on_finding(finding: Finding) -> str:
    """Say whether to stop reading, and if not, why."""
    found = f"{finding.n_found:,} of the {rows(finding.n_read)} read are {finding.name}"
    if finding.is_complete:
        return f"You can stop: {found}, which is 95% of all such rows with 95% confidence."
    holders = f" ({first_few(finding.holders)})" if finding.holders else ""
    counts = {
        "appended or opened again": len(finding.unranked),
        f"handed out and not answered{holders}": finding.n_passed_over,
        "skipped": finding.n_skipped,
    }
    unseen = " and ".join(f"the {rows(n)} {how}" for how, n in counts.items() if n)
    if finding.is_nearly_complete:
        return (
            f"Keep reading: {found}, but more may be among {unseen}. Only those are left to read."
        )
    if not finding.n_ranked:
        return (
            f"Keep reading: {found}. When to stop is judged on rows that were ranked for this "
            "class among all of today's rows, and none of those has been read yet."
        )
    also = f" More may also be among {unseen}." if unseen else ""
    return (
        f"Keep reading: {found}, and it is not yet certain enough that those are 95% of them. "
        f"That takes a long run of rows with none.{also}"
    )


def _advice_on_target(status: Status, guarantee: Guarantee) -> str:
    """Say that the file is done, or what is left to do."""
    target = percent(guarantee.target)
    if guarantee.is_met:
        return (
            f"Done. With 95% confidence, at least {target} of the {status.n_rows:,} labels are "
            f"right. People labelled {status.n_labelled:,}."
        )
    if status.should_reopen_skipped:
        return (
            f"{target} can't be reached: a skipped row counts as wrong, and {status.n_skipped:,} "
            f"are skipped where {guarantee.n_allowed:,} may be wrong. Give those rows a class."
        )
    if guarantee.is_waiting and guarantee.holders:
        holders = first_few([name or "somebody with no name" for name in guarantee.holders])
        return f"Nearly done: {target} should be reached with the rows held by {holders}."
    left = f"about {float(f'{guarantee.n_more:.2g}'):,.0f} more"
    if guarantee.is_auditing:
        return (
            f"Keep labelling: {left}, to show that {target} of the labels are right. The model's "
            "labels are fixed, and these rows check them."
        )
    restart = (
        f"{guarantee.restarted_by}, so the check starts again. " if guarantee.restarted_by else ""
    )
    return f"{restart}Keep labelling: up to {left} for {target}, and fewer as the model learns."


def _advice_on_labels(status: Status) -> str:
    if not status.n_open:
        return "Every row is labelled or skipped."
    if status.outdated_by:
        return "Keep labelling. The next round judges the model as it is now."
    if status.lacks_check_rows and status.check_share:
        return (
            f"Keep labelling. It takes {status.n_checks_needed} more check rows to judge the model."
        )
    if status.recent_change is None:
        return (
            f"Keep labelling. It takes up to {WINDOW} more labels to tell whether they still help."
        )
    return _advice_on_progress(status, *status.recent_change)


def _advice_on_progress(status: Status, n_labels: int, share_changed: float) -> str:
    evidence = f"the last {n_labels:,} labels changed {share_changed:.1%} of the predictions"
    is_stable = share_changed < TOLERANCE
    if not (is_stable or _has_levelled_off(status)):
        return f"More labels are still paying: {evidence}."
    scarce = [name for name, count in status.counts.items() if count < _MIN_LABELS]
    if scarce:
        return (
            f"Keep labelling: {evidence}, but there are under {_MIN_LABELS} labels of "
            f"{first_few(scarce)}. Search for such rows, or remove a class that doesn't occur."
        )
    if is_stable:
        rare = [name for name, score in status.scores.items() if score.is_too_rare]
        doubt = f" But the model may still miss rows of {first_few(rare)}." if rare else ""
        return f"More labels are no longer paying much: {evidence}.{doubt}"
    return (
        f"More labels may no longer be paying: {evidence}, but the check rows show no gain "
        "since the labels were half as many."
    )


def _has_levelled_off(status: Status) -> bool:
    """Tell whether the check rows show no gain since the labels were half as many."""
    now = status.new_row_accuracy
    if now is None or now.n_rows < _MIN_CHECKS_FOR_A_TREND or now.is_vague:
        return False
    earlier = [figure for n, figure in status.curve.items() if WINDOW <= n <= status.n_labelled / 2]
    if not earlier:
        return False
    rise = now.estimate - earlier[-1].estimate
    return rise >= 0 if now.metric == "RMSE" else rise <= 0
