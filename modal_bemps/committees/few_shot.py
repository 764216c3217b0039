"""A committee that is good from the first label: a Gaussian process on frozen features."""

import copy
import logging
import os
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from modal_bemps.committees import few_shot_saving
from modal_bemps.committees.few_shot_fit import Fit
from modal_bemps.committees.few_shot_outputs import FewShotOutputs
from modal_bemps.committees.views import CHECKS, Kind, keys_of, kind_of, sources_of, uses_pretrained
from modal_bemps.inputs.arguments import check_count
from modal_bemps.inputs.first_rows import first_rows
from modal_bemps.inputs.keys import Keys, hash_keys
from modal_bemps.inputs.labels import (
    Labels,
    check_classes,
    encode,
    warn_if_blank,
    warn_if_misaligned,
)
from modal_bemps.inputs.rows import Positions, Rows, as_rows, count, not_empty, take
from modal_bemps.inputs.weights import Weights, without_zero_weights
from modal_bemps.networks.batches import concatenate
from modal_bemps.networks.cache import CacheDir
from modal_bemps.posterior.fitting import Labelled, fit_posterior
from modal_bemps.posterior.names import describe_classes
from modal_bemps.posterior.unlabelled import prepare, read, sample_size
from modal_bemps.runtime.devices import Device, resolve_device
from modal_bemps.runtime.pacing import rows_in_reach
from modal_bemps.runtime.seeds import Seed, peek_seed
from modal_bemps.targets.base import Target
from modal_bemps.targets.classes import ClassTarget

logger = logging.getLogger(__name__)

_MANY_COPIES = 3
_LEARNED = ("_fit", "n_features_in_", "feature_names_in_")


class FewShotCommittee(ClassifierMixin, BaseEstimator):
    """A classifier for texts, images or numbers that learns from class names and unlabelled rows.

    It is a Gaussian process on frozen features, so a fit has no training loop, and BEMPS's gain
    has a closed form. Its members are functions drawn from the posterior.

    Parameters
    ----------
    encoders : "auto" or list
        The ways to turn a row into features, which the labels then weigh: names or folders of
        Hugging Face models, ``"words"`` or ``"characters"`` for n-grams, and any scikit-learn
        transformers. ``"auto"`` suits the rows: English texts, images or numbers.
    classes : list, or dict of class to description, optional
        Every class. Then the committee predicts before any label, texts by what the names or
        descriptions mean.
    unlabelled : rows, optional
        The pool, or any rows like those to be predicted. A sample of 3,000 is used.
    n_members : int
        The draws that ``vote_proba`` gives.
    cache_dir, device
        As for ``TextEncoder``. Encoders that are passed as objects keep their own.
    random_state : int, optional
        Seeds the draws and the strategies. Predictions don't depend on it.

    Attributes
    ----------
    classes_ : array
        The classes, sorted.

    Examples
    --------
    >>> committee = FewShotCommittee(classes=["billing", "delivery"])
    >>> committee.predict(["I was charged twice.", "Where is my parcel?"]).tolist()
    ['billing', 'delivery']
    """

    target: ClassVar[Target] = ClassTarget()
    _replaces_members = True
    _fit: Fit | None = None

    def __init__(
        self,
        encoders: Any = "auto",
        *,
        classes: Any = None,
        unlabelled: Rows | None = None,
        n_members: int = 10,
        cache_dir: CacheDir = None,
        device: Device = "auto",
        random_state: Seed = None,
    ) -> None:
        self.encoders = encoders
        self.classes = classes
        self.unlabelled = unlabelled
        self.n_members = n_members
        self.cache_dir = cache_dir
        self.device = device
        self.random_state = random_state

    def fit(self, X: Rows, y: Any, sample_weight: Any = None) -> Self:
        """Learn these labels, and forget earlier ones. If that fails, nothing changes.

        With ``classes``, there may be none: ``fit([], [])``.
        """
        warn_if_misaligned(X, y)
        warn_if_misaligned(X, sample_weight, "sample_weight")
        draft = copy.copy(self)
        draft.__dict__ = {k: v for k, v in vars(self).items() if k not in _LEARNED}
        X = as_rows(X)
        if self.classes is None:
            not_empty(X, "X")
        y = self.target.check(y, count(X), "y", self.classes)
        warn_if_blank(y, self.classes)
        if count(X) or self._has_unlabelled:
            draft._fit = draft._fitted(X, y, sample_weight)
        self.__dict__ = draft.__dict__
        return self

    def predict_proba(self, X: Rows) -> NDArray[np.float64]:
        """Return calibrated probabilities, with a column for each of ``classes_``."""
        fit, rows = self._fit_for(X)
        blocks = fit.posterior.in_blocks(rows, "Predicting")
        parts = (points.logits.double().softmax(1).cpu() for points in blocks)
        return concatenate(parts, count(rows)).numpy()

    def predict(self, X: Rows) -> Labels:
        """Return the likeliest class."""
        probabilities = self.predict_proba(X)
        return self.target.decode(probabilities, self.classes_)

    def vote_proba(self, X: Rows) -> NDArray[np.floating[Any]]:
        """Return each draw's probabilities, of shape (rows, members, classes)."""
        fit, rows = self._fit_for(X)
        blocks = fit.posterior.in_blocks(rows, "Voting")
        return concatenate(
            (fit.draws.votes(points).cpu() for points in blocks), count(rows)
        ).numpy()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the committee, with its pretrained models, as safetensors and JSON.

        ``unlabelled`` is not written. An earlier save is replaced in one step, or not at all.
        """
        check_is_fitted(self)
        fit = self._fit
        if fit is None and self._has_unlabelled:
            fit = copy.copy(self).fit([], [])._fit
        elif (
            fit is None
            and describe_classes(self.classes, self.classes_)
            and self._kind([""]) == "texts"
        ):
            fit, _ = self._fit_for([""])
        few_shot_saving.save(self, fit, Path(folder).expanduser())

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: Device = "auto", cache_dir: CacheDir = None
    ) -> Self:
        """Read a saved committee onto ``device``. It needs no network and runs no stored code."""
        committee = cls(device=device, cache_dir=cache_dir)
        few_shot_saving.restore(committee, Path(folder).expanduser().absolute())
        return committee

    @property
    def classes_(self) -> Labels:
        """The classes, sorted."""
        check_is_fitted(self)
        return self._fit.classes if self._fit else check_classes(self.classes)

    @property
    def is_trained(self) -> bool:
        """Whether it has been fitted on labels of two classes."""
        return self._fit is not None and self._fit.is_trained

    @property
    def needs_labels(self) -> bool:
        """Whether it must be fitted before it can vote."""
        return self.classes is None or len(check_classes(self.classes)) < 2

    def check_rows(self, X: Rows, name: str = "X") -> Rows:
        """Return the rows as the encoders take them, or raise."""
        return CHECKS[self._kind(as_rows(X, name))](X, name)

    def outputs(self, rows: Rows) -> FewShotOutputs:
        """Return the posterior and the features of checked rows."""
        return FewShotOutputs(self, rows)

    def __sklearn_is_fitted__(self) -> bool:
        """Declared classes are enough to predict."""
        return self._fit is not None or self.classes is not None

    def __sklearn_tags__(self) -> Tags:
        """Rows of numbers may be sparse."""
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def _has_unlabelled(self) -> bool:
        return self.unlabelled is not None and count(as_rows(self.unlabelled, "unlabelled")) > 0

    def _kind(self, X: Rows) -> Kind:
        return self._fit.kind if self._fit else kind_of(self.encoders, X)

    def _fit_for(self, X: Rows) -> tuple[Fit, Rows]:
        """Return the fit, before any a fit on no labels, and the rows as it reads them."""
        check_is_fitted(self)
        X, fitted = not_empty(as_rows(X), "X"), self
        if self._fit is None:
            fitted = copy.copy(self)
            fitted._fit = fitted._fitted(take(X, np.arange(0)), self.classes_[:0], None, like=X)
        assert fitted._fit is not None
        return fitted._fit, fitted._inputs(X, fitted._fit.kind, "X")

    def _inputs(self, X: Rows, kind: Kind, name: str, *, reset: bool = False) -> Rows:
        rows = CHECKS[kind](X, name)
        if kind != "numbers":
            return rows
        rows = rows.detach().cpu() if isinstance(rows, torch.Tensor) else rows
        floats = [np.float64, np.float32]
        try:
            return validate_data(self, rows, reset=reset, accept_sparse="csr", dtype=floats)
        except ValueError as error:
            error.add_note(
                f"{name} is read as rows of numbers. If it is a table with texts, categories or "
                "gaps, pass encoders=[a ColumnTransformer]. In a Pipeline, unlabelled must be "
                "rows as the earlier steps give them."
            )
            raise

    def _fitted(self, X: Rows, y: Labels, sample_weight: Any, like: Rows | None = None) -> Fit:
        """``like`` stands in for the unlabelled rows, where there are no rows at all."""
        n_members, device = check_count("n_members", self.n_members), resolve_device(self.device)
        seed = peek_seed(0 if self.random_state is None else self.random_state)
        classes = check_classes(y if self.classes is None else self.classes)
        pool = as_rows(self.unlabelled, "unlabelled") if self._has_unlabelled else None
        kind = kind_of(
            self.encoders, next(r for r in (X, pool, like) if r is not None and count(r))
        )
        names = describe_classes(self.classes, classes) if kind == "texts" else []
        codes, weights = encode(y, classes), np.ones(0)
        if len(y):
            X = self._inputs(X, kind, "X", reset=True)
            X, codes, weights = without_zero_weights(X, codes, sample_weight)
            distinct, weights = _merge_copies(keys_of(kind, X), codes, weights)
            X, codes = take(X, distinct), codes[distinct]
        if pool is not None:
            parts = [self._inputs(pool, kind, "unlabelled", reset=not len(y)), X]
        elif names:
            parts = [[*X, *names]]
        else:
            parts = [X if len(y) else self._inputs(like, kind, "X", reset=True)]
        sources = sources_of(
            self.encoders, kind, self.cache_dir, device, list(filter(count, parts))
        )
        sample = self._sample(parts[0], kind, len(classes), len(y))
        prepared = prepare(sources, sample, keys_of(kind, sample), names, device)
        if not len(y) and prepared.names is None:
            logger.info("There is no label, and no class name to go by: all classes are as likely.")
        features = read(prepared.readers, X, device) if len(y) else prepared.features[:0]
        weights_there = torch.from_numpy(weights).to(device, features.dtype)
        data = Labelled(features, torch.from_numpy(codes).to(device), weights_there, len(classes))
        posterior = fit_posterior(prepared, data, self_trains=pool is not None)
        return Fit(
            kind, classes, len(y), self.target.is_learnable(codes), posterior, n_members, seed
        )

    def _sample(self, rows: Rows, kind: Kind, n_classes: int, n_labels: int) -> Rows:
        """Return the rows to learn from without labels, the same ones from round to round."""
        size = sample_size(n_classes)
        if (n_in_reach := self._n_in_reach(kind, n_labels)) is not None:
            return take(rows, first_rows(rows, min(size, n_in_reach)))
        if count(rows) <= size:
            return rows
        return take(
            rows, np.sort(np.random.default_rng(0).choice(count(rows), size, replace=False))
        )

    def _n_in_reach(self, kind: Kind, n_labels: int) -> int | None:
        on_gpu = resolve_device(self.device).type == "cuda"
        return (
            rows_in_reach(n_labels, on_gpu=on_gpu) if uses_pretrained(self.encoders, kind) else None
        )


def _merge_copies(keys: Keys, codes: Labels, weights: Weights) -> tuple[Positions, Weights]:
    """Return the distinct labelled rows, ordered by a hash, and their summed weights.

    A copy would give its twin's label away when that is left out. But where most rows repeat, as
    in a table of categories, new rows will too, and all are kept.
    """
    if len(keys) > _MANY_COPIES * len(np.unique(keys)):
        order = np.random.default_rng(0).permutation(len(keys))
        return order, weights[order]
    pairs = hash_keys(keys) + codes.astype(np.uint64)
    _, distinct, group = np.unique(pairs, return_index=True, return_inverse=True)
    return distinct, np.bincount(group, weights).astype(float)
