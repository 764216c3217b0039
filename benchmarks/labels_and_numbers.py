"""Learning curves for several labels per row and for numbers, against the usual baselines.

    python benchmarks/labels_and_numbers.py DATA         # resumes in runs/labels and runs/numbers
    python benchmarks/labels_and_numbers.py DATA --time  # a multi-label round against a plain one

DATA holds nlupp, goemotions and emobank, each as NAME/train.csv.gz and NAME/test.csv.gz.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measure import median_seconds, print_machine, report
from skactiveml.pool import GreedySamplingTarget, GreedySamplingX
from skactiveml.regressor import SklearnRegressor
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from modal_bemps import FewShotCommittee, FewShotRegressor, bemps_coremse
from modal_bemps.experiments import Dataset, load_dataset, run_experiment

SIZES = {"pool_size": 2500, "test_size": 800}


def from_skactiveml(
    by_target: bool,
    model: Any,
    X: list[str],
    size: int,
    *,
    random_state: int,
    X_labelled: list[str],
) -> np.ndarray:
    """Greedy sampling (Wu et al. 2019), on our model's features and its fitted values."""
    features = model.features([*X, *X_labelled])
    features = PCA(128, svd_solver="randomized", random_state=0).fit_transform(features)
    y = np.concatenate([np.full(len(X), np.nan), model.predict(X_labelled)])
    if not by_target:
        return GreedySamplingX(random_state=random_state).query(features, y, batch_size=size)
    strategy = GreedySamplingTarget(random_state=random_state)
    return strategy.query(features, y, SklearnRegressor(Ridge()), batch_size=size)


def largest_spread(model: Any, X: list[str], size: int, *, random_state: int) -> np.ndarray:
    return np.argsort(-model.predict(X, return_std=True)[1])[:size]


def curves(data: Path, folder: Path) -> None:
    protocol = {"seeds": range(10), "all_labels": False}
    tags = {
        name: load_dataset(name, data_dir=data, multi_label=True, **SIZES)
        for name in ("nlupp", "goemotions")
    }
    strategies = ["coremse", "random", "margin"]
    results = run_experiment(folder / "labels", tags, FewShotCommittee(), strategies, **protocol)
    print(results.query("round > 0").pivot_table("f1_micro", "dataset", "strategy").round(3))
    scores = {"emobank": load_dataset("emobank", data_dir=data, numeric=True, **SIZES)}
    strategies = {
        "coremse": "coremse",
        "random": "random",
        "largest spread": largest_spread,
        "greedy inputs": partial(from_skactiveml, False),
        "greedy inputs and targets": partial(from_skactiveml, True),
    }
    results = run_experiment(folder / "numbers", scores, FewShotRegressor(), strategies, **protocol)
    print(results.query("round > 0").groupby("strategy")[["correlation", "rmse"]].mean().round(3))


def round_seconds(data: Dataset, y: Any, classes: list[str]) -> float:
    committee, X = FewShotCommittee(classes=classes, unlabelled=data.X_pool), data.X_pool
    return median_seconds(lambda: bemps_coremse(committee.fit(X[:500], y[:500]), X[500:], 50))


def speed(folder: Path) -> None:
    data = load_dataset("nlupp", data_dir=folder, multi_label=True)
    classes = sorted({label for row in data.y_pool for label in row})
    one_each = [row[at % len(row)] if row else classes[0] for at, row in enumerate(data.y_pool)]
    several, one = (round_seconds(data, y, classes) for y in (data.y_pool, one_each))
    print_machine()
    report(
        f"A round with {len(classes)} labels",
        f"{several:.2f} s: {several / one:.2f} of {one:.2f} s",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--folder", type=Path, default=Path("runs"))
    parser.add_argument("--time", action="store_true")
    args = parser.parse_args()
    speed(args.data) if args.time else curves(args.data, args.folder)
