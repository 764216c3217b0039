"""What every kind of label needs: tune the process, and regress on the labels."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from modal_bemps.posterior.features import Features
from modal_bemps.posterior.model import Posterior, Readout
from modal_bemps.posterior.process import Regression
from modal_bemps.posterior.readers import Reader
from modal_bemps.posterior.tuning import Settings, tune

MAX_TUNED, MAX_INDUCING, MAX_CALIBRATED = 800, 2500, 3000
"""The most labelled rows that each step uses, so that time stays linear in the labels."""

_MAX_WEIGHT = 10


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
    def held_weights(self) -> Tensor:
        """Their weights, in full."""
        return self.weights[self.held] / self.weights.mean()


@dataclass(frozen=True)
class Process:
    """The regression under the settings that suit its targets."""

    inducing: Features
    settings: Settings
    regression: Regression

    @classmethod
    def fit(cls, data: Labelled, targets: Tensor, prior: Tensor | None = None) -> Self:
        """Regress centred ``targets``, [l, c], less the trusted share of a ``prior`` mean."""
        rows, first = data.features, slice(MAX_TUNED)
        prior = torch.zeros_like(targets) if prior is None else prior
        # Beside far heavier rows the others would look like noise.
        weights = (data.weights / data.weights.median()).clamp(max=_MAX_WEIGHT)
        settings = tune(rows[first], targets[first], prior[first], weights[first])
        kernel = rows.kernel(inducing := rows[:MAX_INDUCING], settings.weights)
        residuals, precision = targets - settings.trust * prior, weights / settings.noise
        return cls(
            inducing, settings, Regression(kernel[:MAX_INDUCING], kernel, residuals, precision)
        )

    def posterior(self, readers: list[Reader], temperature: float, readout: Readout) -> Posterior:
        """Return the finished model."""
        weights, noise, _ = self.settings
        explained = self.regression.explained()
        return Posterior(readers, self.inducing, weights, noise, explained, temperature, readout)
