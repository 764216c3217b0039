"""Training a module with skorch.

Targets are an array [items, members, outputs]: the encoded label, times its weight for that member.
That lets one net train several members, each on its own rows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import Callback, GradientNormClipping, LRScheduler
from skorch.helper import predefined_split
from torch import Tensor, nn
from torch.optim.lr_scheduler import LinearLR
from torch.utils.data import Dataset

from modal_bemps.networks.backbone import pad
from modal_bemps.networks.recipes import CrossEntropy, Recipe
from modal_bemps.rows.containers import Positions
from modal_bemps.rows.texts import Spans
from modal_bemps.runtime.devices import offload_to_cpu, retry_on_oom
from modal_bemps.runtime.seeds import torch_seed

Batch = tuple[dict[str, Tensor], Tensor]


@dataclass
class Examples(Dataset[Batch]):
    """The members' inputs, and the targets of their items."""

    rows: Sequence[Tensor]
    spans: Spans
    targets: Tensor

    def for_members(self, shares: Sequence[Positions]) -> "Examples":
        """Return the inputs that any member uses, weighted by how often each one does."""
        per_member = [np.bincount(share, minlength=self.spans.total) for share in shares]
        counts = np.stack(per_member, axis=1)  # [items, members]
        is_used = np.add.reduceat(counts, self.spans.starts).any(1)
        rows = np.flatnonzero(is_used)
        used = self.spans.items(rows)
        totals = counts.sum(0).clip(min=1)
        weights = torch.from_numpy(counts[used] * len(used) / totals).float()
        return Examples(
            [self.rows[position] for position in rows.tolist()],
            Spans(self.spans.sizes[rows]),
            weights[..., None] * self.targets[used],
        )

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(self.rows)


def train(
    module: Callable[[], nn.Module],
    training: Examples,
    validation: Examples,
    objective: CrossEntropy,
    recipe: Recipe,
    device: torch.device,
    seed: int,
) -> NeuralNet:
    """Return a trained net. With validation rows, each member keeps its best epoch's weights."""

    def attempt(batch_size: int) -> NeuralNet:
        net = new_net(
            module,
            objective,
            device,
            optimizer=torch.optim.AdamW,
            optimizer__fused=True,
            optimizer__weight_decay=recipe.weight_decay,
            optimizer__param_groups=_parameter_groups(recipe),
            lr=recipe.learning_rate,
            max_epochs=recipe.max_epochs,
            batch_size=batch_size,
            iterator_train=_Batches,
            iterator_train__shuffle=True,
            iterator_train__device=device,
            iterator_valid=_Batches,
            iterator_valid__device=device,
            iterator_valid__batch_size=4 * batch_size,
            train_split=predefined_split(validation) if len(validation) else None,
            callbacks=_callbacks(recipe, training, validation, batch_size),
        )
        with torch_seed(seed, device), torch.inference_mode(False), guarded_fit(net):
            net.fit(training)
        free_training_state(net)
        offload_to_cpu(net.module_, device)
        return net

    return retry_on_oom(attempt, min(recipe.batch_size, len(training)))


def new_net(
    module: Callable[[], nn.Module], objective: CrossEntropy, device: torch.device, **settings: Any
) -> NeuralNet:
    """Return a net that builds its module afresh: given an instance, skorch would train it on."""
    return _Net(
        module,
        criterion=_Loss,
        criterion__objective=objective,
        device=device,
        verbose=0,
        **settings,
    )


def _parameter_groups(recipe: Recipe) -> list[tuple[str, dict[str, float]]]:
    """Return the optimiser's settings for the parameters that learn faster, by their names."""
    boosted = {"lr": recipe.learning_rate * recipe.attention_boost}
    groups = [("body.last.query.*", boosted), ("body.last.key.*", boosted)]
    if recipe.bias_boost:
        groups.append(("bias", {"lr": recipe.learning_rate * recipe.bias_boost, "weight_decay": 0}))
    return groups


def _callbacks(
    recipe: Recipe, training: Examples, validation: Examples, batch_size: int
) -> list[Callback]:
    steps = recipe.max_epochs * math.ceil(len(training) / batch_size)
    decay = LRScheduler(
        LinearLR,
        step_every="batch",
        event_name=None,
        start_factor=1,
        end_factor=0,
        total_iters=steps,
    )
    callbacks = [FiniteLoss(), decay]
    counts = training.targets.sum((0, 1))
    if counts.max() > recipe.prior_above * counts.sum():
        callbacks.append(_StartAtPrior())
    if recipe.clip:
        callbacks.append(GradientNormClipping(recipe.clip))
    if len(validation):
        callbacks.append(_KeepBest(recipe.patience))
    return callbacks


@contextmanager
def guarded_fit(estimator: object) -> Iterator[None]:
    """Let Ctrl-C out of a skorch net's ``fit``, and keep autocast from freezing its weights.

    skorch swallows KeyboardInterrupt, because early stopping raises it too. Autocast reuses its
    copies of the weights until the caller's own block ends. Other estimators need nothing.
    """
    if not isinstance(estimator, NeuralNet):
        yield
        return
    fit_loop = estimator.fit_loop
    infer = estimator.infer
    interrupts = []

    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return fit_loop(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            if not any(_has_stopped(callback) for _, callback in estimator.callbacks_):
                interrupts.append(interrupt)
            raise

    def with_fresh_weights(*args: Any, **kwargs: Any) -> Any:
        torch.clear_autocast_cache()
        return infer(*args, **kwargs)

    try:
        with _methods_replaced(estimator, fit_loop=watched, infer=with_fresh_weights):
            yield
    finally:
        torch.clear_autocast_cache()
    if interrupts:
        raise interrupts[0]


@contextmanager
def _methods_replaced(net: NeuralNet, **methods: Callable[..., Any]) -> Iterator[None]:
    """Replace a net's methods for a while, but not in a checkpoint that pickles it meanwhile."""
    own = {name: value for name, value in vars(net).items() if name in methods}
    get_state: Callable[[], Any] = net.__getstate__

    def own_state() -> dict[str, Any]:
        state = {name: value for name, value in get_state().items() if name not in replacements}
        return state | own

    replacements = methods | {"__getstate__": own_state}
    vars(net).update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            delattr(net, name)
        vars(net).update(own)


def _has_stopped(callback: Any) -> bool:
    """Tell whether this is an early-stopping callback that has run out of patience."""
    return hasattr(callback, "misses_") and callback.misses_ >= callback.patience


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


class _Net(NeuralNet):
    def get_default_callbacks(self) -> list[Any]:
        """Return none: skorch's time and print each epoch, which takes longer than heads train."""
        return []


class _Loss(nn.Module):
    def __init__(self, objective: CrossEntropy) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.objective.losses(logits, targets).sum() / len(logits)


class _Batches:
    """Batches padded to their own longest row. One batch that holds every row is built once."""

    def __init__(
        self, examples: Examples, batch_size: int, device: torch.device, shuffle: bool = False
    ) -> None:
        self.examples = examples
        self.size = batch_size
        self.device = device
        self.shuffle = shuffle
        self.whole: Batch | None = None
        if batch_size >= len(examples):
            self.whole = self._batch(list(range(len(examples))))

    def __iter__(self) -> Iterator[Batch]:
        if self.whole:
            yield self.whole
            return
        rows = self.examples.rows
        if self.shuffle:
            order = torch.randperm(len(rows))
        else:
            order = torch.tensor([len(row) for row in rows]).argsort(stable=True)
        # Even sizes: a last batch of one row would take a full step on that row's noise.
        for positions in order.tensor_split(math.ceil(len(rows) / self.size)):
            yield self._batch(positions.tolist())

    def _batch(self, positions: list[int]) -> Batch:
        rows = [self.examples.rows[position] for position in positions]
        targets = self.examples.targets[self.examples.spans.items(positions)]
        return pad(rows, self.device), targets.to(self.device)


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


class _StartAtPrior(Callback):
    """Make the untrained net predict each class's share of the training labels."""

    def on_train_begin(self, net: NeuralNet, X: Any = None, **_: Any) -> None:
        prior = net.criterion_.objective.prior_logits(X.targets)
        net.module_.output_bias.detach().copy_(prior)


class _KeepBest(Callback):
    """Early stopping for each member of a net: skorch's own follows only one loss."""

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def on_train_begin(self, net: NeuralNet, **_: Any) -> None:
        self.misses_ = 0
        self._lowest: Tensor | None = None
        self._waited = torch.zeros(())
        self._best = [weight.detach().clone() for weight in net.module_.parameters()]

    def on_epoch_begin(self, net: NeuralNet, **_: Any) -> None:
        self._losses: list[Tensor] = []
        self._rows = 0

    def on_batch_end(
        self, net: NeuralNet, batch: Any = None, training: Any = None, **step: Any
    ) -> None:
        if not training:
            self._losses.append(net.criterion_.objective.losses(step["y_pred"], batch[1]))
            self._rows += len(batch[1])

    def on_epoch_end(self, net: NeuralNet, **_: Any) -> None:
        losses = torch.stack(self._losses).sum(0) / self._rows
        if self._lowest is None:
            self._lowest = losses + 1
        improved = (losses < self._lowest) & (self._waited < self.patience)
        self._lowest = torch.where(improved, losses, self._lowest)
        self._waited = torch.where(improved, 0, self._waited + 1)
        self.misses_ = int(self._waited.min())
        net.history.record("valid_loss", losses.tolist())
        everyone = bool(improved.all())
        for best, weight in zip(self._best, net.module_.parameters(), strict=True):
            if everyone:
                best.copy_(weight.detach())
            elif len(losses) > 1:  # In a shared net, the weights' first axis is the member.
                best[improved] = weight.detach()[improved]
        if self.misses_ >= self.patience:
            raise KeyboardInterrupt  # skorch's signal to stop.

    def on_train_end(self, net: NeuralNet, **_: Any) -> None:
        for best, weight in zip(self._best, net.module_.parameters(), strict=True):
            weight.detach().copy_(best)
        self._best = []
        self._losses = []
        self._lowest = None
        del self._waited
