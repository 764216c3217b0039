"""Choosing a batch from scores or vectors."""

import heapq
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modal_bemps.rows.containers import Positions
from modal_bemps.runtime.loops import blocks

Scores: TypeAlias = NDArray[np.float64]
Vectors: TypeAlias = Callable[[Positions], Tensor]
"""Gives the vectors of some rows, [rows, length], so that all of them need never exist at once."""

MAX_FIT_ROWS = 10_000
"""Above this many rows, or 4 per centre if that is more, k-means is fitted on a sample."""

_MAX_ITERATIONS = 100


def ranking(scores: Scores, rng: np.random.Generator) -> Positions:
    """Return all positions, best score first, ties in random order."""
    shuffled = rng.permutation(len(scores))
    return shuffled[np.argsort(-scores[shuffled], kind="stable")]


def nearest_to_centres(
    ranked: Positions, vectors: Vectors, size: int, rng: np.random.Generator
) -> Positions:
    """Return the ``size`` rows nearest the k-means centres of their unit vectors, in rank order.

    A centre whose nearest row is taken gets the next nearest. With fewer distinct vectors than
    ``size``, each gets its best-ranked row and the ranking fills the rest.
    """
    if size >= len(ranked):
        return ranked
    # Fit in row order: near-equal scores rank arbitrarily, and k-means would amplify that.
    order = np.argsort(ranked)
    n_fit = max(MAX_FIT_ROWS, 4 * size)
    if len(ranked) > n_fit:
        sample = np.sort(rng.choice(len(order), n_fit, replace=False))
        centres = _k_means(_unit_length(vectors(ranked[order[sample]])), size, rng)
        taken = _nearest(centres, lambda rows: _unit_length(vectors(ranked[rows])), len(ranked))
    else:
        points = _unit_length(vectors(ranked[order]))
        centres = _k_means(points, size, rng)
        rank_to_row = np.argsort(order)
        taken = _nearest(centres, lambda rows: points[rank_to_row[rows]], len(ranked))
    next_best = np.flatnonzero(~taken)[: size - len(centres)]
    taken[next_best] = True
    return ranked[taken]


def k_means_plus_plus(
    candidates: Positions,
    squared_norms: Scores,
    products: Callable[[int], Scores],
    size: int,
    rng: np.random.Generator,
) -> Positions:
    """Pick by k-means++ seeding, in pick order, from the vectors' inner products alone.

    The longest vector comes first. Each further row is drawn in proportion to its squared
    distance from the nearest pick. ``products(i)`` gives row i's products with all rows.
    """
    norms = squared_norms[candidates]
    distances = np.full(len(norms), np.inf)
    free = np.ones(len(norms), dtype=bool)
    picks = [int(norms.argmax())]
    while len(picks) < min(size, len(norms)):
        last = picks[-1]
        free[last] = False
        to_last = norms + norms[last] - 2 * products(int(candidates[last]))[candidates]
        distances = np.minimum(distances, to_last.clip(min=0)) * free
        weights = distances if distances.any() else free
        picks.append(int(_draw(weights, 1, rng)[0]))
    return candidates[picks]


def greedy_cover(gains: NDArray[np.float64], costs: Scores, size: int) -> tuple[Positions, Scores]:
    """Pick rows one by one, each adding most per cost to ``sum_j max_picks gains[pick, j]``.

    Returns the picks and what each added per cost. Ties go to the earlier row.
    """
    covered = np.zeros_like(gains[0])
    # A row's addition only shrinks, so an old value is an upper bound: few need recomputing.
    bounds = [(-math.inf, row) for row in range(len(gains))]
    picks: dict[int, float] = {}
    while len(picks) < size:
        _, row = heapq.heappop(bounds)
        added = float((gains[row] - covered).clip(min=0).sum() / costs[row])
        if bounds and (-added, row) > bounds[0]:
            heapq.heappush(bounds, (-added, row))
        else:
            picks[row] = added
            covered = np.maximum(covered, gains[row])
    return np.array(list(picks)), np.array(list(picks.values()))


def _draw(weights: NDArray[np.generic], size: int, rng: np.random.Generator) -> Positions:
    """Draw positions with replacement, in proportion to their weights."""
    totals = np.cumsum(weights, dtype=np.float64)
    return np.searchsorted(totals, rng.random(size) * totals[-1], side="right")


def _unit_length(vectors: Tensor) -> Tensor:
    """Scale to unit length, in float32. A zero vector stays zero."""
    # Divide by the largest entry first: the squares of small gains would underflow.
    largest = vectors.abs().amax(1, keepdim=True)
    scaled = (vectors / torch.where(largest > 0, largest, 1)).float()
    return scaled.div_(scaled.norm(dim=1, keepdim=True).clamp_(min=1))


def _squared_distances(centres: Tensor, points: Tensor, point_norms: Tensor) -> Tensor:
    """Return [centres, points]. Between unit vectors, what is below rounding error is zero."""
    distances = torch.addmm(point_norms, centres, points.T, alpha=-2)
    distances += centres.square().sum(1, keepdim=True)
    return torch.threshold_(distances, 4e-6, 0)


def _k_means(points: Tensor, k: int, rng: np.random.Generator) -> Tensor:
    """Return Lloyd's centres. In torch, they come on any device and add up in a fixed order."""
    centres = _first_centres(points, k, rng)
    tolerance = 1e-4 * points.var(0).mean()  # scikit-learn's criterion
    for _ in range(_MAX_ITERATIONS):
        sums = torch.zeros_like(centres)
        counts = centres.new_zeros(len(centres), 1)
        offsets = centres.square().sum(1, keepdim=True) / -2
        for rows in blocks(len(points), len(centres)):
            nearness = torch.addmm(offsets, centres, points[rows].T)  # [centres, points]
            # 1 at a point's nearest centre, else 0: far faster than argmax and a scatter.
            belongs = nearness.eq_(nearness.amax(0))
            sums += belongs @ points[rows]
            counts += belongs.sum(1, keepdim=True)
        previous = centres
        centres = torch.where(counts > 0, sums / counts, centres)
        if (centres - previous).square().sum() <= tolerance:
            break
    return centres


def _first_centres(points: Tensor, k: int, rng: np.random.Generator) -> Tensor:
    """Return k centres by greedy k-means++, or fewer if there are fewer distinct points."""
    norms = points.square().sum(1)
    chosen = [int(rng.integers(len(points)))]
    distances = _squared_distances(points[chosen], points, norms)[0]
    while len(chosen) < k and distances.any():
        trials = _draw(distances.cpu().numpy(), 2 + int(math.log(k)), rng)
        outcomes = _squared_distances(points[trials], points, norms).clamp_(max=distances)
        best = int(outcomes.sum(1).argmin())
        chosen.append(int(trials[best]))
        distances = outcomes[best]
    return points[chosen]


def _nearest(centres: Tensor, points: Callable[[slice], Tensor], n: int) -> NDArray[np.bool_]:
    """Mark one row per centre. Equally near rows go by their order."""
    taken = np.zeros(n, dtype=bool)
    while len(centres):  # Repeats only for centres whose nearest row was taken.
        best = centres.new_full((len(centres),), torch.inf)
        rows_found = torch.zeros_like(best, dtype=torch.int64)
        for rows in blocks(n, max(centres.shape), 1 << 21):
            block = points(rows)
            norms = block.square().sum(1)
            norms[torch.from_numpy(taken[rows])] = torch.inf
            distance, row = _squared_distances(centres, block, norms).min(1)
            rows_found = torch.where(distance < best, row + rows.start, rows_found)
            best = torch.minimum(best, distance)
        won, winners = np.unique(rows_found.cpu().numpy(), return_index=True)
        taken[won] = True
        centres = centres[np.setdiff1d(np.arange(len(centres)), winners)]
    return taken
