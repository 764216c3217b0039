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

_FOLDS = 5
_MIN_SELF_TRAINING_WIDTH = 32
_SELF_TRAINED_WEIGHTS = (0.3, 0.5, 0.2)


@dataclass(frozen=True)
class Labelled:
    """Distinct labelled rows in random order, so that any first few are a sample."""

    features: Features
    codes: Tensor
    weights: Tensor
    n_classes: int


def fit_posterior(pool: Unlabelled, data: Labelled, *, self_trains: bool) -> Posterior:
    """Return the posterior after these labels, of which there may be none."""
    rows, weights = data.features, data.weights
    targets = one_hot(data.codes, data.n_classes).to(rows.dtype) - 1 / data.n_classes
    names = pool.prior(weights @ (targets + 1 / data.n_classes))
    prior = _centred_prior(names, rows, data.n_classes)
    first = slice(MAX_TUNED)
    view_weights, noise, trust = tune(rows[first], targets[first], prior[first], weights[first])

    inducing = rows[:MAX_INDUCING]
    kernel = rows.kernel(inducing, view_weights)
    process = Regression(kernel[:MAX_INDUCING], kernel, targets - trust * prior, weights / noise)
    coefficients = process.coefficients()
    del kernel  # With many labels, it is the largest array.

    held = torch.arange(min(len(rows), MAX_CALIBRATED), device=rows.device)
    means = process.leave_one_out(held) + trust * prior[held]
    temperature = fit_temperature(means, data.codes[held], weights[held])
    scores, default, linear = temperature * means[..., None], [1.0], None
    if self_trains and _can_self_train(pool, data):
        # A row's own label also shapes the guesses at its neighbours, so whole folds are left out.
        folds = [held[start::_FOLDS] for start in range(_FOLDS)]
        versions = torch.stack([coefficients, *map(process.coefficients_without, folds)], 1)
        guesses = torch.tensordot(pool.features.kernel(inducing, view_weights), versions, 1)
        guesses += trust * _centred_prior(names, pool.features, data.n_classes)[:, None]
        slopes, biases = self_train(pool, guesses, temperature)
        unseen, dense = scores.new_empty(len(held), data.n_classes, 2), rows[: len(held)].dense
        for version, fold in enumerate(folds, 1):
            unseen[fold] = torch.tensordot(dense[fold], slopes[:, version], 1) + biases[version]
        scores, default = torch.cat([scores, unseen], -1), [*_SELF_TRAINED_WEIGHTS]
        linear = slopes[:, 0], biases[0]

    of, mixing, bias = calibrate(
        scores, scores.new_tensor(default), data.codes[held], weights[held]
    )
    of_process = of[0] * temperature * mixing
    return Posterior(
        pool.readers,
        names,
        inducing,
        view_weights,
        noise,
        temperature,
        process.explained(),
        of_kernel=coefficients @ of_process,
        of_features=linear[0] @ of[1:] @ mixing if linear else None,
        of_prior=trust * (of_process - of_process.mean(0)) if names else None,
        bias=bias + linear[1] @ of[1:] @ mixing if linear else bias,
    )


def _centred_prior(names: NamePrior | None, rows: Features, n_classes: int) -> Tensor:
    if names is None:
        return torch.zeros(len(rows), n_classes, dtype=rows.dtype, device=rows.device)
    return names(rows) - 1 / n_classes


def _can_self_train(pool: Unlabelled, data: Labelled) -> bool:
    """It needs rows of every class, and features that a linear model suits."""
    n_rows, width = pool.features.dense.shape
    has_rows = n_rows >= ROWS_PER_CLASS * data.n_classes
    return has_rows and width >= _MIN_SELF_TRAINING_WIDTH
