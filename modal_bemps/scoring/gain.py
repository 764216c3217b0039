"""Expected gain over whole pools.

CoreLog's exact scores cost classes squared for each pair of rows. Its second-order form is linear
in the classes and ranks rows nearly alike. So where exact scores would take long, that form finds a
shortlist, and only the shortlist is scored exactly.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modal_bemps.runtime.devices import Device, block_size, resolve_device
from modal_bemps.runtime.loops import blocks, progress
from modal_bemps.scoring.rules import (
    QUADRATIC,
    Convex,
    Rule,
    brier_gain,
    convex_gain,
    log_gain,
    quadratic_scores,
    second_order_log_gain,
)
from modal_bemps.scoring.votes import check_votes, normalised

MAX_EXACT_WORK = 2_000_000_000
"""Up to this many rows x estimation rows x classes squared, every row is scored exactly."""
SHORTLIST_WORK = 300_000_000
MIN_SHORTLIST = 50


def expected_gain(
    votes: Any,
    rule: str | Convex = "mse",
    estimation_votes: Any = None,
    *,
    device: Device = "auto",
) -> NDArray[np.float64]:
    """Score rows by how much their labels are expected to improve the committee's predictions.

    Parameters
    ----------
    votes : array or tensor of shape (rows, members, classes)
        Each member's class probabilities at the rows to score.
    rule : "mse", "log" or callable
        The Brier score (CoreMSE), the log score (CoreLog), or a convex function G from a torch
        tensor of probabilities, (..., classes), to (...).
    estimation_votes : array or tensor of shape (other rows, members, classes), optional
        The same members' votes at the rows whose predictions matter; by default ``votes``.
        Time grows with the sum of the two row counts for "mse", otherwise with their product.
    device : "auto", "cpu", "cuda" or "cuda:N"

    Examples
    --------
    >>> expected_gain([[[0.9, 0.1], [0.1, 0.9]], [[0.5, 0.5], [0.5, 0.5]]]).round(4).tolist()
    [0.1024, 0.0]
    """
    gain = resolve_rule(rule)
    where = resolve_device(device)
    P = check_votes(votes)
    R = P if estimation_votes is None else check_votes(estimation_votes, "estimation_votes")
    if R.shape[1:] != P.shape[1:]:
        raise ValueError(
            "estimation_votes must have the same members and classes as votes, but their "
            f"shapes are {tuple(R.shape)} and {tuple(P.shape)}."
        )
    return gain_scores(gain, P, R, where).cpu().numpy()


def resolve_rule(rule: str | Convex) -> Rule:
    """Return the gain that a user's ``rule`` argument stands for."""
    if callable(rule):
        return partial(convex_gain, rule)
    if isinstance(rule, str) and rule in ("mse", "log"):
        return brier_gain if rule == "mse" else log_gain
    raise ValueError(f"rule must be 'mse', 'log' or a convex function, got {rule!r}.")


def gain_scores(rule: Rule, P: Tensor, R: Tensor, device: torch.device) -> Tensor:
    """Return ``mean_j gain[n, j]``, in float64."""
    if P.ndim == 4:
        per_label = (gain_scores(rule, p, r, device) for p, r in _by_label(P, R))
        return reduce(torch.add, per_label)
    if rule in QUADRATIC:
        return quadratic_scores(QUADRATIC[rule], P, R, device)
    totals = torch.zeros(len(P), dtype=torch.float64, device=device)
    for rows, _, gain in _gain_blocks(rule, P, R, device):
        totals[rows] += gain.sum(1)
    return totals / len(R)


def gain_vectors(rule: Rule, R: Tensor, device: torch.device, P: Tensor) -> Tensor:
    """Return ``gain[n, j]`` whole, in float32."""
    if P.ndim == 4:
        per_label = (gain_vectors(rule, r, device, p) for p, r in _by_label(P, R))
        return reduce(Tensor.add_, per_label)
    vectors = torch.empty(len(P), len(R), device=device)
    for rows, columns, gain in _gain_blocks(rule, P, R, device):
        vectors[rows, columns] = gain
    return vectors


def needs_shortlist(P: Tensor, R: Tensor) -> bool:
    """Tell whether scoring every row exactly is too much work."""
    return len(P) * _work_per_row(R) > MAX_EXACT_WORK


def shortlist_size(n_picks: int, R: Tensor) -> int:
    """Return as many rows as can be scored exactly, or more where the picks need more."""
    return max(2 * n_picks + MIN_SHORTLIST, SHORTLIST_WORK // _work_per_row(R))


def shortlist_scores(P: Tensor, R: Tensor, device: torch.device) -> Tensor:
    """Return the shortlisted rows' CoreLog scores.

    Where even that is too much work, the second-order scores are corrected by their ratio to the
    exact ones at evenly spaced estimation rows.
    """
    step = math.ceil(len(P) * _work_per_row(R) / SHORTLIST_WORK)
    exact = gain_scores(log_gain, P, R[::step], device)
    if step == 1:
        return exact
    whole = gain_scores(second_order_log_gain, P, R, device)
    part = gain_scores(second_order_log_gain, P, R[::step], device)
    return torch.where(part > 0, whole * exact / part, whole)


def _by_label(P: Tensor, R: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(P.unbind(2), R.unbind(2), strict=True)


def _gain_blocks(
    rule: Rule, P: Tensor, R: Tensor, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield ``gain[rows, columns]`` block by block, after its rows and its columns."""
    _, members, classes = P.shape
    budget = block_size(device)
    with progress("Scoring", len(P) * len(R), "pair") as bar:
        for columns in blocks(len(R), max(classes**2, members * classes // 4), budget):
            R_block = normalised(R[columns], device)
            for rows in blocks(len(P), max(len(R_block), members * classes), 4 * budget):
                gain = rule(normalised(P[rows], device), R_block)
                yield rows, columns, gain
                bar.update(gain.numel())


def _work_per_row(R: Tensor) -> int:
    return len(R) * R[0, 0].numel() * R.shape[-1]
