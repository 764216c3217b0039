"""FewShotCommittee's speed and memory, with features cached. It downloads no model.

The models have random weights, the real ones' widths and one layer, since only the first pass over
the pool depends on their depth. The baseline is the one-layer round of rounds.py.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from measure import in_new_process, median_seconds, print_machine, report, seconds_and_gb, timed
from rounds import Task, warm
from synthetic import sentences, write_model

from modal_bemps import FewShotCommittee, TextEncoder, bemps_coremse

POOL, LABELS = 20_000, 500


def one_layer_round(folder: Path) -> float:
    write_model(folder, n_layers=1)
    task = Task(str(folder), sentences(8530), np.arange(8530) % 5, str(folder))
    warm(task, 1)
    return timed(lambda: task.query(task.fit_all_epochs(trainable_layers=1)))


def rounds(folder: Path, baseline: float) -> None:
    write_model(folder, n_layers=1, dim=384, hidden_dim=32)
    texts = sentences(POOL + LABELS + 1, by_zipfs_law=True)  # Shared words cost time.
    views = [TextEncoder(folder, layers=layers, cache_dir=folder) for layers in ([], [1, 1])]
    for n_classes in (5, 77):
        time_round([*views, "words"], texts, n_classes, baseline)


def time_round(encoders: list[object], texts: list[str], n_classes: int, baseline: float) -> None:
    classes, (known, pool) = sentences(n_classes), (texts[POOL:], texts[:POOL])
    labels = np.resize(classes, len(known))
    committee = FewShotCommittee(encoders, classes=classes, unlabelled=pool)
    whole = median_seconds(lambda: bemps_coremse(committee.fit(known[1:], labels[1:]), pool, 50), 3)
    refit = median_seconds(lambda: committee.fit(known, labels), 3)
    report(f"A round, {n_classes} classes", f"{whole:.2f} s: 1/{baseline / whole:.0f}")
    report("    a refit with one more label", f"{refit:.2f} s: 1/{baseline / refit:.0f}")


def on_numbers(n_pool: int, n_labels: int, n_classes: int) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_pool + n_labels, 384), dtype=np.float32)
    y = np.arange(n_labels) % n_classes
    X[:n_labels] += rng.standard_normal((n_classes, 384))[y] / 4
    committee = FewShotCommittee(unlabelled=X[n_labels:])
    return seconds_and_gb(lambda: bemps_coremse(committee.fit(X[:n_labels], y), X[n_labels:], 50))


def sizes() -> None:
    for size in [(100_000, 500, 5), (1_000_000, 500, 5), (20_000, 20_000, 1000)]:
        seconds, gb = in_new_process(on_numbers, *size)
        report(
            "{:,} rows, {:,} labels, {:,} classes".format(*size), f"{seconds:.0f} s, {gb:.2f} GB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", action="store_true", help="large pools of 384 numbers a row")
    print_machine()
    if parser.parse_args().sizes:
        sizes()
        return
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        baseline = one_layer_round(Path(first))
        report("A one-layer round", f"{baseline:.1f} s")
        rounds(Path(second), baseline)


if __name__ == "__main__":
    main()
