"""BEMPS under a Gaussian process, whose covariance says how a label moves other predictions.

A label y at row n moves the logits at j by ``t s (e_y - p[n])``, where t is the temperature and
``s = cov[n, j] / (cov[n, n] + noise)``. With ``S = diag(p) - p p^T``, to leading order in s,

    CoreMSE: gain[n, j] = t^2 s^2 tr(S_j S_n S_j)      CoreLog: gain[n, j] = t^2 s^2 tr(S_j S_n) / 2

The traces expand into products of [n, c] by [c, j] matrices, so nothing costs classes squared.
With several labels per row, each is a question with two classes, and ``v = p (1 - p)``:

    CoreMSE: gain[n, j] = 2 t^2 s^2 sum_l v_n v_j^2
    CoreLog: gain[n, j] = t^2 s^2 sum_l v_n v_j / 2

For a number, the expected fall in squared error is ``t^2 cov[n, j]^2 / (cov[n, n] + noise)``.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

Trace: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""Maps the probabilities p [n, c] and r [j, c] to ``gain / (t s)^2``, [n, j]."""


def brier_trace(p: Tensor, r: Tensor) -> Tensor:
    """Return ``tr(S_j S_n S_j) = sum_y p[y] |S_j e_y|^2 - |S_j p|^2``."""
    r2 = r.square()
    norms = r2.sum(1)
    pr = p @ r.T
    pr2 = p @ r2.T
    trace = p @ (r2 * (1 - 2 * r + norms[:, None])).T
    trace.addmm_(p.square(), r2.T, alpha=-1)
    trace.addcmul_(pr, pr2.mul_(2).sub_(pr * norms))
    return trace.clamp_(min=0)


def log_trace(p: Tensor, r: Tensor) -> Tensor:
    """Return ``tr(S_j S_n) / 2``."""
    pr = p @ r.T
    trace = pr * (1 + pr)
    trace.addmm_(p, r.square().T, alpha=-1)
    trace.addmm_(p.square(), r.T, alpha=-1)
    return trace.clamp_(min=0) / 2


def label_brier_trace(p: Tensor, r: Tensor) -> Tensor:
    """Return ``2 sum_l v_n v_j^2``."""
    return 2 * (p * (1 - p)) @ (r * (1 - r)).square().T


def label_log_trace(p: Tensor, r: Tensor) -> Tensor:
    """Return ``sum_l v_n v_j / 2``."""
    return (p * (1 - p)) @ (r * (1 - r)).T / 2


def total_gains(
    covariance: Tensor, label_variance: Tensor, traces: Tensor, power: int = 2
) -> Tensor:
    """Return ``sum_j s^2 trace``, [n]. ``label_variance`` is ``cov[n, n] + noise``.

    A number's own variance is ``label_variance``, which leaves a ``power`` of 1 and traces of 1.
    """
    return covariance.square().mul_(traces).sum(1) / label_variance**power


def greedy_group_picks(
    covariance: Tensor,
    among: Tensor,
    noise: float,
    traces: Tensor,
    groups: Tensor,
    costs: Tensor,
    size: int,
) -> tuple[list[int], list[float]]:
    """Pick whole groups of rows, as ``greedy_picks`` picks rows. Return them and their scores.

    ``groups``, [n], gives each row's position in ``costs``. A group's score is its rows' summed
    ``total_gains`` of power 1, over its cost.
    """
    covariance = covariance.clone()
    among = among.clone()
    picks: list[int] = []
    scores = []
    for _ in range(size):
        totals = total_gains(covariance, among.diagonal().clamp(min=0) + noise, traces, power=1)
        per_cost = group_scores(totals, groups, costs)
        per_cost[picks] = -1
        picks.append(int(per_cost.argmax()))
        scores.append(float(per_cost.max()))

        rows = (groups == picks[-1]).nonzero()[:, 0]
        label_covariance = among[rows][:, rows]
        label_covariance.diagonal().add_(noise)
        shifts = torch.linalg.solve(label_covariance, among[rows]).T  # [n, rows]
        covariance.addmm_(shifts, covariance[rows], alpha=-1)
        among.addmm_(shifts, among[rows], alpha=-1)
    return picks, scores


def group_scores(gains: Tensor, groups: Tensor, costs: Tensor) -> Tensor:
    """Return each group's summed gain over its cost. On the CPU, which adds in a fixed order."""
    return torch.zeros_like(costs).index_add_(0, groups, gains.to(costs)) / costs


def greedy_picks(
    covariance: Tensor, among: Tensor, noise: float, traces: Tensor, size: int, power: int = 2
) -> list[int]:
    """Pick rows one by one, each with the largest gain once the earlier picks are labelled.

    The covariance after a label does not depend on which label it is. ``covariance`` and ``traces``
    are [n, j], and ``among`` is the covariance among the n rows.
    """
    covariance = covariance.clone()
    among = among.clone()
    picks = []
    is_taken = torch.zeros(len(among), dtype=torch.bool, device=among.device)
    for _ in range(size):
        label_variance = among.diagonal().clamp(min=0) + noise
        totals = total_gains(covariance, label_variance, traces, power)
        pick = int(totals.masked_fill_(is_taken, -1).argmax())
        shift = among[pick] / label_variance[pick]
        covariance.addr_(shift, covariance[pick].clone(), alpha=-1)
        among.addr_(shift, among[pick].clone(), alpha=-1)
        is_taken[pick] = True
        picks.append(pick)
    return picks
