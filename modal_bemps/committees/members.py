"""Seeding, fitting and asking one scikit-learn classifier, which may be or end in a skorch net."""

from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline, make_pipeline
from skorch import NeuralNet, NeuralNetBinaryClassifier
from skorch.callbacks import EarlyStopping
from skorch.helper import predefined_split
from torch import nn

from modal_bemps.committees.base import Floats, Lesson
from modal_bemps.committees.splits import Split
from modal_bemps.inputs.labels import Labels
from modal_bemps.inputs.rows import Rows, take
from modal_bemps.networks.guards import FiniteLoss, interruptible, release
from modal_bemps.runtime.seeds import draw_seed, torch_seed


def final_step(estimator: Any) -> Any:
    """Return the estimator inside any Pipelines, frozen estimators and fitted searches."""
    inner = _inner(estimator)
    return estimator if inner is None else final_step(inner)


def final_input(estimator: Any, X: Rows) -> Rows:
    """Return what ``final_step(estimator)`` is given for ``X``."""
    for _, step in estimator.steps[:-1] if isinstance(estimator, Pipeline) else []:
        # imbalanced-learn's samplers act only during a fit.
        if step is not None and step != "passthrough" and not hasattr(step, "fit_resample"):
            X = step.transform(X)
    inner = _inner(estimator)
    return X if inner is None else final_input(inner, X)


def _inner(estimator: Any) -> Any:
    if isinstance(estimator, Pipeline):
        return estimator[-1]
    if isinstance(estimator, FrozenEstimator):
        return estimator.estimator
    return getattr(estimator, "best_estimator_", None)


def fit_member(estimator: Any, lesson: Lesson, classes: Labels, split: Split, seed: int) -> Any:
    """Return a seeded clone of ``estimator``, fitted on the split's training rows."""
    member, rng = clone(estimator), np.random.default_rng(seed)
    seeded = [name for name in member.get_params() if name.split("__")[-1] == "random_state"]
    if seeded:
        member.set_params(**{name: draw_seed(rng) for name in sorted(seeded)})
    X, y = take(lesson.X, split.training), lesson.y[split.training]
    net = final_step(member)
    if not isinstance(net, NeuralNet):
        return member.fit(X, classes[y])  # Real labels, which class_weight refers to.
    targets = lesson.y.astype(
        np.float32 if isinstance(net, NeuralNetBinaryClassifier) else np.int64
    )
    with torch_seed(seed, net.device or "cpu"):
        X, y = _fit_transformers(member, X, targets[split.training])
        held = None
        if len(split.validation):
            held_X = final_input(member, take(lesson.X, split.validation))
            held = net.get_dataset(held_X, targets[split.validation])
        _fit_net(net, X, y, held, len(classes))
    return member


def probabilities(estimator: Any, X: Rows) -> Floats:
    """Return ``predict_proba(X)``, or a classifier's certain vote where it has none."""
    if not hasattr(estimator, "predict_proba"):
        return (np.asarray(estimator.predict(X))[:, None] == estimator.classes_).astype(float)
    if isinstance(final_step(estimator), NeuralNet):
        with torch_seed(0):  # Its data loader draws from torch's global generator.
            return np.asarray(estimator.predict_proba(X))
    return np.asarray(estimator.predict_proba(X))


def last_linear_input(net: NeuralNet, X: Rows) -> Floats | None:
    """Return the input of the last ``nn.Linear`` that the net's forward pass calls, if any."""
    latest: list[torch.Tensor] = []
    batches: list[torch.Tensor] = []

    def note(_: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        latest[:] = inputs[:1]

    linears = [layer for layer in net.module_.modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(note) for layer in linears]
    try:
        with torch_seed(0):
            for _ in net.forward_iter(X):
                batches.extend(features.flatten(1).float().cpu() for features in latest)
    finally:
        for hook in hooks:
            hook.remove()
    one_per_row = sum(map(len, batches)) == len(net.get_dataset(X))
    return torch.cat(batches).numpy() if one_per_row else None


def _fit_transformers(estimator: Any, X: Rows, y: Labels) -> tuple[Rows, Labels]:
    """Fit all that comes before the net, which needs its validation rows transformed."""
    while isinstance(estimator, Pipeline):
        for _, step in estimator.steps[:-1]:
            if hasattr(step, "fit_resample"):
                X, y = step.fit_resample(X, y)
            elif step is not None and step != "passthrough":
                X = make_pipeline(step).fit_transform(X, y)
        estimator = estimator[-1]
    return X, y


def _fit_net(net: NeuralNet, X: Rows, y: Labels, held: Any, n_classes: int) -> None:
    def stops(callback: Any) -> bool:
        return isinstance(callback[1] if isinstance(callback, tuple) else callback, EarlyStopping)

    callbacks = [] if net.callbacks in (None, "disable") else list(net.callbacks)
    if held is None:
        callbacks = [callback for callback in callbacks if not stops(callback)]
    elif not any(map(stops, callbacks)):
        callbacks.append(EarlyStopping(load_best=True))
    net.set_params(
        callbacks=[FiniteLoss(), *callbacks],
        train_split=None if held is None else predefined_split(held),
        verbose=0,
        warm_start=False,
    )
    try:
        with interruptible(net):
            net.fit(X, y)
    except IndexError as error:
        if "Target" not in str(error):
            raise
        raise ValueError(
            f"The skorch module needs an output for each of the {n_classes} classes: {error}"
        ) from error
    release(net)
