"""Fitting the weights of weak labels. ``weak_labels`` has the model and the axes.

The pool alone gives the *initial* weights, which follow the guesses. As labels arrive, the prior
moves from those to weights that suit a *trained* model, and left-out outputs correct that prior.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from modal_bemps.fewshot.calibration import default_temperature
from modal_bemps.fewshot.features import Features, outlier_limits
from modal_bemps.fewshot.gaussian_process import Fit, GaussianProcess, LabelledData, minimise
from modal_bemps.fewshot.names import ramp
from modal_bemps.fewshot.tables import Table
from modal_bemps.fewshot.views import RowKind, keys_of
from modal_bemps.fewshot.weak_labels import (
    Combination,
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
_LABELS_TO_TRAINED = 15
"""With so many labels, the prior is halfway from the initial weights to the trained ones."""
_MIN_FREEDOM = 0.3
"""Labels move the weights of a column that looks random less than those of others."""


class Pool(NamedTuple):
    """The rows that weak labels are learned from, without people's labels."""

    rows: Table
    features: Features
    outputs: Tensor
    """[u, c], of the model before any label."""
    name_confidence: float


class _Weights(NamedTuple):
    with_guesses: Combination
    without_guesses: Combination


class _Spreads(NamedTuple):
    """The standard deviations of the normal prior around a combination. Tensors are [k]."""

    model: float
    guess: Tensor
    guess_per_output: Tensor
    smoothed: Tensor
    shared_bias: float
    bias: float
    confusion: Tensor | None = None


@dataclass(frozen=True)
class PoolGuesses:
    """All that weak labels give before any label. It is the same in every round."""

    row_kind: RowKind
    reader: GuessReader
    smoother: GuessSmoother | None
    stacker: "_Stacker"

    @classmethod
    def without_pool(
        cls, reader: GuessReader, rows: Table, row_kind: RowKind, device: torch.device
    ) -> Self:
        """Follow the guesses. The rows at hand show only the scale of guessed numbers."""
        reader, columns = _read_columns(reader, rows, device)
        return cls(row_kind, reader, None, _STACKERS[reader.label_kind.name](columns, None))

    @classmethod
    def fit(cls, reader: GuessReader, pool: Pool, row_kind: RowKind) -> Self:
        """Smooth the pool's guesses, and find the initial weights."""
        device = pool.features.device
        reader, columns = _read_columns(reader, pool.rows, device)
        keys = keys_of(row_kind, pool.rows)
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
        evidence = reader.evidence(pool.outputs, columns.values, smoothed)
        stacker = _STACKERS[reader.label_kind.name](columns, evidence, pool.name_confidence)
        return cls(row_kind, reader, smoother, stacker)

    def stack(self, fit: Fit, data: LabelledData, labelled: Table) -> Fit:
        """Return a fit on people's labels, with the weak labels combined into it."""
        model = WeakLabelModel(self.row_kind, self.reader, self.smoother, *self.stacker.initial)
        left_out = fit.left_out
        if len(left_out):
            held_out = labelled[np.arange(len(left_out))]
            evidence = model.evidence(left_out, data.held_out_features, held_out)
            weights = self.stacker.fit(evidence, data.codes[data.held_out], fit.weights.double())
            model = replace(model, **weights._asdict())
            left_out = model.outputs(evidence).to(left_out.dtype)
        temperature = self.stacker.temperature(fit.posterior.temperature, data.codes)
        posterior = replace(fit.posterior, weak_labels=model, temperature=temperature)
        return Fit(posterior, left_out, fit.weights)


class _ColumnStatistics(NamedTuple):
    values: Tensor
    """[u, k, c], NaN where blank."""
    means: Tensor
    """[k, c], over the rows that have a guess."""
    stds: Tensor
    """[k]"""
    coverage: Tensor
    """[k]: the share of rows that have a guess."""
    predictability: Tensor
    """[k], from 0 to 1: how surely the guesses depend on what the rows say."""

    @classmethod
    def of(cls, values: Tensor) -> "_ColumnStatistics":
        means = values.nanmean(0).nan_to_num(0)
        stds = (values - means).square().nanmean((0, 2)).sqrt().nan_to_num(0)
        coverage = (~values[..., 0].isnan()).double().mean(0).nan_to_num(0)
        return cls(values, means, stds, coverage, torch.zeros_like(stds))

    @property
    def marginals(self) -> Tensor:
        """[k, c]: the share of all rows that are guessed to have each class."""
        return self.means * self.coverage[:, None]


def _read_columns(
    reader: GuessReader, rows: Table, device: torch.device
) -> tuple[GuessReader, _ColumnStatistics]:
    """Return the reader as it suits these guesses, and what it finds in them."""
    for _, column in rows.guesses.items():
        reader.parser.notice_unmatched(column)
    values = reader.values(rows.guesses, device)
    reader = _STACKERS[reader.label_kind.name].adapt_reader(reader, values)
    return reader, _ColumnStatistics.of(reader.values(rows.guesses, device))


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
    by_column = [each.double().transpose(0, 1).flatten(1) for each in (smoothed, targets)]
    correlations = torch.cosine_similarity(*by_column)  # [k]
    return ramp(correlations * len(targets) ** 0.5, *_PREDICTABLE_Z)


class _Stacker(ABC):
    """The priors and the loss for one kind of label."""

    def __init__(
        self, columns: _ColumnStatistics, pool: Evidence | None, name_confidence: float = 0
    ) -> None:
        self._columns = columns
        self._name_confidence = name_confidence
        self._freedom = columns.predictability.clamp(min=_MIN_FREEDOM)  # [k]
        self._overlap = (columns.predictability * columns.coverage).max().item()
        """From 0 to 1: how much of what people's labels teach is in the smoothed guesses too."""
        self.initial = self._initial_weights(pool)

    @classmethod
    def adapt_reader(cls, reader: GuessReader, values: Tensor) -> GuessReader:
        """Return the reader with the centre and the limits that suit these guesses."""
        return reader

    def temperature(self, of_labels: float, codes: Tensor) -> float:
        """Return the factor from the process's values to the outputs."""
        return of_labels

    def fit(self, evidence: Evidence, codes: Tensor, row_weights: Tensor) -> _Weights:
        """Return the weights that the held-out rows' labels give."""
        n_labels = row_weights.sum().item()
        share = n_labels / (n_labels + _LABELS_TO_TRAINED)
        trained, spreads = self._trained_prior(evidence, codes)
        priors = [
            start.toward(end, share) for start, end in zip(self.initial, trained, strict=True)
        ]

        rows = evidence.has_guess.any(1)
        guessed = self._fit(priors[0], spreads, evidence.at(rows), codes[rows], row_weights[rows])
        # Every labelled row can show what to do without a guess.
        hidden = evidence._replace(guesses=torch.zeros_like(evidence.guesses))
        unguessed = self._fit(
            priors[1], spreads._replace(confusion=None), hidden, codes, row_weights
        )
        return _Weights(guessed, unguessed)

    @abstractmethod
    def _initial_weights(self, pool: Evidence | None) -> _Weights:
        """Return the weights before any label."""

    @abstractmethod
    def _trained_prior(self, evidence: Evidence, codes: Tensor) -> tuple[_Weights, _Spreads]:
        """Return the prior for a model that has some dozens of labels."""

    @abstractmethod
    def _loss(self, outputs: Tensor, codes: Tensor, row_weights: Tensor) -> Tensor:
        """Return minus the log likelihood of the labels."""

    def _fit(
        self,
        prior: Combination,
        spreads: _Spreads,
        evidence: Evidence,
        codes: Tensor,
        row_weights: Tensor,
    ) -> Combination:
        """Return the combination with the largest posterior density."""
        if not len(codes):
            return prior
        k, c = prior.guess_weights.shape
        sizes = [1, k, k * c, k, 1, c, 0 if spreads.confusion is None else k * c * c]

        def unpack(point: Tensor) -> Combination:
            """Return the combination at a point: offsets from the prior, in its deviations."""
            model, guess, per_output, smoothed, shared_bias, bias, confusion = point.split(sizes)
            guess_offsets = spreads.guess_per_output[:, None] * per_output.view(k, c)
            guess_offsets = guess_offsets + (spreads.guess * guess)[:, None]
            confusions = None
            if spreads.confusion is not None:
                confusions = spreads.confusion[:, None, None] * confusion.view(k, c, c)
            return Combination(
                prior.model_weight + spreads.model * model,
                prior.guess_weights + guess_offsets,
                prior.smoothed_weights + spreads.smoothed * smoothed,
                prior.bias + spreads.shared_bias * shared_bias + spreads.bias * bias,
                confusions,
            )

        def loss(point: Tensor) -> Tensor:
            outputs = unpack(point)(evidence)
            return self._loss(outputs, codes, row_weights) + point.square().sum() / 2

        return unpack(minimise(loss, prior.bias.new_zeros(sum(sizes)), max_steps=40))

    def _combination(
        self,
        model: float | Tensor,
        guess: float | Tensor = 0,
        smoothed: float | Tensor = 0,
        bias: float | Tensor = 0,
    ) -> Combination:
        """Return weights from numbers, or from tensors: [k] for the columns, [c] for the bias."""
        zeros = torch.zeros_like(self._columns.means)  # [k, c]
        guess_weights = zeros + (zeros[:, 0] + guess)[:, None]
        return Combination(
            zeros[0, :1] + model, guess_weights, zeros[:, 0] + smoothed, zeros[0] + bias
        )


_EXPECTED_ODDS = 3.0
"""A guess is expected to be right three times in four."""
_ROWS_TO_SHOW_NOISE = (100, 300)
_NAMES_TO_SHOW_NOISE = (0.3, 0.6)
_MAX_CONFUSED_CLASSES = 200


class _ClassStacker(_Stacker):
    """For one class per row. A guess's weight is its log likelihood ratio."""

    def _initial_weights(self, pool: Evidence | None) -> _Weights:
        """Fit Dawid and Skene's model of noisy annotators, with a prior that reads the row.

        If the guesses stray from even the surest predictions, they are noisy and may be overruled.
        """
        columns = self._columns
        n_columns, n_classes = columns.means.shape
        self._expected_weight = math.log(_EXPECTED_ODDS * max(1, n_classes - 1))
        self._temperature = default_temperature(n_classes)
        self._guess_weights = self._expected_weight * (1 - self._noise_probability())  # [k]
        if pool is None or n_classes < 2:
            following = self._combination(model=0.05, guess=self._guess_weights)
            return _Weights(following, self._combination(model=1))

        marginals = columns.marginals
        is_trusted = self._guess_weights / self._expected_weight  # [k], from 0 to 1
        default_model_weight = 1 - 0.7 * is_trusted.max()
        default_smoothed = 0.5 * self._temperature * columns.predictability / n_columns

        def unpack(point: Tensor) -> tuple[Combination, Tensor]:
            """Return the rows' prior and the guesses' weights at log offsets from the defaults."""
            model, smoothed, guess = point.split([1, n_columns, n_columns])
            smoothed_weights = default_smoothed * (0.7 * smoothed).exp()
            model_weight = default_model_weight * (0.7 * is_trusted.max() * model).exp()
            prior = self._combination(
                model_weight, 0, smoothed_weights, smoothed_weights @ marginals
            )
            return prior, self._guess_weights * (0.5 * guess).exp()

        def loss(point: Tensor) -> Tensor:
            prior, weights = unpack(point)
            votes = (pool.guesses * weights[:, None]).sum(1)  # [u, c]
            log_joint = prior(pool).log_softmax(1) + votes
            log_totals = (weights.exp() + n_classes - 1).log()  # [k]
            log_likelihood = log_joint.logsumexp(1).sum() - (pool.has_guess * log_totals).sum()
            return point.square().sum() / 2 - log_likelihood

        best = minimise(loss, marginals.new_zeros(1 + 2 * n_columns), max_steps=40)
        prior, weights = unpack(best)
        self._guess_weights = weights.clamp(max=self._expected_weight)

        # The pool can't show errors that the guesses make consistently. So keep the decisions, but
        # be no more confident than a guess is expected to deserve.
        excess = (weights.sum() / self._expected_weight).clamp(min=1).item()
        guessed = replace(prior, guess_weights=prior.guess_weights + weights[:, None])
        guessed = self._combination(model=0).toward(guessed, 1 / excess)
        # A rule that seldom fires says little of the other rows.
        return _Weights(guessed, self._combination(model=1).toward(prior, self._overlap))

    def _noise_probability(self) -> Tensor:
        """Return how surely each column is random, [k]: nothing predicts it, though names fit."""
        columns = self._columns
        n_guessed = columns.coverage * len(columns.values)
        names_fit = ramp(n_guessed.new_tensor(self._name_confidence), *_NAMES_TO_SHOW_NOISE)
        return (1 - columns.predictability) * ramp(n_guessed, *_ROWS_TO_SHOW_NOISE) * names_fit

    def _trained_prior(self, evidence: Evidence, codes: Tensor) -> tuple[_Weights, _Spreads]:
        n_classes = self._columns.means.shape[1]
        predictability = self._columns.predictability
        n_useful = predictability.sum().clamp(min=1)
        smoothed = self._temperature * predictability * self._columns.coverage / n_useful
        # Columns tend to make the same errors, so two count for less than twice one.
        guess = self._guess_weights / n_useful.sqrt()
        weights = _Weights(
            self._combination(1 - 0.5 * self._overlap, guess, 0.3 * smoothed),
            self._combination(1 - 0.4 * self._overlap, 0, 0.5 * smoothed),
        )
        freedom = self._freedom / n_useful.sqrt()
        spreads = _Spreads(
            model=0.25 * self._freedom.max().item(),
            guess=torch.full_like(freedom, 0.3 * self._expected_weight),
            guess_per_output=0.3 * freedom,
            smoothed=0.25 * self._temperature * freedom,
            shared_bias=0,
            bias=0.3 * self._freedom.max().item(),
            confusion=0.4 * freedom if n_classes <= _MAX_CONFUSED_CLASSES else None,
        )
        return weights, spreads

    def _loss(self, outputs: Tensor, codes: Tensor, row_weights: Tensor) -> Tensor:
        return cross_entropy(outputs, codes, reduction="none") @ row_weights


_YES_OVER_NO = 4.5
"""The difference in a label's logit between a guess that it applies and one that it doesn't."""
_SMOOTHED_TO_LOGITS = 7.0


class _MultiLabelStacker(_Stacker):
    """For several labels per row. A guess is a half for each label that it has, and else minus."""

    @classmethod
    def adapt_reader(cls, reader: GuessReader, values: Tensor) -> GuessReader:
        return replace(reader, centre=0.5)

    def _initial_weights(self, pool: Evidence | None) -> _Weights:
        """Follow a row's guesses, and where it has none, a logistic regression on the pool's."""
        predicted = self._combination(model=1)
        if pool is not None and pool.has_guess.any():
            rows = pool.has_guess.any(1)
            shares = self._columns.values[rows].nanmean(1)  # [u, c]
            hidden = pool._replace(guesses=torch.zeros_like(pool.guesses)).at(rows)
            prior = self._combination(0.5, 0, self._smoothed_weights())
            fitted = self._fit(
                prior, self._spreads(), hidden, shares, torch.ones_like(shares[:, 0])
            )
            predicted = predicted.toward(fitted, self._overlap)
        faint = self._combination(model=0).toward(predicted, 0.15)
        return _Weights(replace(faint, guess_weights=faint.guess_weights + _YES_OVER_NO), predicted)

    def _trained_prior(self, evidence: Evidence, codes: Tensor) -> tuple[_Weights, _Spreads]:
        n_useful = self._columns.predictability.sum().clamp(min=1)
        guess = _YES_OVER_NO * self._freedom / n_useful.sqrt()
        # Most labels don't apply, so a guess says more by naming one than by leaving it out.
        bias = (guess * self._columns.coverage).sum() / 4
        model = 1 - 0.3 * self._overlap
        smoothed = self._smoothed_weights() * self._columns.coverage
        base_logit = (1 - model) * evidence.outputs.mean()
        weights = _Weights(
            self._combination(model, guess, 0.2 * smoothed, base_logit + bias),
            self._combination(model, 0, 0.6 * smoothed, base_logit),
        )
        return weights, self._spreads()

    def _smoothed_weights(self) -> Tensor:
        predictability = self._columns.predictability
        return _SMOOTHED_TO_LOGITS * predictability / predictability.sum().clamp(min=1)

    def _spreads(self) -> _Spreads:
        return _Spreads(
            model=0.25,
            guess=torch.full_like(self._freedom, 1.5),
            guess_per_output=0.7 * self._freedom,
            smoothed=2 * self._freedom,
            shared_bias=1,
            bias=0.5 * self._freedom.max().item(),
        )

    def _loss(self, outputs: Tensor, codes: Tensor, row_weights: Tensor) -> Tensor:
        losses = binary_cross_entropy_with_logits(outputs, codes.double(), reduction="none")
        return losses.sum(1) @ row_weights


_PRIOR_ROWS = 2
_EXPECTED_ERROR_RATIO = 0.7


class _NumberStacker(_Stacker):
    """For a number per row: a linear regression. The guesses may be in another unit."""

    @classmethod
    def adapt_reader(cls, reader: GuessReader, values: Tensor) -> GuessReader:
        limits = []
        for column in values.unbind(1):  # [u, 1]
            known = column[~column[:, 0].isnan()].cpu().numpy()
            is_enough = len(known) >= _MIN_ROWS_TO_SMOOTH
            limits.append(outlier_limits(known) if is_enough else np.array([[-np.inf], [np.inf]]))
        bounds = values.new_tensor(np.stack(limits, 1))
        return replace(reader, centre=_centre(values.clamp(*bounds)), limits=bounds)

    def temperature(self, of_labels: float, codes: Tensor) -> float:
        """Until two labels differ, only the guesses show the numbers' scale."""
        if len(codes.unique()) > 1:
            return of_labels
        return self._columns.stds.max().item() or of_labels

    def _initial_weights(self, pool: Evidence | None) -> _Weights:
        columns = self._columns
        centre = _centre(columns.values)
        guessed = self._combination(model=0, guess=1, bias=centre)
        if pool is None or not pool.has_guess.any():
            return _Weights(guessed, self._combination(model=1))
        smoothed = columns.predictability / columns.predictability.sum().clamp(min=1)
        return _Weights(guessed, self._combination(model=0, smoothed=smoothed, bias=centre))

    def _trained_prior(self, evidence: Evidence, codes: Tensor) -> tuple[_Weights, _Spreads]:
        columns = self._columns
        self._label_std = codes.std(correction=0).item() or columns.stds.max().item() or 1.0
        units = self._label_std / columns.stds.clamp(min=1e-3 * self._label_std)  # [k]
        smoothed = units * columns.predictability / columns.predictability.sum().clamp(min=1)
        hidden = evidence._replace(guesses=torch.zeros_like(evidence.guesses))

        def unbiased(weights: Combination, rows: Evidence) -> Combination:
            return replace(weights, bias=(codes[:, None] - weights(rows)).mean(0))

        model = 1 - 0.5 * self._overlap
        guessed = self._combination(model, 0.5 * units * self._freedom, 0.1 * smoothed)
        unguessed = self._combination(model, 0, 0.5 * smoothed)
        gap = abs(codes.mean().item() - _centre(columns.values))
        spreads = _Spreads(
            model=0.25,
            guess=0.4 * units + (1 - units).abs() / 2,
            guess_per_output=torch.zeros_like(units),
            smoothed=(0.4 * units + (1 - units).abs() / 2) * self._freedom,
            shared_bias=self._label_std + gap,
            bias=0,
        )
        return _Weights(unbiased(guessed, evidence), unbiased(unguessed, hidden)), spreads

    def _loss(self, outputs: Tensor, codes: Tensor, row_weights: Tensor) -> Tensor:
        """Integrate out the unknown variance of the errors."""
        errors = (outputs[:, 0] - codes).square() @ row_weights / self._label_std**2
        prior_errors = _PRIOR_ROWS * _EXPECTED_ERROR_RATIO**2
        return (row_weights.sum() + _PRIOR_ROWS) / 2 * (errors + prior_errors).log()

    def _fit(
        self,
        prior: Combination,
        spreads: _Spreads,
        evidence: Evidence,
        codes: Tensor,
        row_weights: Tensor,
    ) -> Combination:
        fitted = super()._fit(prior, spreads, evidence, codes, row_weights)
        prior_errors = _PRIOR_ROWS * self._label_std**2
        combined = (fitted(evidence)[:, 0] - codes).square().sum().item() + prior_errors
        alone = (evidence.outputs[:, 0] - codes).square().sum().item() + prior_errors
        return replace(fitted, error_ratio=math.sqrt(combined / alone))


def _centre(values: Tensor) -> float:
    return values.nanmean().nan_to_num(0).item()


_STACKERS: dict[str, type[_Stacker]] = {
    "class": _ClassStacker,
    "multi_label": _MultiLabelStacker,
    "number": _NumberStacker,
}
