"""What other tools' exports mean, beyond their cells."""

import logging

import pandas as pd

from modal_bemps.tables.cells import folded
from modal_bemps.tables.references import decisions_in

logger = logging.getLogger(__name__)

_VERDICTS = {"accept", "reject", "ignore"}


def without_survey_headers(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the questions and the ids that Qualtrics writes below a table's header."""
    top = table.head(2).to_numpy().tolist()
    has_ids = [any(cell.startswith('{"ImportId":') for cell in row) for row in top]
    has_questions = bool(top) and ("ResponseId", "Response ID") in zip(table, top[0], strict=True)
    n_headers = has_ids.index(True) + 1 if any(has_ids) else int(has_questions)
    return table[n_headers:]


def with_accepted_labels(table: pd.DataFrame, label: str | None) -> pd.DataFrame:
    """Prodigy's label is a question, which the column ``answer`` accepts or not.

    Both get the suffix ``_original``, so that they don't rule on the labels in our exports.
    """
    if "answer" not in table or label == "answer" or "answer_original" in table:
        return table
    answers = table["answer"].map(folded)
    if not (given := set(answers) - {""}) or not given <= _VERDICTS:
        return table
    table = table.rename(columns={"answer": "answer_original"})
    if label is None:
        return table
    if n_open := ((answers != "accept") & (table[label] != "")).sum():
        logger.warning(
            "%d of the labels are left out, since their answer is not accept. If this is no export "
            "of Prodigy, pass --label-column label.",
            n_open,
        )
    accepted = table[label].where(answers == "accept", "")
    return table.assign(**{f"{label}_original": table[label], label: accepted})


def with_decisions(table: pd.DataFrame) -> pd.DataFrame:
    """Add the column ``label``, if screening tools left their decisions in the notes."""
    if (notes := next((name for name in table if folded(name) == "notes"), None)) is None:
        return table
    decisions = table[notes].map(decisions_in)
    if (differ := decisions.map(len) > 1).any():
        notice = (
            "The notes of %d of the rows hold different decisions, first in row %d. They are open."
        )
        logger.warning(notice, differ.sum(), differ.idxmax())
    labels = decisions.map(lambda found: "".join(found - {"Maybe"}) if len(found) == 1 else "")
    return table.assign(label=labels.astype(object)) if (labels != "").any() else table
