"""The commands init, add and export on ten times the rows.

    python benchmarks/campaign.py

Each command is a new process, as when a person types it. The ids are shuffled and have leading
zeros, and the sheet labels every row, in another order. The run on 100 rows shows the start-up.
"""

import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = (100, 100_000, 1_000_000)
CLASSES = ("billing", "account", "delivery")
COMMAND = (sys.executable, "-c", "from modal_bemps.cli.main import main; raise SystemExit(main())")


def write_files(folder: Path, n_rows: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(5000)]
    phrases = [" ".join(rng.choices(words, k=8)) for _ in range(5000)]

    def row(number: int) -> list[str]:
        return [f"{number:08}", f"{phrases[number % 5000]}, {phrases[number // 5000]}"]

    for name, header, values in [("pool", "source", ("mail", "chat")), ("sheet", "label", CLASSES)]:
        with (folder / f"{name}.csv").open("w", newline="") as stream:
            writer = csv.writer(stream)
            writer.writerow(["id", "text", header])
            numbers = rng.sample(range(n_rows), n_rows)
            writer.writerows([*row(number), rng.choice(values)] for number in numbers)


def seconds_and_gb(folder: Path, *arguments: str) -> tuple[float, float]:
    start = time.perf_counter()
    with subprocess.Popen([*COMMAND, *arguments], cwd=folder, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{arguments[0]} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def measure(n_rows: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(folder, n_rows)
        return {
            "init": seconds_and_gb(folder, "init", "c", "pool.csv", "--classes", ",".join(CLASSES)),
            "add": seconds_and_gb(folder, "add", "c", "sheet.csv"),
            "export": seconds_and_gb(folder, "export", "c", "--output", "out.csv"),
        }


if __name__ == "__main__":
    results = [measure(n_rows) for n_rows in SIZES]
    for command in results[0]:
        (start, _), (small, _), (large, gb) = (result[command] for result in results)
        print(
            f"{command:<7} {SIZES[0]} rows {start:.2f} s, {SIZES[1]:,} rows {small:.2f} s, "
            f"{SIZES[2]:,} rows {large:.2f} s and {gb:.1f} GB: {large / small:.1f} times, or "
            f"{(large - start) / (small - start):.1f} without start-up"
        )
