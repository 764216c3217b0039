"""A number per row."""

import math
import re
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from modal_bemps.labels import estimates
from modal_bemps.labels.arrays import Labels, check_length, one_per_row
from modal_bemps.labels.base import LabelColumn, LabelKind, Outputs, Predictions
from modal_bemps.labels.cells import plain_label, respelled
from modal_bemps.labels.estimates import Interval, SampleWeights
from modal_bemps.labels.names import ClassNames
from modal_bemps.rows.containers import Rows
from modal_bemps.tables.cells import Problems, as_number, unguarded

_STRATA = 5
_USUAL_ERRORS = 2.5
"""A number within so many times the RMSE is not doubted."""
_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(
    r"[+-]?[1-9][0-9]{0,2}(?P<group>[.,'\s])[0-9]{3}(?:(?P=group)[0-9]{3})*"
    r"(?:(?!(?P=group))(?P<decimal>[.,])[0-9]+)?"
)
_FRACTION = re.compile(r"[+\-\u2212]?[0-9]*(?P<decimal>[.,])[0-9]+")
_OTHER_MARK = {".": ",", ",": "."}
_MOVED = 0.25
"""A number has changed if it moved by this share of the predictions' standard deviation."""


class NumericLabel(LabelKind):
    """Checked labels are finite floats."""

    name = "number"
    is_numeric = True
    min_classes = 0
    needed_to_learn = "a label"
    metric = "RMSE"
    certainty_column = "spread"

    # Cells and labels

    def normalise(self, column: LabelColumn, problems: Problems) -> pd.Series:
        """Drop digit grouping. 1,250 and 1.250 go by the decimal mark that the other cells show."""
        cells = column.cells
        distinct = cells.unique()
        ambiguous = [cell for cell in distinct if _AMBIGUOUS.fullmatch(cell.strip())]
        marks, spellings = _read_clear_cells(set(distinct) - set(ambiguous))
        # Typed cells and our exports have a decimal point, and people may type a comma beside them.
        has_typed_point = any("." in cell and not cell.strip().endswith("0") for cell in ambiguous)
        if marks == {","} and not spellings and has_typed_point:
            marks.add(".")
        for cell in ambiguous:
            number = cell.strip()
            if len(marks) == 1:
                is_fraction = marks <= set(number)
                spellings[cell] = re.sub("[.,]", "." if is_fraction else "", number)
            elif marks or "," in number:
                cause = (
                    f"the label {number!r} could be two numbers. Write all with a decimal point."
                )
                problems.add((cells == cell).idxmax(), cause)
        problems.raise_any()
        return respelled(cells, spellings)

    def classes_among(self, cells: pd.Series) -> list[str]:
        """Return no class."""
        return []

    def parse(self, cell: str, classes: ClassNames) -> str | None:
        """Return the number in a cell, which may have a decimal point or a decimal comma."""
        text = plain_label(unguarded(cell.strip())).replace("\N{MINUS SIGN}", "-")
        text = re.sub(r"^([+-]?)(?=[.,][0-9])", r"\g<1>0", text)  # .5 is 0.5.
        text = re.sub(r"^([+-]?(?:0|[0-9]{4,})),", r"\1.", text)  # There, no comma groups digits.
        number = as_number(text)
        return number if number and math.isfinite(float(number)) else None

    def why_not(self, cell: str, classes: ClassNames) -> str:
        """Say what is expected."""
        if re.fullmatch(r"[+-]?[0-9]{1,3},[0-9]{3}", cell.strip()):
            return f"the label {cell!r} could be two numbers. Use a decimal point, or no comma."
        return f"the label {cell[:60]!r} is not a number such as 3 or -0.25."

    def classes_in(self, label: str) -> list[str]:
        """Return no class."""
        return []

    def renamed(self, label: str, new_name: Callable[[str], str | None]) -> str:
        """Return the number as it is."""
        return label

    def value(self, label: str) -> float:
        """Return the number."""
        return float(label)

    def vector(self, label: str, classes: Sequence[str]) -> NDArray[np.float64]:
        """Return the number as one output."""
        return np.array([float(label)])

    def exported(self, labels: pd.Series) -> pd.Series:
        """Return a column of floats."""
        return labels.astype(float)

    # y

    def check(self, y: Any, n_rows: int, name: str = "y", classes: Any = None) -> Labels:
        """Return a number per row."""
        values = one_per_row(y, name)
        check_length(len(values), n_rows, name)
        if values.dtype.kind == "c":
            raise ValueError(f"Complex data not supported: {name} must hold real numbers.")
        if values.dtype.kind not in "biuf":
            for position, value in enumerate(values.tolist()):
                if not isinstance(value, Real | np.bool_):
                    raise _not_a_number(name, position, value)
        values = values.astype(np.float64)
        bad = np.flatnonzero(~np.isfinite(values))
        if bad.size:
            raise _not_a_number(name, bad[0], values[bad[0]].item())
        return values

    def join(self, known: Labels, new: Labels) -> Labels:
        """Return ``known`` followed by ``new``."""
        return np.concatenate([known, new])

    def strata(self, y: Labels) -> Labels:
        """Return each number's fifth of the range, by rank."""
        ranks = pd.Series(y).rank(method="first").to_numpy(np.intp) - 1
        return ranks * _STRATA // len(y)

    def is_learnable(self, y: Labels) -> bool:
        """Tell whether there is a number: one is enough to predict from."""
        return len(y) > 0

    def classes(self, y: Labels, declared: Any = None) -> Labels:
        """Return no class."""
        return np.zeros(0)

    def codes(self, y: Labels, classes: Labels) -> NDArray[Any]:
        """Return the numbers themselves."""
        return y

    # A fitted model's outputs

    def outputs(self, model: Any, rows: Rows) -> Outputs:
        """Return the model's predictions as one column."""
        return model.predict(rows)[:, None]

    def predictions(self, model: Any, outputs: Outputs) -> Predictions:
        """Return the numbers, to the third digit of the model's ``label_scale_``."""
        digits = max(0, 2 - math.floor(math.log10(model.label_scale_)))
        labels = [as_number(f"{value:.{digits}f}") or str(value) for value in outputs[:, 0]]
        return Predictions(list(labels), [None] * len(labels))

    def prediction_columns(self, model: Any, rows: Rows, *, with_second: bool) -> dict[str, Any]:
        """Return the prediction, and the standard deviation of a label there."""
        means, spreads = model.predict(rows, return_std=True)
        return {"prediction": means, self.certainty_column: spreads}

    def doubts(self, model: Any, y: Any, outputs: Outputs) -> NDArray[np.float64]:
        """Return each label's distance from its prediction."""
        return np.abs(outputs[:, 0] - y)

    def least_doubt(self, doubts: Sequence[float]) -> float:
        """Return an error well above the usual ones."""
        return _USUAL_ERRORS * math.sqrt(np.mean(np.square(doubts)))

    # Scores

    def estimate(
        self, labels: Sequence[str], predicted: Sequence[str], weights: SampleWeights
    ) -> Interval:
        """Return the RMSE."""
        return estimates.rmse(list(map(float, labels)), list(map(float, predicted)), weights)

    def share_changed(self, before: Any, after: Any) -> float:
        """Return the share of rows whose prediction has moved noticeably."""
        old = np.ravel(before).astype(float)
        new = np.ravel(after).astype(float)
        return float(np.mean(np.abs(new - old) > _MOVED * new.std()))

    def metrics(self, y: Labels, outputs: Any, classes: Labels) -> dict[str, float]:
        """Return the RMSE and Pearson's correlation, which is 0 where either side is constant."""
        varies = np.ptp(y) > 0 and np.ptp(outputs) > 0
        return {
            "correlation": float(np.corrcoef(y, outputs)[0, 1]) if varies else 0.0,
            "rmse": float(np.sqrt(np.square(y - outputs).mean())),
        }


def _read_clear_cells(cells: set[str]) -> tuple[set[str], dict[str, str]]:
    """Return the decimal marks that the cells show, and how to spell those with grouped digits."""
    marks, spellings = set(), {}
    for cell in cells:
        number = cell.strip()
        grouped = _GROUPED.fullmatch(number)
        fraction = _FRACTION.fullmatch(number)
        if grouped:
            marks.add(grouped["decimal"] or _OTHER_MARK.get(grouped["group"], ""))
            spellings[cell] = number.replace(grouped["group"], "").replace(",", ".")
        elif fraction:
            marks.add(fraction["decimal"])
    return marks - {""}, spellings


def _not_a_number(name: str, position: int, value: object) -> ValueError:
    return ValueError(
        f"{name} must hold finite numbers, not NaN, infinity or text, but position {position} "
        f"holds {value!r:.60}."
    )
