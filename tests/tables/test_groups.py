"""Grouping by a column as people type it."""

import pandas as pd
import pytest

from modal_bemps.tables.groups import groups_of


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%dT%H:%M", "%Y%m%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%y", "%d%b%Y", "%B %d, %Y"],
)
def test_dates_go_by_month(spelling):
    dates = pd.Series(pd.to_datetime(["1999-01-15", "2030-02-01", "2030-02-28"]))
    assert groups_of(dates.dt.strftime(spelling)).tolist() == ["1999-01", "2030-02", "2030-02"]


@pytest.mark.parametrize(
    "cells", [["1.2.10", "1.3.10", "10.2.11"], ["web"] * 30 + ["1/2/20"], ["2029", "2030"], ["May"]]
)
def test_other_values_stay(cells):
    assert groups_of(pd.Series(cells)).tolist() == cells


def test_letter_case_and_blanks():
    assert groups_of(pd.Series(["Web", " web", " "])).tolist() == ["Web", "Web", "(blank)"]


def test_ambiguous_dates_are_refused():
    with pytest.raises(ValueError, match="day or the month first"):
        groups_of(pd.Series(["01/02/2030", "03/04/2030"]))


def test_dates_that_read_alike_in_both_orders_are_grouped():
    assert groups_of(pd.Series(["01/01/2030", "02/02/2031"])).tolist() == ["2030-01", "2031-02"]
