"""How much of a large pool a round reads, so that no round waits for all of it to be encoded."""

import os

_LABELS_PER_STEP = 40


def max_rows_to_encode(n_labels: int, *, on_gpu: bool = False) -> int:
    """Return so many rows at first, and as many more for every 40 labels.

    This depends on the labels and not on what is cached, so that a seed still fixes the batch.
    """
    first = count_from_environment("MODAL_BEMPS_FIRST_ROWS") or (30_000 if on_gpu else 1800)
    return first + first * n_labels // _LABELS_PER_STEP


def count_from_environment(name: str) -> int | None:
    """Return a variable's whole number, or None if it is not set."""
    if not (value := os.environ.get(name)):
        return None
    if not value.isdecimal() or not int(value):
        raise ValueError(f"{name} must be a whole number above 0, got {value!r}.")
    return int(value)
