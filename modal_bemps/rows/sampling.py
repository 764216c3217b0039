"""How many rows of a large pool are read, and which, so that no round waits for all of them."""

import os
import zlib

import numpy as np
import pandas as pd

from modal_bemps.rows.containers import Positions, Rows, count, take
from modal_bemps.rows.images import image_keys
from modal_bemps.runtime.arguments import count_from_environment

_FIRST_ROWS_ON_CPU = 1800
_FIRST_ROWS_ON_GPU = 30_000
_LABELS_PER_STEP = 40


def max_rows_to_encode(n_labels: int, *, on_gpu: bool = False) -> int:
    """Return how many rows may go through an encoder: some at first, and more every 40 labels.

    This depends on the labels and not on what is cached, so that a seed still fixes the batch.
    """
    default = _FIRST_ROWS_ON_GPU if on_gpu else _FIRST_ROWS_ON_CPU
    first = count_from_environment("MODAL_BEMPS_FIRST_ROWS") or default
    return first + first * n_labels // _LABELS_PER_STEP


def stable_sample(rows: list[Rows], size: int) -> Positions:
    """Return the positions of the texts, sentences or images to encode, in their order.

    Rows are ranked by a hash, so a larger sample, or one of the same pool less its labelled rows,
    holds the rows that are already encoded. Copies come last.
    """
    if len(rows) <= size:
        return np.arange(len(rows))
    row_types = set(map(type, rows))
    if all(issubclass(row_type, str | os.PathLike | list) for row_type in row_types):
        keys = np.array([zlib.crc32(str(row).encode(errors="replace")) for row in rows])
    else:
        keys = image_keys(rows)
    is_copy = pd.Index(keys).duplicated()
    return np.sort(np.lexsort([keys, is_copy])[:size])


def random_sample(rows: Rows, size: int | None, rng: np.random.Generator) -> Rows:
    """Return at most ``size`` rows in their order, of rows that cost nothing to read again."""
    if size is None or size >= count(rows):
        return rows
    return take(rows, np.sort(rng.choice(count(rows), size, replace=False)))
