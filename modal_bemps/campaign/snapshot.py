"""What a round notes of its model, so that ``status`` can judge it later without one."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from modal_bemps.campaign import checks, predictions
from modal_bemps.campaign.checks import CheckSample
from modal_bemps.campaign.engines import ModelInputs, digest_of
from modal_bemps.campaign.figures import share_changed_between
from modal_bemps.campaign.store import Round, RoundHeader, Row, Store
from modal_bemps.labels.base import Outputs
from modal_bemps.rows.sampling import max_rows_to_encode

_MIN_STEP = 10
"""Of models that are fewer labels apart, only the latest is kept."""
_MAX_FOLDS, _FOLD_SHARE, _MANY_LABELS = 5, 0.15, 1000
"""A model that predicts check rows lacks that share of the labels, or twice it of so many."""
_MIN_FOLD, _PRIOR_MISSES = 10, 3


@dataclass(frozen=True)
class Snapshot:
    """What a round reads before it lets go of the file."""

    inputs: ModelInputs
    training: ModelInputs
    """A fine-tuned model is too slow to fit again, so it doesn't get the check rows at all."""
    order: NDArray[np.intp]
    sample: list[Row]
    is_open: NDArray[np.bool_]
    held: list[int]
    header: RoundHeader
    class_numbers: dict[str, int]

    @classmethod
    def read(cls, store: Store) -> Self:
        """Read the labels, and choose the rows to predict."""
        settings, checked = store.settings(), CheckSample(store)
        order = checked.order
        inputs = ModelInputs.read(store, order)
        n_soon = math.ceil(settings.batch_size * settings.check_share)
        if settings.fine_tune:
            held = checked.to_hold_back(len(inputs.labels))
        else:
            held = checked.to_hold_out(max(n_soon, checked.n_needed))
        trained_on = set(inputs.positions)
        held = [at for at in held if at in trained_on]
        size = min(checks.N_SAMPLED, max_rows_to_encode(len(inputs.labels)))
        first_open = order[checked.is_open[order]][: size // 2]
        positions = [*order[:size].tolist(), *first_open.tolist(), *checked.of_file, *held]
        sample = [
            row for row in store.rows_at(dict.fromkeys(positions)) if settings.can_read(row.text)
        ]
        held_back = inputs.without(set(held)) if settings.fine_tune else inputs
        header = RoundHeader(
            digest_of(store, checked.answers),
            settings.model_name,
            store.meanings(),
            len(inputs.labels),
            settings.n_rows,
            store.log_version(),
        )
        return cls(
            inputs,
            held_back if held_back.can_predict else inputs,
            order,
            sample,
            checked.is_open[[row.position for row in sample]],
            held,
            header,
            {each.name: each.number for each in store.stored_classes()},
        )

    def is_known_to(self, store: Store) -> bool:
        """Tell whether the latest round had this model."""
        return [each.digest for each in store.round_headers()[-1:]] == [self.header.digest]

    def predict(self, model: Any, rows: list[Row]) -> Outputs:
        """Return the model's outputs at stored rows."""
        texts = [self.inputs.settings.model_input(row.text) for row in rows]
        return model.label_kind.outputs(model, texts)

    def round_of(self, model: Any, device: str) -> Round | None:
        """Return what to store of the model that ``training`` gave."""
        if not self.training.can_predict:
            return None
        settings, training = self.inputs.settings, self.training
        positions, outputs = [row.position for row in self.sample], self.predict(model, self.sample)
        _, in_sample, in_training = np.intersect1d(
            positions, training.positions, return_indices=True
        )
        left_out = np.full((len(training.labels), outputs.shape[1]), np.nan)
        if not settings.fine_tune:
            left_out = model.left_out_predictions()
        is_missing = np.isnan(left_out[in_training, 0])
        outputs[in_sample[~is_missing]] = left_out[in_training[~is_missing]]
        labels, confidences = model.label_kind.predictions(model, outputs)
        for at in in_sample[is_missing]:
            labels[at] = confidences[at] = None
        folds = [] if settings.fine_tune else self._folds()
        held_out = [
            guess
            for fold, other, found in predictions.held_out(training, folds, device)
            for guess in zip(fold, *other.label_kind.predictions(other, found), strict=True)
        ]
        open_texts = {
            row.text for row, is_open in zip(self.sample, self.is_open, strict=True) if is_open
        }
        missed = _missed(model, outputs[self.is_open], left_out, training)
        copies = self._copies(folds)
        return Round(positions, labels, confidences, held_out, copies, len(open_texts) or 1, missed)

    def save(self, store: Store, round: Round | None) -> None:
        """Store a round, unless the last had the same model: no change would be a false signal."""
        if round is None or self.is_known_to(store):
            return
        settings, headers = self.inputs.settings, store.round_headers()
        sizes = [each.n_labels for each in headers[-2:] if each.n_labels is not None]
        if len(sizes) == 2 and 0 <= sizes[1] - sizes[0] < min(_MIN_STEP, settings.batch_size):
            store.remove_round(headers.pop().number)
        header = self.header
        if headers:
            before = store.round(headers[-1].number)
            header = header._replace(
                changed=share_changed_between(before, round, settings.label_kind)
            )
        store.add_round(header, self.class_numbers, round)

    def _folds(self) -> list[list[int]]:
        n_labels = len(self.inputs.labels)
        most = n_labels * _FOLD_SHARE * (2 if n_labels >= _MANY_LABELS else 1)
        n_folds = min(_MAX_FOLDS, math.ceil(len(self.held) / max(most, _MIN_FOLD)))
        return [self.held[start::n_folds] for start in range(n_folds)]

    def _copies(self, folds: list[list[int]]) -> list[int]:
        """Return the sampled rows whose text the model that predicted them had from another row."""
        text_at = dict(zip(self.training.positions, self.training.rows, strict=True))
        counts, n_lacked = Counter(text_at.values()), dict.fromkeys(text_at, 1)
        for fold in folds:
            in_fold = Counter(text_at[at] for at in fold)
            n_lacked |= {at: in_fold[text_at[at]] for at in fold}
        as_input = self.inputs.settings.model_input
        return [at for at, _, text in self.sample if counts[as_input(text)] > n_lacked.get(at, 0)]


def _missed(model: Any, at_open: Outputs, left_out: Outputs, data: ModelInputs) -> dict[str, float]:
    """Return the share of open rows that have each class and won't get it, as the model expects.

    Its expectation is corrected by how the same one fared at the labelled rows.
    """
    if not (data.classes and len(at_open)):
        return {}
    is_known = ~np.isnan(left_out[:, 0])
    left_out, classes = left_out[is_known], model.classes_.tolist()
    has = model.label_kind.is_labelled(data.y, model.classes_)[is_known]
    is_missed = ~model.label_kind.is_predicted(left_out)
    found, expected = ((each * is_missed).sum(0) + _PRIOR_MISSES for each in (has, left_out))
    shares = (at_open * ~model.label_kind.is_predicted(at_open)).mean(0) * found / expected
    return dict(zip(classes, shares.round(5).tolist(), strict=True))
