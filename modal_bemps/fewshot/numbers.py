"""A number per row: plain regression, with its spread taken from left-out errors."""

from dataclasses import dataclass

from torch import Tensor

from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.gaussian_process import LabelledData, Process
from modal_bemps.fewshot.posterior import Posterior
from modal_bemps.fewshot.unlabelled import UnlabelledData

_PRIOR_ROWS = 2
"""Before the labels say otherwise, the process has the spread of the labels themselves."""
_SPREAD_OF_EQUAL = 0.1
"""The spread, as a share of their value, that is assumed while all labels are equal."""


@dataclass(frozen=True)
class NumberReadout:
    """In float64, since numbers such as dates have a mean far above their spread."""

    kernel_weights: Tensor
    bias: Tensor

    works_without_kernel = False

    def __call__(self, features: Features, kernel: Tensor) -> Tensor:
        """Return the mean, [n, 1]."""
        return kernel.double() @ self.kernel_weights + self.bias

    def votes(self, outputs: Tensor, deviations: Tensor, temperature: float) -> Tensor:
        """Return the members' predictions, [n, members], whose mean is the posterior's."""
        scaled = temperature * deviations[..., 0].double()
        return outputs + scaled - scaled.mean(1, keepdim=True)


def fit_numbers(pool: UnlabelledData, data: LabelledData) -> tuple[Posterior, Tensor]:
    """Return the posterior after any number of labels, and the held rows' left-out predictions."""
    y, shares = data.codes[:, None], data.weights.double() / data.weights.double().sum()
    mean = shares @ y
    spread = (shares @ (y - mean).square()).sqrt().item()
    if len(y.unique()) < 2:  # Their size is the only hint of their unit.
        spread = _SPREAD_OF_EQUAL * (y.abs().sum().item() / max(1, len(y)) or 1.0)
    process = Process.fit(data, ((y - mean) / spread).to(data.features.dtype))
    regression, errors = process.regression, process.regression.standard_errors(data.held)
    variance = (errors.square().sum().item() + _PRIOR_ROWS) / (len(errors) + _PRIOR_ROWS)
    readout = NumberReadout(spread * regression.coefficients().double(), mean)
    posterior = process.posterior(pool.extractors, spread * variance**0.5, readout)
    return posterior, mean + spread * regression.leave_one_out(data.held).double()
