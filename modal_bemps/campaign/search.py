"""Finding rows by their words, by their similarity to one row, or by their use to a class."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from modal_bemps.campaign.checks import random_order
from modal_bemps.campaign.engines import encoder_for
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Row, Store
from modal_bemps.tables.cells import folded

MAX_COMPARED = 50_000
"""Similarity is measured on at most this many rows, since each has to be encoded."""

_MAX_PREDICTED = 5000
_ACCENTS = re.compile("[\u0300-\u036f]")
_PLAIN_QUOTES = str.maketrans("\u201c\u201d\u201e\u00ab\u00bb\u2018\u2019", '"""""\'\'')


def open_matches(store: Store, words: str | None) -> list[Row]:
    """Return the open rows that have the words, or with none a sample to compare by similarity."""
    if words is not None:
        return with_words(store.open_rows(), words)
    order = random_order(store.settings())
    return store.rows_at(order[~np.isin(order, list(store.answers()))][:MAX_COMPARED])


def with_words(rows: Iterable[Row], words: str) -> list[Row]:
    """Return the rows that have any of the words, best first: more and rarer words, shorter texts.

    A word also finds the longer ones that it starts. Quotes keep a phrase together. A row whose
    id is the whole search comes first.
    """
    if not isinstance(words, str):
        raise TypeError(f'words must be one string, such as "lawyer court", got {words!r:.60}.')
    terms = {a or b for a, b in re.findall(r'"([^"]+)"|([^\s"]+)', _plain(words))}
    if not terms:
        raise ValueError("There is no word to search for.")
    # Scripts that leave no space between words have no start of a word to find.
    patterns = {
        term: re.compile(r"(?<![0-9a-z])" * term.isascii() + re.escape(term)) for term in terms
    }
    by_id, found, counts, n_rows = [], [], dict.fromkeys(terms, 0), 0
    for row in rows:
        text, n_rows = _plain(row.text), n_rows + 1
        if row.id.casefold() == words.strip().casefold():
            by_id.append(row)
            continue
        if has := [term for term in terms if term in text and patterns[term].search(text)]:
            found.append((row, has))
            counts |= {term: counts[term] + 1 for term in has}

    def rank(match: tuple[Row, list[str]]) -> tuple[float, int]:
        row, has = match
        return -math.fsum(math.log(1 + n_rows / counts[term]) for term in has), len(row.text)

    return by_id + [row for row, _ in sorted(found, key=rank)]


def _plain(text: str) -> str:
    """Return the text without letter case, accents or curly quotes."""
    if text.isascii():
        return folded(text)
    return folded(_ACCENTS.sub("", unicodedata.normalize("NFD", text)).translate(_PLAIN_QUOTES))


def most_helpful(rows: list[Row], model: Any, name: str, settings: Settings) -> list[Row]:
    """Return the rows by how unsure the model is whether they have a class, most unsure first."""
    rows = [row for row in rows[:_MAX_PREDICTED] if settings.can_read(row.text)]
    if not rows or name not in (classes := model.classes_.tolist()):
        return []
    texts = [settings.model_input(row.text) for row in rows]
    chances = model.predict_proba(texts)[:, classes.index(name)]
    return [rows[at] for at in np.argsort(abs(chances - 0.5), kind="stable")]


def most_alike(rows: list[Row], example: Row, settings: Settings, device: str) -> list[Row]:
    """Return the rows by the cosine of their embeddings with the example's, best first."""
    rows = [row for row in rows[:MAX_COMPARED] if row != example and settings.can_read(row.text)]
    texts = [settings.model_input(row.text) for row in (example, *rows)]
    vectors = encoder_for(settings, device).transform(texts)
    cosines = vectors[1:] @ vectors[0] / np.linalg.norm(vectors[1:], axis=1).clip(min=1e-12)
    return [rows[at] for at in np.argsort(-cosines, kind="stable")]
