"""What every kind of label needs: tune the process, and regress on the labels."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.posterior import Posterior, Readout
from modal_bemps.fewshot.process import Regression, Settings, tune
from modal_bemps.fewshot.readers import Reader

MAX_TUNED, MAX_INDUCING, MAX_CALIBRATED = 800, 2500, 3000
"""The most labelled rows that each step uses, so that time stays linear in the labels."""

_MAX_WEIGHT, _AVERAGE_ROW_WEIGHT = 10, 30


@dataclass(frozen=True)
class Labelled:
    """Labelled rows in random order, so that any first few are a sample."""

    features: Features
    codes: Tensor
    weights: Tensor
    n_classes: int

    @property
    def held(self) -> Tensor:
        """The rows that calibration leaves out, one at a time."""
        return torch.arange(min(len(self.codes), MAX_CALIBRATED), device=self.codes.device)

    @property
    def held_features(self) -> Features:
        """Their features."""
        return self.features[:MAX_CALIBRATED]

    @property
    def held_weights(self) -> Tensor:
        """Their weights, in full."""
        return self.weights[self.held] / self.weights.mean()


class PriorMean(NamedTuple):
    """What is known of the targets without labels. Its mean over the pool is 0."""

    at_labelled: Tensor
    """[l, c]"""
    average_row: Features | None
    """The pool's, if there is one. The process there is close to its mean over the pool."""
    unknown: float
    """From 0 to 1: how much of the pool may be unlike every labelled row."""
    clarity: float = 1
    """From 0 to 1: how much to expect of it before any label."""


@dataclass(frozen=True)
class Process:
    """The regression under the settings that suit its targets."""

    inducing: Features
    settings: Settings
    regression: Regression

    @classmethod
    def fit(
        cls,
        data: Labelled,
        targets: Tensor,
        prior: PriorMean | None = None,
        contrast: Tensor | None = None,
    ) -> Self:
        """Regress centred ``targets``, [l, c], less the trusted share of a ``prior`` mean.

        ``contrast`` is how much each row counts in tuning.
        """
        rows = data.features
        expected = torch.zeros_like(targets) if prior is None else prior.at_labelled
        # Beside far heavier rows the others would look like noise.
        weights = (data.weights / data.weights.median()).clamp(max=_MAX_WEIGHT)
        contrast = torch.ones_like(weights) if contrast is None else contrast
        parts = (part[:MAX_TUNED] for part in (targets, expected, weights, contrast))
        settings = tune(rows[:MAX_TUNED], *parts, clarity=prior.clarity if prior else 1)
        residuals = targets - settings.trust * expected
        # Labels of one class must not lift it everywhere.
        if prior and prior.average_row is None:
            residuals -= prior.unknown * residuals.mean(0)
        if prior and prior.average_row is not None:
            rows = rows.followed_by(prior.average_row)
            residuals = pad(residuals, (0, 0, 0, 1))
            weights = pad(weights, (0, 1), value=_AVERAGE_ROW_WEIGHT)
        kernel = rows.kernel(inducing := rows[:MAX_INDUCING], settings.weights)
        regression = Regression(kernel[:MAX_INDUCING], kernel, residuals, weights / settings.noise)
        return cls(inducing, settings, regression)

    def posterior(self, readers: list[Reader], temperature: float, readout: Readout) -> Posterior:
        """Return the finished model."""
        weights, noise, _ = self.settings
        explained = self.regression.explained()
        return Posterior(readers, self.inducing, weights, noise, explained, temperature, readout)
