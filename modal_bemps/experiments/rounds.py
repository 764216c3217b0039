"""One round of simulated labelling: fit, test, pick.

A round depends on its seed, its number and the earlier picks, and on nothing else. So it gives
the same result on any worker and after any restart, and it needs no file.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import clone

from modal_bemps.adapters.estimators import probabilities
from modal_bemps.adapters.model import Model
from modal_bemps.committees.splits import stratified_order
from modal_bemps.experiments.datasets import Dataset
from modal_bemps.fewshot.base import FewShotModel
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.multi_label import label_kind_for
from modal_bemps.rows.containers import Positions, take
from modal_bemps.runtime.devices import use_own_gpu
from modal_bemps.runtime.seeds import draw_seed
from modal_bemps.strategies.table import labelled_argument

Strategy = Callable[..., Any]

# Separate random streams. None depends on the strategy, so a seed's runs are paired.
_START, _VALIDATION, _FIT, _QUERY = range(4)


class Run(NamedTuple):
    """What names one learning curve."""

    dataset: str
    strategy: str
    validation: str
    seed: int
    model: str = ""
    """Empty where an experiment has one unnamed committee."""

    @classmethod
    def of(cls, record: dict[str, Any]) -> Self:
        """Return the run that a stored round belongs to."""
        return cls(**{name: record[name] for name in cls._fields if name in record})

    def names(self) -> dict[str, Any]:
        """Return the fields that are stored."""
        return {name: value for name, value in self._asdict().items() if value != ""}


@dataclass(frozen=True)
class Protocol:
    """How many labels a run gets, and when."""

    n_start: int
    batch_size: int
    n_rounds: int
    n_validation: int


@dataclass(frozen=True)
class Round:
    """The work of one round, sent whole to a worker.

    Dask would keep a large bare argument on a single worker, and lose it when that worker dies.
    """

    curve: Run
    number: int
    earlier_picks: list[int]
    data: Dataset
    committee: Any
    strategy: Strategy | None
    """None trains on the whole pool."""
    protocol: Protocol

    def run(self) -> dict[str, Any]:
        """Return the round's record."""
        use_own_gpu()
        start, held = self._first_rows()
        labelled = np.array([*start, *self.earlier_picks], dtype=np.intp)
        used = np.concatenate([labelled, held])
        if len(np.intersect1d(used, np.arange(len(self.data.y_pool)))) != len(used):
            raise ValueError(
                f"The stored picks of {self.curve} are not distinct pool rows. Delete its file."
            )
        began = time.perf_counter()
        model = self._fit(labelled, held)
        fitted = time.perf_counter()
        metrics = self._test(model)
        tested = time.perf_counter()
        picks = self._pick(model, labelled, used)
        is_first = self.number == 0 and self.strategy is not None
        return {
            **self.curve.names(),
            "round": self.number,
            "n_labels": self._n_items(labelled),
            "n_extra_labels": self._n_items(held),
            **metrics,
            "fit_seconds": round(fitted - began, 4),
            "test_seconds": round(tested - fitted, 4),
            "query_seconds": round(time.perf_counter() - tested, 4),
            "threads": torch.get_num_threads(),
            "start_rows": start.tolist() if is_first else [],
            "validation_rows": held.tolist() if is_first else [],
            "picks": picks,
        }

    @property
    def _label_kind(self) -> LabelKind:
        return label_kind_for(self.data.y_pool, Model(self.committee).label_kind)

    def _n_items(self, rows: Positions) -> int:
        return self._label_kind.spans(self.data.y_pool[rows]).total

    def _test(self, estimator: Any) -> dict[str, float]:
        X, label_kind, model = (
            self.data.X_test,
            self._label_kind,
            Model(estimator, self._label_kind),
        )
        if label_kind.is_numeric:
            outputs, classes = np.ravel(estimator.predict(X)), np.zeros(0)
        elif label_kind.name == "class" or model.takes_lists:
            label_kind, outputs, classes = (
                model.label_kind,
                estimator.predict_proba(X),
                estimator.classes_,
            )
        else:  # Our committee in a search has a threshold. A lone label has a column for "no".
            label_kind, classes = model.label_kind, label_kind.classes(self.data.y_pool)
            outputs = probabilities(estimator, X)[:, -len(classes) :]
        return label_kind.metrics(self.data.y_test, outputs, np.asarray(classes))

    def _rng(self, stream: int, number: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.curve.seed, stream, number])

    def _first_rows(self) -> tuple[Positions, Positions]:
        """Return the rows labelled at the start, and those of the fixed validation set."""
        y = self._label_kind.strata(self.data.y_pool)
        everything = np.arange(len(y))
        if self.strategy is None:
            return everything, everything[:0]
        start = _stratified(y, self.protocol.n_start, self._rng(_START))
        if self.curve.validation != "fixed":
            return start, everything[:0]
        rest = np.setdiff1d(everything, start)
        return start, rest[_stratified(y[rest], self.protocol.n_validation, self._rng(_VALIDATION))]

    def _fit(self, labelled: Positions, held: Positions) -> Any:
        X, y, model = self.data.X_pool, self.data.y_pool, clone(self.committee)
        # Under the constant split the seed decides which rows are held out, so it stays fixed.
        number = 0 if self.curve.validation == "constant" else self.number
        values = {
            "random_state": draw_seed(self._rng(_FIT, number)),
            "validation": self.curve.validation,
            "validation_data": (take(X, held), y[held]) if len(held) else None,
        }
        names = {name: name.split("__")[-1] for name in model.get_params()}
        model.set_params(**{name: values[last] for name, last in names.items() if last in values})
        classes = self._label_kind.classes(y)
        if isinstance(model, FewShotModel):  # A user would know the classes, and have the pool.
            known = {"classes": classes if len(classes) else None, "unlabelled": X}
            unset = [
                name for name in known if known[name] is not None and getattr(model, name) is None
            ]
            model.set_params(**{name: known[name] for name in unset})
        Model(model).fit(take(X, labelled), y[labelled], self._label_kind, classes, {})
        return model

    def _pick(self, model: Any, labelled: Positions, used: Positions) -> list[int]:
        if self.strategy is None or self.number == self.protocol.n_rounds:
            return []
        size, free = self.protocol.batch_size, np.setdiff1d(np.arange(len(self.data.y_pool)), used)
        seed = draw_seed(self._rng(_QUERY, self.number))
        X = self.data.X_pool
        known = labelled_argument(self.strategy, take(X, labelled))
        try:
            answer = self.strategy(model, take(X, free), size, random_state=seed, **known)
        except TypeError as error:
            error.add_note(
                f"The strategy {self.curve.strategy!r} was called as "
                "strategy(committee, X, n_instances, random_state=seed)."
            )
            raise
        picks = np.asarray(answer)
        if not (
            picks.shape == (size,)
            and picks.dtype.kind in "iu"
            and len(np.intersect1d(picks, np.arange(len(free)))) == size
        ):
            raise ValueError(
                f"The strategy {self.curve.strategy!r} must return {size} distinct positions "
                f"from 0 to {len(free) - 1}, but returned {answer!r:.200}."
            )
        return list(free[picks].tolist())


def _stratified(y: Labels, size: int, rng: np.random.Generator) -> Positions:
    """Draw rows in proportion to their classes, but one of each class first."""
    rank, classes = stratified_order(y, rng)
    rank[[rows[0] for rows in classes]] -= 1
    return np.sort(np.argsort(rank)[:size])
