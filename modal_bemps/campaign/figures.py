"""What the check rows say of the rounds' models, and whether that still holds for today's."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from modal_bemps.campaign.checks import CheckSample, Guess
from modal_bemps.campaign.columns import guess_parser
from modal_bemps.campaign.rows import original_table
from modal_bemps.campaign.store import RoundHeader, RoundPredictions, Store
from modal_bemps.campaign.training import training_digest
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.estimates import ClassScore
from modal_bemps.labels.metrics import window_start

_CURVE_POINTS = 12
_N_CONFUSIONS = 5
_MOST_UNKNOWN = 0.15
_DRIFT = 0.1
"""A round still speaks for today's model, until so large a share of its labels or rows differs."""


@dataclass(frozen=True)
class Accuracy:
    """A figure with its 95% interval, from ``n_rows`` check rows."""

    estimate: float
    low: float
    high: float
    n_rows: int
    method: str
    """How the estimate was made, in words to show beside it."""
    metric: str = "accuracy"
    """Or "micro F1" for several labels, "entity F1" for spans, and "RMSE" for numbers."""
    n_labels: int = 0
    """Of the model that was judged."""
    n_skipped: int = 0
    """Check rows that were skipped. With one class per row, they count as wrong."""
    unknown: float = 0.0
    """The share of the rows described that no check row stands for."""

    @property
    def is_vague(self) -> bool:
        """Whether so many rows are unknown that only the interval means anything."""
        return self.unknown > _MOST_UNKNOWN


@dataclass(frozen=True)
class Figures:
    """Everything that is known of the model."""

    accuracy: Accuracy | None = None
    """On the open rows, or on new rows if none is open."""
    new_row_accuracy: Accuracy | None = None
    is_current: bool = False
    """Whether the model that was judged has today's labels, classes and settings."""
    outdated_by: str = ""
    """What has changed so much since the last round that its figures are not given."""
    n_checks_needed: int = 0
    scores: dict[str, ClassScore] = field(default_factory=dict)
    confusions: list[tuple[str, str, int]] = field(default_factory=list)
    """The commonest errors on the check rows: the label, the prediction, and how often."""
    weak_classes: dict[str, float] = field(default_factory=dict)
    """Each class, worst first, with how many of its open rows the model expects to miss."""
    curve: dict[int, Accuracy] = field(default_factory=dict)
    """Some rounds' models by their numbers of labels, on new rows, all by today's check rows."""
    changes: list[float] = field(default_factory=list)
    """For each round of training but the first, the share of predictions that it changed."""
    recent_change: tuple[int, float] | None = None
    """A number of the last labels, and the share of predictions that they changed."""

    @classmethod
    def read(cls, store: Store) -> Self:
        """Judge the latest round, and a dozen of the earlier ones at most."""
        sample, headers = CheckSample(store), store.round_headers()
        changes = [each.changed for each in headers if each.changed is not None]
        history = _history(headers)
        if not history:
            return cls(n_checks_needed=sample.n_needed, changes=changes)
        n_labels = sum(map(bool, sample.answers.values()))
        is_current = history[-1].digest == training_digest(store, sample.answers)
        cause = "" if is_current else _outdated_by(store, history[-1], n_labels)
        if cause:
            cause = cause if sample.of_file else ""  # With no check row there was no figure.
            return cls(outdated_by=cause, n_checks_needed=sample.n_needed, changes=changes)
        *earlier, latest = (_Judge(store, sample, each) for each in _spread_out(history))
        on_new_rows = latest.accuracy(of_open=False)
        is_whole = on_new_rows is not None and not on_new_rows.is_vague
        points = [each.accuracy(of_open=False) for each in earlier] + [on_new_rows]
        known = [each for each in points if each and not each.is_vague]
        return cls(
            accuracy=latest.accuracy(of_open=True) if sample.is_open.any() else on_new_rows,
            new_row_accuracy=on_new_rows,
            is_current=is_current,
            n_checks_needed=sample.n_needed,
            scores=latest.scores() if is_whole else {},
            confusions=latest.confusions() if is_whole else [],
            weak_classes=latest.weak_classes(),
            curve={each.n_labels: each for each in known if each.n_labels <= n_labels},
            changes=changes,
            recent_change=_recent_change(store, history, latest.predictions),
        )


def weak_label_accuracies(store: Store) -> dict[str, Accuracy | None]:
    """Judge each weak-label column on the check rows that stand for the whole file."""
    settings = store.settings()
    if not settings.weak_label_columns:
        return {}
    sample = CheckSample(store)
    checked = sample.of_file
    table = original_table(store, settings, checked)
    parser = guess_parser(settings, store.classes())
    accuracies = {}
    for name in settings.weak_label_columns:
        guesses = dict(zip(checked, parser.parse_column(table[name]), strict=True))
        accuracies[name] = _accuracy_of_guesses(guesses, sample, settings.label_kind)
    return accuracies


def _accuracy_of_guesses(
    guesses: dict[int, str | None], sample: CheckSample, kind: LabelKind
) -> Accuracy | None:
    """Count skips as the model's figure does. A blank is wrong, where the kind can say how."""
    counted = [at for at in guesses if kind.skip_is_wrong or sample.answers[at]]
    n_blank = sum(guesses[at] is None for at in counted)
    checked = [at for at in counted if guesses[at] or kind.no_guess is not None]
    if not any(guesses[at] for at in checked):
        return None
    unweighed = dict.fromkeys(checked, Guess("", confidence=0, has_copy=False))
    weights = sample.weights(checked, unweighed, len(sample.is_open), of_open=False)
    labels = [sample.answers[at] or "" for at in checked]
    predicted = [guesses[at] or kind.no_guess or "" for at in checked]
    method = f"It comes from {len(checked):,} check row{'s' * (len(checked) > 1)}."
    if n_blank and kind.no_guess is None:
        method += f" It says nothing of rows like the {n_blank:,} more that have no guess."
    elif n_blank:
        method += f" {n_blank:,} of them had no guess, which counts as a miss."
    return Accuracy(
        *kind.estimate(labels, predicted, weights),
        n_rows=len(checked),
        method=method,
        metric=kind.metric,
        n_skipped=sum(sample.answers[at] is None for at in guesses),
        unknown=weights.unknown,
    )


def share_changed_between(
    before: RoundPredictions, after: RoundPredictions, kind: LabelKind
) -> float:
    """Return the share of the rows in both rounds whose prediction differs."""
    old = dict(zip(before.positions, before.predictions, strict=True))
    new = dict(zip(after.positions, after.predictions, strict=True))
    in_both = [at for at, label in new.items() if label and old.get(at)]
    if not in_both:
        return 1.0
    return kind.share_changed([old[at] for at in in_both], [new[at] for at in in_both])


class _Judge:
    """One round's predictions beside today's check rows."""

    def __init__(self, store: Store, sample: CheckSample, header: RoundHeader) -> None:
        self.predictions = store.round_predictions(header.number)
        self._sample = sample
        self._header = header
        self._kind = store.settings().label_kind
        self._classes = store.classes()
        self._at_open = _guesses(self.predictions, of_open=True)
        self._at_new = _guesses(self.predictions, of_open=False)
        self._of_file = _mostly_predicted(
            sample.of_file, set(self.predictions.positions), self._at_new
        )

    def accuracy(self, *, of_open: bool) -> Accuracy | None:
        """Return the figure for the open rows, or for new ones, if any check row gives one."""
        guesses = self._at_open if of_open else self._at_new
        drawn = self._of_file
        if of_open:
            drawn = [at for at in self._sample.of_open_rows if at in guesses]
        checked = self._judged(drawn)
        if not checked:
            return None
        weights = self._sample.weights(checked, guesses, self._header.n_rows, of_open=of_open)
        if of_open:
            n_open = int(self._sample.is_open.sum())
            weights = weights._replace(n_described=min(n_open, self.predictions.n_texts))
        n_skipped = sum(self._sample.answers[at] is None for at in drawn)
        pairs = self._pairs(checked, guesses)
        labels, predicted = zip(*pairs, strict=True)
        return Accuracy(
            *self._kind.estimate(labels, predicted, weights),
            n_rows=len(checked),
            method=self._method(pairs, n_skipped, weights.unknown, of_open),
            metric=self._kind.metric,
            n_labels=self._header.n_labels,
            n_skipped=n_skipped,
            unknown=weights.unknown,
        )

    def scores(self) -> dict[str, ClassScore]:
        """Return each class's precision and recall."""
        pairs = self._pairs(self._judged(self._of_file), self._at_new)
        if not (self._classes and pairs):
            return {}
        labels, predicted = zip(*pairs, strict=True)
        return self._kind.class_scores(self._classes, labels, predicted)

    def confusions(self) -> list[tuple[str, str, int]]:
        pairs = self._pairs(self._of_file, self._at_new) if self._kind.skip_is_wrong else []
        errors = Counter((label, guess) for label, guess in pairs if label and label != guess)
        return [(*pair, n) for pair, n in errors.most_common(_N_CONFUSIONS)]

    def weak_classes(self) -> dict[str, float]:
        n_open = int(self._sample.is_open.sum())
        if not n_open or self._header.n_rows < (1 - _DRIFT) * len(self._sample.is_open):
            return {}
        ranked = sorted(self.predictions.missed.items(), key=lambda item: -item[1])
        return {name: share * n_open for name, share in ranked if name in self._classes}

    def _judged(self, drawn: list[int]) -> list[int]:
        """Return the rows that count. A skipped row does only where it is an error."""
        return [at for at in drawn if self._kind.skip_is_wrong or self._sample.answers[at]]

    def _pairs(self, checked: list[int], guesses: dict[int, Guess]) -> list[tuple[str, str]]:
        """Return each row's label, which is empty for a skip, and its prediction."""
        return [(self._sample.answers[at] or "", guesses[at].label) for at in checked]

    def _method(
        self, pairs: list[tuple[str, str]], n_skipped: int, unknown: float, of_open: bool
    ) -> str:
        """Say how a figure was made."""
        n = len(pairs)
        sentences = [f"It comes from {n:,} check row{'s' * (n > 1)}, chosen at random."]
        if self._header.model:
            sentences.append("Each was predicted by a model that had not seen its label.")
        else:
            sentences.append(
                "An earlier version of modal-bemps judged it, and may have flattered it."
            )
        if self.predictions.of_new_documents and of_open:
            sentences.append("As at the open rows, it may have seen other parts of the document.")
        elif self.predictions.of_new_documents:
            sentences.append("Nor had it seen any other passage of the same document.")
        if self._kind.is_numeric:
            spread = np.std([self._kind.value(label) for label, _ in pairs])
            sentences.append(f"The labels have a standard deviation of {spread:.3g}.")
        if n_skipped and self._kind.skip_is_wrong:
            n_hits = sum(label == guess for label, guess in pairs)
            sentences.append(f"{n_skipped:,} of them were skipped, and count as wrong.")
            n_labelled = n - n_skipped
            if n_labelled:
                sentences.append(f"Of the other {n_labelled:,}, it had {n_hits:,} right.")
        elif n_skipped:
            sentences.append(
                f"It says nothing of rows like the {n_skipped:,} more that were skipped."
            )
        if unknown >= 0.05:
            sentences.append(
                f"No check row stands yet for {unknown:.0%} of the rows, because rows were "
                "appended, opened again or left blank. The interval allows for any result there."
            )
        return " ".join(sentences)


def _guesses(stored: RoundPredictions, *, of_open: bool) -> dict[int, Guess]:
    """Return a round's predictions by position. A refit's takes the place of the model's own."""
    sampled = zip(stored.positions, stored.predictions, stored.confidences, strict=True)
    refitted = [*stored.held_out, *(() if of_open else stored.of_new_documents)]
    found = {at: (label, confidence) for at, label, confidence in [*sampled, *refitted]}
    copies = set(stored.copies)
    return {
        at: Guess(label, confidence or 0, at in copies)
        for at, (label, confidence) in found.items()
        if label
    }


def _mostly_predicted(rows: list[int], sampled: set[int], guesses: dict[int, Guess]) -> list[int]:
    """Return the first rows, as far as few are missing because the model was trained on them."""
    rows = [at for at in rows if at in sampled]
    share_known = np.cumsum([at in guesses for at in rows]) / np.arange(1, len(rows) + 1)
    end = np.flatnonzero(share_known >= 1 - _DRIFT).max(initial=-1) + 1
    return [at for at in rows[:end] if at in guesses]


def _history(headers: list[RoundHeader]) -> list[RoundHeader]:
    """Return the rounds that led to the last: those of its model, each with fewer labels."""
    history: list[RoundHeader] = []
    for each in reversed(headers):
        if history and each.model != history[-1].model:
            break
        if not history or each.n_labels < history[-1].n_labels:
            history.append(each)
    return history[::-1]


def _spread_out(history: list[RoundHeader]) -> list[RoundHeader]:
    steps = np.linspace(0, len(history) - 1, min(len(history), _CURVE_POINTS))
    return [history[round(step)] for step in steps]


def _outdated_by(store: Store, latest: RoundHeader, n_labels_now: int) -> str:
    """Say what has changed so much that the latest round no longer speaks for today's model."""
    settings = store.settings()
    if latest.model not in ("", settings.engine.identity):
        return "The model has changed"
    if latest.classes_digest not in (None, store.classes_digest()):
        return "The classes have changed"
    n_lost = latest.n_labels - n_labels_now
    n_changed = store.n_changed_since(latest.log_version)
    if max(n_lost, n_changed) > max(settings.batch_size, _DRIFT * latest.n_labels):
        return "Many labels have changed"
    return ""


def _recent_change(
    store: Store, history: list[RoundHeader], latest: RoundPredictions
) -> tuple[int, float] | None:
    """Return a number of the last labels, and the share of predictions that they changed."""
    settings = store.settings()
    digest = store.classes_digest()
    least = (1 - _DRIFT) * settings.n_rows
    alike = [each for each in history if each.classes_digest == digest and each.n_rows >= least]
    sizes = [each.n_labels for each in alike]
    start = window_start(sizes)
    if start is None:
        return None
    earlier = store.round_predictions(alike[start].number)
    return sizes[-1] - sizes[start], share_changed_between(earlier, latest, settings.label_kind)
