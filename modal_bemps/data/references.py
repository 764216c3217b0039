"""Lists of references, as RIS or in PubMed's format, and the decisions of screening tools."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import rispy
from Bio import Medline

from modal_bemps.data.cells import as_text, folded
from modal_bemps.data.records import from_records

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
_FIRST_TAG = re.compile(r"^\ufeff?(TY  |PMID)- ", re.MULTILINE)
_TYPESET_TAG = re.compile(r"^([A-Z][A-Z0-9])[ \xa0]{2}[-\u2013\u2014][ \xa0]", re.MULTILINE)
"""As after a copy from a web page or a word processor."""

INCLUDE, EXCLUDE = ("include", "included", "relevant"), ("exclude", "excluded", "irrelevant")
"""Screening tools' words for their two classes."""
_OUR_NOTE = "modal-bemps "
_ASREVIEW = {"ASReview_relevant": INCLUDE, "ASReview_irrelevant": EXCLUDE}


def holds_references(text: TextIO) -> bool:
    """Tell whether the text opens as RIS or PubMed's format does, after any preamble."""
    start = text.read(2000).replace("\r", "\n")
    text.seek(0)
    found = _FIRST_TAG.search(start)
    # In a table, a reference may be some row's text.
    return bool(found and start[: found.start()].count('"') % 2 == 0)


def read_references(text: TextIO) -> pd.DataFrame:
    """Return a row per reference, with the title and the abstract first."""
    # Exports that were joined into one file each bring a byte-order mark, which hides a tag.
    content = re.sub(r"\r\n?", "\n", text.read()).replace("\ufeff", "")
    content = _TYPESET_TAG.sub(r"\1  - ", content)
    if not (first := _FIRST_TAG.search(content)):
        raise ValueError('it has no reference, which would start with a line such as "TY  - JOUR".')
    lines = "\n".join(filter(str.strip, content[first.start() :].split("\n")))
    references = _from_pubmed(lines) if first[1] == "PMID" else _from_ris(lines)
    return from_records(enumerate(map(_cells, references), 1))


def write_ris(names: Sequence[str], rows: Iterable[Sequence[Any]], path: Path) -> None:
    """Write the columns that RIS has a tag for, and labels and predictions as notes."""
    if "title" not in map(folded, names):
        raise ValueError("Only references can be written as RIS, and these rows have no title.")
    references = (_reference(dict(zip(map(folded, names), row, strict=True))) for row in rows)
    with path.open("w", encoding="utf-8") as stream:
        rispy.dump(list(references), stream, mapping=_RIS_COLUMNS)


def decision_in(notes: str) -> str | None:
    """Return the label in a reference's notes: "" if undecided, and None if they don't say."""
    if ours := re.search(f"{_OUR_NOTE}label: (.*?)(?:; |$)", notes):
        return ours[1]
    if found := re.search("ASReview_(relevant|irrelevant|not_seen)", notes):
        return _ASREVIEW.get(found[0], ("",))[0]
    if found := re.search(r"RAYYAN-INCLUSION: *\{(.*?)\}", notes):
        votes = {vote.lower() for vote in re.findall(r'=> *"(\w+)"', found[1])}
        return next((words[0] for words in (INCLUDE, EXCLUDE) if votes == {words[1]}), "")
    return None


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
    if len(references) < (n_started := len(re.findall(r"^TY  -", content, re.MULTILINE))):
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
        cells[name] = cells.get(name) or (" " if name == "abstract" else "; ").join(parts)
    cells["title"] = cells["title"] or cells.get("chapter_title") or cells.get("book_title", "")
    return cells


def _reference(row: Mapping[str, Any]) -> dict[str, Any]:
    # On one line each, or a cell could hold tags of its own.
    cells = {name: " ".join(as_text(value).split()) for name, value in row.items()}
    reference: dict[str, Any] = {"type_of_reference": "JOUR"}
    for tag, name in _RIS_COLUMNS.items():
        if cells.get(name) and tag not in ("ER", "UK"):
            reference[name] = (
                cells[name].split("; ") if tag in rispy.LIST_TYPE_TAGS else cells[name]
            )
    notes = [n for n in reference.get("notes", []) if not n.startswith((_OUR_NOTE, "ASReview_"))]
    if label := cells.get("label", ""):
        notes += [note for note, words in _ASREVIEW.items() if folded(label) in words]
    elif "label" in cells:
        notes.append("ASReview_not_seen")
    ours = ("label", "prediction", "confidence")
    notes += [f"{_OUR_NOTE}{name}: {cells[name]}" for name in ours if cells.get(name)]
    return reference | {"notes": notes}
