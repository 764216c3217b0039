"""Entity-level F1, as the CoNLL shared tasks count it: the span and the type must both be right."""

from collections.abc import Iterable, Iterator, Sequence

OUTSIDE = "O"

_OPENS, _CLOSES = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-")


def entity_f1(truth: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]) -> float:
    """Return the F1 over all sentences' entities. It is 0 where there is none."""
    real, found = (
        {(position, *entity) for position, tags in enumerate(rows) for entity in entities(tags)}
        for rows in (truth, predicted)
    )
    return 2 * len(real & found) / max(1, len(real) + len(found))


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield (type, start, stop) from tags in IO, IOB1, IOB2, BIOES or BILOU, or bare types.

    >>> list(entities(["I-PER", "I-PER", "B-PER", "O", "LOC"]))
    [('PER', 0, 2), ('PER', 2, 3), ('LOC', 4, 5)]
    """
    start = 0
    for stop, (tag, following) in enumerate(zip(tags, [*tags[1:], OUTSIDE], strict=False), 1):
        if (
            _type(tag) != _type(following)
            or tag.startswith(_CLOSES)
            or following.startswith(_OPENS)
        ):
            if tag != OUTSIDE:
                yield _type(tag), start, stop
            start = stop


def _type(tag: str) -> str:
    return tag[2:] if tag.startswith(("I-", *_OPENS, *_CLOSES)) else tag
