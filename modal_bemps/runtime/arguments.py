"""Checks on single arguments, and on environment variables."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral, Real


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return ``value`` as an int, if it is a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def check_positive(name: str, value: object, maximum: float = math.inf) -> float:
    """Return ``value`` as a float, if it is finite, above 0 and at most ``maximum``."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number <= maximum and math.isfinite(number)):
        bound = f" and at most {maximum:g}" if math.isfinite(maximum) else ""
        raise ValueError(f"{name} must be a number above 0{bound}, got {value!r}.")
    return number


def check_fraction(name: str, value: object) -> float:
    """Return ``value`` as a float, if it lies from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}.")
    return float(value)


def check_accuracy(name: str, value: object) -> float:
    """Return ``value`` as a float, if it is an accuracy that a sample can show."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.95, got {value!r}.")
    return float(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> str:
    """Return ``value``, if it is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def count_from_environment(name: str) -> int | None:
    """Return a variable's whole number, or None if it is not set."""
    value = os.environ.get(name)
    if not value:
        return None
    if not value.isdecimal() or not int(value):
        raise ValueError(f"{name} must be a whole number above 0, got {value!r}.")
    return int(value)


def bytes_from_environment(name: str, default: float) -> int:
    """Return a variable's number of gigabytes, in bytes."""
    value = os.environ.get(name) or default
    with suppress(ValueError):
        gigabytes = float(value)
        if 0 <= gigabytes < math.inf:
            return int(gigabytes * 1e9)
    raise ValueError(f"{name} must be a number of gigabytes, 0 or more, got {value!r}.")
