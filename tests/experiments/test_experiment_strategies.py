"""A strategy that works in a learner works in an experiment, and picks the same rows."""

import copy
from functools import partial

import numpy as np
import pytest
from modAL.batch import uncertainty_batch_sampling
from modAL.disagreement import max_std_sampling
from modAL.uncertainty import uncertainty_sampling
from sklearn.datasets import make_blobs
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.naive_bayes import GaussianNB

from modal_bemps import ActiveLearner, ClassifierCommittee, expected_gain, margin_sampling
from modal_bemps.experiments import Dataset, run_experiment

pytestmark = pytest.mark.modal

X, CLASSES = make_blobs(60, 3, centers=3, cluster_std=5, random_state=0)
N_POOL = 40


def experiment(folder, estimator, strategy, y=CLASSES, batch_size=2):
    data = Dataset(X[:N_POOL], y[:N_POOL], X[N_POOL:], y[N_POOL:])
    return run_experiment(
        folder,
        {"blobs": data},
        estimator,
        {"mine": strategy},
        seeds=[0],
        n_start=9,
        batch_size=batch_size,
        n_rounds=2,
        all_labels=False,
    )


def least_sure(learner, X, n_instances=1):
    return np.argsort(learner.estimator.predict_proba(X).max(1))[:n_instances]


def far_from_the_first_class(learner, X, *, n_instances):
    centre = learner.X_training[learner.y_training == 0].mean(0)
    return np.argsort(-np.linalg.norm(X - centre, axis=1))[:n_instances]


def first_rows(learner, X, **options):
    return np.arange(options["n_instances"])


def asks_a_copy(learner, X, n_instances=1):
    return margin_sampling(copy.deepcopy(learner), X, n_instances, return_scores=True)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(
    ("estimator", "y", "strategy"),
    [
        (GaussianNB, CLASSES, least_sure),
        (GaussianNB, CLASSES, far_from_the_first_class),
        (GaussianNB, CLASSES, first_rows),
        (GaussianNB, CLASSES, asks_a_copy),
        (GaussianNB, CLASSES, uncertainty_sampling),
        (GaussianNB, CLASSES, uncertainty_batch_sampling),
        (partial(GaussianProcessRegressor, optimizer=None), X[:, 0], max_std_sampling),
    ],
)
def test_the_picks_are_a_learners(tmp_path, estimator, y, strategy, batch_size):
    results = experiment(tmp_path, estimator(), strategy, y, batch_size)
    labelled = results.start_rows[0]
    for picks in results.picks[:2]:
        learner = ActiveLearner(estimator(), strategy, X[labelled], y[labelled])
        unlabelled = np.setdiff1d(np.arange(N_POOL), labelled)
        positions, _ = learner.query(X[unlabelled], n_instances=batch_size)
        assert picks == unlabelled[positions].tolist()
        labelled = labelled + picks


def test_a_committees_votes_are_reached_with_or_without_estimator(tmp_path):
    def gain_per_cost(learner, X, n_instances=1, *, cost):
        scores = expected_gain(learner.estimator.vote_proba(X)) / cost
        return np.argsort(-scores)[:n_instances]

    def gain(committee, X, n, random_state):
        return np.argsort(-expected_gain(committee.vote_proba(X)))[:n]

    committee = ClassifierCommittee(GaussianNB(), n_members=3)
    first = experiment(tmp_path / "a", committee, partial(gain_per_cost, cost=2))
    second = experiment(tmp_path / "b", committee, gain)
    assert first.picks.tolist() == second.picks.tolist()


def test_only_a_strategy_that_names_the_seed_gets_it(tmp_path):
    seeds = []

    def named(learner, X, n_instances=1, random_state=None):
        seeds.append(random_state)
        return np.arange(n_instances)

    def unnamed(learner, X, n_instances=1, **options):
        assert not options
        return np.arange(n_instances)

    for folder, strategy in {"a": named, "b": named, "c": unnamed}.items():
        experiment(tmp_path / folder, GaussianNB(), strategy)
    assert seeds[:2] == seeds[2:]
    assert seeds[0] != seeds[1]


def test_a_strategy_with_other_arguments_is_told_how_it_is_called(tmp_path):
    with pytest.raises(TypeError, match=r"'mine' was called as strategy\(learner, X, n_instances"):
        experiment(tmp_path, GaussianNB(), lambda learner, X: [0])
