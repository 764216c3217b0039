"""modAL fits one estimator again and again: what a refit keeps, and undoing one that fails."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor, nn

from modal_bemps.labels.arrays import Labels

InitialWeights: TypeAlias = tuple[nn.Module, dict[str, Tensor]] | None


def restart_module(estimator: Any, initial: InitialWeights) -> InitialWeights:
    """Put back a skorch module instance's first weights, and return them for the next call.

    Given an instance and not a class, skorch would go on from the last fit's weights.
    """
    if not _has_module_instance(estimator) or estimator.warm_start:
        return initial
    if initial and initial[0] is estimator.module:
        estimator.module.load_state_dict(initial[1])
        return initial
    return estimator.module, copy.deepcopy(estimator.module.state_dict())


def warn_if_it_forgets(estimator: Any, y: Labels) -> None:
    """Warn if a fit on the labels ``y`` alone would lose what the estimator has learned."""
    continues = getattr(estimator, "warm_start", False) or _has_module_instance(estimator)
    if continues and not isinstance(estimator, NeuralNet):  # It still resets its classes.
        continues = np.isin(getattr(estimator, "classes_", []), y).all()
    if hasattr(estimator, "get_params") and not continues:
        warnings.warn(
            f"With only_new=True, this {type(estimator).__name__} is fitted on the new rows alone, "
            "and forgets all earlier rows or their classes. To store rows now and fit later, pass "
            "refit=False instead.",
            stacklevel=3,
        )


def _has_module_instance(estimator: Any) -> bool:
    return isinstance(estimator, NeuralNet) and isinstance(estimator.module, nn.Module)


@contextmanager
def rolled_back_on_error(estimator: object) -> Iterator[None]:
    """Restore ``estimator``, and every estimator inside it, if the block raises.

    They are restored in place, since the caller may hold a Pipeline's steps too. A deep copy
    would not do that, and fails on whatever can't be pickled.
    """
    parts: dict[int, Any] = {}
    _find_parts(estimator, parts)
    states = [
        (part, {name: _shallow_copy(value) for name, value in vars(part).items()})
        for part in parts.values()
        if not isinstance(part, torch.nn.Module)
    ]
    # A warm-started net goes on training the weights that it has.
    weights = [
        (tensor, tensor.detach().clone())
        for part in parts.values()
        if isinstance(part, torch.nn.Module)
        for tensor in (*part.parameters(), *part.buffers())
        if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter)
    ]
    try:
        yield
    except BaseException:
        for part, state in states:
            part.__dict__.clear()
            part.__dict__.update(state)
        for tensor, saved in weights:
            tensor.detach().copy_(saved)
        raise


def _find_parts(value: Any, parts: dict[int, Any]) -> None:
    if isinstance(value, list | tuple):
        for item in value:
            _find_parts(item, parts)
    elif isinstance(value, torch.nn.Module):
        parts[id(value)] = value
    elif hasattr(value, "fit") and isinstance(getattr(value, "__dict__", None), dict):
        is_new = id(value) not in parts
        parts[id(value)] = value
        # Our committees replace their members, and never change one.
        if is_new and not getattr(value, "_replaces_members", False):
            _find_parts(list(vars(value).values()), parts)


def _shallow_copy(value: object) -> object:
    return copy.copy(value) if isinstance(value, list | dict | set | np.ndarray) else value
