"""A linear-chain conditional random field, which turns the words' means into tag sequences.

It is the tagger's calibration. Its few parameters are shared by all types of entity, so a dozen
sentences can move them, and a type with one example is read as the common ones are.

Axes: n words, sentence after sentence; s sentences; c tags; k kinds of evidence.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from modal_bemps.fewshot.gaussian_process import minimise
from modal_bemps.labels.tags import OUTSIDE, Role, TagSet
from modal_bemps.rows.texts import Spans

# Where the parameters lie before any label: about what they come to on two English data sets.
_WEIGHTS = (1.2, 1.4, 3.8, 0.6, -4.0, -2.0)
_BIAS = (0.0, -0.6, 1.6)
_TRANSITIONS = ((-0.3, 0.4, 0.0), (-0.7, -1.9, 0.5), (1.1, -0.9, 2.0))
_WEIGHT_STD = 2.0
"""Of the normal prior around them. The other parameters have 1."""
_SMALL_MEAN = 0.05
_OUTSIDE_SHARE = 0.85
_CARELESS_ODDS = 0.05
"""That a sentence's tags say nothing of its words, as when entities were left unmarked."""


@dataclass(frozen=True)
class Chain:
    """A sequence's score is the sum of its tags' scores and of the transitions between them."""

    weights: Tensor
    """[k]"""
    bias: Tensor
    """[roles]"""
    transitions: Tensor
    """[earlier role, later role]. A sentence starts as if after a word outside."""

    @classmethod
    def fit(
        cls,
        tags: TagSet,
        means: Tensor,
        codes: Tensor,
        spans: Spans,
        weights: Tensor,
        prior_width: float,
    ) -> "Chain":
        """Return the likeliest chain for left-out means, [n, c]. ``weights`` are per sentence.

        ``prior_width`` scales the prior's deviations: at 0 the chain keeps its defaults.
        """
        evidence = _evidence(tags, means, spans)
        defaults = [evidence.new_tensor(each) for each in (_WEIGHTS, _BIAS, _TRANSITIONS)]
        sizes = [default.numel() for default in defaults]
        careless = _careless_log_likelihoods(tags, codes, spans)

        def unpack(point: Tensor) -> "Chain":
            """Return the chain at a point: offsets from the defaults, in prior deviations."""
            of_weights, of_bias, of_transitions = (prior_width * point).split(sizes)
            return cls(
                defaults[0] + _WEIGHT_STD * of_weights,
                defaults[1] + of_bias,
                defaults[2] + of_transitions.view_as(defaults[2]),
            )

        def loss(point: Tensor) -> Tensor:
            likelihoods = unpack(point)._lattice(tags, evidence, spans).log_likelihoods(codes)
            # Without this floor, one mislabelled sentence would outweigh a dozen good ones.
            likelihoods = likelihoods.logaddexp(careless)
            return point.square().sum() / 2 - likelihoods @ weights.to(likelihoods)

        start = evidence.new_zeros(sum(sizes))
        return unpack(minimise(loss, start, max_steps=25) if spans.total else start)

    def lattice(self, tags: TagSet, means: Tensor, spans: Spans) -> "Lattice":
        """Return the distribution of tag sequences for the process's means, [n, c]."""
        return self._lattice(tags, _evidence(tags, means, spans), spans)

    def _lattice(self, tags: TagSet, evidence: Tensor, spans: Spans) -> "Lattice":
        roles = torch.from_numpy(tags.roles)
        factors = self.transitions.cpu().exp()[:, roles]  # [earlier role, c]
        return Lattice(
            scores=evidence @ self.weights.cpu() + self.bias.cpu()[roles],
            start=factors[Role.OUTSIDE] * torch.from_numpy(tags.may_start),
            step=factors[roles] * torch.from_numpy(tags.may_follow),
            spans=spans,
        )


def expected_shares(tags: TagSet) -> Tensor:
    """Return how common each tag is expected to be before any label, [c]."""
    n_tags = len(tags.names)
    if not tags.marks_entities or n_tags == 1:
        return torch.full((n_tags,), 1 / n_tags)
    is_outside = torch.from_numpy(tags.names == OUTSIDE)
    return torch.where(is_outside, _OUTSIDE_SHARE, (1 - _OUTSIDE_SHARE) / (n_tags - 1))


def _careless_log_likelihoods(tags: TagSet, codes: Tensor, spans: Spans) -> Tensor:
    """Return the log odds that each sentence got these tags without regard to its words, [s]."""
    of_words = expected_shares(tags).double().log()[codes.cpu()]
    log_odds = of_words.new_full(spans.sizes.shape, math.log(_CARELESS_ODDS))
    return log_odds.index_add(0, torch.from_numpy(spans.owners()), of_words)


def _evidence(tags: TagSet, means: Tensor, spans: Spans) -> Tensor:
    """Return what speaks for each tag at each word, [n, c, k], in float64 on the CPU."""
    means = means.cpu().double()
    roles = torch.from_numpy(tags.roles)
    of_role = means @ (roles[:, None] == roles).double()
    of_type = means @ torch.from_numpy(tags.share_a_type).double()

    # Neighbours' features are alike, so their evidence for a type must not count in full twice.
    is_first = torch.from_numpy(np.diff(spans.owners(), prepend=-1) > 0)[:, None]
    before = of_type.roll(1, 0) * ~is_first * (roles == Role.CONTINUES)
    after = of_type.roll(-1, 0) * ~is_first.roll(-1, 0) * (roles != Role.OUTSIDE)
    log_of_type = (of_type.clamp(min=0) + _SMALL_MEAN).log()
    return torch.stack([means, of_role, of_type, log_of_type, before, after], -1)


class Lattice:
    """All tag sequences of some sentences, by the forward-backward algorithm.

    Step t handles word t of every sentence that has one, so time is linear in the words.
    """

    def __init__(self, scores: Tensor, start: Tensor, step: Tensor, spans: Spans) -> None:
        """Take the tags' scores, [n, c], and the transitions' factors: [c] and [c, c]."""
        self._log_factors = scores.log_softmax(1).clamp(min=-200)
        self._start = start
        self._step = step
        self._owners = torch.from_numpy(spans.owners())
        self._n_sentences = len(spans.sizes)

        # At each step the longest sentences come first, so those that end drop off the tail.
        owners = spans.owners()
        self._places = torch.from_numpy(np.arange(spans.total) - spans.starts[owners])
        order = np.lexsort([owners, -spans.sizes[owners], self._places.numpy()])
        self._word_order = torch.from_numpy(order.argsort())
        self._factors = self._log_factors[order].exp().split(self._places.bincount().tolist())

    def marginals(self) -> Tensor:
        """Return each word's probability of each tag, [n, c]."""
        forward = self._forward()
        backward = [torch.ones_like(each) for each in forward]
        for t in reversed(range(1, len(forward))):
            later = self._factors[t] * backward[t]
            backward[t - 1][: len(later)] = _normalised(later @ self._step.T)
        return _normalised(self._by_word(forward) * self._by_word(backward))

    def log_likelihoods(self, codes: Tensor) -> Tensor:
        """Return the log of each sentence's probability of having these tags, [s]."""
        codes = codes.cpu()
        steps = self._step[codes.roll(1), codes]
        arrivals = torch.where(self._places == 0, self._start[codes], steps)
        own = self._log_factors.gather(1, codes[:, None])[:, 0] + arrivals.log()
        of_words = own - self._by_word(self._forward()).sum(1).log()
        return of_words.new_zeros(self._n_sentences).index_add(0, self._owners, of_words)

    def _forward(self) -> list[Tensor]:
        """Return each step's weights of the tags. Their sum is its factor in the normaliser."""
        forward: list[Tensor] = []
        for factors in self._factors:
            arrival = self._start
            if forward:
                arrival = _normalised(forward[-1][: len(factors)]) @ self._step
            forward.append(arrival * factors)
        return forward

    def _by_word(self, steps: list[Tensor]) -> Tensor:
        return torch.cat([self._log_factors[:0], *steps])[self._word_order]


def _normalised(weights: Tensor) -> Tensor:
    return normalize(weights, p=1, eps=1e-300)
