"""Whole campaigns on public data, whose known labels stand in for a person.

    python benchmarks/simulated_campaigns.py DATA review     # needs `pip install cleanlab`
    python benchmarks/simulated_campaigns.py DATA find
    python benchmarks/simulated_campaigns.py DATA stopping

DATA holds NAME/train.csv.gz and NAME/test.csv.gz, or NAME/all.csv.gz for a review's screening.
Finished runs are kept in --results, so a stopped part goes on where it was.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import KFold
from sklearn.svm import LinearSVC

import modal_bemps as mb
from modal_bemps.experiments import Dataset, load_dataset

Result = dict[str, float]


@cache
def dataset(folder: Path) -> Dataset:
    return load_dataset(folder.name, data_dir=folder.parent, pool_size=2500, test_size=800)


def label_batch(campaign: mb.Campaign, truth: np.ndarray) -> np.ndarray:
    rows = (batch := campaign.next()).id.astype(int).to_numpy() - 1
    campaign.add(batch.assign(label=truth[rows]))
    return rows


def review(folder: Path, seed: int, home: str) -> Result:
    """The share of 25 flipped labels, among 500 random ones, that are in the 50 most doubted."""
    from cleanlab.rank import get_label_quality_scores

    data, rng = dataset(folder), np.random.default_rng(seed)
    classes, codes = np.unique(data.y_pool, return_inverse=True)
    rows = rng.permutation(len(codes))[:500]
    flipped, rows = rows[:25], np.sort(rows)
    codes[flipped] = (codes[flipped] + rng.integers(1, len(classes), 25)) % len(classes)
    table = pd.DataFrame({"text": data.X_pool}).assign(label=pd.Series(classes[codes[rows]], rows))
    campaign = mb.Campaign.create(home, table, classes=classes.tolist())
    found = {"ours": campaign.suspects(50).id.astype(int) - 1}
    model = mb.FewShotCommittee(classes=classes, unlabelled=data.X_pool)
    known, P = table.dropna(), np.empty((len(rows), len(classes)))
    for train, test in KFold(10).split(known):
        model.fit(known.text.iloc[train], known.label.iloc[train])
        P[test] = model.predict_proba(known.text.iloc[test])
    for method in ("self_confidence", "normalized_margin"):
        scores = get_label_quality_scores(codes[rows], P, method=method)
        found[f"cleanlab, {method}"] = rows[np.argsort(scores)[:50]]
    return {name: np.isin(flipped, top).mean() for name, top in found.items()}


@cache
def screening(folder: Path) -> tuple[pd.DataFrame, object]:
    table = pd.read_csv(folder / "all.csv.gz", keep_default_na=False)
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, max_df=0.95)
    return table, words.fit_transform(table.title + " " + table.abstract)


def find(folder: Path, seed: int, home: str) -> Result:
    """The share of rows read, from one known row of each class. ASReview refits after every row."""
    (table, X), rng = screening(folder), np.random.default_rng(seed)
    y = (table.label == "include").to_numpy()
    start = [rng.choice(np.flatnonzero(y == value)) for value in (True, False)]
    needed, read = math.ceil(0.95 * y.sum()), list(start)
    while y[read].sum() < needed:
        weights = np.where(y[read], 9.8 * (~y[read]).sum() / y[read].sum(), 1)
        model = LinearSVC(C=0.11, random_state=0).fit(X[read], y[read], weights / weights.mean())
        scores = model.decision_function(X)
        scores[read] = -np.inf
        read.append(scores.argmax())
    result, read = {"ASReview's default, 95% recall": len(read) / len(y)}, list(start)
    known = table.assign(label=table.label.where(table.index.isin(start)))
    campaign = mb.Campaign.create(home, known, find="include", random_state=seed)
    while not campaign.status().finding.is_complete:
        read += label_batch(campaign, table.label.to_numpy()).tolist()
    return result | {
        "ours, 95% recall": (np.searchsorted(y[read].cumsum(), needed) + 1) / len(y),
        "ours, told to stop": len(read) / len(y),
        "recall by then": y[read].sum() / y.sum(),
    }


def stopping(folder: Path, seed: int, home: str) -> Result:
    """The labels that each rule spends of 1,026, and the accuracy that it leaves."""
    data = dataset(folder)
    X, y = np.array(data.X_pool, dtype=object), np.array(data.y_pool)
    free = np.random.default_rng(seed).permutation(len(y))
    committee = mb.FewShotCommittee(classes=sorted(set(y)), unlabelled=X, random_state=seed)
    learner = mb.ActiveLearner(committee, mb.bemps_coremse, X[free[:26]], y[free[:26]])
    rules = {
        "budget of 300": mb.LabelBudget(300),
        "stable predictions": mb.StablePredictions(X[:1000]),
        "small gain": mb.SmallGain(X[:1000]),
    }
    free, stops = free[26:], {}
    while True:
        now = len(learner.y_training), learner.score(data.X_test, data.y_test)
        stops |= {name: now for name, rule in rules.items() if name not in stops and rule(learner)}
        if now[0] >= 1026:
            break
        positions, rows = learner.query(X[free], n_instances=50)
        learner.teach(rows, y[free[positions]])
        free = np.delete(free, positions)
    spent = {f"{name}: labels": stops.get(name, now)[0] for name in rules}
    return spent | {f"{name}: accuracy left": now[1] - stops.get(name, now)[1] for name in rules}


PARTS: dict[str, tuple[Callable[[Path, int, str], Result], list[str], int]] = {
    "review": (review, ["agnews", "banking77"], 10),
    "find": (find, ["nudging", "wilson"], 5),
    "stopping": (stopping, ["agnews", "banking77", "pubmed", "sst5", "trec"], 3),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--results", type=Path, default=Path("runs"))
    args = parser.parse_args()
    run, names, n_seeds = PARTS[args.part]
    args.results.mkdir(parents=True, exist_ok=True)
    (file := args.results / f"{args.part}.jsonl").touch()
    for name, seed in list(product(names, range(n_seeds)))[len(file.read_text().splitlines()) :]:
        with tempfile.TemporaryDirectory() as home:
            result = {key: float(value) for key, value in run(args.data / name, seed, home).items()}
        with file.open("a") as stream:
            print(json.dumps({"data": name, **result}), file=stream)
    means = pd.read_json(file, lines=True).groupby("data").mean()
    print(means.T.assign(mean=means.mean()).round(3).to_string())
