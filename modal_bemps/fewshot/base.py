"""What the few-shot classifier and regressor share: reading rows, fitting and saving."""

import copy
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor
from torch.nn.functional import pad

from modal_bemps.adapters.protocol import COMMITTEE_TRAITS, ModelProtocol
from modal_bemps.fewshot import saving
from modal_bemps.fewshot.classes import fit_classes
from modal_bemps.fewshot.features import Features, extract_features
from modal_bemps.fewshot.gaussian_process import LabelledData
from modal_bemps.fewshot.multi_label import fit_label_sets
from modal_bemps.fewshot.names import class_vectors, describe_classes, position_of_other
from modal_bemps.fewshot.numbers import fit_numbers
from modal_bemps.fewshot.pool_guesses import PoolGuesses
from modal_bemps.fewshot.posterior import FewShotState, Points, Posterior
from modal_bemps.fewshot.tables import Table, columns_named, main_part, notice_labels_among_features
from modal_bemps.fewshot.unlabelled import Task, UnlabelledData, prepare, sample_size
from modal_bemps.fewshot.views import RowFormat, RowKind, keys_of, sources_of, uses_pretrained
from modal_bemps.fewshot.weak_labels import GuessReader
from modal_bemps.labels.arrays import Labels, check_aligned, check_classes, check_not_blank
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.kinds import label_kind_for
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.labels.weights import Weights, without_zero_weights
from modal_bemps.networks.backbone import concatenate
from modal_bemps.networks.cache import CacheDir
from modal_bemps.rows.containers import Positions, Rows, as_rows, count, not_empty, take
from modal_bemps.rows.keys import Keys, content_keys, hash_keys
from modal_bemps.rows.sampling import max_rows_to_encode, random_sample, stable_sample
from modal_bemps.runtime.arguments import check_count
from modal_bemps.runtime.devices import Device, resolve_device, without_callers_modes
from modal_bemps.runtime.seeds import Seed, peek_seed
from modal_bemps.tables.cells import as_text

logger = logging.getLogger(__name__)


_FITS = {"class": fit_classes, "multi_label": fit_label_sets, "number": fit_numbers}
_MANY_COPIES = 3
"""With more rows than this per distinct row, copies are not merged."""
_LEARNED = ("state_", "_left_out", "n_features_in_", "feature_names_in_")


class _Examples(NamedTuple):
    """The distinct labelled rows, as the extractors take them."""

    inputs: Rows
    codes: Labels
    weights: Weights
    """The sum of the weights of each row's copies."""
    places: Positions
    """Where each row that was given, with a weight above 0, is among these."""


class FewShotModel(BaseEstimator, ModelProtocol):
    """A subclass names its kind of label, and turns the posterior into predictions."""

    encoders: Any
    classes: Any = None
    other_class: Any = None
    unlabelled: Rows | None
    text_column: Any
    weak_label_columns: Any
    n_members: int
    cache_dir: CacheDir
    device: Device
    random_state: Seed

    traits = replace(COMMITTEE_TRAITS, has_posterior=True, has_encoder=True)
    saved_as: ClassVar[str]
    """The class's name in a saved folder. A user's subclass inherits it."""
    _first_label_kind: ClassVar[LabelKind]
    """The kind of label until a fit shows another."""
    state_: FewShotState | None = None
    _names_of_numbered: Labels | None = None
    """Where the labels are numbers that stand for the declared classes: those, in that order."""
    _left_out: Tensor
    """Each labelled row's outputs had it been left out. Beyond the calibrated rows they are NaN."""

    @without_callers_modes()
    def fit(self, X: Rows, y: Any, sample_weight: Any = None) -> Self:
        """Learn these labels, and forget earlier ones. If that fails, nothing changes."""
        check_aligned(X, y)
        check_aligned(X, sample_weight, "sample_weight")
        draft = copy.copy(self)
        for name in _LEARNED:
            draft.__dict__.pop(name, None)
        X = as_rows(X)
        if not self._predicts_without_labels:
            not_empty(X, "X")
        label_kind = label_kind_for(y, self._first_label_kind)
        y = label_kind.check(y, count(X), "y", self.classes)
        check_not_blank(label_kind.flatten(y), self.classes)
        if count(X) or self._has_unlabelled:
            draft.state_ = draft._train(X, y, label_kind, sample_weight)
        self.__dict__ = draft.__dict__
        return self

    @without_callers_modes()
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the committee, with its pretrained models, as safetensors and JSON.

        ``unlabelled`` is not written. An earlier save is replaced in one step, or not at all.
        """
        check_is_fitted(self)
        state = self.state_ or self._state_before_fit()
        saving.save(self, state, folder)

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: Device = "auto", cache_dir: CacheDir = None
    ) -> Self:
        """Read a saved committee onto ``device``. It needs no network and runs no stored code."""
        return saving.restore(cls(device=device, cache_dir=cache_dir), folder)

    def left_out_predictions(self) -> NDArray[np.float64]:
        """Return what each row of the last fit would be predicted as, had it been left out.

        They are probabilities, [rows, classes], or numbers, [rows, 1], and NaN beyond the rows
        that calibration used. They cost nothing, but flatter the model: calibration saw the labels.
        """
        if not hasattr(self, "_left_out"):
            raise NotFittedError("Left-out predictions come from fit, and are not saved. Call fit.")
        return self._predictions(self._left_out).numpy()

    def __sklearn_is_fitted__(self) -> bool:
        """Declared classes are enough to predict, and for numbers weak labels are."""
        return self.state_ is not None or self._predicts_without_labels

    def __sklearn_tags__(self) -> Tags:
        """Rows of numbers may be sparse."""
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    # The model protocol. Subclasses add the votes.

    @property
    def label_kind(self) -> Any:
        """The kind of label."""
        return self.state_.label_kind if self.state_ else self._first_label_kind

    @property
    def is_trained(self) -> bool:
        """Whether it has been fitted on labels that it could learn from."""
        return self.state_ is not None and self.state_.is_trained

    @property
    def needs_labels(self) -> bool:
        """Whether it must be fitted before it can vote. Two declared classes are enough."""
        if self.classes is None:
            return not self._predicts_without_labels
        return len(check_classes(self.classes)) < 2

    @property
    def declared_classes(self) -> Any:
        """``classes``."""
        return self.classes

    @property
    def compute_device(self) -> torch.device:
        """Where the posterior is computed."""
        if self.state_ is None:
            return resolve_device(self.device)
        return self.state_.posterior.inducing.device

    def check_rows(self, X: Rows, name: str = "X") -> Rows:
        """Return the rows as the encoders take them, or a table with all its columns, or raise."""
        X = as_rows(X, name)
        row_format = self._row_format(X)
        checked = row_format.check(X, name)
        return checked if row_format.layout is None else row_format.layout.completed(X)

    def row_keys(self, rows: Rows) -> Keys:
        """Return a number per row that only its copies share."""
        row_format = self._row_format(rows)
        return keys_of(row_format.kind, row_format.check(rows, "X") if row_format.layout else rows)

    def encoding_limit(self, rows: Rows, *, is_cold: bool) -> int | None:
        """Limit the rows that go through a pretrained model."""
        n_labels = self.state_.n_labels if self.state_ else 0
        return self._max_rows_to_encode(self._row_format(rows).kind, n_labels)

    def encoded_part(self, rows: Rows) -> Rows:
        """Return the rows, or a table's texts or images."""
        row_format = self._row_format(rows)
        return row_format.check(rows, "X").main if row_format.layout else rows

    def posterior(self, rows: Rows) -> tuple[Posterior, Rows]:
        """Return the posterior, and the rows as it reads them."""
        state, inputs = self._state_and_inputs(rows)
        return state.posterior, inputs

    def features(self, rows: Rows, items: Positions | None = None) -> Any:
        """Return the dense views, weighed as in the kernel, or else the sparse ones."""
        return _features(*self.posterior(rows))

    def embeddings(self, rows: Rows) -> Tensor | None:
        """Return the dense features before any label. They don't depend on the classes."""
        state, inputs = self._fit_on_no_labels(rows, NumericLabel())
        features = _features(state.posterior, inputs)
        return None if sparse.issparse(features) else torch.from_numpy(features)

    # Fitting and predicting.

    def _predictions(self, outputs: Tensor) -> Tensor:
        """Return the probabilities or the numbers that the posterior's outputs stand for."""
        return outputs.double()

    @property
    def _has_unlabelled(self) -> bool:
        return self.unlabelled is not None and count(as_rows(self.unlabelled, "unlabelled")) > 0

    @property
    def _predicts_without_labels(self) -> bool:
        """Whether it has declared classes or, for numbers, weak labels."""
        if self._first_label_kind.is_numeric:
            return bool(columns_named(self.weak_label_columns))
        return self.classes is not None

    def _row_format(self, X: Rows) -> RowFormat:
        """Return the format that was fitted, or else the one that a fit on ``X`` would find."""
        if self.state_ is not None:
            return RowFormat(self.state_.row_kind, self.state_.layout)
        # A table of unlabelled rows has every column. Other rows may lack the weak labels.
        is_pool_a_table = self._has_unlabelled and isinstance(self.unlabelled, pd.DataFrame)
        for rows in [self.unlabelled, X] if is_pool_a_table else [X]:
            found = RowFormat.of(rows, self.encoders, self.text_column, self.weak_label_columns)
            if found.layout is not None:
                break
        return found

    def _class_names(self, classes: Labels, row_kind: RowKind, rows: Rows) -> list[Any]:
        """Return a text or a vector for each class to compare these rows with, or none at all."""
        vectors = class_vectors(self.classes, classes)
        if not vectors:
            return describe_classes(self.classes, classes) if row_kind == "texts" else []
        if row_kind in ("texts", "images"):
            raise TypeError(
                f"The classes have vectors, but the rows are {row_kind}. Pass the rows' "
                "embeddings, or describe each class by a string."
            )
        width = np.shape(take(main_part(rows), np.arange(1)))[-1]
        if width != len(vectors[0]):
            raise ValueError(
                f"Each class's vector has {len(vectors[0])} numbers, but each row has {width}. "
                "Embed the classes' names with the model that embedded the rows."
            )
        return vectors

    def _other_position(self, classes: Labels) -> int | None:
        """Return the position of ``other_class``. Only the default may be missing."""
        position = position_of_other(self.other_class, classes)
        is_chosen = self.other_class not in (None, "other")
        if position is None and is_chosen and self.classes is not None and len(classes):
            raise ValueError(
                f"other_class={self.other_class!r} is not among the classes {classes.tolist()}."
            )
        return position

    @without_callers_modes()
    def _gather(
        self, X: Rows, activity: str, value: Callable[[FewShotState, Points], Tensor]
    ) -> Any:
        """Return a value at every row, computed in blocks."""
        state, inputs = self._state_and_inputs(X)
        blocks = state.posterior.in_blocks(inputs, activity)
        values = (value(state, points).cpu() for points in blocks)
        return concatenate(values, count(inputs)).numpy()

    def _state_and_inputs(self, X: Rows) -> tuple[FewShotState, Rows]:
        """Return the state, before a fit one from no labels, and the rows as it reads them."""
        check_is_fitted(self)
        X = not_empty(as_rows(X), "X")
        if self.state_ is None:
            return self._fit_on_no_labels(X, self._first_label_kind)
        return self.state_, self._inputs(X, self._row_format(X), "X")

    def _state_before_fit(self) -> FewShotState | None:
        """Return what the unlabelled rows or the classes' names teach, if there are any."""
        if self._has_unlabelled:
            return copy.copy(self).fit([], []).state_
        if self.text_column is not None or columns_named(self.weak_label_columns):
            return None
        any_text = [""]
        classes = check_classes(self.classes)
        if class_vectors(self.classes, classes):
            return None
        if not self._class_names(classes, self._row_format(any_text).kind, any_text):
            return None
        state, _ = self._state_and_inputs(any_text)
        return state

    def _fit_on_no_labels(self, X: Rows, label_kind: LabelKind) -> tuple[FewShotState, Rows]:
        """Return a state for rows like ``X``, which is not kept, and ``X`` as it reads them."""
        draft = copy.copy(self)
        draft.state_ = None
        no_rows = take(X, np.arange(0))
        state = draft._train(no_rows, np.zeros(0), label_kind, None, like=X)
        return state, draft._inputs(X, RowFormat(state.row_kind, state.layout), "X")

    def _inputs(self, X: Rows, row_format: RowFormat, name: str, *, reset: bool = False) -> Rows:
        """Return the rows as the extractors take them. ``reset`` learns the columns of numbers."""
        rows = row_format.check(X, name)
        if row_format.kind != "numbers":
            return rows
        if isinstance(rows, Tensor):
            rows = rows.detach().cpu()
        floats = [np.float64, np.float32]
        try:
            return validate_data(self, rows, reset=reset, accept_sparse="csr", dtype=floats)
        except ValueError as error:
            error.add_note(
                f"{name} is read as rows of numbers. Pass a table with texts or categories as a "
                "DataFrame, and fill the gaps in one of numbers alone. In a Pipeline, unlabelled "
                "must be rows as the earlier steps give them."
            )
            raise

    def _train(
        self,
        X: Rows,
        y: Labels,
        label_kind: LabelKind,
        sample_weight: Any,
        like: Rows | None = None,
    ) -> FewShotState:
        """Return the state that checked labels give, and set the other learned attributes.

        ``like`` stands in for the unlabelled rows, where there are no rows at all.
        """
        n_members = check_count("n_members", self.n_members)
        device = resolve_device(self.device)
        seed = peek_seed(0 if self.random_state is None else self.random_state)
        classes = label_kind.classes(y, self.classes)
        if label_kind.is_multi_label and not len(classes):
            raise ValueError("No row has a label, so there is nothing to predict. Pass classes=.")
        pool = as_rows(self.unlabelled, "unlabelled") if self._has_unlabelled else None
        at_hand = [rows for rows in (X, pool, like) if rows is not None and count(rows)]
        row_format = self._row_format(at_hand[0])
        row_kind = row_format.kind
        examples = self._examples(X, label_kind.codes(y, classes), sample_weight, row_format)

        # What is learned without labels comes from the pool, or else from the rows at hand.
        if pool is not None:
            rows = self._inputs(pool, row_format, "unlabelled", reset=not len(y))
        elif len(y):
            rows = examples.inputs
        else:
            rows = self._inputs(like, row_format, "X", reset=True)
        names = self._class_names(classes, row_kind, rows)
        task = Task(len(classes), names, self._other_position(classes), has_pool=pool is not None)
        parts = _parts_to_learn_from(rows, examples, task, label_kind)
        unlabelled, sampled = self._learn_features(parts, row_kind, task, len(y), device)

        table = None
        if isinstance(rows, Table):
            if len(y):
                notice_labels_among_features(row_format.check(X, "X"), y)
            table = rows[sampled] if task.has_pool else rows
            unlabelled = _with_feature_columns(unlabelled, table)

        labelled = _labelled_data(examples, unlabelled, device)
        fit = _FITS[label_kind.name](unlabelled, labelled)
        reader = self._guess_reader(label_kind, classes)
        if table is not None and reader is not None:
            guesses = _pool_guesses(unlabelled, table, row_kind, reader, labelled.first(0))
            fit = guesses.stack(fit, labelled, examples.inputs)
        elif len(classes) and not len(y) and unlabelled.names is None:
            logger.warning(
                "The model has nothing to go by: no label, no weak label, and no class name that "
                "it can compare with these rows. So all classes are as likely."
            )

        posterior, left_out, _ = fit
        with_nan_row = pad(left_out.cpu(), (0, 0, 0, 1), value=torch.nan)
        self._left_out = with_nan_row[examples.places.clip(max=len(left_out))]
        if isinstance(label_kind, MultiLabel):
            probabilities = left_out.sigmoid().cpu().numpy()
            label_kind = label_kind.tuned(probabilities, examples.codes[: len(probabilities)])
        return FewShotState(
            row_kind=row_kind,
            label_kind=label_kind,
            classes=classes,
            n_labels=len(y),
            is_trained=label_kind.is_learnable(y),
            posterior=posterior,
            n_members=n_members,
            seed=seed,
            layout=row_format.layout,
        )

    def _guess_reader(self, label_kind: LabelKind, classes: Labels) -> GuessReader | None:
        """Return what reads the weak labels, if there are any to read."""
        # Embeddings for a cold start come from a fit with no classes, which can read no guess.
        can_read = len(classes) or self._first_label_kind.is_numeric
        if not (can_read and columns_named(self.weak_label_columns)):
            return None
        names = classes if self._names_of_numbered is None else self._names_of_numbered
        return GuessReader(label_kind, [as_text(name) for name in names])

    def _examples(
        self, X: Rows, codes: Labels, sample_weight: Any, row_format: RowFormat
    ) -> _Examples:
        """Return the rows that have a weight, with their copies merged."""
        if not len(codes):
            return _Examples(X, codes, weights=np.ones(0), places=np.arange(0))
        inputs = self._inputs(X, row_format, "X", reset=True)
        inputs, codes, weights = without_zero_weights(inputs, codes, sample_weight)
        distinct, places = _merge_copies(keys_of(row_format.kind, inputs), codes)
        summed_weights = np.bincount(places, weights).astype(float)
        return _Examples(take(inputs, distinct), codes[distinct], summed_weights, places)

    def _learn_features(
        self, parts: list[Rows], row_kind: RowKind, task: Task, n_labels: int, device: torch.device
    ) -> tuple[UnlabelledData, Positions]:
        """Fit the extractors on a sample of the first part, the same one from round to round.

        Return the sample's positions too.
        """
        non_empty = [part for part in parts if count(part)]
        are_embeddings = bool(task.names) and not isinstance(task.names[0], str)
        sources = sources_of(
            self.encoders,
            row_kind,
            self.cache_dir,
            device,
            non_empty,
            are_embeddings=are_embeddings,
        )
        rows = parts[0]
        size = sample_size(task.n_classes)
        limit = self._max_rows_to_encode(row_kind, n_labels)
        if limit is None:
            positions = random_sample(np.arange(count(rows)), size, np.random.default_rng(0))
        else:
            positions = stable_sample(rows, min(size, limit))
        sample = take(rows, positions)
        return prepare(sources, sample, keys_of(row_kind, sample), task, device), positions

    def _max_rows_to_encode(self, row_kind: RowKind, n_labels: int) -> int | None:
        on_gpu = resolve_device(self.device).type == "cuda"
        if not uses_pretrained(self.encoders, row_kind):
            return None
        return max_rows_to_encode(n_labels, on_gpu=on_gpu)


def _parts_to_learn_from(
    rows: Rows, examples: _Examples, task: Task, label_kind: LabelKind
) -> list[Rows]:
    """Return the rows to fit the extractors on. With no pool, the classes' names stand in."""
    labelled = main_part(examples.inputs)
    if task.has_pool:
        return [main_part(rows), labelled]
    if not task.names:
        return [main_part(rows)]
    are_texts = isinstance(task.names[0], str)
    names = task.names if are_texts else np.array(task.names)
    # Labels of a few classes would pull the features' centre to themselves.
    are_few = label_kind.name == "class" and len(np.unique(examples.codes)) <= len(names) / 2
    if are_few or not count(labelled):
        return [names, labelled]
    return [[*labelled, *names] if are_texts else np.vstack([labelled, names])]


def _with_feature_columns(unlabelled: UnlabelledData, table: Table) -> UnlabelledData:
    if not table.features.shape[1]:
        return unlabelled
    key = "features", content_keys(table.features).tobytes(), repr(table.features.dtypes.tolist())
    return unlabelled.derived(key, lambda: unlabelled.with_columns(table.features))


def _pool_guesses(
    unlabelled: UnlabelledData,
    table: Table,
    row_kind: RowKind,
    reader: GuessReader,
    no_labels: LabelledData,
) -> PoolGuesses:
    """Learn from the weak labels alone. A later round with the same pool reuses that."""

    def compute() -> PoolGuesses:
        if not unlabelled.task.has_pool:
            return PoolGuesses.without_pool(reader, table, row_kind, unlabelled.features.device)
        fit = _FITS[reader.label_kind.name](unlabelled, no_labels)
        return PoolGuesses.fit(reader, table, row_kind, unlabelled, fit.posterior)

    cells = content_keys(table.guesses).tobytes()
    return unlabelled.derived((reader.label_kind.name, tuple(reader.classes), cells), compute)


def _labelled_data(
    examples: _Examples, unlabelled: UnlabelledData, device: torch.device
) -> LabelledData:
    if len(examples.codes):
        features = extract_features(unlabelled.extractors, examples.inputs, device)
    else:
        features = unlabelled.features[:0]
    codes = torch.from_numpy(examples.codes).to(device)
    weights = torch.from_numpy(examples.weights).to(device, features.dtype)
    return LabelledData(features, codes, weights, unlabelled.task.n_classes)


def _features(posterior: Posterior, rows: Rows) -> Any:
    blocks = (points.features for points in posterior.in_blocks(rows, "Encoding"))
    if not posterior.inducing.dense.shape[1]:
        return sparse.vstack([sparse.hstack(block.views) for block in blocks], "csr")
    parts = (_weighed_dense_views(block, posterior.view_weights).cpu() for block in blocks)
    return concatenate(parts, count(rows)).numpy()


def _weighed_dense_views(rows: Features, weights: list[float]) -> Tensor:
    views = zip(rows.views, weights, strict=True)
    return torch.cat([view * weight**0.5 for view, weight in views if isinstance(view, Tensor)], 1)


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
