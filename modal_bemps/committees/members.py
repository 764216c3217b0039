"""Seeding and fitting one member: a scikit-learn estimator, which may end in a skorch net."""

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

from modal_bemps.adapters.estimators import final_input, final_step, weight_argument
from modal_bemps.adapters.libraries import as_fit_takes
from modal_bemps.committees.base import TrainingSet
from modal_bemps.committees.splits import Split, weighted_sample
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.weights import Weights
from modal_bemps.networks.training import FiniteLoss, free_training_state, guarded_fit
from modal_bemps.rows.containers import Positions, Rows, take
from modal_bemps.runtime.devices import Device
from modal_bemps.runtime.seeds import draw_seed, torch_seed

NO_AND_YES = np.arange(2)
"""The classes of one label, where a row may have several."""


@dataclass(frozen=True)
class PerLabel:
    """A member with a part for each label: a classifier, or the 0 or 1 that all its rows had."""

    parts: list[Any]

    @property
    def classifiers(self) -> list[Any]:
        """The parts that are not constant."""
        return [part for part in self.parts if not isinstance(part, int)]


def fit_member(estimator: Any, data: TrainingSet, split: Split, seed: int, classes: Labels) -> Any:
    """Return a seeded clone of ``estimator``, fitted on the split's training rows."""
    rng = np.random.default_rng(seed)
    member = _seeded_clone(estimator, rng)
    step = final_step(member)
    rows = split.training
    options = {}
    if data.weights is not None and has_fit_parameter(step, "sample_weight"):
        options[weight_argument(member)] = data.weights[rows]
    elif data.weights is not None:
        _, strata = np.unique(data.codes[rows], axis=0, return_inverse=True)
        rows = rows[weighted_sample(strata.ravel(), data.weights[rows], rng)]
    if isinstance(step, NeuralNet):
        with torch_seed(seed, _device_of(step)):
            _fit_ending_in_net(member, data, Split(rows, split.validation), len(classes))
        return member
    y = classes[data.codes[rows]] if data.codes.ndim == 1 else data.codes[rows]
    return _fit_classifier(member, take(data.X, rows), y, options)


def fit_multi_label(estimator: Any, data: TrainingSet, split: Split, seed: int) -> Any:
    """Return a member for several labels: one clone if it can predict them all, else one each."""
    if _takes_matrix(estimator) and data.codes.shape[1] > 1:
        return fit_member(estimator, data, split, seed, NO_AND_YES)
    parts = []
    for column in data.codes.T:
        answers = np.unique(column[split.training])
        if len(answers) == 1:
            parts.append(int(answers[0]))
        else:
            one_label = replace(data, codes=column)
            parts.append(fit_member(estimator, one_label, split, seed, NO_AND_YES))
    return PerLabel(parts)


def fit_regressor(
    estimator: Any, X: Rows, y: Labels, weights: Weights, seed: int
) -> tuple[Any, Positions]:
    """Return a seeded clone fitted on a bootstrap sample, and that sample.

    One that takes no weights gets rows drawn in proportion to them.
    """
    rng = np.random.default_rng(seed)
    member = _seeded_clone(estimator, rng)
    step = final_step(member)
    takes_weights = np.ptp(weights) > 0 and has_fit_parameter(step, "sample_weight")
    rows = rng.choice(len(y), len(y), p=None if takes_weights else weights / weights.sum())
    options = {weight_argument(member): weights[rows]} if takes_weights else {}
    _limit_neighbours(member, len(y))
    with torch_seed(seed, _device_of(step)), guarded_fit(step):
        member.fit(take(X, rows), as_fit_takes(member, y[rows]), **options)
    return member, rows


def takes_codes(estimator: Any) -> bool:
    """Tell whether the estimator holds an XGBoost model, whose labels must be 0, 1, 2, ..."""
    parts = [estimator, *estimator.get_params().values()]
    return any(hasattr(part, "get_xgb_params") for part in parts)


def _seeded_clone(estimator: Any, rng: np.random.Generator) -> Any:
    """Return a clone with every ``random_state`` in it set anew."""
    member = clone(estimator)
    member.set_params(**{name: draw_seed(rng) for name in _parameters(member, "random_state")})
    return member


def _device_of(step: Any) -> Device:
    """Return the device whose random generator a member's last step draws from."""
    return step.device if isinstance(step, NeuralNet) and step.device else "cpu"


def _limit_neighbours(member: Any, n_rows: int) -> None:
    """Lower any ``n_neighbors`` that exceeds the rows, as it may in the first rounds."""
    for path, n_neighbors in _parameters(member, "n_neighbors").items():
        if isinstance(n_neighbors, Integral) and int(n_neighbors) > n_rows:
            member.set_params(**{path: max(1, n_rows // 2)})


def _parameters(estimator: Any, name: str) -> dict[str, Any]:
    """Return the parameters of this name at any depth, in a fixed order."""
    values = estimator.get_params()
    return {path: values[path] for path in sorted(values) if path.split("__")[-1] == name}


def _fit_classifier(member: Any, X: Rows, y: Labels, options: dict[str, Any]) -> Any:
    """Fit on real labels where that can be, since ``class_weight`` refers to them."""
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    _limit_neighbours(member, len(y))
    _set_boosting_classes(member, len(counts))
    try:
        return member.fit(X, codes if takes_codes(member) else y, **options)
    except ValueError as error:
        error.add_note(
            f"This member was given {len(y)} of the labelled rows, {counts.min()} of them in its "
            "smallest class."
        )
        raise


def _set_boosting_classes(member: Any, n_classes: int) -> None:
    """Match XGBoost's and LightGBM's ``num_class`` to their objective and the classes so far."""
    for path, objective in _parameters(member, "objective").items():
        num_class = path.removesuffix("objective") + "num_class"
        if isinstance(objective, str) and objective.startswith("multi"):
            member.set_params(**{num_class: n_classes})
        elif num_class in member.get_params():
            member.set_params(**{num_class: None})


def _fit_ending_in_net(member: Any, data: TrainingSet, split: Split, n_classes: int) -> None:
    net = final_step(member)
    dtype = np.float32 if isinstance(net, NeuralNetBinaryClassifier) else np.int64
    targets = data.codes.astype(dtype)
    X, y = _fit_transformers(member, take(data.X, split.training), targets[split.training])
    held = None
    if len(split.validation):
        held_X = final_input(member, take(data.X, split.validation))
        held = net.get_dataset(held_X, targets[split.validation])
    _fit_net(net, X, y, held, n_classes)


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
    """Fit the net, which stops early on the data set ``held`` if there is one."""
    callbacks = [] if net.callbacks in (None, "disable") else list(net.callbacks)
    if held is None:
        callbacks = [callback for callback in callbacks if not _stops_early(callback)]
    elif not any(map(_stops_early, callbacks)):
        callbacks.append(EarlyStopping(load_best=True))
    net.set_params(
        callbacks=[FiniteLoss(), *callbacks],
        train_split=None if held is None else predefined_split(held),
        verbose=0,
        warm_start=False,
    )
    try:
        with guarded_fit(net):
            net.fit(X, y)
    except IndexError as error:
        if "Target" not in str(error):
            raise
        raise ValueError(
            f"The skorch module needs an output for each of the {n_classes} classes: {error}"
        ) from error
    free_training_state(net)


def _stops_early(callback: Any) -> bool:
    if isinstance(callback, tuple):  # It has a name.
        callback = callback[1]
    return isinstance(callback, EarlyStopping)


def _takes_matrix(estimator: Any) -> bool:
    step = final_step(estimator)
    if not isinstance(step, BaseEstimator) or takes_codes(estimator):
        return False
    tags = get_tags(step)
    is_multi = tags.classifier_tags is not None and tags.classifier_tags.multi_label
    return is_multi and hasattr(step, "predict_proba")
