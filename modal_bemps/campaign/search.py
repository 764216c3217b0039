"""Finding rows by their words, by their similarity to one row, or by their use to a class."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from modal_bemps.campaign.checks import random_order
from modal_bemps.campaign.columns import model_rows
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Row, Store, open_store
from modal_bemps.tables.cells import folded

MAX_COMPARED = 50_000
"""Similarity is measured on at most this many rows, since each has to be encoded."""

_MAX_PREDICTED = 5000
_TERM = re.compile(r'"([^"]+)"|([^\s"]+)')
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
    terms = {phrase or word for phrase, word in _TERM.findall(_plain(words))}
    if not terms:
        raise ValueError("There is no word to search for.")
    patterns = {term: _word_start(term) for term in terms}
    by_id = []
    found = []
    counts: Counter[str] = Counter()
    n_rows = 0
    for row in rows:
        n_rows += 1
        if row.id.casefold() == words.strip().casefold():
            by_id.append(row)
            continue
        text = _plain(row.text)
        matched = [term for term in terms if term in text and patterns[term].search(text)]
        if matched:
            found.append((row, matched))
            counts.update(matched)

    def rank(match: tuple[Row, list[str]]) -> tuple[float, int]:
        row, matched = match
        rarity = math.fsum(math.log(1 + n_rows / counts[term]) for term in matched)
        return -rarity, len(row.text)

    return by_id + [row for row, _ in sorted(found, key=rank)]


def _word_start(term: str) -> re.Pattern[str]:
    """Match a term where a word starts, or anywhere in scripts that may have no spaces."""
    boundary = "(?<![0-9a-z])" if term.isascii() else ""
    return re.compile(boundary + re.escape(term))


def _plain(text: str) -> str:
    """Return the text without letter case, accents or curly quotes."""
    if text.isascii():
        return folded(text)
    return folded(_ACCENTS.sub("", unicodedata.normalize("NFD", text)).translate(_PLAIN_QUOTES))


def most_helpful(folder: Path, rows: list[Row], model: Any, name: str) -> list[Row]:
    """Return the rows by how unsure the model is whether they have a class, most unsure first."""
    with open_store(folder) as store:
        settings = store.settings()
        rows = [row for row in rows[:_MAX_PREDICTED] if settings.can_read(row.text)]
        inputs = model_rows(store, rows)
    classes = model.classes_.tolist()
    if not rows or name not in classes:
        return []
    chances = model.predict_proba(inputs)[:, classes.index(name)]
    return [rows[at] for at in np.argsort(abs(chances - 0.5), kind="stable")]


def most_alike(rows: list[Row], example: Row, settings: Settings, device: str) -> list[Row]:
    """Return the rows by the cosine of their embeddings with the example's, best first."""
    rows = [row for row in rows[:MAX_COMPARED] if row != example and settings.can_read(row.text)]
    texts = [settings.model_input(row.text) for row in (example, *rows)]
    vectors = settings.engine.new_encoder(device).transform(texts)
    cosines = vectors[1:] @ vectors[0] / np.linalg.norm(vectors[1:], axis=1).clip(min=1e-12)
    return [rows[at] for at in np.argsort(-cosines, kind="stable")]
