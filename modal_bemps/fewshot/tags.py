"""A tag per word: a Gaussian process on the words' one-hot tags, read by a chain."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from modal_bemps.fewshot.chain import Chain, Lattice, expected_shares
from modal_bemps.fewshot.classes import ClassReadout
from modal_bemps.fewshot.features import FeatureExtractor, Features, extract_features
from modal_bemps.fewshot.posterior import Draws, Points, Posterior
from modal_bemps.labels.arrays import encode
from modal_bemps.labels.tags import OUTSIDE, TagSet, bio_tags, entity_types
from modal_bemps.networks.words import WordBackbone
from modal_bemps.rows.containers import Positions
from modal_bemps.rows.texts import Spans
from modal_bemps.runtime.loops import progress

Sentence: TypeAlias = Sequence[str]

# The process keeps a share of the labelled words, within limits. Beyond, time is linear in them.
MIN_KEPT_WORDS = 2000
MAX_KEPT_WORDS = 4000
_KEPT_SHARE = 0.4
_SELECTION_ROUNDS = 12
_RANDOMNESS = 0.3

_MAX_CALIBRATED_WORDS = 4000
_MAX_FOLD = 150
"""Calibration leaves out a sentence at a time, and of a longer one only the first so many words."""
_BLOCK_WORDS = 2048

_NOISE = 0.05
_SENTENCES_TO_OVERRULE = 20
"""With fewer, a pretrained tagger's entity that has no label may just have been overlooked."""
_TEMPERATURE = 8.0
"""About how far a tag's logit moves with the process, for the draws and the size of the gain."""

_SYNONYMS = (
    {"per", "pers", "person", "persons", "people", "name", "personname"},
    {"loc", "location", "locations", "place", "places", "gpe"},
    {"org", "organisation", "organization", "organisations", "organizations", "company"},
    {"misc", "miscellaneous"},
)


@dataclass(frozen=True)
class Guesser:
    """A token-classification model, whose tags are weak labels."""

    backbone: WordBackbone
    mapping: Tensor
    """[its tags, c]: what each says of ours, less what is expected without it."""

    @classmethod
    def of(cls, backbone: WordBackbone, tags: TagSet, weight: float) -> Self:
        """Read each of the model's types as ours of that name, and the others as outside."""
        matches = matching_types(backbone, tags)
        ours = []
        for tag in backbone.tags:
            kind = matches.get("".join(entity_types([tag])))
            begins = tag[:2] in ("B-", "S-", "U-")
            ours.append(OUTSIDE if kind is None else bio_tags(kind)[0 if begins else 1])
        mapping = one_hot(torch.from_numpy(encode(np.array(ours), tags.names)), len(tags.names))
        return cls(backbone, (weight * (mapping - expected_shares(tags))).to(backbone.device))

    def __call__(self, sentences: Sequence[Sentence]) -> Tensor:
        """Return its part of the words' prior means, [n, c]."""
        return self.backbone.guesses(sentences) @ self.mapping


def matching_types(backbone: WordBackbone, tags: TagSet) -> dict[str, str]:
    """Return our type for each of a token-classification model's that we have too."""
    if not tags.marks_entities:
        return {}
    matches = {}
    for theirs in entity_types(backbone.tags):
        same = next((each for each in _SYNONYMS if _plain(theirs) in each), {_plain(theirs)})
        ours = [kind for kind in entity_types(tags.names.tolist()) if _plain(kind) in same]
        if ours:
            matches[theirs] = max(ours, key=lambda kind: _plain(kind) == _plain(theirs))
    return matches


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@dataclass(frozen=True)
class TaggerState:
    """All that a few-shot tagger has learned. The posterior's rows are sentences' words."""

    tags: TagSet
    n_labels: int
    """The labelled sentences."""
    is_trained: bool
    posterior: Posterior
    guessers: list[Guesser]
    chain: Chain
    n_members: int
    seed: int

    def lattice(self, sentences: Sequence[Sentence]) -> Lattice:
        """Return the distribution of these sentences' tags."""
        means = [torch.zeros(0, len(self.tags.names))]
        for block in in_blocks(sentences, "Predicting"):
            outputs = self.posterior.at(block).outputs
            means.append(sum((guess(block) for guess in self.guessers), outputs).cpu())
        return self.chain.lattice(self.tags, torch.cat(means), Spans(map(len, sentences)))

    def votes(self, sentences: Sequence[Sentence]) -> Tensor:
        """Return each draw's probabilities, [words, members, c]."""
        logits = self.lattice(sentences).marginals().log().float()
        votes = torch.empty(len(logits), self.n_members, logits.shape[1])
        start = 0
        for block in in_blocks(sentences, "Voting"):
            deviations = self._draws.deviations(self.posterior.at(block)).cpu()
            words = slice(start, start + len(deviations))
            votes[words] = self.posterior.readout.votes(logits[words], deviations, _TEMPERATURE)
            start = words.stop
        return votes

    def at(self, sentences: Sequence[Sentence], words: Positions) -> Points:
        """Return the posterior at a few thousand of the sentences' words, by sorted positions."""
        features = _features_at(self.posterior.extractors, sentences, words, self.device)
        return Points(self.posterior, sentences, features)

    @property
    def device(self) -> torch.device:
        """Where the posterior is computed."""
        return self.posterior.inducing.device

    @cached_property
    def _draws(self) -> Draws:
        return Draws(self.posterior, self.n_members, self.seed)


def in_blocks(sentences: Sequence[Sentence], activity: str) -> Iterator[list[Sentence]]:
    """Yield the sentences a few thousand words at a time. Longer ones come in parts."""
    block: list[Sentence] = []
    n_words = 0
    with progress(activity, sum(map(len, sentences)), "word") as bar:
        for sentence in sentences:
            for start in range(0, len(sentence), _BLOCK_WORDS):
                block.append(sentence[start : start + _BLOCK_WORDS])
                n_words += len(block[-1])
                if n_words >= _BLOCK_WORDS:
                    yield block
                    bar.update(n_words)
                    block, n_words = [], 0
        if block:
            yield block
            bar.update(n_words)


def _features_at(
    extractors: list[FeatureExtractor],
    sentences: Sequence[Sentence],
    words: Positions,
    device: torch.device,
) -> Features:
    """Return the features of the words at these sorted positions, reading only their sentences."""
    if not len(words):
        return extract_features(extractors, [["."]], device)[:0]
    spans = Spans(map(len, sentences))
    rows = np.unique(spans.owners()[words])
    is_wanted = torch.from_numpy(np.isin(spans.items(rows), words))
    parts = []
    for block in in_blocks([sentences[row] for row in rows], "Encoding"):
        features = extract_features(extractors, block, device)
        parts.append(features[is_wanted[: len(features)]])
        is_wanted = is_wanted[len(features) :]
    by_view = zip(*(part.views for part in parts), strict=True)
    return Features([torch.cat(view) for view in by_view], device)


class TaggedSentences(NamedTuple):
    """Distinct labelled sentences in random order, so that any first few are a sample."""

    sentences: list[Sentence]
    codes: Tensor
    """[words]"""
    weights: Tensor
    """[sentences]"""


def fit_tags(
    data: TaggedSentences,
    tags: TagSet,
    extractors: list[FeatureExtractor],
    guessers: list[Guesser],
    device: torch.device,
) -> tuple[Posterior, Chain]:
    """Return the process, and the chain that suits its means at left-out sentences."""
    spans = Spans(map(len, data.sentences))
    features = _features_at(extractors, data.sentences, np.arange(spans.total), device)
    shares = expected_shares(tags).to(device)
    prior_means = shares.repeat(spans.total, 1)  # [l, c]
    if spans.total:
        for guess in guessers:
            prior_means += torch.cat(list(map(guess, in_blocks(data.sentences, "Guessing"))))

    targets = one_hot(data.codes, len(shares)).to(device) - prior_means
    noises = (_NOISE / data.weights[spans.owners()]).to(targets)
    if guessers and data.sentences:
        is_unmarked = targets[:, tags.names.tolist().index(OUTSIDE)] > 0.5
        noises[is_unmarked] *= max(1, _SENTENCES_TO_OVERRULE / len(data.sentences)) ** 2
    view_weights = [1 / len(features.views)] * len(features.views)
    process = _WordProcess(features, view_weights, targets, noises)
    posterior = Posterior(
        extractors=extractors,
        inducing=features[process.kept],
        view_weights=view_weights,
        noise=_NOISE,
        explained=process.inverse,
        temperature=_TEMPERATURE,
        readout=ClassReadout(process.coefficients, bias=shares),
    )

    # Words of one sentence give each other's tags away, so they are left out together.
    rows = _calibration_sentences(data, tags, guessers)
    folds = Spans(spans.sizes[rows].clip(max=_MAX_FOLD))
    shifts = (spans.starts[rows] - folds.starts)[folds.owners()]
    held_out = torch.from_numpy(np.arange(folds.total) + shifts)
    left_out = map(process.left_out_means, held_out.to(device).split(folds.sizes.tolist()))
    means = prior_means[held_out] + torch.cat([targets[:0], *left_out])
    # A pretrained tagger is sure of its tags, so a few that the labels contradict would silence it.
    prior_width = folds.total / _MAX_CALIBRATED_WORDS if guessers else 1.0
    chain = Chain.fit(tags, means, data.codes[held_out], folds, data.weights[rows], prior_width)
    return posterior, chain


def _calibration_sentences(
    data: TaggedSentences, tags: TagSet, guessers: list[Guesser]
) -> Positions:
    """Return the first sentences, without those that hold a type's only examples.

    Left out, those could only be predicted wrongly, and would teach the chain to contradict.
    """
    spans = Spans(map(len, data.sentences))
    has_tag = np.zeros((len(data.sentences), len(tags.names)), dtype=bool)
    has_tag[spans.owners(), data.codes.numpy()] = True
    has_type = has_tag @ tags.share_a_type
    is_lone = has_type.sum(0) == 1
    for guesser in guessers:  # Their types need no example.
        is_guessed = (guesser.mapping > 0).any(0).cpu().numpy()
        is_lone &= ~(is_guessed @ tags.share_a_type)
    rows = np.flatnonzero(~has_type[:, is_lone].any(1))
    if has_type[rows].any(0).sum() < 2:  # Sentences with no entity would teach it to find none.
        return rows[:0]
    n_words = spans.sizes[rows].clip(max=_MAX_FOLD).cumsum()
    return rows[n_words <= _MAX_CALIBRATED_WORDS]


class _WordProcess:
    """An exact Gaussian process on the labelled words that have the most to teach.

    Most words are predicted well by others, and leaving those out changes nothing. So where there
    are many, they join in rounds, first those that the earlier ones predict worst.
    """

    def __init__(
        self, words: Features, view_weights: list[float], targets: Tensor, noises: Tensor
    ) -> None:
        n_words = len(words)
        n_wanted = int(np.clip(_KEPT_SHARE * n_words, MIN_KEPT_WORDS, MAX_KEPT_WORDS))
        n_kept = min(n_words, n_wanted)
        n_rounds = 1 if n_kept == n_words else _SELECTION_ROUNDS
        rng = np.random.default_rng(0)

        self.kept = torch.zeros(0, dtype=torch.long, device=words.device)  # [m]
        self._kernel = targets.new_empty(n_words, n_kept)  # [l, m]
        errors = targets.new_ones(n_words)
        for places in np.array_split(np.arange(n_kept), n_rounds):
            # By error alone, a round would go to the many copies of one mistake.
            priorities = errors / errors.new_tensor(rng.exponential(size=n_words)) ** _RANDOMNESS
            priorities[self.kept] = -1
            new = priorities.topk(len(places)).indices
            self.kept = torch.cat([self.kept, new])
            self._kernel[:, places] = words.kernel(words[new], view_weights)

            K_lm = self._kernel[:, : len(self.kept)]
            factor = torch.linalg.cholesky(K_lm[self.kept] + noises[self.kept].diag())
            self.coefficients = torch.cholesky_solve(targets[self.kept], factor)  # [m, c]
            errors = (targets - K_lm @ self.coefficients).norm(dim=1)
        self.inverse = torch.cholesky_inverse(factor)  # [m, m]

    def left_out_means(self, fold: Tensor) -> Tensor:
        """Return the means at these words had all of them been left out, [fold, c]."""
        own = torch.isin(self.kept, fold).nonzero()[:, 0]
        residuals = torch.linalg.solve(self.inverse[own][:, own], self.coefficients[own])
        return self._kernel[fold] @ (self.coefficients - self.inverse[own].T @ residuals)
