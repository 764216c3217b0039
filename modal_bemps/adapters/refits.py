"""modAL fits one estimator again and again: what a refit keeps, and undoing one that fails."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from skorch import NeuralNet
from torch import Tensor, nn

from modal_bemps.adapters.protocol import ModelProtocol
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
    if hasattr(estimator, "get_params") and not _keeps_learning(estimator, y):
        warnings.warn(
            f"With only_new=True, this {type(estimator).__name__} is fitted on the new rows alone, "
            "and forgets all earlier rows or their classes. To store rows now and fit later, pass "
            "refit=False instead.",
            stacklevel=3,
        )


@contextmanager
def rolled_back_on_error(estimator: object) -> Iterator[None]:
    """Restore ``estimator``, and every estimator inside it, if the block raises.

    They are restored in place, since the caller may hold a Pipeline's steps too. A deep copy
    would not do that, and fails on whatever can't be pickled.
    """
    parts: dict[int, Any] = {}
    _find_parts(estimator, parts)
    attributes = []
    weights = []
    for part in parts.values():
        if isinstance(part, nn.Module):  # A warm-started net goes on training the weights it has.
            weights += [(tensor, tensor.detach().clone()) for tensor in _changing_tensors(part)]
        else:
            attributes.append((part, _copied_attributes(part)))
    try:
        yield
    except BaseException:
        for part, saved_attributes in attributes:
            part.__dict__.clear()
            part.__dict__.update(saved_attributes)
        for tensor, saved_tensor in weights:
            tensor.detach().copy_(saved_tensor)
        raise


def _has_module_instance(estimator: Any) -> bool:
    return isinstance(estimator, NeuralNet) and isinstance(estimator.module, nn.Module)


def _keeps_learning(estimator: Any, y: Labels) -> bool:
    if isinstance(estimator, NeuralNet):
        return estimator.warm_start or _has_module_instance(estimator)
    if not getattr(estimator, "warm_start", False):
        return False
    return bool(np.isin(getattr(estimator, "classes_", []), y).all())  # It resets its classes.


def _find_parts(value: Any, parts: dict[int, Any]) -> None:
    """Add to ``parts``, by id, every estimator and torch module that a fit could change."""
    if isinstance(value, list | tuple):
        for item in value:
            _find_parts(item, parts)
    elif isinstance(value, nn.Module):
        parts[id(value)] = value
    elif _is_estimator(value) and id(value) not in parts:
        parts[id(value)] = value
        if not (isinstance(value, ModelProtocol) and value.traits.replaces_members):
            _find_parts(list(vars(value).values()), parts)


def _is_estimator(value: object) -> bool:
    return hasattr(value, "fit") and isinstance(getattr(value, "__dict__", None), dict)


def _changing_tensors(module: nn.Module) -> list[Tensor]:
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [*trainable, *module.buffers()]


def _copied_attributes(estimator: object) -> dict[str, Any]:
    """Return the attributes, with a shallow copy of each container that a fit could add to."""
    return {
        name: copy.copy(value) if isinstance(value, list | dict | set | np.ndarray) else value
        for name, value in vars(estimator).items()
    }
