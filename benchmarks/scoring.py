"""BEMPS scoring against the formula as whole-array products: python benchmarks/scoring.py"""

import argparse
from functools import partial

import numpy as np
import torch
from measure import (
    FixedVotes,
    in_new_process,
    median_seconds,
    print_machine,
    random_votes,
    report,
    seconds_and_gb,
    timed,
)
from sklearn.cluster import KMeans
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import pairwise_distances_argmin

from modal_bemps import bemps_corelog, bemps_coremse, expected_gain, mocu_sampling, wmocu_sampling
from modal_bemps.scoring import rules
from modal_bemps.strategies.table import strategy_named

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def posteriors(P: torch.Tensor, R: torch.Tensor) -> torch.Tensor:
    """q[n, y, j, c], in one matrix product."""
    weights = (P / P.sum(1, keepdim=True)).mT.flatten(0, 1)
    return (weights @ R.transpose(0, 1).flatten(1)).view(len(P), -1, len(R), R.shape[-1])


def plain_coremse_batch(P: torch.Tensor, R: torch.Tensor) -> np.ndarray:
    after = posteriors(P, R).square_().sum(-1)
    gain = torch.einsum("ny,nyj->nj", P.mean(1), after) - R.mean(1).square().sum(-1)
    kept = gain.mean(1).topk(len(P) // 2).indices
    vectors = torch.nn.functional.normalize(gain[kept]).cpu().numpy()
    centres = KMeans(50, random_state=0).fit(vectors).cluster_centers_
    return kept.cpu().numpy()[pairwise_distances_argmin(centres, vectors)]


def plain_corelog_scores(P: torch.Tensor, R: torch.Tensor) -> np.ndarray:
    q, r = posteriors(P, R), R.mean(1)
    after = torch.einsum("ny,nyj->nj", P.mean(1), torch.xlogy(q, q, out=q).sum(-1))
    return (after - torch.xlogy(r, r).sum(-1)).mean(1).cpu().numpy()


def speed() -> None:
    votes = random_votes(8544)
    committee, pool = FixedVotes(votes), np.arange(len(votes))[:, None]
    P = torch.from_numpy(votes).to(DEVICE)
    R = P[:800]

    plain = median_seconds(lambda: plain_coremse_batch(P, R), 3)
    ours = median_seconds(lambda: bemps_coremse(committee, pool, 50, random_state=0), 15)
    report("CoreMSE batch of 50", f"{ours:.3f} s, plain {plain:.2f} s: {plain / ours:.1f}x")

    np.testing.assert_allclose(expected_gain(P, "log", R), plain_corelog_scores(P, R), atol=1e-5)
    plain = median_seconds(lambda: plain_corelog_scores(P, R), 3)
    ours = median_seconds(lambda: expected_gain(P, "log", R))
    report("CoreLog scores", f"{ours:.3f} s, plain {plain:.2f} s: {plain / ours:.1f}x")

    corelog = median_seconds(lambda: bemps_corelog(committee, pool, 50, random_state=0), 3)
    report("CoreLog batch of 50", f"{corelog:.3f} s")
    for name, strategy in (("MOCU", mocu_sampling), ("Weighted MOCU", wmocu_sampling)):
        ours = median_seconds(lambda s=strategy: s(committee, pool, 50, random_state=0), 3)
        report(f"{name} batch of 50", f"{ours:.3f} s: {ours / corelog:.2f} of CoreLog's")


def batch_cost(strategy: str, rows: int, classes: int, repeats: int) -> tuple[float, float]:
    committee, pool = FixedVotes(random_votes(rows, 5, classes)), np.arange(rows)[:, None]
    pick = strategy_named(strategy)
    runs = [
        seconds_and_gb(lambda: pick(committee, pool, 50, random_state=0)) for _ in range(repeats)
    ]
    return float(np.median([seconds for seconds, _ in runs])), max(gb for _, gb in runs)


def forest_cost(strategy: str) -> tuple[float, float]:
    X, y = make_classification(10_500, n_informative=10, n_classes=5, random_state=0)
    forest = RandomForestClassifier(300, random_state=0).fit(X[:500], y[:500])
    pick = strategy_named(strategy)
    return seconds_and_gb(lambda: pick(forest, X[500:], 50))


def scale() -> None:
    small, _ = in_new_process(batch_cost, "coremse", 100_000, 5, 5)
    large, gb = in_new_process(batch_cost, "coremse", 1_000_000, 5, 3)
    result = f"{large:.2f} s, {large / small:.1f}x the time of 100,000; {gb:.2f} GB"
    report("CoreMSE, a million rows", result)
    for strategy in ("coremse", "corelog"):
        seconds, gb = in_new_process(batch_cost, strategy, 10_000, 77, 1)
        report(f"{strategy}, 10,000 rows, 77 classes", f"{seconds:.2f} s, {gb:.2f} GB")
        seconds, gb = in_new_process(forest_cost, strategy)
        report(f"{strategy}, 10,000 rows, 300 trees", f"{seconds:.2f} s, {gb:.2f} GB")


def many_classes() -> None:
    """The exact batch is timed on a tenth of the rows, since its time is linear in them."""
    votes, pool = random_votes(10_000, 5, 77), np.arange(10_000)[:, None]
    exact = 10 * timed(lambda: bemps_corelog(FixedVotes(votes[:1000]), pool[:1000], 50, exact=True))
    for classes in (77, 154, 308):
        committee = FixedVotes(random_votes(10_000, 5, classes))
        ours = median_seconds(lambda c=committee: bemps_corelog(c, pool, 50, random_state=0), 3)
        ratio = f", exact {exact:.0f} s: {exact / ours:.0f}x" if classes == 77 else ""
        report(f"CoreLog, 10,000 rows, {classes} classes", f"{ours:.2f} s{ratio}")
    P, R = (torch.from_numpy(part).double() for part in (votes[:200], votes[-800:]))
    for rule in (rules.mocu_gain, rules.weighted_mocu_gain):
        skipping, whole = (median_seconds(partial(f, P, R), 1) for f in (rule, rule.__wrapped__))
        report(f"{rule.__name__}, 77 classes", f"{whole / skipping:.0f}x faster than with no skips")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "scale", "many_classes"])
    only = parser.parse_args().only
    print_machine()
    for part in (speed, scale, many_classes):
        if only in (None, part.__name__):
            part()
