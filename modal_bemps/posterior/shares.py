"""How common each class is, judged from the unlabelled rows, the names and any random labels."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from modal_bemps.posterior.neighbours import neighbours_mean

_STEPS = 30
_SMOOTHING, _TRUST_IN_LEVELS = 0.05, 0.1
_UNEQUAL = (0.22, 0.34)
"""Names misplace so many rows of equal classes that only a larger difference is believed."""
_AGREEMENT = (0.0, 0.2)
_LABELS_PER_CLASS = (0.3, 2.0, 32.0)
"""What a guess at the shares may be worth."""
_OWN_WEIGHT = 0.15
_CLOSE_FIT = 0.33
"""The cosine of a name with its best rows: about 0.2 for a broad topic, and 0.6 for an intent."""
_POOR_FIT, _FAIR_FIT = 0.35, 0.6
"""As shares of a good fit. Rows with a fair one are never counted as others."""
_POOR_AMONG_NAMED, _POOR_AMONG_OTHERS = 0.06, 0.68
"""How often rows of the named classes fit poorly, and how often the others do."""


def named_shares(rows: Tensor, names: Tensor) -> Tensor:
    """Return each name's share of the rows, [c]. Both are centred on the unlabelled rows.

    Some names are close to every text, so a high mean cosine is weak evidence of a common class.
    The cosines' shape is better: a rare class's have a tail above, and a common one's below. So
    this fits a mixture, in which a row is a centre, a multiple of its class's name, and noise.
    """
    n_classes, centre = len(names), names.mean(0)
    shares = equal = names.new_full((n_classes,), 1 / n_classes)
    directions = normalize(names - centre)
    overlaps = directions @ directions.T
    cosines = (rows - centre) @ directions.T
    cosines /= cosines.var(0).mean().sqrt().clamp(min=1e-6)
    levels = cosines.mean(0)
    belongs = (2 * cosines).softmax(1)
    cosines -= levels
    for _ in range(_STEPS):
        shares = belongs.mean(0)
        expected = shares @ overlaps
        signal = (belongs * cosines).sum(1).mean() / (1 - shares @ expected).clamp(min=1e-6)
        noise = 1 - signal**2 * (shares @ (overlaps - expected).square()).mean()
        offsets = torch.lerp(signal * expected, levels, _TRUST_IN_LEVELS)
        evidence = signal / noise.clamp(min=0.1) * (cosines + offsets)
        belongs = (evidence + (shares + _SMOOTHING * equal).log()).softmax(1)
    belief = ramp((shares - equal).abs().sum() / 2, *_UNEQUAL)
    # Names that are nearly the same, as of grades, give shapes that the mean cosines contradict.
    belief *= ramp(torch.cosine_similarity(expected, levels, 0), *_AGREEMENT)
    return torch.lerp(equal, shares, belief.clamp(max=0.97))


def shares_after(expected: Tensor, counts: Tensor, clarity: float) -> Tensor:
    """Return the posterior mean of the shares, given ``counts`` of random labels.

    The prior is a mixture of Dirichlet distributions about the ``expected`` shares. Clear names
    favour the firm ones, and counts that contradict them the loose ones.
    """
    firmness = counts.new_tensor(_LABELS_PER_CLASS)
    prior = firmness[:, None] * len(counts) * expected.clamp(min=1e-6)
    posterior = prior + counts

    def log_beta(x: Tensor) -> Tensor:
        return x.double().lgamma().sum(1) - x.double().sum(1).lgamma()

    evidence = log_beta(posterior) - log_beta(prior) + clarity**4 * firmness.log()
    return evidence.softmax(0).to(counts.dtype) @ normalize(posterior, p=1)


def names_fit_closely(rows: Tensor, names: Tensor) -> bool:
    """Tell whether names fit their own rows so well that a poor fit means none of them."""
    return bool(_best_rows(rows, names).values.mean() > _CLOSE_FIT)


def rows_that_fit_no_name(rows: Tensor, names: Tensor) -> Tensor:
    """Return which rows to count as the catch-all class, [u]. Rows and names have unit length."""
    vectors = normalize(names + normalize(rows[_best_rows(rows, names).indices].mean(0)))
    smoothed = normalize(_OWN_WEIGHT * rows + neighbours_mean(rows, rows))
    fits = (smoothed @ vectors.T).amax(1)
    good_fit = fits.quantile(1 - min(0.03, 0.005 * len(names)))
    poor, not_fair = ((fits < part * good_fit).float().mean() for part in (_POOR_FIT, _FAIR_FIT))
    share = ramp(poor, _POOR_AMONG_NAMED, _POOR_AMONG_OTHERS).minimum(not_fair).clamp(0.01, 0.9)
    ranks = fits.argsort().argsort()
    return ranks < share * len(rows)


def bias_for(shares: Tensor, logits: Tensor) -> Tensor:
    """Return the bias under which each class gets about its share of the rows, by Sinkhorn."""
    odds = logits.double().softmax(1) + 1e-200
    factors = odds.new_ones(len(shares))
    for _ in range(20):
        factors = shares / (odds.T @ (1 / (odds @ factors)))
        factors /= factors.mean()
    return factors.log().to(logits.dtype)


def _best_rows(rows: Tensor, names: Tensor) -> torch.return_types.topk:
    n_best = max(3, len(rows) // (8 * max(20, len(names))))
    return (rows @ names.T).topk(n_best, dim=0)


def ramp(value: Tensor, low: float, high: float) -> Tensor:
    """Return 0 up to ``low``, 1 from ``high``, and a straight line between."""
    return ((value - low) / (high - low)).clamp(0, 1)
