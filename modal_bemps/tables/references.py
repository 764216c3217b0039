"""Lists of references, as RIS or in PubMed's format, and the decisions of screening tools."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import rispy
from Bio import Medline

from modal_bemps.tables.cells import EXCLUDE, INCLUDE, as_text, folded
from modal_bemps.tables.records import from_records

# A record's ID and LB are the exporter's own, and often repeat or are missing.
_RIS_COLUMNS = rispy.TAG_KEY_MAPPING | {
    "ID": "reference_id",
    "LB": "reference_label",
    "CT": "chapter_title",
    "BT": "book_title",
}
_STAND_INS = {"primary_title": "title", "notes_abstract": "abstract"}
_REPEATED = [*rispy.LIST_TYPE_TAGS, "AB", "N2"]
"""An abstract may have a tag per paragraph, and of other tags only the first is kept."""
_PUBMED_COLUMNS = {
    "TI": "title",
    "AB": "abstract",
    "OAB": "notes_abstract",
    "BTI": "book_title",
    "PMID": "accession_number",
    "FAU": "authors",
    "JT": "journal_name",
    "DP": "date",
    "VI": "volume",
    "IP": "number",
    "PG": "start_page",
    "LA": "language",
    "PT": "type_of_work",
    "MH": "keywords",
}
_FIRST_LINE = re.compile(r"^\ufeff?(?:TY  ?- *[A-Z]+|(PMID)- [0-9]+) *\n", re.MULTILINE)
"""Of a reference."""
_TWO_TAGS = re.compile(rf"{_FIRST_LINE.pattern}\s*[A-Z][A-Z0-9 \xa0]{{1,3}}[-\u2013]", re.MULTILINE)
"""Tells references from texts, one of which may look like a first line."""
_TYPESET_TAG = re.compile(r"^([A-Z][A-Z0-9])[ \xa0]{2}[-\u2013\u2014][ \xa0]", re.MULTILINE)
"""As after a copy from a web page or a word processor."""

_ASREVIEW = {"ASReview_relevant": INCLUDE, "ASReview_irrelevant": EXCLUDE}
_ASREVIEW_NOTE = re.compile("ASReview_(?:relevant|irrelevant|not_seen)")
_RAYYAN_NOTE = re.compile(r"RAYYAN-INCLUSION: *\{.*?\}")
_OUR_NOTE = re.compile(r'modal-bemps (\w+): ("(?:[^"\\]|\\["\\])*")')


def holds_references(text: TextIO) -> bool:
    """Tell whether the text opens as RIS or PubMed's format does, after any preamble."""
    start = text.read(2000).replace("\r", "\n")
    text.seek(0)
    return bool(_TWO_TAGS.search(start))


def read_references(text: TextIO) -> pd.DataFrame:
    """Return a row per reference, with the title and the abstract first."""
    # Exports that were joined into one file each bring a byte-order mark, which hides a tag.
    content = re.sub(r"\r\n?", "\n", text.read()).replace("\ufeff", "")
    content = _TYPESET_TAG.sub(r"\1  - ", content)
    first = _FIRST_LINE.search(content)
    if not first:
        raise ValueError('it has no reference, which would start with a line such as "TY  - JOUR".')
    lines = "\n".join(filter(str.strip, content[first.start() :].split("\n")))
    if lines.startswith("TY -"):
        lines = re.sub(r"^([A-Z][A-Z0-9]) -(?= |$)", r"\1  -", lines, flags=re.MULTILINE)
    references = _from_pubmed(lines) if first[1] else _from_ris(lines)
    return from_records(enumerate(map(_cells, references), 1))


def write_ris(names: Sequence[str], rows: Iterable[Sequence[Any]], path: Path) -> None:
    """Write the columns that RIS has a tag for, and labels and predictions as notes."""
    if "title" not in map(folded, names):
        raise ValueError("Only references can be written as RIS, and these rows have no title.")
    references = (_reference(dict(zip(map(folded, names), row, strict=True))) for row in rows)
    with path.open("w", encoding="utf-8") as stream:
        rispy.dump(list(references), stream, mapping=_RIS_COLUMNS)


def decisions_in(notes: str) -> set[str]:
    """Return the labels that tools and their reviewers left in a reference's notes."""
    marks = [mark.removeprefix("ASReview_") for mark in _ASREVIEW_NOTE.findall(notes)]
    votes = re.findall(r'=> *"(\w+)"', " ".join(_RAYYAN_NOTE.findall(notes)))
    ours = [
        json.loads(text, strict=False) for name, text in _OUR_NOTE.findall(notes) if name == "label"
    ]
    found = {}
    for label in [*marks, *votes, *ours]:  # Ours comes last, since it has the class's own spelling.
        word = _screening_word(label)
        found[word] = label if label in ours else word
    return set(found.values()) - {"not_seen"}


def _screening_word(label: str) -> str:
    """Return "include" or "exclude" for any word that means it, and other labels as they are."""
    for words in (INCLUDE, EXCLUDE):
        if folded(label) in words:
            return words[0]
    return label


def _from_ris(content: str) -> list[dict[str, Any]]:
    if re.search("^(ER  - *)?PMID- ", content, re.MULTILINE):
        raise ValueError("it holds both RIS and PubMed's format. Give each in a file of its own.")
    # A file with no last line end was joined to the next, and a type takes no second line.
    content = re.sub(r"^(ER  -) *(?=TY  -)", r"\1\n", content, flags=re.MULTILINE)
    content = re.sub(
        r"^(TY  -.*\n)(?:(?![A-Z][A-Z0-9]  -).*\n)+", r"\1", content, flags=re.MULTILINE
    )
    references = rispy.loads(
        content, mapping=_RIS_COLUMNS, skip_unknown_tags=True, list_tags=_REPEATED
    )
    n_started = len(re.findall(r"^TY  -", content, re.MULTILINE))
    if len(references) < n_started:
        raise ValueError(
            f'{n_started - len(references)} of its references lack the last line, "ER  -".'
        )
    return list(references)


def _from_pubmed(content: str) -> list[dict[str, Any]]:
    if re.search("^ER  -", content, re.MULTILINE):
        raise ValueError("it holds both RIS and PubMed's format. Give each in a file of its own.")
    # Only an empty line ends a record, and joined files may lack it.
    lines = re.sub(r"\n?(?=PMID- [0-9]+ *$)", "\n\n", content, flags=re.MULTILINE).lstrip()
    references = []
    for record in Medline.parse(f"{line}\n" for line in lines.split("\n")):
        reference = {name: record[tag] for tag, name in _PUBMED_COLUMNS.items() if tag in record}
        doi = re.search(r"(\S+) \[doi\]", " ".join([*record.get("AID", ()), record.get("LID", "")]))
        references.append(reference | {"doi": doi[1] if doi else ""})
    return references


def _cells(reference: Mapping[str, str | list[str]]) -> dict[str, str]:
    cells = {"title": "", "abstract": ""}
    for key, value in reference.items():
        name = _STAND_INS.get(key, key)
        parts = filter(None, [value] if isinstance(value, str) else value)
        separator = " " if name == "abstract" else "; "
        cells[name] = cells.get(name) or separator.join(parts)
    cells["title"] = cells["title"] or cells.get("chapter_title") or cells.get("book_title", "")
    return cells


def _reference(row: Mapping[str, Any]) -> dict[str, Any]:
    # On one line each, or a cell could hold tags of its own.
    cells = {name: " ".join(as_text(value).split()) for name, value in row.items()}
    if "label" in cells:
        for earlier in (_OUR_NOTE, _ASREVIEW_NOTE, _RAYYAN_NOTE):
            cells["notes"] = earlier.sub("", cells.get("notes", ""))
    reference: dict[str, Any] = {"type_of_reference": "JOUR"}
    for tag, name in _RIS_COLUMNS.items():
        if cells.get(name) and tag not in ("ER", "UK"):
            is_list = tag in rispy.LIST_TYPE_TAGS
            reference[name] = [*filter(None, cells[name].split("; "))] if is_list else cells[name]
    notes = reference.get("notes", [])
    notes += [note for note, words in _ASREVIEW.items() if folded(cells.get("label", "")) in words]
    for name in filter(cells.get, ("label", "prediction", "confidence")):
        notes.append(f"modal-bemps {name}: {json.dumps(cells[name], ensure_ascii=False)}")
    return reference | {"notes": notes}
