"""What FewShotCommittee gets from each view, and from the classes' names, on random labels.

    python benchmarks/views.py DATA views | languages | names

DATA holds NAME/train.csv.gz and NAME/test.csv.gz. These compare defaults, so they are judged on the
pool's last rows and not on the test rows, except where the classes have no label at all.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from modal_bemps import FewShotCommittee, TextEncoder
from modal_bemps.experiments import Dataset, load_dataset

SETS = ("agnews", "banking77", "pubmed", "sst5", "trec")
MINILM, E5 = TextEncoder(), TextEncoder("intfloat/e5-small-v2", prompt="query: ", layers=(7, 10))
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
VIEWS = {
    "words": ["words"],
    "MiniLM and words": [MINILM, "words"],
    "e5 and words": [E5, "words"],
    "auto": "auto",
}
LANGUAGES = {
    "auto": "auto",
    "characters": ["characters"],
    "multilingual MiniLM and words": [MULTILINGUAL, "words"],
    "multilingual MiniLM and characters": [MULTILINGUAL, "characters"],
}


def accuracy(X: list[str], y: Any, n_labels: int, n_seeds: int, **options: Any) -> float:
    X, y, n_pool = np.array(X, dtype=object), np.asarray(y), len(y) * 2 // 3
    committee, scores = FewShotCommittee(unlabelled=X[:n_pool], **options), []
    for seed in range(n_seeds):
        rows = np.random.default_rng(seed).permutation(n_pool)[:n_labels]
        scores.append(committee.fit(X[rows], y[rows]).score(X[n_pool:], y[n_pool:]))
    return 100 * np.mean(scores)


def by_views(data: Dataset, choices: dict[str, Any]) -> dict[str, float]:
    X, y, classes = data.X_pool, data.y_pool, sorted(set(data.y_pool))
    return {
        name: accuracy(X, y, 226, 3, encoders=encoders, classes=classes)
        for name, encoders in choices.items()
    }


def by_names(data: Dataset) -> dict[str, float]:
    X, y, classes = data.X_pool, np.array(data.y_pool), sorted(set(data.y_pool))
    named = {
        "no names": None,
        "true names": classes,
        "names of other classes": dict(zip(classes, np.roll(classes, 1).tolist(), strict=True)),
        "meaningless names": {name: f"type Q{at}" for at, name in enumerate(classes)},
    }
    result = {name: accuracy(X, y, 76, 10, classes=given) for name, given in named.items()}
    is_rare = y == pd.Series(y).mode()[0]
    rare = np.random.default_rng(0).permutation(np.flatnonzero(is_rare))[: (~is_rare).sum() // 49]
    kept = np.sort(np.concatenate([rare, np.flatnonzero(~is_rare)]))
    skewed = [X[at] for at in kept], y[kept]
    result["a class at 2%, no names"] = accuracy(*skewed, 76, 10)
    result["a class at 2%, true names"] = accuracy(*skewed, 76, 10, classes=classes)
    untaught = FewShotCommittee(classes=classes, unlabelled=X)
    return result | {"no labels, on the test rows": 100 * untaught.score(data.X_test, data.y_test)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["views", "languages", "names"])
    args, results = parser.parse_args(), {}
    for name in ["nusax"] if args.part == "languages" else SETS:
        data = load_dataset(name, data_dir=args.data, pool_size=2500, test_size=800)
        choices = LANGUAGES if args.part == "languages" else VIEWS
        results[name] = by_names(data) if args.part == "names" else by_views(data, choices)
    table = pd.DataFrame(results)
    print(table.assign(mean=table.mean(axis=1)).round(1).to_string())
