"""A DataFrame as rows: a text column, feature columns beside it, and columns of weak labels."""

import logging
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype, is_timedelta64_dtype

from modal_bemps.labels.cells import plain_label
from modal_bemps.rows.containers import Positions, Rows, as_rows, count, take
from modal_bemps.tables.cells import as_text, folded
from modal_bemps.tables.dates import is_day_first

logger = logging.getLogger(__name__)

_N_INSPECTED = 1000
"""So many of a column's first cells show whether it holds numbers or sentences."""


@dataclass(frozen=True)
class Table:
    """Rows, split by what their columns are for."""

    main: Rows
    """What the encoders read: the texts or images, or else the feature columns."""
    features: pd.DataFrame
    """The feature columns beside the texts or images. There may be none."""
    guesses: pd.DataFrame
    """The weak-label columns, as they were given. There may be none."""

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(self.guesses)

    def __getitem__(self, positions: Positions) -> "Table":
        """Return the rows at these positions."""
        parts = (self.main, self.features, self.guesses)
        return Table(*(take(part, positions) for part in parts))


def main_part(rows: Rows) -> Rows:
    """Return what the encoders read of a table, and other rows as they are."""
    return rows.main if isinstance(rows, Table) else rows


@dataclass(frozen=True)
class TableLayout:
    """What each column of a user's DataFrame is for."""

    text_column: Hashable | None
    feature_columns: list[Hashable]
    weak_label_columns: list[Hashable]

    @classmethod
    def of(cls, frame: pd.DataFrame, text_column: Hashable | None, weak_label_columns: Any) -> Self:
        """Give each column its role. Any that is not the text or a weak label is a feature."""
        weak = columns_named(weak_label_columns)
        if not frame.columns.is_unique:
            repeated = frame.columns[frame.columns.duplicated()][0]
            raise ValueError(f"The table has two columns named {repeated!r}. Rename or drop one.")
        _check_has_columns(frame, weak, "The table", "weak_label_columns")
        others = [name for name in frame.columns if name not in weak]
        if text_column is None:
            text_column = _find_text_column(frame, others)
        elif text_column in weak:
            raise ValueError(f"The column {text_column!r} can't be both texts and weak labels.")
        else:
            _check_has_columns(frame, [text_column], "The table", "text_column")
        features = [name for name in others if name != text_column]
        if text_column is None and not features:
            raise ValueError("The table has only weak labels. Add the rows' texts or features.")
        return cls(text_column, features, weak)

    def check_features(self, frame: pd.DataFrame) -> None:
        """Refuse a column that was surely not meant as a feature."""
        for name in self.feature_columns:
            if folded(str(name)) in ("label", "labels"):
                raise ValueError(
                    f"The column {name!r} would be read as a feature. Drop it or, if it holds "
                    "guesses, name it in weak_label_columns."
                )
            if self.text_column is None and _holds_sentences(frame[name]):
                raise ValueError(
                    f"The table has no column named text, and {name!r} seems to hold texts. "
                    f"Pass text_column={name!r}."
                )

    def split(self, X: Rows, name: str) -> Table:
        """Return the rows by role. They may lack weak labels, and be texts alone if those do."""
        X = as_rows(X, name)
        if not isinstance(X, pd.DataFrame):
            if self.feature_columns and count(X):
                raise TypeError(
                    f"{name} must be a DataFrame with the columns {self._needed!r:.200}, got "
                    f"{type(X).__name__}."
                )
            empty = pd.DataFrame(index=range(count(X)))
            features = empty.reindex(columns=self.feature_columns)
            return Table(X, features, empty.reindex(columns=self.weak_label_columns))
        X = self.completed(X)
        _check_has_columns(X, self._needed, name, "the model")
        guesses = X[self.weak_label_columns]
        features = X[self.feature_columns]
        if self.text_column is None:
            return Table(features, X[[]], guesses)
        return Table(X[self.text_column], features, guesses)

    def completed(self, X: Rows) -> pd.DataFrame:
        """Return a table or texts with the columns spelled as here, and blanks for weak labels."""
        if not isinstance(X, pd.DataFrame):
            X = pd.DataFrame({self.text_column: pd.Series(list(X), dtype=object)})
        missing = [name for name in self._needed + self.weak_label_columns if name not in X]
        if not missing:
            return X
        spellings = {folded(str(name)): name for name in missing}
        X = X.rename(columns=lambda name: spellings.get(folded(str(name)), name))
        blank = [name for name in self.weak_label_columns if name not in X]
        return X.reindex(columns=[*X.columns, *blank]) if blank else X

    @property
    def _needed(self) -> list[Hashable]:
        texts = [] if self.text_column is None else [self.text_column]
        return texts + self.feature_columns


def columns_named(names: Any) -> list[Hashable]:
    """Return the columns that an argument names: none, one or several."""
    if names is None:
        return []
    is_list = isinstance(names, Iterable) and not isinstance(names, str)
    return list(dict.fromkeys(names)) if is_list else [names]


def is_mixed(frame: pd.DataFrame) -> bool:
    """Tell whether a DataFrame is more than one column of texts, and more than numbers."""
    return frame.shape[1] > 1 and not all(_holds_floats(column) for _, column in frame.items())


def _holds_floats(column: pd.Series) -> bool:
    if is_datetime64_any_dtype(column):
        return False
    cells = column.iloc[:_N_INSPECTED].dropna().astype(object)
    return is_numeric_dtype(column) or bool(pd.to_numeric(cells, errors="coerce").notna().all())


def _holds_sentences(column: pd.Series) -> bool:
    cells = column.iloc[:_N_INSPECTED].tolist()
    sentences = {cell for cell in cells if isinstance(cell, str) and len(cell.split()) > 2}
    return len(sentences) > len(cells) / 2


def _find_text_column(frame: pd.DataFrame, names: list[Hashable]) -> Hashable | None:
    """Return the column named text in any letter case, or else a lone column of strings."""
    named_text = [name for name in names if folded(str(name)) == "text"]
    if named_text:
        return "text" if "text" in named_text else named_text[0]
    is_lone_text = len(names) == 1 and not _holds_floats(frame[names[0]])
    return names[0] if is_lone_text else None


def _check_has_columns(frame: pd.DataFrame, names: list[Hashable], what: str, source: str) -> None:
    for name in names:
        if name not in frame.columns:
            raise ValueError(
                f"{what} lacks the column {name!r} of {source}. It has "
                f"{list(frame.columns)!r:.200}."
            )


_MAX_CATEGORIES = 50
_MIN_ROWS_TO_COMPARE = 20
_MIN_READABLE_SHARE = 0.9
"""With this share of its cells numbers or dates, a column's other cells are gaps."""
_UNIT = re.compile(r"[\s'%$\u20ac\u00a3\u00a5]")
_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_DATE = re.compile(r"\d+([-/.]) ?\d+\1 ?\d+|\d+\W+[A-Za-z]{3,9}\W+\d+|[A-Za-z]{3,9}\W+\d+\W+\d{4}")


@dataclass(frozen=True)
class NumberColumn:
    """A column of numbers or dates. A gap gets the median, and a mark if the rows had gaps."""

    notation: str
    """What settles cells such as 1,250 and 01/02/2030: ".", ",", "day first" or "month first"."""
    median: float
    has_gaps: bool

    @classmethod
    def fit(cls, column: pd.Series) -> Self | None:
        """Return None if the column holds neither numbers nor dates."""
        texts = [text for text in map(_category, column.tolist()) if text]
        notations = [_decimal_mark(texts)]
        if _are_dates(texts):
            notations.insert(0, "day first" if is_day_first(texts, column.name) else "month first")
        for notation in notations:
            values = _as_numbers(column, notation)
            known = values[~np.isnan(values)]
            if len(known) and len(known) >= _MIN_READABLE_SHARE * len(texts):
                if len(known) < len(texts):
                    _notice(f"Some cells of the column {column.name!r} are no number: gaps.")
                return cls(notation, float(np.median(known)), len(known) < len(values))
        return None

    def __call__(self, column: pd.Series) -> NDArray[np.float64]:
        """Return the numbers, [n, 1], or with the marks, [n, 2]."""
        values = _as_numbers(column, self.notation)
        is_gap = np.isnan(values)
        filled = np.where(is_gap, self.median, values)
        return np.column_stack([filled, is_gap] if self.has_gaps else [filled])


@dataclass(frozen=True)
class CategoryColumn:
    """A column of categories, in any letter case. The commonest get an indicator each."""

    categories: list[str]

    @classmethod
    def fit(cls, column: pd.Series) -> Self:
        """Find the categories that two rows or more have."""
        counts = pd.Series(map(_category, column.tolist()), dtype=object).value_counts()
        ranked = counts.sort_index().sort_values(ascending=False, kind="stable")
        common = ranked[ranked > 1].iloc[:_MAX_CATEGORIES]
        if len(column) > _MAX_CATEGORIES and common.sum() < len(column) / 10:
            _notice(
                f"The column {column.name!r} is left out: it holds neither numbers, nor dates such "
                "as 2030-12-31, nor categories. If it holds texts, join it to the text column."
            )
            return cls([])
        return cls(common.index.tolist())

    def __call__(self, column: pd.Series) -> NDArray[np.float64]:
        """Return the indicators, [n, categories]."""
        cells = [_category(cell) for cell in column.tolist()]
        positions = pd.Index(self.categories, dtype=object).get_indexer(cells)
        return (positions[:, None] == np.arange(len(self.categories))).astype(np.float64)


@dataclass(frozen=True)
class ColumnEncoder:
    """Turns feature columns into a matrix of numbers."""

    columns: list[NumberColumn | CategoryColumn]

    @classmethod
    def fit(cls, frame: pd.DataFrame) -> Self:
        """Read each column as numbers if it can be, unless pandas has it as categories."""
        columns: list[NumberColumn | CategoryColumn] = []
        for _, column in frame.items():
            is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
            numbers = None if is_categorical else NumberColumn.fit(column)
            columns.append(numbers or CategoryColumn.fit(column))
        return cls(columns)

    def transform(self, frame: pd.DataFrame) -> NDArray[np.float64]:
        """Return the matrix, [n, d]. If no column is of use, it is one column of zeros."""
        blocks = [encode(frame.iloc[:, at]) for at, encode in enumerate(self.columns)]
        matrix = np.hstack(blocks)
        return matrix if matrix.shape[1] else np.zeros((len(frame), 1))


def _category(cell: object) -> str:
    return folded(plain_label(as_text(cell)))


def _are_dates(cells: list[str]) -> bool:
    """Tell whether most cells are dates in either order, and not codes such as 40-47-84."""
    dates = [cell for cell in cells if _DATE.match(cell)]
    if len(dates) <= len(cells) / 2:
        return False
    seconds = _as_numbers(pd.Series(dates[:_N_INSPECTED], dtype=object), "month first")
    return bool(np.isnan(seconds).mean() < 0.5)


def _decimal_mark(cells: list[str]) -> str:
    """Return the mark that a column's clear cells show. One stray cell doesn't decide."""
    numbers = [_UNIT.sub("", cell) for cell in cells if re.search("[.,]", cell)]
    marks = [_own_decimal_mark(number) for number in numbers]
    return "," if marks.count(",") > max(marks.count("."), len(marks) / 10) else "."


def _own_decimal_mark(number: str) -> str | None:
    """Return the decimal mark that a number shows, by having it or by grouping with the other."""
    marks = re.findall("[.,]", number)
    if not marks or _AMBIGUOUS.fullmatch(number):
        return None
    is_grouping = marks.count(marks[-1]) > 1
    return {".": ",", ",": "."}[marks[-1]] if is_grouping else marks[-1]


def _as_numbers(column: pd.Series, notation: str) -> NDArray[np.float64]:
    """Return a column's numbers, or its dates in seconds. Any other cell is NaN."""
    if is_timedelta64_dtype(column):
        values = column.dt.total_seconds()
    elif is_numeric_dtype(column):
        values = column
    elif notation in (".", ","):
        spelled = [_with_decimal_point(as_text(cell), notation) for cell in column.tolist()]
        values = pd.to_numeric(pd.Series(spelled, dtype=object), errors="coerce")
    else:
        texts = column.map(as_text).astype(object).str.strip()
        dates = pd.to_datetime(texts, errors="coerce", utc=True, format="ISO8601")
        others = texts.where(dates.isna() & texts.str.match(_DATE))
        dayfirst = notation == "day first"
        dates = dates.fillna(
            pd.to_datetime(others, errors="coerce", utc=True, format="mixed", dayfirst=dayfirst)
        )
        values = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    numbers = values.to_numpy(np.float64, na_value=np.nan)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _with_decimal_point(cell: str, columns_mark: str) -> str:
    """Return a number without its unit and its digit grouping."""
    number = _UNIT.sub("", cell).replace("\N{MINUS SIGN}", "-")
    number = re.sub(r"^\((.*)\)$", r"-\1", number)  # As accountants write it.
    group_mark = "." if (_own_decimal_mark(number) or columns_mark) == "," else ","
    return number.replace(group_mark, "").replace(",", ".")


def notice_labels_among_features(table: Table, y: Any) -> None:
    """Point out a feature that is the labels themselves, which new rows won't have."""
    if len(table) < _MIN_ROWS_TO_COMPARE or np.ndim(y) != 1:
        return
    features = table.main if isinstance(table.main, pd.DataFrame) else table.features
    for name, column in features.items():
        if column.astype(object).where(column.notna()).tolist() == y.tolist():
            _notice(f"The column {name!r} is read as a feature, and equals the labels. Drop it.")


@lru_cache(maxsize=64)
def _notice(message: str) -> None:
    """Log a warning once, and not in every round."""
    logger.warning("%s", message)
