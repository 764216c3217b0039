"""Counts of word or character n-grams. They are hashed, so there is no vocabulary to store."""

import re
import zlib
from collections import Counter
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

UNITS = ("words", "characters")
WIDTH = 1 << 18
MAX_CHARACTERS = 50_000

_TOKEN = re.compile(r"\w+|[^\w\s]")


def ngram_counts(texts: list[str], unit: str) -> sparse.csr_matrix:
    """Return ``1 + log(count)`` for the n-grams in each text, [texts, WIDTH]."""
    columns, values = zip(*(_counts(text[:MAX_CHARACTERS], unit) for text in texts), strict=True)
    content = np.concatenate(values), np.concatenate(columns), np.cumsum([0, *map(len, columns)])
    return sparse.csr_matrix(content, (len(texts), WIDTH))


@lru_cache(maxsize=1 << 15)
def _counts(text: str, unit: str) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Saved committees depend on these hashes, so they must not change."""
    tokens = _TOKEN.findall(text.lower())
    if unit == "words":  # The first word is paired with the start, since it says much of a text.
        ngrams = [*tokens, *map(" ".join, pairwise(["", *tokens]))]
    else:
        line = f" {' '.join(tokens)} "
        ngrams = [line[at : at + n] for n in (2, 3, 4) for at in range(len(line) - n + 1)]
    counts = Counter(zlib.crc32(ngram.encode(errors="replace")) % WIDTH for ngram in ngrams)
    return np.array([*counts], np.int32), 1 + np.log(np.array([*counts.values()], np.float32))
