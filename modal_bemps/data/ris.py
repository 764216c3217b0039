"""RIS files, as reference managers and literature databases export them."""

import re
from typing import TextIO

import pandas as pd
import rispy

from modal_bemps.data.records import from_records

# Programs differ in their tags for a title and an abstract. A record's ID and LB are the
# exporter's own, and often repeat or are missing.
_NAMES = {
    "primary_title": "title",
    "notes_abstract": "abstract",
    "id": "reference_id",
    "label": "reference_label",
}
_REPEATED = [*rispy.LIST_TYPE_TAGS, "AB", "N2"]
"""An abstract may have a tag per paragraph, and of other tags only the first is kept."""


def read_ris(text: TextIO) -> pd.DataFrame:
    """Return a row per reference, with the title and the abstract first."""
    # Exports that were joined into one file each bring a byte-order mark, which hides a "TY".
    content = re.sub(r"\r\n?", "\n", text.read()).replace("\ufeff", "")
    references = rispy.loads(content, skip_unknown_tags=True, list_tags=_REPEATED)
    if len(references) < (n_started := len(re.findall(r"^TY  -", content, re.MULTILINE))):
        raise ValueError(
            f'{n_started - len(references)} of its references lack the last line, "ER  -".'
        )
    if not references:
        raise ValueError('it has no reference, which would start with a line such as "TY  - JOUR".')
    return from_records(enumerate(map(_cells, references), 1))


def _cells(reference: dict[str, str | list[str]]) -> dict[str, str]:
    cells = {"title": "", "abstract": ""}
    for key, value in reference.items():
        name = _NAMES.get(key, key)
        parts = filter(None, [value] if isinstance(value, str) else value)
        cells[name] = cells.get(name) or (" " if name == "abstract" else "; ").join(parts)
    return cells
