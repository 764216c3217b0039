"""Reading the rows that a campaign starts from, that it is given later, or that it predicts."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from modal_bemps.campaign import rows
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Store
from modal_bemps.data import image_tables
from modal_bemps.data.classes import checked_labels
from modal_bemps.data.columns import Columns, find_column, read_columns, texts_in, with_roles
from modal_bemps.data.parts import read_in_parts
from modal_bemps.data.problems import Problems
from modal_bemps.data.tables import Source, name_of, path_of

logger = logging.getLogger(__name__)


class Intake(NamedTuple):
    """A table, its columns by role, and for images the folder that their paths start from."""

    table: pd.DataFrame
    columns: Columns
    name: str
    path: str | None
    image_folder: str | None


class Appended(NamedTuple):
    """What ``append`` did."""

    added: int
    labelled: int
    repeats: list[str]
    """The ids of the rows that the campaign already had, and that were left out."""
    copies: list[str]
    """The ids of added rows whose text another row has."""


def read_rows(
    source: Source, wanted: dict[str, Any], *, has_images: bool, **options: Any
) -> Intake:
    """Read a table or a folder of images. Images that can't be read are left out with a notice."""
    path = (given := path_of(source)) and given.resolve()
    folder = None
    if path and path.is_dir():
        table, columns, folder = image_tables.list_folder(path), Columns("id", "image", None), path
    else:
        table, columns = read_columns(source, wanted, **options)
        folder = (path.parent if path else Path.cwd()) if has_images else None
    if folder:
        table = image_tables.readable_rows(table, columns.text, folder, name_of(source))
    paths = (None if each is None else str(each) for each in (path, folder))
    return Intake(table, columns, name_of(source), *paths)


def read_like(settings: Settings, source: Source, **options: Any) -> Intake:
    """Read further rows, whose columns have the names that the campaign's have."""
    wanted = {"id": settings.id_column or "", "text": _text_columns(settings), "label": None}
    has_images = settings.image_folder is not None
    intake = read_rows(source, wanted, has_images=has_images, like=settings.columns, **options)
    _check_kind(settings, intake)
    label = settings.label_column and find_column(intake.table, settings.label_column)
    return intake._replace(columns=intake.columns._replace(label=label or intake.columns.label))


def parts_to_predict(
    settings: Settings, source: Source, text_column: str | Sequence[str] | None, **options: Any
) -> Iterator[tuple[pd.DataFrame, list[str]]]:
    """Yield a table in parts, each with its rows as the model takes them."""
    names = (
        [text_column] if isinstance(text_column, str) else text_column or _text_columns(settings)
    )
    header, path = options.get("header", True), path_of(source)
    # With no header, names find nothing, and the column with the most text is taken.
    wanted = {"text": list(names) if header or text_column else [], "label": ""}
    if settings.image_folder is not None or (path and path.is_dir()):
        intake = read_rows(source, wanted, has_images=True, **options)
        _check_kind(settings, intake)
        images = intake.table[intake.columns.text]
        yield intake.table, [str(Path(intake.image_folder or "", image)) for image in images]
        return
    for table in read_in_parts(source, columns=[*names, "text", "id"], keys=[names[0]], **options):
        if text_column is None and find_column(table, "text") and not find_column(table, names[0]):
            wanted["text"] = ["text"]  # As in a .txt file, or a sheet.
        named, columns = with_roles(table, name_of(source), wanted, header)
        if not wanted["text"]:  # Later parts go by the first one's column.
            wanted["text"] = [table.columns[list(named).index(columns.text)]]
        yield named, texts_in(named, columns)


def append(store: Store, intake: Intake) -> Appended:
    """Store the rows that are new, with their labels."""
    settings, problems = store.settings(), Problems(intake.name)
    table = _in_our_columns(intake, settings)
    texts = texts_in(intake.table, intake.columns)
    if settings.image_folder and intake.image_folder != settings.image_folder:
        texts = [os.path.join(intake.image_folder or "", text) for text in texts]  # noqa: PTH118
    ids = rows.checked_ids(table, settings.id_column, problems)
    label_column = intake.columns.label
    cells = intake.table[label_column] if label_column else pd.Series("", table.index, dtype=object)
    labels = checked_labels(cells, store.finder(), problems)
    text_of = {row.id: row.text for row in store.rows_with_ids(ids)} if settings.id_column else {}
    wanted = set(texts)
    owners = {row.text: row.id for row in store.all_rows() if row.text in wanted}
    new, repeats = [], []
    for at, (number, id, text) in enumerate(zip(table.index, ids, texts, strict=True)):
        if text_of.get(id, text) != text:
            problems.add(number, f"the id {id[:60]!r} is already another text's. Change it.")
        elif id in text_of or (not settings.id_column and text in owners):
            repeats.append(id if settings.id_column else owners[text])
        else:
            new.append(at)
    problems.raise_any()
    if unread := sum(map(bool, labels)) - sum(bool(labels[at]) for at in new):
        logger.warning(
            "%d of the repeated rows have labels, which were not taken. Use add.", unread
        )
    if not new:  # So that its columns don't become the campaign's.
        return Appended(0, 0, repeats, [])

    start, texts = settings.n_rows, [texts[at] for at in new]
    ids = [ids[at] if settings.id_column else str(start + n) for n, at in enumerate(new, 1)]
    settings = replace(
        settings,
        n_rows=start + len(new),
        columns=list(table.columns),
        appended=list(dict.fromkeys([*settings.appended, *filter(None, [intake.path])])),
    )
    rows.store_rows(store, table.iloc[new], ids, texts, settings, start)
    given = [(start + n, labels[at]) for n, at in enumerate(new) if labels[at]]
    store.add_first_labels(given)
    store.set_settings(settings)
    copies = [id for id, text in zip(ids, texts, strict=True) if owners.setdefault(text, id) != id]
    return Appended(len(new), len(given), repeats, copies)


def _text_columns(settings: Settings) -> list[str]:
    return settings.joined_columns or [settings.text_column]


def _check_kind(settings: Settings, intake: Intake) -> None:
    if settings.image_folder is None and intake.image_folder is not None:
        raise ValueError(f"{intake.name} holds images, and this campaign's rows are texts.")


def _in_our_columns(intake: Intake, settings: Settings) -> pd.DataFrame:
    """Spell the columns as the campaign does. Missing ones are empty, and new ones come last."""
    names = {find_column(intake.table, name): name for name in settings.columns}
    names[intake.columns.text] = _text_columns(settings)[0]
    table = intake.table.rename(columns=names)
    extra = [
        name for name in table.columns if name not in (*settings.columns, intake.columns.label)
    ]
    return table.reindex(columns=[*settings.columns, *extra], fill_value="")
