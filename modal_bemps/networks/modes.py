"""The members' networks under each meaning of ``trainable_layers``: building and running them.

MC dropout uses fixed masks. A gain compares a member's votes at two rows, so the member must be one
function at both. A mask therefore covers features, or channels, and is shared by all rows,
positions and batches.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor, nn

from modal_bemps.networks.backbone import Backbone, concatenate, stack_batches
from modal_bemps.networks.recipes import Recipe, Recipes
from modal_bemps.rows.containers import Positions
from modal_bemps.rows.texts import Spans
from modal_bemps.runtime.devices import autocast, offload_to_cpu, uses_bf16

Layers: TypeAlias = int | Literal["all"]
Factory: TypeAlias = Callable[[], nn.Module]

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


@dataclass(frozen=True)
class Mode(ABC):
    """How members are built on an encoder."""

    encoder: Backbone
    layers: Layers

    shares_one_net: ClassVar[bool] = False
    """Whether all members lie in one net. They then differ only by their training rows."""

    @abstractmethod
    def inputs(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return the members' input for each example."""

    @abstractmethod
    def recipe(self, recipes: Recipes) -> Recipe:
        """Return this mode's training settings."""

    @abstractmethod
    def new_module(
        self, inputs: list[Tensor], training: list[Positions], n_outputs: int
    ) -> Factory:
        """Return what builds an untrained net, given the items that each member will train on."""

    @abstractmethod
    def saved_module(self, weights: dict[str, Tensor], n_outputs: int) -> Factory:
        """Return what builds a net that these weights fit."""

    def input_chunks(
        self, rows: Sequence[Any], activity: str
    ) -> Iterator[tuple[list[Tensor], list[int]]]:
        """Yield the rows' inputs, and their numbers of items, in parts that fit in memory."""
        for examples in self.encoder.example_chunks(rows, activity):
            yield self.inputs(examples), list(map(self.encoder.n_items, examples))

    def training_inputs(self, rows: Sequence[Any]) -> tuple[list[Tensor], Spans]:
        """Return all the inputs of labelled rows, and where each one's items lie."""
        inputs: list[Tensor] = []
        sizes: list[int] = []
        for chunk_inputs, chunk_sizes in self.input_chunks(rows, "Encoding"):
            inputs += chunk_inputs
            sizes += chunk_sizes
        return inputs, Spans(sizes)

    def embeddings(self, rows: Sequence[Any]) -> Iterator[Tensor]:
        """Yield a vector per row that needs no labels, from features that later rounds reuse."""
        for chunk in self.encoder.row_chunks(rows, "Encoding"):
            features = self._frozen_features(self.encoder.first_examples(chunk))
            yield torch.stack([each.float().mean(0).cpu() for each in features])

    def _frozen_features(self, examples: Sequence[Any]) -> list[Tensor]:
        return self.inputs(examples)


class HeadsOnly(Mode):
    """Each member is a linear head on the frozen encoder's output."""

    shares_one_net = True

    def inputs(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return a vector per item."""
        return self.encoder.vectors(examples)

    def training_inputs(self, rows: Sequence[Any]) -> tuple[list[Tensor], Spans]:
        """Return each item's vector apart, since a head needs no context."""
        examples, _ = super().training_inputs(rows)
        inputs = [vector for example in examples for vector in example.split(1)]
        return inputs, Spans([1] * len(inputs))

    def recipe(self, recipes: Recipes) -> Recipe:
        """Return the settings for heads."""
        return recipes.heads()

    def new_module(
        self, inputs: list[Tensor], training: list[Positions], n_outputs: int
    ) -> Factory:
        """Standardise the features on the items that any member trains on."""
        used = np.unique(np.concatenate(training))
        vectors = torch.cat([inputs[item].cpu() for item in used])
        centre, scale = Heads.standardisation(vectors)
        return partial(Heads, centre, scale, len(training), n_outputs)

    def saved_module(self, weights: dict[str, Tensor], n_outputs: int) -> Factory:
        """Return what builds a net that these weights fit."""
        centre = weights["centre"].clone()
        scale = weights["scale"].clone()
        return partial(Heads, centre, scale, len(weights["bias"]), n_outputs)


class FineTuning(Mode):
    """Each member trains its own copy of some of the encoder's layers."""

    @abstractmethod
    def pretrained_layers(self) -> tuple[nn.Module, int]:
        """Return the layers that members copy, and the width of their output."""

    def new_module(
        self, inputs: list[Tensor], training: list[Positions], n_outputs: int
    ) -> Factory:
        """Return what builds one member."""
        return partial(self._member, n_outputs)

    def saved_module(self, weights: dict[str, Tensor], n_outputs: int) -> Factory:
        """Return what builds one member."""
        return partial(self._member, n_outputs)

    def _member(self, n_outputs: int) -> "FineTuned":
        layers, width = self.pretrained_layers()
        return FineTuned(copy.deepcopy(layers).requires_grad_(), width, n_outputs)


class TopLayers(FineTuning):
    """Members train the top layers, and share the frozen ones below."""

    def inputs(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return the states below the top layers."""
        return self.encoder.states(examples, int(self.layers))

    def recipe(self, recipes: Recipes) -> Recipe:
        """Return the settings for top layers."""
        return recipes.top_layers()

    def pretrained_layers(self) -> tuple[nn.Module, int]:
        """Return the top layers."""
        return self.encoder.top_layers(int(self.layers))


class AllLayers(FineTuning):
    """Members train the whole encoder, as in the paper."""

    def inputs(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return token ids or pixels."""
        return self.encoder.inputs(examples)

    def recipe(self, recipes: Recipes) -> Recipe:
        """Return the settings for all layers."""
        return recipes.all_layers()

    def pretrained_layers(self) -> tuple[nn.Module, int]:
        """Return the whole model."""
        return self.encoder.whole_model()

    def _frozen_features(self, examples: Sequence[Any]) -> list[Tensor]:
        return self.encoder.vectors(examples)


def choose_mode(encoder: Backbone, layers: object) -> Mode:
    """Return the mode for ``trainable_layers=layers``, if the model allows it."""
    if layers == "all":
        return AllLayers(encoder, "all")
    if isinstance(layers, bool) or not isinstance(layers, Integral) or int(layers) < 0:
        raise ValueError(
            f"trainable_layers must be 'auto', 'all' or a number of layers, got {layers!r}."
        )
    if layers == 0:
        return HeadsOnly(encoder, 0)
    name = encoder.model.name
    config = encoder.model.config()
    if not encoder.can_train_top_layers:
        raise ValueError(
            f"trainable_layers={layers} needs {encoder.separable_models}, but model={name!r} is of "
            f"type {config.get('model_type')}. Use 0 or 'all' with it."
        )
    depth = config.get("num_hidden_layers") or config.get("n_layers")
    if depth and int(layers) > depth:
        raise ValueError(f"trainable_layers={layers}, but model={name!r} has only {depth} layers.")
    return TopLayers(encoder, int(layers))


class Member(nn.Module, ABC):
    """A network that ends in a linear layer, whose input is a row's features."""

    @abstractmethod
    def features(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return the last linear layer's input."""

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """Return the last linear layer's output."""

    @property
    @abstractmethod
    def output_bias(self) -> Tensor:
        """The last linear layer's bias, [members, classes]."""

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return the logits of a padded batch."""
        return self.logits(self.features(inputs, mask))


class FineTuned(Member):
    """One member: its own copy of the encoder's trainable layers, under DistilBERT's head."""

    def __init__(self, body: nn.Module, width: int, n_classes: int) -> None:
        super().__init__()
        self.body = body
        hidden = nn.Linear(width, width)
        self.output = nn.Linear(width, n_classes)
        self.head = nn.Sequential(hidden, nn.ReLU(), nn.Dropout(0.2))
        for linear in (hidden, self.output):
            nn.init.normal_(linear.weight, std=0.02)
            nn.init.zeros_(linear.bias)

    def features(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return the last linear layer's input."""
        with autocast(inputs.device, inputs.is_cuda and uses_bf16(inputs.device)):
            pooled = self.body(inputs, mask)
        return self.head(pooled.float())

    def logits(self, features: Tensor) -> Tensor:
        """Return [items, 1, classes]."""
        return self.output(features)[:, None]

    @property
    def output_bias(self) -> Tensor:
        """The last linear layer's bias, [1, classes]."""
        return self.output.bias[None]


class Heads(Member):
    """All members' linear heads on frozen features. They train at once but share no weight."""

    centre: Tensor
    scale: Tensor

    def __init__(self, centre: Tensor, scale: Tensor, n_members: int, n_classes: int) -> None:
        super().__init__()
        self.register_buffer("centre", centre.clone())
        self.register_buffer("scale", scale.clone())
        self.dropout = nn.Dropout(0.1)
        self.weight = nn.Parameter(torch.randn(n_members, n_classes, len(centre)) * 1e-3)
        self.bias = nn.Parameter(torch.zeros(n_members, n_classes))

    @staticmethod
    def standardisation(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre and scale that let one learning rate suit any encoder."""
        variance, centre = torch.var_mean(rows.float(), 0, correction=0)
        # With few rows each variance is noisy, so shrink it towards the mean variance.
        shrunk = (variance + variance.mean()) / 2
        return centre, (shrunk + 1e-8).rsqrt()

    def features(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return the last linear layer's input."""
        vectors = inputs[:, 0] if inputs.shape[1] == 1 else inputs[mask]
        return self.dropout((vectors - self.centre) * self.scale)

    def logits(self, features: Tensor) -> Tensor:
        """Return [items, members, classes]."""
        products = features @ self.weight.flatten(0, 1).T
        return products.unflatten(1, self.bias.shape) + self.bias

    @property
    def output_bias(self) -> Tensor:
        """The last linear layer's bias, [members, classes]."""
        return self.bias


def member_logits(
    nets: Sequence[NeuralNet],
    mask_seeds: Sequence[Sequence[int | None]],
    mode: Mode,
    rows: Sequence[Any],
) -> Iterator[Tensor]:
    """Yield [items, votes, outputs] in parts: each net's members, under each of its masks."""
    device = mode.encoder.device
    for inputs, sizes in mode.input_chunks(rows, "Voting"):
        logits = []
        for net, seeds in zip(nets, mask_seeds, strict=True):
            with _on_device(net, device) as module:
                for seed in seeds:
                    with fixed_masks(module, seed):
                        logits.append(stack_batches(module, inputs, device, sizes))
        yield torch.cat(logits, 1)


def last_layer_input(net: NeuralNet, mode: Mode, rows: Sequence[Any], items: Positions) -> Tensor:
    """Return the input of a net's last linear layer at the sorted positions ``items``."""
    device = mode.encoder.device

    def parts(module: Any) -> Iterator[Tensor]:
        start = 0
        for inputs, sizes in mode.input_chunks(rows, "Voting"):
            first, last = items.searchsorted([start, start + sum(sizes)])
            features = stack_batches(module.features, inputs, device, sizes)
            yield features[items[first:last] - start]
            start += sum(sizes)

    with _on_device(net, device) as module:
        return concatenate(parts(module), len(items))


@torch.no_grad()
def last_layer_output(net: NeuralNet, features: Tensor) -> Tensor:
    """Return the logits for that input, [items, members, outputs]."""
    with _on_device(net, features.device) as module:
        return module.logits(features)


@contextmanager
def _on_device(net: NeuralNet, device: torch.device) -> Iterator[Any]:
    try:
        yield net.module_.to(device).eval()
    finally:
        offload_to_cpu(net.module_, device)


def dropout_layers(module: nn.Module) -> list[nn.Module]:
    """Return the layers that a mask can act on."""
    return [layer for layer in module.modules() if isinstance(layer, _DROPOUTS) and 0 < layer.p < 1]


@contextmanager
def fixed_masks(module: nn.Module, seed: int | None) -> Iterator[None]:
    """Apply the masks that ``seed`` names to a module in eval mode; none for ``None``."""
    with ExitStack() as hooks:
        if seed is not None:
            for index, layer in enumerate(dropout_layers(module)):
                hook = layer.register_forward_hook(partial(_mask, (seed, index)))
                hooks.enter_context(hook)
        yield


def _mask(seed: tuple[int, int], layer: nn.Dropout, _: object, output: Tensor) -> Tensor:
    """Return a dropout layer's output under the mask that ``seed`` names."""
    axis = output.ndim - 1 if isinstance(layer, nn.Dropout) else 1
    # The same seed gives the same first values, even if padding makes this axis longer.
    kept = np.random.default_rng(seed).random(output.shape[axis]) >= layer.p
    mask = torch.from_numpy(kept / (1 - layer.p)).to(output)
    return output * mask.view(-1, *[1] * (output.ndim - 1 - axis))
