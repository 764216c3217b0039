"""Checking votes, the quantities that every rule starts from, and scores of one row's votes."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modal_bemps.runtime.loops import blocks


def check_votes(votes: Any, name: str = "votes") -> Tensor:
    """Return ``votes`` as a tensor of probabilities, [rows, members, classes], sharing memory."""
    P = _as_tensor(votes, name)
    if P.ndim != 3 or not P.numel():
        raise ValueError(
            f"{name} must have shape (rows, members, classes), none of them 0; "
            f"got {tuple(P.shape)}."
        )
    tolerance = 2e-2 if P.element_size() == 2 else 2e-3
    for rows in blocks(len(P), P[0].numel()):
        block = P[rows].float()
        sums = block @ block.new_ones(block.shape[-1])
        if block.min() >= 0 and (sums - 1).abs().max() <= tolerance:  # NaN fails both.
            continue
        is_valid = (block >= 0).all(-1) & ((sums - 1).abs() <= tolerance)
        row, member = (~is_valid).nonzero()[0].tolist()
        where = f"member {member} at row {rows.start + row}"
        if not block[row, member].isfinite().all():
            raise ValueError(f"{name} must be finite, but {where} has NaN or infinity.")
        raise ValueError(
            f"{name} must be probabilities, at least 0 and summing to 1 over the classes, but "
            f"{where} has minimum {block[row, member].min():.4g} and sum {sums[row, member]:.4g}. "
            "If these are logits, apply a softmax."
        )
    return P


def check_label_votes(votes: Any, name: str) -> Tensor:
    """Return each label's chances of yes, [rows, members, labels], as [..., (no, yes)]."""
    yes = _as_tensor(votes, name)
    if yes.ndim != 3 or not yes.numel() or not ((yes >= 0) & (yes <= 1)).all():
        raise ValueError(
            f"{name} must be probabilities from 0 to 1, not logits or NaN, of shape (rows, "
            f"members, labels). Their shape is {tuple(yes.shape)}."
        )
    return torch.stack([1 - yes, yes], -1)


def check_number_votes(votes: Any, name: str) -> Tensor:
    """Return the members' predictions, [rows, members], in float64."""
    values = _as_tensor(votes, name).double()
    if values.ndim != 2 or not values.isfinite().all():
        raise ValueError(
            f"{name} must be finite numbers, not NaN or infinity, of shape (rows, members). "
            f"Their shape is {tuple(values.shape)}."
        )
    return values


def _as_tensor(votes: Any, name: str) -> Tensor:
    if isinstance(votes, Tensor):
        return votes.detach()
    try:
        array = np.asarray(votes)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"they are of type {array.dtype}")
        if array.dtype not in (np.float16, np.float32, np.float64):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be an array of numbers of shape (rows, members, classes): {error}"
        ) from error
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    with warnings.catch_warnings():
        # We only read it.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def members_agree(P: Tensor) -> bool:
    """Tell whether all members give the same vote at every row."""
    return all((P[rows] == P[rows, :1]).all() for rows in blocks(len(P), P[0].numel()))


def normalised(P: Tensor, device: torch.device) -> Tensor:
    """Return a block of votes in float64, without the rounding error in their sums."""
    P = P.to(device, torch.float64)
    return P / P.sum(-1, keepdim=True)


def centred(P: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean over members, [n, 1, c], and the deviations from it, [n, e, c]."""
    # Subtracting one member first makes equal votes deviate by exactly zero.
    offsets = P - P[:, :1]
    shift = offsets.mean(1, keepdim=True)
    return P[:, :1] + shift, offsets.sub_(shift)


def reciprocal(x: Tensor) -> Tensor:
    """Return 1 / x, and 0 for a probability of 0: an impossible label adds nothing."""
    return torch.where(x > 1e-300, 1 / x, 0)


def row_scores(score: Callable[[Tensor], Tensor], P: Tensor) -> Tensor:
    """Return each row's ``score``, summed over its labels. It runs in blocks, on P's device.

    ``score`` looks at one row's votes alone, and maps P [n, e, c] to [n].
    """
    totals = []
    for rows in blocks(len(P), 2 * P[0].numel()):
        scores = score(normalised(P[rows], P.device))
        totals.append(scores.view(len(scores), -1).sum(1))
    return torch.cat(totals)


def entropy(P: Tensor) -> Tensor:
    """Return the entropy of the mean vote."""
    return torch.special.entr(P.mean(1)).sum(-1)


def one_minus_margin(P: Tensor) -> Tensor:
    """Return one minus the margin between the two likeliest classes: larger is better."""
    first, second = P.mean(1).topk(2).values.unbind(-1)
    return 1 - (first - second)


def mutual_information(P: Tensor) -> Tensor:
    """Return BALD, ``H(m) - mean_e H(P)``, as a mean divergence: exactly 0 where members agree."""
    m, D = centred(P)
    rho = (D * reciprocal(m)).clamp_(min=-1)
    terms = m * (torch.special.xlog1py(1 + rho, rho) - rho)  # [n, e, c]
    return terms.sum(-1).mean(1).clamp_(min=0)
