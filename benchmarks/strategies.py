"""BADGE against scikit-activeml's, and how every strategy grows with the pool.

python benchmarks/strategies.py
"""

import argparse
import importlib.util
import tempfile
from functools import partial

import numpy as np
from measure import (
    FixedVotes,
    in_new_process,
    median_seconds,
    print_machine,
    random_votes,
    report,
    seconds_and_gb,
)
from sklearn.linear_model import LogisticRegression
from synthetic import sentences, write_model

from modal_bemps import TextCommittee, badge_sampling
from modal_bemps.strategies.table import STRATEGIES, strategy_named


def features(rows: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, 768), dtype=np.float32)


def badge() -> None:
    X = features(5100)
    y = X[:, :5].argmax(1)
    model = LogisticRegression().fit(X[:100], y[:100])
    ours = median_seconds(lambda: badge_sampling(model, X[100:], 50, random_state=0), 9)
    if not importlib.util.find_spec("skactiveml"):
        report("BADGE, 50 of 5,000 x 768", f"{ours:.3f} s; install .[bench] for the peer")
        return
    from skactiveml.classifier import SklearnClassifier
    from skactiveml.pool import Badge

    known = np.where(np.arange(len(y)) < 100, y, np.nan)
    classifier = SklearnClassifier(LogisticRegression(), classes=range(5)).fit(X, known)
    query = partial(Badge(random_state=0).query, X, known, classifier, fit_clf=False)
    peer = median_seconds(lambda: query(batch_size=50), 3)
    result = f"{ours:.3f} s, scikit-activeml {peer:.2f} s: {peer / ours:.1f}x"
    report("BADGE, 50 of 5,000 x 768", result)


def cost(name: str, rows: int, folder: str) -> tuple[float, float]:
    """A batch of 50 from ready votes, or for ALPS from texts: median time and peak memory."""
    if name == "alps":
        model, pool = TextCommittee(folder, cache_dir=folder), sentences(rows, mean_words=10)
    else:
        model = FixedVotes(random_votes(rows))
        pool = features(rows) if name in ("badge", "cover") else np.arange(rows)[:, None]
    query = partial(strategy_named(name), model, pool, 50, random_state=0)
    first = seconds_and_gb(query)  # For ALPS this one also reads the surprisals.
    runs = [seconds_and_gb(query) for _ in range(1 if first[0] > 3 else 5)]
    return float(np.median([s for s, _ in runs])), max(gb for _, gb in [first, *runs])


def both_costs(name: str, folder: str) -> tuple[float, float, float]:
    large, gb = cost(name, 120_000, folder)
    return cost(name, 12_000, folder)[0], large, gb


def growth(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # The language model's pass is linear and made once, so a narrow one keeps this short.
        write_model(folder, dim=32, hidden_dim=64, n_heads=2, n_layers=1, vocab_size=1000)
        for name in names:
            small, large, gb = in_new_process(both_costs, name, folder)
            result = f"{large:.3f} s, {large / small:.1f}x the time of 12,000; {gb:.2f} GB"
            report(f"{name}, 120,000 rows", result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    names = parser.parse_args().strategies
    print_machine()
    if "badge" in names:
        badge()
    growth(names)
