"""Fitting the weights of weak labels. ``weak_labels`` has the model and the axes.

The pool alone gives the *initial* weights, which follow the guesses. As labels arrive, the prior
moves from those to weights that suit a *trained* model, and left-out outputs correct that prior.
The priors' means and deviations were chosen on held-out rows. None of them is critical.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from modal_bemps.fewshot.calibration import default_temperature
from modal_bemps.fewshot.gaussian_process import minimise
from modal_bemps.fewshot.names import ramp
from modal_bemps.fewshot.weak_labels import Combination, Combinations, Evidence, GuessReader

_LABELS_TO_TRAINED = 15
"""With so many labels, the prior is halfway from the initial weights to the trained ones."""
_MIN_FREEDOM = 0.3
"""Labels move the weights of a column that looks random less than those of others."""
_AGREEMENT_Z = (1.0, 3.0)
"""Guesses whose correlation with the labels has such a z-score are better than chance."""
_POOL_WEIGHT = 200
"""How many labels the pool's corrected guesses are worth together."""


class LabelledEvidence(NamedTuple):
    """Rows to fit a combination on."""

    evidence: Evidence
    targets: Tensor
    weights: Tensor

    def at(self, rows: Tensor) -> "LabelledEvidence":
        """Return some of the rows."""
        return LabelledEvidence(self.evidence.at(rows), self.targets[rows], self.weights[rows])


class _Spreads(NamedTuple):
    """The standard deviations of the normal prior around a combination. Tensors are [k]."""

    model: float
    guess: Tensor
    guess_per_output: Tensor
    smoothed: Tensor
    shared_bias: float
    bias: float
    confusion: Tensor | None = None


class ColumnStatistics(NamedTuple):
    """What the pool shows of each column of guesses."""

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
    def of(cls, values: Tensor) -> "ColumnStatistics":
        """Describe the guesses. They count as unpredictable until a smoother shows otherwise."""
        means = values.nanmean(0).nan_to_num(0)
        stds = (values - means).square().nanmean((0, 2)).sqrt().nan_to_num(0)
        coverage = (~values[..., 0].isnan()).double().mean(0).nan_to_num(0)
        return cls(values, means, stds, coverage, torch.zeros_like(stds))

    @property
    def marginals(self) -> Tensor:
        """[k, c]: the share of all rows that are guessed to have each class."""
        return self.means * self.coverage[:, None]


class Stacker(ABC):
    """The priors and the loss for one kind of label."""

    def __init__(
        self, columns: ColumnStatistics, pool: Evidence | None, name_confidence: float = 0
    ) -> None:
        self._columns = columns
        self._pool = pool
        self._name_confidence = name_confidence
        self._n_useful = columns.predictability.sum().clamp(min=1).item()
        self._overlap = (columns.predictability * columns.coverage).max().item()
        """From 0 to 1: how much of what people's labels teach is in the smoothed guesses too."""

    @cached_property
    def initial(self) -> Combinations:
        """The weights before any label."""
        return self._initial_weights(self._pool)

    @classmethod
    def adapt_reader(cls, reader: GuessReader, values: Tensor) -> GuessReader:
        """Return the reader with the centre and the limits that suit these guesses."""
        return reader

    def temperature(self, of_labels: float, codes: Tensor) -> float:
        """Return the factor from the process's values to the outputs."""
        return of_labels

    def fit(self, labelled: LabelledEvidence, pool: Evidence | None) -> Combinations:
        """Return the weights that held-out rows give. ``pool`` has the trained model's outputs."""
        n_labels = labelled.weights.sum().item()
        share = n_labels / (n_labels + _LABELS_TO_TRAINED)
        labelled = labelled._replace(targets=self._targets(labelled.targets))
        trained, spreads = self._trained_prior(labelled, self._usefulness(labelled))
        guessed_prior = self.initial.with_guesses.toward(trained.with_guesses, share)
        unguessed_prior = self.initial.without_guesses.toward(trained.without_guesses, share)

        has_guess = labelled.evidence.has_guess.any(1)
        guessed = self._fit(guessed_prior, spreads, labelled.at(has_guess))
        examples = self._unguessed_examples(labelled, pool, Combinations(guessed, unguessed_prior))
        hidden = examples._replace(evidence=examples.evidence.without_guesses())
        unguessed = self._fit(unguessed_prior, spreads._replace(confusion=None), hidden)
        return Combinations(guessed, unguessed)

    def _usefulness(self, labelled: LabelledEvidence) -> Tensor:
        """Return how surely each column is better than chance, [k], by the pool or the labels."""
        guesses = labelled.evidence.guesses
        targets = labelled.targets - labelled.targets.mean(0)
        centred = (guesses - guesses.mean(0)).transpose(0, 1).flatten(1)  # [k, h c]
        correlations = torch.cosine_similarity(centred, targets.flatten()[None])
        agreement = ramp(correlations * len(targets) ** 0.5, *_AGREEMENT_Z)
        return agreement.maximum(self._columns.predictability)

    def _unguessed_examples(
        self, labelled: LabelledEvidence, pool: Evidence | None, weights: Combinations
    ) -> LabelledEvidence:
        """Return the rows that show what to predict without a guess.

        A strategy picks rows by their guesses, so with those hidden the labelled rows mislead.
        The pool's corrected guesses take their place.
        """
        if pool is None:
            return labelled
        corrected = self._probabilities(weights.outputs(pool))
        row_weights = corrected.new_full((len(corrected),), _POOL_WEIGHT / len(corrected))
        own = labelled.at(~labelled.evidence.has_guess.any(1))
        return LabelledEvidence(
            Evidence(*map(torch.cat, zip(pool, own.evidence, strict=True))),
            torch.cat([corrected, own.targets]),
            torch.cat([row_weights, own.weights]),
        )

    def _targets(self, codes: Tensor) -> Tensor:
        """Return labels as the probabilities or the numbers that are right, [h, c]."""
        return codes.double().reshape(len(codes), -1)

    def _probabilities(self, outputs: Tensor) -> Tensor:
        """Return what the outputs stand for."""
        return outputs

    @abstractmethod
    def _initial_weights(self, pool: Evidence | None) -> Combinations:
        """Return the weights before any label."""

    @abstractmethod
    def _trained_prior(
        self, labelled: LabelledEvidence, usefulness: Tensor
    ) -> tuple[Combinations, _Spreads]:
        """Return the prior for a model that has some dozens of labels."""

    @abstractmethod
    def _loss(self, outputs: Tensor, targets: Tensor, row_weights: Tensor) -> Tensor:
        """Return minus the log likelihood of the labels."""

    def _fit(self, prior: Combination, spreads: _Spreads, rows: LabelledEvidence) -> Combination:
        """Return the combination with the largest posterior density."""
        if not len(rows.targets):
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
            outputs = unpack(point)(rows.evidence)
            return self._loss(outputs, rows.targets, rows.weights) + point.square().sum() / 2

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
_LABELS_TO_JUDGE_MODEL = 50


class _ClassStacker(Stacker):
    """For one class per row. A guess's weight is its log likelihood ratio."""

    @property
    def _n_classes(self) -> int:
        return self._columns.means.shape[1]

    @property
    def _expected_weight(self) -> float:
        return math.log(_EXPECTED_ODDS * max(1, self._n_classes - 1))

    @cached_property
    def _trust(self) -> Tensor:
        """[k]: 1, or 0 for a column that is surely random: nothing predicts it, yet names fit."""
        columns = self._columns
        n_guessed = columns.coverage * len(columns.values)
        names_fit = ramp(n_guessed.new_tensor(self._name_confidence), *_NAMES_TO_SHOW_NOISE)
        return 1 - (1 - columns.predictability) * ramp(n_guessed, *_ROWS_TO_SHOW_NOISE) * names_fit

    @cached_property
    def _annotator_model(self) -> tuple[Combination, Tensor]:
        """Dawid and Skene's model of noisy annotators: a prior that reads the row, and weights [k].

        Guesses that stray from even the surest predictions are noisy, and get little weight.
        """
        pool = self._pool
        columns = self._columns
        n_columns = len(self._trust)
        default_weights = self._expected_weight * self._trust
        if pool is None or self._n_classes < 2:
            return self._combination(model=0.05), default_weights
        trust = self._trust.max()
        temperature = default_temperature(self._n_classes)
        default_smoothed = 0.5 * temperature * columns.predictability / n_columns

        def unpack(point: Tensor) -> tuple[Combination, Tensor]:
            """Return both at a point: log offsets from the defaults, in prior deviations."""
            model, smoothed, guess = point.split([1, n_columns, n_columns])
            model_weight = (1 - 0.7 * trust) * (0.7 * trust * model).exp()
            smoothed_weights = default_smoothed * (0.7 * smoothed).exp()
            bias = smoothed_weights @ columns.marginals
            prior = self._combination(model_weight, smoothed=smoothed_weights, bias=bias)
            return prior, default_weights * (0.5 * guess).exp()

        def loss(point: Tensor) -> Tensor:
            prior, weights = unpack(point)
            votes = (pool.guesses * weights[:, None]).sum(1)  # [u, c]
            log_joint = prior(pool).log_softmax(1) + votes
            log_totals = (weights.exp() + self._n_classes - 1).log()  # [k]
            log_likelihood = log_joint.logsumexp(1).sum() - (pool.has_guess * log_totals).sum()
            return point.square().sum() / 2 - log_likelihood

        return unpack(minimise(loss, trust.new_zeros(1 + 2 * n_columns), max_steps=40))

    def _initial_weights(self, pool: Evidence | None) -> Combinations:
        prior, weights = self._annotator_model
        guessed = replace(prior, guess_weights=prior.guess_weights + weights[:, None])
        # The pool can't show the errors that guesses make consistently. So keep the decisions, but
        # be no more confident than a guess is expected to deserve.
        excess = (weights.max() / self._expected_weight).clamp(min=1).item()
        guessed = guessed.scaled(1 / (excess * self._n_useful**0.5))
        # A rule that seldom fires says little of the other rows.
        return Combinations(guessed, self._combination(model=1).toward(prior, self._overlap))

    def _trained_prior(
        self, labelled: LabelledEvidence, usefulness: Tensor
    ) -> tuple[Combinations, _Spreads]:
        columns = self._columns
        temperature = default_temperature(self._n_classes)
        smoothed = temperature * columns.predictability * columns.coverage / self._n_useful
        # Columns tend to make the same errors, so two count for less than twice one.
        discount = usefulness.sum().clamp(min=1).rsqrt()
        _, of_pool = self._annotator_model
        expected = self._expected_weight
        # The pool can't judge a column that the rows don't predict, but the labels can.
        guess = of_pool.clamp(max=expected).maximum(
            expected * (usefulness - columns.predictability)
        )
        weights = Combinations(
            self._combination(1 - 0.5 * usefulness.max(), discount * guess, 0.4 * smoothed),
            self._combination(1 - 0.4 * self._overlap, 0, 0.5 * smoothed),
        )
        freedom = usefulness.clamp(min=_MIN_FREEDOM)
        has_confusions = self._n_classes <= _MAX_CONFUSED_CLASSES
        # Few left-out outputs flatter the model, which was tuned on them.
        reliability = len(labelled.targets) / (len(labelled.targets) + _LABELS_TO_JUDGE_MODEL)
        spreads = _Spreads(
            model=0.25 * reliability * freedom.max().item(),
            guess=torch.full_like(freedom, 0.3 * expected),
            guess_per_output=0.3 * discount * freedom,
            smoothed=0.25 * temperature * discount * freedom,
            shared_bias=0,
            bias=0.3 * freedom.max().item(),
            confusion=0.2 * expected * discount * freedom if has_confusions else None,
        )
        return weights, spreads

    def _targets(self, codes: Tensor) -> Tensor:
        return one_hot(codes, self._n_classes).double()

    def _probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def _loss(self, outputs: Tensor, targets: Tensor, row_weights: Tensor) -> Tensor:
        return cross_entropy(outputs, targets, reduction="none") @ row_weights


_YES_OVER_NO = 4.5
"""The difference in a label's logit between a guess that it applies and one that it doesn't."""
_SMOOTHED_TO_LOGITS = 7.0


class _MultiLabelStacker(Stacker):
    """For several labels per row. A guess is 0.5 for each label that it has, and else -0.5."""

    @classmethod
    def adapt_reader(cls, reader: GuessReader, values: Tensor) -> GuessReader:
        return replace(reader, centre=0.5)

    def _initial_weights(self, pool: Evidence | None) -> Combinations:
        """Follow a row's guesses, and where it has none, a logistic regression on the pool's."""
        predicted = self._combination(model=1)
        if pool is not None:
            shares = self._columns.values.nanmean(1)  # [u, c]
            rows = LabelledEvidence(pool.without_guesses(), shares, torch.ones_like(shares[:, 0]))
            prior = self._combination(0.5, smoothed=self._smoothed_weights)
            fitted = self._fit(
                prior, self._spreads(self._columns.predictability), rows.at(pool.has_guess.any(1))
            )
            predicted = predicted.toward(fitted, self._overlap)
        faint = predicted.scaled(0.15)
        return Combinations(
            replace(faint, guess_weights=faint.guess_weights + _YES_OVER_NO), predicted
        )

    def _trained_prior(
        self, labelled: LabelledEvidence, usefulness: Tensor
    ) -> tuple[Combinations, _Spreads]:
        guess = _YES_OVER_NO * usefulness / usefulness.sum().clamp(min=1).sqrt()
        # Most labels don't apply, so a guess says more by naming one than by leaving it out.
        bias = (guess * self._columns.coverage).sum() / 4
        model = 1 - 0.3 * self._overlap
        smoothed = self._smoothed_weights * self._columns.coverage
        base_logit = (1 - model) * labelled.evidence.outputs.mean()
        weights = Combinations(
            self._combination(model, guess, 0.2 * smoothed, base_logit + bias),
            self._combination(model, 0, 0.6 * smoothed, base_logit),
        )
        return weights, self._spreads(usefulness)

    @property
    def _smoothed_weights(self) -> Tensor:
        return _SMOOTHED_TO_LOGITS * self._columns.predictability / self._n_useful

    def _spreads(self, usefulness: Tensor) -> _Spreads:
        freedom = usefulness.clamp(min=_MIN_FREEDOM)
        return _Spreads(
            model=0.25,
            guess=torch.full_like(freedom, 1.5),
            guess_per_output=0.7 * freedom,
            smoothed=2 * freedom,
            shared_bias=1,
            bias=0.5 * freedom.max().item(),
        )

    def _probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def _loss(self, outputs: Tensor, targets: Tensor, row_weights: Tensor) -> Tensor:
        losses = binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return losses.sum(1) @ row_weights


_MIN_ROWS_TO_CLIP = 50
_RANGES_TO_CLIP = 3
_PRIOR_ROWS = 2
_EXPECTED_ERROR_RATIO = 0.7


class _NumberStacker(Stacker):
    """For a number per row: a linear regression. The guesses may be in another unit."""

    @classmethod
    def adapt_reader(cls, reader: GuessReader, values: Tensor) -> GuessReader:
        """Clip a wild guess, such as a year among ratings, but keep a long tail."""
        if len(values) < _MIN_ROWS_TO_CLIP:
            return replace(reader, centre=_centre(values))
        low, high = values.nanquantile(values.new_tensor([0.02, 0.98]), dim=0)  # Each [k, 1].
        margin = torch.where(high > low, _RANGES_TO_CLIP * (high - low), torch.inf)
        limits = torch.stack([low.nan_to_num(0) - margin, high.nan_to_num(0) + margin])
        return replace(reader, centre=_centre(values.clamp(*limits)), limits=limits)

    def temperature(self, of_labels: float, codes: Tensor) -> float:
        """Until two labels differ, only the guesses show the numbers' scale."""
        if len(codes.unique()) > 1:
            return of_labels
        return self._columns.stds.max().item() or of_labels

    def _initial_weights(self, pool: Evidence | None) -> Combinations:
        centre = _centre(self._columns.values)
        guessed = self._combination(model=0, guess=1, bias=centre)
        if pool is None or not pool.has_guess.any():
            return Combinations(guessed, self._combination(model=1))
        smoothed = self._columns.predictability / self._n_useful
        return Combinations(guessed, self._combination(model=0, smoothed=smoothed, bias=centre))

    def _trained_prior(
        self, labelled: LabelledEvidence, usefulness: Tensor
    ) -> tuple[Combinations, _Spreads]:
        columns = self._columns
        evidence, numbers, _ = labelled
        label_std = self._scale_of(numbers)
        # Labels per unit of each column's guesses. Guesses that never vary keep their own unit.
        units = torch.where(columns.stds > 0, label_std / columns.stds, 1)  # [k]
        smoothed = units * columns.predictability / self._n_useful

        def unbiased(weights: Combination, rows: Evidence) -> Combination:
            return replace(weights, bias=(numbers - weights(rows)).mean(0))

        guessed = self._combination(
            1 - 0.5 * usefulness.max(), 0.5 * units * usefulness, 0.1 * smoothed
        )
        unguessed = self._combination(1 - 0.5 * self._overlap, 0, 0.5 * smoothed)
        # Where the units differ, the initial weights are far off, and labels must move them fast.
        guess_spread = 0.4 * units + (1 - units).abs() / 2
        spreads = _Spreads(
            model=0.25,
            guess=guess_spread,
            guess_per_output=torch.zeros_like(units),
            smoothed=guess_spread * usefulness.clamp(min=_MIN_FREEDOM),
            shared_bias=label_std + abs(numbers.mean().item() - _centre(columns.values)),
            bias=0,
        )
        weights = Combinations(
            unbiased(guessed, evidence), unbiased(unguessed, evidence.without_guesses())
        )
        return weights, spreads

    def _unguessed_examples(
        self, labelled: LabelledEvidence, pool: Evidence | None, weights: Combinations
    ) -> LabelledEvidence:
        """Return all labelled rows, since picks for numbers don't depend on the guesses."""
        return labelled

    def _loss(self, outputs: Tensor, targets: Tensor, row_weights: Tensor) -> Tensor:
        """Integrate out the unknown variance of the errors."""
        errors = ((outputs - targets)[:, 0] / self._scale_of(targets)).square() @ row_weights
        prior_errors = _PRIOR_ROWS * _EXPECTED_ERROR_RATIO**2
        return (row_weights.sum() + _PRIOR_ROWS) / 2 * (errors + prior_errors).log()

    def _fit(self, prior: Combination, spreads: _Spreads, rows: LabelledEvidence) -> Combination:
        if not len(rows.targets):
            return prior
        fitted = super()._fit(prior, spreads, rows)
        prior_errors = _PRIOR_ROWS * self._scale_of(rows.targets) ** 2
        combined = (fitted(rows.evidence) - rows.targets).square().sum().item() + prior_errors
        alone = (rows.evidence.outputs - rows.targets).square().sum().item() + prior_errors
        return replace(fitted, error_ratio=math.sqrt(combined / alone))

    def _scale_of(self, numbers: Tensor) -> float:
        return numbers.std(correction=0).item() or self._columns.stds.max().item() or 1.0


def _centre(values: Tensor) -> float:
    return values.nanmean().nan_to_num(0).item()


STACKERS: dict[str, type[Stacker]] = {
    "class": _ClassStacker,
    "multi_label": _MultiLabelStacker,
    "number": _NumberStacker,
}
