"""What a pool's weak labels give before any label, and how a fit then takes them in."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.gaussian_process import Fit, GaussianProcess, LabelledData
from modal_bemps.fewshot.names import ramp
from modal_bemps.fewshot.posterior import Points, Posterior
from modal_bemps.fewshot.stacking import STACKERS, ColumnStatistics, LabelledEvidence, Stacker
from modal_bemps.fewshot.tables import Table
from modal_bemps.fewshot.unlabelled import UnlabelledData
from modal_bemps.fewshot.views import RowKind, keys_of
from modal_bemps.fewshot.weak_labels import (
    Evidence,
    GuessReader,
    GuessSmoother,
    WeakLabelModel,
    signed_keys,
)

_MIN_ROWS_TO_SMOOTH = 10
_MAX_INDUCING = 1500
_PREDICTABLE_Z = (2.0, 5.0)
"""Smoothed guesses whose correlation with the guesses has such a z-score are better than chance."""
_N_CORRECTED_ROWS = 500
"""So many of the pool's rows show, in each round, what to predict for rows without a guess."""


@dataclass(frozen=True)
class PoolGuesses:
    """All that is learned from weak labels alone. It is the same in every round."""

    row_kind: RowKind
    reader: GuessReader
    stacker: Stacker
    smoother: GuessSmoother | None = None
    sample: tuple[Table, Features, Evidence] | None = None
    """Some of the pool's rows."""

    @classmethod
    def without_pool(
        cls, reader: GuessReader, rows: Table, row_kind: RowKind, device: torch.device
    ) -> Self:
        """Follow the guesses. The rows at hand show only the scale of guessed numbers."""
        reader, columns = _read_columns(reader, rows, device)
        return cls(row_kind, reader, STACKERS[reader.label_kind.name](columns, None))

    @classmethod
    def fit(
        cls,
        reader: GuessReader,
        rows: Table,
        row_kind: RowKind,
        pool: UnlabelledData,
        before_labels: Posterior,
    ) -> Self:
        """Smooth the guesses of the pool's ``rows``, and compare them with the classes' names."""
        device = pool.features.device
        reader, columns = _read_columns(reader, rows, device)
        keys = keys_of(row_kind, rows)
        smoother = None
        smoothed = None
        if len(np.unique(keys)) >= _MIN_ROWS_TO_SMOOTH:
            if reader.label_kind.is_numeric:
                targets = (columns.values - columns.means).nan_to_num(0)
            else:  # Where a rule is silent, its class is unlikely.
                targets = columns.values.nan_to_num(0) - columns.marginals
            smoother = _fit_smoother(pool.features, signed_keys(keys, device), targets)
            smoothed = smoother(pool.features, keys)
            columns = columns._replace(predictability=_predictability(smoothed, targets))

        outputs = Points(before_labels, rows, pool.features).outputs
        evidence = reader.evidence(outputs, columns.values, smoothed)
        stacker = STACKERS[reader.label_kind.name](columns, evidence, pool.name_confidence)
        some = np.sort(np.argsort(keys, kind="stable")[:_N_CORRECTED_ROWS])
        sample = rows[some], pool.features[some], evidence.at(torch.from_numpy(some))
        return cls(row_kind, reader, stacker, smoother, sample)

    def stack(self, fit: Fit, data: LabelledData, labelled: Table) -> Fit:
        """Return a fit on people's labels, with the weak labels combined into it."""
        model = WeakLabelModel(self.row_kind, self.reader, self.smoother, self.stacker.initial)
        left_out = fit.left_out
        if len(left_out):
            held_out = labelled[np.arange(len(left_out))]
            evidence = model.evidence(left_out, data.held_out_features, held_out)
            rows = LabelledEvidence(evidence, data.codes[data.held_out], fit.weights.double())
            model = replace(model, weights=self.stacker.fit(rows, self._evidence(fit.posterior)))
            left_out = model.weights.outputs(evidence).to(left_out.dtype)
        temperature = self.stacker.temperature(fit.posterior.temperature, data.codes)
        posterior = replace(fit.posterior, weak_labels=model, temperature=temperature)
        return Fit(posterior, left_out, fit.weights)

    def _evidence(self, posterior: Posterior) -> Evidence | None:
        """Return the sample's evidence, with this model's outputs."""
        if self.sample is None:
            return None
        rows, features, evidence = self.sample
        return evidence._replace(outputs=Points(posterior, rows, features).outputs.double())


def _read_columns(
    reader: GuessReader, rows: Table, device: torch.device
) -> tuple[GuessReader, ColumnStatistics]:
    """Return the reader as it suits these guesses, and what it finds in them."""
    for _, column in rows.guesses.items():
        reader.parser.notice_unmatched(column)
    values = reader.values(rows.guesses, device)
    reader = STACKERS[reader.label_kind.name].adapt_reader(reader, values)
    return reader, ColumnStatistics.of(reader.clipped(values))


def _fit_smoother(features: Features, keys: Tensor, targets: Tensor) -> GuessSmoother:
    """Regress centred guesses, [u, k, c], on the pool's features."""
    # A copy would give a row's guess away when that is left out, so copies are averaged.
    distinct, groups, counts = keys.unique(return_inverse=True, return_counts=True)
    sums = targets.new_zeros(len(distinct), *targets.shape[1:]).index_add(0, groups, targets)
    means = sums / counts[:, None, None]
    _, first_rows = np.unique(groups.cpu().numpy(), return_index=True)
    rows = features[first_rows]  # In the order of their hashes, which is random.

    scales = targets.square().sum(2).mean(0).sqrt().clamp(min=1e-12)[:, None]  # [k, 1]
    scaled = (means / scales).flatten(1).to(rows.dtype) / len(scales) ** 0.5
    data = LabelledData(rows, scaled, scaled.new_ones(len(rows)), scaled.shape[1])
    gp = GaussianProcess.fit(data, scaled, max_inducing=_MAX_INDUCING)

    def unscaled(values: Tensor) -> Tensor:
        factors = scales.to(values.dtype) * len(scales) ** 0.5
        return values.unflatten(1, targets.shape[1:]) * factors

    left_out = gp.regression.leave_one_out(torch.arange(len(rows), device=rows.device))
    view_weights = gp.hyperparameters.view_weights
    coefficients = unscaled(gp.regression.coefficients())
    return GuessSmoother(gp.inducing, view_weights, coefficients, distinct, unscaled(left_out))


def _predictability(smoothed: Tensor, targets: Tensor) -> Tensor:
    predicted = smoothed.double().transpose(0, 1).flatten(1)  # [k, u c]
    correlations = torch.cosine_similarity(predicted, targets.transpose(0, 1).flatten(1))  # [k]
    return ramp(correlations * len(targets) ** 0.5, *_PREDICTABLE_Z)
