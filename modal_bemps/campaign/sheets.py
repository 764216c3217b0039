"""The sheets that people fill in: taking their answers, and never writing over them."""

import os
import sqlite3
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pandas as pd

from modal_bemps.campaign import store
from modal_bemps.campaign.answers import Answer, count_unknown
from modal_bemps.campaign.classes import ClassFinder
from modal_bemps.campaign.ids import Row, RowFinder, gist
from modal_bemps.campaign.problems import Problems
from modal_bemps.data.cells import folded
from modal_bemps.data.limits import counted
from modal_bemps.data.tables import find_column, name_of, read_table
from modal_bemps.data.writing import check_output

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

SKIP = "skip"


class Sheet(NamedTuple):
    """The cells that matter in a returned table. A missing column is None."""

    name: str
    numbers: list[int]
    ids: list[str] | None
    texts: list[str] | None
    labels: list[str] | None

    @classmethod
    def read(cls, source: Source, settings: store.Settings, encoding: str | None) -> "Sheet":
        """Read a batch, an export or the original table."""
        roles = [
            (settings.id_column or "id", "id"),
            (settings.text_column, "text"),
            ("label", settings.label_column or "label"),
        ]
        table = read_table(source, encoding=encoding, columns=[n for r in roles for n in r])
        if "label" in map(folded, settings.columns) and not find_column(table, "label_original"):
            roles[2] = roles[2][::-1]  # Not an export, so a column "label" may have another role.
        found = [find_column(table, first) or find_column(table, other) for first, other in roles]
        if found[1] == found[2]:  # The user's texts were in a column named "label".
            found[1] = find_column(table, "text")
        ids, texts, labels = (table[name].tolist() if name else None for name in found)
        return cls(name_of(source), table.index.tolist(), ids, texts, labels)


def answers_in(db: sqlite3.Connection, sheet: Sheet) -> tuple[list[Answer], list[int]]:
    """Return the sheet's answers, and the numbers of the rows whose text was edited."""
    if sheet.ids is None or sheet.labels is None:
        raise ValueError(
            f"{sheet.name} has no column {'id' if sheet.ids is None else 'label'!r}. A sheet "
            "needs the columns id and label."
        )
    ids, texts = [id.strip() for id in sheet.ids], sheet.texts or [""] * len(sheet.ids)
    rows, classes = RowFinder(db, ids), ClassFinder(store.classes_in(db))
    problems, answers = Problems(sheet.name), []
    first: dict[int, int] = {}
    edited: list[tuple[int, Row, str]] = []
    cells = zip(sheet.numbers, ids, texts, sheet.labels, strict=True)
    for number, id, text, label in counted(cells, "Checking", len(ids)):
        name = classes.find(label)
        if not (id or label.strip()):
            continue  # A note beside or below the table.
        try:
            row = rows.find(id, text)
        except ValueError as error:
            problems.add(number, str(error))
            continue
        if first.setdefault(row.position, number) != number:
            problems.add(number, f"the id {id[:60]!r} is repeated from row {first[row.position]}.")
        elif name or folded(label) == SKIP:
            answers.append(Answer(row, name))
            if text and text != row.text and gist(text) != gist(row.text):
                edited.append((number, row, gist(text)))
        elif folded(label):
            problems.add(number, partial(classes.why_not, label))
    _check_not_shuffled(db, edited, first, problems)
    problems.raise_any()
    _check_not_foreign(edited, len(answers), problems)
    problems.raise_any()
    return answers, [number for number, _row, _text in edited]


def check_replaceable(folder: Path, settings: store.Settings, path: str | os.PathLike[str]) -> None:
    """Refuse an output file that is the user's table, or that holds labels not yet added."""
    file = check_output(path)
    if not file.exists():
        return
    if str(file.resolve()) == settings.source:
        raise FileExistsError(f"{file} is the campaign's original file. Name another output.")
    fix = "or else delete it or name another output"
    try:
        if not file.stat().st_size:
            return
        sheet = Sheet.read(file, settings, None)
        if not any(map(str.strip, sheet.labels or [])):
            return
        with store.transaction(folder) as db:
            n_new = count_unknown(db, answers_in(db, sheet)[0])
    except ValueError as error:
        raise FileExistsError(
            f"{file} may hold labels that this campaign lacks, so it is left as it is. Mend and "
            f"add it, {fix}. {error}"
        ) from error
    if n_new:
        raise FileExistsError(
            f"{file} holds labels that were never added ({n_new:,}), so it is left as it is. Add "
            f"it first, {fix}."
        )


def _check_not_shuffled(
    db: sqlite3.Connection,
    edited: list[tuple[int, Row, str]],
    positions: dict[int, int],
    problems: Problems,
) -> None:
    """Sorting some columns without the others puts each label beside another row's id."""
    if not edited:
        return
    owners = {}
    for position in positions:
        id, text = db.execute("SELECT id, text FROM rows WHERE position = ?", [position]).fetchone()
        owners[gist(text)] = id
    for number, row, text in edited:
        if text in owners:
            problems.add(
                number,
                f"the id is {row.id!r}, but the text is that of {owners[text]!r}. Was one column "
                "sorted without the others?",
            )


def _check_not_foreign(
    edited: list[tuple[int, Row, str]], n_answers: int, problems: Problems
) -> None:
    """Numbered rows have the same ids in every campaign, so only the texts show a wrong sheet."""
    unlike = [(number, row) for number, row, text in edited if not _is_alike(text, gist(row.text))]
    if len(unlike) > max(n_answers / 2, 1):
        number, row = unlike[0]
        problems.add(
            number,
            f"the text is not that of the id {row.id!r}, and {len(unlike):,} of the {n_answers:,} "
            "filled-in rows are like this. Is the sheet from another campaign? If its ids are "
            "right, delete its text column.",
        )


def _is_alike(text: str, stored: str) -> bool:
    """Allow for an edit, which keeps most words, and a wrong code page, which keeps the length."""
    words, stored_words = set(folded(text).split()), set(folded(stored).split())
    n_shared = len(words & stored_words)
    return len(text) == len(stored) or n_shared > min(len(words), len(stored_words)) / 2
