"""Predicting with weak labels: guesses from an LLM, a rule or an older model.

A row's outputs are a linear combination of three things: the outputs of the model of people's
labels, the row's own guesses, and its *smoothed* guesses, from a regression on the pool's guesses.
Those serve rows that have no guess, and even out the errors of rows that have one.

Axes: n rows, u rows of the pool, k columns of guesses, and c outputs.
``pool_guesses`` and ``stacking`` have the fit.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.tables import Table
from modal_bemps.fewshot.views import RowKind, keys_of
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.guesses import GuessParser
from modal_bemps.rows.keys import Keys


class Evidence(NamedTuple):
    """All that is known of some rows, in float64."""

    outputs: Tensor
    """[n, c], from people's labels and the classes' names."""
    guesses: Tensor
    """[n, k, c]: 0 where a guess is blank."""
    smoothed: Tensor
    """[n, k, c], less each column's mean."""
    has_guess: Tensor
    """[n, k]"""

    def at(self, rows: Tensor) -> "Evidence":
        """Return the evidence for some of the rows."""
        return Evidence(*(part[rows] for part in self))

    def without_guesses(self) -> "Evidence":
        """Return the evidence with the rows' own guesses hidden."""
        return self._replace(guesses=torch.zeros_like(self.guesses))


@dataclass(frozen=True)
class Combination:
    """The weights of the evidence."""

    model_weight: Tensor
    """[1]"""
    guess_weights: Tensor
    """[k, c]"""
    smoothed_weights: Tensor
    """[k]"""
    bias: Tensor
    """[c]"""
    confusions: Tensor | None = None
    """[k, c, c]: how much a guess of one class counts for each other one."""
    error_ratio: float = 1.0
    """For numbers: this combination's typical error, over that of the outputs alone."""

    def __call__(self, evidence: Evidence) -> Tensor:
        """Return the logits, [n, c], or the numbers, [n, 1]."""
        total = self.bias + self.model_weight * evidence.outputs
        total = total + (evidence.guesses * self.guess_weights).sum(1)
        total = total + (evidence.smoothed * self.smoothed_weights[:, None]).sum(1)
        if self.confusions is not None:
            total = total + evidence.guesses.flatten(1) @ self.confusions.flatten(0, 1)
        return total

    def scaled(self, factor: float) -> "Combination":
        """Return the weights times a factor, which changes the confidence and no decision."""
        return Combination(
            factor * self.model_weight,
            factor * self.guess_weights,
            factor * self.smoothed_weights,
            factor * self.bias,
        )

    def toward(self, other: "Combination", share: float) -> "Combination":
        """Return the weights that lie this share of the way to the other's."""
        return Combination(
            self.model_weight.lerp(other.model_weight, share),
            self.guess_weights.lerp(other.guess_weights, share),
            self.smoothed_weights.lerp(other.smoothed_weights, share),
            self.bias.lerp(other.bias, share),
        )


@dataclass(frozen=True)
class Combinations:
    """The combination for rows that have a guess, and the one for the others."""

    with_guesses: Combination
    without_guesses: Combination

    def outputs(self, evidence: Evidence) -> Tensor:
        """Return the logits, [n, c], or the numbers, [n, 1]."""
        is_guessed = evidence.has_guess.any(1, keepdim=True)
        return torch.where(is_guessed, self.with_guesses(evidence), self.without_guesses(evidence))

    def error_ratios(self, evidence: Evidence) -> Tensor:
        """Return how much smaller each row's error is than without weak labels, [n]."""
        ratios = [self.without_guesses.error_ratio, self.with_guesses.error_ratio]
        return evidence.outputs.new_tensor(ratios)[evidence.has_guess.any(1).long()]


@dataclass(frozen=True)
class GuessReader:
    """Turns columns of guesses into tensors."""

    label_kind: LabelKind
    classes: list[str]
    centre: float = 0.0
    """What is taken off a guess, so that 0 can stand for a blank."""
    limits: Tensor | None = None
    """[2, k, 1]: guessed numbers are clipped to these."""

    @cached_property
    def parser(self) -> GuessParser:
        """What reads one cell."""
        return GuessParser(self.label_kind, self.classes)

    def values(self, cells: pd.DataFrame, device: torch.device) -> Tensor:
        """Return 0 or 1 for each class, or the number, [n, k, c]. A blank is NaN."""
        columns = [self.parser.matrix(column) for _, column in cells.items()]
        return self.clipped(torch.from_numpy(np.stack(columns, 1)).to(device))

    def clipped(self, values: Tensor) -> Tensor:
        """Return the values within the limits, if there are any."""
        return values if self.limits is None else values.clamp(*self.limits)

    def evidence(self, outputs: Tensor, values: Tensor, smoothed: Tensor | None) -> Evidence:
        """Put what is known of some rows in the form that a combination takes."""
        has_guess = ~values[..., 0].isnan()
        guesses = (values - self.centre).nan_to_num(0)
        if self.label_kind.is_numeric:  # Votes for classes add up, but numbers are averaged.
            guesses /= has_guess.sum(1).clamp(min=1)[:, None, None]
        if smoothed is None:
            smoothed = torch.zeros_like(guesses)
        return Evidence(outputs.double(), guesses, smoothed.double(), has_guess)


@dataclass(frozen=True)
class GuessSmoother:
    """A Gaussian process on the pool's guesses. At a row of the pool it leaves that row out."""

    inducing: Features
    view_weights: list[float]
    coefficients: Tensor
    """[m, k, c]"""
    pool_keys: Tensor
    """[u], sorted."""
    left_out: Tensor
    """[u, k, c]"""

    def __call__(self, features: Features, keys: Keys) -> Tensor:
        """Return the smoothed guesses, [n, k, c]."""
        wanted = signed_keys(keys, features.device)
        places = torch.searchsorted(self.pool_keys, wanted).clamp(max=len(self.pool_keys) - 1)
        smoothed = self.left_out[places]
        new_rows = np.flatnonzero((self.pool_keys[places] != wanted).cpu().numpy())
        if len(new_rows):
            kernel = features[new_rows].kernel(self.inducing, self.view_weights)
            coefficients = self.coefficients[: len(self.inducing)]
            smoothed[new_rows] = torch.tensordot(kernel, coefficients, 1)
        return smoothed


def signed_keys(keys: Keys, device: torch.device) -> Tensor:
    """Return rows' keys as torch can sort them."""
    return torch.from_numpy(keys.astype(np.int64)).to(device)


@dataclass(frozen=True)
class WeakLabelModel:
    """Corrects a few-shot model's outputs by the rows' weak labels."""

    row_kind: RowKind
    reader: GuessReader
    smoother: GuessSmoother | None
    """None if there was no pool."""
    weights: Combinations

    def evidence(self, outputs: Tensor, features: Features, rows: Table) -> Evidence:
        """Return what is known of these rows, given the other model's outputs there."""
        values = self.reader.values(rows.guesses, outputs.device)
        smoothed = None
        if self.smoother is not None:
            smoothed = self.smoother(features, keys_of(self.row_kind, rows))
        return self.reader.evidence(outputs, values, smoothed)

    def without_kernel(self) -> Self:
        """Return a far cheaper model, which smooths the guesses of the pool's own rows alone."""
        if self.smoother is None:
            return self
        return replace(self, smoother=replace(self.smoother, inducing=self.smoother.inducing[:0]))
