"""Checks and clean-up around skorch's ``fit``, for our nets and for users' own."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from skorch import NeuralNet
from skorch.callbacks import Callback


class FiniteLoss(Callback):
    """Raise on a NaN or infinite loss, which skorch would train on in silence."""

    def on_epoch_end(self, net: NeuralNet, **_: Any) -> None:
        """Check the epoch's batches."""
        for loss in net.history[-1, "batches", :, "train_loss"]:
            if not math.isfinite(loss):
                raise ValueError(
                    f"The training loss is {loss} in epoch {len(net.history)}. Lower the learning "
                    "rate and check the inputs. A skorch module of your own that returns logits "
                    "needs criterion=torch.nn.CrossEntropyLoss."
                )


@contextmanager
def interruptible(estimator: object) -> Iterator[None]:
    """Let Ctrl-C out of a skorch net's ``fit``. Other estimators need nothing.

    skorch swallows KeyboardInterrupt, because early stopping raises it too.
    """
    if not isinstance(estimator, NeuralNet):
        yield
        return
    fit_loop, interrupts = estimator.fit_loop, []

    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return fit_loop(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            if not any(_has_stopped(callback) for _, callback in estimator.callbacks_):
                interrupts.append(interrupt)
            raise

    estimator.fit_loop = watched
    try:
        yield
    finally:
        del estimator.fit_loop
    if interrupts:
        raise interrupts[0]


def free_training_state(net: NeuralNet) -> None:
    """Drop what only training needed, which is four times the size of the weights."""
    net.optimizer_.state.clear()
    net.module_.zero_grad(set_to_none=True)
    net.module_.eval()
    net.train_split = None
    for _, callback in net.callbacks_:
        # These keep a reference to the weights, which a pickle would store again.
        for name in {"best_model_weights_", "lr_scheduler_"} & vars(callback).keys():
            setattr(callback, name, None)


def _has_stopped(callback: Any) -> bool:
    return hasattr(callback, "misses_") and callback.misses_ >= callback.patience
