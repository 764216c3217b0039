"""A column of labels as a whole, where the other cells decide what one cell means."""

import json
import re
from collections.abc import Sequence
from typing import Literal, TypeAlias

import pandas as pd

from modal_bemps.labels.cells import is_empty_list, plain_label, split_labels
from modal_bemps.labels.finders import NONE, Kind, labels_among
from modal_bemps.labels.names import check_classes, classes_among
from modal_bemps.tables.cells import folded
from modal_bemps.tables.problems import Problems
from modal_bemps.tables.records import CLASS_NAMES
from modal_bemps.tables.references import EXCLUDE, INCLUDE

EmptyLists: TypeAlias = Literal["none", "open"] | None

_MARK = r"""["']?(?:[01](?:\.0*)?|true|false)["']?"""
_VECTOR = re.compile(
    rf"[\[(] *{_MARK}(?:(?:, *| +){_MARK})+ *[\])]|{_MARK}(?:[,;| ] *{_MARK}){{2,}}", re.IGNORECASE
)
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(
    r"([+-]?[1-9][0-9]{0,2}([.,'\s])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)([.,])[0-9]+)?"
)


def label_cells(
    table: pd.DataFrame,
    column: str,
    kind: Kind,
    classes: Sequence[str] | None,
    problems: Problems,
    empty_lists: EmptyLists = None,
) -> pd.Series:
    """Return the column's cells, spelled so that each can be read by itself."""
    if empty_lists not in (None, "none", "open"):
        raise ValueError(f'empty_lists must be "none" or "open", got {empty_lists!r}.')
    cells = table[column]
    if kind == "number":
        return _as_plain_numbers(cells, problems)
    names = listed_classes(table, column)
    if names and not (classes and _are_numbers(classes) and not _are_numbers(names)):
        cells = _replaced(cells, {cell: _named(cell, names) for cell in cells.unique()})
    if classes:
        cells = _replaced(cells, {cell: _synonym(cell, classes) for cell in cells.unique()})
    lists = _as_lists(cells, classes, problems)
    if kind != "multi_label":
        return lists
    if empty_lists is None:
        _check_empty_lists(cells, problems)
    empty = filter(is_empty_list, lists.unique())
    return _replaced(lists, dict.fromkeys(empty, "" if empty_lists == "open" else NONE))


def listed_classes(table: pd.DataFrame, column: str | None) -> list[str]:
    """Return the classes that a file's own metadata gives a column."""
    names = table.attrs.get(CLASS_NAMES, {}).get(column, [])
    return check_classes(names, "The file's own list of classes")


def classes_in(cells: pd.Series, kind: Kind) -> list[str]:
    """Return the classes that a column shows."""
    if kind != "class":
        return labels_among(cells) if kind == "multi_label" else []
    return without_joined(classes_among(cells.tolist()))


def without_joined(names: list[str]) -> list[str]:
    """Drop a name such as a;b, if a or b is also seen alone or in another such name."""
    own, parts = set(map(folded, names)), {name: split_labels(name) for name in names}
    counts = pd.Series([folded(p) for each in parts.values() for p in set(each)]).value_counts()

    def is_joined(name: str) -> bool:
        keys = list(map(folded, parts[name]))
        is_shared = "," not in name and any(counts[key] > 1 for key in keys)
        return len(keys) > 1 and (set(keys) <= own or is_shared)

    return [name for name in names if not is_joined(name)]


def _replaced(cells: pd.Series, new: dict[str, str]) -> pd.Series:
    return cells.map(lambda cell: new.get(cell, cell)).astype(object)


def _are_numbers(classes: Sequence[str]) -> bool:
    return all(map(str.isdecimal, classes))


def _named(cell: str, names: list[str]) -> str:
    """Hugging Face numbers the classes from 0, and gives a row with no label -1."""
    by_number = {str(number): name for number, name in enumerate(names)} | {"-1": ""}
    if cell.startswith("["):
        return json.dumps([by_number.get(each, each) for each in split_labels(cell)])
    return by_number.get(cell, cell)


def _synonym(cell: str, classes: Sequence[str]) -> str:
    if plain_label(cell) == "-1" and _are_numbers(classes):  # scikit-learn's mark for no label.
        return ""
    for words in (INCLUDE, EXCLUDE):
        fits = [name for name in classes if folded(name) in words]
        if cell == words[0] and len(fits) == 1:
            return fits[0]
    return cell


def _as_lists(cells: pd.Series, classes: Sequence[str] | None, problems: Problems) -> pd.Series:
    """Spell out vectors of 0 and 1, unless they are lists of the classes 0 and 1."""
    vectors = {
        cell: [mark[0] in "1tT" for mark in re.findall(r"\w[\w.]*", cell)]
        for cell in cells.unique()
        if _VECTOR.fullmatch(cell.strip())
    }
    has_other_lists = any(plain_label(cell) and cell not in vectors for cell in cells.unique())
    if all(sorted(marks) == [False, True] for marks in vectors.values()):
        are_listed = has_other_lists or all(marks[1] for marks in vectors.values())
        if are_listed and {"0", "1"} <= set(classes or "01" * has_other_lists):
            return cells
    for cell, marks in vectors.items():
        if len(marks) != len(classes or ()):
            problems.add(
                (cells == cell).idxmax(),
                f"{cell[:60]} is a 0 or 1 for each of {len(marks)} classes. Name that many, in "
                "their order, with --classes.",
            )
    problems.raise_any()
    lists = {
        cell: json.dumps([name for name, has in zip(classes or (), marks, strict=True) if has])
        for cell, marks in vectors.items()
    }
    return _replaced(cells, lists)


def _check_empty_lists(cells: pd.Series, problems: Problems) -> None:
    """Many tools write [] for a row that nobody has seen. Blank cells show that it doesn't."""
    empty = [cell for cell in cells.unique() if "[]" in cell and is_empty_list(cell)]
    if empty and all(map(str.strip, cells.unique())):
        is_empty = cells.isin(empty)
        problems.add(
            is_empty.idxmax(),
            f"an empty list, as {is_empty.sum():,} of the rows have, could mean that no class "
            "applies or that the row is not labelled yet. Pass --empty-lists none, or open.",
        )


def _as_plain_numbers(cells: pd.Series, problems: Problems) -> pd.Series:
    """1,250 and 1.250 go by the decimal mark that the other cells show."""
    numbers = {cell: cell.strip() for cell in cells.unique()}
    unclear = [cell for cell, number in numbers.items() if _EITHER.fullmatch(number)]
    marks, plain = set(), {}
    for cell in numbers.keys() - unclear:
        if grouped := _GROUPED.fullmatch(number := numbers[cell]):
            marks.add(grouped[3] or {".": ",", ",": "."}.get(grouped[2]))
            plain[cell] = number.replace(grouped[2], "").replace(",", ".")
        elif found := re.fullmatch(r"[+\-\u2212]?[0-9]*([.,])[0-9]+", number):
            marks.add(found[1])
    # Typed cells and our exports have a decimal point, and people may type a comma beside them.
    for cell in unclear:
        if marks == {","} and not plain and "." in cell and not numbers[cell].endswith("0"):
            marks.add(".")
    decimal = "".join(sorted(filter(None, marks)))
    for cell in unclear:
        number = numbers[cell]
        if len(decimal) == 1:
            plain[cell] = (
                number.replace(",", ".") if decimal in number else re.sub("[.,]", "", number)
            )
        elif decimal or "," in number:
            cause = f"the label {number!r} could be two numbers. Write all with a decimal point."
            problems.add((cells == cell).idxmax(), cause)
    problems.raise_any()
    return _replaced(cells, plain)
