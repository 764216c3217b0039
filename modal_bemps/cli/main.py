"""The entry point: it runs a command, and turns what went wrong into a message and a status."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click
from click.shell_completion import shell_complete

from modal_bemps.cli import campaign, experiment
from modal_bemps.cli.reports import say

_PROGRAM = "modal-bemps"
_COMPLETION_VARIABLE = "_MODAL_BEMPS_COMPLETE"

_COMMANDS = [
    campaign.init,
    campaign.label,
    campaign.serve,
    campaign.next_batch,
    campaign.add,
    campaign.release,
    campaign.status,
    campaign.search,
    campaign.review,
    campaign.append,
    campaign.update,
    campaign.export,
    campaign.predict,
    campaign.shares,
    experiment.experiment,
    experiment.report,
]


class _OrderedGroup(click.Group):
    """A group that lists its commands in the order that a job needs them, not by name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_OrderedGroup,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Each command has its own --help.",
)
@click.version_option(package_name="modal_bemps")
def cli() -> None:
    """Label the rows of a file that teach a model most, or compare strategies."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    instruction = os.environ.get(_COMPLETION_VARIABLE)
    if instruction:
        return shell_complete(cli, {}, _PROGRAM, _COMPLETION_VARIABLE, instruction)

    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        # Not cli.main(), which ends Ctrl-C and a closed pipe with status 1, like any error.
        with _warnings_as_notes(), cli.make_context(_PROGRAM, arguments) as context:
            cli.invoke(context)
    except click.exceptions.Exit as stop:  # After --help or --version.
        return stop.exit_code
    except click.UsageError as error:
        message = io.StringIO()
        error.show(message)
        say(message.getvalue().rstrip(), sys.stderr)  # It may quote an argument.
        return error.exit_code
    except KeyboardInterrupt:
        say("Stopped.", sys.stderr)
        return 130
    except BrokenPipeError:  # As in `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        say(f"error: {_cause(error)}", sys.stderr)
        return 1
    return 0


def _cause(error: Exception) -> str:
    """Return an error's message, with its type unless the library raises that type on purpose."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, OSError | ValueError | TypeError):
        return str(error)
    return f"{type(error).__name__}: {error}"


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}", sys.stderr)


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """Show Python's warnings and the library's logged ones as plain lines."""
    logger = logging.getLogger("modal_bemps")
    handler = _NoteHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    finally:
        logger.removeHandler(handler)
