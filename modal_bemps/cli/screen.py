"""Laying out a session in a terminal of any size."""

import math
from functools import lru_cache

from wcwidth import clip, ljust, width, wrap

from modal_bemps.cli.session import Session
from modal_bemps.cli.terminal import escape_controls, one_line

_LONGEST_SHOWN = 20_000


def draw(session: Session, columns: int, lines: int) -> list[tuple[str, str]]:
    """Return the screen's lines, each with its style. What doesn't fit is paged, not cut."""
    assert session.row is not None
    status, keypad = session.status, session.keypad
    columns, room = max(columns - 1, 20), max(lines - 6, 2)
    text = _wrapped(session.row.text, columns)
    menu = _in_columns([f"{k} {one_line(name)}" for k, name in keypad.matches().items()], columns)
    text_room = max(room - len(menu), min(max(len(text), 3), room // 2), 1)
    text_room = min(
        text_room, max(len(text), 6)
    )  # So that the menu doesn't move between short texts.
    menu_room = max(room - text_room, 1)
    n_screens, n_pages = math.ceil(len(text) / text_room), math.ceil(len(menu) / menu_room) or 1
    session.scroll = min(max(session.scroll, 0), n_screens - 1)
    page = session.page % n_pages
    shown = text[session.scroll * text_room :][:text_room]
    title = (
        f"id {one_line(session.row.id)} | {status.n_pending} left in this batch | "
        f"{status.n_labelled:,} of {status.n_rows:,} labelled"
    )
    keys = "s skip   u undo   q quit   / search"
    if keypad.searching:
        keys = "Enter takes the first class shown   Esc cancels"
    if n_pages > 1:
        keys += f"   Tab more classes ({page + 1}/{n_pages})"
    more = f"Up/Down: more text ({session.scroll + 1}/{n_screens})" if n_screens > 1 else ""
    frame = [
        ("reverse", title),
        ("", ""),
        *(("bold", line) for line in shown + [""] * (text_room - len(shown))),
        ("italic", more),
        *(("", line) for line in menu[page * menu_room :][:menu_room] or ["No class fits."]),
        ("", ""),
        ("reverse", keys),
        ("", one_line(f"> {keypad.typed}" if keypad.typed else session.message)),
    ]
    return [(style, clip(line, 0, columns)) for style, line in frame]


@lru_cache(maxsize=1)
def _wrapped(text: str, columns: int) -> list[str]:
    if len(text) > _LONGEST_SHOWN:
        text = f"{text[:_LONGEST_SHOWN]}\n(and {len(text) - _LONGEST_SHOWN:,} more characters)"
    paragraphs = (escape_controls(text).strip() or "(empty text)").split("\n")
    return [line for paragraph in paragraphs for line in wrap(paragraph, columns) or [""]]


def _in_columns(entries: list[str], columns: int) -> list[str]:
    """Set a long list in as many columns as fit. A wide entry takes several."""
    if len(entries) <= 9:
        return entries
    step = sorted(map(width, entries))[len(entries) * 4 // 5] + 2
    step = columns // max(columns // step, 1)
    lines = [""]
    for entry in entries:
        start = ljust(lines[-1], math.ceil((width(lines[-1]) + 2) / step) * step)
        if not lines[-1]:
            lines[-1] = entry
        elif width(start + entry) <= columns:
            lines[-1] = start + entry
        else:
            lines.append(entry)
    return lines
