"""A resumable campaign to label one table."""

import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import pandas as pd

from modal_bemps.campaign import (
    class_changes,
    database,
    intake,
    new_classes,
    passages,
    predictions,
    rounds,
    rows,
    search,
    span_files,
    summary,
)
from modal_bemps.campaign.answers import Report, checked_label, find_row
from modal_bemps.campaign.class_changes import class_named
from modal_bemps.campaign.columns import Names, check_reads_columns, listed_names, set_columns
from modal_bemps.campaign.engines import check_device, engine_type
from modal_bemps.campaign.intake import Appended
from modal_bemps.campaign.outputs import Output
from modal_bemps.campaign.session import HOUR, WEEK, Session, as_sheet
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.shares import estimate_shares
from modal_bemps.campaign.sheets import SUGGESTION, Sheet
from modal_bemps.campaign.status import Status, status_in
from modal_bemps.campaign.store import Row, Store, new_store, open_store
from modal_bemps.campaign.suspects import lacking_new_classes, ranked_suspects
from modal_bemps.labels.base import EmptyLists
from modal_bemps.labels.kinds import kind_from_options
from modal_bemps.labels.names import check_descriptions
from modal_bemps.rows.texts import are_not_english
from modal_bemps.runtime.arguments import check_count
from modal_bemps.tables import formats
from modal_bemps.tables.cells import as_text, folded
from modal_bemps.tables.reading import Source, path_of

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
        table: Source | Sequence[Source],
        *,
        classes: Iterable[str] | None = None,
        text_column: str | Sequence[str] | None = None,
        image_column: str | None = None,
        id_column: str | None = None,
        label_column: str | None = None,
        weak_label_columns: Names = (),
        weak_label_file: Source | None = None,
        feature_columns: Names = (),
        multi_label: bool = False,
        numeric: bool = False,
        spans: bool = False,
        find: str | None = None,
        target_accuracy: float | None = None,
        model: str | os.PathLike[str] | None = None,
        fine_tune: bool = False,
        strategy: str | None = None,
        batch_size: int = 20,
        check_share: float = 0.2,
        double_share: float = 0.0,
        encoding: str | None = None,
        sheet_name: str | None = None,
        header: bool = True,
        quotes: bool | None = None,
        empty_lists: EmptyLists = None,
        random_state: int = 0,
    ) -> Self:
        """Copy a table into a new campaign. An existing campaign is never overwritten.

        Parameters
        ----------
        folder : path
        table : path or DataFrame
            A .csv, .tsv, .json, .jsonl, .parquet or .ris file, a workbook, .txt with a text per
            line, or a folder of images. With a list of those, the column ``file`` has each row's.
        classes : list of str, or dict of name to description, optional
            By default, those among the table's labels.
        text_column, id_column, label_column : str, optional
            By default the columns named text, id and label, in any letter case. With no id
            column the rows are numbered from 1. ``""`` ignores an id or label column. A list of
            text columns is read together, as title and abstract are by default.
        image_column : str, optional
            A column of image files, in place of texts. Paths start from the table's folder.
        weak_label_columns : list of str
            Columns of guesses, from an LLM, a rule or an older model. The model starts from them.
            They never become labels.
        weak_label_file : path or DataFrame, optional
            Another table that has those columns, and the rows' ids.
        feature_columns : list of str
            Columns of numbers, dates or categories, which the model reads beside the text.
        multi_label, numeric : bool
            A row has any number of classes, or a number.
        spans : bool
            A text has entities, each a start, an end and a class. The table may also be a CoNLL
            file or a folder of .txt files. A long text becomes a row for each of its passages.
        find : str, optional
            Offer the rows most likely to have this class, to find nearly all of them.
        target_accuracy : float, optional
            Such as 0.95. Offer the rows that lead soonest to a file in which, with 95% confidence,
            so many labels are right: people's, and the model's for the rest.
        model : str or path, optional
            A Hugging Face encoder. By default the English ones, which are "default", or a
            multilingual one if the texts need it.
        fine_tune : bool
            Train a ``TextCommittee`` or an ``ImageCommittee``, and not the few-shot model.
        strategy : str, optional
            A short name. By default "coremse", or "cover" when fine-tuning.
        batch_size : int
            Rows per round.
        check_share : float
            The share of each batch that is chosen at random, to measure accuracy.
        double_share : float
            The share of rows that a second named person is given too.
        encoding : str, optional
            For text with no byte-order mark. By default UTF-8, or else Windows-1252.
        sheet_name : str, optional
            A workbook's sheet. By default the one visible sheet that has the text column.
        header : bool
            With False the first row is data, and columns are named by their numbers from 1.
        quotes : bool, optional
            Whether quotes enclose cells, or are part of the texts. By default the file shows which.
        empty_lists : "none" or "open", optional
            With several labels or spans, whether ``[]`` says that a row has none, or is open.
        random_state : int
        """
        home = Path(folder).expanduser().absolute()
        database.check_absent(home)
        kind = kind_from_options(multi_label, numeric, classes, spans)
        check_reads_columns(kind, weak_label_columns, feature_columns, weak_label_file)
        described = {} if classes is None else check_descriptions(classes)
        if image_column and text_column:
            raise ValueError("A row is a text or an image: name only one of the two columns.")
        guess_columns = listed_names(weak_label_columns)
        is_label_a_guess = weak_label_file is None and "label" in map(folded, guess_columns)
        if label_column is None and is_label_a_guess:
            label_column = ""
        wanted = {"id": id_column, "text": image_column or text_column, "label": label_column}
        reading = {
            "encoding": encoding,
            "sheet_name": sheet_name,
            "header": header,
            "quotes": quotes,
        }
        started = time.time()
        sources = list(table) if isinstance(table, list | tuple) else [table]
        parts = [
            intake.read_rows(
                each, wanted, has_images=bool(image_column), has_spans=spans, **reading
            )
            for each in sources
        ]
        cells, columns, name, path, images = intake.joined(parts)
        if label_column is None:
            rows.notice_unread_labels(cells, columns, guess_columns + listed_names(feature_columns))
        declared = None if classes is None else list(described)
        new, names = rows.checked_rows(cells, columns, declared, kind, name, empty_lists)
        if label_column is None and weak_label_file is not None and all(new.labels):
            raise ValueError(
                f"Every row of {name} has a label. If those are guesses too, pass "
                "--weak-label-column label, and join the second file with update. If people gave "
                "them, pass --label-column label."
            )
        if model is None and images is None and are_not_english(new.texts):
            model = engine_type(kind, fine_tune).multilingual_model
            notice = "Many of the texts are not in English, so the model is %s. To undo that: %s."
            logger.warning(notice, model, "update --model default")
        settings = Settings(
            source=path,
            file_column=cells.columns[-1] if len(parts) > 1 else None,
            appended=[part.path for part in parts[1:] if part.path],
            n_rows=len(new.ids),
            n_first_rows=len(new.ids),
            columns=list(cells.columns),
            id_column=columns.id,
            text_column="" if columns.more_texts else columns.text,
            joined_columns=[columns.text, *columns.more_texts] if columns.more_texts else [],
            label_column=columns.label,
            kind=kind.name,
            images_checked_at=started if images else 0,
            find=_class_to_find(names, find),
        )
        settings = settings.with_images_in(images, home).changed(
            model=model,
            fine_tune=fine_tune,
            strategy=strategy,
            batch_size=batch_size,
            check_share=check_share,
            double_share=double_share,
            random_state=random_state,
            target_accuracy=target_accuracy,
        )
        with new_store(home) as store:
            store.set_settings(settings)
            store.add_classes({name: described.get(name) for name in names})
            rows.store_rows(store, cells, new, settings)
            set_columns(store, weak_label_columns, feature_columns, weak_label_file)
            store.set_settings(store.settings().changed())  # Checks that the engine reads those.
        return cls(home)

    @property
    def classes(self) -> list[str]:
        """The classes, in the order that they were named."""
        with open_store(self.folder) as store:
            return store.classes()

    def pending(self) -> pd.DataFrame:
        """Return the offered rows that have no answer yet, as id, text and an empty label."""
        with open_store(self.folder) as store:
            return as_sheet(store, store.pending_rows())

    def next(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        name: str | None = None,
        checks: bool | int = False,
        suggest: bool = False,
        show: Iterable[str] = (),
        formula_guard: bool = True,
        force: bool = False,
        device: str = "auto",
    ) -> pd.DataFrame:
        """Return the pending rows, and write them to ``output``. It is empty when all is done.

        With no row pending, this trains the model on ``device`` and chooses a new batch first.
        A file that may hold anything the campaign doesn't is replaced only with ``force``.
        People who give a ``name`` get different rows. ``suggest`` adds the model's suggestions,
        and ``show`` names other columns to add. ``checks`` gives only the check rows that it
        takes to judge the model, or if it is a number, so many check rows.
        """
        check_device(device)
        session = Session(self.folder, name)
        if output is not None:
            self._settings().check_is_typed(self.folder)
        seconds = HOUR if output is None else WEEK
        file = None if output is None else Output(self.folder, output, force, formula_guard)
        if checks:
            batch = session.take_checks(
                seconds, None if checks is True else check_count("checks", checks)
            )
            rounds.judge_model(self.folder, device)  # So that their labels give a figure at once.
        else:
            batch = session.take_batch(seconds, device)
        sheet = session.sheet(batch, show, suggest=suggest)
        if file:
            file.write_sheet(sheet)
        return sheet

    def add(
        self,
        sheet: Source,
        *,
        name: str | None = None,
        encoding: str | None = None,
        sheet_name: str | None = None,
        header: bool = True,
        quotes: bool | None = None,
        empty_lists: EmptyLists = None,
    ) -> Report:
        """Take all of a table's labels, by id, or none. A blank label changes nothing.

        The label "skip" skips a row, unless it is the name of a class. A named person's label
        for a row that another has labelled is a second answer, unless it is an edit in an export.
        The options are those of ``create``, and with no header the columns are id, text and
        label, or id and label.
        """
        path = path_of(sheet)
        is_from_a_tool = path and formats.format_of(path) in formats.TYPED
        cells = Sheet.read(
            sheet,
            self._settings(),
            self.classes,
            empty_lists or (None if is_from_a_tool else "none"),
            encoding=encoding,
            sheet_name=sheet_name,
            header=header,
            quotes=quotes,
        )
        return Session(self.folder, name).add(cells)

    def text(self, id: str | int) -> str:
        """Return one row's text."""
        with open_store(self.folder) as store:
            return "".join(row.text for row in _rows_of(store, id))

    def label(self, id: str | int, label: Any, *, name: str | None = None) -> Report:
        """Give one row a class, a list of classes or spans, or a number, or correct it.

        Spans count from the start of what the id names: a long document, or one of its passages.
        """
        session = Session(self.folder, name)
        with open_store(self.folder) as store:
            parts = store.passages_of(as_text(id).strip())
            if parts:
                whole = passages.Document(as_text(id).strip(), parts).row
                kind = store.settings().label_kind
                labels = passages.spread(store, kind, whole, checked_label(store, whole, label))
        if not parts:
            return session.answer(id, label)
        return _summed([session.answer(row.id, own) for row, own in labels])

    def skip(self, id: str | int, *, name: str | None = None) -> Report:
        """Leave one row without a label, and don't offer it again."""
        session = Session(self.folder, name)
        return _summed([session.skip(each) for each in self._ids_in(id)])

    def clear(self, id: str | int, *, name: str | None = None) -> None:
        """Take back all of one row's answers. If it was in a batch, it is pending again."""
        for each in self._ids_in(id):
            Session(self.folder, name).clear(each)

    def release(self, name: str | None = None) -> int:
        """Let others have the rows that a person holds, and return how many those were."""
        return Session(self.folder, name).release()

    def answers(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        history: bool = False,
        formula_guard: bool = True,
        force: bool = False,
    ) -> pd.DataFrame:
        """Return each person's standing answer per row, and write them to ``output``.

        The columns are id, person, label, note and time. A skip has no label. With ``history``,
        all that was ever said is listed, with its ``action`` and whether it ``stands``.
        """
        file = None if output is None else Output(self.folder, output, force, formula_guard)
        with open_store(self.folder) as store:
            table = rows.answers_table(store, history=history)
        if file:
            file.write(rows.answers_for_file(table))
        return table

    def append(
        self,
        table: Source,
        *,
        encoding: str | None = None,
        sheet_name: str | None = None,
        header: bool = True,
        quotes: bool | None = None,
        empty_lists: EmptyLists = None,
    ) -> Appended:
        """Add the table's new rows, with any labels, or none of them. Repeats are reported.

        It needs the campaign's text and id columns. The options are those of ``create``.
        """
        more = intake.read_like(
            self._settings(),
            table,
            encoding=encoding,
            sheet_name=sheet_name,
            header=header,
            quotes=quotes,
        )
        with open_store(self.folder, writes=True) as store:
            return intake.append(store, more, empty_lists)

    def update(
        self,
        *,
        add_classes: Iterable[str] = (),
        rename_classes: Mapping[str, str] | None = None,
        remove_classes: Iterable[str] = (),
        skipped_as: str | None = None,
        reopen_skipped: bool = False,
        confirm_labels: bool = False,
        find: str | None = None,
        target_accuracy: float | None = None,
        image_folder: str | os.PathLike[str] | None = None,
        weak_label_columns: Names = None,
        weak_label_file: Source | None = None,
        feature_columns: Names = None,
        model: str | os.PathLike[str] | None = None,
        fine_tune: bool | None = None,
        strategy: str | None = None,
        batch_size: int | None = None,
        check_share: float | None = None,
        double_share: float | None = None,
        encoding: str | None = None,
        sheet_name: str | None = None,
        header: bool = True,
        quotes: bool | None = None,
    ) -> None:
        """Change the classes, or the settings of later rounds. Replaced labels stay in the history.

        ``add_classes`` may be a dict of name to description, which also describes known classes.
        Renaming a class to another's name merges the two. A removed class's rows are open again.
        ``skipped_as`` gives all skipped rows a class, which may be new, and ``reopen_skipped``
        offers them again. ``find=""`` stops finding a class, and ``target_accuracy=0`` drops
        the target. ``image_folder`` is where the images have been moved to.

        With several labels or spans, rows that were labelled before a class was added wait for a
        review. ``confirm_labels`` says that their labels are complete as they are.

        ``weak_label_columns`` and ``feature_columns`` replace those of today, but the columns of a
        ``weak_label_file`` are added. The last four options say how to read that, as in ``create``.
        """
        if skipped_as is not None and reopen_skipped:
            raise ValueError("Skipped rows can get a class or be opened again, but not both.")
        changes = {
            "model": model,
            "fine_tune": fine_tune,
            "strategy": strategy,
            "batch_size": batch_size,
            "check_share": check_share,
            "double_share": double_share,
            "target_accuracy": target_accuracy,
        }
        reading = {
            "encoding": encoding,
            "sheet_name": sheet_name,
            "header": header,
            "quotes": quotes,
        }
        if model is not None:
            self._settings().changed(model=model)  # Ask the hub before the file is locked.
        with open_store(self.folder, writes=True) as store:
            class_changes.change_classes(store, add_classes, rename_classes or {}, remove_classes)
            if confirm_labels:
                new_classes.confirm_labels(store)
            if skipped_as is not None:
                class_changes.label_skipped(store, skipped_as)
            if reopen_skipped:
                class_changes.reopen_skipped(store)
            set_columns(store, weak_label_columns, feature_columns, weak_label_file, **reading)
            settings = store.settings()
            if find is not None:
                settings = replace(settings, find=_class_to_find(store.classes(), find))
            settings = settings.changed(**changes)
            images = settings.image_folder
            if image_folder is not None:
                images = _images_in(store, image_folder)
            store.set_settings(settings.with_images_in(images, self.folder))
            new_classes.notice_earlier_labels(store)

    def status(self, *, refresh: bool = False, device: str = "auto") -> Status:
        """Return the counts, how good the model is, and whether more labels are still paying.

        The figures are of the latest round's model. ``refresh`` fits and judges today's first.
        """
        if refresh:
            check_device(device)
            rounds.judge_model(self.folder, device)
        with open_store(self.folder) as store:
            return status_in(store)

    def shares(self, by: str | None = None, *, device: str = "auto") -> pd.DataFrame:
        """Return each class's share of the rows, or a number's mean, with its 95% interval.

        The columns are class, share, low and high, after the column ``by`` if one is named. Dates
        in that are grouped by month.
        """
        check_device(device)
        found = estimate_shares(self.folder, by, device)
        logger.log(
            logging.WARNING if found.thin_groups else logging.INFO, "%s", summary.shares(found)
        )
        return found.table

    def report(self, output: str | os.PathLike[str] | None = None) -> Path:
        """Write the status and the method as one page, by default report.html in the folder."""
        from modal_bemps.campaign.method import method_of
        from modal_bemps.campaign.report import write_page

        file = self.folder / "report.html" if output is None else Path(output).expanduser()
        with open_store(self.folder) as store:
            status = status_in(store)
            method = method_of(store)
        write_page(status, method, self.folder.name, file)
        return file

    def search(
        self,
        words: str | None = None,
        like: str | int | None = None,
        *,
        for_class: str | None = None,
        n: int = 20,
        device: str = "auto",
    ) -> pd.DataFrame:
        """Return open rows with any of the ``words``, or most ``like`` the row with that id.

        ``for_class`` gives those that would teach the model most about that class. The best ``n``
        come first, as id, text and an empty label.
        """
        check_device(device)
        if words is None and like is None and for_class is None:
            raise ValueError(
                "Search needs words, a class, or the id of a row that the others should be like."
            )
        if like is not None and for_class is not None:
            raise ValueError("Search for rows like one row or for a class, but not both.")
        with open_store(self.folder) as store:
            example = None if like is None else find_row(store, like)
            name = _class_to_find(store.classes(), for_class)
            found = search.open_matches(store, words)
        if example:
            found = search.most_alike(found, example, self._settings(), device)
        if name:
            found = search.most_helpful(self.folder, found, self.model(device=device), name)
        cells = [(row.id, row.text, "") for row in found[: check_count("n", n)]]
        return pd.DataFrame(cells, columns=["id", "text", "label"], dtype=object)

    def suspects(self, n: int = 20, *, device: str = "auto") -> pd.DataFrame:
        """Return the ``n`` labels that a model which has not seen them doubts most, worst first.

        The columns are id, text, label, suggestion and doubt. Reviewed labels are left out.
        While rows wait for a review after a new class, it returns those, with no doubt.
        """
        check_device(device)
        check_count("n", n)
        found = (lacking_new_classes(self.folder) or ranked_suspects(self.folder, device))[:n]
        cells = [
            (each.row.id, each.row.text, each.label, each.suggestion, each.doubt) for each in found
        ]
        columns = ["id", "text", "label", SUGGESTION, "doubt"]
        return pd.DataFrame(cells, columns=columns, dtype=object).astype({"doubt": float})

    def model(self, *, device: str = "auto") -> Any:
        """Return an estimator fitted on all labels. It saves and loads without the campaign."""
        check_device(device)
        return rounds.fitted_model(self.folder, device)

    def predict(
        self,
        table: Source,
        *,
        text_column: str | Sequence[str] | None = None,
        min_accuracy: float | None = None,
        fast: bool = False,
        device: str = "auto",
        encoding: str | None = None,
        sheet_name: str | None = None,
        header: bool = True,
        quotes: bool | None = None,
    ) -> pd.DataFrame:
        """Return another table with the model's prediction, its confidence and the second best.

        The texts are in columns named as the campaign's, unless ``text_column`` says otherwise.
        ``min_accuracy`` adds ``is_accepted``: with 95% confidence, those rows are right at least
        that often, if they are like the campaign's. ``fast`` lets cheaper models answer a large
        table's easy rows, and puts their agreement with the full model in ``attrs["agreement"]``.
        The other options are those of ``create``.
        """
        check_device(device)
        settings = self._settings()
        parts = list(
            intake.parts_to_predict(
                settings,
                table,
                text_column,
                encoding=encoding,
                sheet_name=sheet_name,
                header=header,
                quotes=quotes,
            )
        )
        predictor = predictions.Predictor.fit(
            self.folder, settings, parts, min_accuracy=min_accuracy, fast=fast, device=device
        )
        if predictor.threshold:
            level = logging.INFO if predictor.threshold.n_more == 0 else logging.WARNING
            logger.log(level, "%s", summary.threshold(predictor.threshold))
        result = pd.concat(map(predictor, parts))
        if predictor.fast:
            logger.info("%s", predictor.fast.note)
            result.attrs["agreement"] = predictor.fast.agreement
        if isinstance(table, pd.DataFrame) and table.index.names == [None]:
            return result.set_axis(table.index[result.index - 1])  # Empty rows are left out.
        return result.reset_index(drop=True)

    def export(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        predict: bool = False,
        probabilities: bool = False,
        only_labelled: bool = False,
        prodigy: bool = False,
        formula_guard: bool = True,
        force: bool = False,
        device: str = "auto",
    ) -> pd.DataFrame:
        """Return every row and original column with its label, and write them to ``output``.

        ``label`` holds only what people gave, and None elsewhere. With ``predict``, the model's
        class and its probability follow in the columns ``prediction`` and ``confidence``, and with
        a target accuracy ``final_label``. ``probabilities`` adds each class's too.
        ``force`` and ``device`` are as for ``next``.

        Long documents come whole. Spans are written as doccano has them, with ``prodigy`` as
        Prodigy does, and to a .conll file as tags.
        """
        check_device(device)
        if prodigy and not self._settings().label_kind.has_offsets:
            raise ValueError("--prodigy is for spans, and this campaign has other labels.")
        if output and formats.format_of(Path(output)) in formats.CONLL and (predict or prodigy):
            raise ValueError(
                "An export to CoNLL holds people's tags alone. For the model's, use predict."
            )
        file = None if output is None else Output(self.folder, output, force, formula_guard)
        predict = predict or probabilities
        with open_store(self.folder) as store:
            export = predictions.Export.read(
                store, predict=predict, probabilities=probabilities, only_labelled=only_labelled
            )
        table = export.table
        if predict and len(table):
            table = export.with_predictions(self.model(device=device))
        if file:
            file.write(span_files.for_prodigy(table) if prodigy else table)
        return table

    def _ids_in(self, id: str | int) -> list[str]:
        with open_store(self.folder) as store:
            return [row.id for row in _rows_of(store, id)]

    def _settings(self) -> Settings:
        with open_store(self.folder) as store:
            return store.settings()


def holds_campaign(folder: str | os.PathLike[str]) -> bool:
    """Tell whether there is a campaign in this folder."""
    return Path(folder, database.FILE).expanduser().exists()


def _rows_of(store: Store, id: str | int) -> list[Row]:
    """Return the passages of the document that has this id, or else the one row."""
    return store.passages_of(as_text(id).strip()) or [find_row(store, id)]


def _summed(reports: list[Report]) -> Report:
    *counts, changed = zip(*reports, strict=True)
    labelled, skipped, unchanged, blank = map(sum, counts)
    return Report(labelled, skipped, unchanged, blank, list(chain.from_iterable(changed)))


def _images_in(store: Store, given: str | os.PathLike[str]) -> str:
    """Return the folder that the images were moved to, if they are there."""
    folder = Path(given).expanduser().resolve()
    settings = store.settings()
    if not settings.has_images:
        raise ValueError("This campaign's rows are texts, so it has no folder of images.")
    first = store.rows_at(range(min(100, settings.n_rows)))
    if not any((folder / row.text).is_file() for row in first):
        raise FileNotFoundError(f"{folder} doesn't hold the images, such as {first[0].text!r}.")
    return str(folder)


def _class_to_find(classes: list[str], name: str | None) -> str | None:
    if name and not classes:
        raise ValueError("That needs a class, and this campaign's labels are numbers.")
    return class_named(classes, name) if name else None
