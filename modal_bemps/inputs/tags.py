"""Sentences, which are lists of words, and their labels, which are lists of tags.

Checked tags are a 1-D array of lists, so they are taken and joined like any labels.
"""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from modal_bemps.inputs.labels import Labels, check_labels, encode, join_labels
from modal_bemps.inputs.rows import Rows, check_rows
from modal_bemps.inputs.spans import Spans


def check_sentences(X: Rows, name: str = "X") -> list[list[str]]:
    """Return each row as a new list of its words."""
    sentences = _lists(X, name, "words")
    for position, words in enumerate(sentences):
        for at, word in enumerate(words):
            if not isinstance(word, str):
                raise ValueError(
                    f"{name} must be lists of words, but word {at} of the sentence at position "
                    f"{position} is {word!r:.60} ({type(word).__name__}), not a string. pandas "
                    "reads words such as 'null' as NaN unless keep_default_na=False."
                )
    return sentences


def check_tags(y: Any, n_rows: int, name: str = "y") -> Labels:
    """Return a list of tags per sentence, all of one kind."""
    rows = _lists(y, name, "tags")
    if len(rows) != n_rows:
        raise ValueError(f"There are {n_rows} sentences, but {name} has {len(rows)} lists of tags.")
    tags = np.fromiter(rows, dtype=object, count=len(rows))
    try:
        flatten(tags)
    except ValueError:  # Say it again, with the sentence's position.
        first = next(row for row in rows if row)[:1]
        for position, row in filter(itemgetter(1), enumerate(rows)):
            try:
                join_labels(check_labels(first, name="it"), check_labels(row, name="it"))
            except ValueError as error:
                raise ValueError(
                    f"{name} has a bad tag in the sentence at position {position}: {error}"
                ) from None
        raise
    return tags


def check_known_tags(tags: Labels, classes: Any, name: str = "y") -> None:
    """Raise if a tag is not among the declared classes."""
    classes = np.unique(check_labels(classes, name="classes"))
    known = set(classes.tolist())
    for position, row in enumerate(tags):
        if not known.issuperset(row):
            encode(np.array(row), classes, f"{name}[{position}]")  # Raises.


def check_tag_counts(sentences: Sequence[Sequence[str]], tags: Labels, name: str = "y") -> None:
    """Raise unless every word has one tag."""
    for position, (words, row) in enumerate(zip(sentences, tags, strict=True)):
        if len(words) != len(row):
            raise ValueError(
                f"The sentence at position {position} has {len(words)} words, but {name} gives it "
                f"{len(row)} tags. Give one tag per word: {words!r:.200}"
            )


def are_tags(y: Labels) -> bool:
    """Tell checked tags from checked labels."""
    return len(y) > 0 and isinstance(y[0], list)


def flatten(y: Labels) -> Labels:
    """Return all tags end to end. Plain labels stay as they are."""
    return check_labels(list(chain.from_iterable(y))) if are_tags(y) else y


def join_targets(known: Labels, new: Labels) -> Labels:
    """Return ``known`` followed by ``new``, labels or tags, if they are of one kind."""
    join_labels(flatten(known), flatten(new))
    return np.concatenate([known, new])


def strata(y: Labels) -> Labels:
    """Return what to stratify rows by: a row's label, or a number for a sentence's rarest tag."""
    if not are_tags(y):
        return y
    classes, codes = np.unique(flatten(y), return_inverse=True)
    # Sentences with no word get the last column, and so a stratum of their own.
    holds = np.zeros((len(y), len(classes) + 1), dtype=bool)
    holds[Spans(map(len, y)).owners(), codes] = True
    holds[:, -1] = ~holds.any(1)
    return np.where(holds, holds.sum(0), np.inf).argmin(1)


def _lists(rows: Any, name: str, items: str) -> list[list[Any]]:
    rows = check_rows(rows, name)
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
