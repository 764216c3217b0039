"""Adding the labels: tune, regress, learn from the unlabelled rows, and calibrate."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from modal_bemps.posterior.calibration import calibrate, fit_temperature
from modal_bemps.posterior.features import Features
from modal_bemps.posterior.model import Posterior
from modal_bemps.posterior.names import ROWS_PER_CLASS, NamePrior
from modal_bemps.posterior.regression import Regression
from modal_bemps.posterior.self_training import self_train
from modal_bemps.posterior.tuning import tune
from modal_bemps.posterior.unlabelled import Unlabelled

MAX_TUNED, MAX_INDUCING, MAX_CALIBRATED = 800, 2500, 3000
"""The most labelled rows that each step uses, so that time stays linear in the labels."""

_MAX_WEIGHT = 10
_MIN_SELF_TRAINING_WIDTH = 32
_SELF_TRAINED_WEIGHTS = (0.3, 0.5, 0.2)


@dataclass(frozen=True)
class Labelled:
    """Labelled rows in random order, so that any first few are a sample."""

    features: Features
    codes: Tensor
    weights: Tensor
    n_classes: int


def fit_posterior(pool: Unlabelled, data: Labelled, *, self_trains: bool) -> Posterior:
    """Return the posterior after these labels, of which there may be none."""
    rows, n_classes = data.features, data.n_classes
    targets = one_hot(data.codes, n_classes).to(rows.dtype)
    names = pool.prior(counts=targets.sum(0))
    targets -= 1 / n_classes
    prior = _centred_prior(names, rows, n_classes)
    # Beside far heavier rows the others would look like noise. Calibration gets the full weights.
    weights = (data.weights / data.weights.median()).clamp(max=_MAX_WEIGHT)
    first = slice(MAX_TUNED)
    view_weights, noise, trust = tune(rows[first], targets[first], prior[first], weights[first])

    inducing = rows[:MAX_INDUCING]
    kernel = rows.kernel(inducing, view_weights)
    process = Regression(kernel[:MAX_INDUCING], kernel, targets - trust * prior, weights / noise)
    del kernel  # With many labels, it is the largest array.

    held = torch.arange(min(len(rows), MAX_CALIBRATED), device=rows.device)
    labels = data.codes[held], data.weights[held] / data.weights.mean()
    means = process.leave_one_out(held) + trust * prior[held]
    temperature = fit_temperature(means, *labels)
    scores, default, linear = temperature * means[..., None], [1.0], None
    if self_trains and _can_self_train(pool, data):
        pool_kernel = pool.features.kernel(inducing, view_weights)
        pool_prior = trust * _centred_prior(names, pool.features, n_classes)
        linear = self_train(pool, process, pool_kernel, pool_prior, temperature, rows[: len(held)])
        scores, default = torch.cat([scores, linear.held_out], -1), [*_SELF_TRAINED_WEIGHTS]

    kinds, mixing, bias = calibrate(scores, scores.new_tensor(default), *labels)
    mean_to_logits = kinds[0] * temperature * mixing
    return Posterior(
        pool.readers,
        names,
        inducing,
        view_weights,
        noise,
        temperature,
        process.explained(),
        kernel_weights=process.coefficients() @ mean_to_logits,
        feature_weights=linear.slopes @ kinds[1:] @ mixing if linear else None,
        prior_weights=trust * (mean_to_logits - mean_to_logits.mean(0)) if names else None,
        bias=bias + linear.biases @ kinds[1:] @ mixing if linear else bias,
    )


def _centred_prior(names: NamePrior | None, rows: Features, n_classes: int) -> Tensor:
    if names is None:
        return torch.zeros(len(rows), n_classes, dtype=rows.dtype, device=rows.device)
    return names(rows) - 1 / n_classes


def _can_self_train(pool: Unlabelled, data: Labelled) -> bool:
    """It needs enough unlabelled rows for the classes, and features that a linear model suits."""
    n_rows, width = pool.features.dense.shape
    has_rows = n_rows >= ROWS_PER_CLASS * data.n_classes
    return has_rows and width >= _MIN_SELF_TRAINING_WIDTH
