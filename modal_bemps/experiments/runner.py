"""Running every round of data sets x models x strategies x validation set-ups x seeds."""

import inspect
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
from modal_bemps.experiments.descriptions import dataset_part, describe, describe_dataset
from modal_bemps.experiments.folder import (
    ALL_LABELS,
    ExperimentFolder,
    ExperimentSettings,
    RoundRecord,
    Run,
    read_results,
)
from modal_bemps.experiments.rounds import Schedule, SimulatedRound
from modal_bemps.fewshot.estimators import FewShotCommittee
from modal_bemps.labels.arrays import Labels
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.kinds import label_kind_for
from modal_bemps.labels.multi_label import form_of
from modal_bemps.networks.recipes import RECIPES_VERSION
from modal_bemps.runtime.arguments import check_choice, check_count
from modal_bemps.runtime.devices import streaming
from modal_bemps.runtime.loops import progress
from modal_bemps.strategies.table import Strategy, strategy_named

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
        A function is called as in a learner, ``strategy(learner, X, n_instances)``. One that has
        the argument ``random_state`` gets the round's seed.
    seeds : list of int
        Within a seed, every run starts from the same labels.
    n_start : int
        Labels at the start, stratified. A ``FewShotCommittee`` with one class per row needs none.
    batch_size, n_rounds : int
        The committee is tested at the start and after each of ``n_rounds`` batches.
        For a tagger these count sentences, and the results count their words.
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
    schedule = Schedule(
        check_count("n_start", n_start, minimum=0),
        check_count("batch_size", batch_size),
        check_count("n_rounds", n_rounds),
        check_count("n_validation", n_validation),
    )
    models = _check_models(committee)
    setups = _check_validations(validations, models)
    seeds = [check_count("A seed", seed, minimum=0) for seed in _distinct("seeds", seeds)]
    n_needed = n_start + n_rounds * batch_size
    if any("fixed" in names for names in setups.values()):
        n_needed += n_validation
    experiment = _Experiment(
        _check_datasets(datasets, models, n_needed),
        models,
        _check_strategies(strategies),
        schedule,
        ExperimentFolder(folder),
    )
    if experiment.needs_first_labels():
        check_count("n_start", n_start, minimum=2)
    runs = experiment.strategy_runs(setups, seeds)
    if all_labels:
        runs += experiment.all_labels_runs()
    experiment.compute(runs, n_jobs)
    return read_results(folder)


@dataclass(frozen=True)
class _Experiment:
    """The checked arguments of ``run_experiment``."""

    datasets: dict[tuple[str, str], Dataset]
    """By data set and model, since each model takes rows in a form of its own."""
    models: dict[str, Any]
    strategies: dict[str, Strategy]
    schedule: Schedule
    folder: ExperimentFolder

    def needs_first_labels(self) -> bool:
        """Tell whether any model can't be tested before it has labels."""
        if not all(isinstance(model, FewShotCommittee) for model in self.models.values()):
            return True
        # Only the labels show a model that a row can have several.
        return any(form_of(data.y_pool) for data in self.datasets.values())

    def strategy_runs(self, setups: dict[str, list[str]], seeds: list[int]) -> list[Run]:
        """Return a run per data set, model, seed, strategy and validation set-up of that model."""
        return [
            Run(dataset, strategy, setup, seed, model)
            for (dataset, model), seed, strategy in product(self.datasets, seeds, self.strategies)
            for setup in setups[model]
        ]

    def all_labels_runs(self) -> list[Run]:
        """Return the runs on the whole pool, which leave no rows for a fixed validation set."""
        runs = []
        for dataset, model in self.datasets:
            setup = "dynamic" if _own_validation(self.models[model]) else "none"
            runs.append(Run(dataset, ALL_LABELS, setup, 0, model))
        return runs

    def compute(self, runs: list[Run], n_jobs: int | None) -> None:
        """Compute the missing rounds. This process stores them, so workers need no shared disk."""
        settings = self._settings(runs)
        for run in runs:
            self.folder.check_settings(settings[run])
        self._warn_of_older_training()
        self.folder.path.mkdir(parents=True, exist_ok=True)
        n_missing = sum(self._n_missing(run) for run in runs)
        logger.info("%d rounds to compute in %s.", n_missing, self.folder.path)
        parallel = streaming(n_jobs, "generator_unordered")
        with progress("Experiment", n_missing, "round") as bar, parallel:
            for rounds in self._next_rounds(runs):
                for record in parallel(delayed(SimulatedRound.compute)(each) for each in rounds):
                    self.folder.add(record, settings[Run.of(record)])
                    bar.update()

    def _next_rounds(self, runs: list[Run]) -> Iterator[list[SimulatedRound]]:
        """Yield the rounds that can be computed at once, those furthest behind first.

        Data sets take turns, so that their features stay cached.
        """
        for dataset, model in self.datasets:
            own_runs = [run for run in runs if run.dataset == dataset and run.model == model]
            for n_missing in range(self.schedule.n_rounds + 1, 0, -1):
                rounds = []
                for run in own_runs:
                    finished = self.folder.rounds(run)
                    if self._length(run) - len(finished) == n_missing:
                        rounds.append(self._round_after(run, finished))
                if rounds:
                    yield rounds

    def _round_after(self, run: Run, finished: list[RoundRecord]) -> SimulatedRound:
        return SimulatedRound(
            run,
            number=len(finished),
            earlier_picks=[row for record in finished for row in record["picks"]],
            data=self.datasets[run.dataset, run.model],
            committee=self.models[run.model],
            strategy=self.strategies.get(run.strategy),
            schedule=self.schedule,
        )

    def _length(self, run: Run) -> int:
        return 1 if run.strategy == ALL_LABELS else self.schedule.n_rounds + 1

    def _n_missing(self, run: Run) -> int:
        return self._length(run) - len(self.folder.rounds(run))

    def _settings(self, runs: list[Run]) -> dict[Run, ExperimentSettings]:
        """Return what each run's results depend on."""
        protocol = asdict(self.schedule)
        n_validation = protocol.pop("n_validation")
        models = {name: describe(model) for name, model in self.models.items()}
        strategies = {name: describe(strategy) for name, strategy in self.strategies.items()}
        methods = {
            name: describe(strategy.__func__)
            for name, strategy in self.strategies.items()
            if inspect.ismethod(strategy)
        }
        datasets = {
            (name, model): describe_dataset(data, Model(self.models[model]))
            for (name, model), data in self.datasets.items()
        }
        settings = {}
        for run in runs:
            model_part = f"committee {run.model}" if run.model else "committee"
            parts = {"protocol": protocol, model_part: models[run.model]}
            if _is_neural(self.models[run.model]):
                parts["training"] = {"recipes": RECIPES_VERSION}
            parts[dataset_part(run.dataset, run.model)] = datasets[run.dataset, run.model]
            if run.strategy in strategies:
                parts[f"strategy {run.strategy}"] = {"function": strategies[run.strategy]}
            if run.strategy in methods:
                parts[f"method of strategy {run.strategy}"] = {"code": methods[run.strategy]}
            if run.validation == "fixed":
                parts["fixed validation"] = {"n_validation": n_validation}
            settings[run] = parts
        return settings

    def _warn_of_older_training(self) -> None:
        stored = self.folder.settings()
        has_no_recipes = "committee" in stored and "training" not in stored
        if has_no_recipes and _is_neural(self.models.get("")):
            logger.warning(
                "The rounds in %s come from release 0.1, whose frozen heads and many-class "
                "fine-tuning were less accurate. New rounds are trained as today. To compare like "
                "with like, use a new folder.",
                self.folder.path,
            )


def _is_neural(committee: Any) -> bool:
    return isinstance(final_step(committee), NeuralCommittee)


def _own_validation(committee: Any) -> str | None:
    """Return the validation set-up of the committee or of one inside it, if there is one."""
    for path, value in committee.get_params().items():
        if path.split("__")[-1] == "validation":
            return value
    return None


# Checking the arguments


def _distinct(argument: str, values: Any) -> list[Any]:
    """Return a list's distinct values, in their order, or raise if there are none."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{argument} must be a list, got {values!r:.60}.")
    distinct = list(dict.fromkeys(values))
    if not distinct:
        raise ValueError(f"{argument} is empty: give at least one.")
    return distinct


def _names(argument: str, values: Any) -> list[str]:
    """Return the names in a list, or a dict's keys, if results can be stored under them."""
    names = _distinct(argument, values)
    for name in names:
        if not isinstance(name, str) or name in ("", ALL_LABELS):
            raise ValueError(
                f"{argument} needs names other than '' and {ALL_LABELS!r}, got {name!r:.60}. "
                "Name your own in a dict, such as {'mine': ...}."
            )
    return names


def _check_strategies(strategies: Any) -> dict[str, Strategy]:
    functions = {}
    for name in _names("strategies", strategies):
        given = strategies[name] if isinstance(strategies, Mapping) else name
        functions[name] = given if callable(given) else strategy_named(given)
    return functions


def _check_models(committee: Any) -> dict[str, Any]:
    """Return clones of the committees by name. A lone committee's name is empty."""
    if not isinstance(committee, Mapping):
        return {"": _check_committee(committee)}
    return {name: _check_committee(committee[name]) for name in _names("committee", committee)}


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
        committee.set_params(trainable_layers=committee.resolve_trainable_layers())
    return committee


def _check_validations(validations: Any, models: dict[str, Any]) -> dict[str, list[str]]:
    """Return each model's set-ups. One without a validation parameter has only "none"."""
    own = {name: _own_validation(model) for name, model in models.items()}
    if validations is not None and not any(own.values()):
        first_model = next(iter(models.values()))
        raise ValueError(
            "validations needs a committee with a validation parameter, and "
            f"{type(first_model).__name__} has none. Leave it out, or wrap a plain "
            "classifier in ClassifierCommittee(estimator)."
        )
    chosen = [] if validations is None else _distinct("validations", validations)
    setups = {}
    for name, own_setup in own.items():
        if own_setup:
            wanted = chosen or [own_setup]
            setups[name] = [check_choice("validation", setup, VALIDATIONS) for setup in wanted]
        else:
            setups[name] = ["none"]
    return setups


def _check_datasets(
    datasets: Any, models: dict[str, Any], n_needed: int
) -> dict[tuple[str, str], Dataset]:
    """Return each data set as each model takes it."""
    if not isinstance(datasets, Mapping):
        raise TypeError(f"datasets must be a dict of name to Dataset, got {datasets!r:.60}.")
    return {
        (name, model): _check_dataset(name, datasets[name], Model(models[model]), n_needed)
        for name, model in product(_names("datasets", datasets), models)
    }


def _check_dataset(name: str, data: Dataset, model: Model, n_needed: int) -> Dataset:
    if not isinstance(data, Dataset):
        raise TypeError(f"datasets[{name!r}] must be a Dataset, got {type(data).__name__}.")
    X_pool = model.check_rows(data.X_pool, "X_pool")
    X_test = model.check_rows(data.X_test, "X_test")
    label_kind = label_kind_for(data.y_pool, model.label_kind)
    y_pool = model.check_labels(X_pool, data.y_pool, label_kind, "y_pool")
    y_test = model.check_labels(X_test, data.y_test, label_kind, "y_test")
    if len(y_pool) < n_needed:
        raise ValueError(
            f"The pool of {name!r} has {len(y_pool)} rows, but the experiment labels {n_needed}. "
            "Use fewer rounds, smaller batches or a larger pool."
        )
    if not label_kind.spans(y_test).total:
        raise ValueError(f"The test set of {name!r} is empty.")
    label_kind.join(y_pool, y_test)  # Raises if one holds 1 and the other "1".
    if label_kind.min_classes > 0:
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
    unknown = np.setdiff1d(truth, classes).tolist()
    if unknown:
        logger.warning("%r has test classes that its pool lacks: %.200r.", name, unknown)
