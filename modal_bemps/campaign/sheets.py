"""A table that comes back to a campaign: its columns, its rows and the answers in it."""

import hashlib
import logging
import os
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from modal_bemps.campaign import passages, rows, span_files
from modal_bemps.campaign.answers import Answer
from modal_bemps.campaign.log import RowState
from modal_bemps.campaign.new_classes import earlier_labels
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Row, Store
from modal_bemps.labels.base import EmptyLists
from modal_bemps.labels.cells import notice_missing, plain_label
from modal_bemps.labels.kinds import label_cells
from modal_bemps.tables import formats
from modal_bemps.tables.cells import Problems, as_number, folded, unguarded
from modal_bemps.tables.columns import find_column, listed_columns, with_accepted_labels
from modal_bemps.tables.grids import with_progress
from modal_bemps.tables.reading import Source, name_of, path_of, read_table
from modal_bemps.tables.workbooks import stored_numbers

logger = logging.getLogger(__name__)


def normalised_text(text: str) -> str:
    """Return the text without what a spreadsheet may change: spacing and guard apostrophes."""
    if unguarded(text) != text:
        text = text.lstrip("'")
    return " ".join(text.split())


def file_digest(file: Path) -> str:
    """Return a digest of a file's name and bytes."""
    named = hashlib.sha256(os.fsencode(file.name) + b"\0")
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: named).hexdigest()


class RowFinder:
    """Matches the ids of one sheet. It never guesses between two rows."""

    def __init__(self, store: Store, ids: list[str]) -> None:
        self._store = store
        self._exact = {row.id: row for row in store.rows_with_ids(ids)}
        self._exact |= {id: each.row for id, each in passages.documents(store).items()}
        self._has_altered_ids = store.has_ids_that_spreadsheets_change()

    def find(self, id: str, text: str) -> Row:
        """Return the row, or raise a ValueError with the cause. ``text`` may be empty."""
        if not id:
            raise ValueError("the id is empty.")
        row = self._exact.get(id) or self._store.row(unguarded(id))
        if row:
            other = self._confusable_with(row, text) if self._has_altered_ids else None
            if other:
                raise ValueError(
                    f"the id {id!r} may be {other.id!r} as a spreadsheet changed it. Restore the "
                    "id, or keep the row's text beside it."
                )
            return row
        number = as_number(id)
        fits = self._store.rows_numbered(number) if number else []
        if number and not fits:
            same_text = self._offered.get(normalised_text(text), [])
            fits = [row for row in same_text if _rounds_to(row.id, id)]
        if len(fits) > 1:
            raise ValueError(
                f"the id {id!r} fits both {fits[0].id!r} and {fits[1].id!r}. Restore the id; an "
                "xlsx batch keeps ids as they are."
            )
        if not fits:
            raise ValueError(f"the id {id[:60]!r} is not in this campaign.")
        return fits[0]

    def _confusable_with(self, row: Row, text: str) -> Row | None:
        """Return a row such as 007 that this sheet may mean when it says 7."""
        if text and (text == row.text or normalised_text(text) == normalised_text(row.text)):
            return None
        for other in self._store.rows_numbered(row.id):
            same_text = self._offered.get(normalised_text(other.text), [])
            suspect = other in same_text or (
                text and normalised_text(text) == normalised_text(other.text)
            )
            if suspect and other != row and other.id not in self._exact:
                return other
        return None

    @cached_property
    def _offered(self) -> dict[str, list[Row]]:
        by_text: dict[str, list[Row]] = {}
        for row in self._store.offered_rows():
            by_text.setdefault(normalised_text(row.text), []).append(row)
        return by_text


def _rounds_to(id: str, cell: str) -> bool:
    """Tell whether Excel, which keeps 15 digits and may show 6, could turn the id into the cell."""
    if not (id.isdecimal() and len(id) > 11):
        return False
    shown = Decimal(cell.replace(",", "."))
    last_digit = int(shown.as_tuple().exponent) if "e" in cell.lower() else shown.adjusted() - 14
    return abs(Decimal(id) - shown) < Decimal(10) ** last_digit


class Sheet(NamedTuple):
    """A returned table, and its cells by role. A missing column is None."""

    name: str
    table: pd.DataFrame
    numbers: list[int]
    ids: list[str] | None
    texts: list[str] | None
    labels: list[str] | None
    first_labels: pd.Series | None
    """The column that the campaign's first labels came from, if it stands beside ``label``."""
    others: pd.DataFrame
    predicted: list[str]
    """The other columns that ``export --predict`` added."""
    label_column: str | None
    path: str | None
    digest: str | None
    """Of the file as it was read."""

    @property
    def people(self) -> dict[int, str]:
        """Who each row's label is credited to, by the row's number, where an export says so."""
        for name in (rows.PERSON, rows.PERSON.replace("_", " ")):
            column = find_column(self.others, name)
            if column:
                return dict(self.others[column].map(unguarded).str.strip().to_dict())
        return {}

    @property
    def is_for_review(self) -> bool:
        """Whether it is what ``suspects`` returns, whose labels come filled in."""
        return {"suggestion", "doubt"} <= {*self.others.columns}

    @classmethod
    def read(
        cls,
        source: Source,
        settings: Settings,
        classes: list[str],
        empty_lists: EmptyLists = "none",
        **options: Any,
    ) -> "Sheet":
        """Read a batch, an export or the original table, with the options of ``read_table``."""
        path = path_of(source)
        # First, so that a file that is saved again meanwhile doesn't count as added.
        digest = file_digest(path) if path and path.is_file() else None
        name = name_of(source)
        id_names = (settings.id_column or "id", "id")
        expected = [*id_names, settings.text_column or "text", "text"]
        expected += ["label", settings.label_column or "label"]
        kind = settings.label_kind
        read_spans = partial(span_files.read_spans, label=None, keep_guards=True)
        read = read_spans if kind.has_offsets else read_table
        table = read(source, columns=expected, keys=id_names, **options)
        table = table.rename(columns=unguarded)
        if not options.get("header", True) and "id" not in table:
            table = _with_batch_header(table, name)
        id_column, text_column, label_column = _role_columns(table, settings)
        labels = None
        if label_column:
            accepted = with_accepted_labels(table, label_column, settings.columns)
            problems = Problems(name)
            labels = label_cells(accepted, label_column, kind, classes, problems, empty_lists)
            problems.raise_any()
        predicted = _predicted_columns(table, settings)
        first = rows.exported_names(settings, predicted).get(settings.label_column or "")
        if kind.has_offsets:  # Spans are not corrected in a spreadsheet.
            first = None
        roles = {id_column, text_column, label_column}
        return cls(
            name=name,
            table=table,
            numbers=table.index.tolist(),
            ids=[id.strip() for id in table[id_column].tolist()] if id_column else None,
            texts=table[text_column].tolist() if text_column else None,
            labels=None if labels is None else labels.tolist(),
            first_labels=table[first] if first in table and first not in roles else None,
            others=table.drop(columns=[column for column in {*roles, first} if column in table]),
            predicted=predicted,
            label_column=label_column,
            path=str(path.resolve()) if path else None,
            digest=digest,
        )


def _role_columns(
    table: pd.DataFrame, settings: Settings
) -> tuple[str | None, str | None, str | None]:
    """Return a sheet's id, text and label columns, by the campaign's names or by a batch's."""

    def either(first: str, second: str) -> str | None:
        return find_column(table, first) or find_column(table, second)

    id_column = either(settings.id_column or "id", "id")
    text_column = either(settings.text_column or "text", "text")
    own_label = settings.label_column or "label"
    # In a table that is no export, "label" may have another role.
    if "label" in map(folded, settings.columns) and not find_column(table, "label_original"):
        label_column = either(own_label, "label")
    else:
        label_column = either("label", own_label)
    if text_column == label_column:  # The user's texts were in a column named "label".
        text_column = find_column(table, "text")
    if settings.joined_columns and all(name in table for name in settings.joined_columns):
        text_column = None  # An export, in which a column named text is only part of it.
    return id_column, text_column, label_column


def _predicted_columns(table: pd.DataFrame, settings: Settings) -> list[str]:
    """Return the columns that ``export --predict`` added. It renames the user's to make room."""
    added = settings.predicted_columns
    names = rows.exported_names(settings, added)
    renamed = [new_name for name, new_name in names.items() if folded(name) in added]
    return added if {*added, *renamed} <= set(table.columns) else []


def _with_batch_header(table: pd.DataFrame, name: str) -> pd.DataFrame:
    if table.shape[1] not in (2, 3):
        raise ValueError(f"With no header, {name} must have the columns id, text and label.")
    names = ["id", "text", "label"] if table.shape[1] == 3 else ["id", "label"]
    return table.set_axis(names, axis="columns")


SKIP = "skip"
SUGGESTION = "suggestion"

_MANY_GUESSES = 100
"""A person would hardly agree with so many in a row, and spell each alike."""


class _Line(NamedTuple):
    number: int
    row: Row
    text: str
    label: str


class SheetAnswer(NamedTuple):
    """A filled-in row of a sheet. A label of None is a skip."""

    row: Row
    label: str | None
    labelled_by: str
    """Whose label the row came with, in an export. Empty if it doesn't say."""
    number: int
    """Of the sheet's row. A long document's has an answer for each passage."""


def answers_in(store: Store, sheet: Sheet) -> tuple[list[SheetAnswer], list[int]]:
    """Return the sheet's answers, and the numbers of the rows whose text was edited."""
    if sheet.table.columns.empty:
        raise ValueError(f"{sheet.name} has no rows.")
    if sheet.ids is None or sheet.labels is None:
        raise ValueError(
            f"{sheet.name} has no column {'id' if sheet.ids is None else 'label'!r}: its header is "
            f"{listed_columns(sheet.table)}. A sheet needs the columns id and label. If that is a "
            "row of data, pass --no-header."
        )
    if sheet.table.columns.tolist()[:5] == [*rows.ANSWER_COLUMNS]:
        raise ValueError(
            f"{sheet.name} lists several people's answers, and a sheet is one person's. To correct "
            "labels, edit an export that was made without --answers."
        )
    texts = sheet.texts or [""] * len(sheet.ids)
    finder = RowFinder(store, sheet.ids)
    classes = store.parser()
    problems = Problems(sheet.name)
    first: dict[int, int] = {}
    lines: list[_Line] = []
    cells = zip(sheet.numbers, sheet.ids, texts, sheet.labels, strict=True)
    for number, id, text, label in with_progress(cells, "Checking", len(texts)):
        if not (id or plain_label(label) or classes.parse(label)):
            continue  # A note beside or below the table.
        try:
            row = finder.find(id, text)
        except ValueError as error:
            problems.add(number, str(error))
            continue
        if first.setdefault(row.position, number) != number:
            problems.add(number, f"the id {id[:60]!r} is repeated from row {first[row.position]}.")
        else:
            lines.append(_Line(number, row, text, label))
    if sheet.first_labels is not None:
        lines = list(_with_corrections(store, lines, sheet.first_labels, problems))
    answers = []
    edited = []
    people = sheet.people
    for number, row, text, label in lines:
        name = classes.parse(label)
        if name or folded(label) == SKIP:
            try:
                parts = passages.spread(store, classes.kind, row, name, text)
            except ValueError as error:
                problems.add(number, str(error))
                continue
            for part, own in parts:
                if first.setdefault(part.position, number) != number:
                    problems.add(number, f"row {first[part.position]} is a passage of this text.")
                answers.append(SheetAnswer(part, own, people.get(number, ""), number))
            if text and text != row.text and normalised_text(text) != normalised_text(row.text):
                edited.append((number, row, normalised_text(text)))
        elif label and plain_label(label):
            problems.add(number, partial(classes.why_not, label))
    _check_not_guesses(store, sheet, lines)
    _check_numbers_are_intact(store, sheet, lines, problems)
    _check_not_shuffled(store, edited, first, problems)
    problems.raise_any()
    _check_same_campaign(edited, len(answers), problems)
    problems.raise_any()
    return answers, [number for number, _row, _text in edited]


def new_answers(
    store: Store, sheet: Sheet, given: list[SheetAnswer], person: str
) -> tuple[list[Answer], list[Row]]:
    """Return what this person says in the sheet, and the rows at which it is out of date."""
    states = dict(store.states(answer.row.position for answer in given))
    handed_out = store.given_to(person)
    is_for_review = sheet.is_for_review
    earlier = earlier_labels(store)
    waiting = set(earlier.positions) if earlier and is_for_review else set()
    answers, outdated = [], []
    untouched = RowState()
    for row, label, labelled_by, _ in given:
        if row.position not in states:
            answers.append(Answer(row, untouched, label))
            continue
        state = states[row.position]
        is_handed_out = row.position in handed_out
        shows_label = bool(labelled_by) or is_for_review
        has_seen = shows_label or _means_to_correct(state, person, is_handed_out)
        before = state.answer_to_replace(person, has_seen=has_seen)
        is_same = before is not None and before.label == label
        # The file that gave the label has been edited, or the row was asked for anew.
        is_fresh = bool(sheet.path and before.source == sheet.path) if before else is_handed_out
        if is_same or is_fresh or not _is_old(state, label, person, labelled_by, has_seen):
            answers.append(Answer(row, state, label, has_seen, is_review=row.position in waiting))
        else:
            outdated.append(row)
    return answers, outdated


def _means_to_correct(state: RowState, person: str, is_handed_out: bool) -> bool:
    """A plain sheet holds the person's own answers, unless they or the labeller are unnamed."""
    current, own = state.current, state.standing.get(person)
    if current is None or is_handed_out:
        return False
    if own is not None:
        return own is current
    return not (person and current.person)


def _is_old(
    state: RowState, label: str | None, person: str, labelled_by: str, has_seen: bool
) -> bool:
    """Tell whether the cell repeats something that the row has been given before."""
    alike = [each for each in state.ever_said if each.label == label and each.void_after is None]
    if labelled_by:  # As it was exported, or as this person corrected it then.
        people = set(map(folded, [labelled_by, *labelled_by.split(";")]))  # A document's.
        return any(
            folded(each.person) in people or (each.person == person and each.action != "answer")
            for each in alike
        )
    # Labels with no name are exported with nothing to say that they are not this person's.
    return any(has_seen or each.person in (person, "") for each in alike)


def _ever_given(store: Store, positions: list[int]) -> set[tuple[int, str | None]]:
    states = store.states(positions)
    return {(position, each.label) for position, state in states for each in state.ever_said}


def notice_unread(store: Store, sheet: Sheet, edited: list[int]) -> None:
    """Point out what a person may have meant us to take from the sheet, and we didn't."""
    if edited:
        logger.warning(
            "The text differs from the campaign's in %d of the rows of %s, first in row %d. "
            "Their labels were taken by id, and the stored texts stay as they were.",
            len(edited),
            sheet.name,
            edited[0],
        )
    classes = store.parser()
    settings = store.settings()
    labels = pd.Series(sheet.labels, sheet.numbers, dtype=object)
    notice_missing(labels[labels.map(classes.parse).isna()], "add it with update --add-classes")
    ours = {
        *rows.FINAL_COLUMNS,
        *rows.exported_names(settings, sheet.predicted).values(),
        *settings.columns,
    }
    for name, cells in sheet.others.items():
        filled = [cell for cell in cells.unique() if cell.strip()]
        if (
            name not in {*ours, *sheet.predicted, SUGGESTION, *rows.REMARKS}
            and filled
            and all(map(classes.parse, filled))
        ):
            logger.warning("The column %r holds classes, but only the column label is read.", name)


def _with_corrections(
    store: Store, lines: list[_Line], first_labels: pd.Series, problems: Problems
) -> Iterator[_Line]:
    """Yield the lines with any label that was corrected in an export's column of first labels."""
    classes = store.parser()
    settings = store.settings()
    positions = [line.row.position for line in lines]
    originals = rows.original_table(store, settings, positions)[settings.label_column].tolist()
    known = _ever_given(store, positions)
    cells = first_labels.to_dict()
    for line, original in zip(lines, originals, strict=True):
        cell = cells[line.number]
        corrected = classes.parse(cell) or plain_label(cell)
        given = classes.parse(line.label)
        is_label_new = (line.row.position, given) not in known if given else plain_label(line.label)
        if not corrected or corrected in (classes.parse(original), given):
            yield line
        elif not is_label_new:
            yield line._replace(label=cell)
        else:
            problems.add(
                line.number,
                f"its {first_labels.name} was changed to {cell[:60]!r}, but its label is "
                f"{line.label[:60]!r}. Make them agree.",
            )


def _check_not_guesses(store: Store, sheet: Sheet, lines: list[_Line]) -> None:
    """Refuse a copy of a file whose column label has weak labels. A batch is never one."""
    settings = store.settings()
    if not settings.guesses_named_label or not lines:
        return
    positions = [line.row.position for line in lines]
    if len(store.offers(positions)) == len(lines):
        return
    given = sheet.table[sheet.label_column].loc[[line.number for line in lines]].str.strip()
    table = rows.original_table(store, settings)
    for name in settings.guesses_named_label:
        guesses = table[name].str.strip()
        n_guesses = (guesses != "").sum()
        is_whole = (given != "").sum() >= min(max(n_guesses, 1), _MANY_GUESSES)
        if is_whole and given.tolist() == guesses[positions].tolist():
            raise ValueError(
                f"The column {sheet.label_column!r} of {sheet.name} holds weak labels, which never "
                "become labels. Get a sheet to fill in with next."
            )


def _check_numbers_are_intact(
    store: Store, sheet: Sheet, lines: list[_Line], problems: Problems
) -> None:
    """Report a label such as 1.1, where a spreadsheet may have made it from the class 1.10."""
    classes = store.classes()
    altered = {name: as_number(name) for name in classes if as_number(name) not in (None, name)}
    twins = {number: name for name, number in altered.items() if number in classes}
    if not twins or sheet.path is None or formats.format_of(Path(sheet.path)) in formats.TYPED:
        return
    if formats.is_workbook(sheet.path):
        numbers = stored_numbers(Path(sheet.path))
        twins = {number: name for number, name in twins.items() if number in numbers}
    # A spreadsheet that changes one such cell changes all, but a person may have retyped some.
    keeps_spelling = any(line.label.strip() in altered for line in lines)
    labels = store.answers([line.row.position for line in lines])
    for line in lines:
        cell = line.label.strip()
        label = labels.get(line.row.position)
        if cell not in twins or label == cell:
            continue
        if not keeps_spelling or altered.get(label or "") == cell:
            problems.add(
                line.number,
                f"the label {cell} may be the class {twins[cell]} as a spreadsheet changed it. "
                f'Write ["{cell}"] or ["{twins[cell]}"]; an xlsx batch keeps labels as they are.',
            )


def _check_not_shuffled(
    store: Store,
    edited: list[tuple[int, Row, str]],
    positions: dict[int, int],
    problems: Problems,
) -> None:
    """Report texts beside another row's id, as after sorting some columns without the others."""
    if not edited:
        return
    owners = {normalised_text(row.text): row.id for row in store.rows_at(positions)}
    for number, row, text in edited:
        if text in owners:
            problems.add(
                number,
                f"the id is {row.id!r}, but the text is that of {owners[text]!r}. Was one column "
                "sorted without the others?",
            )


def _check_same_campaign(
    edited: list[tuple[int, Row, str]], n_answers: int, problems: Problems
) -> None:
    """Report a sheet of mostly other texts. Numbered rows have the same ids in every campaign."""
    unlike = [
        (number, row)
        for number, row, text in edited
        if not _is_alike(text, normalised_text(row.text))
    ]
    if len(unlike) > max(n_answers / 2, 1):
        number, row = unlike[0]
        problems.add(
            number,
            f"the text is not that of the id {row.id!r}, and {len(unlike):,} of the {n_answers:,} "
            "filled-in rows are like this. Is the sheet from another campaign? If its ids are "
            "right, delete its text column.",
        )


def _is_alike(text: str, stored: str) -> bool:
    """Tell whether a text keeps most words, as an edit does, or the length, as a code page does."""
    words = set(folded(text).split())
    stored_words = set(folded(stored).split())
    n_shared = len(words & stored_words)
    return len(text) == len(stored) or n_shared > min(len(words), len(stored_words)) / 2
