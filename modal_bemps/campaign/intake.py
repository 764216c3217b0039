"""Reading the rows that a campaign starts from, that it is given later, or that it predicts."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from modal_bemps.campaign import passages, rows, span_files
from modal_bemps.campaign.answers import Answer, record
from modal_bemps.campaign.columns import (
    check_has_features,
    notice_missing_guesses,
    notice_unmatched,
)
from modal_bemps.campaign.log import RowState
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Row, Store
from modal_bemps.labels.base import EmptyLists
from modal_bemps.labels.kinds import label_cells
from modal_bemps.tables.cells import Problems, folded
from modal_bemps.tables.columns import Columns, find_column, read_columns, texts_in, with_roles
from modal_bemps.tables.reading import (
    Source,
    list_images,
    name_of,
    path_of,
    read_in_parts,
    with_readable_images,
)

logger = logging.getLogger(__name__)

_FOLDER = "folder"
"""The column that has the name of each image's subfolder, if it is asked for."""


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
    source: Source,
    wanted: dict[str, Any],
    *,
    has_images: bool,
    has_spans: bool = False,
    **options: Any,
) -> Intake:
    """Read a table or a folder of images. Images that can't be read are left out with a notice."""
    name = name_of(source)
    given = path_of(source)
    path = given.resolve() if given else None
    folder = None
    if has_spans:
        if has_images:
            raise ValueError("Spans are marked in texts: --spans doesn't go with --image-column.")
        table, columns = _with_spans(source, wanted, **options)
    elif path and path.is_dir():
        table, columns = _folder_of_images(path, wanted["label"])
        folder = path
    else:
        table, columns = read_columns(source, wanted, **options)
        if has_images:
            folder = path.parent if path else Path.cwd()
    if folder:
        table = with_readable_images(table, columns.text, folder, name)
    return Intake(
        table, columns, name, str(path) if path else None, str(folder) if folder else None
    )


def _with_spans(
    source: Source, wanted: dict[str, Any], **options: Any
) -> tuple[pd.DataFrame, Columns]:
    """Read texts and any spans, from a table, a CoNLL file or a folder of texts."""
    label = wanted["label"]
    if label and span_files.is_standard_column(label):
        wanted = {**wanted, "label": "label"}
    read = partial(span_files.read_spans, label=label)
    table, columns = read_columns(source, wanted, read=read, **options)
    _check_one_text(columns)
    return table, columns


def _check_one_text(columns: Columns) -> None:
    if columns.more_texts:
        raise ValueError(
            f"Spans count the characters of one text, and not of {columns.text!r} and "
            f"{columns.more_texts[0]!r} together. Name one column with --text-column."
        )


def joined(parts: list[Intake]) -> Intake:
    """Return several tables as one, with the first one's names and a last column of their files."""
    if not parts:
        raise ValueError("There is no table: the list is empty.")
    first = parts[0]
    if len(parts) == 1:
        return first
    paths = [part.path for part in parts if part.path]
    if len(set(paths)) < len(paths):
        raise ValueError(f"{max(paths, key=paths.count)} is named twice.")
    label = next((part.columns.label for part in parts if part.columns.label), None)
    names = [Path(part.path).name if part.path else f"table {n}" for n, part in enumerate(parts, 1)]
    if len(set(names)) < len(names):
        names = [part.name for part in parts]
    tables: list[pd.DataFrame] = []
    for part, name in zip(parts, names, strict=True):
        _check_alike(part, first)
        known = [column for table in tables for column in table.columns]
        spellings = {find_column(part.table, column): column for column in known}
        table = part.table.rename(columns=spellings | {part.columns.label: label})
        if part.image_folder != first.image_folder:
            images = table[first.columns.text]
            whole = [Path(part.image_folder or "", image) for image in images]
            moved = [Path(os.path.relpath(path, first.image_folder)).as_posix() for path in whole]
            table[first.columns.text] = moved
            if part.path == part.image_folder:  # A folder's ids are its paths.
                table["id"] = moved
        tables.append(table.set_axis([f"{number} of {name}" for number in table.index]))
    whole_table = pd.concat(tables).astype(object).fillna("")
    whole_table.attrs = first.table.attrs
    file_column = "file"
    while find_column(whole_table, file_column):
        file_column = f"source_{file_column}"
    whole_table[file_column] = (
        pd.Series(names, dtype=object).repeat(list(map(len, tables))).tolist()
    )
    columns = first.columns._replace(label=label)
    return first._replace(table=whole_table, columns=columns, name=f"the {len(parts)} files")


def _check_alike(part: Intake, first: Intake) -> None:
    def roles(intake: Intake) -> list[str]:
        columns = intake.columns
        return [folded(name) for name in (columns.id, columns.text, *columns.more_texts) if name]

    if roles(part) != roles(first):
        raise ValueError(
            f"{first.name} has its ids and rows in the columns {roles(first)}, but {part.name} in "
            f'{roles(part)}. Make them alike. To ignore the ids, pass --id-column "".'
        )


def read_like(settings: Settings, source: Source, **options: Any) -> Intake:
    """Read further rows, whose columns have the names that the campaign's have."""
    wanted = {"id": settings.id_column or "", "text": _text_columns(settings), "label": None}
    if "label" in map(folded, settings.guess_columns):  # Those are guesses.
        wanted["label"] = ""
    path = path_of(source)
    if path and path.is_dir():
        wanted["label"] = settings.label_column if settings.label_column == _FOLDER else ""
    intake = read_rows(
        source,
        wanted,
        has_images=settings.has_images,
        has_spans=settings.label_kind.has_offsets,
        campaign_columns=settings.columns,
        campaign_label=settings.label_column,
        **options,
    )
    _check_kind(settings, intake)
    check_has_features(intake.table, intake.name, settings)
    label = intake.columns.label
    may_be_guesses = settings.guesses_named_label and not settings.label_column
    if label and may_be_guesses and any(map(str.strip, intake.table[label].tolist())):
        raise ValueError(
            f"The column {label!r} of {intake.name} may hold weak labels, as it did in an earlier "
            f"file. If so, rename it {settings.guesses_named_label[-1]}. If people gave them, "
            "append the rows without it, and then add the file."
        )
    return intake


def parts_to_predict(
    settings: Settings, source: Source, text_column: str | Sequence[str] | None, **options: Any
) -> Iterator[tuple[pd.DataFrame, list[str]]]:
    """Yield a table in parts, each with its texts or its images' whole paths."""
    names = [text_column] if isinstance(text_column, str) else text_column
    names = names or _text_columns(settings)
    header = options.get("header", True)
    path = path_of(source)
    # With no header, names find nothing, and the column with the most text is taken.
    wanted = {"text": list(names) if header or text_column else [], "label": ""}
    has_spans = settings.label_kind.has_offsets
    if settings.has_images or (path and path.is_dir() and not has_spans):
        intake = read_rows(source, wanted, has_images=True, **options)
        _check_kind(settings, intake)
        check_has_features(intake.table, intake.name, settings)
        images = intake.table[intake.columns.text]
        yield intake.table, [str(Path(intake.image_folder or "", image)) for image in images]
        return
    read = span_files.read_spans_in_parts if has_spans else read_in_parts
    parts = read(source, columns=[*names, "text", "id"], keys=[names[0]], **options)
    for number, table in enumerate(parts):
        if text_column is None and find_column(table, "text") and not find_column(table, names[0]):
            wanted["text"] = ["text"]  # As in a .txt file, or a sheet.
        named, columns = with_roles(table, name_of(source), wanted, header)
        if not wanted["text"]:  # Later parts go by the first one's column.
            wanted["text"] = [table.columns[list(named).index(columns.text)]]
        check_has_features(named, name_of(source), settings)
        if not number:
            notice_missing_guesses(named, name_of(source), settings)
        if has_spans:
            _check_one_text(columns)
            named.attrs[span_files.TEXT_COLUMN] = columns.text
        yield named, texts_in(named, columns)


def append(store: Store, intake: Intake, empty_lists: EmptyLists) -> Appended:
    """Store the rows that are new, with their labels. A repeat's label goes to its open row."""
    settings = store.settings()
    problems = Problems(intake.name)
    table = _in_our_columns(intake, settings)
    if settings.file_column and not find_column(intake.table, settings.file_column):
        table[settings.file_column] = Path(intake.path or "appended table").name
    texts = texts_in(intake.table, intake.columns)
    if settings.image_folder and intake.image_folder != settings.image_folder:
        texts = [_path_from(settings, intake.image_folder, text) for text in texts]
    ids = rows.checked_ids(table, settings.id_column, problems)
    labels = _labels_in(store, intake, problems, empty_lists)
    kind = settings.label_kind
    passages.check_offsets(kind, zip(table.index, texts, labels, strict=True), problems)
    wanted = set(texts)
    documents = [document.row for document in passages.documents(store).values()]
    parts = store.passages()
    whole_rows = chain((row for row in store.all_rows() if row.position not in parts), documents)
    owners = [row for row in whole_rows if row.text in wanted]
    if settings.id_column:
        known = _known_by_id(store, documents, table, ids, texts, problems)
    else:
        known = _known_by_text(store, owners, texts, rows.dois_in(table))
    repeated = _repeated_labels(store, zip(table.index, known, labels, strict=True), problems)
    problems.raise_any()
    repeats = [row.id for row in known if row]
    n_taken = _label_repeats(store, repeated)
    new = [at for at, row in enumerate(known) if row is None]
    if not new:
        return Appended(0, n_taken, repeats, [])  # Its columns don't become the campaign's.

    start = settings.n_rows
    texts = [texts[at] for at in new]
    numbered = enumerate(new, store.n_documents() + 1)
    ids = [ids[at] if settings.id_column else str(number) for number, at in numbered]
    used = chain((row.id for row in store.all_rows()), (row.id for row in documents))
    added = passages.new_rows(kind, ids, texts, [labels[at] for at in new], used)
    settings = replace(
        settings,
        n_rows=start + len(added.ids),
        columns=list(table.columns),
        appended=list(dict.fromkeys([*settings.appended, *filter(None, [intake.path])])),
    )
    rows.store_rows(store, table.iloc[new], added, settings, start)
    store.set_settings(settings)
    notice_unmatched(store, table.iloc[new])
    first = {row.text: row.id for row in owners}
    copies = [id for id, text in zip(ids, texts, strict=True) if first.setdefault(text, id) != id]
    return Appended(len(added.ids), sum(map(bool, added.labels)) + n_taken, repeats, copies)


def _labels_in(
    store: Store, intake: Intake, problems: Problems, empty_lists: EmptyLists
) -> list[str]:
    """Return each row's label, or "" for none."""
    column = intake.columns.label
    if column is None:
        return [""] * len(intake.table)
    kind = store.settings().label_kind
    cells = label_cells(intake.table, column, kind, store.classes(), problems, empty_lists)
    return store.parser().parse_column(cells, problems)


def _known_by_id(
    store: Store,
    documents: list[Row],
    table: pd.DataFrame,
    ids: list[str],
    texts: list[str],
    problems: Problems,
) -> list[Row | None]:
    """Return the stored row that each id repeats, if any. Its text must be the same."""
    found = {row.id: row for row in chain(store.rows_with_ids(ids), documents)}
    settings = store.settings()

    def comparable(text: str) -> str:
        return os.path.normpath(settings.model_input(text)) if settings.has_images else text

    for number, id, text in zip(table.index, ids, texts, strict=True):
        if id in found and comparable(found[id].text) != comparable(text):
            problems.add(number, f"the id {id[:60]!r} is already another text's. Change it.")
    return list(map(found.get, ids))


def _known_by_text(
    store: Store, owners: list[Row], texts: list[str], dois: list[str]
) -> list[Row | None]:
    """Return the stored row that each text repeats, if any. DOIs tell "Editorial"s apart."""
    stored = rows.original_table(store, store.settings(), [row.position for row in owners])
    by_text: defaultdict[str, dict[str, Row]] = defaultdict(dict)
    for row, doi in zip(owners, rows.dois_in(stored), strict=True):
        by_text[row.text].setdefault(doi, row)

    def known(text: str, doi: str) -> Row | None:
        alike = by_text.get(text, {})
        if doi:
            return alike.get(doi) or alike.get("")
        return alike.get("") or next(iter(alike.values()), None)

    return list(map(known, texts, dois))


def _repeated_labels(
    store: Store, lines: Iterable[tuple[int, Row | None, str]], problems: Problems
) -> dict[Row, str]:
    """Return the labels that a table's lines give to stored rows, or to a document's passages."""
    kind = store.settings().label_kind
    repeated: dict[Row, str] = {}
    for number, row, label in lines:
        try:
            parts = passages.spread(store, kind, row, label) if row and label else []
        except ValueError as error:
            problems.add(number, str(error))
            continue
        for part, own in parts:
            if own and repeated.setdefault(part, own) != own:
                earlier = kind.describe(repeated[part], part.text)
                problems.add(number, f"it repeats an earlier row, whose label is {earlier!r}.")
    return repeated


def _label_repeats(store: Store, labels: dict[Row, str]) -> int:
    """Take the labels of rows that have none, and return how many those were."""
    given = store.answers([row.position for row in labels])
    unlabelled = [row for row in labels if not given.get(row.position)]
    states = dict(store.states(row.position for row in unlabelled))
    answers = [Answer(row, states.get(row.position, RowState()), labels[row]) for row in unlabelled]
    differ = [row for row, label in labels.items() if (given.get(row.position) or label) != label]
    if differ:
        logger.warning(
            "%d of the repeated rows, first id %s, have another label in the campaign, which "
            "stays. To change those, use add.",
            len(differ),
            differ[0].id,
        )
    record(store, answers, "")
    return len(answers)


def _path_from(settings: Settings, folder: str | None, path: str) -> str:
    """Return an image's path. It is relative in the folder that has the campaign and its images."""
    whole = Path(folder or "", path)
    home = Path(settings.image_folder or "")
    depth = sum(part != ".." for part in Path(settings.images_from_campaign or "").parts)
    is_inside = whole.is_relative_to([home, *home.parents][min(depth, len(home.parents))])
    return Path(os.path.relpath(whole, home) if is_inside else whole).as_posix()


def _folder_of_images(folder: Path, label_column: str | None) -> tuple[pd.DataFrame, Columns]:
    table = list_images(folder)
    subfolders = table["image"].map(lambda path: Path(path).parent.name).astype(object)
    if label_column and folded(label_column) != _FOLDER:
        raise ValueError(
            f"A folder of images has no columns. Its subfolders are --label-column {_FOLDER}."
        )
    if label_column:
        return table.assign(**{_FOLDER: subfolders}), Columns("id", "image", _FOLDER)
    if label_column is None and len(set(subfolders) - {""}) > 1:
        logger.warning("If the subfolders' names are the labels, pass --label-column %s.", _FOLDER)
    return table, Columns("id", "image", None)


def _text_columns(settings: Settings) -> list[str]:
    return settings.joined_columns or [settings.text_column]


def _check_kind(settings: Settings, intake: Intake) -> None:
    if not settings.has_images and intake.image_folder is not None:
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
