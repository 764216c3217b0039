"""An LLM's answers: what is plain is matched, and nothing else ever is."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.guesses import GuessParser
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.labels.numbers import NumericLabel

CLASSES = ["lost_card", "refund", "C++", "1", "reverted?"]


@pytest.mark.parametrize(
    ("cell", "label"),
    [
        ("REFUND", "refund"),
        (" Refund.\n", "refund"),
        ('"refund".', "refund"),
        ("**Refund**", "refund"),
        ("Label: refund", "refund"),
        ("**Answer:** Lost card!", "lost_card"),
        ("lost-card", "lost_card"),
        ('{"label": "Refund", "score": 0.9}', "refund"),
        ({"label": "refund"}, "refund"),
        (["refund"], "refund"),
        ("c++.", "C++"),
        ("Reverted", "reverted?"),
        (1.0, "1"),
        *(
            (cell, None)
            for cell in ("not refund", "refund or lost card", "C#", "-1", "Not: refund")
        ),
        *((cell, None) for cell in ("", ".", "NA", None, np.nan, pd.NA, "{" * 1500, "[" * 1500)),
    ],
)
def test_one_class(cell, label):
    assert GuessParser(ClassLabel(), CLASSES).parse(cell) == label


@pytest.mark.parametrize(
    ("cell", "label"),
    [
        ("Refund, lost card.", "lost_card;refund"),
        ({"refund", "lost_card"}, "lost_card;refund"),
        (["refund", "weather"], "refund"),
        (np.array([0, 1, 1, 0, 0]), "C++;refund"),
        ([], "(none)"),
        (set(), "(none)"),
        ("None.", "(none)"),
        ("weather", None),
        ("", None),
    ],
)
def test_several_labels(cell, label):
    assert GuessParser(MultiLabel(), CLASSES).parse(cell) == label


def test_a_rules_truth_values_are_the_classes_0_and_1():
    assert GuessParser(ClassLabel(), ["0", "1"]).parse_column(pd.Series([True, False])) == [
        "1",
        "0",
    ]
    assert GuessParser(ClassLabel(), ["false", "true"]).parse(1.0) == "true"
    assert GuessParser(ClassLabel(), ["0", "1", "2"]).parse(True) is None


def test_numbers():
    cells = pd.Series(["4.", "Score: -0,5", ".5", 3, "4/5", "about 4", None, np.inf])
    values = GuessParser(NumericLabel(), []).matrix(cells)
    np.testing.assert_array_equal(values[:, 0], [4, -0.5, 0.5, 3, *[np.nan] * 4])


@given(st.text())
def test_any_text_is_a_class_or_blank(text):
    assert GuessParser(ClassLabel(), CLASSES).parse(text) in [*CLASSES, None]


def test_unmatched_cells_are_counted_and_empty_ones_are_not(caplog):
    cells = pd.Series(["refund", "I can't say.", "", None, "maybe"], name="llm")
    GuessParser(ClassLabel(), CLASSES).notice_unmatched(cells)
    assert "Of 5 cells in the column 'llm', 2 are no class" in caplog.text
