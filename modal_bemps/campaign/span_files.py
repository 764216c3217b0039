"""Files of texts with spans: doccano's and Prodigy's JSON Lines, CoNLL, and folders of texts.

In any file, offsets count in the text that stands beside them. Where CSV puts an apostrophe before
a text, they include it, so that they are right for whoever reads the file.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import pandas as pd
import regex

from modal_bemps.labels.multi_label import NONE
from modal_bemps.labels.spans import UNLABELLED, Span, decoded, from_tags, spans_in, to_tags
from modal_bemps.rows.words import Offsets, cut_at, sentences, word_offsets
from modal_bemps.tables import conll, formats
from modal_bemps.tables.cells import as_text, folded, guarded, unguarded
from modal_bemps.tables.columns import PRODIGY_ANSWERS, find_column
from modal_bemps.tables.reading import (
    Source,
    path_of,
    read_in_parts,
    read_table,
    read_texts,
    without_guards,
)

logger = logging.getLogger(__name__)

TEXT_COLUMN = "text column"
"""The key, in the ``attrs`` of a table to write, of the column that its offsets count in."""
PARTIAL, OPEN = "partial_label", "unlabelled_ranges"
"""The columns for a document of which only some passages are labelled."""

_SPAN_COLUMNS = ("label", "labels", "entities", "spans")
_CONLL_UNIT = "conll_unit"
"""Whether a row was a sentence or a document of a CoNLL file. Blanks then part its words."""
_OFFSET_KEYS = ("start", "end", "start_offset", "end_offset")
_NESTED_LIST = r"\s*\[\s*[\[({]"
"""How a cell of spans starts, also one whose spans are faulty and must be reported."""
_CONLL_WORD = regex.compile(r"[^ \n]+")


# Reading


def read_spans(
    source: Source, label: str | None, *, keep_guards: bool = False, **options: Any
) -> pd.DataFrame:
    """Return a table with any tool's spans in its column label, unless another one is named."""
    parts = _text_files(source, options.get("encoding"))
    if parts is not None:
        return pd.concat(parts)
    table = read_table(source, **options)
    if not keep_guards:
        table = without_guards(table, source, partial(_for_unguarded_texts, options["keys"][0]))
    if label is not None and folded(label) not in _SPAN_COLUMNS:
        return table
    return _with_partial_labels(_with_label_column(table, label))


def read_spans_in_parts(source: Source, **options: Any) -> Iterator[pd.DataFrame]:
    """Yield the texts to predict, as ``read_in_parts`` does."""
    parts = _text_files(source, options.get("encoding"))
    prepare = partial(_for_unguarded_texts, options["keys"][0])
    return parts or read_in_parts(source, prepare, **options)


def is_standard_column(name: str) -> bool:
    """Tell whether ``read_spans`` renames this column to label."""
    return folded(name) in _SPAN_COLUMNS


def _text_files(source: Source, encoding: str | None) -> Iterator[pd.DataFrame] | None:
    """Return the parts of a folder of texts or of a CoNLL file, or None for any other table."""
    path = path_of(source)
    if path and path.is_dir():
        return read_texts(path, encoding)
    try:
        if path and conll.is_conll(path, encoding):
            return iter([_conll_table(conll.read_any_conll(path, encoding))])
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    return None


def _conll_table(documents: list[list[conll.Sentence]]) -> pd.DataFrame:
    """Return a row for each document, or for each sentence if the file marks no documents."""
    unit = "document" if len(documents) > 1 else "sentence"
    if unit == "sentence":
        documents = [[sentence] for sentence in documents[0]]
    rows = []
    for document in documents:
        spans: list[Span] = []
        position = 0
        for words, tags in document:
            *starts, position = accumulate((len(word) + 1 for word in words), initial=position)
            offsets = [(at, at + len(word)) for at, word in zip(starts, words, strict=True)]
            spans += from_tags(offsets, tags)
        text = "\n".join(" ".join(words) for words, _ in document)
        named = [(start, end, name or "entity") for start, end, name in spans]  # Bare B and I.
        rows.append((text, as_text(named) if named else NONE, unit))
    return pd.DataFrame(rows, range(1, len(rows) + 1), ["text", "label", _CONLL_UNIT], object)


def _with_label_column(table: pd.DataFrame, named: str | None) -> pd.DataFrame:
    """Rename the column of spans to label, and empty the cells that Prodigy didn't accept."""
    answers = table["answer"].map(folded) if "answer" in table else pd.Series(dtype=object)
    given = set(answers) - {""}
    if "spans" not in table and "_view_id" in table and (table["_view_id"] == "ner_manual").any():
        table = table.assign(spans="")  # Prodigy leaves the key out where nothing was marked.
    is_prodigy = "spans" in table and bool(given) and given <= PRODIGY_ANSWERS
    column = find_column(table, named) if named else "spans" if is_prodigy else _span_column(table)
    if column is None:
        if named:
            raise ValueError(f"There is no column {named!r}, only {table.columns.tolist()!r:.300}.")
        return table
    other = find_column(table, "label")
    if other and other != column:
        table = _set_aside(table, other)
    if is_prodigy and column == "spans":
        return _with_accepted_spans(table, answers)
    return table.rename(columns={column: "label"})


def _span_column(table: pd.DataFrame) -> str | None:
    """Return the first of the usual columns that holds a span, or failing that an empty list."""
    columns = list(filter(None, (find_column(table, name) for name in _SPAN_COLUMNS)))
    with_spans = (name for name in columns if table[name].str.match(_NESTED_LIST).any())
    with_lists = (name for name in columns if (table[name] == "[]").any())
    return next(with_spans, None) or next(with_lists, None)


def _with_accepted_spans(table: pd.DataFrame, answers: pd.Series) -> pd.DataFrame:
    """Take the spans of accepted rows, where none means that there is no entity."""
    is_accepted = answers == "accept"
    if "_view_id" in table:  # A yes to one suggested span says nothing of the text's other words.
        is_accepted &= table["_view_id"] != "ner"
    has_spans = ~table["spans"].isin(["", "[]"])
    labels = table["spans"].where(has_spans, NONE).where(is_accepted, "")
    table = _set_aside(table, "answer").assign(label=labels)
    n_left_out = (has_spans & ~is_accepted).sum()
    if not n_left_out:
        return table.drop(columns="spans")
    logger.warning(
        "%d of the rows are left open, since their spans are not accepted as all that they have.",
        n_left_out,
    )
    return _set_aside(table, "spans")


def _set_aside(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Rename a column, so that it doesn't rule on the labels in our exports."""
    name = column
    while name in table:
        name += "_original"
    return table.rename(columns={column: name})


def _with_partial_labels(table: pd.DataFrame) -> pd.DataFrame:
    """Read our export's partly labelled documents as labels, with ``UNLABELLED`` stretches."""
    if not {"label", PARTIAL, OPEN} <= set(table.columns):
        return table
    labels = []
    for label, found, ranges in zip(table["label"], table[PARTIAL], table[OPEN], strict=True):
        stretches = [[*each, UNLABELLED] for each in _ranges_in(ranges)]
        is_partial = stretches and label.strip() in ("", "[]")
        labels.append(as_text(_ranges_in(found) + stretches) if is_partial else label)
    cells = pd.Series(labels, table.index, dtype=object)
    return table.assign(label=cells).drop(columns=[PARTIAL, OPEN])


def _ranges_in(cell: Any) -> list[Any]:
    """Return a cell's list of spans or other ranges of characters, or [] if it has none."""
    items = decoded(cell) if isinstance(cell, str) else cell
    return items if isinstance(items, list) and all(map(_is_range, items)) else []


def _is_range(item: Any) -> bool:
    match item:
        case [int(), int()] | [int(), int(), str() | int()]:
            return True
        case {"start": int(), "end": int()} | {"start_offset": int(), "end_offset": int()}:
            return True
    return False


def _for_unguarded_texts(text_column: str, table: pd.DataFrame) -> pd.DataFrame:
    """Return a table whose offsets will be right once its apostrophes are taken away."""
    column = find_column(table, text_column) or find_column(table, "text")
    if column is None:
        return table
    return _moved(table, column, [len(unguarded(text)) - len(text) for text in table[column]])


def _moved(table: pd.DataFrame, text_column: str, shifts: list[int]) -> pd.DataFrame:
    """Add so much to every offset in each row. The cells are text."""

    def moved_range(item: Any, by: int) -> Any:
        if isinstance(item, dict):
            return item | {key: item[key] + by for key in _OFFSET_KEYS if key in item}
        return [max(item[0] + by, 0), item[1] + by, *item[2:]]

    def moved_cell(cell: Any, by: int) -> Any:
        ranges = _ranges_in(cell) if by else []
        return as_text([moved_range(item, by) for item in ranges]) if ranges else cell

    return _with_cells(table, text_column, lambda cells: map(moved_cell, cells, shifts))


def _with_cells(table: pd.DataFrame, text_column: str | None, change: Any) -> pd.DataFrame:
    """Return the table with a function applied to each column of objects but the text."""
    table = table.copy()
    for name in table.columns:
        if name != text_column and table[name].dtype == object:
            table[name] = pd.Series(list(change(table[name])), table.index, dtype=object)
    return table


# Writing


def for_file(table: pd.DataFrame, file: Path, *, formula_guard: bool) -> pd.DataFrame:
    """Return a table with its spans as lists for JSON Lines, and as JSON text for other files."""
    text_column = table.attrs.get(TEXT_COLUMN)
    suffix = file.suffix.lower()
    if suffix in formats.JSON_LINES:
        return _with_cells(table, text_column, partial(map, _as_list))
    table = _with_cells(table, text_column, partial(map, _as_json))
    if suffix in formats.DELIMITED and formula_guard and text_column:
        shifts = [len(guarded(text)) - len(text) for text in table[text_column]]
        return _moved(table, text_column, shifts)
    return table


def for_prodigy(table: pd.DataFrame) -> pd.DataFrame:
    """Return an export as Prodigy's tasks. A row with no label has the answer ignore."""
    text_column = table.attrs[TEXT_COLUMN]
    labels = table["label"].tolist()
    spans = [
        [{"start": start, "end": end, "label": name} for start, end, name in label or []]
        for label in labels
    ]
    # Prodigy makes these anew, and would stumble over them as text.
    stale = [name for name in table.columns if name == "tokens" or name.startswith("_")]
    table = table.drop(columns=["label", *stale])
    for name in {"text", "spans", "answer"}.intersection(table.columns) - {text_column}:
        table = _set_aside(table, name)
    if "meta" in table:
        table["meta"] = pd.Series(list(map(_as_object, table["meta"])), table.index, dtype=object)
    answers = ["ignore" if label is None else "accept" for label in labels]
    table = table.assign(spans=pd.Series(spans, table.index, dtype=object), answer=answers)
    table.attrs[TEXT_COLUMN] = "text"
    return table.rename(columns={text_column: "text"})


def conll_lines(parts: Iterable[pd.DataFrame]) -> Iterator[str]:
    """Yield the lines for a table's predictions, or else for whatever it has labels for."""
    for table in parts:
        if TEXT_COLUMN not in table.attrs:
            raise ValueError("CoNLL holds texts with one label each. Write .jsonl or .csv.")
        for row in table.to_dict("records"):
            spans = row["prediction"] if _has_predictions(table) else _given_spans(row)
            if spans is None:
                continue
            tagged = _tagged(row[table.attrs[TEXT_COLUMN]], spans, bool(row.get(_CONLL_UNIT)))
            yield from conll.lines_of(tagged, is_document=row.get(_CONLL_UNIT) != "sentence")


def _has_predictions(table: pd.DataFrame) -> bool:
    """Tell our column of lists from one that came with the user's file, whose cells are text."""
    return "prediction" in table and isinstance(table["prediction"].iloc[0], list)


def _given_spans(row: dict[str, Any]) -> list[Span] | None:
    if row["label"] is not None or not isinstance(row.get(OPEN), list):
        return row["label"]
    return spans_in(as_text(row[PARTIAL] + [(*each, UNLABELLED) for each in row[OPEN]]))


def _tagged(text: str, spans: list[Span], is_from_conll: bool) -> list[conll.Sentence]:
    """Return the sentences that are labelled. A word is cut where a span ends within it."""
    ranges = [span[:2] for span in spans]
    if is_from_conll:
        words = cut_at([match.span() for match in _CONLL_WORD.finditer(text)], ranges)
    else:
        words = cut_at(word_offsets(text), ranges)
    tags = dict(zip(words, to_tags(words, spans), strict=True))
    groups: list[list[Offsets]] = [[]]
    starts = set() if is_from_conll else {each[0] for each in sentences(text, words, ranges)}
    for word in words:
        is_labelled = tags[word][1:] != f"-{UNLABELLED}"
        starts_line = is_from_conll and text[word[0] - 1] == "\n" and tags[word][0] != "I"
        if word in starts or starts_line or not is_labelled:
            groups.append([])
        if is_labelled:
            groups[-1].append(word)
    return [
        ([text[start:end] for start, end in group], [tags[word] for word in group])
        for group in groups
        if group
    ]


def _as_list(cell: Any) -> Any:
    return _ranges_in(cell) or ([] if cell == "[]" else cell)


def _as_json(cell: Any) -> Any:
    return as_text(cell) if isinstance(cell, list) else cell


def _as_object(cell: str) -> dict[str, Any]:
    with suppress(ValueError):
        found = json.loads(cell)
        if isinstance(found, dict):
            return found
    return {"meta": cell} if cell else {}
