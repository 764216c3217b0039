"""The members' networks. Each returns logits of shape [items, members, classes]."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from modal_bemps.runtime.devices import autocast, uses_bf16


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
        hidden, self.output = nn.Linear(width, width), nn.Linear(width, n_classes)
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
        return centre, ((variance + variance.mean()) / 2 + 1e-8).rsqrt()

    def features(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return the last linear layer's input."""
        vectors = inputs[:, 0] if inputs.shape[1] == 1 else inputs[mask]
        return self.dropout((vectors - self.centre) * self.scale)

    def logits(self, features: Tensor) -> Tensor:
        """Return [items, members, classes]."""
        return (features @ self.weight.flatten(0, 1).T).unflatten(1, self.bias.shape) + self.bias

    @property
    def output_bias(self) -> Tensor:
        """The last linear layer's bias, [members, classes]."""
        return self.bias
