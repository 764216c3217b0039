"""Giving pending rows to people, and what they see of each."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from modal_bemps.campaign import rows as tables
from modal_bemps.campaign.store import Row, Store
from modal_bemps.tables.cells import folded

HOUR, WEEK = 3600.0, 7 * 24 * 3600.0
SUGGESTION = "suggestion"

_UNSUGGESTED_EVERY = 8
"""One in so many other rows has no suggestion either, so that its absence marks no check row."""


class Task(NamedTuple):
    """A row as a person sees it."""

    row: Row
    others: dict[str, str]
    suggestion: str | None


def hand_out_checks(store: Store, person: str, seconds: float, size: int) -> list[Row]:
    """Claim up to so many pending check rows for a person."""
    drawn = {offer.position for offer in store.offers_for("check")}
    rows = [row for row in store.pending_for(person, time.time()) if row.position in drawn][:size]
    store.claim([row.position for row in rows], person, time.time() + seconds)
    return rows


def hand_out(store: Store, person: str, seconds: float, size: int | None = None) -> list[Row]:
    """Return the rows that a person holds, or else claim new ones, for so many seconds."""
    rows = held_by(store, person)[:size]
    rows = rows or _available(store, person)[: size or store.settings().batch_size]
    store.claim([row.position for row in rows], person, time.time() + seconds)
    return rows


def held_by(store: Store, person: str) -> list[Row]:
    """Return the rows that a person has been given, and is still to answer."""
    held = store.claimed(person, time.time())
    return [row for row in _available(store, person) if row.position in held] if held else []


def has_rows_to_offer(store: Store) -> bool:
    """Tell whether any row is neither answered nor pending."""
    n_used = sum(store.answer_counts().values()) + len(store.pending_rows())
    return n_used < store.settings().n_rows


def tasks_for(store: Store, rows: list[Row], show: Iterable[str] | None) -> list[Task]:
    """Return the rows with the other columns in ``show``, or with all that give no label away."""
    settings, positions = store.settings(), [row.position for row in rows]
    hidden = [settings.label_column, *settings.joined_columns]
    names = [name for name in settings.other_columns if name not in hidden]
    if show is not None:
        names = [
            _column(settings.columns, name) for name in ([show] if isinstance(show, str) else show)
        ]
    cells = tables.original_table(store, settings, positions)[list(dict.fromkeys(names))]
    suggestions = {
        offer.position: offer.prediction
        for offer in store.offers(positions)
        if offer.reason != "check"
        and (not settings.check_share or (offer.position + 1) % _UNSUGGESTED_EVERY)
    }
    return [
        Task(row, dict(zip(cells.columns, values, strict=True)), suggestions.get(row.position))
        for row, values in zip(rows, cells.to_numpy().tolist(), strict=True)
    ]


def as_sheet(store: Store, tasks: list[Task], *, suggest: bool = False) -> pd.DataFrame:
    """Return the columns id, text and an empty label, and after them what else is shown."""
    names = tables.exported_names(store.settings(), [SUGGESTION] if suggest else [])
    cells = [(task.row.id, task.row.text, "") for task in tasks]
    sheet = pd.DataFrame(cells, columns=["id", "text", "label"], dtype=object)
    if suggest:
        sheet[SUGGESTION] = pd.Series([task.suggestion for task in tasks], dtype=object)
    for name in tasks[0].others if tasks else ():
        if folded(names[name]) not in sheet:
            sheet[names[name]] = pd.Series([task.others[name] for task in tasks], dtype=object)
    return sheet


def _available(store: Store, person: str) -> list[Row]:
    now = time.time()
    return store.due_a_second_answer(person, now) + store.pending_for(person, now)


def _column(columns: list[str], name: str) -> str:
    if found := [column for column in columns if folded(column) == folded(name)]:
        return found[0]
    raise ValueError(f"There is no column {name!r} to show. The file has {columns!r:.300}.")
