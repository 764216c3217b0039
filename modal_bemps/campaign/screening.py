"""Ranking rows by how likely they are to have one rare class.

On long texts such as abstracts, a linear model of words finds them sooner than an encoder does.
"""

import re
from functools import lru_cache
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC

from modal_bemps.campaign.training import TrainingSet
from modal_bemps.rows.containers import Positions, Rows

LONG_TEXT_WORDS = 60

_N_PRESUMED_NEGATIVES = 100
"""Random open rows count as misses, since those that were read all look like hits."""
_C = 0.11
"""The regularisation, as in ASReview."""
_WEIGHT_RATIO = 9.8
"""The class's total weight over the other rows', as in ASReview."""
_WORD_ENDING = re.compile(r"(?<=\w{6})\w+")


class _WordFeatures(NamedTuple):
    vectorizer: TfidfVectorizer
    matrix: Any
    row_numbers: dict[str, int]

    def of(self, texts: list[str]) -> Any:
        return self.matrix[[self.row_numbers[text] for text in texts]]


def likeliest(labelled: TrainingSet, pool: Rows, size: int, device: str) -> Positions:
    """Return the positions of the ``size`` rows that most likely have the class, best first."""
    settings = labelled.settings
    are_texts_alone = not (settings.has_images or labelled.engine.columns.beside_text)
    if are_texts_alone and median(len(text.split()) for text in pool) >= LONG_TEXT_WORDS:
        return np.argsort(-_word_scores(labelled, pool), kind="stable")[:size]
    from modal_bemps.strategies.baselines import relevance_sampling  # It imports torch.

    model = labelled.with_quick_engine().fit(device)
    return np.asarray(relevance_sampling(model, pool, size, target=settings.find))


def _word_scores(labelled: TrainingSet, pool: list[str]) -> NDArray[np.float64]:
    """Score the pool by a linear model or, until a row is found, by the class's description."""
    settings = labelled.settings
    name = settings.find or ""
    features = _word_features(frozenset([*labelled.rows, *pool]))
    is_hit = [name in settings.label_kind.classes_in(label) for label in labelled.labels]
    if not any(is_hit):
        description = features.vectorizer.transform([labelled.classes[name] or name])
        return features.of(pool) @ description.toarray()[0]
    rng = np.random.default_rng([settings.random_state, len(is_hit)])
    negatives = [pool[at] for at in rng.permutation(len(pool))[:_N_PRESUMED_NEGATIVES]]
    X = features.of(labelled.rows + negatives)
    y = np.array(is_hit + [False] * len(negatives))
    weights = np.where(y, _WEIGHT_RATIO * (~y).sum() / y.sum(), 1)
    model = LinearSVC(C=_C, random_state=0).fit(X, y, weights / weights.mean())
    return model.decision_function(features.of(pool))


@lru_cache(maxsize=1)
def _word_features(texts: frozenset[str]) -> _WordFeatures:
    """Return tf-idf features. Cutting words to six letters joins most forms, in many languages."""
    vectorizer = TfidfVectorizer(
        preprocessor=lambda text: _WORD_ENDING.sub("", text.lower()),
        ngram_range=(1, 2),
        sublinear_tf=True,
        max_df=0.95 if len(texts) > _N_PRESUMED_NEGATIVES else 1.0,
    )
    ordered = sorted(texts)
    row_numbers = {text: at for at, text in enumerate(ordered)}
    return _WordFeatures(vectorizer, vectorizer.fit_transform(ordered), row_numbers)
