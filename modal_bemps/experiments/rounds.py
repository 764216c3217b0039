"""One round of simulated labelling: fit, test, pick.

A round depends on its seed, its number and the earlier picks, and on nothing else. So it gives
the same result on any worker and after any restart, and it needs no file.
"""

import inspect
import time
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from sklearn.base import clone

from modal_bemps.adapters.estimators import probabilities
from modal_bemps.adapters.model import Model
from modal_bemps.committees.splits import stratified_order
from modal_bemps.experiments.datasets import Dataset
from modal_bemps.experiments.folder import RoundRecord, Run
from modal_bemps.fewshot.base import FewShotModel
from modal_bemps.fewshot.tagger import FewShotTagger
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.kinds import label_kind_for
from modal_bemps.learner import ActiveLearner
from modal_bemps.rows.containers import Positions, take
from modal_bemps.runtime.devices import use_own_gpu
from modal_bemps.runtime.seeds import draw_seed
from modal_bemps.strategies.table import Strategy, labelled_argument, public_name

# Separate random streams. None depends on the strategy, so a seed's runs are paired.
_START, _VALIDATION, _FIT, _QUERY = range(4)


@dataclass(frozen=True)
class Schedule:
    """How many labels a run gets, and when."""

    n_start: int
    batch_size: int
    n_rounds: int
    n_validation: int


@dataclass(frozen=True)
class SimulatedRound:
    """The work of one round, sent whole to a worker.

    Dask would keep a large bare argument on a single worker, and lose it when that worker dies.
    """

    run: Run
    number: int
    earlier_picks: list[int]
    data: Dataset
    committee: Any
    strategy: Strategy | None
    """None trains on the whole pool."""
    schedule: Schedule

    def compute(self) -> RoundRecord:
        """Fit, test and pick, and return the round's record."""
        use_own_gpu()
        start, held_out = self._first_rows()
        labelled = np.array([*start, *self.earlier_picks], dtype=np.intp)
        unlabelled = self._other_rows(np.concatenate([labelled, held_out]))

        began = time.perf_counter()
        estimator = self._fit(labelled, held_out)
        fitted = time.perf_counter()
        metrics = self._test(estimator)
        tested = time.perf_counter()
        picks = self._pick(estimator, labelled, unlabelled)
        picked = time.perf_counter()

        is_first = self.number == 0 and self.strategy is not None
        return {
            **self.run.stored_fields(),
            "round": self.number,
            "n_labels": self._n_items(labelled),
            "n_extra_labels": self._n_items(held_out),
            **metrics,
            "fit_seconds": round(fitted - began, 4),
            "test_seconds": round(tested - fitted, 4),
            "query_seconds": round(picked - tested, 4),
            "threads": torch.get_num_threads(),
            "start_rows": start.tolist() if is_first else [],
            "validation_rows": held_out.tolist() if is_first else [],
            "picks": picks,
        }

    @cached_property
    def _label_kind(self) -> LabelKind:
        return label_kind_for(self.data.y_pool, Model(self.committee).label_kind)

    def _n_items(self, rows: Positions) -> int:
        return self._label_kind.spans(self.data.y_pool[rows]).total

    def _rng(self, stream: int, number: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.run.seed, stream, number])

    def _first_rows(self) -> tuple[Positions, Positions]:
        """Return the rows labelled at the start, and those of the fixed validation set."""
        all_rows = np.arange(len(self.data.y_pool))
        no_rows = all_rows[:0]
        if self.strategy is None:
            return all_rows, no_rows
        strata = self._label_kind.strata(self.data.y_pool)
        start = _stratified(strata, self.schedule.n_start, self._rng(_START))
        if self.run.validation != "fixed":
            return start, no_rows
        rest = np.setdiff1d(all_rows, start)
        held_out = _stratified(strata[rest], self.schedule.n_validation, self._rng(_VALIDATION))
        return start, rest[held_out]

    def _other_rows(self, used: Positions) -> Positions:
        """Return the pool rows that are not among the used ones, which come from a file."""
        n_rows = len(self.data.y_pool)
        others = np.setdiff1d(np.arange(n_rows), used)
        if len(others) + len(used) != n_rows:
            raise ValueError(
                f"The stored picks of {self.run} are not distinct pool rows. Delete its file."
            )
        return others

    def _fit(self, labelled: Positions, held_out: Positions) -> Any:
        """Return a new estimator, fitted on the labelled rows."""
        X = self.data.X_pool
        y = self.data.y_pool
        estimator = clone(self.committee)
        # Under the constant split the seed decides which rows are held out, so it stays fixed.
        number = 0 if self.run.validation == "constant" else self.number
        values = {
            "random_state": draw_seed(self._rng(_FIT, number)),
            "validation": self.run.validation,
            "validation_data": (take(X, held_out), y[held_out]) if len(held_out) else None,
        }
        _set_at_any_depth(estimator, values)

        classes = self._label_kind.classes(y)
        # A user would know the classes, and have the pool.
        if isinstance(estimator, FewShotModel | FewShotTagger):
            if len(classes) and estimator.get_params()["classes"] is None:
                estimator.set_params(classes=classes)
            if estimator.unlabelled is None:
                estimator.set_params(unlabelled=X)
        Model(estimator).fit(take(X, labelled), y[labelled], self._label_kind, classes, {})
        return estimator

    def _test(self, estimator: Any) -> dict[str, float]:
        """Return the fitted estimator's metrics on the test set."""
        model = Model(estimator, self._label_kind)
        outputs, classes = _TEST_OUTPUTS[self._label_kind.name](model, self.data)
        return model.label_kind.metrics(self.data.y_test, outputs, np.asarray(classes))

    def _pick(self, estimator: Any, labelled: Positions, unlabelled: Positions) -> list[int]:
        """Return the next batch, as positions in the pool."""
        if self.strategy is None or self.number == self.schedule.n_rounds:
            return []
        answer = self._call(self.strategy, estimator, labelled, unlabelled)
        has_scores = isinstance(answer, tuple) and len(answer) == 2
        picks = np.atleast_1d(answer[0] if has_scores else answer)
        size = self.schedule.batch_size
        if not _are_distinct_positions(picks, size, len(unlabelled)):
            raise ValueError(
                f"The strategy {self.run.strategy!r} must return {size} distinct positions "
                f"from 0 to {len(unlabelled) - 1}, but returned {answer!r:.200}."
            )
        return list(unlabelled[picks].tolist())

    def _call(
        self, strategy: Strategy, estimator: Any, labelled: Positions, unlabelled: Positions
    ) -> Any:
        """Call the strategy as a learner does, with the seed and labelled rows if it asks."""
        X_labelled = take(self.data.X_pool, labelled)
        if _is_ours(strategy):
            # A learner's labels would change CoreMSE's noise for a forest, and so stored runs.
            learner = estimator
        else:
            learner = _RoundLearner(estimator, strategy)
            learner.X_training = X_labelled
            learner.y_training = self.data.y_pool[labelled]
            learner.taught_label_kind = self._label_kind

        parameters = inspect.signature(strategy).parameters
        arguments = [learner, take(self.data.X_pool, unlabelled)]
        keywords = labelled_argument(strategy, X_labelled)
        if "n_instances" not in parameters and _takes_third_argument(strategy):
            arguments.append(self.schedule.batch_size)
        else:  # By name, since it is not always the third, as in modAL's max_EI.
            keywords["n_instances"] = self.schedule.batch_size
        if "random_state" in parameters:  # modAL's hand unknown keywords to predict_proba.
            keywords["random_state"] = draw_seed(self._rng(_QUERY, self.number))
        try:
            return strategy(*arguments, **keywords)
        except TypeError as error:
            error.add_note(
                f"The strategy {self.run.strategy!r} was called as "
                "strategy(learner, X, n_instances)."
            )
            raise


def _takes_third_argument(strategy: Strategy) -> bool:
    try:
        inspect.signature(strategy).bind_partial("learner", "X", "size")
    except TypeError:
        return False
    return True


class _RoundLearner(ActiveLearner):
    """A learner that has its estimator's attributes too, so a strategy may take it for either."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # copy and pickle look for hooks before there is an estimator.
            raise AttributeError(name)
        return getattr(self.estimator, name)


def _class_outputs(model: Model, data: Dataset) -> tuple[Any, Any]:
    return model.estimator.predict_proba(data.X_test), model.estimator.classes_


def _multi_label_outputs(model: Model, data: Dataset) -> tuple[Any, Any]:
    if model.takes_lists:
        return _class_outputs(model, data)
    # The model was fitted on a matrix of the pool's labels. A lone label has a column for "no".
    classes = model.label_kind.classes(data.y_pool)
    return probabilities(model.estimator, data.X_test)[:, -len(classes) :], classes


def _number_outputs(model: Model, data: Dataset) -> tuple[Any, Any]:
    return np.ravel(model.estimator.predict(data.X_test)), []


_TEST_OUTPUTS = {
    "class": _class_outputs,
    "multi_label": _multi_label_outputs,
    "number": _number_outputs,
}
"""By kind of label: any library's model's outputs on the test set, and their classes."""


def _stratified(strata: Labels, size: int, rng: np.random.Generator) -> Positions:
    """Draw rows in proportion to their strata, but one of each stratum first."""
    rank, rows_by_stratum = stratified_order(strata, rng)
    first_rows = [rows[0] for rows in rows_by_stratum]
    rank[first_rows] -= 1
    return np.sort(np.argsort(rank)[:size])


def _set_at_any_depth(estimator: Any, values: dict[str, Any]) -> None:
    """Set these parameters wherever the estimator, or one inside it, has them."""
    found = {}
    for path in estimator.get_params():
        name = path.split("__")[-1]
        if name in values:
            found[path] = values[name]
    estimator.set_params(**found)


def _is_ours(strategy: Strategy) -> bool:
    function = strategy.func if isinstance(strategy, partial) else strategy
    return public_name(function) is not None


def _are_distinct_positions(picks: Any, size: int, n_rows: int) -> bool:
    if picks.shape != (size,) or picks.dtype.kind not in "iu":
        return False
    return len(np.intersect1d(picks, np.arange(n_rows))) == size
