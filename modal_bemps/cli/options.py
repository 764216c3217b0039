"""Options that several commands share."""

import argparse
import csv
from collections.abc import Sequence
from typing import Any

READING = {
    "encoding": "--encoding",
    "sheet_name": "--sheet",
    "header": "--no-header",
    "quotes": "--quotes or --no-quotes",
}
"""The flag of each option that says how to read a table."""


def add_reading(add: Any) -> None:
    """Add the options in ``READING`` with ``add``, which is an ``add_argument``."""
    add("--encoding", metavar="NAME", help="such as shift_jis; default: UTF-8, or Windows-1252")
    add("--sheet", dest="sheet_name", metavar="NAME", help="the workbook's sheet to read")
    add(
        "--no-header",
        dest="header",
        action="store_false",
        default=None,
        help="the first row is data, and columns go by their numbers from 1",
    )
    add(
        "--quotes",
        action=argparse.BooleanOptionalAction,
        help="quotes enclose cells, or are part of the texts; default: as the file shows",
    )


def add_kinds(add: Any) -> None:
    """Add the options that say what a label is."""
    add("--multi-label", action="store_true", default=None, help="a row has any number of classes")
    add("--numeric", action="store_true", default=None, help="a row's label is a number")


def add_device(add: Any) -> None:
    """Add the option that says where a model runs."""
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")


def class_names(text: str) -> list[str]:
    """Split a list of classes, in which a name with a comma has quotes around it."""
    return next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])


def pairs(texts: Sequence[str], flag: str) -> dict[str, str]:
    """Return the values of an option that is given as NAME=TEXT, any number of times."""
    if odd := [text for text in texts if "=" not in text]:
        raise ValueError(f"{flag} takes two parts with = between them, got {odd[0]!r}.")
    return dict(text.split("=", 1) for text in texts)


def with_classes_attached(argv: Sequence[str]) -> list[str]:
    """Spare argparse a list such as -1,0,1, which it would take for an option.

    >>> with_classes_attached(["--classes", "-1,0,1", "--seed", "1"])
    ['--classes=-1,0,1', '--seed', '1']
    """
    attached: list[str] = []
    for argument in argv:
        flag = attached[-1] if attached else ""
        lists = ("--classes", "--add-classes", "--remove-classes")
        takes_classes = flag[2:] and any(name.startswith(flag) for name in lists)
        if takes_classes and argument.startswith("-") and "," in argument:
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached
