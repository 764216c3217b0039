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
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.model import check_device
from modal_bemps.cli import reports
from modal_bemps.cli.screen import draw
from modal_bemps.cli.session import Session
from modal_bemps.cli.terminal import one_line, say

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
    session = Session(campaign, name=name, **shown)
    try:
        while not session.has_quit:
            if session.task is not None:
                _ask(session)
                continue
            if (status := campaign.status()).finding and status.finding.is_complete:
                say(status.advice)
                session.message = status.advice  # The next screen covers what was said.
            say("Choosing the next batch. Your labels are saved, and Ctrl-C stops here.")
            is_done = campaign.next(name=name, device=device).empty
            session.refresh()
            if is_done:
                say(reports.nothing_left(session.status))
                break
    finally:
        session.release()
    say(summary.progress(session.status))


def label_rows(
    campaign: Campaign, suggestions: Mapping[str, str | None], name: str | None, **shown: Any
) -> None:
    """Ask for the labels of the rows with these ids."""
    session = Session(campaign, suggestions, name=name, **shown)
    _ask(session)
    if session.message:
        say(one_line(session.message))
    say(summary.progress(session.status))


def _ask(session: Session) -> None:
    (_ask_on_screen if sys.stdin.isatty() and sys.stdout.isatty() else _ask_in_lines)(session)


def _ask_on_screen(session: Session) -> None:
    bindings = KeyBindings()

    @bindings.add(Keys.Any)
    def press(event: KeyPressEvent) -> None:
        key = event.key_sequence[0].key
        try:
            if key in (Keys.ControlC, Keys.ControlD):
                session.has_quit = True
            elif key in _KEY_NAMES or len(key) == 1:  # A paste is one long key, and is ignored.
                session.press(_KEY_NAMES.get(key, key))
        except Exception as error:
            event.app.exit(exception=error)
            return
        if session.has_quit or session.task is None:
            event.app.exit()

    def content() -> list[tuple[str, str]]:
        size = app.output.get_size()
        lines = draw(session, size.columns, size.rows) if session.task else []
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
        session.has_quit = True


def _ask_in_lines(session: Session) -> None:
    """Without a terminal, as in an editor's console, print each row and read the same keys."""
    shown = None
    while session.task is not None and not session.has_quit:
        if shown != (session.task, session.message):  # A refused label changes only the latter.
            shown = session.task, session.message
            lines = draw(session, shutil.get_terminal_size().columns, sys.maxsize)
            say("\n".join(line for _style, line in lines if line) + "\n")
        if key := sys.stdin.read(1):
            session.press("enter" if key == "\n" else key)
        else:
            session.has_quit = True
