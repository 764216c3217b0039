"""How a campaign's labels were made, for the method section of a paper."""

import math
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from modal_bemps.campaign import phrases
from modal_bemps.campaign.status import agreement_f1
from modal_bemps.campaign.store import Reason, Store
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.estimates import Interval

_LIBRARIES = ("modal_bemps", "torch", "transformers", "scikit-learn")
_REASONS: dict[Reason | None, str] = {
    "pick": "picked by a strategy",
    "check": "drawn at random as check rows",
    "find": "ranked as likely to have a class",
    "audit": "chosen by the audit",
    None: "brought in with a file, or chosen by people",
}
_N_JACKKNIFE_GROUPS = 20
_LEVELS_PER_STD = 50


class Method(NamedTuple):
    """Facts about a campaign, each under its heading, and the classes' descriptions."""

    facts: dict[str, str]
    classes: dict[str, str | None]


def method_of(store: Store) -> Method:
    """Return what a reader needs to judge the labels, and to repeat the work."""
    settings = store.settings()
    engine = settings.engine
    reasons = {offer.position: offer.reason for offer in store.offers()}
    counts = Counter(reasons.get(position) for position in store.answers())
    chosen = [f"{counts[key]:,} {words}" for key, words in _REASONS.items() if counts[key]]
    facts = {
        "Versions, when this was written": ", ".join(f"{n} {version(n)}" for n in _LIBRARIES),
        "Seed": str(settings.random_state),
        "Model": engine.name,
        "Encoders": ", ".join(engine.encoder_names()),
        "Weak labels": ", ".join(settings.weak_label_columns),
        "Features": ", ".join(settings.feature_columns),
        "Strategy, today": f"{settings.strategy}, in batches of {settings.batch_size}",
        "Answered rows": "; ".join(chosen),
        "Agreement": _agreement(store),
    }
    return Method({name: fact for name, fact in facts.items() if fact}, store.descriptions())


def _agreement(store: Store) -> str:
    states = store.states(store.answered_by_several())
    units = [[answer.label or "" for answer in state.labelled] for _, state in states]
    units = [labels for labels in units if len(labels) > 1]
    if not units:
        return "No row was labelled by two people."
    kind = store.settings().label_kind
    rows = f"{phrases.rows(len(units))} that several people labelled"
    if kind.has_offsets:
        f1 = agreement_f1(store)
        return f"Entity F1 between people is {'unknown' if f1 is None else f'{f1:.2f}'}, on {rows}."
    found = krippendorff_alpha(units, kind)
    if found is None:
        return f"Krippendorff's alpha needs more than the {rows}, or labels that vary."
    level = "interval" if kind.is_numeric else "nominal"
    return (
        f"Krippendorff's alpha ({level}) is {found.estimate:.2f} (95% interval {found.low:.2f} to "
        f"{found.high:.2f}), on {rows}."
    )


def krippendorff_alpha(units: Sequence[Sequence[str]], kind: LabelKind) -> Interval | None:
    """Return alpha for each row's labels, with a jackknife interval, or None if it has no value."""
    from nltk.metrics import AnnotationTask, binary_distance, interval_distance  # Slow to import.

    counts = Counter(label for labels in units for label in labels)
    if len(units) < 2 or len(counts) < 2:
        return None
    values: dict[str, object] = {label: label for label in counts}
    if kind.is_numeric:  # NLTK's time grows with the square of the distinct values.
        step = np.std([float(label) for label in counts]) / _LEVELS_PER_STD
        values = {label: round(float(label) / step) for label in counts}

    def alpha(rows: Sequence[Sequence[str]]) -> float:
        data = [
            (person, row, values[label])
            for row, labels in enumerate(rows)
            for person, label in enumerate(labels)
        ]
        distance = interval_distance if kind.is_numeric else binary_distance
        return float(AnnotationTask(data, distance).alpha())

    # One made-up disagreement, or a few rows with none would look like certainty.
    padded = [*units, [label for label, _ in counts.most_common(2)]]
    n = min(_N_JACKKNIFE_GROUPS, len(padded))
    left_out = [alpha([row for at, row in enumerate(padded) if at % n != k]) for k in range(n)]
    margin = float(stdtrit(n - 1, 0.975) * math.sqrt(n - 1) * np.std(left_out))
    estimate = alpha(units)
    return Interval(estimate, max(-1, alpha(padded) - margin), min(1, estimate + margin))
