"""A resumable campaign to label one table."""

import logging
import os
import sqlite3
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from modal_bemps.campaign import pool, rounds, store
from modal_bemps.campaign.answers import Answer, Report, record, withdraw
from modal_bemps.campaign.classes import ClassFinder, check_classes, classes_among
from modal_bemps.campaign.ids import Row, row_with
from modal_bemps.campaign.model import committee_for
from modal_bemps.campaign.problems import Problems
from modal_bemps.campaign.sheets import Sheet, Source, answers_in, check_replaceable
from modal_bemps.campaign.status import Status, status_in
from modal_bemps.campaign.store import Settings, transaction
from modal_bemps.data.cells import as_text, folded
from modal_bemps.data.tables import name_of, read_table
from modal_bemps.data.writing import write_table
from modal_bemps.inputs.arguments import check_choice, check_count
from modal_bemps.strategies.names import DEFAULT_STRATEGY, STRATEGIES

logger = logging.getLogger(__name__)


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
        random_state: int = 0,
    ) -> Self:
        """Copy a table into a new campaign. An existing campaign is never overwritten.

        Parameters
        ----------
        folder : path
        table : path or DataFrame
            A .csv, .tsv, .jsonl, .parquet or .xlsx file, or .txt with one text per line.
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
        random_state : int
        """
        home = Path(folder).expanduser().absolute()
        store.check_absent(home)
        strategy = check_choice("strategy", strategy, list(STRATEGIES))
        batch_size = check_count("batch_size", batch_size)
        random_state = check_count("random_state", random_state, minimum=0)
        names = None if classes is None else check_classes(classes)
        wanted = {"id": id_column, "text": text_column, "label": label_column}
        cells = read_table(table, encoding=encoding, columns=[n or r for r, n in wanted.items()])
        id_column, text_column, label_column = pool.choose_columns(cells, wanted, name_of(table))
        if names is None:
            names = classes_among(cells[label_column].tolist() if label_column else [])
        if len(names) < 2:
            raise ValueError(
                f"A campaign needs at least 2 classes, and has {names}. Name them with --classes."
            )
        problems = Problems(name_of(table))
        ids = pool.checked_ids(cells, id_column, problems)
        labels = pool.checked_labels(cells, label_column, names, problems)
        problems.raise_any()
        pool.notice_empty_texts(cells, text_column)
        is_file = not isinstance(table, pd.DataFrame)
        settings = Settings(
            source=str(Path(table).expanduser().resolve()) if is_file else None,
            n_rows=len(cells),
            columns=list(cells.columns),
            id_column=id_column,
            text_column=text_column,
            label_column=label_column,
            model=None if model is None else _model_name(model),
            strategy=strategy,
            batch_size=batch_size,
            random_state=random_state,
        )
        with store.creating(home) as db:
            settings.write(db)
            store.add_classes(db, names)
            pool.store_rows(db, cells, ids, settings)
            db.executemany("INSERT INTO answers VALUES (?, ?)", labels)
        return cls(home)

    @property
    def classes(self) -> list[str]:
        """The classes, in the order that they were named."""
        with transaction(self.folder) as db:
            return store.classes_in(db)

    def pending(self) -> pd.DataFrame:
        """Return the offered rows that have no answer yet, as id, text and an empty label."""
        with transaction(self.folder) as db:
            rows = [(row.id, row.text, "") for row in rounds.pending_in(db)]
        return pd.DataFrame(rows, columns=["id", "text", "label"], dtype=object)

    def next(
        self, output: str | os.PathLike[str] | None = None, *, formula_guard: bool = True
    ) -> pd.DataFrame:
        """Return the pending rows, and write them to ``output``. It is empty when all is done.

        With no row pending, this trains the model and chooses a new batch first.
        """
        self._check_output(output)
        while (batch := self.pending()).empty and self._has_open_rows():
            rounds.offer_batch(self.folder)
        self._write(batch, output, formula_guard)
        return batch

    def add(self, sheet: Source, *, encoding: str | None = None) -> Report:
        """Take all of a table's labels, by id, or none. A blank label changes nothing.

        The label "skip" skips a row, unless it is the name of a class.
        """
        cells = Sheet.read(sheet, self._settings(), encoding)
        with transaction(self.folder, writes=True) as db:
            answers, edited = answers_in(db, cells)
            report = record(db, answers)
        if edited:
            logger.warning(
                "The text differs from the campaign's in %d of the rows of %s, first in row %d. "
                "Their labels were taken by id, and the stored texts stay as they were.",
                len(edited),
                cells.name,
                edited[0],
            )
        return report._replace(blank=len(cells.numbers) - len(answers))

    def text(self, id: str | int) -> str:
        """Return one row's text."""
        with transaction(self.folder) as db:
            return _row(db, id).text

    def label(self, id: str | int, label: str) -> Report:
        """Give one row a label, or correct it."""
        with transaction(self.folder, writes=True) as db:
            finder = ClassFinder(store.classes_in(db))
            if (name := finder.find(as_text(label))) is None:
                raise ValueError(f"For id {id!r}, {finder.why_not(as_text(label))}")
            return record(db, [Answer(_row(db, id), name)])

    def skip(self, id: str | int) -> Report:
        """Leave one row without a label, and don't offer it again."""
        with transaction(self.folder, writes=True) as db:
            return record(db, [Answer(_row(db, id), None)])

    def clear(self, id: str | int) -> None:
        """Take back one row's label or skip. If it was in a batch, it is pending again."""
        with transaction(self.folder, writes=True) as db:
            withdraw(db, [_row(db, id).position])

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
        with transaction(self.folder, writes=True) as db:
            known = set(map(folded, store.classes_in(db)))
            store.add_classes(db, [name for name in names if folded(name) not in known])
            new = Settings.read(db)
            if model is not None:
                new = replace(new, model=_model_name(model))
            if strategy is not None:
                new = replace(new, strategy=check_choice("strategy", strategy, list(STRATEGIES)))
            if batch_size is not None:
                new = replace(new, batch_size=check_count("batch_size", batch_size))
            new.write(db)

    def status(self) -> Status:
        """Return the counts, an estimate of accuracy, and how much predictions still change."""
        with transaction(self.folder) as db:
            return status_in(db)

    def export(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        predict: bool = False,
        formula_guard: bool = True,
    ) -> pd.DataFrame:
        """Return every row and original column with its label, and write them to ``output``.

        ``label`` holds only what people gave, and None elsewhere. With ``predict``, the model's
        class and its probability follow in the columns ``prediction`` and ``confidence``.
        """
        self._check_output(output)
        with transaction(self.folder) as db:
            settings = Settings.read(db)
            lesson = rounds.lesson_in(db, settings) if predict else None
            if lesson and not lesson.has_two_classes:
                raise ValueError("Predicting needs labels of at least 2 classes. Label more rows.")
            added = ["prediction", "confidence"] if predict else []
            table, texts = pool.labelled_table(db, settings, added)
        if lesson:
            with rounds.model_turn(self.folder) as model_folder:
                committee = committee_for(lesson, model_folder)
                probabilities = committee.predict_proba(texts)
            table["prediction"] = committee.classes_[probabilities.argmax(1)].tolist()
            table["confidence"] = np.round(probabilities.max(1), 4)
        self._write(table, output, formula_guard)
        return table

    def _settings(self) -> Settings:
        with transaction(self.folder) as db:
            return Settings.read(db)

    def _has_open_rows(self) -> bool:
        with transaction(self.folder) as db:
            (n_answered,) = db.execute("SELECT count(*) FROM answers").fetchone()
            return bool(n_answered < Settings.read(db).n_rows)

    def _check_output(self, output: str | os.PathLike[str] | None) -> None:
        if output is not None:
            check_replaceable(self.folder, self._settings(), output)

    @staticmethod
    def _write(table: pd.DataFrame, output: str | os.PathLike[str] | None, guard: bool) -> None:
        if output is not None:
            write_table(table, output, formula_guard=guard)


def _row(db: sqlite3.Connection, id: str | int) -> Row:
    if row := row_with(db, as_text(id).strip()):
        return row
    raise ValueError(f"The id {id!r} is not in this campaign.")


def _model_name(model: str | os.PathLike[str]) -> str:
    """Make a folder's path absolute, since later commands may run from anywhere."""
    if not os.fspath(model).strip():
        raise ValueError("model must be a Hugging Face name or a folder, and it is empty.")
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else os.fspath(model)
