"""Ranking rows by how likely they are to have one rare class.

On long texts such as abstracts, a linear model of words finds them sooner than an encoder does.
"""

import re
from dataclasses import replace
from functools import lru_cache
from statistics import median
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC

from modal_bemps.campaign.engines import ModelInputs
from modal_bemps.labels.kinds import (
    LabelParser,
)
from modal_bemps.rows.containers import Positions

LONG_TEXT_WORDS = 60

_PRESUMED_NEGATIVES = 100
"""Random open rows count as misses, since those that were read all look like hits."""
_C, _WEIGHT_RATIO = 0.11, 9.8
"""As in ASReview: the regularisation, and the class's total weight over the other rows'."""
_ENDING = re.compile(r"(?<=\w{6})\w+")


def likeliest(inputs: ModelInputs, rows: list[str], size: int, device: str) -> Positions:
    """Return the positions of the ``size`` likeliest rows, best first."""
    settings = inputs.settings
    if (
        settings.image_folder is None
        and median(len(row.split()) for row in rows) >= LONG_TEXT_WORDS
    ):
        return np.argsort(-_word_scores(inputs, rows), kind="stable")[:size]
    from modal_bemps.strategies.baselines import relevance_sampling

    model = replace(inputs, settings=replace(settings, fine_tune=False)).fit(device)
    return np.asarray(relevance_sampling(model, rows, size, target=settings.find))


def _word_scores(inputs: ModelInputs, rows: list[str]) -> np.ndarray:
    name, finder = (
        inputs.settings.find or "",
        LabelParser(inputs.settings.label_kind, list(inputs.classes)),
    )
    vectorizer, features, places = _features(frozenset([*inputs.rows, *rows]))
    X = features[[places[row] for row in rows]]
    is_hit = [name in finder.classes_in(label) for label in inputs.labels]
    if not any(is_hit):
        return X @ vectorizer.transform([inputs.classes[name] or name]).toarray()[0]
    rng = np.random.default_rng([inputs.settings.random_state, len(is_hit)])
    presumed = [rows[at] for at in rng.permutation(len(rows))[:_PRESUMED_NEGATIVES]]
    y = np.array(is_hit + [False] * len(presumed))
    weights = np.where(y, _WEIGHT_RATIO * (~y).sum() / y.sum(), 1)
    known = features[[places[row] for row in (*inputs.rows, *presumed)]]
    model = LinearSVC(C=_C, random_state=0).fit(known, y, weights / weights.mean())
    return model.decision_function(X)


@lru_cache(maxsize=1)
def _features(texts: frozenset[str]) -> tuple[TfidfVectorizer, Any, dict[str, int]]:
    """Words are cut to six letters, which joins most forms of a word in many languages."""
    vectorizer = TfidfVectorizer(
        preprocessor=lambda text: _ENDING.sub("", text.lower()),
        ngram_range=(1, 2),
        sublinear_tf=True,
        max_df=0.95 if len(texts) > _PRESUMED_NEGATIVES else 1.0,
    )
    ordered = sorted(texts)
    return (
        vectorizer,
        vectorizer.fit_transform(ordered),
        {text: at for at, text in enumerate(ordered)},
    )
