"""A number per row: plain regression, with its uncertainty scaled by the left-out residuals."""

from dataclasses import dataclass

from torch import Tensor

from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.gaussian_process import Fit, GaussianProcess, LabelledData
from modal_bemps.fewshot.unlabelled import UnlabelledData

_PRIOR_ROWS = 2
"""Before the residuals say otherwise, the process has the variance of the labels themselves."""
_STD_OF_EQUAL_LABELS = 0.1
"""The standard deviation, as a share of their value, that is assumed while all labels are equal."""


@dataclass(frozen=True)
class NumberReadout:
    """The process's mean in the labels' unit. It is float64, since dates have a large mean."""

    kernel_weights: Tensor
    """[m, 1]"""
    bias: Tensor
    """[1]"""

    works_without_kernel = False

    def __call__(self, features: Features, kernel: Tensor) -> Tensor:
        """Return the mean, [n, 1]."""
        return kernel.double() @ self.kernel_weights + self.bias

    def votes(self, outputs: Tensor, deviations: Tensor, temperature: float) -> Tensor:
        """Return the members' predictions, [n, members], whose mean is the posterior's."""
        scaled = temperature * deviations[..., 0].double()
        return outputs + scaled - scaled.mean(1, keepdim=True)


def fit_numbers(pool: UnlabelledData, data: LabelledData) -> Fit:
    """Return the posterior after any number of labels, and the left-out predictions, [h, 1]."""
    y = data.codes[:, None]  # [l, 1]
    weights = data.weights.double() / data.weights.double().sum()  # [l]
    mean = weights @ y
    std = (weights @ (y - mean).square()).sqrt().item()
    if len(y.unique()) < 2:  # Their magnitude is the only hint of their unit.
        magnitude = y.abs().sum().item() / max(1, len(y))
        std = _STD_OF_EQUAL_LABELS * (magnitude or 1.0)

    targets = (y - mean) / std
    gp = GaussianProcess.fit(data, targets.to(data.features.dtype))
    readout = NumberReadout(std * gp.regression.coefficients().double(), mean)
    left_out = mean + std * gp.regression.leave_one_out(data.held_out).double()

    residuals = gp.regression.standardised_residuals(data.held_out)  # [h, 1]
    variance = (residuals.square().sum().item() + _PRIOR_ROWS) / (len(residuals) + _PRIOR_ROWS)
    temperature = std * variance**0.5
    posterior = gp.posterior(pool.extractors, temperature, readout)
    return Fit(posterior, left_out, data.held_out_weights)
