"""Which rows of a large pool are encoded first."""

import os
import zlib

import numpy as np
import pandas as pd

from modal_bemps.inputs.images import image_keys
from modal_bemps.inputs.rows import Positions, Rows


def first_rows(rows: list[Rows], size: int) -> Positions:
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
