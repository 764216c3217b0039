"""Predicting many texts quickly: cheap students answer the easy rows, and pass on the rest.

Each student is a kernel ridge regression on the full model's logits at a sample of the texts. The
first reads word n-grams and the first encoder's token embeddings, and runs no layer. Where the
model has several encoders, a second student also runs the first of them.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modal_bemps.fewshot.base import FewShotModel
from modal_bemps.fewshot.features import (
    EmbeddingExtractor,
    FeatureExtractor,
    Features,
    NGramExtractor,
    extract_features,
)
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.networks.text import TextBackbone, TokenEmbeddings
from modal_bemps.rows.containers import Rows, count, take
from modal_bemps.rows.keys import content_keys
from modal_bemps.runtime.loops import blocks

_MAX_DISAGREEMENT = 0.007
"""Over the sample's rows, and in the mean over its classes. It is under the 1% that is promised,
since the thresholds are fitted to the sample."""
_RIDGE = 0.03
_LOGIT_RANGE = 8.0
"""Classes further below the best one are all alike to a student."""
_RARITY_WEIGHT = 0.5
"""A student underrates classes that it has seldom seen. So it must lead a rarer class by this
much more, times the log of their ratio in the sample."""
_STUDENT_COST = 0.02
"""Of the features and kernel, as a share of the full model's time."""
_ROWS_AT_ONCE = 2000

Probabilities = NDArray[np.float64]


@dataclass(frozen=True)
class _Student:
    """Its features are those of the earlier students, and its own extractors'."""

    extractors: list[FeatureExtractor]
    sample: Features
    coefficients: Tensor
    """[sample, c]"""
    class_counts: Tensor
    """[c]: how often the full model names each class in the sample."""
    min_margin: float = np.inf
    """It answers where its margin is above this."""

    def logits(self, features: Features) -> Tensor:
        """Return [n, c]."""
        return _kernel(features, self.sample) @ self.coefficients

    def margins(self, logits: Tensor) -> NDArray[np.float32]:
        """Return each row's smallest lead over another class, less what rarer ones are owed."""
        best_logits, best = logits.max(1, keepdim=True)
        log_counts = self.class_counts.log1p()
        rarities = (log_counts[best] - log_counts).clamp(min=0)  # [n, c]
        leads = best_logits - logits - _RARITY_WEIGHT * rarities
        return leads.scatter(1, best, torch.inf).amin(1).cpu().numpy()


class _LeftOut(NamedTuple):
    """How a student does at each row of the sample, had that been left out."""

    margins: NDArray[np.float32]
    is_wrong: NDArray[np.bool_]
    cost: float
    """Of reaching it and asking it, as a share of the full model's time."""


@dataclass(frozen=True)
class Cascade:
    """Stands in for a fitted classifier of texts, and nearly always names the same class."""

    model: Any
    students: list[_Student]
    cost: float
    """The expected time per row, as a share of the full model's."""
    known: dict[int, Probabilities]
    """The full model's probabilities, by the keys of the rows that it has predicted already."""

    label_kind = ClassLabel()

    @classmethod
    def fit(cls, model: Any, sample: Rows) -> Self:
        """Teach the students on a random sample of the rows to come, and choose their margins."""
        probabilities = model.predict_proba(sample)
        targets = _logits(probabilities).to(model.compute_device)
        codes = targets.argmax(1)
        class_counts = codes.bincount(minlength=targets.shape[1])
        texts = _texts(model, sample)
        features = Features([], targets.device)
        students, left_outs = [], []
        for extractors, cost in _stages(model, texts):
            features = _with_views(features, extractors, texts)
            K = _kernel(features, features)
            K.diagonal().add_(_RIDGE)
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(K))
            coefficients = inverse @ targets
            left_out = targets - coefficients / inverse.diagonal()[:, None]
            is_wrong = left_out.argmax(1) != codes
            student = _Student(extractors, features, coefficients, class_counts)
            students.append(student)
            left_outs.append(_LeftOut(student.margins(left_out), is_wrong.cpu().numpy(), cost))
        min_margins, cost = _cheapest_margins(left_outs, codes.cpu().numpy())
        pairs = zip(students, min_margins, strict=True)
        students = [replace(student, min_margin=margin) for student, margin in pairs]
        return cls(model, students, cost, _by_key(sample, probabilities))

    def checked_on(self, rows: Rows) -> tuple[Self, NDArray[np.bool_]]:
        """Return the cascade knowing these rows too, and where it agreed with the full model."""
        ours = self.predict_proba(rows)
        full = self.model.predict_proba(rows)
        knowing = replace(self, known=self.known | _by_key(rows, full))
        return knowing, ours.argmax(1) == full.argmax(1)

    def without_students(self) -> Self:
        """Return the full model, with the work that it has done."""
        return replace(self, students=[], cost=1)

    @property
    def classes_(self) -> Labels:
        """The full model's."""
        return self.model.classes_

    def predict_proba(self, X: Rows) -> Probabilities:
        """Return each row's probabilities from the first model that is sure enough of it."""
        parts = blocks(count(X), 1, _ROWS_AT_ONCE)
        return np.concatenate([self._predict(take(X, np.r_[part])) for part in parts])

    def _predict(self, rows: Rows) -> Probabilities:
        unknown = np.full(len(self.classes_), np.nan)
        result = np.stack([self.known.get(key, unknown) for key in content_keys(rows).tolist()])
        left = np.flatnonzero(np.isnan(result[:, 0]))
        features = Features([], self.model.compute_device)
        for student in self.students:
            if not len(left):
                break
            texts = _texts(self.model, take(rows, left))
            features = _with_views(features, student.extractors, texts)
            logits = student.logits(features)
            is_sure = student.margins(logits) > student.min_margin
            result[left[is_sure]] = logits.double().softmax(1).cpu().numpy()[is_sure]
            left = left[~is_sure]
            features = features[np.flatnonzero(~is_sure)]
        if len(left):
            result[left] = self.model.predict_proba(take(rows, left))
        return result


def _stages(model: Any, texts: list[str]) -> list[tuple[list[FeatureExtractor], float]]:
    """Return each student's own extractors, and the cost of getting its answer."""
    encoders: list[Any] = []
    if isinstance(model, FewShotModel):
        extractors = model.state_.posterior.extractors if model.state_ else []
        encoders = [each for each in extractors if isinstance(each, EmbeddingExtractor)]
    backbones = [each.backbone for each in encoders] or [model.text_encoder(None)]
    tokens = EmbeddingExtractor.fit(TokenEmbeddings(backbones[0]), texts)
    stages: list[tuple[list[FeatureExtractor], float]] = [
        ([tokens, NGramExtractor.fit("words", texts)], _STUDENT_COST)
    ]
    if len(encoders) > 1:
        first_share = _size(backbones[0]) / sum(map(_size, backbones))
        stages.append((encoders[:1], 2 * _STUDENT_COST + first_share))
    return stages


def _size(backbone: TextBackbone) -> int:
    """Return the number of weights that each token goes through."""
    model = backbone.model.encoder(backbone.device)
    return int(model.num_parameters(exclude_embeddings=True))


def _cheapest_margins(
    students: list[_LeftOut], codes: NDArray[np.int64]
) -> tuple[tuple[float, ...], float]:
    """Return the cheapest margins within the allowed disagreement, and their cost.

    ``codes`` are the full model's classes at the sample.
    """
    class_weights = 1 / np.bincount(codes)[codes]
    quantiles = np.linspace(0, 1, 101)
    choices = [[np.inf, *np.quantile(each.margins, quantiles).clip(0)] for each in students]

    def cost(min_margins: tuple[float, ...]) -> float:
        is_left = np.ones(len(codes), dtype=bool)
        is_wrong = np.zeros(len(codes), dtype=bool)
        total = 0.0
        for student, margin in zip(students, min_margins, strict=True):
            is_answered = is_left & (student.margins > margin)
            is_wrong |= is_answered & student.is_wrong
            total += student.cost * np.count_nonzero(is_answered)
            is_left &= ~is_answered
        if max(is_wrong.mean(), np.average(is_wrong, weights=class_weights)) > _MAX_DISAGREEMENT:
            return np.inf
        full_cost = 1 + len(students) * _STUDENT_COST
        return float(total + full_cost * np.count_nonzero(is_left)) / len(is_left)

    best = min(product(*choices), key=cost)
    return best, cost(best)


def _with_views(
    features: Features, extractors: list[FeatureExtractor], texts: list[str]
) -> Features:
    added = extract_features(extractors, texts, features.device)
    return Features([*features.views, *added.views], features.device)


def _kernel(rows: Features, sample: Features) -> Tensor:
    # Tokens, n-grams and then the encoder's views, which say the most.
    weights = np.array([0.5, 0.5, *[1.5] * len(rows.views[2:])])
    return rows.kernel(sample, (weights / weights.sum()).tolist())


def _logits(probabilities: Probabilities) -> Tensor:
    logits = torch.from_numpy(probabilities).float().log()
    logits = logits.maximum(logits.amax(1, keepdim=True) - _LOGIT_RANGE)
    return logits - logits.mean(1, keepdim=True)


def _texts(model: Any, rows: Rows) -> list[str]:
    return list(model.encoded_part(model.check_rows(rows)))


def _by_key(rows: Rows, probabilities: Probabilities) -> dict[int, Probabilities]:
    return dict(zip(content_keys(rows).tolist(), probabilities, strict=True))
