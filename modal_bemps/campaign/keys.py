"""Which keys choose which class, in the terminal and in the browser."""

from collections.abc import Iterator, Sequence

from modal_bemps.labels.cells import plain_label

_SINGLE_KEYS = "123456789abcdefghijklmnoprtvwxyz"  # Without s, u and q.
_MAX_DIGITS = 4


def new_keys(classes: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """Return keys for new classes: single ones while they last, or else numbers of equal length.

    A class named by a number has that number as its key, if it is free. No key starts another.
    """
    length = _key_length(len(classes), taken)
    keys = _own_numbers(classes, length, taken)
    used = {*taken, *keys.values()}
    unkeyed = [name for name in classes if name not in keys]
    for key in _candidates(length):
        if not unkeyed:
            break
        if used.isdisjoint(_prefixes(key)):
            keys[unkeyed.pop(0)] = key
            used.add(key)
    return {name: keys[name] for name in classes if name in keys}


def _key_length(n_classes: int, taken: Sequence[str]) -> int:
    if taken:
        return min(map(len, taken))
    if n_classes <= len(_SINGLE_KEYS):
        return 1
    return len(str(n_classes))


def _own_numbers(classes: Sequence[str], length: int, taken: Sequence[str]) -> dict[str, str]:
    """Return the keys of classes that are numbers. Or among 0, 1 and 2, the key 1 would give 0."""
    spellings = [(plain_label(name), name) for name in classes]
    spellings += [(name, name) for name in classes]  # Last, so that "1" wins over "1.0".
    owners = {}
    for spelling, name in spellings:
        if spelling.isascii() and spelling.isdigit():
            owners[spelling.zfill(length)] = name
    blocked = {prefix for key in taken for prefix in _prefixes(key)}
    return {name: key for key, name in owners.items() if len(key) == length and key not in blocked}


def _candidates(length: int) -> Iterator[str]:
    """Yield the keys of this length, and then longer ones, for the zeros that were left free."""
    if length == 1:
        yield from _SINGLE_KEYS
    for n_digits in range(max(2, length), max(_MAX_DIGITS, length) + 1):
        for number in range(1, 10**n_digits):
            yield f"{number:0{n_digits}}"


def _prefixes(key: str) -> list[str]:
    return [key[:end] for end in range(1, len(key) + 1)]
