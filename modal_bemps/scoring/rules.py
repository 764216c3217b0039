"""``gain[n, j]`` under each scoring rule.

A rule takes blocks of normalised float64 votes, P [n, e, c] and R [j, e, c], and returns
[n, j]. It centres them in float64, does the n x j work in float32, and cuts that work into
tiles that stay in the cache.

CoreMSE is *quadratic*. With ``U[n] = D[n] / sqrt(m[n])``, ``A[n] = U[n] U[n]^T`` and
``B[j] = V[j] V[j]^T``, both E x E,

    gain[n, j] = <A[n], B[j]> / E^2

so the mean over j, and the inner products between gain vectors, need only sums over B, in time
linear in both pools. To second order CoreLog has the same form, with ``V[j] / sqrt(2 r[j])`` in
place of ``V[j]``. ``deviations`` maps the votes at j to either.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from modal_bemps.runtime.devices import block_size
from modal_bemps.runtime.loops import blocks
from modal_bemps.scoring.votes import centred, normalised, reciprocal

Rule: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Convex: TypeAlias = Callable[[Tensor], Tensor]

_EPSILON = torch.finfo(torch.float32).eps

Deviations: TypeAlias = Callable[[Tensor], Tensor]


def log_gain(P: Tensor, R: Tensor) -> Tensor:
    """CoreLog, G = -entropy: the mutual information between the labels at n and at j.

    With ``rho = q / r - 1 = mean_e (D / m)[n, e, y] (V / r)[j, e, c]``,

        gain[n, j] = sum_{y, c} m[n, y] r[j, c] ((1 + rho) log1p(rho) - rho)
    """
    m, D = centred(P)
    r, V = centred(R)
    left = _to_float32(D * reciprocal(m) / P.shape[1]).mT  # [n, y, e]
    right = _columns(V * reciprocal(r))  # [e, c j]
    mass = _to_float32(m)  # [n, 1, y]
    weight = _to_float32(r[:, 0].T)  # [c, j]
    # For small rho the closed form cancels to rho^2 / 2, and its series is exact in float32.
    is_small = left.norm(dim=-1).max() * right.norm(dim=0).max() < 0.02
    if not is_small:  # One more member, all ones, makes the product 1 + rho.
        left = pad(left, (0, 1), value=1)
        right = pad(right, (0, 0, 0, 1), value=1)

    def series(rho: Tensor) -> Tensor:
        return (rho / 12).sub_(1 / 6).mul_(rho).add_(1 / 2).mul_(rho).mul_(rho)

    def closed_form(ratio: Tensor) -> Tensor:
        # rho is taken back from the rounded ratio. That keeps the two consistent, so log can
        # stand in for the slower log1p.
        logarithm = ratio.clamp_(min=1e-30).log()
        return (1 - ratio).addcmul_(ratio, logarithm)

    divergence = series if is_small else closed_form

    def tile(left: Tensor, mass: Tensor) -> Tensor:
        terms = divergence(left @ right)  # [n, y, c j]
        return _by_class((mass @ terms)[:, 0], R).mul_(weight).sum(1)

    gain = _tiled(tile, R, left, mass)
    return torch.threshold_(gain, 0 if is_small else 16 * _EPSILON**2, 0)


def brier_gain(P: Tensor, R: Tensor) -> Tensor:
    """CoreMSE, G = sum_c p_c^2 - 1, pair by pair. ``quadratic_scores`` needs no pairs for scores.

    ``gain[n, j] = |U[n]^T V[j]|^2 / E^2 = <U U^T, V V^T> / E^2`` with ``U = D / sqrt(m)``.
    """
    return _quadratic_gain(brier_deviations, P, R)


def second_order_log_gain(P: Tensor, R: Tensor) -> Tensor:
    """CoreLog with ``rho^2 / 2`` in place of ``(1 + rho) log1p(rho) - rho``."""
    return _quadratic_gain(log_deviations, P, R)


def brier_deviations(R: Tensor) -> Tensor:
    """Return V."""
    return centred(R)[1]


def log_deviations(R: Tensor) -> Tensor:
    """Return ``V / sqrt(2 r)``."""
    r, V = centred(R)
    return V.mul_(reciprocal(2 * r).sqrt_())


QUADRATIC: dict[Rule, Deviations] = {
    brier_gain: brier_deviations,
    second_order_log_gain: log_deviations,
}
"""The rules that ``quadratic_scores`` and ``short_vector_map`` serve."""


def quadratic_scores(deviations: Deviations, P: Tensor, R: Tensor, device: torch.device) -> Tensor:
    """Return ``<A[n], mean_j B[j]> / E^2`` without building any A[n] or B[j]."""
    _, members, classes = P.shape
    mean_B = torch.zeros(members, members, dtype=torch.float64, device=device)
    for block in _blocks(R, members * classes, device):
        V = deviations(block).mT.flatten(0, 1)  # [j c, e]
        mean_B += V.T @ V / len(R)
    scores = []
    for block in _blocks(P, members * classes, device):
        U = _scaled(block).mT.flatten(0, 1)  # [n y, e]
        terms = (U @ mean_B).mul_(U)
        scores.append(terms.view(len(block), -1).sum(1))
    return torch.cat(scores).clamp_(min=0)


def short_length(members: int) -> int:
    """Return the most dimensions that the gain vectors of so many members can span."""
    return members * (members - 1) // 2


def short_vector_map(
    deviations: Deviations, R: Tensor, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Return a map from votes to short vectors with the gain vectors' lengths and distances.

    With a and b the flattened A and B, and ``L L^T = sum_j b[j] b[j]^T``, these are
    ``L^T a[n] / E^2``. k-means on them is the same k-means.
    """
    _, members, classes = R.shape
    row_size = members * max(members, classes)
    upper, lower = torch.triu_indices(members, members, device=device)
    # Half of a symmetric matrix suffices, if what is off the diagonal counts twice.
    weights = (1 + (upper != lower).double()).sqrt()

    def flat_outer(x: Tensor) -> Tensor:
        outer = (x @ x.mT).flatten(1)
        return outer.index_select(1, upper * members + lower) * weights

    gram = weights.new_zeros(len(weights), len(weights))
    for block in _blocks(R, row_size, device):
        b = flat_outer(deviations(block))
        gram += b.T @ b
    values, directions = torch.linalg.eigh(gram)  # Singular, so no Cholesky factor.
    kept = values >= 1e-12 * values[-1]
    L = directions[:, kept] * values[kept].sqrt()

    def short_vectors(P: Tensor) -> Tensor:
        return torch.cat([flat_outer(_scaled(x)) @ L for x in _blocks(P, row_size, device)])

    return short_vectors


def _quadratic_gain(deviations: Deviations, P: Tensor, R: Tensor) -> Tensor:
    """Return the gain from the members' outer products, or by class where that is cheaper."""
    m, D = centred(P)
    _, members, classes = P.shape
    U = _to_float32(D * reciprocal(m).sqrt() / members)
    V = _to_float32(deviations(R))
    if members <= classes**2 and members**2 * len(R) <= 64 * block_size(P.device):
        B = (V @ V.mT).flatten(1).T  # [e e, j]
        gains = []
        for rows in blocks(len(U), members**2, 16 * block_size(P.device)):
            A = (U[rows] @ U[rows].mT).flatten(1)  # [n, e e]
            gains.append(A @ B)
        return torch.cat(gains).clamp_(min=0)
    right = _columns(V)

    def tile(left: Tensor) -> Tensor:
        return _by_class(left @ right, R).square_().sum((1, 2))

    return _tiled(tile, R, U.mT)


def _scaled(P: Tensor) -> Tensor:
    """Return U / E."""
    m, D = centred(P)
    return D.mul_(reciprocal(m).sqrt_() / P.shape[1])


def _blocks(P: Tensor, row_size: int, device: torch.device) -> Iterator[Tensor]:
    for rows in blocks(len(P), row_size, block_size(device) // 2):
        yield normalised(P[rows], device)


def _at_contested_rows(rule: Rule) -> Rule:
    """Skip what can't change a prediction, for a rule that gains nothing unless one changes.

    A label only reweights the members, so only a class that some member prefers can overtake the
    predicted one. Rows j with no such class are skipped, and the others keep only those classes.
    """

    @wraps(rule)
    def gain(P: Tensor, R: Tensor) -> Tensor:
        predicted = _predicted_class(R)
        lead = (R - R.take_along_dim(predicted, -1)).amax(1)  # [j, c]
        n_rivals = (lead > 0).sum(1)
        order = lead.scatter_(1, predicted[:, 0], torch.inf).argsort(dim=1, descending=True)
        widths = (1 + 2 ** n_rivals.log2().ceil()).clamp_(max=R.shape[-1]).long()  # A few groups.
        result = torch.zeros(len(P), len(R), device=P.device)
        for width in widths[n_rivals > 0].unique().tolist():
            rows = ((widths == width) & (n_rivals > 0)).nonzero()[:, 0]
            contested = R[rows].take_along_dim(order[rows, None, :width], -1)
            result[:, rows] = rule(P, contested)
        return result

    return gain


@_at_contested_rows
def mocu_gain(P: Tensor, R: Tensor) -> Tensor:
    """MOCU, G = max_c p_c: the expected drop in the error rate.

    With b the class now predicted at j, a label that would not change the prediction adds
    exactly zero to ``gain[n, j] = sum_y max_c mean_e P[n, e, y] (R[j, e, c] - R[j, e, b])``.
    """
    predicted = _predicted_class(R)
    right = _columns(R - R.take_along_dim(predicted, -1))

    def tile(left: Tensor) -> Tensor:
        return _by_class(left @ right, R).amax(2).sum(1)

    gain = _tiled(tile, R, _to_float32(P / P.shape[1]).mT)
    # Two classes that tie at j leave rounding error where the gain is zero.
    rounding_error = 2 * _EPSILON * _by_class(right, R).abs().amax((0, 1))
    return gain.masked_fill_(gain <= rounding_error, 0)


@_at_contested_rows
def weighted_mocu_gain(P: Tensor, R: Tensor) -> Tensor:
    """Weighted MOCU: the expected drop in ``(1 - K) K``, where K is the regret at j.

    For member weights v, ``K(v) = v . (max_c R[j] - R[j, :, b])``, b being the class that v
    predicts. A label moves K by ``drift`` if b stays, which averages to zero over labels, less
    ``saving`` if b switches. So ``gain = sum_y m ((drift - saving)^2 + (1 - 2 K) saving)``.
    """
    m, D = centred(P)
    predicted = R.take_along_dim(_predicted_class(R), -1)  # [j, e, 1]
    regret, regret_deviation = centred(R.amax(-1, keepdim=True) - predicted)
    lead, lead_deviation = map(_columns, centred(R - predicted))  # [1, c j], [e, c j]
    slope = _to_float32(1 - 2 * regret.flatten())  # [j]
    regret_deviation = _columns(regret_deviation)  # [e, j]

    def tile(left: Tensor, mass: Tensor) -> Tensor:
        saving = _by_class((left @ lead_deviation).add_(lead), R).amax(2)  # [n, y, j]
        drift = left @ regret_deviation
        terms = drift.sub_(saving).square_().addcmul_(saving, slope)
        return (mass @ terms)[:, 0]

    left = _to_float32(D * reciprocal(m) / P.shape[1]).mT  # [n, y, e]
    return _tiled(tile, R, left, _to_float32(m))


def _predicted_class(R: Tensor) -> Tensor:
    """Return the class with the largest mean vote, [j, 1, 1]."""
    return R.mean(1, keepdim=True).argmax(-1, keepdim=True)


def convex_gain(G: Convex, P: Tensor, R: Tensor) -> Tensor:
    """Return the gain by its definition, in float64, for any convex G."""
    m, D = centred(P)
    r, V = centred(R)
    before = _evaluate(G, r[:, 0])  # [j]
    right = V.transpose(0, 1).flatten(1)  # [e, j c]

    def tile(left: Tensor, mass: Tensor) -> Tensor:
        shift = (left @ right).unflatten(-1, (len(R), -1))  # [n, y, j, c]
        q = shift.add_(r[:, 0]).clamp_(0, 1)
        after = _evaluate(G, q)
        gain = (mass @ (after - before))[:, 0]
        scale = torch.maximum(after.abs().amax(1), before.abs())
        if (gain < -1e-6 * (1 + scale)).any():
            raise ValueError(
                f"rule must be convex, but it gave a negative gain ({gain.min():.3g}). "
                "For a concave function such as the entropy, pass its negative."
            )
        return gain.masked_fill_(gain <= 8 * torch.finfo(gain.dtype).eps * scale, 0)

    left = (D * reciprocal(m) / P.shape[1]).mT  # [n, y, e]
    return _tiled(tile, R, left, m)


def _evaluate(G: Convex, p: Tensor) -> Tensor:
    """Return ``G(p)``, or raise if a user's G breaks its contract."""
    contract = "rule must map a torch tensor of probabilities, (..., classes), to (...)"
    try:
        values = torch.as_tensor(G(p), dtype=p.dtype, device=p.device)
    except (TypeError, AttributeError) as error:
        raise TypeError(f"{contract}, using torch's functions. It raised: {error}") from error
    if values.shape != p.shape[:-1]:
        raise ValueError(f"{contract}, but it mapped {tuple(p.shape)} to {tuple(values.shape)}.")
    if not values.isfinite().all():
        raise ValueError(
            "rule gave NaN or infinity. It must be finite where a probability is 0: "
            "write p log p as torch.xlogy(p, p)."
        )
    return values


def _to_float32(x: Tensor) -> Tensor:
    # Products of tinier numbers are denormal, and CPUs take a hundred times longer over those.
    return x.masked_fill(x.abs() < 1e-17, 0).float()


def _columns(x: Tensor) -> Tensor:
    """Return [j, e, c] as float32 [e, c j]. With j innermost, sums over classes vectorise."""
    return _to_float32(x.permute(1, 2, 0).flatten(1))


def _by_class(x: Tensor, R: Tensor) -> Tensor:
    """Return [..., c j] as [..., c, j]."""
    return x.unflatten(-1, (-1, len(R)))


def _tiled(tile: Callable[..., Tensor], R: Tensor, *per_row: Tensor) -> Tensor:
    """Apply ``tile`` to as many rows at a time as keep an [n, y, c, j] array in one block."""
    per_row = tuple(x.contiguous() for x in per_row)
    gain = per_row[0].new_empty(len(per_row[0]), len(R))
    row_size = per_row[0].shape[1] * len(R) * R.shape[-1]
    for rows in blocks(len(gain), row_size, block_size(R.device)):
        gain[rows] = tile(*(x[rows] for x in per_row))
    return gain
