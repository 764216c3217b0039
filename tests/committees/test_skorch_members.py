"""A user's own skorch net as the member of a ClassifierCommittee."""

import pickle
from contextlib import nullcontext

import imblearn.pipeline
import numpy as np
import pytest
import torch
from imblearn.over_sampling import RandomOverSampler
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier
from skorch.callbacks import Callback, Checkpoint
from torch import nn

from modal_bemps import ActiveLearner, ClassifierCommittee, badge_sampling, bemps_coremse
from modal_bemps.networks.modes import fixed_masks

X, codes = load_iris(return_X_y=True)
X, y = X.astype(np.float32), np.array(["setosa", "versicolor", "virginica"])[codes]


def module(outputs=3, dropout=0.3):
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, outputs))


def net(module=module, **options):
    defaults = {"criterion": nn.CrossEntropyLoss, "optimizer": torch.optim.Adam, "lr": 0.05}
    return NeuralNetClassifier(module, **defaults | {"max_epochs": 15} | options)


class CtrlC(Callback):
    def on_batch_end(self, net, **_):
        if len(net.history) == 2:
            raise KeyboardInterrupt


def test_a_net_in_a_pipeline_learns_word_labels_silently(capsys):
    committee = ClassifierCommittee(make_pipeline(StandardScaler(), net()), random_state=0)
    assert committee.fit(X, y).score(X, y) > 0.9
    assert capsys.readouterr().out == ""
    for member in committee.members_:
        assert member[0].n_samples_seen_ == 112
        assert sum(member[-1].history[0, "batches", :, "valid_batch_size"]) == 38
        assert not member[-1].optimizer_.state


class MixedPrecision(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = module()

    def forward(self, rows):
        with torch.autocast("cpu"):
            return self.layers(rows).float()


class DecoratedMixedPrecision(MixedPrecision):
    @torch.autocast("cpu")
    def forward(self, rows):
        return self.layers(rows).float()


@pytest.mark.parametrize("kind", [MixedPrecision, DecoratedMixedPrecision])
@pytest.mark.parametrize(
    "callers_mode", [nullcontext(), torch.autocast("cpu"), torch.autocast("cpu", enabled=False)]
)
def test_a_net_with_its_own_autocast_learns(kind, callers_mode):
    with callers_mode:
        committee = ClassifierCommittee(net(kind, max_epochs=40), random_state=0).fit(X, y)
        assert committee.score(X, y) > 0.9


def test_early_stopping_is_no_interrupt():
    noise = np.random.default_rng(0).permutation(y)
    committee = ClassifierCommittee(net(max_epochs=200), n_members=2, random_state=0).fit(X, noise)
    assert all(len(member.history) < 100 for member in committee.members_)


def test_ctrl_c_is_not_swallowed():
    committee = ClassifierCommittee(net(callbacks=[CtrlC()]))
    with pytest.raises(KeyboardInterrupt):
        committee.fit(X, y)
    assert not hasattr(committee, "members_")
    learner = ActiveLearner(net(callbacks=[CtrlC()], verbose=0))
    with pytest.raises(KeyboardInterrupt):
        learner.teach(X, codes)
    assert not learner.estimator.initialized_


def test_a_checkpoint_can_pickle_the_net_while_it_trains(tmp_path):
    checkpoint = Checkpoint(monitor=None, dirname=tmp_path, f_pickle="net.pkl")
    learner = ActiveLearner(net(callbacks=[checkpoint], verbose=0), X_training=X, y_training=codes)
    saved = pickle.loads((tmp_path / "net.pkl").read_bytes())
    np.testing.assert_array_equal(saved.predict_proba(X), learner.predict_proba(X))
    assert b"modal_bemps" not in (tmp_path / "net.pkl").read_bytes()
    assert len(clone(saved).fit(X, codes).history) == 15


def test_a_module_instance_restarts_from_its_own_weights():
    instance = module()
    weights = instance[0].weight.detach().clone()
    committee = ClassifierCommittee(net(instance), n_members=2, validation="none", random_state=0)
    first = committee.fit(X, y).vote_proba(X)
    np.testing.assert_array_equal(committee.fit(X, y).vote_proba(X), first)
    assert torch.equal(instance[0].weight, weights)
    assert not np.allclose(first[:, 0], first[:, 1])


def test_a_missing_class_does_not_shift_the_columns():
    rest = y != "setosa"
    for classes, width in ((np.unique(y), 3), (None, 2)):
        committee = ClassifierCommittee(net(), n_members=2, classes=classes, random_state=0)
        assert committee.fit(X[rest], y[rest]).vote_proba(X).shape == (150, 2, width)
        assert set(committee.predict(X[rest])) == {"versicolor", "virginica"}


def test_a_binary_net():
    binary = NeuralNetBinaryClassifier(module, module__outputs=1, lr=0.1, max_epochs=30)
    committee = ClassifierCommittee(binary, n_members=2, random_state=0)
    assert committee.fit(X[:100], y[:100]).score(X[:100], y[:100]) > 0.9


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (net(criterion=nn.NLLLoss), {}, "CrossEntropyLoss"),
        (net(module__outputs=2), {}, "an output for each of the 3 classes"),
        (net(module__dropout=0), {"n_dropout": 2}, "Dropout layer"),
    ],
)
def test_common_mistakes_are_named(estimator, options, message):
    with pytest.raises(ValueError, match=message):
        ClassifierCommittee(estimator, random_state=0, **options).fit(X, y)


def test_dropout_votes_are_fixed_functions_of_the_row():
    committee = ClassifierCommittee(
        net(batch_size=16, lr=0.01), n_members=1, n_dropout=6, random_state=0
    )
    votes = committee.fit(X, y).vote_proba(X)
    assert votes.shape == (150, 6, 3)
    assert np.unique(votes, axis=1).shape[1] == 6
    np.testing.assert_allclose(committee.vote_proba(X[[70, 3]]), votes[[70, 3]], atol=1e-5)
    assert len(set(bemps_coremse(committee, X, 5))) == 5


def test_masks_cover_features_or_channels_at_the_layers_rate():
    with fixed_masks(layer := nn.Dropout(0.25).eval(), 0):
        output = layer(torch.ones(2, 3, 4000))
        assert torch.equal(layer(torch.ones(1, 1, 50))[0, 0], output[1, 2, :50])
    assert output.unique().tolist() == pytest.approx([0, 4 / 3])
    assert output.mean().item() == pytest.approx(1, abs=0.03)
    with fixed_masks(layer := nn.Dropout2d(0.5).eval(), 0):
        output = layer(torch.ones(2, 30, 4, 4))
    assert torch.equal(output, output[:1, :, :1, :1].expand_as(output))
    assert layer(torch.ones(1, 30, 1, 1)).all()


def test_an_interrupted_warm_start_gets_its_weights_back():
    warm = net(warm_start=True, max_epochs=1, verbose=0, callbacks=[CtrlC()])
    learner = ActiveLearner(warm, X_training=X, y_training=codes)
    before = learner.predict_proba(X)
    with pytest.raises(KeyboardInterrupt):
        learner.teach(X, codes)
    np.testing.assert_array_equal(learner.predict_proba(X), before)


def test_a_sampler_acts_on_the_training_rows_alone():
    pipeline = imblearn.pipeline.make_pipeline(RandomOverSampler(), StandardScaler(), net())
    committee = ClassifierCommittee(pipeline, n_members=2, random_state=0).fit(X[:108], y[:108])
    assert committee.members_[0][1].n_samples_seen_ > 108
    assert len(set(badge_sampling(committee, X, 4))) == 4
