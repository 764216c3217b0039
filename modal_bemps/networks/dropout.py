"""MC dropout with fixed masks.

A gain compares a member's votes at two rows, so the member must be one function at both. A mask
therefore covers features, or channels, and is shared by all rows, positions and batches.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def dropout_layers(module: nn.Module) -> list[nn.Module]:
    """Return the layers that a mask can act on."""
    return [layer for layer in module.modules() if isinstance(layer, _DROPOUTS) and 0 < layer.p < 1]


@contextmanager
def fixed_masks(module: nn.Module, seed: int | None) -> Iterator[None]:
    """Apply the masks that ``seed`` names to a module in eval mode; none for ``None``."""
    with ExitStack() as hooks:
        if seed is not None:
            for index, layer in enumerate(dropout_layers(module)):
                hooks.enter_context(layer.register_forward_hook(partial(_mask, (seed, index))))
        yield


def _mask(seed: tuple[int, int], layer: nn.Dropout, _: object, output: Tensor) -> Tensor:
    axis = output.ndim - 1 if isinstance(layer, nn.Dropout) else 1
    # The same seed gives the same first values, even if padding makes this axis longer.
    kept = np.random.default_rng(seed).random(output.shape[axis]) >= layer.p
    mask = torch.from_numpy(kept / (1 - layer.p)).to(output)
    return output * mask.view(-1, *[1] * (output.ndim - 1 - axis))
