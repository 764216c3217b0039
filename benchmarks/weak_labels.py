"""FewShotCommittee with an LLM's labels, with random guesses, and with feature columns.

    python benchmarks/weak_labels.py DATA accuracy | noise | kinds | time [--seeds N]

DATA holds weak/NAME.csv.gz with the columns text, label and llm_label, and NAME/train.csv.gz.
The first 1,500 rows are the pool and the next 500 the test set. CoreMSE picks the same rows
under any seed here, so every seed but the first splits those 2,000 rows anew.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, root_mean_squared_error

from modal_bemps import (
    ActiveLearner,
    FewShotCommittee,
    FewShotRegressor,
    bemps_coremse,
    random_sampling,
)

POOL, TEST, BATCH = 1500, 500, 50
NAMES = ("stance", "politeness", "banking77")


def read(file: Path, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    table = pd.read_csv(file, keep_default_na=False)[: POOL + TEST]
    if seed:
        table = table.sample(frac=1, random_state=seed)
    return table[:POOL], table[POOL:]


def rounds(
    model: Any, X: Any, y: Any, n_labels: int, strategy: Any = bemps_coremse
) -> Iterator[tuple[int, ActiveLearner]]:
    """Yield the learner with no labels, and after each batch."""
    learner = ActiveLearner(model, strategy)
    model.fit(X.iloc[:0], y[:0])
    left = np.arange(len(X))
    yield 0, learner
    for n in range(BATCH, n_labels + 1, BATCH):
        picks, batch = learner.query(X.iloc[left], n_instances=BATCH)
        learner.teach(batch, y[left[picks]])
        left = np.delete(left, picks)
        yield n, learner


def committee(pool: pd.DataFrame, X: Any, seed: int, weak: list[str]) -> FewShotCommittee:
    return FewShotCommittee(
        classes=sorted(set(pool.label)), unlabelled=X, weak_label_columns=weak, random_state=seed
    )


def accuracy(folder: Path, seeds: range) -> pd.DataFrame:
    results = []
    for name in NAMES:
        for seed in seeds:
            pool, test = read(folder / "weak" / f"{name}.csv.gz", seed)
            y = pool.label.to_numpy(object)
            X = pool[["text", "llm_label"]]
            for n, learner in rounds(committee(pool, pool.text, seed, []), pool.text, y, 300):
                results.append((name, "the LLM", n, (test.llm_label == test.label).mean()))
                results.append((name, "without", n, learner.score(test.text, test.label)))
            for n, learner in rounds(committee(pool, X, seed, ["llm_label"]), X, y, 300):
                results.append((name, "with", n, learner.score(test[X.columns], test.label)))
                results.append((name, "with, no guess", n, learner.score(test.text, test.label)))
            model = committee(pool, X, seed, ["llm_label"])
            for n, learner in rounds(model, X, y, 300, random_sampling):
                results.append((name, "with, random picks", n, learner.score(test, test.label)))
    table = by_budget(results)
    return table.assign(mean=table.iloc[:, 1:].mean(axis=1))


def noise(folder: Path, seeds: range) -> pd.DataFrame:
    """What useless columns cost, and what a useful feature gives."""
    results = []
    for name in NAMES:
        for seed in seeds:
            pool, test = read(folder / "weak" / f"{name}.csv.gz", seed)
            both = pd.concat([pool, test])
            classes, codes = np.unique(both.label, return_inverse=True)
            rng = np.random.default_rng(seed)
            teams = np.where(rng.random(len(both)) < 0.8, codes, rng.permutation(codes)) % 8
            variants = {
                "text alone": {},
                "random guesses": {"guess": rng.choice(classes, len(both))},
                "ten noise features": {f"x{i}": rng.normal(size=len(both)) for i in range(10)},
                "a telling category": {"team": [f"team {team}" for team in teams]},
            }
            for variant, columns in variants.items():
                X = both[["text"]].assign(**columns)
                model = committee(pool, X[:POOL], seed, list({"guess"} & set(columns)))
                for n, learner in rounds(model, X[:POOL], pool.label.to_numpy(object), 100):
                    results.append((name, variant, n, learner.score(X[POOL:], test.label)))
    return by_budget(results)


def kinds(folder: Path, seeds: range) -> pd.DataFrame:
    """Several labels and numbers. The guesses are simulated: people's labels, with errors."""
    results = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        both = pd.read_csv(folder / "nlupp" / "train.csv.gz", keep_default_na=False)
        truth = both.label.str.get_dummies("|").drop(columns="", errors="ignore")
        Y = truth.to_numpy()
        guessed = np.where(Y, rng.random(Y.shape) < 0.7, rng.random(Y.shape) < 0.01)
        X = both[["text"]].assign(guess=[list(truth.columns[row]) for row in guessed])
        pool, test = slice(1100), slice(1100, None)
        for variant, weak in {"without": [], "with": ["guess"]}.items():
            rows = X[["text", *weak]]
            model = FewShotCommittee(
                classes=list(truth),
                unlabelled=rows[pool],
                weak_label_columns=weak,
                random_state=seed,
            )
            learner_rounds = rounds(model, rows[pool], Y[pool], 200)
            for n, _ in learner_rounds:
                predictions = {variant: model.predict(rows[test]), "the guesses": guessed[test]}
                predictions[f"{variant}, no guess"] = model.predict(X.text[test])
                for key, P in predictions.items():
                    results.append(
                        ("nlupp, micro F1", key, n, f1_score(Y[test], P, average="micro"))
                    )

        both = pd.concat(read(folder / "emobank" / "train.csv.gz"))
        y = both.label.to_numpy()
        X = both[["text"]].assign(guess=(3 + 2 * (y - 3) + rng.normal(0, 0.6, len(y))).round())
        pool, test = slice(POOL), slice(POOL, None)
        for variant, weak in {"without": [], "with": ["guess"]}.items():
            rows = X[["text", *weak]]
            model = FewShotRegressor(
                unlabelled=rows[pool], weak_label_columns=weak, random_state=seed
            )
            order = rng.permutation(POOL)
            for n in range(0 if weak else BATCH, 201, BATCH):
                model.fit(rows.iloc[order[:n]], y[order[:n]])
                predictions = {variant: model.predict(rows[test]), "the guesses": X.guess[test]}
                predictions[f"{variant}, no guess"] = model.predict(X.text[test])
                for key, P in predictions.items():
                    results.append(
                        ("emobank, RMSE x 100", key, n, root_mean_squared_error(y[test], P))
                    )
    return by_budget(results).drop(index="without, no guess", level=1)


def times(folder: Path, seeds: range) -> pd.DataFrame:
    """A round's query and fit, with the features cached. The first fit reads the pool's guesses."""
    results = []
    for name in NAMES:
        pool, _ = read(folder / "weak" / f"{name}.csv.gz")
        committee(pool, pool.text, 0, []).fit([], [])
        for seed in seeds:
            for variant, weak in {"without": [], "with": ["llm_label"]}.items():
                X = pool[["text", *weak]]
                start = time.perf_counter()
                for n, _ in rounds(
                    committee(pool, X, seed, weak), X, pool.label.to_numpy(object), 300
                ):
                    step = "first fit" if n == 0 else "round"
                    if n or not seed:
                        results.append((name, step, variant, time.perf_counter() - start))
                    start = time.perf_counter()
    table = pd.DataFrame(results, columns=["data", "step", "variant", "seconds"])
    table = table.pivot_table("seconds", ["data", "step"], "variant", sort=False)
    return table.assign(ratio=table["with"] / table["without"])


def by_budget(results: list[tuple[str, str, int, float]]) -> pd.DataFrame:
    table = pd.DataFrame(results, columns=["data", "variant", "labels", "score"])
    return 100 * table.pivot_table("score", ["data", "variant"], "labels", sort=False).sort_index(
        axis=1
    )


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "noise": noise, "kinds": kinds, "time": times}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    print(parts[arguments.part](arguments.data, range(arguments.seeds)).round(2).to_string())
