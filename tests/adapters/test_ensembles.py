"""Ensembles that the strategies take as they are."""

import modAL.models
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import ensemble
from sklearn.datasets import load_wine
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.svm import LinearSVC

from modal_bemps import bemps_coremse
from modal_bemps.adapters.model import final_model

X, codes = load_wine(return_X_y=True)
X, y = scale(X), np.array(["c", "a", "b"])[codes]
MIXED = [("lr", LogisticRegression()), ("nb", GaussianNB()), ("off", "drop")]
ENSEMBLES = {
    "forest": ensemble.RandomForestClassifier(7, random_state=0),
    "extra trees": ensemble.ExtraTreesClassifier(7, random_state=0),
    "feature subsets": ensemble.BaggingClassifier(GaussianNB(), max_features=3, random_state=0),
    "missing classes": ensemble.BaggingClassifier(
        KNeighborsClassifier(1), max_samples=3, random_state=0
    ),
    "no probabilities": ensemble.BaggingClassifier(LinearSVC(), max_features=4, random_state=0),
    "soft voting": ensemble.VotingClassifier(MIXED, voting="soft"),
}


def votes_of(estimator, X):
    model, rows = final_model(estimator, X)
    return model.member_votes(rows)


@pytest.mark.filterwarnings("error::UserWarning", "ignore:Using the fractional value")
@pytest.mark.parametrize("name", ENSEMBLES)
@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: make_pipeline(StandardScaler(), "passthrough", m)]
)
def test_the_mean_vote_is_the_ensembles_own_prediction(name, wrap):
    frame = pd.DataFrame(X).add_prefix("x")
    model = wrap(ENSEMBLES[name]).fit(frame[::2], y[::2])
    P = votes_of(model, frame)
    np.testing.assert_allclose(P.mean(1), model.predict_proba(frame), atol=1e-12)
    assert P.std(1).max() > 0.1


def test_sparse_rows_searches_and_frozen_models():
    search = GridSearchCV(ENSEMBLES["forest"], {"max_depth": [3]}, cv=2).fit(X, y)
    expected = bemps_coremse(search.best_estimator_, X, 5).tolist()
    assert bemps_coremse(search, sparse.coo_matrix(X), 5).tolist() == expected
    assert bemps_coremse(FrozenEstimator(search.best_estimator_), X, 5).tolist() == expected


def test_voting_weights_are_not_dropped_in_silence():
    model = ensemble.VotingClassifier(MIXED, voting="soft", weights=[3, 1, 1]).fit(X, y)
    with pytest.warns(UserWarning, match="weights are ignored"):
        bemps_coremse(model, X)


@pytest.mark.modal
def test_a_modal_committee_whose_members_know_different_classes():
    members = [
        modAL.models.ActiveLearner(model, X_training=X[y != unseen], y_training=y[y != unseen])
        for model, unseen in ((GaussianNB(), "a"), (LogisticRegression(), "c"))
    ]
    committee = modAL.models.Committee(members, query_strategy=bemps_coremse)
    np.testing.assert_allclose(votes_of(committee, X.tolist()), committee.vote_proba(X))
    positions, rows = committee.query(X, n_instances=2)
    np.testing.assert_array_equal(rows, X[positions])
    committee.teach(rows, y[positions])
    assert len(committee.query(X, n_instances=3)[0]) == 3
