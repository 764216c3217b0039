"""One class per row: regress, learn from the names and the unlabelled rows, and calibrate."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from modal_bemps.posterior.calibration import calibrate, fit_temperature
from modal_bemps.posterior.features import Features
from modal_bemps.posterior.fitting import Labelled, Process
from modal_bemps.posterior.model import Posterior
from modal_bemps.posterior.names import ROWS_PER_CLASS, NamePrior
from modal_bemps.posterior.self_training import self_train
from modal_bemps.posterior.unlabelled import Unlabelled

_MIN_SELF_TRAINING_WIDTH = 32
_SELF_TRAINED_WEIGHTS = (0.3, 0.5, 0.2)


@dataclass(frozen=True)
class ClassReadout:
    """Logits are linear in a row's kernel with the inducing rows, its features and its prior."""

    kernel_weights: Tensor
    """[m, c]"""
    feature_weights: Tensor | None
    """[dense width, c], from self-training."""
    prior: NamePrior | None
    prior_weights: Tensor | None
    """[c, c]"""
    bias: Tensor

    @property
    def works_without_kernel(self) -> bool:
        """Whether there is a linear part to go by."""
        return self.feature_weights is not None

    def __call__(self, features: Features, kernel: Tensor) -> Tensor:
        """Return the logits."""
        logits = torch.addmm(self.bias, kernel, self.kernel_weights[: kernel.shape[1]])
        if self.feature_weights is not None:
            logits += features.dense_times(self.feature_weights)
        if self.prior is not None and self.prior_weights is not None:
            logits += self.prior(features) @ self.prior_weights
        return logits


def fit_classes(pool: Unlabelled, data: Labelled, *, self_trains: bool) -> tuple[Posterior, Tensor]:
    """Return the posterior after any number of labels, and the held rows' left-out logits."""
    rows, n_classes, held = data.features, data.n_classes, data.held
    targets = one_hot(data.codes, n_classes).to(rows.dtype)
    names = pool.prior(counts=targets.sum(0))
    prior = _centred_prior(names, rows, n_classes)
    process = Process.fit(data, targets.sub_(1 / n_classes), prior)
    regression, (view_weights, _, trust) = process.regression, process.settings

    labels = data.codes[held], data.held_weights
    means = regression.leave_one_out(held) + trust * prior[held]
    temperature = fit_temperature(means, *labels)
    scores, default, linear = temperature * means[..., None], [1.0], None
    if self_trains and _can_self_train(pool, data):
        kernel = pool.features.kernel(process.inducing, view_weights)
        pool_prior = trust * _centred_prior(names, pool.features, n_classes)
        linear = self_train(pool, regression, kernel, pool_prior, temperature, rows[: len(held)])
        scores, default = torch.cat([scores, linear.held_out], -1), [*_SELF_TRAINED_WEIGHTS]

    kinds, mixing, bias = calibrate(scores, scores.new_tensor(default), *labels)
    mean_to_logits = kinds[0] * temperature * mixing
    readout = ClassReadout(
        kernel_weights=regression.coefficients() @ mean_to_logits,
        feature_weights=linear.slopes @ kinds[1:] @ mixing if linear else None,
        prior=names,
        prior_weights=trust * (mean_to_logits - mean_to_logits.mean(0)) if names else None,
        bias=bias + linear.biases @ kinds[1:] @ mixing if linear else bias,
    )
    return process.posterior(pool.readers, temperature, readout), scores @ kinds @ mixing + bias


def _centred_prior(names: NamePrior | None, rows: Features, n_classes: int) -> Tensor:
    if names is None:
        return torch.zeros(len(rows), n_classes, dtype=rows.dtype, device=rows.device)
    return names(rows) - 1 / n_classes


def _can_self_train(pool: Unlabelled, data: Labelled) -> bool:
    """It needs enough unlabelled rows for the classes, and features that a linear model suits."""
    n_rows, width = pool.features.dense.shape
    has_rows = n_rows >= ROWS_PER_CLASS * data.n_classes
    return has_rows and width >= _MIN_SELF_TRAINING_WIDTH
