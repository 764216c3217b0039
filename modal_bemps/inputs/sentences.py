"""Sentences, which are lists of words."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from modal_bemps.inputs.rows import Rows, as_rows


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
        elif isinstance(row, np.ndarray | pd.Series | torch.Tensor) and row.ndim == 1:
            lists.append(row.tolist())
        else:
            raise ValueError(
                f"{name} must be lists of {items}, one per sentence, but position {position} holds "
                f"{row!r:.60} ({type(row).__name__}). Split each sentence into its {items}, and "
                "put even a single sentence in a list."
            )
    return lists
