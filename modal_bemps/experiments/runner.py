"""Running every round of data sets x models x strategies x validation set-ups x seeds."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils.parallel import delayed

from modal_bemps.adapters.estimators import final_step
from modal_bemps.adapters.libraries import is_regressor
from modal_bemps.adapters.model import Model
from modal_bemps.committees import VALIDATIONS
from modal_bemps.committees.neural import NeuralCommittee
from modal_bemps.experiments.datasets import Dataset
from modal_bemps.experiments.rounds import Protocol, Round, Run, Strategy
from modal_bemps.experiments.settings import describe, describe_dataset
from modal_bemps.experiments.store import ALL_LABELS, Settings, Store, dataset_part, read_results
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.multi_label import label_kind_for
from modal_bemps.networks.recipes import RECIPES_VERSION
from modal_bemps.runtime.arguments import check_choice, check_count
from modal_bemps.runtime.blocks import streaming
from modal_bemps.runtime.progress import progress
from modal_bemps.strategies.table import strategy_named

logger = logging.getLogger(__name__)


def run_experiment(
    folder: str | os.PathLike[str],
    datasets: Mapping[str, Dataset],
    committee: Any,
    strategies: Iterable[str] | Mapping[str, str | Strategy],
    *,
    seeds: Iterable[int] = range(5),
    n_start: int = 26,
    batch_size: int = 50,
    n_rounds: int = 10,
    validations: Iterable[str] | None = None,
    n_validation: int = 200,
    all_labels: bool = True,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Simulate labelling, by default with the paper's protocol, and store each round in a folder.

    Calling it again computes only the rounds that the folder lacks. Data sets, named models,
    strategies, validation set-ups and seeds can be added; any other change is refused.

    Parameters
    ----------
    folder : path
    datasets : dict of name to Dataset
    committee : classifier or regressor, or dict of name to one
        Cloned for every round. The runner sets its ``random_state`` and its validation set-up, and
        gives a few-shot model the pool and its classes. A dict compares several models.
    strategies : list of names, or dict of name to strategy
        A function is called as ``strategy(committee, X, n_instances, random_state=seed)``.
    seeds : list of int
        Within a seed, every run starts from the same labels.
    n_start : int
        Labels at the start, stratified.
    batch_size, n_rounds : int
        The committee is tested at the start and after each of ``n_rounds`` batches.
        For a ``TokenCommittee`` these count sentences, and the results count their words.
    validations : list of "dynamic", "constant", "none" or "fixed", optional
        By default the committee's own.
    n_validation : int
        The pool rows that ``"fixed"`` sets aside and labels.
    all_labels : bool
        Also train once on each whole pool, for the report's reference line.
    n_jobs : int, optional
        Rounds computed at once, through joblib.

    Returns
    -------
    pandas.DataFrame
        Everything in the folder, as ``read_results`` gives it.
    """
    protocol = Protocol(
        check_count("n_start", n_start, minimum=2),
        check_count("batch_size", batch_size),
        check_count("n_rounds", n_rounds),
        check_count("n_validation", n_validation),
    )
    is_named = isinstance(committee, Mapping)
    given = (
        {n: committee[n] for n in _names("committee", committee)} if is_named else {"": committee}
    )
    models = {name: _check_committee(model) for name, model in given.items()}
    setups = _check_validations(validations, models)
    seeds = [check_count("A seed", seed, minimum=0) for seed in _distinct("seeds", seeds)]
    needed = (
        n_start
        + n_rounds * batch_size
        + n_validation * any("fixed" in own for own in setups.values())
    )
    if not isinstance(datasets, Mapping):
        raise TypeError(f"datasets must be a dict of name to Dataset, got {datasets!r:.60}.")
    checked = {
        (name, model): _check_dataset(name, datasets[name], Model(models[model]), needed)
        for name, model in product(_names("datasets", datasets), models)
    }
    plan = _Plan(checked, models, _check_strategies(strategies), protocol, Store(folder))
    runs = [
        Run(dataset, strategy, setup, seed, model)
        for (dataset, model), seed, strategy in product(checked, seeds, plan.strategies)
        for setup in setups[model]
    ]
    for dataset, model in checked if all_labels else ():
        # This run trains on the whole pool, so no rows are left for a fixed validation set.
        setup = "dynamic" if _own_validation(models[model]) else "none"
        runs.append(Run(dataset, ALL_LABELS, setup, 0, model))
    plan.execute(runs, n_jobs)
    return read_results(folder)


@dataclass(frozen=True)
class _Plan:
    """Workers only compute. This process stores the rounds, so they need no shared disk."""

    datasets: dict[tuple[str, str], Dataset]
    """By data set and model, since each model takes rows in a form of its own."""
    models: dict[str, Any]
    strategies: dict[str, Strategy]
    protocol: Protocol
    store: Store

    def execute(self, runs: list[Run], n_jobs: int | None) -> None:
        settings = self._settings(runs)
        for needed in settings.values():
            self.store.merged(needed)
        self._warn_of_older_training()
        self.store.folder.mkdir(parents=True, exist_ok=True)
        left = sum(self._length(run) - len(self.store.rounds(run)) for run in runs)
        logger.info("%d rounds to compute in %s.", left, self.store.folder)
        parallel = streaming(n_jobs, "generator_unordered")
        with progress("Experiment", left, "round") as bar, parallel:
            for rounds in self._next_rounds(runs):
                for record in parallel(delayed(Round.run)(work) for work in rounds):
                    self.store.add(record, settings[Run.of(record)])
                    bar.update()

    def _warn_of_older_training(self) -> None:
        stored = self.store.settings()
        if "committee" in stored and self._training("") and "training" not in stored:
            logger.warning(
                "The rounds in %s come from release 0.1, whose frozen heads and many-class "
                "fine-tuning were less accurate. New rounds are trained as today. To compare like "
                "with like, use a new folder.",
                self.store.folder,
            )

    def _training(self, model: str) -> Settings:
        is_neural = isinstance(final_step(self.models.get(model)), NeuralCommittee)
        return {"training": {"recipes": RECIPES_VERSION}} if is_neural else {}

    def _next_rounds(self, runs: list[Run]) -> Iterator[list[Round]]:
        """Yield the next round of each run. One data set at a time, whose features stay cached."""
        for place in self.datasets:
            own = [run for run in runs if (run.dataset, run.model) == place]
            for to_go in range(self.protocol.n_rounds + 1, 0, -1):
                due = (self._due(run, to_go) for run in own)
                if rounds := [work for work in due if work]:
                    yield rounds

    def _due(self, run: Run, to_go: int) -> Round | None:
        done = self.store.rounds(run)
        if self._length(run) - len(done) != to_go:
            return None
        picks = [row for record in done for row in record["picks"]]
        data, strategy = self.datasets[run.dataset, run.model], self.strategies.get(run.strategy)
        return Round(run, len(done), picks, data, self.models[run.model], strategy, self.protocol)

    def _length(self, run: Run) -> int:
        return 1 if run.strategy == ALL_LABELS else self.protocol.n_rounds + 1

    def _settings(self, runs: list[Run]) -> dict[Run, Settings]:
        """Return what each run's results depend on."""
        protocol = asdict(self.protocol)
        models = {name: describe(model) for name, model in self.models.items()}
        fixed = {"n_validation": protocol.pop("n_validation")}
        datasets = {
            (name, model): describe_dataset(data, Model(self.models[model]))
            for (name, model), data in self.datasets.items()
        }
        strategies = {name: describe(strategy) for name, strategy in self.strategies.items()}
        settings = {}
        for run in runs:
            parts = settings[run] = {
                "protocol": protocol,
                f"committee {run.model}" if run.model else "committee": models[run.model],
                **self._training(run.model),
                dataset_part(run.dataset, run.model): datasets[run.dataset, run.model],
            }
            if run.strategy in strategies:
                parts[f"strategy {run.strategy}"] = {"function": strategies[run.strategy]}
            if run.validation == "fixed":
                parts["fixed validation"] = fixed
        return settings


def _distinct(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, got {values!r:.60}.")
    if not (distinct := list(dict.fromkeys(values))):
        raise ValueError(f"{name} is empty: give at least one.")
    return distinct


def _names(name: str, values: Any) -> list[str]:
    names = _distinct(name, values)
    for value in names:
        if not isinstance(value, str) or value in ("", ALL_LABELS):
            raise ValueError(
                f"{name} needs names other than '' and {ALL_LABELS!r}, got {value!r:.60}. "
                "Name your own in a dict, such as {'mine': ...}."
            )
    return names


def _check_strategies(strategies: Any) -> dict[str, Strategy]:
    names = _names("strategies", strategies)
    given = strategies if isinstance(strategies, Mapping) else {name: name for name in names}
    return {name: s if callable(s) else strategy_named(s) for name, s in given.items()}


def _check_committee(committee: Any) -> Any:
    predicts = hasattr(committee, "predict_proba") or is_regressor(committee)
    if not (hasattr(committee, "get_params") and predicts):
        raise TypeError(
            "committee must be a scikit-learn classifier with predict_proba or a regressor, "
            f"such as TextCommittee() or ClassifierCommittee(estimator), got {committee!r:.60}."
        )
    committee = clone(committee)
    if getattr(committee, "validation_data", None) is not None:
        raise ValueError(
            "The runner draws the fixed validation set from the pool. Leave out the committee's "
            "validation_data, and pass validations=['fixed'] and n_validation."
        )
    if isinstance(committee, NeuralCommittee) and committee.trainable_layers == "auto":
        # "auto" differs between a GPU and a CPU, and one folder must not mix the two.
        committee.set_params(trainable_layers=committee._new_mode().layers)
    return committee


def _own_validation(committee: Any) -> str | None:
    values = committee.get_params().items()
    return next((value for name, value in values if name.split("__")[-1] == "validation"), None)


def _check_validations(validations: Any, models: dict[str, Any]) -> dict[str, list[str]]:
    """Return each model's set-ups. One without a validation parameter has only "none"."""
    own = {name: _own_validation(model) for name, model in models.items()}
    if validations is not None and not any(own.values()):
        raise ValueError(
            "validations needs a committee with a validation parameter, and "
            f"{type(next(iter(models.values()))).__name__} has none. Leave it out, or wrap a plain "
            "classifier in ClassifierCommittee(estimator)."
        )
    chosen = None if validations is None else _distinct("validations", validations)
    setups = {name: (chosen or [setup]) if setup else ["none"] for name, setup in own.items()}
    return {n: [check_choice("validation", s, VALIDATIONS) for s in setups[n]] for n in setups}


def _check_dataset(name: str, data: Dataset, model: Model, needed: int) -> Dataset:
    if not isinstance(data, Dataset):
        raise TypeError(f"datasets[{name!r}] must be a Dataset, got {type(data).__name__}.")
    X_pool = model.check_rows(data.X_pool, "X_pool")
    X_test = model.check_rows(data.X_test, "X_test")
    label_kind = label_kind_for(data.y_pool, model.label_kind)
    y_pool = model.check_labels(X_pool, data.y_pool, label_kind, "y_pool")
    y_test = model.check_labels(X_test, data.y_test, label_kind, "y_test")
    if len(y_pool) < needed:
        raise ValueError(
            f"The pool of {name!r} has {len(y_pool)} rows, but the experiment labels {needed}. "
            "Use fewer rounds, smaller batches or a larger pool."
        )
    if not label_kind.spans(y_test).total:
        raise ValueError(f"The test set of {name!r} is empty.")
    label_kind.join(y_pool, y_test)  # Raises if one holds 1 and the other "1".
    if label_kind.name != "number":
        _check_classes(name, label_kind, y_pool, label_kind.flatten(y_test))
    return replace(data, X_pool=X_pool, y_pool=y_pool, X_test=X_test, y_test=y_test)


def _check_classes(name: str, label_kind: LabelKind, y_pool: Labels, truth: Labels) -> None:
    classes = np.unique(label_kind.flatten(y_pool))
    if not label_kind.is_learnable(y_pool):
        found = ", ".join(map(repr, classes.tolist())) or "none"
        raise ValueError(f"The pool of {name!r} has only the class {found}.")
    if not np.isin(truth, classes).any():
        raise ValueError(
            f"The pool and the test set of {name!r} have no class in common: one has "
            f"{classes.tolist()!r:.200}, the other {np.unique(truth).tolist()!r:.200}."
        )
    if unknown := np.setdiff1d(truth, classes).tolist():
        logger.warning("%r has test classes that its pool lacks: %.200r.", name, unknown)
