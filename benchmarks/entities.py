"""FewShotTagger's entity F1 against the words labelled, and the time of its rounds.

    python benchmarks/entities.py curves DATA runs/entities.jsonl --sets wikigold music
    python benchmarks/entities.py round DATA

DATA holds wikigold/wikigold.conll, music/train.conll and music/test.conll. A run starts from 500
random words, and gets whole sentences in the order of their picks until it has 500 more. Finished
runs are kept in the file, so a second call goes on where the first stopped.
"""

import argparse
import json
from itertools import chain, product
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_machine, report, timed
from scipy import stats
from sklearn.base import clone

from modal_bemps import FewShotTagger, TokenCommittee, bemps_coremse, entity_f1, read_conll
from modal_bemps.labels.tags import entity_types
from modal_bemps.strategies.table import strategy_named

STEP = 500
CHECKPOINTS = range(1000, 4001, STEP)

Tagged = list[tuple[list[str], list[str]]]


def pool_and_test(data: Path, name: str) -> tuple[Tagged, Tagged]:
    """WikiGold holds out a quarter of its documents, as examples/entities.py does."""
    if name == "music":
        files = (read_conll(data / "music" / f"{part}.conll") for part in ("train", "test"))
        pool, test = (list(chain.from_iterable(documents)) for documents in files)
        return pool, test
    documents = read_conll(data / "wikigold" / "wikigold.conll")
    held = np.random.default_rng(0).permutation(len(documents)) < len(documents) / 4
    sides = ([documents[at] for at in np.flatnonzero(side)] for side in (~held, held))
    pool, test = (list(chain.from_iterable(side)) for side in sides)
    if name == "lower-case":
        return lower_case(pool), lower_case(test)
    return pool, test


def lower_case(sentences: Tagged) -> Tagged:
    return [([word.lower() for word in words], tags) for words, tags in sentences]


def first_words(sentences: Tagged, n_words: int) -> Tagged:
    """Return the first sentences, as many as come nearest to so many words."""
    totals = np.cumsum([0, *(len(words) for words, _ in sentences)])
    return sentences[: np.abs(totals - n_words).argmin()]


def curve(pool: Tagged, test: Tagged, strategy: str, seed: int) -> list[float]:
    X, y = zip(*pool, strict=True)
    X_test, y_test = zip(*test, strict=True)
    tagger = FewShotTagger(classes=entity_types(chain(*y)), unlabelled=X, random_state=seed)
    shuffled = [pool[at] for at in np.random.default_rng(seed).permutation(len(pool))]
    labelled = first_words(shuffled, STEP)
    left = shuffled[len(labelled) :]
    tagger.fit(*zip(*labelled, strict=True))
    scores = []
    for n_words in CHECKPOINTS:
        picks = strategy_named(strategy)(tagger, [words for words, _ in left], 80)
        n_missing = n_words - sum(len(words) for words, _ in labelled)
        batch = first_words([left[at] for at in picks], n_missing)
        labelled += batch
        left = [left[at] for at in np.delete(np.arange(len(left)), picks[: len(batch)])]
        tagger.fit(*zip(*labelled, strict=True))
        scores.append(100 * entity_f1(y_test, tagger.predict(X_test)))
    return scores


def curves(arguments: argparse.Namespace) -> None:
    file = arguments.results
    file.touch()
    runs = [json.loads(line) for line in file.read_text().splitlines()]
    for name, seed, strategy in product(arguments.sets, arguments.seeds, arguments.strategies):
        if [name, seed, strategy] not in [run[:3] for run in runs]:
            runs.append(
                [name, seed, strategy, *curve(*pool_and_test(arguments.data, name), strategy, seed)]
            )
            with file.open("a") as stream:
                print(json.dumps(runs[-1]), file=stream)

    table = pd.DataFrame(runs, columns=["set", "seed", "strategy", *CHECKPOINTS])
    table = table.set_index(["set", "seed", "strategy"])
    table["mean"] = table.mean(axis=1)
    by_strategy = table.groupby(["set", "strategy"])
    summary = by_strategy[[CHECKPOINTS[0], CHECKPOINTS[-1], "mean"]].mean()
    gains = (table["mean"] - table["mean"].xs("random", level="strategy")).groupby(
        ["set", "strategy"]
    )
    summary["gain"] = gains.mean()
    summary["±"] = gains.sem() * stats.t.ppf(0.975, gains.count() - 1)
    summary["seeds"] = by_strategy.size()
    print(summary.round(1))


def one_round(arguments: argparse.Namespace) -> None:
    """Fit on 5,000 words, and pick 25 sentences from 30,000 words that are encoded already."""
    sentences = list(chain(*pool_and_test(arguments.data, "wikigold")))
    labelled = first_words(sentences, 5000)
    X, y = zip(*labelled, strict=True)
    pool = [words for words, _ in first_words(sentences[len(labelled) :], 30_000)]
    models = {
        "TokenCommittee, one layer": TokenCommittee(trainable_layers=1, random_state=0),
        "FewShotTagger": FewShotTagger(unlabelled=pool),
    }
    print_machine()
    seconds = []
    for name, model in models.items():
        warm_up = {"n_members": 1} | (
            {"max_epochs": 1} if "max_epochs" in model.get_params() else {}
        )
        clone(model).set_params(**warm_up).fit(X, y).predict(pool)
        seconds.append(timed(lambda model=model: bemps_coremse(model.fit(X, y), pool, 25)))
        report(name, f"{seconds[-1]:.1f} s: {seconds[-1] / seconds[0]:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["curves", "round"])
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path, nargs="?", default=Path("entities.jsonl"))
    parser.add_argument(
        "--sets", nargs="+", default=["wikigold"], choices=["wikigold", "lower-case", "music"]
    )
    parser.add_argument("--strategies", nargs="+", default=["random", "margin", "coremse"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    parsed = parser.parse_args()
    {"curves": curves, "round": one_round}[parsed.table](parsed)
