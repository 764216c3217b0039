"""Votes and features of other libraries' models: scikit-learn's ensembles, skorch and modAL."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from modAL import models
from sklearn import ensemble
from sklearn.utils.validation import validate_data
from skorch import NeuralNet
from torch import Tensor, nn

from modal_bemps.adapters.modal import estimator_of
from modal_bemps.adapters.outputs import Committee, Outputs
from modal_bemps.adapters.regressors import RegressorOutputs, is_regressor
from modal_bemps.adapters.votes import Floats, has_several_outputs, probabilities, stack_votes
from modal_bemps.adapters.wrappers import final_input, final_step
from modal_bemps.labels.arrays import Labels
from modal_bemps.rows.containers import Positions, Rows, count

_FORESTS = (ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier)
ENSEMBLES = (*_FORESTS, ensemble.BaggingClassifier, ensemble.VotingClassifier)


def outputs_of(model: Any, X: Rows) -> Outputs:
    """Pass ``X`` through any Pipeline, and return the outputs of its last step."""
    estimator, rows = final_step(model), final_input(model, X)
    if isinstance(estimator, Committee):
        return estimator.outputs(estimator.check_rows(rows))
    if is_regressor(estimator):
        return RegressorOutputs(estimator, rows)
    if isinstance(estimator, models.Committee):
        return ModalOutputs(estimator, rows)
    if isinstance(estimator, NeuralNet):
        return NetOutputs(estimator, rows)
    is_ensemble = isinstance(estimator, ENSEMBLES) and not hasattr(estimator, "vote_proba")
    return (EnsembleOutputs if is_ensemble else Outputs)(estimator, rows)


def is_multi_label(model: Any) -> bool:
    """Tell whether a classifier shows that it was fitted on several labels per row."""
    step = final_step(model)
    if isinstance(step, models.Committee):
        return is_multi_label(estimator_of(next(iter(step))))
    if isinstance(step, Committee):
        return step.label_kind.is_multi_label
    is_sigmoid = getattr(step, "out_activation_", None) == "logistic" and step.n_outputs_ > 1
    return is_sigmoid or has_several_outputs(step) or getattr(step, "multilabel_", False)


def classes_of(members: list[Any]) -> Labels:
    """Return every class that any member knows."""
    return np.unique(np.concatenate([member.classes_ for member in members]))


class EnsembleOutputs(Outputs):
    """A forest, bagging or voting."""

    def votes(self) -> Floats:
        """Ask each member, with its own subset of the features."""
        model = self.estimator
        if has_several_outputs(model):
            members = zip(model.estimators_, self._members_rows(), strict=True)
            votes = [probabilities(tree, X, model.classes_) for tree, X in members]
            return np.stack(votes, 1, dtype=np.float32)
        codes = np.arange(len(model.classes_))  # These ensembles encode their members' labels.
        return _votes(model.estimators_, self._members_rows(), count(self.rows), codes)

    def _members_rows(self) -> Iterable[Rows]:
        model = self.estimator
        if isinstance(model, ensemble.VotingClassifier):
            if model.weights is not None and len(set(model.weights)) > 1:
                warnings.warn(
                    "The VotingClassifier's weights are ignored: every member counts the same.",
                    stacklevel=2,
                )
            return [self.rows] * len(model.estimators_)
        dtype = np.float32 if isinstance(model, _FORESTS) else None
        X = validate_data(
            model, self.rows, reset=False, dtype=dtype, accept_sparse="csr", ensure_all_finite=False
        )
        if isinstance(model, _FORESTS):
            return [X] * len(model.estimators_)
        return (X[:, features] for features in model.estimators_features_)


class MemberOutputs(Outputs):
    """A committee of whole estimators. Its features are its first member's."""

    def first_member(self) -> Any:
        """Return the member whose features stand for all."""
        return self.estimator.members_[0]

    def features(self, items: Positions | None = None) -> Any:
        """Return the first member's features."""
        return outputs_of(self.first_member(), self.rows).features()

    def last_layer(self) -> tuple[Any, Any]:
        """Return the first member's vote too, where the members make features of their own."""
        member = self.first_member()
        outputs = outputs_of(member, self.rows)
        vote, features = outputs.last_layer()
        # A member without probabilities votes one-hot, which would make every gradient zero.
        if vote is None and final_step(member) is not member and hasattr(member, "predict_proba"):
            vote = outputs.mean_vote()
        return vote, features


class ModalOutputs(MemberOutputs):
    """A ``modAL.Committee``."""

    mean_needs_votes = True

    def first_member(self) -> Any:
        """Return the first learner's estimator."""
        return estimator_of(next(iter(self.estimator)))

    def votes(self) -> Floats:
        """Its own ``vote_proba`` takes no lists, and misaligns members fitted since it was made."""
        members = list(map(estimator_of, self.estimator))
        if is_multi_label(members[0]):
            return np.stack([probabilities(member, self.rows) for member in members], 1)
        return _votes(members, [self.rows] * len(members), count(self.rows), classes_of(members))


class NetOutputs(Outputs):
    """A skorch net. Its features are the input of the last ``nn.Linear`` that it calls."""

    def features(self, items: Positions | None = None) -> Floats | None:
        """Return the features, which takes a forward pass."""
        return self.last_layer()[1]

    def last_layer(self) -> tuple[Floats, Floats | None]:
        """Return the probabilities and the features from one forward pass."""
        module = self.estimator.module_
        latest: list[Tensor] = []
        batches: list[Tensor] = []

        def remember(_: nn.Module, inputs: tuple[Tensor]) -> None:
            latest[:] = inputs[:1]

        def end_batch(*_: object) -> None:
            batches.extend(features.flatten(1).float().cpu() for features in latest)

        linears = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        hooks = [layer.register_forward_pre_hook(remember) for layer in linears]
        hooks.append(module.register_forward_hook(end_batch))
        try:
            vote = self.mean_vote()
        finally:
            for hook in hooks:
                hook.remove()
        is_one_per_row = sum(map(len, batches)) == len(vote)
        return vote, torch.cat(batches).numpy() if is_one_per_row else None


def _votes(members: list[Any], rows: Iterable[Rows], n_rows: int, classes: Labels) -> Floats:
    votes = (
        (probabilities(member, X), member.classes_) for member, X in zip(members, rows, strict=True)
    )
    is_large = n_rows * len(members) * len(classes) > 2**24
    return stack_votes(votes, (n_rows, len(members)), classes, np.float32 if is_large else float)
