"""Seeding and fitting one member: a scikit-learn classifier, which may end in a skorch net."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter
from skorch import NeuralNet, NeuralNetBinaryClassifier
from skorch.callbacks import EarlyStopping
from skorch.helper import predefined_split

from modal_bemps.adapters.wrappers import final_input, final_step, weight_argument
from modal_bemps.committees.base import TrainingSet
from modal_bemps.committees.splits import Split, weighted_sample
from modal_bemps.labels.arrays import Labels
from modal_bemps.networks.training import FiniteLoss, free_training_state, interruptible
from modal_bemps.rows.containers import Rows, take
from modal_bemps.runtime.seeds import draw_seed, torch_seed


def fit_member(estimator: Any, data: TrainingSet, classes: Labels, split: Split, seed: int) -> Any:
    """Return a seeded clone of ``estimator``, fitted on the split's training rows."""
    member = seeded_clone(estimator, rng := np.random.default_rng(seed))
    rows, options, net = split.training, {}, final_step(member)
    if data.weights is not None and has_fit_parameter(net, "sample_weight"):
        options[weight_argument(member)] = data.weights[rows]
    elif data.weights is not None:
        _, strata = np.unique(data.codes[rows], axis=0, return_inverse=True)
        rows = rows[weighted_sample(strata.ravel(), data.weights[rows], rng)]
    if not isinstance(net, NeuralNet):
        y = classes[data.codes[rows]] if data.codes.ndim == 1 else data.codes[rows]
        return _fit_classifier(member, take(data.X, rows), y, options)
    targets = data.codes.astype(
        np.float32 if isinstance(net, NeuralNetBinaryClassifier) else np.int64
    )
    with torch_seed(seed, net.device or "cpu"):
        X, y = _fit_transformers(member, take(data.X, rows), targets[rows])
        held = None
        if len(split.validation):
            held_X = final_input(member, take(data.X, split.validation))
            held = net.get_dataset(held_X, targets[split.validation])
        _fit_net(net, X, y, held, len(classes))
    return member


def seeded_clone(estimator: Any, rng: np.random.Generator) -> Any:
    """Return a clone with every ``random_state`` in it set anew."""
    member = clone(estimator)
    member.set_params(**{name: draw_seed(rng) for name in _parameters(member, "random_state")})
    return member


def limit_neighbours(member: Any, n_rows: int) -> None:
    """The first rounds have fewer rows than the estimator was set up for."""
    for path, n_neighbors in _parameters(member, "n_neighbors").items():
        if isinstance(n_neighbors, Integral) and int(n_neighbors) > n_rows:
            member.set_params(**{path: max(1, n_rows // 2)})


def takes_codes(estimator: Any) -> bool:
    """Tell whether the estimator holds an XGBoost model, whose labels must be 0, 1, 2, ..."""
    parts = [estimator, *estimator.get_params().values()]
    return any(hasattr(part, "get_xgb_params") for part in parts)


def _parameters(estimator: Any, name: str) -> dict[str, Any]:
    """Return the parameters of this name at any depth, in a fixed order."""
    values = estimator.get_params()
    return {path: values[path] for path in sorted(values) if path.split("__")[-1] == name}


def _fit_classifier(member: Any, X: Rows, y: Labels, options: dict[str, Any]) -> Any:
    """Fit on real labels where that can be, since ``class_weight`` refers to them."""
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    limit_neighbours(member, len(y))
    for path, objective in _parameters(member, "objective").items():
        if isinstance(objective, str) and objective.startswith("multi"):
            member.set_params(**{path.removesuffix("objective") + "num_class": len(counts)})
        elif (num_class := path.removesuffix("objective") + "num_class") in member.get_params():
            member.set_params(**{num_class: None})
    try:
        return member.fit(X, codes if takes_codes(member) else y, **options)
    except ValueError as error:
        error.add_note(
            f"This member was given {len(y)} of the labelled rows, {counts.min()} of them in its "
            "smallest class."
        )
        raise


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
    free_training_state(net)


_NO_AND_YES = np.arange(2)


@dataclass(frozen=True)
class PerLabel:
    """For each label a classifier, or the 0 or 1 that all its training rows have."""

    parts: list[Any]

    @property
    def first(self) -> Any:
        """A classifier whose features stand for all, if there is one."""
        return next((part for part in self.parts if not isinstance(part, int)), None)


def fit_multi_label(estimator: Any, data: TrainingSet, split: Split, seed: int) -> Any:
    """Fit one clone where the estimator predicts probabilities for several labels itself."""
    if _takes_matrix(estimator) and data.codes.shape[1] > 1:
        return fit_member(estimator, data, _NO_AND_YES, split, seed)

    def part(column: np.ndarray) -> Any:
        if len(answers := np.unique(column[split.training])) == 1:
            return int(answers[0])
        return fit_member(estimator, replace(data, codes=column), _NO_AND_YES, split, seed)

    return PerLabel([part(column) for column in data.codes.T])


def _takes_matrix(estimator: Any) -> bool:
    step = final_step(estimator)
    if not isinstance(step, BaseEstimator) or takes_codes(estimator):
        return False
    tags = get_tags(step)
    is_multi = tags.classifier_tags is not None and tags.classifier_tags.multi_label
    return is_multi and hasattr(step, "predict_proba")
