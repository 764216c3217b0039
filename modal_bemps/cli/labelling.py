"""The label command: batch after batch, with keys from a terminal or a pipe."""

import shutil
import sys
from collections.abc import Mapping
from typing import Any

from prompt_toolkit import Application
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import FormattedTextControl, Layout, Window

from modal_bemps.campaign import summary
from modal_bemps.campaign.batches import HOUR
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.engines import check_device
from modal_bemps.campaign.session import Session
from modal_bemps.cli import reports
from modal_bemps.cli.key_handler import KeyHandler
from modal_bemps.cli.reports import one_line, say
from modal_bemps.cli.screen import draw

_KEY_NAMES: dict[str, str] = {
    Keys.ControlM: "enter",
    Keys.ControlJ: "enter",
    Keys.ControlH: "backspace",
    Keys.ControlI: "tab",
    Keys.Escape: "escape",
    Keys.Up: "up",
    Keys.Down: "down",
}


def label_batches(
    campaign: Campaign, name: str | None = None, device: str = "auto", **shown: Any
) -> None:
    """Ask for labels until the user quits or the rows run out."""
    check_device(device)
    handler = KeyHandler(campaign, name=name, **shown)
    try:
        while not handler.has_quit:
            if handler.task is not None:
                _ask(handler)
                continue
            if (status := handler.status).finding and status.finding.is_complete:
                say(one_line(status.advice))
                handler.message = status.advice  # The next screen covers what was said.
            say("Choosing the next batch. Your labels are saved, and Ctrl-C stops here.")
            is_done = campaign.next(name=name, device=device).empty
            handler.refresh()
            if is_done:
                say(reports.nothing_left(handler.status))
                break
    finally:
        handler.release()
    say(summary.progress(handler.status))


def label_checks(
    campaign: Campaign, name: str | None = None, device: str = "auto", **shown: Any
) -> None:
    """Ask for the check rows that it takes to judge the model, and say how good it is."""
    say("Fitting the model, to judge it.")
    ids = campaign.next(name=name, checks=True, device=device).id
    try:
        if len(ids):
            _ask(KeyHandler(campaign, dict.fromkeys(ids), name=name, **shown))
    finally:
        Session(campaign.folder, name).release(within=HOUR)
    say(" ".join(summary.accuracy(campaign.status(refresh=True, device=device))))


def label_rows(
    campaign: Campaign, suggestions: Mapping[str, str | None], name: str | None, **shown: Any
) -> None:
    """Ask for the labels of the rows with these ids."""
    handler = KeyHandler(campaign, suggestions, name=name, **shown)
    _ask(handler)
    if handler.message:
        say(one_line(handler.message))
    say(summary.progress(handler.status))


def _ask(handler: KeyHandler) -> None:
    (_ask_on_screen if sys.stdin.isatty() and sys.stdout.isatty() else _ask_in_lines)(handler)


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

    def content() -> list[tuple[str, str]]:
        size = app.output.get_size()
        lines = draw(handler, size.columns, size.rows) if handler.task else []
        return [(style, f"{line}\n") for style, line in lines]

    keyboard = create_input()
    # Keys pressed during training would label texts that nobody has seen.
    clear_typeahead(keyboard)
    with keyboard.raw_mode():
        while keyboard.read_keys():
            pass
        keyboard.flush_keys()
    window = Window(FormattedTextControl(content), always_hide_cursor=True)  # type: ignore[arg-type]
    app: Application[None] = Application(
        Layout(window), key_bindings=bindings, full_screen=True, input=keyboard
    )
    app.ttimeoutlen = 0.05
    try:
        app.run()
    except EOFError:  # The terminal was closed.
        handler.has_quit = True


def _ask_in_lines(handler: KeyHandler) -> None:
    """Without a terminal, as in an editor's console, print each row and read the same keys."""
    shown = None
    while handler.task is not None and not handler.has_quit:
        if shown != (handler.task, handler.message):  # A refused label changes only the latter.
            shown = handler.task, handler.message
            lines = draw(handler, shutil.get_terminal_size().columns, sys.maxsize)
            say("\n".join(line for _style, line in lines if line) + "\n")
        if key := sys.stdin.read(1):
            handler.press("enter" if key == "\n" else key)
        else:
            handler.has_quit = True
