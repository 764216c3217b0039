"""Check rows: a uniform sample of the file, which says how good the model is on all of it.

All rows have one fixed random order, and a share of every batch is the next open rows in it. A row
that already has a label when its turn comes counts too, or the sample would lack the hard rows.
"""

import numpy as np
from numpy.typing import NDArray

from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Store

N_SAMPLED, MAX_SAMPLED = 1000, 5000
"""So many of the first rows are predicted in every round: more as the check rows grow."""


def random_order(settings: Settings) -> NDArray[np.intp]:
    """Return all positions. Appended rows fall anywhere, and the others keep their order."""
    rng, n_first = np.random.default_rng(settings.random_state), settings.n_first_rows
    keys = np.empty(settings.n_rows)
    keys[rng.permutation(n_first)] = (np.arange(n_first) + 0.5) / n_first
    keys[n_first:] = rng.random(settings.n_rows - n_first)
    return np.argsort(keys)


def version_1_sample(settings: Settings) -> list[int]:
    """Return the rows that a round of version 1 predicted."""
    order = np.random.default_rng(settings.random_state).permutation(settings.n_first_rows)
    return sorted(order[:N_SAMPLED].tolist())


def check_labels(store: Store, order: NDArray[np.intp]) -> dict[int, str]:
    """Return the label of each check row that has one."""
    answers = store.answers()
    asked = [o.position for o in store.offers() if o.reason == "check" and o.position in answers]
    end = np.flatnonzero(np.isin(order, asked)).max(initial=-1) + 1
    reached = order if len(answers) == len(order) else order[:end]
    return {at: label for at in reached.tolist() if (label := answers.get(at)) is not None}


def check_turns(settings: Settings, first: int, size: int) -> list[bool]:
    """Tell which of ``size`` offers are check rows, when ``first`` offers have gone before.

    With a share of one in five, each five offers have one, at a random place among them.
    """
    if not (share := settings.check_share):
        return [False] * size
    numbers = range(int(first * share), int((first + size) * share) + 1)
    draws = (np.random.default_rng([settings.random_state, number]).random() for number in numbers)
    turns = {int((number + draw) / share) for number, draw in zip(numbers, draws, strict=True)}
    return [turn in turns for turn in range(first, first + size)]
