"""The entry point: it parses the arguments, runs a command and reports what went wrong."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from modal_bemps.cli import campaign_options, experiment
from modal_bemps.cli.options import with_classes_attached
from modal_bemps.cli.terminal import say


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="modal-bemps",
        description="Label the rows of a file that teach a model most, or compare strategies.",
        epilog="Each command has its own --help.",
    )
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    campaign_options.add_commands(subparsers)
    experiment.add_commands(subparsers)
    args = parser.parse_args(with_classes_attached(sys.argv[1:] if argv is None else argv))
    try:
        with _notices():
            args.run(args)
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
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, OSError | ValueError | TypeError):
        return str(error)
    return f"{type(error).__name__}: {error}"


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}", sys.stderr)


@contextmanager
def _notices() -> Iterator[None]:
    """Show the library's warnings as plain lines."""
    logger, handler = logging.getLogger("modal_bemps"), _Notices(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    finally:
        logger.removeHandler(handler)
