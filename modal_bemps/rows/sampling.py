"""How many rows of a large pool are read, and which."""

import os
import zlib

import numpy as np
import pandas as pd

from modal_bemps.rows.containers import Positions, Rows
from modal_bemps.rows.images import image_keys
from modal_bemps.runtime.arguments import count_from_environment

_LABELS_PER_STEP = 40


def max_rows_to_encode(n_labels: int, *, on_gpu: bool = False) -> int:
    """Return so many rows at first, and as many more for every 40 labels.

    This depends on the labels and not on what is cached, so that a seed still fixes the batch.
    """
    first = count_from_environment("MODAL_BEMPS_FIRST_ROWS") or (30_000 if on_gpu else 1800)
    return first + first * n_labels // _LABELS_PER_STEP


def stable_sample(rows: list[Rows], size: int) -> Positions:
    """Return the positions of a sample of texts, sentences or images, in their order.

    Rows are ranked by a hash, so a larger sample, or one of the same pool less its labelled rows,
    holds the rows that are already encoded. Copies come last.
    """
    if len(rows) <= size:
        return np.arange(len(rows))
    if all(issubclass(kind, str | os.PathLike | list) for kind in set(map(type, rows))):
        keys = np.array([zlib.crc32(str(row).encode(errors="replace")) for row in rows])
    else:
        keys = image_keys(rows)
    return np.sort(np.lexsort([keys, pd.Index(keys).duplicated()])[:size])
