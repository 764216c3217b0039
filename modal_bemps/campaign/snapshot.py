"""What a round notes of its model, so that ``status`` can judge it later without one."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from modal_bemps.campaign.checks import N_SAMPLED, CheckSample
from modal_bemps.campaign.columns import contents, model_rows
from modal_bemps.campaign.figures import share_changed_between
from modal_bemps.campaign.store import RoundHeader, RoundPredictions, Row, Store
from modal_bemps.campaign.training import TrainingSet, training_digest
from modal_bemps.labels.base import Outputs
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.rows.containers import Positions, Rows
from modal_bemps.rows.sampling import max_rows_to_encode

_MIN_STEP = 10
"""Of models that are fewer labels apart, only the latest is kept."""
_FOLD_SHARE = 0.15
"""A model that predicts check rows lacks this share of the labels, or twice it of many labels."""
_MANY_LABELS = 1000
_MAX_FOLDS = 5
_MIN_FOLD_SIZE = 10
_PRIOR_MISSES = 3
"""Added to a class's found and expected misses, so that a few rows don't decide their ratio."""


@dataclass(frozen=True)
class Snapshot:
    """What a round reads before it lets go of the file."""

    labelled: TrainingSet
    """All labels."""
    training: TrainingSet
    """Those that the round's model gets. An engine that can't refit goes without check rows."""
    folds: list[list[int]]
    """The check rows in ``training``, for refits to predict."""
    order: Positions
    """All positions, in the campaign's random order."""
    sample: list[Row]
    """The rows whose predictions are stored."""
    sample_inputs: Rows
    """The same rows as the model takes them."""
    sample_contents: list[str]
    is_open: NDArray[np.bool_]
    """For each of those."""
    header: RoundHeader
    class_numbers: dict[str, int]
    documents: dict[int, str]
    """The document of each sampled or labelled passage, unless the campaign is just one."""

    @classmethod
    def read(cls, store: Store) -> Self:
        """Read the labels, and choose the rows to predict."""
        settings = store.settings()
        checks = CheckSample(store)
        order = checks.order
        labelled = TrainingSet.read(store, order)
        n_labels = len(labelled.labels)
        training, held, folds = _hold_out(labelled, checks)

        size = min(N_SAMPLED, max_rows_to_encode(n_labels))
        first_open = order[checks.is_open[order]][: size // 2]
        positions = [*order[:size].tolist(), *first_open.tolist(), *checks.of_file, *held]
        drawn = store.rows_at(dict.fromkeys(positions))
        sample = [row for row in drawn if settings.can_read(row.text)]

        header = RoundHeader(
            digest=training_digest(store, checks.answers),
            model=settings.engine.identity,
            classes_digest=store.classes_digest(),
            n_labels=n_labels,
            n_rows=settings.n_rows,
            log_version=store.log_version(),
        )
        passages = store.passages([*positions, *labelled.positions])
        has_several = store.n_documents() > 1
        is_open = checks.is_open[[row.position for row in sample]]
        return cls(
            labelled,
            training,
            folds,
            order,
            sample,
            model_rows(store, sample),
            contents(store, sample),
            is_open,
            header,
            store.class_numbers(),
            {at: passage.document for at, passage in passages.items() if has_several},
        )

    def is_stored_in(self, store: Store) -> bool:
        """Tell whether the latest round had this model."""
        headers = store.round_headers()
        return bool(headers) and headers[-1].digest == self.header.digest

    def predict(self, model: Any, device: str) -> RoundPredictions | None:
        """Return what to store of the model that ``training`` gave, if it can predict."""
        if not self.training.can_predict:
            return None
        positions = [row.position for row in self.sample]
        outputs = model.label_kind.outputs(model, self.sample_inputs)
        left_out = self._left_out_outputs(model, n_columns=outputs.shape[1])

        # At a row that the model learned from, only an output without that row's label counts.
        _, in_sample, in_training = np.intersect1d(
            positions, self.training.positions, return_indices=True
        )
        is_known = ~np.isnan(left_out[in_training, 0])
        outputs[in_sample[is_known]] = left_out[in_training[is_known]]
        labels, confidences = model.label_kind.predictions(model, outputs)
        for at in in_sample[~is_known]:
            labels[at] = None
            confidences[at] = None

        open_texts = {self.sample_contents[at] for at in np.flatnonzero(self.is_open)}
        return RoundPredictions(
            positions,
            labels,
            confidences,
            held_out=self._held_out_predictions(device),
            copies=self.copies(),
            n_texts=len(open_texts) or 1,
            missed=self._expected_misses(model, outputs[self.is_open], left_out),
            of_new_documents=self._as_if_documents_were_new(device),
        )

    def unbiased_outputs(self, model: Any, device: str) -> dict[int, Outputs]:
        """Return outputs by position, at the sampled rows that nothing was fitted on the labels of.

        ``model`` is the one that ``training`` gave. Refits predict the check rows that it had.
        """
        training = self.training
        learned = set(training.positions)
        outputs = zip(self.sample, training.outputs(model, self.sample_inputs), strict=True)
        found = {row.position: output for row, output in outputs if row.position not in learned}
        for fold, refit, fold_outputs in training.cross_validate(self.folds, device):
            found.update(
                zip(fold.positions, training.in_class_order(refit, fold_outputs), strict=True)
            )
        return found

    def save(self, store: Store, predictions: RoundPredictions | None) -> None:
        """Store a round, unless the last had the same model: no change would be a false signal."""
        if predictions is None or self.is_stored_in(store):
            return
        settings = self.labelled.settings
        headers = store.round_headers()
        if len(headers) >= 2 and headers[-1].model == self.header.model:
            last_step = headers[-1].n_labels - headers[-2].n_labels
            if 0 <= last_step < min(_MIN_STEP, settings.batch_size):
                store.remove_round(headers.pop().number)
        changed = None
        if headers:
            before = store.round_predictions(headers[-1].number)
            changed = share_changed_between(before, predictions, settings.label_kind)
        store.add_round(self.header._replace(changed=changed), self.class_numbers, predictions)

    def _left_out_outputs(self, model: Any, n_columns: int) -> Outputs:
        """Return the outputs at the training rows, each without its own label, or else NaN."""
        if self.training.engine.has_left_out_predictions:
            return model.left_out_predictions()
        return np.full((len(self.training.labels), n_columns), np.nan)

    def _held_out_predictions(self, device: str) -> list[tuple[int, str | None, float | None]]:
        found: list[tuple[int, str | None, float | None]] = []
        for fold, model, outputs in self.training.cross_validate(self.folds, device):
            labels, confidences = model.label_kind.predictions(model, outputs)
            found += zip(fold.positions, labels, confidences, strict=True)
        return found

    def _as_if_documents_were_new(self, device: str) -> list[tuple[int, str | None, float | None]]:
        """Predict the sampled passages of labelled documents without those documents' labels.

        Passages of one document share its names. That helps on its open passages, but a figure for
        new rows must not count on it.
        """
        training = self.training
        learned = sorted({self.documents[at] for at in training.positions if at in self.documents})
        found: list[tuple[int, str | None, float | None]] = []
        for start in range(min(_MAX_FOLDS, len(learned))):
            fold = set(learned[start::_MAX_FOLDS])
            own = {at for at, document in self.documents.items() if document in fold}
            rows = [row for row in self.sample if row.position in own]
            others = training.without(own)
            if rows and others.can_predict:
                model = others.fit(device)
                outputs = model.label_kind.outputs(model, [row.text for row in rows])
                labels, confidences = model.label_kind.predictions(model, outputs)
                found += zip((row.position for row in rows), labels, confidences, strict=True)
            else:
                found += [(row.position, None, None) for row in rows]
        return found

    def copies(self) -> list[int]:
        """Return the sampled rows whose text the model that predicted them had from another row."""
        content_at = dict(zip(self.training.positions, self.training.contents, strict=True))
        n_labelled = Counter(content_at.values())
        # A training row was predicted without its own label, or without those of its whole fold.
        n_withheld = dict.fromkeys(content_at, 1)
        for fold in self.folds:
            in_fold = Counter(content_at[at] for at in fold)
            n_withheld |= {at: in_fold[content_at[at]] for at in fold}
        return [
            row.position
            for row, content in zip(self.sample, self.sample_contents, strict=True)
            if n_labelled[content] > n_withheld.get(row.position, 0)
        ]

    def _expected_misses(self, model: Any, at_open: Outputs, left_out: Outputs) -> dict[str, float]:
        """Return the share of open rows that have each class and won't get it.

        That is the model's expectation, corrected by how the same one fared at the labelled rows.
        """
        kind = model.label_kind
        if not (isinstance(kind, ClassLabel) and len(at_open)):
            return {}
        is_known = ~np.isnan(left_out[:, 0])
        chances = left_out[is_known]
        has_class = kind.is_labelled(self.training.y, model.classes_)[is_known]
        is_unpredicted = ~kind.is_predicted(chances)
        n_found = (has_class * is_unpredicted).sum(0) + _PRIOR_MISSES
        n_expected = (chances * is_unpredicted).sum(0) + _PRIOR_MISSES
        expected_shares = (at_open * ~kind.is_predicted(at_open)).mean(0)
        shares = expected_shares * n_found / n_expected
        return dict(zip(model.classes_.tolist(), shares.round(5).tolist(), strict=True))


def _hold_out(
    labelled: TrainingSet, checks: CheckSample
) -> tuple[TrainingSet, list[int], list[list[int]]]:
    """Keep the check rows' labels from whatever predicts them.

    Return what the round's model is fitted on, the held rows, and their folds for refits.
    """
    settings = labelled.settings
    n_labels = len(labelled.labels)
    known = set(labelled.positions)
    if labelled.engine.can_refit:
        n_drawn_soon = math.ceil(settings.batch_size * settings.check_share)
        held = [at for at in checks.to_hold_out(max(n_drawn_soon, checks.n_needed)) if at in known]
        return labelled, held, _folds(held, n_labels)
    held = [at for at in checks.to_hold_back(n_labels) if at in known]
    others = labelled.without(held)
    return others if others.can_predict else labelled, held, []


def _folds(held: list[int], n_labels: int) -> list[list[int]]:
    share = 2 * _FOLD_SHARE if n_labels >= _MANY_LABELS else _FOLD_SHARE
    fold_size = max(share * n_labels, _MIN_FOLD_SIZE)
    n_folds = min(_MAX_FOLDS, math.ceil(len(held) / fold_size))
    return [held[start::n_folds] for start in range(n_folds)]
