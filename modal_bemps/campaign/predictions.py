"""A model's predictions as the columns of a table."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from modal_bemps.campaign.audit import audit_of
from modal_bemps.campaign.checks import CheckSample
from modal_bemps.campaign.columns import with_columns
from modal_bemps.campaign.fast import FastModel, fast_model
from modal_bemps.campaign.new_classes import notice_earlier_labels
from modal_bemps.campaign.rounds import fitted_model
from modal_bemps.campaign.rows import FINAL_COLUMNS, exported_names, labelled_table, original_table
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.span_files import TEXT_COLUMN
from modal_bemps.campaign.store import Store
from modal_bemps.campaign.threshold import Threshold, model_and_threshold
from modal_bemps.rows.containers import Rows
from modal_bemps.tables.cells import folded

logger = logging.getLogger(__name__)

PROBABILITY = "probability_{}"
CHECK_MARK = "is_check_row"

Part: TypeAlias = tuple[pd.DataFrame, list[str]]
"""Some rows of a table, with their texts or images."""


@dataclass(frozen=True)
class Export:
    """The campaign's rows with their labels, and what it takes to add the model's columns."""

    settings: Settings
    table: pd.DataFrame
    texts: list[str]
    cells: pd.DataFrame
    """The rows' cells under their stored names, if the model reads any."""
    probability_columns: list[str]
    extras: pd.DataFrame
    """The columns that follow the model's."""

    @classmethod
    def read(cls, store: Store, *, predict: bool, probabilities: bool, only_labelled: bool) -> Self:
        """Read the rows, and leave room for the columns that will be added."""
        settings = store.settings()
        if probabilities and settings.label_kind.is_numeric:
            raise ValueError("Probabilities need classes, and this campaign's labels are numbers.")
        if probabilities and settings.label_kind.has_offsets:
            raise ValueError("Probabilities are of whole rows' classes. For spans, use --predict.")
        if not predict:  # Fitting says so too.
            notice_earlier_labels(store)
        positions = _exported_positions(store, only_labelled)
        extras = _extras(store) if predict else pd.DataFrame()
        names = [PROBABILITY.format(name) for name in store.classes()] if probabilities else []
        added = [*settings.predicted_columns, *names, *extras.columns] if predict else []
        table, texts = labelled_table(store, settings, list(map(folded, added)), positions)
        table["label"] = settings.label_kind.exported(table["label"])
        if settings.label_kind.has_offsets:
            names_in_export = exported_names(settings, added)
            table.attrs[TEXT_COLUMN] = names_in_export[settings.text_column]
        reads_cells = predict and settings.engine.columns.beside_text
        cells = original_table(store, settings, positions) if reads_cells else table
        if predict and positions is not None:
            extras = extras.iloc[positions].reset_index(drop=True)
        return cls(settings, table, texts, cells, names, extras)

    def with_predictions(self, model: Any) -> pd.DataFrame:
        """Return the table with the model's columns. They are empty for an image that is lost."""
        settings = self.settings
        index = range(len(self.texts))
        readable = [at for at in index if settings.can_read(self.texts[at])]
        columns: dict[str, Any] = {name: [] for name in settings.predicted_columns}
        if readable:
            inputs = [settings.model_input(self.texts[at]) for at in readable]
            rows = with_columns(inputs, self.cells.iloc[readable], settings, _classes_of(model))
            columns = model.label_kind.prediction_columns(model, rows, with_second=False)
            if self.probability_columns:
                names = [PROBABILITY.format(name) for name in _classes_of(model)]
                probabilities = pd.DataFrame(model.predict_proba(rows).round(6), columns=names)
                columns.update(
                    probabilities.reindex(columns=self.probability_columns, fill_value=0).to_dict(
                        "list"
                    )
                )
        found = pd.DataFrame(columns, index=readable).reindex(index)
        table = self.table.assign(**found, **self.extras)
        if settings.target_accuracy:
            label, source = FINAL_COLUMNS
            is_unknown = table[label].isna() & (table[source] != "skipped")
            table[label] = table[label].mask(is_unknown, table["prediction"])
        return table


def _exported_positions(store: Store, only_labelled: bool) -> list[int] | None:
    """Return the rows to export, or None for all. A document's first passage stands for it."""
    passages = store.passages()
    if not (only_labelled or passages):
        return None
    positions: Iterable[int] = range(store.settings().n_rows)
    if only_labelled:
        labelled = {at for at, label in store.answers().items() if label}
        unfinished = {at - each.number + 1 for at, each in passages.items() if at not in labelled}
        positions = sorted(labelled - unfinished)
        begun = {at - passages[at].number + 1 for at in labelled if at in passages} & unfinished
        if begun:
            logger.warning(
                "%d partly labelled documents are left out. A full export has their spans so far.",
                len(begun),
            )
    return [at for at in positions if at not in passages or passages[at].number == 1]


def _extras(store: Store) -> pd.DataFrame:
    """Return the further columns of an export with predictions, for every row."""
    settings = store.settings()
    extras = pd.DataFrame(index=range(settings.n_rows))
    sample = CheckSample(store)
    checked = [at for at in sample.uniform_sample() if at in sample.answers]
    if checked and not store.passages():
        extras[CHECK_MARK] = extras.index.isin(checked)
    audit = audit_of(store)
    if audit is None:
        return extras
    answers = store.answers()
    # The guarantee is about the frozen predictions, and not about today's.
    labels = (store.frozen_predictions() if audit.is_running else {}) | answers
    sources = {at: "person" if label else "skipped" for at, label in answers.items()}
    model = "model" if audit.is_met else "model, not guaranteed"
    if not audit.is_met:
        logger.warning("The target accuracy is not reached yet, so final_label has no guarantee.")
    label_column, source_column = FINAL_COLUMNS
    extras[label_column] = pd.Series(list(map(labels.get, extras.index)), dtype=object)
    extras[source_column] = pd.Series([sources.get(at, model) for at in extras.index], dtype=object)
    return extras


@dataclass(frozen=True)
class Predictor:
    """Adds a campaign's predictions to the rows of another table."""

    settings: Settings
    model: Any
    threshold: Threshold | None = None
    fast: FastModel | None = None

    @classmethod
    def fit(
        cls,
        folder: Path,
        settings: Settings,
        parts: Iterable[Part],
        *,
        min_accuracy: float | None,
        fast: bool,
        device: str,
    ) -> Self:
        """Fit the model, with a threshold for ``min_accuracy``. Only ``fast`` reads the parts."""
        if fast and min_accuracy is not None:
            raise ValueError(
                "--min-accuracy is a promise about the full model, and --fast lets other models "
                "answer. Leave one of them out."
            )
        from modal_bemps.networks.cache import without_filling_cache  # torch is slow to import.

        if min_accuracy is not None:
            return cls(settings, *model_and_threshold(folder, min_accuracy, device))
        full = cls(settings, fitted_model(folder, device))
        if not fast:
            return full
        with without_filling_cache():
            chosen = fast_model(full.model, settings, map(full._model_rows, parts))
        return cls(settings, chosen.model, fast=chosen)

    def __call__(self, part: Part) -> pd.DataFrame:
        """Return a part of the table with the model's columns."""
        from modal_bemps.networks.cache import without_filling_cache

        table, _ = part
        rows = self._model_rows(part)
        with without_filling_cache():
            columns = self.model.label_kind.prediction_columns(self.model, rows, with_second=True)
        if self.threshold is not None:
            columns["is_accepted"] = np.array(columns["confidence"]) >= self.threshold.confidence
        clashing = [name for name in table.columns if folded(name) in columns]
        new_names = {name: _name_of_original(name, table.columns) for name in clashing}
        return table.rename(columns=new_names).assign(**columns)

    def _model_rows(self, part: Part) -> Rows:
        table, inputs = part
        return with_columns(inputs, table, self.settings, _classes_of(self.model))


def _classes_of(model: Any) -> list[str]:
    return [] if model.label_kind.is_numeric else model.classes_.tolist()


def _name_of_original(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_original"
    return name
