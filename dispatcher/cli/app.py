"""Puts the commands together."""

from __future__ import annotations

import importlib.metadata
import io
import signal
import sys
from typing import Annotated

import typer

from dispatcher.cli import bench, cache, compare, compile, devices, layout, run, tune, validate
from dispatcher.cli.common import guarded

app = typer.Typer(
    name="dispatcher",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in (devices, run, compile, validate, compare, bench, tune, layout):
    # Without a short_help of its own, the list of commands cuts a summary off.
    _summary = (_module.command.__doc__ or "").partition("\n")[0]
    app.command(_module.__name__.rpartition(".")[2], short_help=_summary)(guarded(_module.command))
app.add_typer(cache.command, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kernel-dispatcher {importlib.metadata.version('kernel-dispatcher')}")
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


def main() -> None:
    """The entry point."""
    # A CI runner's SIGTERM gets the same clean-up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed by the shell.
            setattr(sys, name, io.StringIO())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="dispatcher")
