"""What other tools' exports mean, beyond their cells."""

import logging

import pandas as pd

from modal_bemps.data.cells import folded
from modal_bemps.data.references import decision_in

logger = logging.getLogger(__name__)

_VERDICTS = {"accept", "reject", "ignore"}


def without_survey_headers(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the questions and the ids that Qualtrics writes below a table's header."""
    top = table.head(2).to_numpy().tolist()
    has_ids = [any(cell.startswith('{"ImportId":') for cell in row) for row in top]
    has_questions = bool(top) and ("ResponseId", "Response ID") in zip(table, top[0], strict=True)
    n_headers = has_ids.index(True) + 1 if any(has_ids) else int(has_questions)
    return table[n_headers:]


def with_accepted_labels(table: pd.DataFrame, label: str) -> pd.DataFrame:
    """Prodigy's label is a question, which the column ``answer`` accepts or not.

    The questions move to a column of their own, which also marks our export of such a table.
    """
    answer = next((name for name in table if folded(name) == "answer" and name != label), None)
    if answer is None or any(name.endswith("_original") for name in table):
        return table
    answers = table[answer].map(folded)
    if not (given := set(answers) - {""}) or not given <= _VERDICTS:
        return table
    if n_open := ((answers != "accept") & (table[label] != "")).sum():
        logger.warning(
            "%d of the labels were not accepted in the column %r, and are left out.", n_open, answer
        )
    accepted = table[label].where(answers == "accept", "")
    return table.assign(**{f"{label}_original": table[label], label: accepted})


def with_decisions(table: pd.DataFrame) -> pd.DataFrame:
    """Add the column ``label``, if screening tools left their decisions in the notes."""
    if notes := next((name for name in table if folded(name) == "notes"), None):
        decisions = list(map(decision_in, table[notes].tolist()))
        if any(decisions):
            return table.assign(label=pd.Series([d or "" for d in decisions], table.index, object))
    return table
