"""The arguments of the campaign's commands."""

import argparse
from collections.abc import Callable
from typing import Any

from modal_bemps.cli import campaign as commands
from modal_bemps.cli.options import (
    add_device,
    add_kinds,
    add_reading,
    class_names,
)
from modal_bemps.strategies.table import STRATEGIES

_READ = ".csv, .tsv, .json, .jsonl, .parquet, .ris, .nbib, .xlsx, .xlsm, .xls or .ods"
_WRITTEN = ".csv, .tsv, .jsonl, .parquet, .xlsx or .ris"
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}

Parser = argparse.ArgumentParser


def add_commands(subparsers: Any) -> None:
    """Add the commands, in the order that a job needs them."""

    def command(name: str, run: Callable[[argparse.Namespace], None]) -> Parser:
        parser: Parser = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        parser.add_argument("folder", metavar="DIR", help="the campaign's folder")
        parser.set_defaults(run=run)
        return parser

    init = command("init", commands.init)
    _add_init(init)
    label = command("label", commands.label)
    label.add_argument("--id", help="label or correct this one row")
    serve = command("serve", commands.serve)
    serve.add_argument("--port", **_NUMBER, help="default: 8750, or any free one if that is taken")
    serve.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets in other computers")
    serve.add_argument("--public-url", metavar="URL", help="its address behind a reverse proxy")
    serve.add_argument("--no-browser", action="store_true", help="only print the link")
    next_batch = command("next", commands.next_batch)
    add = command("add", commands.add)
    add.add_argument("file", metavar="FILE", help=f"{_READ}, with the columns id and label")
    release = command("release", commands.release)
    release.add_argument("--name", help="whose rows; default: those taken with no name")
    status = command("status", commands.status)
    status.add_argument("--refresh", **_SWITCH, help="fit today's model first, and judge that")
    search = command("search", commands.search)
    search.add_argument("words", nargs="*", metavar="WORD", help="rows with any of these")
    search.add_argument("--like", metavar="ID", help="rows that are like this one")
    search.add_argument("--for-class", metavar="CLASS", help="rows that would help this class")
    search.add_argument("--label", **_SWITCH, help="label the rows found, in the terminal")
    review = command("review", commands.review)
    append = command("append", commands.append)
    append.add_argument("file", metavar="FILE", help="more rows, with the same columns")
    _add_update(command("update", commands.update))
    export = command("export", commands.export)
    export.add_argument("--predict", **_SWITCH, help="add prediction and confidence")
    export.add_argument("--only-labelled", **_SWITCH, help="leave out the other rows")
    export.add_argument("--answers", **_SWITCH, help="every person's answer, a line for each")
    export.add_argument("--history", **_SWITCH, help="the answers, also replaced and undone ones")
    predict = command("predict", commands.predict)
    predict.add_argument("file", metavar="FILE", help="the rows to predict")
    _add_text_column(predict, "the campaign's")

    for parser in (label, next_batch):
        parser.add_argument("--checks", **_SWITCH, help="only the check rows that status needs")
        parser.add_argument("--suggest", **_SWITCH, help="show the model's suggestions")
        parser.add_argument("--show", type=class_names, metavar="A,B", help="other columns to show")
    for parser in (label, next_batch, add, search, review):
        parser.add_argument(
            "--name", help="who labels; people with different names get different rows"
        )
    for parser in (search, review):
        parser.add_argument("-n", **_NUMBER, default=20, help="how many rows (20)")
    for parser in (next_batch, export, predict, search, review):
        _add_output(parser, required=parser not in (search, review))
    for parser in (init, add, append):
        hint = "with several labels, whether [] says that none applies or that the row is open"
        parser.add_argument("--empty-lists", choices=("none", "open"), help=hint)
    for parser in (init, add, append, predict):
        add_reading(parser.add_argument)
    for parser in (label, serve, status, next_batch, export, predict, search, review):
        add_device(parser.add_argument)


def _add_init(parser: Parser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help=f"{_READ}, .txt with a text per line, or a folder of images")
    add(
        "--classes",
        type=class_names,
        metavar="A,B,C",
        help="default: those among the file's labels",
    )
    add_kinds(add)
    _add_text_column(parser, "text, or title and abstract")
    add("--image-column", metavar="NAME", help="a column of image files, in place of texts")
    add("--id-column", metavar="NAME", help='default: id; "" numbers the rows')
    add(
        "--label-column",
        metavar="NAME",
        help='default: label; "" takes none; folder: subfolders\' names',
    )
    _add_settings(parser)
    add("--seed", **_NUMBER, dest="random_state", help="default: 0")


def _add_update(parser: Parser) -> None:
    add = parser.add_argument
    add("--add-classes", type=class_names, metavar="D,E", help="new classes")
    add("--rename-class", action="append", metavar="OLD=NEW", help="if NEW exists, merge the two")
    add("--remove-classes", type=class_names, metavar="A,B", help="their rows are open again")
    add("--skipped-as", metavar="CLASS", help="give all skipped rows this class, such as other")
    add("--image-folder", metavar="DIR", help="where the images are, after a move")
    add("--reopen-skipped", **_SWITCH, help="offer all skipped rows again")
    _add_settings(parser)


def _add_settings(parser: Parser) -> None:
    add = parser.add_argument
    add("--describe", action="append", metavar="CLASS=TEXT", help="for people, and for the model")
    add("--find", metavar="CLASS", help='offer its likeliest rows first; "" stops that')
    add("--model", help="a Hugging Face encoder's name or folder, or default")
    add("--fine-tune", action=argparse.BooleanOptionalAction, help="in place of the few-shot model")
    add("--strategy", choices=STRATEGIES, help="at first coremse, or cover when fine-tuning")
    add("--batch-size", **_NUMBER, help="rows per round, at first 20")
    add("--check-share", type=float, metavar="X", help="rows chosen at random, at first 0.2")
    add("--double-share", type=float, metavar="X", help="rows given to two people, at first 0")


def _add_text_column(parser: Parser, default: str) -> None:
    hint = f"repeat it to read several together; default: {default}"
    parser.add_argument("--text-column", action="append", metavar="NAME", help=hint)


def _add_output(parser: Parser, *, required: bool) -> None:
    add = parser.add_argument
    add("-o", "--output", required=required, metavar="FILE", help=_WRITTEN)
    add("--force", action="store_true", help="replace FILE even if it holds somebody's work")
    add(
        "--no-formula-guard",
        dest="formula_guard",
        action="store_false",
        help="in CSV and TSV, put no apostrophe before a cell that starts with = + - or @",
    )
