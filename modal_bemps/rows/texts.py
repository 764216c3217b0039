"""Rows of text: sentences as lists of words, where their words lie, and the texts' language."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from modal_bemps.rows.containers import Positions, Rows, as_rows, is_tensor

_N_SAMPLED = 100
_N_CHARACTERS = 300
_MIN_CONFIDENCE = 0.25
_FOREIGN_SHARE = 0.25
_PLAINLY_ENGLISH = re.compile(r"\b(the|and|you|my|what|how|this|that|with|it)\b", re.IGNORECASE)


def check_sentences(X: Rows, name: str = "X") -> list[list[str]]:
    """Return each row as a new list of its words."""
    sentences = as_lists(X, name, "words")
    for position, words in enumerate(sentences):
        for at, word in enumerate(words):
            if not isinstance(word, str):
                raise ValueError(
                    f"{name} must be lists of words, but word {at} of the sentence at position "
                    f"{position} is {word!r:.60} ({type(word).__name__}), not a string. pandas "
                    "reads words such as 'null' as NaN unless keep_default_na=False."
                )
    return sentences


def as_lists(rows: Any, name: str, items: str) -> list[list[Any]]:
    """Return a new list for each sentence. ``items`` is what errors call their entries."""
    rows = as_rows(rows, name)
    if isinstance(rows, pd.DataFrame) and rows.shape[1] == 1:
        rows = rows.iloc[:, 0]
    if isinstance(rows, pd.DataFrame) or sparse.issparse(rows):
        raise ValueError(
            f"{name} must be lists of {items}, one per sentence, but is a table of shape "
            f"{rows.shape}. Pass the column of lists alone."
        )
    lists = []
    for position, row in enumerate(rows):
        if isinstance(row, list | tuple):
            lists.append(list(row))
        elif (isinstance(row, np.ndarray | pd.Series) or is_tensor(row)) and row.ndim == 1:
            lists.append(row.tolist())
        else:
            raise ValueError(
                f"{name} must be lists of {items}, one per sentence, but position {position} holds "
                f"{row!r:.60} ({type(row).__name__}). Split each sentence into its {items}, and "
                "put even a single sentence in a list."
            )
    return lists


class Spans:
    """Where each row's items lie, when all rows' items are laid end to end."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.sizes = np.fromiter(sizes, dtype=np.intp)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.total = int(self.sizes.sum())

    def items(self, rows: ArrayLike) -> Positions:
        """Return the positions of these rows' items, row after row.

        >>> Spans([2, 0, 3]).items([2, 1, 0]).tolist()
        [2, 3, 4, 0, 1]
        """
        rows = np.asarray(rows, dtype=np.intp)
        sizes = self.sizes[rows]
        shifts = self.starts[rows] - (np.cumsum(sizes) - sizes)
        return np.arange(sizes.sum()) + np.repeat(shifts, sizes)

    def split(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Return each row's part of ``values``, which has one entry per item."""
        return np.split(values, self.starts[1:])

    def owners(self) -> Positions:
        """Return each item's row."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)


def are_not_english(texts: Sequence[str]) -> bool:
    """Tell whether a quarter or more of the texts are in other languages."""
    step = max(1, len(texts) // _N_SAMPLED)
    sample = [text[:_N_CHARACTERS] for text in texts[::step]]
    enough = max(1, _FOREIGN_SHARE * len(sample))
    # Loading the identifier takes half a second, which English texts can do without.
    unclear = [text for text in sample if not _PLAINLY_ENGLISH.search(text)]
    if len(unclear) < enough:
        return False
    n_foreign = 0
    for text in unclear:
        language, confidence = _identifier().classify(text)
        if language != "en" and confidence > _MIN_CONFIDENCE:
            n_foreign += 1
    return n_foreign >= enough


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    try:
        return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    except OSError as error:  # It is unpacked into a temporary file.
        raise OSError(
            f"Cannot tell the texts' language: {error}. Make room in the temporary folder, or name "
            "the model."
        ) from error
