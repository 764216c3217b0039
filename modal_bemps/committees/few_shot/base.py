"""What the few-shot classifier and regressor share: reading rows, fitting and saving."""

import copy
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor
from torch.nn.functional import pad

from modal_bemps.committees.few_shot import saving
from modal_bemps.committees.few_shot.fit import Fit
from modal_bemps.committees.few_shot.outputs import FewShotOutputs
from modal_bemps.committees.few_shot.views import (
    CHECKS,
    Kind,
    keys_of,
    kind_of,
    sources_of,
    uses_pretrained,
)
from modal_bemps.inputs.arguments import check_count
from modal_bemps.inputs.first_rows import first_rows
from modal_bemps.inputs.keys import Keys, content_keys, hash_keys
from modal_bemps.inputs.labels import (
    Labels,
    check_aligned,
    check_classes,
    check_not_blank,
)
from modal_bemps.inputs.rows import Positions, Rows, as_rows, count, not_empty, take
from modal_bemps.inputs.weights import without_zero_weights
from modal_bemps.networks.batches import concatenate
from modal_bemps.networks.cache import CacheDir
from modal_bemps.posterior.classes import fit_classes
from modal_bemps.posterior.fitting import Labelled
from modal_bemps.posterior.label_sets import fit_label_sets
from modal_bemps.posterior.model import Points
from modal_bemps.posterior.names import describe_classes, position_of_other
from modal_bemps.posterior.numbers import fit_numbers
from modal_bemps.posterior.unlabelled import Task, prepare, read, sample_size
from modal_bemps.runtime.devices import Device, resolve_device, without_callers_modes
from modal_bemps.runtime.pacing import max_rows_to_encode
from modal_bemps.runtime.seeds import Seed, peek_seed
from modal_bemps.targets.base import Target
from modal_bemps.targets.label_sets import LabelSetTarget, target_for

logger = logging.getLogger(__name__)

_FITS = {"class": fit_classes, "labels": fit_label_sets, "number": fit_numbers}
_MANY_COPIES = 3
_LEARNED = ("_fit", "_left_out", "n_features_in_", "feature_names_in_")


class FewShotModel(BaseEstimator):
    """A subclass names its kind of label, and turns the posterior into predictions."""

    encoders: Any
    classes: Any = None
    other_class: Any = None
    unlabelled: Rows | None
    n_members: int
    cache_dir: CacheDir
    device: Device
    random_state: Seed

    _first_target: ClassVar[Target]
    """The kind of label until a fit shows another."""
    _replaces_members = True
    _fit: Fit | None = None
    _left_out: Tensor
    """Each labelled row's outputs had it been left out. Beyond the calibrated rows they are NaN."""

    @without_callers_modes()
    def fit(self, X: Rows, y: Any, sample_weight: Any = None) -> Self:
        """Learn these labels, and forget earlier ones. If that fails, nothing changes."""
        check_aligned(X, y)
        check_aligned(X, sample_weight, "sample_weight")
        draft = copy.copy(self)
        draft.__dict__ = {k: v for k, v in vars(self).items() if k not in _LEARNED}
        X = as_rows(X)
        if self.classes is None:
            not_empty(X, "X")
        target = target_for(y, self._first_target)
        y = target.check(y, count(X), "y", self.classes)
        check_not_blank(target.flatten(y), self.classes)
        if count(X) or self._has_unlabelled:
            draft._fit = draft._fitted(X, y, target, sample_weight)
        self.__dict__ = draft.__dict__
        return self

    @without_callers_modes()
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the committee, with its pretrained models, as safetensors and JSON.

        ``unlabelled`` is not written. An earlier save is replaced in one step, or not at all.
        """
        check_is_fitted(self)
        fit = self._fit
        if fit is None and self._has_unlabelled:
            fit = copy.copy(self).fit([], [])._fit
        elif fit is None and self._names(check_classes(self.classes), self._kind([""])):
            fit, _ = self._fit_for([""])
        saving.save(self, fit, Path(folder).expanduser())

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: Device = "auto", cache_dir: CacheDir = None
    ) -> Self:
        """Read a saved committee onto ``device``. It needs no network and runs no stored code."""
        committee = cls(device=device, cache_dir=cache_dir)
        saving.restore(committee, Path(folder).expanduser().absolute())
        return committee

    @property
    def target(self) -> Any:
        """The kind of label."""
        return self._fit.target if self._fit else self._first_target

    @property
    def is_trained(self) -> bool:
        """Whether it has been fitted on labels that it could learn from."""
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

    def _names(self, classes: Labels, kind: Kind) -> list[str]:
        return describe_classes(self.classes, classes) if kind == "texts" else []

    def _other(self, classes: Labels) -> int | None:
        position = position_of_other(self.other_class, classes)
        is_chosen = self.other_class not in (None, "other")
        if position is None and is_chosen and self.classes is not None and len(classes):
            raise ValueError(
                f"other_class={self.other_class!r} is not among the classes {classes.tolist()}."
            )
        return position

    @without_callers_modes()
    def _gather(self, X: Rows, activity: str, value: Callable[[Fit, Points], Tensor]) -> Any:
        """Return a value at every row, computed in blocks."""
        fit, rows = self._fit_for(X)
        parts = (value(fit, points).cpu() for points in fit.posterior.in_blocks(rows, activity))
        return concatenate(parts, count(rows)).numpy()

    def _fit_for(self, X: Rows) -> tuple[Fit, Rows]:
        """Return the fit, before any a fit on no labels, and the rows as it reads them."""
        check_is_fitted(self)
        X = not_empty(as_rows(X), "X")
        if self._fit is None:
            return self._fit_on_no_labels(X, self._first_target)
        return self._fit, self._inputs(X, self._fit.kind, "X")

    def _fit_on_no_labels(self, X: Rows, target: Target) -> tuple[Fit, Rows]:
        draft = copy.copy(self)
        fit = draft._fitted(take(X, np.arange(0)), np.zeros(0), target, None, like=X)
        return fit, draft._inputs(X, fit.kind, "X")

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

    def _fitted(
        self, X: Rows, y: Labels, target: Target, sample_weight: Any, like: Rows | None = None
    ) -> Fit:
        """``like`` stands in for the unlabelled rows, where there are no rows at all."""
        n_members, device = check_count("n_members", self.n_members), resolve_device(self.device)
        seed = peek_seed(0 if self.random_state is None else self.random_state)
        classes = target.classes(y, self.classes)
        if target.kind == "labels" and not len(classes):
            raise ValueError("No row has a label, so there is nothing to predict. Pass classes=.")
        pool = as_rows(self.unlabelled, "unlabelled") if self._has_unlabelled else None
        kind = kind_of(
            self.encoders, next(r for r in (X, pool, like) if r is not None and count(r))
        )
        names = self._names(classes, kind)
        codes, weights, places = target.codes(y, classes), np.ones(0), np.arange(0)
        if len(y):
            X = self._inputs(X, kind, "X", reset=True)
            X, codes, weights = without_zero_weights(X, codes, sample_weight)
            distinct, places = _merge_copies(keys_of(kind, X), codes)
            weights = np.bincount(places, weights).astype(float)
            X, codes = take(X, distinct), codes[distinct]
        if pool is not None:
            parts = [self._inputs(pool, kind, "unlabelled", reset=not len(y)), X]
        elif names:
            # Labels of a few classes would pull the features' centre to themselves.
            are_few = target.kind == "class" and len(np.unique(codes)) <= len(classes) / 2
            parts = [names, X] if are_few else [[*X, *names]]
        else:
            parts = [X if len(y) else self._inputs(like, kind, "X", reset=True)]
        sources = sources_of(
            self.encoders, kind, self.cache_dir, device, list(filter(count, parts))
        )
        sample = self._sample(parts[0], kind, len(classes), len(y))
        task = Task(len(classes), names, self._other(classes), has_pool=pool is not None)
        prepared = prepare(sources, sample, keys_of(kind, sample), task, device)
        if not len(y) and prepared.names is None and len(classes):
            logger.info("There is no label, and no class name to go by: all classes are as likely.")
        features = read(prepared.readers, X, device) if len(y) else prepared.features[:0]
        weights_there = torch.from_numpy(weights).to(device, features.dtype)
        data = Labelled(features, torch.from_numpy(codes).to(device), weights_there, len(classes))
        posterior, left_out = _FITS[target.kind](prepared, data)
        padded = pad(left_out.cpu(), (0, 0, 0, 1), value=torch.nan)
        self._left_out = padded[places.clip(max=len(left_out))]
        if isinstance(target, LabelSetTarget):
            probabilities = left_out.sigmoid().cpu().numpy()
            target = target.tuned(probabilities, codes[: len(probabilities)])
        return Fit(
            kind, target, classes, len(y), target.is_learnable(y), posterior, n_members, seed
        )

    def _sample(self, rows: Rows, kind: Kind, n_classes: int, n_labels: int) -> Rows:
        """Return the rows to learn from without labels, the same ones from round to round."""
        size = sample_size(n_classes)
        if (limit := self._max_rows_to_encode(kind, n_labels)) is not None:
            return take(rows, first_rows(rows, min(size, limit)))
        if count(rows) <= size:
            return rows
        return take(
            rows, np.sort(np.random.default_rng(0).choice(count(rows), size, replace=False))
        )

    def _max_rows_to_encode(self, kind: Kind, n_labels: int) -> int | None:
        on_gpu = resolve_device(self.device).type == "cuda"
        return (
            max_rows_to_encode(n_labels, on_gpu=on_gpu)
            if uses_pretrained(self.encoders, kind)
            else None
        )


def _merge_copies(keys: Keys, codes: Labels) -> tuple[Positions, Positions]:
    """Return the distinct labelled rows, ordered by a hash, and each row's place among them.

    A copy would give its twin's label away when that is left out. But where most rows repeat, as
    in a table of categories, new rows will too, and all are kept.
    """
    if len(keys) > _MANY_COPIES * len(np.unique(keys)):
        order = np.random.default_rng(0).permutation(len(keys))
        return order, np.argsort(order)
    pairs = hash_keys(keys) + content_keys(codes)
    _, distinct, group = np.unique(pairs, return_index=True, return_inverse=True)
    return distinct, group
