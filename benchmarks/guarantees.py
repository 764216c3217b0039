"""The three guarantees, on simulated campaigns whose true labels are known.

    python benchmarks/guarantees.py DATA finish | large | validity
    python benchmarks/guarantees.py DATA resampled | thresholds | campaigns

DATA holds NAME/train.csv.gz, NAME/test.csv.gz and weak/NAME.csv.gz. `resampled` compares with
ppi_py, if the package ppi-python is installed.
"""

import argparse
import importlib.util
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from modal_bemps import Campaign, FewShotCommittee
from modal_bemps.campaign import betting
from modal_bemps.campaign.shares import mean_interval
from modal_bemps.campaign.threshold import lowest_safe_confidence
from modal_bemps.labels.estimates import SampleWeights

TARGET = 0.95
FILES = {"trec": 3000, "agnews": 3300, "banking77": 3300, "stance": 2000, "politeness": 2000}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def read(folder: Path, name: str, n_rows: int) -> pd.DataFrame:
    weak = folder / "weak" / f"{name}.csv.gz"
    file = weak if name in ("stance", "politeness") else folder / name / "train.csv.gz"
    return pd.read_csv(file, keep_default_na=False)[:n_rows]


def start(scratch: str, table: pd.DataFrame, seed: int, **options: Any) -> Campaign:
    weak = list({"llm_label"} & set(table))
    rows = table.drop(columns="label")
    classes = sorted(set(table.label))
    return Campaign.create(
        scratch, rows, classes=classes, weak_label_columns=weak, random_state=seed, **options
    )


def label_a_batch(campaign: Campaign, table: pd.DataFrame, **options: Any) -> int:
    batch = campaign.next(**options)
    campaign.add(batch.assign(label=table.label.to_numpy()[batch.id.astype(int) - 1]))
    return len(batch)


def run_to_the_end(table: pd.DataFrame, seed: int, **options: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        campaign = start(scratch, table, seed, target_accuracy=TARGET, **options)
        n_audited = 0
        while not campaign.status().guarantee.is_met:
            n_rows = label_a_batch(campaign, table)
            n_audited += n_rows * campaign.status().guarantee.is_auditing
        final = campaign.export(predict=True)
    return {
        "labelled": final.label.notna().mean(),
        "of which audit": n_audited / len(table),
        "right": (final.final_label == table.label).mean(),
    }


def random_baseline(table: pd.DataFrame, seed: int, **options: Any) -> float:
    """Train on random labels, test a threshold on as many, and label all rows below it.

    The number of random labels is the best of several, chosen in hindsight.
    """
    table = table.sample(frac=1, random_state=seed)
    X = table.drop(columns="label")
    y = table.label.to_numpy(object)
    weak = list({"llm_label"} & set(table))
    model = FewShotCommittee(
        classes=sorted(set(y)), unlabelled=X, weak_label_columns=weak, **options
    )
    shares = []
    for n in (100, 200, 400, 800):
        P = model.fit(X[:n], y[:n]).predict_proba(X[n:])
        confidences = P.max(1)
        is_wrong = model.classes_[P.argmax(1)] != y[n:]
        lowest = lowest_safe_confidence(confidences[:n], is_wrong[:n], TARGET)
        shares.append((2 * n + (confidences[n:] < lowest).sum()) / len(table))
    return min(shares)


def finish(folder: Path, seeds: range) -> pd.DataFrame:
    results = []
    for name, n_rows in FILES.items():
        table = read(folder, name, n_rows)
        for seed in seeds:
            found = run_to_the_end(table, seed, batch_size=30)
            results.append({"data": name, **found, "baseline": random_baseline(table, seed)})
    return 100 * pd.DataFrame(results).groupby("data", sort=False).mean()


def large(folder: Path, seeds: range) -> pd.DataFrame:
    """AG News with 20,000 rows, under the smaller encoder alone."""
    table = read(folder, "agnews", 20_000)
    results = [run_to_the_end(table, seed, batch_size=100, model=MINILM) for seed in seeds]
    baseline = random_baseline(table, 0, encoders=[MINILM, "words"])
    return 100 * pd.DataFrame(results).assign(baseline=baseline)


def audit(doubts: np.ndarray, is_wrong: np.ndarray, budget: int, seed: int) -> tuple[int, bool]:
    """Return how many labels an audit takes, and whether it ends with a false claim."""
    rng = np.random.default_rng(seed)
    left = np.arange(len(doubts))
    seen = np.zeros(0, int)
    steps = betting.Steps(*np.zeros((3, 0)))
    while len(left) > budget and not steps.rule_out(budget + 1 + is_wrong[seen].sum()):
        n_found = is_wrong[seen].sum()
        corrected = betting.corrected(doubts[left], doubts[seen], n_found)
        log_wealth = steps.log_wealth(budget + 1 + n_found)[-1]
        plan = betting.plan(corrected, budget, log_wealth, steps.stakes.sum())
        draws = [(place, 1, 0) for place in np.argsort(-corrected)[: min(20, plan.n_outright)]]
        draws = draws or betting.draw(corrected, plan, 20, rng)
        places, chances, stakes = map(np.array, zip(*draws, strict=True))
        new = is_wrong[left[places]], chances, stakes
        steps = betting.Steps(*map(np.concatenate, zip(steps, new, strict=True)))
        seen = np.concatenate([seen, left[places]])
        left = np.delete(left, places)
    return len(seen), is_wrong[left].sum() > budget


def validity(folder: Path, seeds: range) -> pd.DataFrame:
    """500 audits of 1,000 frozen rows, of which 50 may be wrong."""
    rng = np.random.default_rng(0)
    doubts = np.sort(rng.beta(0.25, 10, 1000))
    rows = np.arange(1000)
    models = {
        "calibrated": rng.random(1000) < doubts,
        "three times overconfident": rng.random(1000) < 3 * doubts,
        "65 errors, at random": np.isin(rows, rng.choice(1000, 65, replace=False)),
        "55 errors, where it is surest": rows < 55,
        "150 errors, where it is surest": rows < 150,
    }
    results = [
        (name, *audit(doubts, is_wrong, 50, seed))
        for name, is_wrong in models.items()
        for seed in range(500)
    ]
    table = pd.DataFrame(results, columns=["model", "labels", "false claims"])
    return table.groupby("model", sort=False).mean() * [1, 100]


def resampled(folder: Path, seeds: range) -> pd.DataFrame:
    """One model of 200 random labels, and 2,000 samples of check rows from its 1,300 other rows."""
    results = []
    for name in ("agnews", "trec", "sst5"):
        table = read(folder, name, 1500)
        model = FewShotCommittee(classes=sorted(set(table.label)), unlabelled=table.text)
        P = model.fit(table.text[:200], table.label[:200]).predict_proba(table.text[200:])
        Y = (table.label.to_numpy(object)[200:, None] == model.classes_).astype(float)
        is_common = Y.mean(0) > 0.05
        rng = np.random.default_rng(0)
        for n in (60, 150):
            for _ in range(2000):
                checks, rest = np.split(rng.permutation(len(Y)), [n])
                truth = Y[rest].mean(0)
                for method, (low, high) in intervals(Y[checks], P[checks], P[rest]).items():
                    holds = (low <= truth) & (truth <= high)
                    for at in np.flatnonzero(is_common):
                        results.append((name, n, method, at, holds[at], high[at] - low[at]))
    table = pd.DataFrame(results, columns=["data", "checks", "method", "class", "holds", "width"])
    by_class = table.groupby(["data", "checks", "method", "class"], sort=False).mean()
    return 100 * by_class.groupby(level=[0, 1, 2], sort=False).agg(
        {"holds": "min", "width": "mean"}
    )


def intervals(Y: np.ndarray, P: np.ndarray, rest: np.ndarray) -> dict[str, Any]:
    weights = SampleWeights(np.full(len(Y), 1 / len(Y)))
    found = {
        "ours": mean_interval(rest, Y - P, weights, len(rest), are_shares=True)[1:],
        "check rows alone": mean_interval(0 * rest, Y, weights, len(rest), are_shares=True)[1:],
    }
    if importlib.util.find_spec("ppi_py"):
        from ppi_py import ppi_mean_ci

        found["ppi_py"] = ppi_mean_ci(Y, P, rest, alpha=0.05)
    return found


def with_a_catch_all(folder: Path) -> dict[str, pd.DataFrame]:
    tables = {name: read(folder, name, 1500) for name in ("agnews", "trec", "sst5", "banking77")}
    banking = tables.pop("banking77")
    is_named = banking.label.isin(banking.label.value_counts().index[:20])
    tables["20 intents and other"] = banking.assign(label=banking.label.where(is_named, "other"))
    return tables


def thresholds(folder: Path, seeds: range) -> pd.DataFrame:
    """One model of 400 random labels, and 1,000 samples of check rows like its 1,100 other rows."""
    results = []
    for name, table in with_a_catch_all(folder).items():
        model = FewShotCommittee(classes=sorted(set(table.label)), unlabelled=table.text)
        P = model.fit(table.text[:400], table.label[:400]).predict_proba(table.text[400:])
        confidences = P.max(1)
        is_wrong = model.classes_[P.argmax(1)] != table.label[400:].to_numpy(object)
        rng = np.random.default_rng(0)
        for n in (150, 500):
            for checks in rng.integers(len(P), size=(1000, n)):
                lowest = lowest_safe_confidence(confidences[checks], is_wrong[checks], TARGET)
                accepted = is_wrong[confidences >= lowest]
                fails = accepted.sum() > (1 - TARGET) * len(accepted)
                results.append((name, n, len(accepted) / len(P), fails))
    table = pd.DataFrame(results, columns=["data", "checks", "accepted", "promise fails"])
    return 100 * table.groupby(["data", "checks"], sort=False).mean()


def campaigns(folder: Path, seeds: range) -> pd.DataFrame:
    """Whole campaigns of 1,000 rows: 100 picks, then check rows. 500 other rows are predicted."""
    results = []
    for name, whole in with_a_catch_all(folder).items():
        for seed in seeds:
            shuffled = whole.sample(frac=1, random_state=seed).reset_index(drop=True)
            table, new = shuffled[:1000], shuffled[1000:]
            truth = table.label.value_counts(normalize=True)
            with tempfile.TemporaryDirectory() as scratch:
                campaign = start(scratch, table, seed, batch_size=50, check_share=0)
                for _ in range(2):
                    label_a_batch(campaign, table)
                for n_checks, n_more in ((60, 60), (150, 90)):
                    label_a_batch(campaign, table, checks=n_more)
                    shares = (
                        campaign.shares().set_index("class").join(truth[truth > 0.05], how="inner")
                    )
                    holds = shares.proportion.between(shares.low, shares.high).mean()
                    width = (shares.high - shares.low).mean()
                    results.append(
                        {"data": name, "checks": n_checks, "hold": holds, "width": width}
                    )
                accepted = campaign.predict(new, min_accuracy=TARGET).query("is_accepted")
                right = (accepted.prediction == accepted.label).mean()
                results[-1] |= {
                    "accepted": len(accepted) / len(new),
                    "fails": float(right < TARGET),
                }
    table = pd.DataFrame(results)
    return 100 * table.groupby(["data", "checks"], sort=False).mean()


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (finish, large, validity, resampled, thresholds, campaigns)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(parts[arguments.part](arguments.data, range(arguments.seeds)).round(1).to_string())
