"""Counts of word or character n-grams. They are hashed, so there is no vocabulary to store."""

import re
import zlib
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
    columns = [_hashes(text[:MAX_CHARACTERS], unit) for text in texts]
    ends = np.cumsum([0, *map(len, columns)])
    ones = np.ones(ends[-1], dtype=np.float32)
    counts = sparse.csr_matrix((ones, np.concatenate(columns), ends), (len(texts), WIDTH))
    counts.sum_duplicates()
    counts.data = 1 + np.log(counts.data)
    return counts


@lru_cache(maxsize=1 << 15)
def _hashes(text: str, unit: str) -> NDArray[np.int32]:
    """Saved committees depend on these hashes, so they must not change."""
    tokens = _TOKEN.findall(text.lower())
    if unit == "words":  # The first word is paired with the start, since it says much of a text.
        ngrams = [*tokens, *map(" ".join, pairwise(["", *tokens]))]
    else:
        line = f" {' '.join(tokens)} "
        ngrams = [line[at : at + n] for n in (2, 3, 4) for at in range(len(line) - n + 1)]
    hashes = [zlib.crc32(ngram.encode(errors="replace")) % WIDTH for ngram in ngrams]
    return np.array(hashes, dtype=np.int32)
