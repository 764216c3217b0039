"""What strategies and the learner can ask of a model.

A model votes on *items*. An item is a row, except for a tagger, whose items are words.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.networks.text import TextBackbone
from modal_bemps.rows.containers import Positions, Rows
from modal_bemps.rows.keys import Keys, content_keys
from modal_bemps.rows.texts import Spans
from modal_bemps.runtime.loops import blocks
from modal_bemps.scoring.selection import Scores, Vectors

_WORDS_AT_ONCE = 8192


@dataclass(frozen=True)
class Traits:
    """What a model can do, fitted or not. The defaults describe a plain scikit-learn estimator."""

    is_committee: bool = False
    """It has members that vote."""
    has_posterior: bool = False
    """It is a Gaussian process, whose posterior has a closed form."""
    has_encoder: bool = False
    """It encodes rows itself, so it has embeddings before any label and features on one scale."""
    assume_features: bool = False
    """Take it to have features, to save the forward pass that would find out."""
    checks_rows: bool = False
    """Its scikit-learn methods call ``check_rows``, so that their callers needn't."""
    takes_lists: bool = False
    """``fit`` takes a list or set of labels per row, and not only a 0/1 matrix."""
    takes_named_columns: bool = False
    """``fit`` reads the column names of a table of labels as the classes."""
    takes_one_class: bool = False
    """``fit`` takes labels that are all alike, and the model can then predict."""
    replaces_members: bool = False
    """``fit`` changes no object that the model holds, so a shallow copy can undo it."""


COMMITTEE_TRAITS = Traits(
    is_committee=True,
    assume_features=True,
    checks_rows=True,
    takes_lists=True,
    takes_named_columns=True,
    takes_one_class=True,
    replaces_members=True,
)
"""What all our estimators can do."""


class ModelProtocol(ABC):
    """The calls that strategies make. For your own code, scikit-learn's methods are the interface.

    ``rows`` are always what ``check_rows`` has returned. ``Pool`` checks the answers and keeps
    them, so an implementation does neither. Most defaults say that the model has no such thing.
    """

    traits: Traits = COMMITTEE_TRAITS

    @property
    @abstractmethod
    def label_kind(self) -> LabelKind:
        """The kind of label."""

    @property
    def target(self) -> LabelKind:
        """The kind of label, by its name in the manual: users read ``target.threshold``."""
        return self.label_kind

    @property
    @abstractmethod
    def is_trained(self) -> bool:
        """Whether it has been fitted on labels that it could learn from."""

    @property
    def needs_labels(self) -> bool:
        """Whether it must be fitted before it can vote."""
        return True

    @property
    def declared_classes(self) -> Any:
        """The classes that it was told of in advance, or None."""
        return None

    @property
    def compute_device(self) -> torch.device | None:
        """Where it computes its votes, or None if that is not known."""
        return None

    # The model as a whole answers these.

    @abstractmethod
    def check_rows(self, X: Rows, name: str = "X") -> Rows:
        """Return the rows as the model takes them, or raise.

        They may be in any container that ``rows.containers`` can take from, such as a DataFrame.
        """

    def row_keys(self, rows: Rows) -> Keys:
        """Return a number per row that only its copies share."""
        return content_keys(rows)

    def encoding_limit(self, rows: Rows, *, is_cold: bool) -> int | None:
        """Return the most rows that a query should encode, or None if there is no limit."""
        return None

    def encoded_part(self, rows: Rows) -> Rows:
        """Return the texts, sentences or images in the rows, by which a large pool is sampled."""
        return rows

    def unwrap(self, rows: Rows) -> tuple["ModelProtocol", Rows]:
        """Return the final step, and the rows as they reach it. A bare model is its own."""
        return self, rows

    # Only the final step is asked these.

    @abstractmethod
    def member_votes(self, rows: Rows) -> Any:
        """Return a committee's votes: [items, members], and for a classifier then classes."""

    def mean_vote(self, rows: Rows) -> Any:
        """Return the probabilities, [items, classes], or None if they are the votes' mean."""
        return None

    def pooling(self, rows: Rows) -> "Pooling | None":
        """Return each row's items and what it costs to label, or None if a row is one item."""
        return None

    def features(self, rows: Rows, items: Positions | None = None) -> Any:
        """Return the input of the last linear layer, dense or sparse, or None if there is none.

        ``items`` are the sorted positions that are wanted, where a row has several items.
        """
        return None

    def last_layer(self, rows: Rows) -> tuple[Any, Any]:
        """Return the probabilities that the features lead to, and the features.

        The probabilities are None where they are the mean vote.
        """
        return None, self.features(rows)

    def posterior(self, rows: Rows) -> tuple[Any, Rows] | None:
        """Return the posterior in closed form and an input of it for each item, or None."""
        return None

    def label_noise(self, rows: Rows, y: Labels | None) -> float | None:
        """Return a numeric label's variance, or None. With ``y``, these are the fitted rows."""
        return None

    def embeddings(self, rows: Rows) -> Tensor | None:
        """Return a vector per row that needs no labels, or None."""
        return None

    def text_encoder(self, name: str | os.PathLike[str] | None) -> TextBackbone | None:
        """Return its text encoder, or the named one with the same settings. None if it has none."""
        return None


def overrides(estimator: object, method: Callable[..., Any]) -> bool:
    """Tell whether a user's subclass, or the instance, has replaced this method of our class."""
    bound = getattr(estimator, method.__name__)
    return getattr(bound, "__func__", None) is not method


class Pooling:
    """Each row is one item, and all cost the same to label."""

    def __init__(self, n_items: int) -> None:
        self.n_items = n_items

    def items(self, rows: Positions) -> tuple[Positions, Positions]:
        """Return these rows' items, and for each its row's position in ``rows``."""
        return rows, np.arange(len(rows))

    def costs(self, rows: Positions) -> Scores:
        """Return what these rows cost to label."""
        return np.ones(len(rows))

    def scores(self, of_items: Scores) -> Scores:
        """Return each row's score per cost."""
        return of_items

    def vectors(self, of_items: Vectors) -> Vectors:
        """Return the rows' gain vectors."""
        return of_items


class Sentences(Pooling):
    """Words are scored and sentences are picked. This is ours, not the paper's."""

    def __init__(self, words: Spans, length_penalty: float, overhead: int = 0) -> None:
        if not words.total:
            raise ValueError("There is no word to score: every sentence is empty.")
        super().__init__(words.total)
        self._words = words
        self._costs = (words.sizes + overhead).clip(min=1) ** float(length_penalty)

    def items(self, rows: Positions) -> tuple[Positions, Positions]:
        """Return these sentences' words, and for each its sentence's position in ``rows``."""
        owners = Spans(self._words.sizes[rows]).owners()
        return self._words.items(rows), owners

    def costs(self, rows: Positions) -> Scores:
        """Return ``(words + overhead) ** length_penalty``."""
        return self._costs[rows]

    def scores(self, of_items: Scores) -> Scores:
        """Return each sentence's sum over its cost, and 0 for an empty one."""
        return np.bincount(self._words.owners(), of_items, len(self._costs)) / self._costs

    def vectors(self, of_items: Vectors) -> Vectors:
        """Sum the words' vectors. Only their direction counts, so length needs no penalty."""
        sample = of_items(np.arange(1))

        def summed(rows: Positions) -> Tensor:
            words, owners = self.items(rows)
            # On the CPU, which adds in a fixed order.
            sums = torch.zeros(len(rows), sample.shape[1], dtype=sample.dtype)
            for part in blocks(len(words), 1, _WORDS_AT_ONCE):
                sums.index_add_(0, torch.from_numpy(owners[part]), of_items(words[part]).cpu())
            return sums.to(sample.device)

        return summed
