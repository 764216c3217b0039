"""FewShotCommittee on labels and pools that are no fair sample, and on Banking77's fixed splits.

    python benchmarks/uneven_labels.py DATA labels | vague | pools | words | shots | picks

DATA holds NAME/train.csv.gz and NAME/test.csv.gz, and banking77/shots5.csv.gz and shots10.csv.gz.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from modal_bemps import (
    ActiveLearner,
    FewShotCommittee,
    TextEncoder,
    bemps_coremse,
    herding_sampling,
)
from modal_bemps.labels.metrics import measure

POOL, TEST, SEEDS = 2500, 800, range(3)


def read(folder: Path, name: str, part: str) -> pd.DataFrame:
    return pd.read_csv(folder / name / f"{part}.csv.gz", keep_default_na=False)


def committee_for(pool: pd.DataFrame, classes: pd.Series) -> FewShotCommittee:
    return FewShotCommittee(classes=classes.unique(), unlabelled=pool.text)


def judged(model: FewShotCommittee, rows: pd.DataFrame) -> dict[str, float]:
    P = model.predict_proba(rows.text)
    y = np.searchsorted(model.classes_, rows.label)
    is_right, is_sure = P.argmax(1) == y, P.max(1) >= 0.95
    return {
        "accuracy": is_right.mean(),
        "confidence": P.max(1).mean(),
        "right when sure": is_right[is_sure].mean() if is_sure.any() else np.nan,
        "calibration error": measure(P, y)["calibration_error"],
    }


def taught(learner: ActiveLearner, pool: pd.DataFrame) -> pd.DataFrame:
    """Label a batch of 50, and return the rows that are left."""
    picks, batch = learner.query(pool.text, n_instances=50)
    learner.teach(batch, pool.label.iloc[picks])
    return pool.drop(pool.index[picks])


def labels(folder: Path) -> pd.DataFrame:
    results = []
    for name in ("agnews", "banking77", "trec"):
        train, test = read(folder, name, "train"), read(folder, name, "test")[:TEST]
        pool = train[:POOL]
        for seed in SEEDS:
            rows = pool.sample(frac=1, random_state=seed)
            common = rows[rows.groupby("label").label.transform("size") >= 45].label.unique()
            first, second = (rows[rows.label == label] for label in common[:2])
            given = {
                "none": rows[:0],
                "5 of one class": first[:5],
                "20 of one class": first[:20],
                "10 each of two": pd.concat([first[:10], second[:10]]),
                "20 random": rows[:20],
                "100 random": rows[:100],
                "and 50 of one class": pd.concat([rows[:100], first[-50:]]),
            }
            model = committee_for(pool, train.label).set_params(random_state=seed)
            for how, known in given.items():
                accuracy = model.fit(known.text, known.label).score(test.text, test.label)
                results.append((name, how, accuracy))
            taught(learner := ActiveLearner(model.fit([], [])), pool)
            results.append((name, "50 by CoreMSE", learner.score(test.text, test.label)))
    table = pd.DataFrame(results, columns=["set", "labels", "accuracy"])
    return table.pivot_table("accuracy", "labels", "set", sort=False)


def vague(folder: Path) -> pd.DataFrame:
    """Names that mislead, or none, on rows of the training file that are not in the pool."""
    news, papers = read(folder, "agnews", "train"), read(folder, "pubmed", "train")

    def two(rows: pd.DataFrame, one: str, *names: str) -> pd.DataFrame:
        return rows.assign(label=np.where(rows.label == one, *names))

    tasks = {
        "relevant, irrelevant": two(news, "Business", "relevant", "irrelevant"),
        "Sports, Not sports": two(news, "Sports", "Sports", "Not sports"),
        "objective, rest": two(papers, "objective", "objective", "rest"),
        "AG News, numbered": news.assign(label=news.label.factorize()[0]),
    }
    results = []
    for name, task in tasks.items():
        pool, others = task[:POOL], task[POOL : POOL + TEST]
        model = committee_for(pool, pool.label)
        for seed in range(10):
            rows = pool.sample(frac=1, random_state=seed)
            searched = rows[rows.label == rows.label.unique()[seed % 2]][-30:]
            given = {f"{n} random": rows[:n] for n in (0, 10, 20)}
            given["and 30 of one class"] = pd.concat([rows[:20], searched])
            for how, known in given.items():
                accuracy = model.fit(known.text, known.label).score(others.text, others.label)
                results.append((name, how, accuracy))
    table = pd.DataFrame(results, columns=["classes", "labels", "accuracy"])
    return table.pivot_table("accuracy", "classes", "labels", sort=False)


def pools(folder: Path) -> pd.DataFrame:
    news, results = read(folder, "agnews", "train"), {}
    short = news.iloc[news.text.str.len().argsort(kind="stable")[:POOL]].sort_index()
    for common in sorted(news.label.unique()):
        rows = pd.concat([short[short.label == common][:176], short[short.label != common][:24]])
        model = committee_for(rows, news.label)
        results[f"88% {common}"] = judged(model, rows)
        results[f"88% {common}, no pool"] = judged(model.set_params(unlabelled=None), rows)

    train, test = (read(folder, "banking77", part) for part in ("train", "test"))
    by_size = train.label.value_counts().index
    for n_named in (20, 40, 74):
        pool, rows = (
            each.assign(label=each.label.where(each.label.isin(by_size[:n_named]), "other"))
            for each in (train[:POOL], test[:TEST])
        )
        model, name = committee_for(pool, pool.label), f"{n_named} names and other"
        results[name] = judged(model, rows)
        results[f"{name}, as a name"] = judged(model.set_params(other_class=None), rows)
        runs = []
        for seed in SEEDS:
            model = committee_for(left := pool[:700], pool.label).set_params(random_state=seed)
            learner = ActiveLearner(model)
            for _ in range(4):
                left = taught(learner, left)
            runs.append(judged(model, rows))
        results[f"{name}, 200 labels"] = pd.DataFrame(runs).mean().to_dict()
    return pd.DataFrame(results).T


def words(folder: Path) -> pd.DataFrame:
    results = {}
    for name, size in [("agnews", 2500), ("agnews", 3000), ("banking77", 10_000)]:
        train, test = read(folder, name, "train")[:size], read(folder, name, "test")[:TEST]
        baseline = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(C=10))
        ours = judged(FewShotCommittee(["words"]).fit(train.text, train.label), test)
        theirs = baseline.fit(train.text, train.label).score(test.text, test.label)
        results[f"{name}, {len(train)} labels"] = ours | {"logistic regression": theirs}
    return pd.DataFrame(results).T


def shots(folder: Path) -> pd.DataFrame:
    train, test = (read(folder, "banking77", part) for part in ("train", "test"))
    e5 = TextEncoder("intfloat/e5-small-v2", layers=(7, 10))
    choices = {"default": "auto", "MPNet": ["sentence-transformers/all-mpnet-base-v2", e5, "words"]}
    results = {}
    for name, encoders in choices.items():
        model = committee_for(train[:3000], train.label).set_params(encoders=encoders)
        for split in ("shots5", "shots10"):
            known = read(folder, "banking77", split)
            results[name, split] = judged(model.fit(known.text, known.label), test)
    return pd.DataFrame(results).T


def picks(folder: Path) -> pd.DataFrame:
    """Judge each round on the pool's open rows, and on other rows. Each seed has its own pool."""
    results = []
    for name in ("agnews", "banking77", "pubmed", "sst5", "trec"):
        train = read(folder, name, "train")
        for seed in range(5):
            rows = train[:4500].sample(frac=1, random_state=seed)
            pool, others = rows[:POOL], rows[POOL:]
            for strategy in (bemps_coremse, herding_sampling):
                model = committee_for(pool, train.label).set_params(random_state=seed)
                learner = ActiveLearner(model, strategy, pool.text[:26], pool.label[:26])
                left = pool[26:]
                for n_labels in range(76, 527, 50):
                    left = taught(learner, left)
                    result = {"set": name, "strategy": strategy.__name__, "seed": seed}
                    result["accuracy"] = model.score(others.text, others.label)
                    if n_labels in (76, 226, 526):
                        result[f"error at {n_labels}"] = judged(model, left)["calibration error"]
                    results.append(result)
    by_seed = pd.DataFrame(results).groupby(["strategy", "set", "seed"]).mean()
    return by_seed.groupby(["strategy", "set"]).mean()


if __name__ == "__main__":
    tables = {table.__name__: table for table in (labels, vague, pools, words, shots, picks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("table", choices=tables)
    args = parser.parse_args()
    print((100 * tables[args.table](args.data)).round(1).to_string())
