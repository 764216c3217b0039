"""Statistics over seeds: mean curves, pairwise wins, and the labels that a strategy saves.

``rounds`` has a row per round, and a ``method`` column that names the strategy and its set-up.
Gains and labels to match are in the main metric: accuracy, or entity F1, micro F1 or the
correlation where the labels have one.
"""

import math
from itertools import permutations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from modal_bemps.labels.metrics import LOSSES, metrics_in

LEVEL = 0.05

_ROUNDING = 1e-12
"""Equal means may differ by this much."""
_CURVE = ["dataset", "method"]
_RUN = ["dataset", "method", "seed"]


def half_width(deviation: pd.Series, n_seeds: pd.Series) -> pd.Series:
    """Return half the width of the mean's t interval. It is NaN for one seed."""
    return stats.t.ppf(1 - LEVEL / 2, n_seeds - 1) * deviation / np.sqrt(n_seeds)


def at_equal_words(rounds: pd.DataFrame) -> pd.DataFrame:
    """Read each data set's runs off at the same numbers of words, in place of their rounds.

    Batches of sentences differ in words. The numbers are evenly spaced over the range that all
    runs cover, and a run is taken as straight between its rounds.
    """
    runs = []
    for dataset, table in rounds.groupby("dataset", sort=False):
        words = table.groupby(["method", "seed"]).n_labels
        first = words.min().max()
        last = words.max().min()
        if first > last:
            raise ValueError(
                f"The runs on {dataset!r} share no number of labelled words: one starts at "
                f"{first} and another ends at {last}. Run more rounds, or larger batches."
            )
        grid = np.linspace(first, last, table["round"].nunique()).round().astype(int)
        for _, run in table.groupby(["method", "seed"], sort=False):
            read = {name: np.interp(grid, run.n_labels, run[name]) for name in metrics_in(run)}
            runs.append(run.assign(n_labels=grid, **read))
    return pd.concat(runs)


def with_gain(rounds: pd.DataFrame, baseline: str | None) -> pd.DataFrame:
    """Add ``gain``: the main metric above the baseline's with the same seed in the same round."""
    main = metrics_in(rounds)[0]
    pairing = ["dataset", "seed", "round"]
    is_baseline = rounds.method == baseline
    reference = rounds[is_baseline].set_index(pairing)[main]
    paired = reference.reindex(pd.MultiIndex.from_frame(rounds[pairing]))
    gain = rounds[main] - paired.to_numpy()
    return rounds.assign(gain=gain.mask(is_baseline))


def mean_curves(rounds: pd.DataFrame) -> pd.DataFrame:
    """Return each round's means and intervals. ``labels`` counts a fixed validation set too."""
    table = rounds.assign(labels=rounds.n_labels + rounds.n_extra_labels)
    return _over_seeds(table, [*_CURVE, "round", "labels"], [*metrics_in(rounds), "gain"])


def summarise(rounds: pd.DataFrame, baseline: str | None) -> pd.DataFrame:
    """Return a row per data set and method: its last round, and its means after each batch."""
    metrics = metrics_in(rounds)
    main = metrics[0]
    is_last = rounds["round"] == rounds.groupby(_RUN)["round"].transform("max")
    after_batches = rounds[rounds["round"] > 0].groupby(_RUN)
    with_queries = rounds[rounds.picks.map(len) > 0].groupby(_RUN)

    runs = rounds[is_last].set_index(_RUN)[metrics].copy()
    runs[f"mean_{main}"] = after_batches[main].mean()
    runs["mean_gain"] = after_batches.gain.mean()
    # Medians: whichever round comes first also loads the model and encodes the pool.
    runs["fit_seconds"] = rounds.groupby(_RUN).fit_seconds.median()
    runs["query_seconds"] = with_queries.query_seconds.median()
    summary = _over_seeds(runs.reset_index(), _CURVE, list(runs.columns))

    curves = mean_curves(rounds).groupby(_CURVE)
    targets = summary[summary.method == baseline].set_index("dataset")[main]
    labels_to_match = []
    for dataset, method in zip(summary.dataset, summary.method, strict=True):
        curve = curves.get_group((dataset, method))
        target = targets.get(dataset, math.nan)
        labels_to_match.append(labels_to_reach(curve.labels, curve[main], target))
    return summary.assign(labels_to_match=labels_to_match)


def labels_to_reach(labels: ArrayLike, scores: ArrayLike, target: float) -> float:
    """Return where the curve, straight between its rounds, first reaches ``target``, or NaN."""
    x = np.asarray(labels, dtype=float)
    y = np.asarray(scores, dtype=float)
    reached = np.flatnonzero(y >= target - _ROUNDING)
    if not reached.size:
        return math.nan
    step = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(target, y[step], x[step]))


def pairwise_wins(rounds: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return how often each row's method beats each column's, best row total first.

    This is the procedure of Ash et al. (2020). After each batch, a two-sided paired t-test over
    the seeds that both share; a win adds 1 / batches, so a data set adds at most 1 to a cell.
    """
    sign = -1 if metric in LOSSES else 1
    methods = list(rounds.method.unique())
    wins = pd.DataFrame(0.0, index=methods, columns=methods)
    for _, table in rounds[rounds["round"] > 0].groupby("dataset"):
        scores = {
            method: runs.pivot(index="round", columns="seed", values=metric)
            for method, runs in table.groupby("method")
        }
        for row, column in permutations(scores, 2):
            lead = (scores[row] - scores[column]) * sign
            margin = half_width(lead.std(axis=1), lead.count(axis=1))
            # p < LEVEL exactly where the interval excludes 0.
            wins.loc[row, column] += (lead.mean(axis=1) > margin + _ROUNDING).mean()
    order = wins.sum(axis=1).sort_values(ascending=False, kind="stable").index
    return wins.loc[order, order]


def _over_seeds(table: pd.DataFrame, keys: list[str], columns: list[str]) -> pd.DataFrame:
    groups = table.groupby(keys, sort=False)
    result = {"n_seeds": groups.size()}
    for name in columns:
        result[name] = groups[name].mean()
        result[f"{name}_ci"] = half_width(groups[name].std(), groups[name].count())
    return pd.DataFrame(result).reset_index()
