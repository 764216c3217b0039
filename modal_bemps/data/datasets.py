"""Labelled data for experiments."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Dataset:
    """A pool to pick from and a test set, both labelled."""

    X_pool: Any
    y_pool: Any
    X_test: Any
    y_test: Any


def load_dataset(
    name: str,
    *,
    data_dir: str | os.PathLike[str],
    pool_size: int | None = None,
    test_size: int | None = None,
) -> Dataset:
    """Return the first rows of a data set's two files."""
    pool, test = (
        pd.read_csv(Path(data_dir, name, f"{split}.csv.gz"), dtype=str, keep_default_na=False)
        for split in ("train", "test")
    )
    test = test[:test_size]
    pool = pool[~pool.text.isin(test.text)][:pool_size]
    return Dataset(list(pool.text), list(pool.label), list(test.text), list(test.label))
