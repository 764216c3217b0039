"""modAL's own ActiveLearner, unmodified, under whichever release is installed."""

import inspect
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from formulas import Table, random_votes
from modAL.models import ActiveLearner
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils import check_X_y

from modal_bemps import ClassifierCommittee, bemps_coremse, random_sampling

pytestmark = pytest.mark.modal
NEWER = "return_metrics" in inspect.signature(ActiveLearner.query).parameters


def objects(rows):
    return np.array(rows, dtype=object)


@pytest.mark.parametrize("container", [list, objects, np.array])
def test_query_teach_query(reviews, container):
    texts, labels = reviews
    committee = ClassifierCommittee(
        make_pipeline(TfidfVectorizer(), LogisticRegression()), random_state=0
    )
    learner = ActiveLearner(committee, bemps_coremse, container(texts[:20]), container(labels[:20]))
    pool = container(texts[20:])
    first, batch = learner.query(pool, n_instances=10)
    assert list(batch) == [texts[20 + position] for position in first]
    learner.teach(batch, [labels[20 + position] for position in first])
    assert len(learner.X_training) == 30
    assert set(learner.query(pool, n_instances=10)[0]) != set(first)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_strategy_runs_once(size):
    table = Table(random_votes(20))
    positions, rows = ActiveLearner(table, bemps_coremse).query(table.pool, n_instances=size)
    assert (positions.shape, rows.shape, table.calls) == ((size,), (size, 1), 1)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_strategy_runs_once_when_it_raises_and_a_retry_runs_again(error):
    class FailsOnce(Table):
        def vote_proba(self, X):
            votes = super().vote_proba(X)
            if self.calls == 1:
                raise error("first call")
            return votes

    table = FailsOnce(random_votes(20))
    learner = ActiveLearner(table, bemps_coremse)
    retried = None
    try:
        learner.query(table.pool)
    except error:
        assert table.calls == 1
        retried, _ = learner.query(table.pool, n_instances=2)
    assert (len(retried), table.calls) == (2, 2)


def test_only_a_stock_learner_of_the_newer_release_gets_the_pair():
    table = Table(random_votes(20))
    assert isinstance(bemps_coremse(table, table.pool, 2), np.ndarray)
    result = bemps_coremse(ActiveLearner(table), pd.Series(range(20)).to_frame(), 2)
    assert isinstance(result, tuple if NEWER else np.ndarray)


WORDS = list("abcdefgh")
GRID = np.arange(48.0).reshape(8, 6)


@pytest.mark.parametrize(
    ("pool", "refused"),
    [
        (tuple(WORDS), True),
        (pd.Series(WORDS, index=range(8)[::-1]), True),
        (pd.Series(WORDS, index=WORDS), True),
        (pd.Series(WORDS).drop(2), True),
        ([["a"], ["b", "c"], ["d"]], True),
        ([["a", 1], ["b", 2], ["c", 3]], True),
        (pd.Series(WORDS), not NEWER),
        (pd.array(WORDS, dtype="string"), not NEWER),
        (torch.tensor(GRID), not NEWER),
        (pd.DataFrame(GRID), NEWER),
        (pd.DataFrame(GRID, index=range(8)[::-1]).add_prefix("x"), False),
        (sparse.coo_matrix(GRID), False),
        (GRID.tolist(), False),
    ],
)
def test_a_pool_is_refused_only_where_modal_would_go_wrong(pool, refused):
    learner = ActiveLearner(LogisticRegression(), random_sampling)
    if refused:
        with pytest.raises(TypeError, match=r"Use modal_bemps\.ActiveLearner"):
            learner.query(pool, n_instances=2)
        return
    positions, rows = learner.query(pool, n_instances=2)
    dense = [
        x.toarray() if sparse.issparse(x) else np.array(x.tolist() if torch.is_tensor(x) else x)
        for x in (rows, pool)
    ]
    np.testing.assert_array_equal(dense[0], dense[1][positions])


def test_a_refusal_comes_before_any_scoring():
    table = Table(random_votes(8))
    with pytest.raises(TypeError, match="modAL's own learner"):
        ActiveLearner(table, bemps_coremse).query(tuple(table.pool))
    assert table.calls == 0


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_list_that_modal_would_blow_up_gets_a_warning():
    learner = ActiveLearner(LogisticRegression(), random_sampling)
    with pytest.raises(UserWarning, match=r"20\.0 GB"):
        learner.query(["short"] * 99_999 + ["x" * 50_000])


@pytest.mark.parametrize("imports", ["modal_bemps, modAL", "modAL, modal_bemps"])
def test_importing_patches_modal_in_either_order(imports):
    code = f"""
import {imports}
from sklearn.naive_bayes import GaussianNB
learner = modAL.ActiveLearner(GaussianNB()).fit([[0], [1]], [0, 0])
learner.teach([[8], [9]], [1, 1])
print(learner.estimator.theta_.tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[[0.5], [8.5]]\n"


def test_scikit_learn_is_not_patched():
    assert check_X_y.__module__ == "sklearn.utils.validation"
