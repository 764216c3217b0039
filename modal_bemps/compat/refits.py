"""modAL fits one estimator again and again. What does that keep from the fit before?"""

import copy
import warnings
from typing import Any, TypeAlias

import numpy as np
from skorch import NeuralNet
from torch import Tensor, nn

from modal_bemps.inputs.labels import Labels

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
