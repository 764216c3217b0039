"""Labelling in the terminal: it reads keys from a terminal or a pipe, and draws the screen."""

import math
import shutil
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache

from prompt_toolkit import Application
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.input import Input, create_input
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import FormattedTextControl, Layout, Window
from wcwidth import clip, ljust, width, wrap

from modal_bemps.campaign import summary
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.engines import check_device
from modal_bemps.campaign.session import HOUR, Session, Task
from modal_bemps.cli import reports
from modal_bemps.cli.key_handler import SHORT_MENU, KeyHandler
from modal_bemps.cli.reports import escape_controls, one_line, say

_KEY_NAMES: dict[str, str] = {
    Keys.ControlM: "enter",
    Keys.ControlJ: "enter",
    Keys.ControlH: "backspace",
    Keys.ControlI: "tab",
    Keys.Escape: "escape",
    Keys.Up: "up",
    Keys.Down: "down",
}
_MAX_TEXT_LENGTH = 20_000
_N_FRAME_LINES = 6
"""The lines of the screen that are neither the text nor the menu."""


def label_batches(
    campaign: Campaign, name: str | None, device: str, *, suggest: bool, show: Sequence[str]
) -> None:
    """Ask for labels until the user quits or the rows run out."""
    check_device(device)
    handler = KeyHandler(campaign, name=name, suggest=suggest, show=show)
    try:
        while not handler.has_quit:
            if handler.task is not None:
                _ask(handler)
                continue
            status = handler.status
            if status.finding and status.finding.is_complete:
                say(one_line(status.advice))
                handler.message = status.advice  # The next screen covers what was said.
            if status.guarantee:
                handler.message = status.advice
            say("Choosing the next batch. Your labels are saved, and Ctrl-C stops here.")
            batch = campaign.next(name=name, device=device)
            handler.refresh()
            if batch.empty:
                say(reports.nothing_left(handler.status))
                break
    finally:
        handler.release()
    say(summary.progress(handler.status))


def label_checks(
    campaign: Campaign, checks: int, name: str | None, device: str, *, show: Sequence[str]
) -> None:
    """Ask for so many check rows, or with True for enough, and say how good the model is."""
    say("Fitting the model, to judge it.")
    batch = campaign.next(name=name, checks=checks, device=device)
    try:
        if not batch.empty:
            _ask(KeyHandler(campaign, dict.fromkeys(batch.id), name=name, show=show))
    finally:
        Session(campaign.folder, name).release(within=HOUR)
    status = campaign.status(refresh=True, device=device)
    say(" ".join(summary.accuracy(status)))


def label_rows(
    campaign: Campaign,
    suggestions: Mapping[str, str | None],
    name: str | None,
    *,
    show: Sequence[str] = (),
) -> None:
    """Ask for the labels of the rows with these ids, each with a suggestion or None."""
    handler = KeyHandler(campaign, suggestions, name=name, show=show)
    _ask(handler)
    if handler.message:
        say(one_line(handler.message))
    say(summary.progress(handler.status))


def draw(handler: KeyHandler, n_columns: int, n_lines: int) -> list[tuple[str, str]]:
    """Return the screen's lines, each with its style. What doesn't fit is paged, not cut."""
    task = handler.task
    assert task is not None
    n_columns = max(n_columns - 1, 20)
    text = _text_lines(task, n_columns)
    menu = _in_columns([one_line(entry) for entry in handler.prompt.menu()], n_columns)
    text_height, menu_height = _heights(len(text), len(menu), n_lines)

    text_pages = _pages(text, text_height)
    # Stored, so that Up works at once after Down was pressed too often.
    handler.text_page = min(max(handler.text_page, 0), len(text_pages) - 1)
    text_page = text_pages[handler.text_page]
    padding = [""] * (text_height - len(text_page))

    menu_pages = _pages(menu or ["No class fits."], menu_height)
    menu_page = menu_pages[handler.menu_page % len(menu_pages)]

    typed = handler.prompt.typed()
    screen = [
        ("reverse", _title(handler, task)),
        ("", ""),
        *(("bold", line) for line in text_page + padding),
        ("italic", _hints(handler, task, len(text_pages))),
        *(("", line) for line in menu_page),
        ("", ""),
        ("reverse", _key_help(handler, len(menu_pages))),
        ("", one_line(f"> {typed}" if typed else handler.message)),
    ]
    return [(style, clip(line, 0, n_columns)) for style, line in screen]


def _ask(handler: KeyHandler) -> None:
    """Pass keys to the handler until its rows run out or the user quits."""
    if sys.stdin.isatty() and sys.stdout.isatty():
        _ask_on_screen(handler)
    else:
        _ask_in_lines(handler)


def _ask_on_screen(handler: KeyHandler) -> None:
    bindings = KeyBindings()

    @bindings.add(Keys.Any)
    def press(event: KeyPressEvent) -> None:
        key = event.key_sequence[0].key
        try:
            if key in (Keys.ControlC, Keys.ControlD):
                handler.has_quit = True
            elif key in _KEY_NAMES or len(key) == 1:  # A paste is one long key, and is ignored.
                handler.press(_KEY_NAMES.get(key, key))
        except Exception as error:
            event.app.exit(exception=error)
            return
        if handler.has_quit or handler.task is None:
            event.app.exit()

    def content() -> StyleAndTextTuples:
        if handler.task is None:
            return []
        size = app.output.get_size()
        return [(style, f"{line}\n") for style, line in draw(handler, size.columns, size.rows)]

    keyboard = create_input()
    _discard_waiting_keys(keyboard)
    window = Window(FormattedTextControl(content), always_hide_cursor=True)
    app: Application[None] = Application(
        Layout(window), key_bindings=bindings, full_screen=True, input=keyboard
    )
    app.ttimeoutlen = 0.05  # The wait after Escape, in case it starts another key's code.
    try:
        app.run()
    except EOFError:  # The terminal was closed.
        handler.has_quit = True


def _discard_waiting_keys(keyboard: Input) -> None:
    """Drop the keys pressed during training, which would label texts that nobody has seen."""
    clear_typeahead(keyboard)
    with keyboard.raw_mode():
        while keyboard.read_keys():
            pass
        keyboard.flush_keys()


def _ask_in_lines(handler: KeyHandler) -> None:
    """Print each row and read the same keys without a terminal, as in an editor's console."""
    shown = None
    while handler.task is not None and not handler.has_quit:
        if shown != (handler.task, handler.message):  # A refused label changes only the latter.
            shown = (handler.task, handler.message)
            screen = draw(handler, shutil.get_terminal_size().columns, sys.maxsize)
            say("\n".join(line for _style, line in screen if line) + "\n")
        key = sys.stdin.read(1)
        if key:
            handler.press("enter" if key == "\n" else key)
        else:
            handler.has_quit = True


def _title(handler: KeyHandler, task: Task) -> str:
    status = handler.status
    title = (
        f"id {one_line(task.row.id)} | {handler.n_left} left in this batch | "
        f"{status.n_labelled:,} of {status.n_rows:,} labelled"
    )
    if status.finding:
        title += f" | {status.finding.n_found:,} found"
        if status.finding.is_complete:
            title += ": you can stop"
    return title


def _hints(handler: KeyHandler, task: Task, n_text_pages: int) -> str:
    hints = []
    if handler.current:
        hints.append(f"Label: {handler.current}")
    if task.suggestion:
        hints.append(f"Suggestion: {task.suggestion}")
    if n_text_pages > 1:
        hints.append(f"Up/Down: more text ({handler.text_page + 1}/{n_text_pages})")
    return one_line("   ".join(hints))


def _key_help(handler: KeyHandler, n_menu_pages: int) -> str:
    if handler.prompt.is_searching:
        keys = "Enter takes the first class shown   Esc cancels"
    elif handler.current:
        keys = f"Space keeps it   {handler.prompt.key_help}"
    else:
        keys = handler.prompt.key_help
    if n_menu_pages > 1:
        keys += f"   Tab more classes ({handler.menu_page % n_menu_pages + 1}/{n_menu_pages})"
    return keys


def _heights(n_text_lines: int, n_menu_lines: int, n_lines: int) -> tuple[int, int]:
    """Divide the screen's lines between the text and the menu."""
    room = max(n_lines - _N_FRAME_LINES, 2)
    # The text gets what the menu leaves, but a long menu can't take the text's half.
    text_share = min(max(n_text_lines, 3), room // 2)
    available = max(room - n_menu_lines, text_share)
    # A short text is padded, so that the menu doesn't move from row to row.
    text_height = min(max(n_text_lines, 6), available)
    return text_height, max(room - text_height, 1)


def _pages(lines: list[str], height: int) -> list[list[str]]:
    return [lines[start : start + height] for start in range(0, len(lines), height)]


def _text_lines(task: Task, n_columns: int) -> list[str]:
    """Return the row's text, and below it the other columns that were asked for."""
    cells = [f"{column}: {cell}" for column, cell in task.others.items()]
    return _wrapped("\n".join([task.row.text, *cells]), n_columns)


@lru_cache(maxsize=1)  # The screen is drawn again after every key.
def _wrapped(text: str, n_columns: int) -> list[str]:
    n_cut = len(text) - _MAX_TEXT_LENGTH
    if n_cut > 0:
        text = f"{text[:_MAX_TEXT_LENGTH]}\n(and {n_cut:,} more characters)"
    text = escape_controls(text).strip() or "(empty text)"
    lines = []
    for paragraph in text.split("\n"):
        lines += wrap(paragraph, n_columns) or [""]
    return lines


def _in_columns(entries: list[str], n_columns: int) -> list[str]:
    """Set a long menu side by side, in cells of one width. A wide entry takes several."""
    if len(entries) <= SHORT_MENU:
        return entries
    gap = 2
    widths = sorted(map(width, entries))
    usual_width = widths[len(widths) * 4 // 5]  # Four in five entries are no wider.
    n_cells = max(n_columns // (usual_width + gap), 1)
    cell_width = n_columns // n_cells

    lines = entries[:1]
    for entry in entries[1:]:
        n_cells_used = math.ceil((width(lines[-1]) + gap) / cell_width)
        longer_line = ljust(lines[-1], n_cells_used * cell_width) + entry
        if width(longer_line) <= n_columns:
            lines[-1] = longer_line
        else:
            lines.append(entry)
    return lines
