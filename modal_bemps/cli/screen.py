"""Laying out the labelling screen in a terminal of any size."""

import math
from functools import lru_cache

from wcwidth import clip, ljust, width, wrap

from modal_bemps.cli.key_handler import NONE_KEY, KeyHandler
from modal_bemps.cli.reports import escape_controls, one_line

_LONGEST_SHOWN, _ONE_PER_LINE = 20_000, 9
_KEYS = {
    "class": "s skip   u undo   q quit   / search",
    "multi_label": f"Enter saves   {NONE_KEY} none apply   s skip   u undo   q quit   / search",
    "number": "Enter saves   s skip   u undo   q quit",
}


def draw(handler: KeyHandler, columns: int, lines: int) -> list[tuple[str, str]]:
    """Return the screen's lines, each with its style. What doesn't fit is paged, not cut."""
    assert handler.task is not None
    (row, others, _), status, keypad = handler.task, handler.status, handler.keypad
    columns, room = max(columns - 1, 20), max(lines - 6, 2)
    text = _wrapped(
        "\n".join([row.text, *(f"{name}: {cell}" for name, cell in others.items())]), columns
    )
    menu = _menu(handler, columns)
    text_room = max(room - len(menu), min(max(len(text), 3), room // 2), 1)
    text_room = min(
        text_room, max(len(text), 6)
    )  # So that the menu doesn't move between short texts.
    menu_room = max(room - text_room, 1)
    n_screens, n_pages = math.ceil(len(text) / text_room), math.ceil(len(menu) / menu_room) or 1
    handler.scroll = min(max(handler.scroll, 0), n_screens - 1)
    page = handler.page % n_pages
    shown = text[handler.scroll * text_room :][:text_room]
    title = (
        f"id {one_line(row.id)} | {handler.n_left} left in this batch | "
        f"{status.n_labelled:,} of {status.n_rows:,} labelled"
    )
    if found := status.finding:
        title += f" | {found.n_found:,} found" + ": you can stop" * found.is_complete
    keys = "Space keeps it   " * bool(handler.current) + _KEYS[handler.kind]
    if keypad.searching:
        keys = "Enter takes the first class shown   Esc cancels"
    if n_pages > 1:
        keys += f"   Tab more classes ({page + 1}/{n_pages})"
    more = f"Up/Down: more text ({handler.scroll + 1}/{n_screens})" if n_screens > 1 else ""
    hints = {"Label": handler.current, "Suggestion": handler.task.suggestion}
    more = "   ".join([*(f"{k}: {one_line(v)}" for k, v in hints.items() if v), more]).strip()
    typed = keypad.typed or handler.number or ", ".join(handler.ticked)
    frame = [
        ("reverse", title),
        ("", ""),
        *(("bold", line) for line in shown + [""] * (text_room - len(shown))),
        ("italic", more),
        *(("", line) for line in menu[page * menu_room :][:menu_room] or ["No class fits."]),
        ("", ""),
        ("reverse", keys),
        ("", one_line(f"> {typed}" if typed else handler.message)),
    ]
    return [(style, clip(line, 0, columns)) for style, line in frame]


def _menu(handler: KeyHandler, columns: int) -> list[str]:
    if handler.kind == "number":
        return ["Type a number."]
    matches, entries = handler.keypad.matches(), []
    for name, key in matches.items():
        box = "" if handler.kind == "class" else "[x] " if name in handler.ticked else "[ ] "
        description = handler.descriptions[name] if len(matches) <= _ONE_PER_LINE else None
        entries.append(one_line(f"{key} {box}{name}" + (f": {description}" if description else "")))
    return _in_columns(entries, columns)


@lru_cache(maxsize=1)
def _wrapped(text: str, columns: int) -> list[str]:
    if len(text) > _LONGEST_SHOWN:
        text = f"{text[:_LONGEST_SHOWN]}\n(and {len(text) - _LONGEST_SHOWN:,} more characters)"
    paragraphs = (escape_controls(text).strip() or "(empty text)").split("\n")
    return [line for paragraph in paragraphs for line in wrap(paragraph, columns) or [""]]


def _in_columns(entries: list[str], columns: int) -> list[str]:
    """Set a long list in as many columns as fit. A wide entry takes several."""
    if len(entries) <= _ONE_PER_LINE:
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
