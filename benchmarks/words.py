"""The memory of a first query on a million words, which also encodes them.

    python benchmarks/words.py

The model has DistilBERT's width, so its features are as large. It has no layers, which only makes
encoding quick.
"""

import argparse
import os
import tempfile

from measure import in_new_process, print_machine, report, seconds_and_gb
from synthetic import sentences, write_model

from modal_bemps import TokenCommittee
from modal_bemps.strategies.table import STRATEGIES, strategy_named

BUDGET_GB, N_TAGS, MEAN_WORDS = 0.1, 9, 25


def first_query(strategy: str, folder: str, n_words: int, in_one: bool) -> float:
    pool = [text.split() for text in sentences(n_words // MEAN_WORDS, MEAN_WORDS)]
    tags = [[int(word[1:]) % N_TAGS for word in words] for words in pool[:50]]
    if in_one:
        pool[100:] = [[word for words in pool[100:] for word in words]]
    with tempfile.TemporaryDirectory() as cache:
        committee = TokenCommittee(folder, trainable_layers=0, cache_dir=cache, random_state=0)
        committee.fit(pool[:50], tags)
        return seconds_and_gb(lambda: strategy_named(strategy)(committee, pool, 50))[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=STRATEGIES, default="cover")
    strategy = parser.parse_args().strategy
    os.environ["MODAL_BEMPS_MEMORY_GB"] = str(BUDGET_GB)
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, n_layers=0)
        small = in_new_process(first_query, strategy, folder, 100_000, False)
        report("100,000 words", f"{small:.2f} GB with a budget of {BUDGET_GB} GB")
        for name, in_one in (
            ("1,000,000 words", False),
            ("The same, nearly all one sentence", True),
        ):
            gb = in_new_process(first_query, strategy, folder, 1_000_000, in_one)
            report(name, f"{gb:.2f} GB: {gb / small:.1f}x")
