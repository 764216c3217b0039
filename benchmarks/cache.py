"""A query on ten times the pool, most of it beyond the feature cache's memory budget.

    python benchmarks/cache.py

The model has DistilBERT's width, so its features and its trainable layer cost what DistilBERT's
do. It has no layers below that one, which only makes filling the cache quick.
"""

import os
import tempfile

from measure import in_new_process, print_machine, report, seconds_and_gb
from synthetic import sentences, write_model

from modal_bemps import TextCommittee, bemps_coremse

SMALL, LARGE, BUDGET_GB = 12_000, 120_000, 1


def warm_query(folder: str, rows: int) -> tuple[float, float]:
    texts = sentences(LARGE)[:rows]
    options = {"trainable_layers": 1, "n_members": 2, "max_epochs": 1, "random_state": 0}
    committee = TextCommittee(folder, cache_dir=folder, **options).fit(texts[:20], [0, 1] * 10)

    def fill() -> None:
        for start in range(0, rows, 512):
            committee._mode.inputs(texts[start : start + 512])

    _, held = seconds_and_gb(fill)
    seconds, working = seconds_and_gb(lambda: bemps_coremse(committee, texts, 50))
    return seconds, held + working


if __name__ == "__main__":
    os.environ["MODAL_BEMPS_MEMORY_GB"] = str(BUDGET_GB)
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, n_layers=1)
        small, small_gb = in_new_process(warm_query, folder, SMALL)
        large, gb = in_new_process(warm_query, folder, LARGE)
    report(f"{SMALL:,} texts", f"{small:.1f} s, {small_gb:.2f} GB")
    result = f"{large:.1f} s: {large / small:.1f}x; {gb:.2f} GB with a budget of {BUDGET_GB} GB"
    report(f"{LARGE:,} texts", result)
