"""Labelling a whole file to a target accuracy: when to freeze the model, and what to ask then.

People's labels count as right, and skipped rows as wrong. Once the model is good enough, its
predictions for the open rows are frozen, and ``betting`` tests that few enough of them are wrong.
"""

import math
import time
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from modal_bemps.campaign import betting
from modal_bemps.campaign.betting import Floats, Plan, Steps
from modal_bemps.campaign.store import FrozenRow, Offer, Store

_MIN_LABELS = 50
"""Before so many, the model's doubts are a guess."""
_OUTRIGHT_TO_FREEZE = 0.01
"""The model is frozen once the audit would first label no more than this share of the rows."""
_MIN_UNFROZEN_TO_RESTART = 30
"""New rows are labelled outright, unless they are more than this, and than the audit has drawn."""
_MAX_DOUBTS_TO_ESTIMATE = 20_000
_MIN_BATCH = 5


@dataclass(frozen=True)
class Guarantee:
    """How far the campaign is from a file in which ``target`` of the labels are right."""

    target: float
    is_met: bool
    """Whether that holds, with 95% confidence."""
    n_more: int
    """An estimate of the labels that it still takes."""
    is_auditing: bool = False
    """Whether the predictions are frozen, and are being checked."""
    n_allowed: int = 0
    """The rows that may be wrong."""
    restarted_by: str = ""
    """Why an earlier audit no longer counts."""
    holders: list[str] = field(default_factory=list)
    """The people who hold rows that the audit waits for. No name is ""."""
    is_waiting: bool = False
    """Whether the rows that are handed out should be enough."""


class Audit:
    """A campaign's way to its target accuracy, at one moment."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._settings = store.settings()
        self._header = store.audit_header()
        self.target = self._settings.target_accuracy
        counts = store.answer_counts()
        self._n_labels = sum(counts.values()) - counts.get(None, 0)
        self._n_open = self._settings.n_rows - sum(counts.values())
        self.n_allowed = math.floor((1 - self.target) * self._settings.n_rows + 1e-6)
        self._budget = self.n_allowed - counts.get(None, 0)
        """How many of the open rows may be wrong."""

    @property
    def is_running(self) -> bool:
        """Whether there are frozen predictions that still stand for the open rows."""
        return self._header is not None and not self._restarted_by

    @cached_property
    def is_met(self) -> bool:
        """Whether the file is as accurate as it should be, with 95% confidence."""
        if self._n_open <= self._budget:
            return True
        if not self.is_running or self._frozen_budget < 0:
            return False
        # A bet depends on all rows that left before it, so the first open one ends the evidence.
        is_open = [row.position not in self._is_wrong for row in self._steps]
        known = self._steps[: is_open.index(True)] if any(is_open) else self._steps
        n_found = sum(self._is_wrong.values())
        return self._as_steps(known).rule_out(self._frozen_budget + 1 + n_found)

    @property
    def needs_model(self) -> bool:
        """Whether the next rows come from a fitted model, and not from the frozen predictions."""
        return not (self.is_running or self.is_met)

    @property
    def wants_rows(self) -> bool:
        """Whether more rows should be offered than are pending."""
        if self.is_met:
            return False
        return not self.is_running or bool(self._next_positions or self._estimated_plan.n_labels)

    def guarantee(self) -> Guarantee:
        """Say where the campaign stands."""
        if self.is_met:
            return Guarantee(self.target, True, 0, self.is_running, self.n_allowed)
        if not self.is_running:
            n_more = max(1, self._plan_from_latest_round().n_labels)
            return Guarantee(self.target, False, n_more, False, self.n_allowed, self._restarted_by)
        pending = [row.position for row in self._store.pending_rows()]
        n_more = self._estimated_plan.n_labels + len({*pending, *self._next_positions})
        return Guarantee(
            self.target,
            is_met=False,
            n_more=max(1, min(n_more, self._n_open)),
            is_auditing=True,
            n_allowed=self.n_allowed,
            holders=[hold.person for hold in self._store.holds(time.time())],
            is_waiting=not self.wants_rows,
        )

    def should_freeze(self, doubts: Floats) -> bool:
        """Tell whether checking beats learning, given today's doubts at a sample of open rows."""
        if self._n_labels < _MIN_LABELS or self._budget < 0:
            return False
        plan = self._plan_before_audit(doubts)
        return bool(plan.n_draws) and plan.n_outright <= _OUTRIGHT_TO_FREEZE * self._settings.n_rows

    def offer(self, size: int) -> None:
        """Offer the running audit's next rows: at most so many, and none if enough are pending."""
        if self._next_positions:
            self._add_offers(self._next_positions[:size])
            return
        positions, doubts = self._free_rows(stride=1)
        plan = self._plan(doubts, len(doubts))
        if not plan.n_labels:
            return
        if plan.n_outright:
            most_doubted = np.argsort(-doubts, kind="stable")[: min(size, plan.n_outright)]
            draws = [betting.Draw(place, chance=1, stake=0) for place in most_doubted]
        else:
            assert self._header is not None
            seed = [self._settings.random_state, self._header.log_version, len(self._steps)]
            size = min(size, max(plan.n_draws, _MIN_BATCH))
            draws = betting.draw(doubts, plan, size, np.random.default_rng(seed))
        chosen = [(positions[place], chance, stake) for place, chance, stake in draws]
        self._store.add_audit_steps(chosen)
        self._add_offers([position for position, _, _ in chosen])

    def _add_offers(self, positions: list[int]) -> None:
        n_rows = self._settings.n_rows
        self._store.add_offers(Offer(position, None, "audit", n_rows) for position in positions)

    @cached_property
    def _restarted_by(self) -> str:
        if self._header is None:
            return ""
        if self._header.classes_digest != self._store.classes_digest():
            return "The classes have changed"
        n_drawn = sum(bool(row.stake) for row in self._steps)
        if self._n_unfrozen > max(_MIN_UNFROZEN_TO_RESTART, n_drawn):
            return "Many rows were appended or opened again"
        return ""

    @cached_property
    def _n_unfrozen(self) -> int:
        """The open rows that have no frozen prediction. They count as wrong."""
        return self._n_open - self._store.n_open_frozen_rows()

    @property
    def _frozen_budget(self) -> int:
        """How many of the open frozen rows may be wrong today."""
        return self._budget - self._n_unfrozen

    @cached_property
    def _used(self) -> list[FrozenRow]:
        """The frozen rows that were offered or answered. Those with a step come first, in order."""
        return self._store.used_frozen_rows()

    @cached_property
    def _steps(self) -> list[FrozenRow]:
        return [row for row in self._used if row.step is not None]

    @cached_property
    def _is_wrong(self) -> dict[int, bool]:
        """Whether each answered frozen row's prediction was wrong. An open row is no key."""
        answers = self._store.answers([row.position for row in self._used])
        is_wrong = {
            row.position: answers[row.position] != row.prediction
            for row in self._used
            if row.position in answers
        }
        # A review finds only the labels that the model disputes, so it would flatter the model.
        drawn = {row.position: row.prediction for row in self._steps if row.stake}
        assert self._header is not None
        for position, label in self._store.first_labels(drawn, self._header.log_version).items():
            if position in is_wrong and label != drawn[position]:
                is_wrong[position] = True
        return is_wrong

    @cached_property
    def _next_positions(self) -> list[int]:
        """The open rows that the audit can't do without, and that no batch has."""
        needed = [row.position for row in self._steps if row.position not in self._is_wrong]
        if self._n_unfrozen:
            needed += self._store.open_unfrozen_positions()
        offered = {offer.position for offer in self._store.offers(needed)}
        return [position for position in needed if position not in offered]

    @cached_property
    def _estimated_plan(self) -> Plan:
        stride = math.ceil(self._n_open / _MAX_DOUBTS_TO_ESTIMATE)
        _, doubts = self._free_rows(stride)
        n_pending = sum(row.position not in self._is_wrong for row in self._used)
        return self._plan(doubts, self._n_open - self._n_unfrozen - n_pending)

    def _free_rows(self, stride: int) -> tuple[list[int], Floats]:
        """Return the frozen rows that can be drawn, with doubts that fit the errors so far."""
        doubts = self._store.free_frozen_doubts(stride)
        return list(doubts), self._corrected(list(doubts.values()))

    def _corrected(self, doubts: list[float]) -> Floats:
        seen = [row.doubt for row in self._used if row.position in self._is_wrong]
        return betting.corrected(np.array(doubts), np.array(seen), sum(self._is_wrong.values()))

    def _plan(self, doubts: Floats, n_free: int) -> Plan:
        """Plan as if unfrozen rows were labelled, and pending ones as their doubts expect."""
        steps = self._as_steps(self._used)
        log_wealth = steps.log_wealth(max(self._budget, 0) + 1 + steps.is_wrong.sum())[-1]
        if self._budget >= 0 and log_wealth >= betting.LOG_WEALTH_TO_WIN:
            return Plan(0, 0)
        return betting.plan(doubts, self._budget, log_wealth, steps.stakes.sum(), n_free)

    def _as_steps(self, rows: list[FrozenRow]) -> Steps:
        """Return the rows' bets. One that has no answer is wrong by the share that is expected."""
        expected = self._corrected([row.doubt for row in rows]).tolist()
        pairs = zip(rows, expected, strict=True)
        is_wrong = [self._is_wrong.get(row.position, doubt) for row, doubt in pairs]
        chances = np.array([row.chance or 1.0 for row in rows])
        stakes = np.array([row.stake or 0.0 for row in rows])
        return Steps(np.array(is_wrong, float), chances, stakes)

    def _plan_from_latest_round(self) -> Plan:
        headers = self._store.round_headers()
        doubts = []
        if headers:
            latest = self._store.round_predictions(headers[-1].number)
            answered = self._store.answers(latest.positions)
            sampled = zip(latest.positions, latest.confidences, strict=True)
            doubts = [1 - sure for at, sure in sampled if at not in answered and sure is not None]
        return self._plan_before_audit(np.array(doubts))

    def _plan_before_audit(self, doubts: Floats) -> Plan:
        corrected = betting.corrected(doubts, seen_doubts=np.zeros(0), n_found=0)
        return betting.plan(corrected, self._budget, n_rows=self._n_open)


def audit_of(store: Store) -> Audit | None:
    """Return the campaign's audit, if it has a target accuracy."""
    return Audit(store) if store.settings().target_accuracy else None
