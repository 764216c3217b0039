"""A resumable campaign to label one table."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from modal_bemps.campaign import database, rounds, rows
from modal_bemps.campaign.answers import Answer, Report, record
from modal_bemps.campaign.model import (
    ModelInputs,
    check_device,
    checked_model,
    committee_for,
    locked_model_folder,
)
from modal_bemps.campaign.outputs import Output
from modal_bemps.campaign.sheet_answers import answers_in, notice_unread
from modal_bemps.campaign.sheets import PREDICTED, Sheet
from modal_bemps.campaign.status import Status, status_in
from modal_bemps.campaign.store import Row, Settings, Store, new_store, open_store
from modal_bemps.data.cells import as_text, folded
from modal_bemps.data.classes import ClassFinder, check_classes
from modal_bemps.data.columns import read_columns
from modal_bemps.data.tables import Source, name_of
from modal_bemps.inputs.arguments import check_choice, check_count
from modal_bemps.strategies.names import DEFAULT_STRATEGY, STRATEGIES


class Campaign:
    """The campaign in ``folder``. Every call that changes it is on disk when it returns.

    The object holds no state and no open file, so several processes can share a campaign.

    Examples
    --------
    >>> tickets = pd.DataFrame({"id": ["007", "008"], "text": ["Charged twice", "No login"]})
    >>> folder = getfixture("tmp_path")
    >>> campaign = Campaign.create(folder, tickets, classes=["billing", "account"])
    >>> campaign.label("007", "billing").labelled
    1
    >>> Campaign(folder).status().counts
    {'billing': 1, 'account': 0}
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._settings()

    def __repr__(self) -> str:
        """Return the call that opens this campaign."""
        return f"Campaign({str(self.folder)!r})"

    @classmethod
    def create(
        cls,
        folder: str | os.PathLike[str],
        table: Source,
        *,
        classes: Iterable[str] | None = None,
        text_column: str | None = None,
        id_column: str | None = None,
        label_column: str | None = None,
        model: str | os.PathLike[str] | None = None,
        strategy: str = DEFAULT_STRATEGY,
        batch_size: int = 20,
        encoding: str | None = None,
        sheet_name: str | None = None,
        header: bool = True,
        quotes: bool | None = None,
        random_state: int = 0,
    ) -> Self:
        """Copy a table into a new campaign. An existing campaign is never overwritten.

        Parameters
        ----------
        folder : path
        table : path or DataFrame
            A .csv, .tsv, .json, .jsonl or .parquet file, a workbook, or .txt with a text per line.
        classes : list of str, optional
            By default, those among the table's labels.
        text_column, id_column, label_column : str, optional
            By default the columns named text, id and label, in any letter case. With no id
            column the rows are numbered from 1. ``""`` ignores an id or label column.
        model : str or path, optional
            A Hugging Face encoder, by default ``TextCommittee``'s.
        strategy : str
            A short name such as "cover", "coremse" or "random".
        batch_size : int
            Rows per round.
        encoding : str, optional
            For text with no byte-order mark. By default UTF-8, or else Windows-1252.
        sheet_name : str, optional
            A workbook's sheet. By default the one visible sheet that has the text column.
        header : bool
            With False the first row is data, and columns are named by their numbers from 1.
        quotes : bool, optional
            Whether quotes enclose cells, or are part of the texts. By default the file shows which.
        random_state : int
        """
        home = Path(folder).expanduser().absolute()
        database.check_absent(home)
        strategy = check_choice("strategy", strategy, list(STRATEGIES))
        batch_size = check_count("batch_size", batch_size)
        random_state = check_count("random_state", random_state, minimum=0)
        names = None if classes is None else check_classes(classes)
        wanted = {"id": id_column, "text": text_column, "label": label_column}
        cells, columns = read_columns(
            table, wanted, encoding=encoding, sheet_name=sheet_name, header=header, quotes=quotes
        )
        if label_column is None:
            rows.notice_unread_labels(cells, columns)
        ids, labels, names = rows.checked_rows(cells, columns, names, name_of(table))
        is_file = not isinstance(table, pd.DataFrame)
        settings = Settings(
            source=str(Path(table).expanduser().resolve()) if is_file else None,
            n_rows=len(cells),
            columns=list(cells.columns),
            id_column=columns.id,
            text_column=columns.text,
            label_column=columns.label,
            model=None if model is None else checked_model(model),
            strategy=strategy,
            batch_size=batch_size,
            random_state=random_state,
        )
        with new_store(home) as store:
            store.set_settings(settings)
            store.add_classes(names)
            rows.store_rows(store, cells, ids, settings)
            store.add_answers(labels)
        return cls(home)

    @property
    def classes(self) -> list[str]:
        """The classes, in the order that they were named."""
        with open_store(self.folder) as store:
            return store.classes()

    def pending(self) -> pd.DataFrame:
        """Return the offered rows that have no answer yet, as id, text and an empty label."""
        with open_store(self.folder) as store:
            cells = [(row.id, row.text, "") for row in store.pending_rows()]
        return pd.DataFrame(cells, columns=["id", "text", "label"], dtype=object)

    def next(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        formula_guard: bool = True,
        force: bool = False,
        device: str = "auto",
    ) -> pd.DataFrame:
        """Return the pending rows, and write them to ``output``. It is empty when all is done.

        With no row pending, this trains the model on ``device`` and chooses a new batch first.
        A file that holds anything the campaign doesn't is replaced only with ``force``.
        """
        check_device(device)
        file = None if output is None else Output(self.folder, output, force, formula_guard)
        while (batch := self.pending()).empty and self._has_open_rows():
            rounds.offer_batch(self.folder, device)
        if file:
            file.write(batch)
        return batch

    def add(
        self,
        sheet: Source,
        *,
        encoding: str | None = None,
        sheet_name: str | None = None,
        header: bool = True,
        quotes: bool | None = None,
    ) -> Report:
        """Take all of a table's labels, by id, or none. A blank label changes nothing.

        The label "skip" skips a row, unless it is the name of a class. The options are those of
        ``create``, and with no header the columns are id, text and label, or id and label.
        """
        cells = Sheet.read(
            sheet,
            self._settings(),
            encoding=encoding,
            sheet_name=sheet_name,
            header=header,
            quotes=quotes,
        )
        with open_store(self.folder, writes=True) as store:
            answers, edited = answers_in(store, cells)
            report = record(store, answers)
            notice_unread(store, cells, edited)
        return report._replace(blank=len(cells.numbers) - len(answers))

    def text(self, id: str | int) -> str:
        """Return one row's text."""
        with open_store(self.folder) as store:
            return _row(store, id).text

    def label(self, id: str | int, label: str) -> Report:
        """Give one row a label, or correct it."""
        with open_store(self.folder, writes=True) as store:
            finder = ClassFinder(store.classes())
            if (name := finder.find(as_text(label))) is None:
                raise ValueError(f"For id {id!r}, {finder.why_not(as_text(label))}")
            return record(store, [Answer(_row(store, id), name)])

    def skip(self, id: str | int) -> Report:
        """Leave one row without a label, and don't offer it again."""
        with open_store(self.folder, writes=True) as store:
            return record(store, [Answer(_row(store, id), None)])

    def clear(self, id: str | int) -> None:
        """Take back one row's label or skip. If it was in a batch, it is pending again."""
        with open_store(self.folder, writes=True) as store:
            store.withdraw_answers([_row(store, id).position])

    def update(
        self,
        *,
        add_classes: Iterable[str] = (),
        model: str | os.PathLike[str] | None = None,
        strategy: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        """Add classes that are not there yet, or change the settings of later rounds."""
        names = check_classes(add_classes, "add_classes")
        model = None if model is None else checked_model(model)
        with open_store(self.folder, writes=True) as store:
            known = set(map(folded, store.classes()))
            store.add_classes([name for name in names if folded(name) not in known])
            new = store.settings()
            if model is not None:
                new = replace(new, model=model)
            if strategy is not None:
                new = replace(new, strategy=check_choice("strategy", strategy, list(STRATEGIES)))
            if batch_size is not None:
                new = replace(new, batch_size=check_count("batch_size", batch_size))
            store.set_settings(new)

    def status(self) -> Status:
        """Return the counts, an estimate of accuracy, and how much predictions still change."""
        with open_store(self.folder) as store:
            return status_in(store)

    def export(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        predict: bool = False,
        formula_guard: bool = True,
        force: bool = False,
        device: str = "auto",
    ) -> pd.DataFrame:
        """Return every row and original column with its label, and write them to ``output``.

        ``label`` holds only what people gave, and None elsewhere. With ``predict``, the model's
        class and its probability follow in the columns ``prediction`` and ``confidence``.
        ``force`` and ``device`` are as for ``next``.
        """
        check_device(device)
        file = None if output is None else Output(self.folder, output, force, formula_guard)
        with open_store(self.folder) as store:
            settings = store.settings()
            inputs = ModelInputs.read(store) if predict else None
            if inputs and not inputs.is_learnable:
                raise ValueError("Predicting needs labels of at least 2 classes. Label more rows.")
            table, texts = rows.labelled_table(store, settings, PREDICTED if predict else [])
        if inputs:
            with locked_model_folder(self.folder) as model_folder:
                committee = committee_for(inputs, model_folder, device)
                probabilities = committee.predict_proba(texts)
            table["prediction"] = committee.classes_[probabilities.argmax(1)].tolist()
            table["confidence"] = np.round(probabilities.max(1), 4)
        if file:
            file.write(table, has_predictions=predict)
        return table

    def _settings(self) -> Settings:
        with open_store(self.folder) as store:
            return store.settings()

    def _has_open_rows(self) -> bool:
        with open_store(self.folder) as store:
            return sum(store.answer_counts().values()) < store.settings().n_rows


def _row(store: Store, id: str | int) -> Row:
    if row := store.row(as_text(id).strip()):
        return row
    raise ValueError(f"The id {id!r} is not in this campaign.")
