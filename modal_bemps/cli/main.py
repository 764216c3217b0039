"""The entry point: it parses the arguments, runs a command and reports what went wrong."""

import argparse
import sys
from collections.abc import Sequence

from modal_bemps.cli import experiment


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    parser = argparse.ArgumentParser(prog="modal-bemps")
    experiment.add_commands(parser.add_subparsers(required=True, metavar="COMMAND"))
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError) as error:
        sys.stderr.write(f"error: {error}\n")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
