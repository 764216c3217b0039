"""The four validation set-ups: which labelled rows each member trains and validates on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.weights import Weights
from modal_bemps.rows.containers import Positions
from modal_bemps.rows.keys import Keys, hash_keys

HELD_OUT = 0.25
"""The share of the labelled rows that a member validates on."""


class Split(NamedTuple):
    """One member's rows. A training position may repeat."""

    training: Positions
    validation: Positions


def dynamic_split(y: Labels, rng: np.random.Generator) -> Split:
    """Hold out a random quarter, stratified. Every class keeps a row to train on."""
    rank, classes = stratified_order(y, rng)
    last_of_each_class = [rows[-1] for rows in classes]
    rank[last_of_each_class] = np.inf
    held = np.zeros(len(y), dtype=bool)
    held[np.argsort(rank)[: round(HELD_OUT * len(y))]] = True
    return _split(held & np.isfinite(rank))


def constant_split(y: Labels, keys: Keys, seed: int) -> Split:
    """Hold out about a quarter by a hash of the row, so it keeps its side as labels arrive.

    The exception is a class whose rows are all held out: it gets one back.
    """
    rank = hash_keys(keys ^ np.uint64(seed)) / 2.0**64
    held = rank < HELD_OUT
    for rows in _by_class(y):
        held[rows[rank[rows].argmax()]] = False
    return _split(held)


def resampled(split: Split, y: Labels, rng: np.random.Generator) -> Split:
    """Return the split with a bootstrap sample of its training rows."""
    sample = bootstrap_sample(y[split.training], rng)
    return Split(split.training[sample], split.validation)


def bootstrap_sample(y: Labels, rng: np.random.Generator) -> Positions:
    """Draw with replacement within each class, so that no class is lost."""
    drawn = [rng.choice(rows, len(rows)) for rows in _by_class(y)]
    return rng.permutation(np.concatenate(drawn))


def weighted_sample(y: Labels, weights: Weights, rng: np.random.Generator) -> Positions:
    """Draw rows in proportion to their weights, and each class at least once."""
    drawn = []
    for rows in _by_class(y):
        size = max(1, round(len(y) * weights[rows].sum() / weights.sum()))
        drawn.append(rng.choice(rows, size, p=weights[rows] / weights[rows].sum()))
    return rng.permutation(np.concatenate(drawn))


def stratified_order(
    y: Labels, rng: np.random.Generator
) -> tuple[NDArray[np.float64], list[Positions]]:
    """Return a random rank in (0, 1) per row, and each class's rows sorted by rank.

    Each class is spread evenly, so the rows below any rank are a stratified sample.
    """
    rank = np.empty(len(y))
    classes = []
    for rows in _by_class(y):
        shuffled = rng.permutation(rows)
        classes.append(shuffled)
        rank[shuffled] = (np.arange(len(rows)) + rng.random()) / len(rows)
    return rank, classes


def _by_class(y: Labels) -> list[Positions]:
    return [np.flatnonzero(y == code) for code in np.unique(y)]


def _split(held: NDArray[np.bool_]) -> Split:
    return Split(np.flatnonzero(~held), np.flatnonzero(held))
