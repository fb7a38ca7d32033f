"""Puts the commands together."""

from __future__ import annotations

from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import dispatcher
from dispatcher.cli import bench, cache, compare, compile, devices, layout, report, run, tune, validate
from dispatcher.cli.common import guarded


class _Command(TyperCommand):
    """Refuses a repeated option that takes one value, of which the parser would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given: list[Any] = self.make_parser(ctx).parse_args(list(args))[2]
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or option.is_flag):
                ctx.fail(f"{option.opts[0]} is given {count} times, and takes one value.")
        return super().parse_args(ctx, args)


app = typer.Typer(
    name="dispatcher",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in (devices, run, compile, validate, compare, bench, tune, report, layout):
    # Without a short_help of its own, the list of commands cuts a summary off.
    _summary = (_module.command.__doc__ or "").partition("\n")[0]
    _name = _module.__name__.rpartition(".")[2]
    app.command(_name, cls=_Command, short_help=_summary)(guarded(_module.command))
app.add_typer(cache.command, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kernel-dispatcher {dispatcher.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Write a GPU kernel once, run it on NVIDIA and AMD, and know that it is right.

    Exit status: 0 fine, 1 a check failed, 2 bad usage or input.
    """
