"""CoreLog where its exact scores would take long: they cost classes squared for each pair of rows.

Its second-order form is linear in the classes and ranks rows nearly alike. So that form finds a
shortlist, and only the shortlist is scored exactly.
"""

import torch
from torch import Tensor

from modal_bemps.scoring.gain import gain_scores
from modal_bemps.scoring.rules import log_gain, second_order_log_gain

MAX_EXACT_WORK = 2_000_000_000
"""Up to this many rows x estimation rows x classes squared, every row is scored exactly."""
SHORTLIST_WORK, MIN_SHORTLIST = 300_000_000, 50


def is_slow(P: Tensor, R: Tensor) -> bool:
    """Tell whether scoring every row exactly is too much work."""
    return len(P) * _work_per_row(R) > MAX_EXACT_WORK


def shortlist_size(n_picks: int, R: Tensor) -> int:
    """Return as many rows as can be scored exactly, or more where the picks need more."""
    return max(2 * n_picks + MIN_SHORTLIST, SHORTLIST_WORK // _work_per_row(R))


def rescored(P: Tensor, R: Tensor, device: torch.device) -> Tensor:
    """Return the shortlisted rows' CoreLog scores.

    Where even that is too much work, the second-order scores are corrected by their ratio to the
    exact ones at evenly spaced estimation rows.
    """
    step = -(-len(P) * _work_per_row(R) // SHORTLIST_WORK)
    exact = gain_scores(log_gain, P, R[::step], device)
    if step == 1:
        return exact
    whole, part = (gain_scores(second_order_log_gain, P, rows, device) for rows in (R, R[::step]))
    return torch.where(part > 0, whole * exact / part, whole)


def _work_per_row(R: Tensor) -> int:
    return len(R) * R[0, 0].numel() * R.shape[-1]
