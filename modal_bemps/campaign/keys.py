"""Which keys choose which class, in the terminal and in the browser."""

from collections.abc import Sequence

from modal_bemps.data.labels import plain_label

_SINGLE_KEYS = "123456789abcdefghijklmnoprtvwxyz"  # Without s, u and q.


def keys_for(classes: Sequence[str]) -> dict[str, str]:
    """Return a key per class while keys last, and beyond that numbers of equal length.

    A class named by a number has that number as its key.
    """
    digits = 1 if len(classes) <= len(_SINGLE_KEYS) else len(str(len(classes)))
    numbers = [f"{number:0{digits}}" for number in range(1, len(classes) + 1)]
    # Otherwise, among the classes 0, 1 and 2, the key 1 would give the label 0.
    spellings = [(plain_label(name), name) for name in classes] + [(n, n) for n in classes]
    own = {key.zfill(digits): name for key, name in spellings if key.isascii() and key.isdigit()}
    key_of = {name: key for key, name in own.items() if len(key) == digits}
    free = (key for key in (_SINGLE_KEYS if digits == 1 else numbers) if key not in own)
    return {key_of.get(name) or next(free): name for name in classes}
