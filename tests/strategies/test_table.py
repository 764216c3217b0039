"""The table of strategies is complete and true."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor

import modal_bemps as mb
from modal_bemps.strategies.table import ALL_STRATEGIES, STRATEGIES, strategy_named


def test_every_exported_strategy_has_a_row():
    exported = [name for name in mb.__all__ if ".strategies." in getattr(mb, name).__module__]
    assert sorted(row.function_name for row in ALL_STRATEGIES.values()) == sorted(exported)


def test_reading_the_table_imports_no_torch():
    code = "import sys, modal_bemps.strategies.table; print({'torch', 'sklearn'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_strategy_that_needs_an_argument_has_no_short_name():
    with pytest.raises(ValueError, match="must be one of 'cover'"):
        strategy_named("relevance")


@pytest.mark.parametrize("name", STRATEGIES)
def test_takes_numbers_tells_which_work_with_a_regressor(name):
    X = np.random.default_rng(0).random((30, 2))
    forest = RandomForestRegressor(5, random_state=0).fit(X[:10], X[:10, 0])
    if STRATEGIES[name].takes_numbers:
        assert len(set(strategy_named(name)(forest, X[10:], 3))) == 3
    else:
        with pytest.raises(TypeError, match=r"needs classes|for text only"):
            strategy_named(name)(forest, X[10:], 3)
