"""Scores that look at one row's votes alone. Each maps P [n, e, c] to [n]."""

from collections.abc import Callable

import torch
from torch import Tensor

from modal_bemps.runtime.blocks import blocks
from modal_bemps.scoring.votes import centred, normalised, reciprocal


def entropy(P: Tensor) -> Tensor:
    """The entropy of the mean vote."""
    return torch.special.entr(P.mean(1)).sum(-1)


def one_minus_margin(P: Tensor) -> Tensor:
    """One minus the margin between the two likeliest classes, so that larger is better."""
    first, second = P.mean(1).topk(2).values.unbind(-1)
    return 1 - (first - second)


def mutual_information(P: Tensor) -> Tensor:
    """BALD, ``H(m) - mean_e H(P)``, as a mean divergence from m: exactly 0 where members agree."""
    m, D = centred(P)
    rho = (D * reciprocal(m)).clamp_(min=-1)
    return (m * (torch.special.xlog1py(1 + rho, rho) - rho)).sum(-1).mean(1).clamp_(min=0)


def row_scores(score: Callable[[Tensor], Tensor], P: Tensor) -> Tensor:
    """Apply one of the above in blocks, where the votes are, and sum over a row's labels."""
    parts = (score(normalised(P[rows], P.device)) for rows in blocks(len(P), 2 * P[0].numel()))
    return torch.cat([part.view(len(part), -1).sum(1) for part in parts])
