"""Minimising a smooth loss over a few numbers."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import optimize
from threadpoolctl import ThreadpoolController
from torch import Tensor

_THREADS = ThreadpoolController()


def minimise(loss: Callable[[Tensor], Tensor], start: Tensor, max_steps: int) -> Tensor:
    """Return the best point that L-BFGS finds from ``start``, with gradients from torch."""

    def value_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = start.new_tensor(values).requires_grad_()
        with torch.enable_grad():
            value = loss(point)
            (gradient,) = torch.autograd.grad(value, point)
        return value.item(), gradient.cpu().double().numpy()

    options = {"maxfun": max_steps, "ftol": 1e-4}
    first = start.cpu().double().numpy()
    with _THREADS.limit(limits=1, user_api="blas"):  # SciPy's idle threads spin on torch's cores.
        found = optimize.minimize(
            value_and_gradient, first, jac=True, method="L-BFGS-B", options=options
        )
    return start.new_tensor(found.x)
