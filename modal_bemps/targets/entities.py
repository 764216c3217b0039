"""Entity-level F1, as the CoNLL shared tasks count it: the span and the type must both be right."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

OUTSIDE = "O"

_PREFIXED = re.compile(r"([BIMELSU])(?:$|[-_])(.*)", re.DOTALL)
_OPENS, _CLOSES = "BSU", "ELSU"


def entity_f1(truth: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]) -> float:
    """Return the F1 over all sentences' entities. It is 0 where there is none."""
    real, found = (
        {(position, *entity) for position, tags in enumerate(rows) for entity in entities(tags)}
        for rows in (truth, predicted)
    )
    return 2 * len(real & found) / max(1, len(real) + len(found))


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield (type, start, stop) from tags in IO, IOB1, IOB2, BIOES, BMES or BILOU, or bare types.

    >>> list(entities(["I-PER", "I-PER", "B-PER", "O", "LOC"]))
    [('PER', 0, 2), ('PER', 2, 3), ('LOC', 4, 5)]
    """
    start, parts = 0, [_parts(tag) for tag in [*tags, OUTSIDE]]
    for stop, ((prefix, kind), (next_prefix, next_kind)) in enumerate(pairwise(parts), 1):
        if kind != next_kind or prefix in _CLOSES or next_prefix in _OPENS:
            if kind != OUTSIDE:
                yield kind, start, stop
            start = stop


def _parts(tag: str) -> tuple[str, str]:
    match = _PREFIXED.fullmatch(tag)
    return (match[1], match[2]) if match else ("I", tag)
