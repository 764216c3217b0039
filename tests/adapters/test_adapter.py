"""A query checks its pool once and predicts each row once, whatever the model."""

from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.ensemble import VotingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from skorch import NeuralNetClassifier

import modal_bemps as mb
from modal_bemps.committees import huggingface
from modal_bemps.networks.modes import Heads
from modal_bemps.strategies.table import STRATEGIES, strategy_named

NAMES = [name for name in STRATEGIES if name not in ("random", "alps")]
PREDICTED = Counter()


class Counting(LogisticRegression):
    def predict_proba(self, X):
        PREDICTED[id(self)] += X.shape[0]
        return super().predict_proba(X)


def counting():
    return make_pipeline(TfidfVectorizer(), Counting())


MODELS = {
    "inside": lambda: mb.ClassifierCommittee(counting(), n_members=2),
    "before": lambda: make_pipeline(
        TfidfVectorizer(), mb.ClassifierCommittee(Counting(), n_members=2)
    ),
    "no features": lambda: VotingClassifier(
        [("a", counting()), ("b", counting().set_params(counting__C=9))], voting="soft"
    ),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", ["cover", "coremse", "margin", "badge"])
def test_no_member_predicts_a_row_twice(reviews, kind, name):
    if (kind, name) == ("no features", "badge"):
        name = "bald"
    model = MODELS[kind]().fit(reviews[0][:30], reviews[1][:30])
    PREDICTED.clear()
    strategy_named(name)(model, reviews[0][30:70], 5)
    assert set(PREDICTED.values()) == {40}


def test_badge_runs_a_net_once():
    X, sizes = np.random.default_rng(0).random((40, 3), dtype=np.float32), []
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Softmax(-1))
    module.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    mb.badge_sampling(NeuralNetClassifier(module).initialize(), X, 5)
    assert sum(sizes) == 40


@pytest.mark.parametrize("name", NAMES)
def test_a_text_pool_is_checked_once_and_predicted_once(tiny_model, reviews, monkeypatch, name):
    committee = mb.TextCommittee(tiny_model(), trainable_layers=0, max_epochs=2, random_state=0)
    learner = mb.ActiveLearner(committee, strategy_named(name), reviews[0][:20], reviews[1][:20])
    checked, predicted, check, logits = [], [], huggingface.check_texts, Heads.logits
    monkeypatch.setattr(
        huggingface, "check_texts", lambda X, n: checked.append(len(X)) or check(X, n)
    )
    monkeypatch.setattr(Heads, "logits", lambda s, x: predicted.append(len(x)) or logits(s, x))
    _, batch = learner.query(reviews[0][20:60], n_instances=4)
    in_query = [40, 20] if name == "herding" else [40]  # Herding reads the labelled rows too.
    assert (checked, sum(predicted)) == (in_query, 40)
    learner.teach(batch, reviews[1][:4])
    assert checked == [*in_query, 4, 24]  # The new rows as they arrive, and then all in the fit.


def test_a_subclass_keeps_its_own_probabilities():
    class Reversed(mb.ClassifierCommittee):
        def predict_proba(self, X):
            return super().predict_proba(X)[::-1]

    X = np.linspace(-1, 3, 9)[:, None]
    model = Reversed(LogisticRegression(), validation="none").fit([[-1], [1]], [0, 1])
    assert mb.margin_sampling(model, X).tolist() == [6]  # The boundary is at row 2.
