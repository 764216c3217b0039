"""A tag for each word of a sentence, and the entities that tags mark."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from modal_bemps.labels.arrays import Labels, check_classes, check_labels, encode, join_labels
from modal_bemps.labels.classes import ClassLabel, rarest_class
from modal_bemps.rows.containers import Rows
from modal_bemps.rows.texts import Spans, as_lists

OUTSIDE = "O"

_PREFIXED = re.compile(r"([BIMELSU])(?:$|[-_])(.*)", re.DOTALL)
_SUFFIXED = re.compile(r"(.+)[-_]([BI])")
_BIO = re.compile(r"[BI][-_]")
_OPENS, _CLOSES = "BSU", "ELSU"


def entity_f1(y_true: Iterable[Sequence[str]], y_pred: Iterable[Sequence[str]]) -> float:
    """Return the F1 of whole entities: a prediction counts if its type and both ends are right.

    Both arguments have a list of tags per sentence, in any scheme: IO, BIO, BIOES or bare types.
    Where neither has an entity, the result is 0.

    Examples
    --------
    >>> entity_f1([["B-PER", "I-PER", "O", "B-LOC"]], [["B-PER", "O", "O", "B-LOC"]])
    0.5
    """
    truth = as_lists(y_true, "y_true", "tags")
    predicted = as_lists(y_pred, "y_pred", "tags")
    if len(truth) != len(predicted):
        raise ValueError(f"y_true has {len(truth)} sentences, but y_pred has {len(predicted)}.")
    n_right = n_entities = 0
    for position, (real, found) in enumerate(zip(truth, predicted, strict=True)):
        if len(real) != len(found):
            raise ValueError(
                f"The sentence at position {position} has {len(real)} tags in y_true, but "
                f"{len(found)} in y_pred."
            )
        real_entities, found_entities = set(entities(real)), set(entities(found))
        n_right += len(real_entities & found_entities)
        n_entities += len(real_entities) + len(found_entities)
    return 2 * n_right / max(1, n_entities)


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield (type, start, stop) from tags in IO, IOB1, IOB2, BIOES, BMES or BILOU, or bare types.

    >>> list(entities(["I-PER", "I-PER", "B-PER", "O", "LOC"]))
    [('PER', 0, 2), ('PER', 2, 3), ('LOC', 4, 5)]
    """
    start, parts = 0, [_parts(tag) for tag in [*tags, OUTSIDE]]
    _check_not_suffixed(tags)
    for stop, ((prefix, kind), (next_prefix, next_kind)) in enumerate(pairwise(parts), 1):
        if kind != next_kind or prefix in _CLOSES or next_prefix in _OPENS:
            if kind != OUTSIDE:
                yield kind, start, stop
            start = stop


def _parts(tag: str) -> tuple[str, str]:
    if not isinstance(tag, str):
        raise TypeError(f'Entities need tags such as "B-PER" and "O", got {tag!r}.')
    match = _PREFIXED.fullmatch(tag)
    return (match[1], match[2]) if match else ("I", tag)


def _check_not_suffixed(tags: Sequence[str]) -> None:
    """Refuse a tag such as PER-B, which would be read as a type."""
    for match in filter(None, map(_SUFFIXED.fullmatch, tags)):
        tag = match.string
        if not _PREFIXED.fullmatch(tag):
            raise ValueError(
                f"A tag has its B or I first. Write {tag!r} as '{match[2]}-{match[1]}' or, if all "
                f"of it is the type, as 'I-{tag}'."
            )


def entity_types(tags: Iterable[str]) -> list[str]:
    """Return the types that these tags have, sorted."""
    return sorted({_parts(tag)[1] for tag in tags} - {OUTSIDE})


def marks_entities(tags: Iterable[Any]) -> bool:
    """Tell tags of entities from others, such as parts of speech."""
    return any(isinstance(tag, str) and (tag == OUTSIDE or _BIO.match(tag)) for tag in tags)


def to_bio(tags: Sequence[str]) -> list[str]:
    """Return a sentence's tags with each entity as one B and then I.

    >>> to_bio(["I-PER", "I-PER", "O", "S-LOC"])
    ['B-PER', 'I-PER', 'O', 'B-LOC']
    """
    bio = [OUTSIDE] * len(tags)
    for kind, start, stop in entities(tags):
        begin, inside = bio_tags(kind)
        bio[start:stop] = [begin] + [inside] * (stop - start - 1)
    return bio


def bio_tags(kind: str) -> tuple[str, str]:
    """Return the tags that begin an entity of this type, and that continue it."""
    return (f"B-{kind}", f"I-{kind}") if kind else ("B", "I")


class Role(IntEnum):
    """What a tag says of a word's place in an entity. Tags of other kinds are all outside."""

    OUTSIDE = 0
    BEGINS = 1
    CONTINUES = 2


@dataclass(frozen=True)
class TagSet:
    """The tags that a tagger predicts, and which of them may follow which."""

    names: Labels
    """Sorted."""
    marks_entities: bool

    @classmethod
    def of_types(cls, types: Iterable[str]) -> Self:
        """Return the BIO tags for entities of these types."""
        return cls(check_classes([OUTSIDE, *chain.from_iterable(map(bio_tags, types))]), True)

    @cached_property
    def roles(self) -> NDArray[np.intp]:
        """Each tag's ``Role``, [tags]."""
        if not self.marks_entities:
            return np.full(len(self.names), Role.OUTSIDE)
        by_letter = {OUTSIDE: Role.OUTSIDE, "B": Role.BEGINS, "I": Role.CONTINUES}
        return np.array([by_letter[name[0]] for name in self.names.tolist()])

    @cached_property
    def share_a_type(self) -> NDArray[np.bool_]:
        """Which pairs are one tag, or one type's B and I, [tags, tags]."""
        types = self.names
        if self.marks_entities:
            types = np.array([_parts(name)[1] for name in self.names.tolist()])
        return np.asarray(types[:, None] == types)

    @cached_property
    def may_follow(self) -> NDArray[np.bool_]:
        """[earlier tag, later tag]: only its own type's tags come before one that continues."""
        return self.share_a_type | self.may_start

    @property
    def may_start(self) -> NDArray[np.bool_]:
        """Which tags a sentence's first word may have, [tags]."""
        return np.asarray(self.roles != Role.CONTINUES)

    def spelled(self, tags: Sequence[Any]) -> list[Any]:
        """Return a sentence's tags in this set's scheme."""
        return to_bio(tags) if self.marks_entities else list(tags)

    def decode(self, probabilities: NDArray[np.float64]) -> list[Any]:
        """Return the valid sequence with the most right tags in expectation, by Viterbi."""
        best = probabilities.argmax(1)
        if not (self.may_start[best[:1]].all() and self.may_follow[best[:-1], best[1:]].all()):
            best = self._viterbi(probabilities)
        return list(self.names[best].tolist())

    def _viterbi(self, scores: NDArray[np.float64]) -> NDArray[np.intp]:
        totals = np.where(self.may_start, scores[0], -np.inf)
        best_earlier = []
        for word_scores in scores[1:]:
            paths = np.where(self.may_follow, totals[:, None], -np.inf)
            best_earlier.append(paths.argmax(0))
            totals = paths.max(0) + word_scores
        backwards = [totals.argmax()]
        for earlier in reversed(best_earlier):
            backwards.append(earlier[backwards[-1]])
        return np.array(backwards[::-1])


class WordTags(ClassLabel):
    """Checked tags are an array of lists, and each word is an item with a class."""

    item = "word"

    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return a list of tags per sentence, all of one type."""
        rows = as_lists(y, name, "tags")
        if len(rows) != n_rows:
            raise ValueError(
                f"There are {n_rows} sentences, but {name} has {len(rows)} lists of tags."
            )
        tags = np.fromiter(rows, dtype=object, count=len(rows))
        try:
            self.flatten(tags)
        except ValueError:
            _raise_with_position(rows, name)
            raise
        if classes is not None:
            _check_declared(rows, check_classes(classes), name)
        return tags

    def check_items(self, X: Rows, y: Labels, name: str = "y") -> None:
        """Raise unless every word has one tag."""
        for position, (words, row) in enumerate(zip(X, y, strict=True)):
            if len(words) != len(row):
                raise ValueError(
                    f"The sentence at position {position} has {len(words)} words, but {name} "
                    f"gives it {len(row)} tags. Give one tag per word: {words!r:.200}"
                )

    def join(self, known: Labels, new: Labels) -> Labels:
        """Refuse to mix 1 with "1"."""
        join_labels(self.flatten(known), self.flatten(new))
        return np.concatenate([known, new])

    def strata(self, y: Labels) -> Labels:
        """Return a number for each sentence's rarest tag."""
        classes, codes = np.unique(self.flatten(y), return_inverse=True)
        has_tag = np.zeros((len(y), len(classes)), dtype=bool)
        has_tag[self.spans(y).owners(), codes] = True
        return rarest_class(has_tag)

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Add entity F1 where the tags mark entities."""
        metrics = super().metrics(y, outputs, classes)
        if OUTSIDE in self.flatten(y).tolist():
            predicted = self.map(lambda P: self.decode(P, classes), outputs)
            metrics["entity_f1"] = entity_f1(y, predicted)
        return metrics

    def spans(self, X: Rows) -> Spans:
        """Return where each sentence's words lie."""
        return Spans(map(len, X))

    def flatten(self, y: Labels) -> Labels:
        """Return all tags end to end."""
        return check_labels(list(chain.from_iterable(y)))

    def group(self, values: NDArray[Any], X: Rows) -> list[Any]:
        """Return a list of tags, or an array of probabilities, for each sentence."""
        return [part.tolist() if part.ndim == 1 else part for part in self.spans(X).split(values)]

    def map(self, function: Callable[[Any], Any], values: Any) -> list[Any]:
        """Apply a function of the words' values to each sentence's."""
        return self.group(function(self.ungroup(values)), values)

    def ungroup(self, values: Any) -> Any:
        """Return the words' values end to end."""
        return np.concatenate(values)


class TagSequences(WordTags):
    """Tags that are predicted together. Entities may come in any scheme, and go back as BIO.

    The declared classes are tags, or the entities' types.
    """

    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return a list of tags per sentence, all among the declared classes."""
        tags = super().check(y, n_rows, name)
        if classes is not None:
            tag_set = self.tag_set(tags, classes)
            _check_declared(list(map(tag_set.spelled, tags)), tag_set.names, name)
        return tags

    def tag_set(self, y: Labels, declared: Any = None) -> TagSet:
        """Return the tags to predict, given the labels and any declared classes."""
        seen = np.unique(self.flatten(y)).tolist()
        names = seen if declared is None else check_classes(declared).tolist()
        are_strings = all(isinstance(name, str) for name in names)
        # A type may look like a tag, as B-cell does. But no list of types has O or an I- in it, nor
        # a tag of the labels.
        are_tags = declared is None or any(str(name)[:2] in (OUTSIDE, "I-") for name in names)
        are_tags |= marks_entities(set(names).intersection(seen))
        if are_strings and not are_tags and (not seen or marks_entities(seen)):
            return TagSet.of_types(names)
        if not names or marks_entities(names):
            return TagSet.of_types(entity_types(names))
        return TagSet(check_classes(names), marks_entities=False)

    def classes(self, y: Labels, declared: Any = None) -> Labels:
        """Return the tags to predict, sorted."""
        return self.tag_set(y, declared).names

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Judge each word's BIO tag, and the entities of the valid sequences."""
        tag_set = TagSet(classes, marks_entities(classes.tolist()))
        spelled = self.check(list(map(tag_set.spelled, y)), len(y))
        metrics = super().metrics(spelled, outputs, classes)
        if "entity_f1" in metrics:
            metrics["entity_f1"] = entity_f1(y, list(map(tag_set.decode, outputs)))
        return metrics


def _raise_with_position(rows: list[list[Any]], name: str) -> None:
    first = next(row for row in rows if row)[:1]
    for position, row in filter(itemgetter(1), enumerate(rows)):
        try:
            join_labels(check_labels(first, name="it"), check_labels(row, name="it"))
        except ValueError as error:
            raise ValueError(
                f"{name} has a bad tag in the sentence at position {position}: {error}"
            ) from None


def _check_declared(rows: list[list[Any]], classes: Labels, name: str) -> None:
    known = set(classes.tolist())
    for position, row in enumerate(rows):
        if not known.issuperset(row):
            encode(np.array(row), classes, f"{name}[{position}]")  # Raises.
