"""What the commands share: how they read their arguments, and their common options."""

import csv
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

PATH = click.Path(readable=False)
"""A path that the shell completes. The library checks it, and has the better messages."""


class ListOption(click.Option):
    """An option with one or more values after its flag, as in ``--seeds 0 1 2``."""

    def __init__(self, flags: Sequence[str], **kwargs: Any) -> None:
        super().__init__(flags, multiple=True, **kwargs)

    def make_metavar(self, ctx: click.Context) -> str:
        """Show in the help that more values may follow."""
        return f"{super().make_metavar(ctx)}..."


class Command(click.Command):
    """A command that reads ``ListOption``s, and never takes one of its flags for a value.

    ``headings`` divides its help: each heading stands before the option with that flag.
    """

    def __init__(
        self, *args: Any, headings: Mapping[str, str] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.headings = headings or {}
        self.short_help = self.short_help or self.help  # Or click cuts it off in the list.

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Repeat a list's flag before each of its values, which is the form that click reads."""
        options = {
            flag: option
            for option in self._options(ctx)
            for flag in option.opts + option.secondary_opts
        }
        remaining = list(args)
        rewritten = []
        while remaining and remaining[0] != "--":
            argument = remaining.pop(0)
            rewritten.append(argument)
            option = options.get(argument)
            if option is None or option.is_flag or not remaining:
                continue
            value = remaining.pop(0)
            # Or `--skipped-as --reopen-skipped` would make a class of the second flag.
            if value.partition("=")[0] in options and not ctx.resilient_parsing:
                ctx.fail(f"Option {argument!r} requires an argument.")
            rewritten.append(value)
            if isinstance(option, ListOption):
                while remaining and not remaining[0].startswith("-"):
                    rewritten += [argument, remaining.pop(0)]
        return super().parse_args(ctx, rewritten + remaining)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the options under their headings."""
        *options, help_option = self._options(ctx)
        section: list[click.Option] = []
        sections = {"Options": section}
        for option in options:
            if option.opts[0] in self.headings:
                section = []
                sections[self.headings[option.opts[0]]] = section
            section.append(option)
        sections["Options"].append(help_option)

        for heading, section in sections.items():
            records = [option.get_help_record(ctx) for option in section]
            with formatter.section(heading):
                formatter.write_dl([record for record in records if record])

    def _options(self, ctx: click.Context) -> list[click.Option]:
        return [param for param in self.get_params(ctx) if isinstance(param, click.Option)]


def together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return one decorator that adds all of these options, in this order."""

    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def typed(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the user typed, so that the library's defaults are the only ones.

    >>> typed({"model": None, "seeds": (0, 1), "strategies": (), "header": False})
    {'seeds': [0, 1], 'header': False}
    """
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in options.items()
        if value not in (None, ())
    }


def comma_separated(text: str) -> list[str]:
    """Split a list of classes or columns, in which a name with a comma has quotes around it.

    >>> comma_separated('a, "b, c"')
    ['a', 'b, c']
    """
    lines = csv.reader([text.replace("\n", " ")], skipinitialspace=True)
    return next(lines, [])


device_option = click.option(
    "--device", default="auto", metavar="NAME", help="cpu, cuda or cuda:N (a GPU if there is one)"
)

label_kind_options = together(
    click.option(
        "--multi-label", is_flag=True, default=None, help="a row has any number of classes"
    ),
    click.option("--numeric", is_flag=True, default=None, help="a row's label is a number"),
)

reading_options = together(
    click.option(
        "--encoding", metavar="NAME", help="such as shift_jis; default: UTF-8, or Windows-1252"
    ),
    click.option("--sheet", "sheet_name", metavar="NAME", help="the workbook's sheet to read"),
    click.option(
        "--no-header",
        "header",
        flag_value=False,
        default=None,
        help="the first row is data, and columns go by their numbers from 1",
    ),
    click.option(
        "--quotes/--no-quotes",
        default=None,
        help="quotes enclose cells, or are part of the texts; default: as the file shows",
    ),
)
