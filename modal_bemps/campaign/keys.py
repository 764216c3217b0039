"""Which keys choose which class, in the terminal and in the browser."""

from collections.abc import Sequence

from modal_bemps.labels.cells import plain_label

_SINGLE_KEYS = "123456789abcdefghijklmnoprtvwxyz"  # Without s, u and q.
_MAX_DIGITS = 4


def new_keys(classes: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """Return keys for new classes: single ones while they last, or else numbers of equal length.

    A class named by a number has that number as its key, if it is free. No key starts another.
    """
    if taken:
        digits = min(map(len, taken))
    else:
        digits = 1 if len(classes) <= len(_SINGLE_KEYS) else len(str(len(classes)))
    # Otherwise, among the classes 0, 1 and 2, the key 1 would give the label 0.
    spellings = [(plain_label(name), name) for name in classes] + [(n, n) for n in classes]
    own = {key.zfill(digits): name for key, name in spellings if key.isascii() and key.isdigit()}
    starts = {key[:end] for key in taken for end in range(1, len(key) + 1)}
    keys = {name: key for key, name in own.items() if len(key) == digits and key not in starts}
    used = {*taken, *keys.values()}
    # Once the keys of one length run out, longer ones start with the zeros that were left free.
    candidates = [*_SINGLE_KEYS] * (digits == 1) + [
        f"{number:0{length}}"
        for length in range(max(2, digits), max(_MAX_DIGITS, digits) + 1)
        for number in range(1, 10**length)
    ]
    free = (
        key for key in candidates if not any(key[:end] in used for end in range(1, len(key) + 1))
    )
    for name in classes:
        if name not in keys and (key := next(free, None)):
            keys[name] = key
            used.add(key)
    return {name: keys[name] for name in classes if name in keys}
